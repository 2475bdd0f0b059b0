"""Finding, creating and reading Kafka's topics. These calls block, so they run in a thread."""

import time
from collections.abc import Mapping
from contextlib import closing, suppress
from functools import partial
from typing import Any

from confluent_kafka import Consumer, KafkaError, KafkaException, Message, TopicPartition
from confluent_kafka.admin import AdminClient, ClusterMetadata, NewTopic  # type: ignore[attr-defined]
from trio.from_thread import check_cancelled

from .. import ConnectError, InvalidConfigError
from ._errors import BrokerError
from ._kafka_calls import REFUSALS, STEP, Patience, in_background, result_of
from ._sink import Retry

# The short ones come first, since the client reports a refusal only once a call has timed out.
_CONNECT_TIMEOUTS = (0.25, 0.5, 1, 2, 4, 8, 16)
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


class _Complaints:
    """What a client has said about its connections, which the errors of its calls leave out."""

    def __init__(self) -> None:
        self.latest = ""
        self.all_have_failed = False

    def __call__(self, error: KafkaError) -> None:
        if error.code() == KafkaError._ALL_BROKERS_DOWN:  # This one does not say why.
            self.all_have_failed = True
        else:
            self.latest = error.str()


class KafkaTopics:
    _admin: AdminClient  # Set by `connect`.

    def __init__(self, config: Mapping[str, Any], patience: Patience) -> None:
        self._config = {k: v for k, v in config.items() if not k.startswith(_FOR_PRODUCERS)}
        self._group = self._config.pop("group.id", "gpool-relay")
        self._patience = patience
        self._complaints = _Complaints()

    def connect(self) -> None:
        """Return once any one of the brokers has answered."""
        own: dict[str, Any] = {"allow.auto.create.topics": False, "error_cb": self._complaints}
        try:
            self._admin = AdminClient(self._config | own)
        except KafkaException as exception:
            raise InvalidConfigError(f"config: {exception.args[0].str()}") from None
        for timeout in _CONNECT_TIMEOUTS:
            with suppress(KafkaException):
                in_background(partial(self._admin.list_topics, timeout=timeout))
                return
            self._admin.poll(0)
            if self._complaints.all_have_failed and self._complaints.latest:
                break
        reason = self._complaints.latest or f"no answer within {sum(_CONNECT_TIMEOUTS):.0f} s"
        raise ConnectError(f"cannot connect to Kafka: {reason}")

    def close(self) -> None:
        vars(self).pop("_admin", None)  # Its threads end with its last reference.

    def explain(self, reason: Retry) -> Retry:
        """Add to a timeout what the client has said since the last one, such as a failed login."""
        self._complaints.latest = ""
        self._admin.poll(0)
        return Retry(f"{reason}. {self._complaints.latest}") if self._complaints.latest else reason

    def partitions(self, topic: str, compacted: bool = False) -> list[int]:
        """Return a topic's partitions as they are now. Create it if it is missing."""
        with self._patience.attempt() as deadline:
            while time.monotonic() < deadline:
                cluster = self._describe(self._admin, topic)
                found = cluster.topics[topic]
                if found.error is None and found.partitions:
                    return sorted(found.partitions)
                if found.error is not None and found.error.code() in REFUSALS:
                    raise BrokerError(f"Kafka refused the topic {topic!r}: {found.error.str()}")
                if cluster.controller_id in cluster.brokers:
                    self._create(topic, compacted)
                else:  # Asking is enough, if the broker allows that.
                    config = self._config | {"allow.auto.create.topics": True}
                    self._describe(AdminClient(config), topic)
                time.sleep(0.02)
                check_cancelled()
            raise Retry(f"the topic {topic!r} is not there yet")

    def _describe(self, admin: AdminClient, topic: str) -> ClusterMetadata:
        return in_background(partial(admin.list_topics, topic, timeout=self._patience.seconds))

    def _create(self, topic: str, compacted: bool) -> None:
        config = {"cleanup.policy": "compact"} if compacted else {}
        wanted = NewTopic(topic, 1 if compacted else -1, config=config)  # -1 is the default.
        creations = self._admin.create_topics([wanted], request_timeout=self._patience.seconds)
        try:
            result_of(creations[topic])
        except KafkaException as exception:
            if (error := exception.args[0]).code() in REFUSALS:
                raise BrokerError(f"cannot create the topic {topic!r}: {error.str()}") from None
            if error.code() != KafkaError.TOPIC_ALREADY_EXISTS:
                raise

    def read_last(self, topic: str, end: int, passing_over: bytes) -> Message | None:
        """Return the last committed record in a topic's first partition, but for one key's.

        This waits until every transaction with a record before the offset `end` has ended.
        """
        # Markers and aborted records take offsets too, so it may lie some way back.
        start, reach, last = end + 1, 16, None
        while last is None and start > 0:
            start, reach = max(0, end - reach), reach * 16
            last = self.read_on(topic, start, passing_over, at_least_to=end)
        return last

    def read_on(
        self, topic: str, start: int, passing_over: bytes, at_least_to: int = 0
    ) -> Message | None:
        """Read from `start` for as far as a consumer can now, and return the last record."""
        last, reason = None, "it does not answer"
        consumer = Consumer(self._config | _READING | {"group.id": self._group})
        with closing(consumer), self._patience.attempt() as deadline:
            consumer.assign([TopicPartition(topic, 0, start)])
            while time.monotonic() < deadline:
                check_cancelled()
                if (message := consumer.poll(STEP)) is None:
                    continue
                if (error := message.error()) is None:
                    last = last if message.key() == passing_over else message
                elif error.code() == KafkaError.GROUP_AUTHORIZATION_FAILED:
                    continue  # The client insists on having a group, but makes no use of it.
                elif error.code() != KafkaError._PARTITION_EOF:
                    raise KafkaException(error)
                elif (message.offset() or 0) >= at_least_to:
                    return last
                else:  # Or a follower, chosen by `client.rack`, is lagging.
                    reason = f"a transaction is still open at offset {message.offset()}"
            raise Retry(f"cannot read the topic {topic!r}: {reason}")
