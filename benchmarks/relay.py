"""Changes a second through the relay: into JetStream, into Kafka, and into its envelope alone.

Usage: python -m benchmarks.relay [jetstream] [kafka] [envelope] [--debezium] [--replicas N]

Each side takes its turn in each round, and reads the same backlog from a copy of one slot. The
bare loops get the relay's records ready-made, so they do none of its reading or encoding.
"""

import argparse
import asyncio
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from statistics import median
from typing import Any

import nats
import psycopg
import trio
from confluent_kafka import OFFSET_BEGINNING, Consumer, TopicPartition

import gpool
import gpool.relay
from gpool.testing import temporary_server
from integration.relay.debezium.engine import Connect, run_connect, run_debezium, version
from integration.support.java import KAFKA_VERSION, SMALL
from integration.support.kafka_cluster import KafkaCluster, run_kafka
from integration.support.nats import run_nats, with_jetstream
from integration.support.servers import run_sql

from . import data
from .changes import write_backlog

Side = Callable[[], float]
WORKS = ("jetstream", "kafka", "envelope")
FULL_SPEED = ("-Xmx2g", "-XX:+UseParallelGC")  # For Java, with its optimising compiler on.
DEBEZIUM = {"slot.name": "run", "publication.name": "changes", "snapshot.mode": "no_data"}
DEBEZIUM["poll.interval.ms"] = "5"


class Done(Exception):
    pass


class CountingSink:
    """Passes records on to a real sink, if there is one, and ends the run after the last."""

    def __init__(self, rows: int, sink: Any = None, kept: list[Any] | None = None) -> None:
        self._left, self._sink, self._kept = rows, sink, kept

    async def start(self, topic_prefix: str) -> str | None:
        return self._sink and await self._sink.start(topic_prefix)

    async def check_fence(self) -> None:
        pass

    async def write(self, records: list[Any], progress: str) -> None:
        if self._sink is not None:
            await self._sink.write(records, progress)
        if self._kept is not None:
            self._kept += (record for record, _ in records)
        self._left -= len(records)
        if self._left <= 0:
            raise Done


@contextmanager
def copied_slot(dsn: str) -> Iterator[None]:
    run_sql(dsn, "SELECT pg_copy_logical_replication_slot('backlog', 'run')")
    yield
    while run_sql(dsn, "SELECT FROM pg_replication_slots WHERE slot_name = 'run'"):
        with suppress(psycopg.errors.ObjectInUse):  # Its sender is still on the way out.
            run_sql(dsn, "SELECT pg_drop_replication_slot('run')")


@contextmanager
def new_stream(urls: list[str], rows: int) -> Iterator[None]:
    url, config = urls[0], {"name": "shop", "subjects": ["shop.>"], "num_replicas": len(urls)}
    config["allow_atomic"] = True  # A server from before 2.11 passes over what it does not know.
    for attempts_left in reversed(range(30)):  # A new cluster takes a moment to form.
        with suppress(*[nats.errors.Error] * bool(attempts_left)):
            with_jetstream(url, lambda js: js.add_stream(**config), timeout=1)
            break
        time.sleep(0.2)
    yield
    info = with_jetstream(url, lambda js: js.stream_info("shop", "shop.public.changes"))
    assert info.state.subjects == {"shop.public.changes": rows}, info.state
    with_jetstream(url, lambda js: js.delete_stream("shop"))


async def time_relay(dsn: str, sink: Any, prefix: str = "shop") -> float:
    async with gpool.open_subscriber(dsn, slot_name="run", publication_name="changes") as source:
        started = time.perf_counter()
        with suppress(Done):
            await gpool.relay.run(source, sink, topic_prefix=prefix, from_slot=True)
        return time.perf_counter() - started


def envelope(dsn: str, rows: int, kept: list[Any] | None = None) -> float:
    with copied_slot(dsn):
        return rows / trio.run(time_relay, dsn, CountingSink(rows, kept=kept))


def relay(dsn: str, urls: list[str], rows: int) -> float:
    async def main() -> float:
        async with gpool.relay.open_jetstream(urls[0], stream="shop") as sink:
            return await time_relay(dsn, CountingSink(rows, sink))

    with copied_slot(dsn), new_stream(urls, rows):
        return rows / trio.run(main)


def debezium(dsn: str, rows: int) -> float:
    """Only the second half of the backlog is timed, once the JVM has warmed up."""
    half = (rows - 1) // 2
    settings = DEBEZIUM | {"topic.prefix": "shop"}
    with copied_slot(dsn), run_debezium(dsn, str(half), settings, FULL_SPEED) as read_line:
        _, started, ended = (float(read_line()) for _ in range(3))
    return half / (ended - started)


