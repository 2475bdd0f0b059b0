"""What only a real Kafka broker can show: transactions, topics, limits, logins and losses."""

import shutil
from collections import Counter
from contextlib import contextmanager

import pytest
import trio
from confluent_kafka import Producer
from confluent_kafka.admin import AclBinding, ConfigResource

import gpool
from gpool.cdc import PositionLostError
from gpool.relay import BrokerError, FencedError, RecordTooLargeError, _kafka_client
from gpool.relay._kafka_calls import Patience

from ...support.waiting import until
from ..brokers import Kafka, numbered
from ..first_release import first_release_relaying
from ..helpers import ITEMS, inserted, relay, relaying, rows_of

COMPACT_AT_ONCE = {"cleanup_policy": "compact", "segment_ms": 1, "min_cleanable_dirty_ratio": 0}


@pytest.fixture
def kafka_cluster(real_kafka):
    return real_kafka.cluster


@pytest.fixture
def broker(kafka_cluster):
    return Kafka(kafka_cluster.servers)


def before_committing(monkeypatch, action):
    """Call `action` once, when all of a transaction is stored and only its commit is left."""
    actions = []

    class Interrupted(Producer):
        def commit_transaction(self, timeout):
            while actions:
                actions.pop()()
            return super().commit_transaction(timeout)

    monkeypatch.setattr(_kafka_client, "Producer", Interrupted)
    return lambda: actions.append(action)


async def all_ever_sent(broker):
    careless = Kafka(broker.config["bootstrap.servers"])
    careless.prefix, careless.config["isolation.level"] = broker.prefix, "read_uncommitted"
    return sorted(inserted(await careless.records()))


async def test_a_replaced_relay_cannot_commit_and_its_records_are_hidden(broker, monkeypatch):
    found = []
    arm = before_committing(
        monkeypatch, lambda: found.append(trio.from_thread.run(successor.start, broker.prefix))
    )
    async with broker.open() as sink, broker.open() as successor:
        await sink.start(broker.prefix)
        await sink.write(numbered(broker, [1]), "after 1")
        arm()
        with pytest.raises(FencedError):
            await sink.write(numbered(broker, [2, 3]), "after 3")
        assert found == ["after 1"]
        await successor.write(numbered(broker, [2, 3]), "after 3")
    assert await all_ever_sent(broker) == [1, 2, 2, 3, 3]
    await broker.until(lambda records: sorted(inserted(records)) == [1, 2, 3])


async def test_a_transaction_that_timed_out_is_sent_again_and_seen_once(broker, monkeypatch):
    async def until_it_is_aborted():
        await trio.to_thread.run_sync(until_stable, broker)

    arm = before_committing(monkeypatch, lambda: trio.from_thread.run(until_it_is_aborted))
    async with broker.open(**{"transaction.timeout.ms": 2000}) as sink:
        await sink.start(broker.prefix)
        arm()
        await sink.write(numbered(broker, [1, 2]), "after 2")
        assert await sink.start(broker.prefix) == "after 2"
    assert (await all_ever_sent(broker)).count(1) > 1
    assert sorted(inserted(await broker.records())) == [1, 2]


def until_stable(broker):
    while broker.end_of("progress", "read_committed") < broker.end_of("progress"):
        pass


@contextmanager
def open_transaction(broker):
    """Hold back the readers of the progress, as a relay does that dies under another id."""
    producer = Producer(broker.config | {"transactional.id": f"other-{broker.prefix}"})
    producer.init_transactions(60)
    producer.begin_transaction()
    producer.produce(f"{broker.prefix}.progress", b"gpool1 other 1 aborted", b"progress")
    assert not producer.flush(60)
    yield
    producer.abort_transaction(60)


async def test_progress_behind_an_open_transaction_is_waited_for(broker):
    async def start():
        found.append(await successor.start(broker.prefix))

    found = []
    async with broker.open() as sink, broker.open() as successor, trio.open_nursery() as nursery:
        await sink.start(broker.prefix)
        await sink.write([], "stale")
        with open_transaction(broker):
            await sink.write([], "latest")
            end = broker.end_of("progress")
            nursery.start_soon(start)
            await until(lambda: broker.end_of("progress") > end + 1, 60)
    assert found == ["latest"]


async def test_progress_that_cannot_be_read_yet_is_not_taken_for_lost(broker):
    async with broker.open() as sink:
        await sink.start(broker.prefix)
        with open_transaction(broker):
            await sink.write([], "hidden")
            await sink.check_fence()
        for number in range(10):  # A commit returns before its markers are written.
            await sink.write([], str(number))
            await sink.check_fence()
        assert await sink.start(broker.prefix) == "9"


