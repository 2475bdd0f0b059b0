"""The calls that the Kafka sink makes of confluent-kafka. They block, so they run in a thread.

Nothing can interrupt one of the client's calls. So each has a short timeout, and a cancellation
is looked for between them. Its errors become `Retry`, or one of ours.
"""

import secrets
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from confluent_kafka import Consumer, KafkaError, KafkaException, Message, Producer, TopicPartition
from confluent_kafka.admin import AdminClient, NewTopic  # type: ignore[attr-defined]
from trio.from_thread import check_cancelled

from .. import ConnectError, InvalidConfigError
from ._errors import BrokerError
from ._sink import Retry, SinkRecord, lost, too_large

_STEP = 0.2  # The timeout of a call that the next one continues.
_REQUEST = 1.0  # The timeout of a call that has to start over.
_PATIENCE = 10.0
_LIMITS = "message.max.bytes in the relay's config, and the topic's max.message.bytes,"

# Keys go where Java's clients put them, and records without a key all go to one partition.
_DEFAULTS = {"partitioner": "murmur2", "client.id": "gpool-relay"}
# librdkafka warns of these if they are given to a consumer.
_FOR_PRODUCERS = (
    *("transaction", "enable.idempotence", "acks", "request.required", "partitioner", "linger"),
    *("queue.buffering", "batch.", "compression", "delivery.", "message.timeout", "retries"),
)
_READING = {
    "isolation.level": "read_committed",
    "enable.partition.eof": True,
    "enable.auto.commit": False,
    "auto.offset.reset": "earliest",
    "fetch.wait.max.ms": 10,
}
_REFUSALS = {
    KafkaError.CLUSTER_AUTHORIZATION_FAILED,
    KafkaError.GROUP_AUTHORIZATION_FAILED,
    KafkaError.TOPIC_AUTHORIZATION_FAILED,
    KafkaError.TRANSACTIONAL_ID_AUTHORIZATION_FAILED,
    KafkaError.INVALID_CONFIG,
    KafkaError.INVALID_RECORD,
    KafkaError.INVALID_REPLICATION_FACTOR,
    KafkaError.INVALID_TRANSACTION_TIMEOUT,
    KafkaError.POLICY_VIOLATION,
    KafkaError.TOPIC_EXCEPTION,
    KafkaError.UNSUPPORTED_VERSION,
    KafkaError._UNSUPPORTED_FEATURE,
}


@contextmanager
def _translating_errors() -> Iterator[None]:
    try:
        yield
    except KafkaException as exception:
        error = exception.args[0]
        if error.code() in _REFUSALS:
            raise BrokerError(f"Kafka refused the relay: {error.str()}") from exception
        raise Retry(error.str()) from exception


def _see_through(call: Callable[[float], object]) -> None:
    """Make a transactional call, which goes on in the background after it has timed out."""
    deadline = time.monotonic() + _PATIENCE
    while True:
        try:
            call(_STEP)
            return
        except KafkaException as exception:
            if not exception.args[0].retriable() or time.monotonic() > deadline:
                raise
        check_cancelled()