def into_kafka(dsn: str, kafka: KafkaCluster, rows: int, fill: Callable[[str], None]) -> float:
    """The broker stamps each record as it comes, which times both sides alike.

    The first fifth is left out, since it holds the start of the relay or of the connector.
    """
    prefix = f"shop{uuid.uuid4().hex[:8]}"
    topic = f"{prefix}.public.changes"
    kafka.create_topic(topic, 1, message_timestamp_type="LogAppendTime")
    with copied_slot(dsn):
        fill(prefix)
    with closing(reader_of(kafka)) as consumer:
        consumer.assign([TopicPartition(topic, 0, OFFSET_BEGINNING)])
        stamps = [consumer.poll(30).timestamp()[1] for _ in range(rows)]
    kafka.delete_topic(topic)
    timed = [stamp for stamp in stamps if stamp > stamps[rows // 5]]
    return 1000 * len(timed) / max(1, stamps[-1] - stamps[rows // 5])


def reader_of(kafka: KafkaCluster) -> Consumer:
    config = {"bootstrap.servers": kafka.servers, "group.id": "reader", "enable.auto.commit": False}
    return Consumer(config | {"fetch.queue.backoff.ms": 10})


def fill_by_relay(dsn: str, kafka: KafkaCluster, rows: int, prefix: str) -> None:
    async def main() -> None:
        async with gpool.relay.open_kafka({"bootstrap.servers": kafka.servers}) as sink:
            await time_relay(dsn, CountingSink(rows, sink), prefix)

    trio.run(main)


def fill_by_connect(
    dsn: str, kafka: KafkaCluster, rows: int, connect: Connect, prefix: str
) -> None:
    partition = TopicPartition(f"{prefix}.public.changes", 0)
    settings = DEBEZIUM | {"name": prefix, "topic.prefix": prefix}
    with connect.connector(dsn, settings) as check, closing(reader_of(kafka)) as consumer:
        while consumer.get_watermark_offsets(partition, timeout=30)[1] < rows:
            check()
            time.sleep(0.25)


def compare_on_kafka(dsn: str, rows: int, rounds: int, warm_up: bool) -> None:
    tuning = FULL_SPEED if warm_up else SMALL
    batching = {"producer.batch.size": 1_000_000}  # The relay's own. Java's is 16 kB.
    with run_kafka(tuning=tuning) as kafka, run_connect(kafka.servers, batching, tuning) as connect:
        fills = {
            f"The relay, into Kafka {KAFKA_VERSION}": partial(fill_by_relay, dsn, kafka, rows),
            f"Debezium {version()}, in Connect": partial(
                fill_by_connect, dsn, kafka, rows, connect
            ),
        }
        sides = {name: partial(into_kafka, dsn, kafka, rows, fill) for name, fill in fills.items()}
        ours, theirs = sides.values()
        for side in (theirs, ours, theirs) if warm_up else ():  # Java compiles its code meanwhile.
            side()
        compare(dict(sides), rounds)


async def pipelined(client: Any, messages: list[Any]) -> None:
    jetstream = client.jetstream()
    for subject, payload, headers in messages:
        await jetstream.publish_async(subject, payload, headers=headers)
    await jetstream.publish_async_completed()


async def unanswered(client: Any, messages: list[Any]) -> None:
    """Only each thousandth is answered. With no chain, that proves nothing about the rest."""
    jetstream = client.jetstream()
    for left, (subject, payload, headers) in enumerate(messages, -len(messages) + 1):
        await (client if left % 1000 else jetstream).publish(subject, payload, headers=headers)


def bare(loop: Any, urls: list[str], records: list[Any]) -> float:
    messages = [(r.topic, r.value, {"Gpool-Key": r.key.decode()}) for r in records]

    async def main() -> float:
        async with await nats.connect(urls[0]) as client:
            started = time.perf_counter()
            await loop(client, messages)
            return time.perf_counter() - started

    with new_stream(urls, len(messages)):
        return len(messages) / asyncio.run(main())


def compare(sides: dict[str, Side], rounds: int) -> None:
    """Print each side's rate, and the first side's over it."""
    rates: dict[str, list[float]] = {name: [] for name in sides}
    for number in range(rounds):
        for name in reversed(sides) if number % 2 else sides:
            rates[name].append(sides[name]())
    ours = next(iter(rates.values()))
    for name, theirs in rates.items():
        ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
        cells = f"{median(ratios):.2f} | {min(ratios):.2f} to {max(ratios):.2f}"
        print(f"| {name} | {median(theirs):,.0f} | {'|' if theirs is ours else cells} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("works", nargs="*", default=["jetstream", "envelope"])
    parser.add_argument("--debezium", action="store_true", help="put it beside the envelope")
    parser.add_argument("--rows", type=int, default=50_000, help="a multiple of 100")
    parser.add_argument("--replicas", type=int, default=1, help="of the stream, each a server")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--smoke", action="store_true", help="only see that each side works")
    options = parser.parse_args()
    rows, rounds = (2000, 1) if options.smoke else (options.rows, options.rounds)
    if rows < 100 or rows % 100 or not {*options.works} <= {*WORKS}:
        parser.error(f"the works are {', '.join(WORKS)}, and rows is a multiple of 100")
    with ExitStack() as stack:
        dsn = stack.enter_context(temporary_server(autovacuum="off")).conninfo
        run_sql(dsn, f"{data.SCHEMA}; ALTER TABLE changes ADD PRIMARY KEY (id)")
        write_backlog(dsn, rows, 100)
        print("| Side | Changes a second | gpool's rate over it | Range |\n|---|---|---|---|")
        if "jetstream" in options.works:
            servers = stack.enter_context(run_nats(options.replicas))
            urls = [server.url for server in servers]
            records = list[Any]()
            envelope(dsn, rows, records)
            sides: dict[str, Side] = {
                f"The relay, into {servers[0].version()}": partial(relay, dsn, urls, rows),
                "nats-py's `publish_async`": partial(bare, pipelined, urls, records),
                "nats-py, unacknowledged": partial(bare, unanswered, urls, records),
            }
            compare(sides, rounds)
        if "kafka" in options.works:
            compare_on_kafka(dsn, rows, rounds, warm_up=not options.smoke)
        if "envelope" in options.works:
            sides = {"The relay's envelope alone": partial(envelope, dsn, rows)}
            if options.debezium:
                sides[f"Debezium {version()}, embedded"] = partial(debezium, dsn, rows)
            compare(sides, rounds)


if __name__ == "__main__":
    main()
