"""Relays changes into Kafka or NATS JetStream, exactly once, in Debezium's JSON format.

The brokers' clients come with the extras "kafka" and "nats".
"""

from ._errors import BrokerError, FencedError, RecordTooLargeError
from ._handle import Relay, RelayStatistics
from ._open import open_jetstream, open_kafka
from ._run import run
from ._sink import Sink, SinkRecord
from ._transforms import Record, mask, outbox, skip

__all__ = [
    "BrokerError",
    "FencedError",
    "Record",
    "RecordTooLargeError",
    "Relay",
    "RelayStatistics",
    "Sink",
    "SinkRecord",
    "mask",
    "open_jetstream",
    "open_kafka",
    "outbox",
    "run",
    "skip",
]
