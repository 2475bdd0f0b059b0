"""The Kafka sink's producer, and its transactions. These calls block, so they run in a thread.

The client's errors become `Retry`, or one of ours.
"""

import secrets
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from confluent_kafka import KafkaError, KafkaException, Message, Producer
from trio.from_thread import check_cancelled

from .. import InvalidConfigError
from ._errors import BrokerError
from ._kafka_calls import REFUSALS, STEP, Patience
from ._kafka_topics import KafkaTopics
from ._sink import Retry, SinkRecord, lost, too_large

_LIMITS = "message.max.bytes in the relay's config, and the topic's max.message.bytes,"
_ABORT_TIMEOUT = 1.0
_PROGRESS, _BARRIER = b"progress", b"barrier"  # The keys of the progress topic.
_NO_RECEIPT = KafkaError(KafkaError._INCONSISTENT, "the broker has not acknowledged every record")

# Keys go where Java's clients put them, and records without a key all go to one partition.
_DEFAULTS = {"partitioner": "murmur2", "client.id": "gpool-relay", "batch.size": 1_000_000}


class KafkaClient:
    def __init__(self, config: Mapping[str, Any]) -> None:
        self._config = {**_DEFAULTS, **config}
        self._patience = Patience()
        self.topics = KafkaTopics(self._config, self._patience)
        self._config.pop("group.id", None)
        self._producer: Producer | None = None
        self._in_transaction = False
        self._existing: set[str] = set()  # The topics that are known to exist.
        self._need_keys: set[str] = set()  # Those that have refused a mark without a key.
        self._committed: dict[tuple[str, int], int] = {}  # The last offset in each partition.
        self._smaller_batches: dict[str, int] = {}  # A `batch.size`, once one has been refused.

    def close(self) -> None:
        self.abort()
        self.topics.close()

    def abort(self) -> None:
        """Abort what is open if that is quick, since consumers cannot read past it until then."""
        if self._producer is not None and self._in_transaction:
            with suppress(KafkaException):
                self._producer.abort_transaction(_ABORT_TIMEOUT)
        self._drop_producer()

    def _drop_producer(self) -> None:
        producer, self._producer, self._in_transaction = self._producer, None, False
        if producer is not None:
            with suppress(KafkaException):  # One that was fenced says so again.
                producer.purge(blocking=False)
                producer.poll(0)

    def forget_earlier_runs(self) -> None:
        self._committed.clear()
        self._smaller_batches.clear()

    def take_over(self, default_id: str, topic: str) -> bytes | None:
        """Fence every other producer, and return the last state that any has committed to `topic`.

        A reader sees nothing past a transaction that is still open, and a broker that has just
        lost the lead gives an old end. So the end is found by storing a *barrier*, a record that
        only the true leader can acknowledge. All before it is read, and the barrier is aborted.
        """
        self._drop_producer()
        self._existing.clear()
        config = {"transactional.id": default_id} | self._config | self._smaller_batches
        try:
            self._producer = producer = Producer(config)
        except KafkaException as exception:
            raise InvalidConfigError(f"config: {exception.args[0].str()}") from None
        self._patience.see_through(producer.init_transactions)
        self.topics.partitions(topic, compacted=True)
        with self._patience.attempt():
            delivery = self._begin()
            delivery.send(SinkRecord(topic, _BARRIER, None, "the relay's progress"), 0)
            delivery.wait()
        self._patience.see_through(producer.abort_transaction)
        self._in_transaction = False
        last = self.topics.read_last(topic, delivery.offsets[topic, 0], passing_over=_BARRIER)
        if _offset(last) < self._committed.get((topic, 0), -1):
            raise _shrunk(topic)
        return None if last is None else last.value() or b""

    def peek(self, topic: str) -> bytes | None:
        """Return a state that was committed after this client's last, if one can be read yet."""
        own = self._committed.get((topic, 0), -1)
        self.topics.partitions(topic, compacted=True)
        last = self.topics.read_on(topic, max(own, 0), passing_over=_BARRIER)
        return (last.value() or b"") if last is not None and _offset(last) > own else None

    def _begin(self) -> "_Delivery":
        assert self._producer is not None
        self._producer.begin_transaction()
        self._in_transaction = True
        batch_size = int((self._config | self._smaller_batches)["batch.size"])
        return _Delivery(self._producer, self._committed, batch_size)

    def commit(self, records: Sequence[SinkRecord], topic: str, state: bytes) -> None:
        """Store `records` and then `state`, which goes to the first partition of `topic`."""
        assert self._producer is not None
        with self._patience.attempt():
            delivery = self._begin()
            try:
                for record in records:
                    self._send(delivery, record)
                delivery.wait()
            except BatchTooLarge as refusal:
                self._smaller_batches["batch.size"] = refusal.size // 2
                raise
            except _Invalid as refusal:
                # A compacted topic takes nothing without a key, and says so in no other way.
                marked = {record.topic for record in records if record.everywhere}
                if compacted := marked & refusal.topics - self._need_keys:
                    self._need_keys |= compacted
                    raise Retry("a compacted topic has refused a record without a key") from None
                raise BrokerError(*refusal.args) from None
            delivery.send(SinkRecord(topic, _PROGRESS, state, "the relay's progress"), 0)
            delivery.wait()
        self._patience.see_through(self._producer.commit_transaction)
        self._in_transaction = False
        self._committed |= delivery.offsets

    def _send(self, delivery: "_Delivery", record: SinkRecord) -> None:
        if not record.everywhere:
            if record.topic not in self._existing:
                self.topics.partitions(record.topic)
                self._existing.add(record.topic)
            delivery.send(record)
            return
        if record.topic in self._need_keys:
            record = record._replace(key=_key_for_mark(record))
        for partition in self.topics.partitions(record.topic):
            delivery.send(record, partition)