class KafkaClient:
    _admin: AdminClient  # Set by `connect`.

    def __init__(self, config: Mapping[str, Any]) -> None:
        self._config = {**_DEFAULTS, **config}
        self._common = {k: v for k, v in self._config.items() if not k.startswith(_FOR_PRODUCERS)}
        self._group = self._common.pop("group.id", "gpool-relay")
        self._config.pop("group.id", None)
        self._producer: Producer | None = None
        self._in_transaction = False
        self._topics: set[str] = set()  # Those that are known to exist.
        self._need_keys: set[str] = set()  # Those that have refused a mark without a key.
        self._committed: dict[tuple[str, int], int] = {}  # The last offset in each partition.

    def connect(self) -> None:
        errors: list[KafkaError] = []

        def note(error: KafkaError) -> None:
            if error.code() != KafkaError._ALL_BROKERS_DOWN:  # That one does not say why.
                errors[:] = [error]

        try:
            own: dict[str, Any] = {"allow.auto.create.topics": False, "error_cb": note}
            self._admin = AdminClient(self._common | own)
        except KafkaException as exception:
            raise InvalidConfigError(f"config: {exception.args[0].str()}") from None
        deadline = time.monotonic() + _PATIENCE
        while not errors and time.monotonic() < deadline:
            with suppress(KafkaException):
                self._admin.list_topics(timeout=_REQUEST)
                return
            self._admin.poll(0)
            check_cancelled()
        reason = errors[0].str() if errors else f"no answer within {_PATIENCE:g} s"
        raise ConnectError(f"cannot connect to Kafka: {reason}")

    def close(self) -> None:
        self.abort()
        vars(self).pop("_admin", None)  # Its threads end with its last reference.

    def abort(self) -> None:
        """Abort what is open if that is quick, since consumers cannot read past it until then."""
        if self._producer is not None and self._in_transaction:
            with suppress(KafkaException):
                self._producer.abort_transaction(_REQUEST)
        self._drop_producer()

    def _drop_producer(self) -> None:
        producer, self._producer, self._in_transaction = self._producer, None, False
        if producer is not None:
            with suppress(KafkaException):  # One that was fenced says so again.
                producer.purge(blocking=False)
                producer.poll(0)

    def fence(self, default_id: str) -> None:
        """Start a new producer. The broker fences the others, and settles what they left open."""
        self._drop_producer()
        self._topics.clear()
        self._admin.poll(0)  # Or its reports of a long outage would pile up.
        try:
            self._producer = Producer({"transactional.id": default_id} | self._config)
        except KafkaException as exception:
            raise InvalidConfigError(f"config: {exception.args[0].str()}") from None
        with _translating_errors():
            _see_through(self._producer.init_transactions)

    def forget_offsets(self) -> None:
        self._committed.clear()

    def partitions(self, topic: str, compacted: bool = False) -> list[int]:
        """Return a topic's partitions as they are now. Create it if it is missing."""
        deadline = time.monotonic() + _PATIENCE
        with _translating_errors():
            while time.monotonic() < deadline:
                cluster = self._admin.list_topics(topic, timeout=_REQUEST)
                found = cluster.topics[topic]
                if found.error is None and found.partitions:
                    self._topics.add(topic)
                    return sorted(found.partitions)
                if found.error is not None and found.error.code() in _REFUSALS:
                    raise BrokerError(f"Kafka refused the topic {topic!r}: {found.error.str()}")
                if cluster.controller_id in cluster.brokers:
                    self._create(topic, compacted)
                elif self._producer is not None:  # Asking is enough, if the broker allows that.
                    self._producer.list_topics(topic, timeout=_REQUEST)
                time.sleep(0.02)
                check_cancelled()
        raise Retry(f"the topic {topic!r} is not there yet")

    def _create(self, topic: str, compacted: bool) -> None:
        config = {"cleanup.policy": "compact"} if compacted else {}
        wanted = NewTopic(topic, 1 if compacted else -1, config=config)  # -1 is the default.
        creation = self._admin.create_topics([wanted], request_timeout=_PATIENCE)[topic]
        while not creation.done():
            time.sleep(0.01)
            check_cancelled()
        try:
            creation.result()
        except KafkaException as exception:
            if (error := exception.args[0]).code() in _REFUSALS:
                raise BrokerError(f"cannot create the topic {topic!r}: {error.str()}") from None
            if error.code() != KafkaError.TOPIC_ALREADY_EXISTS:
                raise

    def read_last(self, topic: str) -> bytes | None:
        """Return the last committed value in a topic's first partition."""
        consumer = Consumer(self._common | _READING | {"group.id": self._group})
        try:
            with _translating_errors():
                first, end = consumer.get_watermark_offsets(
                    TopicPartition(topic, 0), timeout=2 * _REQUEST
                ) or (None, None)
                if first is None or end is None:
                    raise Retry(f"no answer about the topic {topic!r}")
                # Markers and aborted records take offsets too, so it may lie some way back.
                start, reach, last = end, 16, None
                while last is None and start > first:
                    start, reach = max(first, end - reach), reach * 16
                    last = _read_to_end(consumer, TopicPartition(topic, 0, start), end)
        finally:
            consumer.close()
        offset = -1 if last is None else last.offset() or 0
        if offset < self._committed.get((topic, 0), -1):
            raise lost(f"the Kafka topic {topic!r} lacks records that it had acknowledged")
        return None if last is None else last.value()

    def commit(self, records: Sequence[SinkRecord], topic: str, state: bytes) -> None:
        """Store `records` and then `state`, which goes to the first partition of `topic`."""
        assert self._producer is not None
        delivery = _Delivery(self._producer, self._committed)
        with _translating_errors():
            self._producer.begin_transaction()
            self._in_transaction = True
            try:
                for record in records:
                    self._send(delivery, record)
                delivery.wait()
            except KafkaException:
                # A compacted topic takes nothing without a key, and says so in no other way.
                marked = {record.topic for record in records if record.everywhere}
                if compacted := marked & delivery.invalid_topics - self._need_keys:
                    self._need_keys |= compacted
                    raise Retry("a compacted topic has refused a record without a key") from None
                raise
            delivery.send(SinkRecord(topic, b"progress", state, "the relay's progress"), 0)
            delivery.wait()
            _see_through(self._producer.commit_transaction)
        self._in_transaction = False
        self._committed |= delivery.offsets

    def _send(self, delivery: "_Delivery", record: SinkRecord) -> None:
        if not record.everywhere:
            if record.topic not in self._topics:
                self.partitions(record.topic)
            delivery.send(record)
            return
        if record.topic in self._need_keys:  # No two are alike, so compaction keeps them all.
            record = record._replace(key=b'{"__gpool_mark":"%s"}' % secrets.token_hex(8).encode())
        for partition in self.partitions(record.topic):
            delivery.send(record, partition)


