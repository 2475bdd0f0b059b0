"""Each broker as the tests see it: a way to open its sink, and a consumer's view of it."""

import json
import uuid
from contextlib import closing
from typing import Any, NamedTuple

import trio
from confluent_kafka import OFFSET_BEGINNING, Consumer, KafkaError, TopicPartition

import gpool.relay
from gpool.relay import SinkRecord

from ..support.nats import messages, with_jetstream


class Seen(NamedTuple):
    topic: str
    """Without the prefix."""
    key: Any
    value: Any
    headers: dict
    partition: int = 0

    @property
    def op(self):
        if self.value is None:
            return "tombstone"
        return self.value.get("op") if isinstance(self.value, dict) else None


def _parse(data):
    return json.loads(data) if data else None


def _parse_headers(pairs):
    """Debezium's are JSON, and those of transforms are text. The broker's are left out."""
    return {
        name: _parse(text) if name.startswith("__") else text
        for name, text in pairs
        if not name.startswith(("Nats-", "Gpool-"))
    }


def numbered(broker, ids):
    """Return what a sink's `write` takes: an insert into `items` for each id, with its progress."""
    topic, value = f"{broker.prefix}.public.items", b'{"op":"c"}'
    return [(SinkRecord(topic, b'{"id":%d}' % id, value, "items"), f"after {id}") for id in ids]


class Broker:
    def __init__(self):
        self.prefix = f"shop{uuid.uuid4().hex[:8]}"

    async def records(self, topic=None):
        """Return all records but the relay's own, in order within each partition."""
        found = await trio.to_thread.run_sync(self._read)
        found = [each for each in found if each.topic not in ("heartbeat", "progress")]
        return [each for each in found if topic in (None, each.topic)]

    async def until(self, condition, topic=None):
        with trio.fail_after(30):
            while not condition(found := await self.records(topic)):
                await trio.sleep(0.02)
        return found


class JetStream(Broker):
    partitions = 1

    def __init__(self, server):
        super().__init__()
        self.server = server

    def open(self, url=None, **options):
        return gpool.relay.open_jetstream(url or self.server.url, stream=self.prefix, **options)

    async def do(self, job):
        return await trio.to_thread.run_sync(with_jetstream, self.server.url, job)

    def _read(self):
        async def read(jetstream):
            if self.prefix not in [each.config.name for each in await jetstream.streams_info()]:
                return []
            return [self._seen(message) async for message in messages(jetstream, self.prefix)]

        return with_jetstream(self.server.url, read)

    def _seen(self, message):
        headers = message.headers or {}
        topic = message.subject.removeprefix(f"{self.prefix}.")
        key, value = _parse(headers.get("Gpool-Key")), _parse(message.data)
        return Seen(topic, key, value, _parse_headers(headers.items()))


class Kafka(Broker):
    def __init__(self, servers):
        super().__init__()
        self.config = {"bootstrap.servers": servers, "log_level": 2}

    def open(self, **config):
        return gpool.relay.open_kafka(self.config | config)

    def _consumer(self, config=None):
        own = {"group.id": "test", "enable.partition.eof": True, "enable.auto.commit": False}
        return Consumer(self.config | own | {"fetch.wait.max.ms": 5} | (config or {}))

    def end_of(self, topic, isolation="read_uncommitted"):
        """Return the offset up to which a topic's first partition can be read."""
        with closing(self._consumer({"isolation.level": isolation})) as consumer:
            partition = TopicPartition(f"{self.prefix}.{topic}", 0)
            return consumer.get_watermark_offsets(partition, timeout=20)[1]

    @property
    def partitions(self):
        """How many the topic of `items` has."""
        consumer, topic = self._consumer(), f"{self.prefix}.public.items"
        try:
            return len(consumer.list_topics(timeout=10).topics[topic].partitions)
        finally:
            consumer.close()

    def _read(self):
        consumer, found = self._consumer(), []
        try:
            unread = {
                (name, partition)
                for name, topic in consumer.list_topics(timeout=10).topics.items()
                for partition in topic.partitions
                if name.startswith(f"{self.prefix}.") and name != f"{self.prefix}.progress"
            }
            consumer.assign([TopicPartition(*each, OFFSET_BEGINNING) for each in unread])
            while unread:
                message = consumer.poll(20)
                if message.error() is None:
                    found.append(self._seen(message))
                else:
                    assert message.error().code() == KafkaError._PARTITION_EOF
                    unread.discard((message.topic(), message.partition()))
            return found
        finally:
            consumer.close()

    def _seen(self, message):
        topic = message.topic().removeprefix(f"{self.prefix}.")
        headers = _parse_headers((name, text.decode()) for name, text in message.headers() or ())
        key, value = _parse(message.key()), _parse(message.value())
        return Seen(topic, key, value, headers, message.partition())
