"""Tables, publications and slots, managed beside a live stream."""

import psycopg
import pytest
import trio

import gpool
from gpool import cdc
from gpool.cdc import Op, ReplicaIdentityError

from ..support.waiting import until
from .helpers import take


def on_server(source):
    names = "SELECT schemaname || '.' || tablename FROM pg_publication_tables WHERE pubname = 'pub'"
    return sorted(name for (name,) in source.sql(names))


def make_tables(source, *names):
    source.sql(";".join(f"CREATE TABLE {name} (id int PRIMARY KEY)" for name in names))


async def test_tables_come_and_go_while_streaming(source):
    make_tables(source, "a", "b")

    def write(number):
        source.sql(";".join(f"INSERT INTO {t} VALUES ({number})" for t in ("a", "b", "items")))

    async with source.subscriber() as subscriber, subscriber.subscribe() as stream:
        assert isinstance(subscriber, cdc.Subscriber) and isinstance(stream, cdc.EventStream)
        write(1)
        await subscriber.add_tables("a", ("public", "a"), "items")
        write(2)
        await subscriber.remove_tables("public.items", "b")
        write(3)
        await subscriber.sync_tables("b", "items")
        write(4)
        seen = [event.table + event.after["id"] for event in await take(stream, 6)]
        assert seen == ["items1", "a2", "items2", "a3", "b4", "items4"]
        subscriber.tables.clear()
        assert subscriber.tables == on_server(source) == ["public.b", "public.items"]
        tracked = [subscriber.is_tracking(t) for t in ("b", "public.b", "a", "other.b")]
        assert tracked == [True, True, False, False]


async def test_verify_table_asks_the_server(source):
    make_tables(source, "a")
    async with source.subscriber() as subscriber:
        source.sql("ALTER PUBLICATION pub SET TABLE a")
        assert not subscriber.is_tracking("a")
        assert await subscriber.verify_table("a") is True
        assert await subscriber.verify_table("items") is False
        assert subscriber.tables == ["public.a"]


async def test_two_subscribers_and_many_tasks_manage_tables_through_pgbouncer(source, pgbouncer):
    make_tables(source, *"abcd")

    async def manage(*, subscribe):
        async with source.subscriber(control_conninfo=pgbouncer) as subscriber:
            async with trio.open_nursery() as nursery:
                for name in "abc":
                    nursery.start_soon(subscriber.add_tables, name, "d")
                    nursery.start_soon(subscriber.remove_tables, name)
                    nursery.start_soon(subscriber.sync_tables, name, "items")
                if subscribe:
                    async with subscriber.subscribe() as stream:
                        source.insert(1)
                        await take(stream, 1)
            if subscribe:
                await other_finished.wait()
                await subscriber.add_tables("a")
                assert subscriber.tables == on_server(source)

    other_finished = trio.Event()
    async with trio.open_nursery() as nursery:
        nursery.start_soon(lambda: manage(subscribe=True))
        await manage(subscribe=False)
        other_finished.set()


async def test_entering_adds_missing_tables_and_removes_none(source):
    make_tables(source, "a")
    await source.prepare()
    async with source.subscriber(tables="a") as subscriber:
        assert subscriber.tables == ["public.a", "public.items"]
    with pytest.raises(cdc.ServerConfigError, match="ALTER PUBLICATION"):
        await source.prepare(publish=["insert"])


async def test_heirs_go_with_their_parent(source):
    source.sql("CREATE TABLE child (PRIMARY KEY (id)) INHERITS (items)")
    async with source.subscriber() as subscriber:
        await subscriber.sync_tables("items")
        assert subscriber.tables == ["public.child", "public.items"]
        await subscriber.remove_tables("child")
        await subscriber.remove_tables("items")
        assert subscriber.tables == on_server(source) == []


async def test_a_table_cannot_be_removed_from_for_all_tables(source):
    source.sql("CREATE PUBLICATION pub FOR ALL TABLES")
    async with source.subscriber() as subscriber:
        with pytest.raises(gpool.InvalidConfigError, match="FOR ALL TABLES"):
            await subscriber.remove_tables("items")
        assert subscriber.tables == ["public.items"]


@pytest.mark.postgres(15)
async def test_sync_keeps_the_row_filters_of_what_stays(source):
    make_tables(source, "a")
    source.sql("CREATE PUBLICATION pub FOR TABLE items WHERE (id > 1)")
    async with source.subscriber() as subscriber:
        await subscriber.sync_tables("items", "a")
    assert source.value("SELECT max(rowfilter) FROM pg_publication_tables") == "(id > 1)"


GENERATED = "CREATE TABLE t (id int, g int GENERATED ALWAYS AS (id) STORED"