async def test_it_works_on_a_link_that_is_slower_than_its_first_timeouts(real_kafka, monkeypatch):
    monkeypatch.setattr(Patience, "FIRST", 0.1)
    monkeypatch.setattr(real_kafka.proxy, "delay", 0.08)
    broker = Kafka(f"127.0.0.1:{real_kafka.proxy.port}")
    async with broker.open() as sink:
        await sink.start(broker.prefix)
        await sink.write(numbered(broker, [1]), "after 1")
        assert await sink.start(broker.prefix) == "after 1"
    real_kafka.proxy.delay = 0
    assert inserted(await broker.records()) == [1]


async def test_more_than_a_link_carries_in_one_transaction_goes_in_several(real_kafka, monkeypatch):
    broker = Kafka(f"127.0.0.1:{real_kafka.proxy.port}")
    records = [(r._replace(value=r.value.ljust(2000)), p) for r, p in numbered(broker, range(200))]
    async with broker.open(**{"transaction.timeout.ms": 1500}) as sink:
        await sink.start(broker.prefix)
        monkeypatch.setattr(real_kafka.proxy, "rate", 200_000)
        await sink.write(records, "the end")
        real_kafka.proxy.rate = None
        assert await sink.start(broker.prefix) == "the end"
    assert sorted(inserted(await broker.records())) == list(range(200))


async def test_a_batch_that_is_too_large_is_split_and_only_a_large_row_is_blamed(
    broker, kafka_cluster
):
    kafka_cluster.create_topic(f"{broker.prefix}.{ITEMS}", 1, max_message_bytes=4000)
    records = [
        (record._replace(value=record.value.ljust(5000 if after == "after 650" else 200)), after)
        for record, after in numbered(broker, range(1, 701))
    ]
    async with broker.open() as sink:
        await sink.start(broker.prefix)
        await sink.write(records[:600], "after 600")
        await sink.start(broker.prefix)
        with pytest.raises(RecordTooLargeError, match=r'\{"id":650\} has 5,010 bytes'):
            await sink.write(records[600:], "after 700")
        assert await sink.start(broker.prefix) == "after 600"
    assert inserted(await broker.records()) == list(range(1, 601))


async def test_missing_topics_are_created(source, broker, kafka_cluster):
    async with relaying(source, broker):
        source.insert(1, 1)
    admin, progress = kafka_cluster.admin(), f"{broker.prefix}.progress"
    topics = admin.list_topics(timeout=20).topics
    assert len(topics[progress].partitions) == 1
    assert len(topics[f"{broker.prefix}.{ITEMS}"].partitions) == 4
    [settings] = admin.describe_configs([ConfigResource("topic", progress)]).values()
    assert settings.result()["cleanup.policy"].value == "compact"


async def test_a_topic_that_is_written_as_it_comes_into_being_lacks_nothing(broker):
    """The broker names a new partition a moment before it takes records for it."""
    topics = [f"t{number}" for number in range(20)]
    async with broker.open(**{"batch.num.messages": 1}) as sink:
        await sink.start(broker.prefix)
        for topic in topics:
            name = f"{broker.prefix}.{topic}"
            records = [(r._replace(topic=name), p) for r, p in numbered(broker, range(100))]
            await sink.write(records, topic)
    records = await broker.until(lambda records: any(r.topic == topics[-1] for r in records))
    assert Counter(record.topic for record in records) == dict.fromkeys(topics, 100)


async def test_a_topic_that_collides_with_another_is_an_error(source, broker):
    source.sql("CREATE SCHEMA a; CREATE TABLE a.b_c (id int PRIMARY KEY)")
    source.sql("CREATE SCHEMA a_b; CREATE TABLE a_b.c (id int PRIMARY KEY)")
    with pytest.raises(BrokerError, match="collides"):
        await relay(source, broker)


async def test_compaction_keeps_the_progress_the_marks_and_the_latest_rows(
    source, broker, kafka_cluster
):
    kafka_cluster.create_topic(f"{broker.prefix}.progress", 1, **COMPACT_AT_ONCE)
    kafka_cluster.create_topic(f"{broker.prefix}.{ITEMS}", 1, **COMPACT_AT_ONCE)
    source.insert(1, 3)
    async with relaying(source, broker):
        source.sql("TRUNCATE items")
        source.insert(3, 4)
        with trio.fail_after(60):
            while (3, "r") in [(r.key.get("id"), r.op) for r in await broker.records()]:
                source.sql("UPDATE items SET note = concat(note, '.') WHERE id = 4")
                await source.caught_up()
    async with relaying(source, broker):
        source.insert(5, 5)
    records = await broker.until(lambda records: 5 in inserted(records))
    assert [r.op for r in records if r.key.get("id") != 4] == ["t", "r", "r", "t", "c", "c"]
    assert rows_of([r for r in records if r.key.get("id") != 4]).keys() == {3, 5}


