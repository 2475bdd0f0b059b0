"""Each broker as the tests see it: a way to open its sink, and a consumer's view of it."""

import json
import uuid
from typing import Any, NamedTuple

import trio
from confluent_kafka import OFFSET_BEGINNING, Consumer, KafkaError, TopicPartition

import gpool.relay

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
        return self.value["op"] if self.value else "tombstone"


def _parse(data):
    return json.loads(data) if data else None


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
        moves = {name: _parse(text) for name, text in headers.items() if name.startswith("__")}
        return Seen(topic, _parse(headers.get("Gpool-Key")), _parse(message.data), moves)


class Kafka(Broker):
    def __init__(self, servers):
        super().__init__()
        self.config = {"bootstrap.servers": servers, "log_level": 2}

    def open(self, **config):
        return gpool.relay.open_kafka(self.config | config)

    def _consumer(self):
        own = {"group.id": "test", "enable.partition.eof": True, "enable.auto.commit": False}
        return Consumer(self.config | own | {"fetch.wait.max.ms": 5})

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
        headers = {name: _parse(value) for name, value in message.headers() or ()}
        key, value = _parse(message.key()), _parse(message.value())
        return Seen(topic, key, value, headers, message.partition())
