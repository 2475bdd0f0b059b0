"""Relays changes into Kafka or NATS JetStream, exactly once, in Debezium's JSON format.

The brokers' clients come with the extras "kafka" and "nats".
"""

from ._errors import BrokerError, FencedError, RecordTooLargeError
from ._open import open_jetstream, open_kafka
from ._run import run
from ._sink import Sink, SinkRecord

__all__ = [
    "BrokerError",
    "FencedError",
    "RecordTooLargeError",
    "Sink",
    "SinkRecord",
    "open_jetstream",
    "open_kafka",
    "run",
]