@pytest.mark.parametrize(
    "ddl",
    [
        "CREATE TABLE t (id int)",
        "CREATE TABLE t (id int NOT NULL UNIQUE)",
        "CREATE TABLE t (id int PRIMARY KEY DEFERRABLE)",
        "CREATE TABLE t (id int PRIMARY KEY); ALTER TABLE t REPLICA IDENTITY NOTHING",
        "CREATE TABLE t (id int PRIMARY KEY); CREATE TABLE child () INHERITS (t)",
        "CREATE TABLE t (id int) PARTITION BY LIST (id); CREATE TABLE leaf PARTITION OF t DEFAULT",
        pytest.param(f"{GENERATED} PRIMARY KEY)", marks=pytest.mark.postgres(18)),
        pytest.param(
            f"{GENERATED}); ALTER TABLE t REPLICA IDENTITY FULL", marks=pytest.mark.postgres(18)
        ),
    ],
)
async def test_a_table_whose_updates_would_fail_is_refused(source, ddl):
    source.sql(ddl)
    make_tables(source, "fine")
    async with source.subscriber() as subscriber:
        with pytest.raises(ReplicaIdentityError, match="publish="):
            await subscriber.add_tables("fine", "t")
        assert subscriber.tables == on_server(source) == ["public.items"]
    source.sql("INSERT INTO t VALUES (1); UPDATE t SET id = 2")
    with pytest.raises(psycopg.Error, match="cannot update table"):  # As was feared.
        source.sql("ALTER PUBLICATION pub ADD TABLE t; UPDATE t SET id = 3")


async def test_other_identities_and_inserts_alone_are_accepted(source):
    source.sql("""
        CREATE TABLE bare (id int);
        CREATE TABLE indexed (id int NOT NULL UNIQUE, n int);
        ALTER TABLE indexed REPLICA IDENTITY USING INDEX indexed_id_key""")
    async with source.stream(tables=["bare"], publish=["insert"]) as stream:
        source.sql("INSERT INTO bare VALUES (1); UPDATE bare SET id = 2; INSERT INTO bare SELECT 3")
        assert [(e.op, e.key) for e in await take(stream, 2)] == [(Op.INSERT, {})] * 2
    async with source.subscriber(publication_name="all", tables=["indexed"]) as subscriber:
        assert subscriber.tables == ["public.indexed"]


async def test_a_full_root_over_lesser_partitions_is_refused(source):
    source.sql("""
        CREATE TABLE t (id int PRIMARY KEY, n int) PARTITION BY LIST (id);
        CREATE TABLE leaf PARTITION OF t DEFAULT;
        ALTER TABLE t REPLICA IDENTITY FULL""")
    with pytest.raises(ReplicaIdentityError, match="false NULLs"):
        await source.prepare(tables=["t"])
    source.sql("CREATE PUBLICATION pub FOR TABLE t WITH (publish_via_partition_root = true)")
    with pytest.raises(ReplicaIdentityError, match="ALTER TABLE leaf"):
        await source.prepare(create_publication=False)
    source.sql("ALTER TABLE leaf REPLICA IDENTITY FULL")
    async with source.stream(tables=["t"]) as stream:
        source.sql("INSERT INTO t VALUES (1, 2); DELETE FROM t")
        assert (await take(stream, 2))[1].before == {"id": "1", "n": "2"}


async def test_slots_and_publications_are_created_and_dropped_idempotently(source):
    async with source.subscriber(create_publication=False, create_slot=False) as subscriber:
        with pytest.raises(cdc.PublicationMissingError):
            await subscriber.create_slot(source.slot)
        with pytest.raises(cdc.NoTablesError):
            await subscriber.create_publication("pub")
        for _ in range(2):
            await subscriber.create_publication("pub", "items")
            await subscriber.create_slot(source.slot)
        assert subscriber.tables == ["public.items"]
        source.insert(1, 100)
        status = await subscriber.slot_status()
        assert (status.active_pid, status.wal_status) == (None, "reserved")
        assert status.confirmed_lsn == source.confirmed() and status.retained_bytes > 5000
        async with subscriber.subscribe():
            assert (await subscriber.slot_status()).active_pid == source.slot_field("active_pid")
            with pytest.raises(cdc.SlotInUseError):
                await subscriber.drop_slot(source.slot)
        for _ in range(2):
            await subscriber.drop_slot(source.slot)
            await subscriber.drop_publication("pub")
        assert subscriber.tables == source.slots() == []
        with pytest.raises(cdc.SlotLostError):
            await subscriber.slot_status()


@pytest.mark.parametrize("ending", ["cancel", "close"])
async def test_an_interrupted_change_changes_nothing(source, ending):
    make_tables(source, "a", "b")
    blocked = "SELECT count(*) FROM pg_locks WHERE NOT granted AND relation = 'b'::regclass"

    async def add():
        with pytest.raises(cdc.SubscriberClosedError):
            await subscriber.add_tables("a", "b")

    with psycopg.connect(source.dsn) as blocker:
        async with source.subscriber() as subscriber, trio.open_nursery() as nursery:
            blocker.execute("LOCK b IN SHARE MODE")
            nursery.start_soon(add)
            await until(lambda: source.value(blocked))
            nursery.cancel_scope.cancel() if ending == "cancel" else await subscriber.aclose()
        await until(lambda: not source.value(blocked))
    assert subscriber.tables == on_server(source) == ["public.items"]