class _Delivery:
    """The records of one transaction, on their way. None may be missing when it commits."""

    def __init__(self, producer: Producer, committed: Mapping[tuple[str, int], int]) -> None:
        self.offsets: dict[tuple[str, int], int] = {}
        self._producer = producer
        self._committed = committed
        self._about: dict[str, str] = {}
        self._failures: list[tuple[KafkaError, Message]] = []
        self._shrunk: str | None = None

    @property
    def invalid_topics(self) -> set[str | None]:
        return {m.topic() for e, m in self._failures if e.code() == KafkaError.INVALID_RECORD}

    def send(self, record: SinkRecord, partition: int = -1) -> None:
        topic, key, value, self._about[record.topic], headers, _ = record
        while True:
            try:
                return self._producer.produce(
                    topic, value, key, partition, on_delivery=self._note, headers=list(headers)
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
        elif (offset := message.offset()) is not None:
            place = message.topic() or "", message.partition() or 0
            self.offsets[place] = offset
            if offset <= self._committed.get(place, -1):
                self._shrunk = place[0]

    def wait(self) -> None:
        while self._producer.flush(_STEP) and not self._failures:
            check_cancelled()
        self._check()

    def _check(self) -> None:
        if self._shrunk is not None:
            raise lost(f"the Kafka topic {self._shrunk!r} lacks records that it had acknowledged")
        sizes = [m for error, m in self._failures if error.code() == KafkaError.MSG_SIZE_TOO_LARGE]
        if sizes:  # The broker refuses a whole batch, so the largest in it is named.
            largest = max(sizes, key=len)
            topic = largest.topic() or ""
            record = SinkRecord(topic, largest.key(), largest.value(), self._about[topic])
            raise too_large(record, _LIMITS)
        if self._failures:
            refused = [error for error, _ in self._failures if error.code() in _REFUSALS]
            raise KafkaException(refused[0] if refused else self._failures[0][0])


def _read_to_end(consumer: Consumer, start: TopicPartition, end: int) -> Message | None:
    consumer.assign([start])
    last, deadline = None, time.monotonic() + _PATIENCE
    while time.monotonic() < deadline:
        check_cancelled()
        if (message := consumer.poll(_STEP)) is None:
            continue
        if (error := message.error()) is None:
            last = message
        elif error.code() != KafkaError._PARTITION_EOF:
            raise KafkaException(error)
        elif (message.offset() or 0) >= end:  # A follower, chosen by `client.rack`, may lag.
            return last
    raise Retry(f"cannot read the topic {start.topic!r}")