async def test_a_table_without_a_key_cannot_go_to_a_compacted_topic(source, broker, kafka_cluster):
    kafka_cluster.create_topic(f"{broker.prefix}.public.log", cleanup_policy="compact")
    source.sql("CREATE TABLE log AS SELECT 1 AS n; ALTER TABLE log REPLICA IDENTITY FULL")
    with pytest.raises(BrokerError, match=r"public\.log.*compacted"):
        await relay(source, broker)


def login(real_kafka, user="relay", password="s3cret", mechanism="PLAIN"):
    return {
        "bootstrap.servers": f"127.0.0.1:{real_kafka.secure_port}",
        "security.protocol": "SASL_SSL",
        "ssl.ca.location": str(real_kafka.authority),
        "sasl.mechanism": mechanism,
        "sasl.username": user,
        "sasl.password": password,
    }


@pytest.mark.parametrize("mechanism", ["PLAIN", "SCRAM-SHA-256"])
async def test_tls_and_logins_pass_through(broker, real_kafka, mechanism, capfd):
    async with broker.open(**login(real_kafka, mechanism=mechanism)) as sink:
        await sink.start(broker.prefix)
        await sink.write(numbered(broker, [1]), "after 1")
        assert await sink.start(broker.prefix) == "after 1"
    assert inserted(await broker.records()) == [1]
    wrong = login(real_kafka, password="SECRET", mechanism=mechanism) | {"log_level": 7}
    with pytest.raises(gpool.ConnectError, match="Authentication failed") as caught:
        async with broker.open(**wrong):
            pass
    assert "SECRET" not in str(caught.value) + capfd.readouterr().err


async def test_a_broker_that_is_not_trusted_is_refused(broker, real_kafka):
    config = login(real_kafka)
    del config["ssl.ca.location"]
    with pytest.raises(gpool.ConnectError, match="certificate"):
        async with broker.open(**config):
            pass


async def test_each_permission_that_the_manual_lists_is_asked_for(broker, real_kafka):
    admin = real_kafka.cluster.admin()
    needed = [
        ("transactional_id", f"gpool-relay-{broker.prefix}", "literal", "write"),
        ("topic", f"{broker.prefix}.", "prefixed", "create"),
        ("topic", f"{broker.prefix}.", "prefixed", "write"),
        ("topic", f"{broker.prefix}.progress", "literal", "read"),
    ]
    for *resource, operation in needed:
        async with broker.open(**login(real_kafka, "guest")) as sink:
            with pytest.raises(BrokerError, match=r"(?i)authoriz"):
                await sink.start(broker.prefix)
        [granted] = admin.create_acls(
            [AclBinding(*resource, "User:guest", "*", operation, "allow")]
        ).values()
        granted.result()
    async with broker.open(**login(real_kafka, "guest")) as sink:
        await sink.start(broker.prefix)
        await sink.write(numbered(broker, [1]), "after 1")
        assert await sink.start(broker.prefix) == "after 1"


@pytest.mark.parametrize("topic", ["progress", ITEMS])
async def test_a_deleted_topic_is_an_error_for_the_relay_that_wrote_it(
    broker, kafka_cluster, topic
):
    # The client sends to a topic that has gone for as long as a transaction may last.
    async with broker.open(**{"transaction.timeout.ms": 2000}) as sink:
        await sink.start(broker.prefix)
        await sink.write(numbered(broker, [1]), "after 1")
        kafka_cluster.delete_topic(f"{broker.prefix}.{topic}")
        with pytest.raises(PositionLostError, match=topic):
            await sink.write(numbered(broker, [1]), "again")


async def test_a_broker_restored_from_a_backup_is_an_error_now_and_at_the_next_start(
    source, broker, kafka_cluster, tmp_path
):
    [server] = kafka_cluster.brokers
    with pytest.raises(PositionLostError, match="Drop the slot"):
        async with relaying(source, broker, sink={"reconnect.backoff.max.ms": 200}):
            for folder in server.store.glob(f"{broker.prefix}.*"):
                shutil.copytree(folder, tmp_path / folder.name)
            for id in range(1, 4):
                source.insert(id, id)
                await source.caught_up()
            server.kill()
            shutil.copytree(tmp_path, server.store, dirs_exist_ok=True)
            server.start()
            await trio.to_thread.run_sync(kafka_cluster.wait_until_whole)
    with pytest.raises(PositionLostError, match=r"drop (it|the slot)"):
        await relay(source, broker)


async def test_the_first_release_s_topics_go_on(source, broker, tmp_path):
    async with first_release_relaying(source, broker, tmp_path):
        source.insert(1, 5000)
        await broker.until(inserted)
    async with relaying(source, broker):
        source.insert(5001, 5010)
    assert sorted(inserted(await broker.records())) == list(range(1, 5011))
