"""The clusters that the fault run relays into, and what it needs to know of each.

Each is given `until(condition, what)`, which waits, and fails the run if that takes too long.
"""

import asyncio
from contextlib import closing, suppress

import nats
from confluent_kafka import Consumer, KafkaException, TopicPartition

from ...support.kafka_cluster import run_kafka
from ...support.nats import run_nats, with_jetstream

MOVERS = "bank.public.movers"


class NatsTarget:
    roles = ("leader",)
    consumer = "consumer"

    def __init__(self, stack, until):
        self._servers = {server.name: server for server in stack.enter_context(run_nats(3))}
        self._urls = [server.url for server in self._servers.values()]
        self._until = until
        self.address = ",".join(self._urls)

    def _describe(self):
        with suppress(nats.errors.Error, TimeoutError):
            info = with_jetstream(self._urls, lambda js: js.stream_info("bank"), timeout=1)
            return info.cluster.leader and info

    def wait_for_the_load(self):
        self._until(lambda: (info := self._describe()) and info.state.last_seq > 100, "the load")

    def servers_by_role(self):
        return {"leader": self._servers[self._until(self._describe, "a leader").cluster.leader]}

    def overhear(self, cause, count):
        """Call `cause`, and return once the relay has sent `count` records, stored or not."""

        async def listen():
            async with await nats.connect(self._urls) as client:
                subscription = await client.subscribe(MOVERS)
                await client.flush()
                cause()
                with suppress(TimeoutError):
                    for _ in range(count):
                        await subscription.next_msg(10)
                    return True

        self._until(lambda: asyncio.run(listen()), "the burst")

    def wait_until_whole(self):
        """A replica that has fallen out of step still calls itself current, so ask each."""
        servers = self._servers.values()
        end = max(server.last_sequence() for server in servers)
        self._until(lambda: all(s.last_sequence() >= end for s in servers), "every replica")

    def summary(self):
        config = self._until(self._describe, "a leader").config
        return "in atomic batches" if config.allow_atomic else "one message at a time"


class KafkaTarget:
    roles = ("leader", "progress leader", "coordinator")
    consumer = "kafka_consumer"

    def __init__(self, stack, until):
        settings = {"num.partitions": 3, "auto.create.topics.enable": "false"}
        self._cluster = stack.enter_context(run_kafka(3, settings))
        self._admin = self._cluster.admin()
        self._until = until
        self.address = self._cluster.servers

    def _leader_of(self, topic):
        def find():
            with suppress(KafkaException, KeyError):
                number = self._admin.list_topics(timeout=2).topics[topic].partitions[0].leader
                return number >= 0 and self._cluster.brokers[number]

        return self._until(find, f"a leader of {topic}")

    def _reader(self, isolation="read_uncommitted"):
        config = {"bootstrap.servers": self.address, "group.id": "run", "log_level": 0}
        config |= {"enable.auto.commit": False, "enable.partition.eof": True}
        return closing(Consumer(config | {"isolation.level": isolation}))

    def wait_for_the_load(self):
        self._leader_of("bank.public.pgbench_accounts")

    def servers_by_role(self):
        # The test cluster keeps all transactions in one partition, whose leader coordinates them.
        topics = MOVERS, "bank.progress", "__transaction_state"
        return dict(zip(self.roles, map(self._leader_of, topics), strict=True))

    def overhear(self, cause, count):
        """Call `cause`, and return once `count` records are stored, committed or not."""

        def has_heard():
            heard.extend(each for each in reader.consume(count, 0.01) if not each.error())
            return len(heard) >= count

        heard = []
        with self._reader() as reader:
            partitions = [TopicPartition(MOVERS, number) for number in range(3)]
            for partition in partitions:
                partition.offset = reader.get_watermark_offsets(partition, timeout=60)[1]
            reader.assign(partitions)
            reader.poll(10)  # It is connected once it has reached an end.
            cause()
            self._until(has_heard, "the burst", pause=0)

    def wait_until_whole(self):
        self._cluster.wait_until_whole()

    def summary(self):
        aborted = self._count("read_uncommitted") - self._count("read_committed")
        return f"{aborted} aborted records in {MOVERS}"

    def _count(self, isolation):
        with self._reader(isolation) as reader:
            reader.assign([TopicPartition(MOVERS, number, 0) for number in range(3)])
            count, ended = 0, set()
            while len(ended) < 3:
                if (message := reader.poll(60)).error():
                    ended.add(message.partition())
                else:
                    count += 1
            return count


TARGETS = {"nats": NatsTarget, "kafka": KafkaTarget}