def _key_for_mark(record: SinkRecord) -> bytes:
    """No two are alike, so compaction keeps them all."""
    unique = secrets.token_hex(8).encode()
    if (record.value or b"").startswith(b'{"schema":'):  # Then Connect needs one for the key too.
        return b'{"schema":{"type":"string","optional":false},"payload":"__gpool_mark %s"}' % unique
    return b'{"__gpool_mark":"%s"}' % unique


def _offset(message: Message | None) -> int:
    return -1 if message is None else message.offset() or 0


def _size(message: Message) -> int:
    return len(message) + len(message.key() or b"")


def _shrunk(topic: str) -> Exception:
    return lost(f"the Kafka topic {topic!r} lacks records that it had acknowledged")


class BatchTooLarge(Retry):
    """The broker's limit is on a whole batch, so its records may yet fit in smaller ones."""

    def __init__(self, size: int) -> None:
        super().__init__(f"a batch of {size:,} bytes was too large")
        self.size = size


class _Invalid(BrokerError):
    def __init__(self, topics: set[str], reason: str) -> None:
        super().__init__(
            f"Kafka refused records for {', '.join(sorted(topics))}: {reason}. If that topic is "
            "compacted, it takes no table without a key"
        )
        self.topics = topics


class _Delivery:
    """The records of one transaction, on their way. None may be missing when it commits."""

    def __init__(
        self, producer: Producer, committed: Mapping[tuple[str, int], int], batch_size: int
    ) -> None:
        self.offsets: dict[tuple[str, int], int] = {}
        self._producer = producer
        self._committed = committed
        self._batch_size = batch_size
        self._about: dict[str, str] = {}
        self._failures: list[tuple[KafkaError, Message]] = []
        self._shrunk: str | None = None

    def send(self, record: SinkRecord, partition: int = -1) -> None:
        self._about[record.topic] = record.about
        while True:
            try:
                return self._producer.produce(
                    record.topic,
                    record.value,
                    record.key,
                    partition,
                    on_delivery=self._note,
                    headers=list(record.headers),
                )
            except BufferError:
                if not len(self._producer):  # It would not fit in the empty queue.
                    raise too_large(record, "queue.buffering.max.kbytes") from None
                self.wait()
            except KafkaException as exception:
                if exception.args[0].code() == KafkaError.MSG_SIZE_TOO_LARGE:
                    raise too_large(record, _LIMITS) from None
                self._producer.poll(0)
                self._check()  # An earlier record's failure is the real cause, if there is one.
                raise

    def _note(self, error: KafkaError | None, message: Message) -> None:
        if error is not None:
            self._failures.append((error, message))
        elif (offset := message.offset()) is None:
            # librdkafka reports a refused batch as stored if the one behind it was stored. Kafka
            # lets a producer's first batch for a partition be overtaken in that way, as when the
            # topic is new or its leader has just moved. Only an offset comes from the broker.
            self._failures.append((_NO_RECEIPT, message))
        else:
            place = message.topic() or "", message.partition() or 0
            self.offsets[place] = offset
            if offset <= self._committed.get(place, -1):
                self._shrunk = place[0]

    def wait(self) -> None:
        while self._producer.flush(STEP) and not self._failures:
            check_cancelled()
        self._check()

    def _failed_with(self, code: int) -> list[Message]:
        return [message for error, message in self._failures if error.code() == code]

    def _check(self) -> None:
        if self._shrunk is not None:
            raise _shrunk(self._shrunk)
        if refused := self._failed_with(KafkaError.MSG_SIZE_TOO_LARGE):
            largest = max(refused, key=_size)
            # A record is to blame only if it had a batch to itself.
            if len(refused) > 1 and _size(largest) < self._batch_size and self._batch_size > 1:
                raise BatchTooLarge(max(2, min(self._batch_size, sum(map(_size, refused)))))
            topic = largest.topic() or ""
            record = SinkRecord(topic, largest.key(), largest.value(), self._about[topic])
            raise too_large(record, _LIMITS)
        if invalid := self._failed_with(KafkaError.INVALID_RECORD):
            topics = {message.topic() or "" for message in invalid}
            raise _Invalid(topics, KafkaError(KafkaError.INVALID_RECORD).str())
        if self._failures:
            errors = [error for error, _ in self._failures]
            raise KafkaException(next((e for e in errors if e.code() in REFUSALS), errors[0]))
