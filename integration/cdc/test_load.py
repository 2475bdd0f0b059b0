"""`snapshot=True`: the existing rows, then the changes, with no gap and no overlap."""

import sys
from contextlib import ExitStack

import psycopg
import pytest
import trio
from psycopg.conninfo import make_conninfo

from gpool.cdc import Op, Position, SlotInUseError

from ..support.waiting import until
from .helpers import Replica, Source, has_id, ids, is_load_end, span, take, take_until, writing


async def test_a_load_is_one_transaction_and_its_end_has_the_position(source):
    source.sql("CREATE TABLE empty ()")
    source.insert(1, 2)
    options = {"tables": ["items", "empty"], "publish": "insert", "after": Position(2**60)}
    async with source.stream(snapshot=True, **options) as stream:
        source.insert(3)
        *rows, end, change = await take(stream, 6)
    assert [(event.op, event.table, event.key) for event in rows] == [
        (Op.SNAPSHOT, "empty", None),
        (Op.SNAPSHOT, "items", None),
        (Op.READ, "items", {"id": "1"}),
        (Op.READ, "items", {"id": "2"}),
    ]
    assert {(event.position, event.ends_transaction) for event in rows} == {(Position(0, 0), False)}
    assert (end.op, end.ends_transaction) == (Op.SNAPSHOT_END, True)
    assert Position(0, 0) < end.position < change.position
    source.insert(4)
    async with source.stream(snapshot=True, after=change.position) as stream:
        assert ids(await take(stream, 1)) == [4]


async def by_event(stream):
    async for event in stream:
        yield [event]


async def by_batch(stream):
    async for batch in stream.batches(max_size=70, max_wait=0.01):
        assert not any(map(is_load_end, batch[:-1]))
        yield batch


async def by_transaction(stream):
    async for transaction in stream.transactions():
        yield [event async for event in transaction]


@pytest.mark.parametrize("read", [by_event, by_batch, by_transaction])
@pytest.mark.parametrize("strict", [False, True], ids=["plain", "manual_ack and heartbeats"])
async def test_the_load_and_the_changes_equal_the_table_while_writers_run(source, read, strict):
    source.insert(1, 1000)
    replica, changes = Replica(), 0
    with writing(source) as stop_writing:
        async with source.stream(snapshot=True, manual_ack=strict, heartbeats=strict) as stream:
            async for events in read(stream):
                replica.apply(events)
                for event in events if strict else ():
                    stream.ack(event)
                if (changes := changes + sum(e.op is Op.UPDATE for e in events)) > 20:
                    stop_writing()
                if any(map(has_id(-1), events)):
                    stream.stop()
    replica.check(source)
    assert source.slots() == [source.slot]


async def test_the_slot_exists_only_once_all_of_the_load_is_done(source):
    source.insert(1, 3)
    async with source.stream(snapshot=True, manual_ack=True) as stream:
        straggler, *others = [await anext(stream) for _ in range(5)]
        for event in others:
            stream.ack(event)
        with pytest.raises(SlotInUseError):  # A second loader collides.
            await source.prepare(snapshot=True, reconnect_timeout=0.1)
        assert source.slot not in source.slots()
    assert source.slots() == []
    async with source.stream(snapshot=True, after=straggler.position) as stream:
        end = (await take_until(stream, is_load_end))[-1]
    assert source.slots() == [source.slot]
    assert source.confirmed() >= end.lsn


@pytest.mark.parametrize("cut_after", [0, 500, 4001, 4002, 4003])
async def test_a_link_cut_at_any_stage_leaves_an_exact_copy(source, proxy, cut_after):
    source.insert(1, 4000, width=1900)
    replica = Replica()
    async with source.stream(proxy.dsn, snapshot=True) as stream:
        source.sql("DELETE FROM items WHERE id < 3")
        for _ in range(cut_after):  # The last of these is not done when the cut comes.
            replica.apply([await anext(stream)])
        proxy.cut()
        source.sql("UPDATE items SET id = 0 WHERE id = 3")
        source.insert(-1)
        while not (stream.statistics().reconnects and "-1" in replica.tables["items"]):
            replica.apply([event := await anext(stream)])
        while not event.ends_transaction:
            replica.apply([event := await anext(stream)])
        stream.ack(event)
    replica.check(source)
    assert source.slots() == [source.slot]


LOADER = """
import os, sys, trio, gpool

async def main(dsn, slot, fatal):
    async with gpool.open_subscriber(dsn, slot_name=slot, publication_name="pub") as subscriber:
        async with subscriber.subscribe(snapshot=True) as stream:
            async for event in stream:
                if event.op == fatal:
                    print(event.position, flush=True)
                    stream.ack(event)
                    os.kill(os.getpid(), 9)

trio.run(main, *sys.argv[1:])
"""


@pytest.mark.parametrize("fatal", [Op.SNAPSHOT, Op.READ, Op.SNAPSHOT_END])
async def test_a_killed_loader_leaves_no_slot_and_the_next_starts_over(source, fatal):
    source.insert(1, 1000)
    source.sql("CREATE PUBLICATION pub FOR TABLE items")
    command = [sys.executable, "-c", LOADER, source.dsn, source.slot, fatal]
    run = await trio.run_process(command, capture_stdout=True, check=False)
    await until(lambda: not source.slots())
    source.insert(1001)
    async with source.stream(snapshot=True, after=run.stdout.decode()) as stream:
        assert ids(await take_until(stream, is_load_end)) == span(1, 1001)


BLOCKS = "SELECT true FROM pg_stat_activity WHERE %s = ANY (pg_blocking_pids(pid))"


@pytest.mark.filterwarnings("ignore:items is now another table")
@pytest.mark.parametrize(
    "change",
    [
        "ALTER TABLE items ALTER name TYPE varchar(9) USING name || ''",
        "TRUNCATE items; INSERT INTO items VALUES (7), (8)",
        "ALTER TABLE items RENAME TO old; CREATE TABLE items (LIKE old INCLUDING ALL); "
        "INSERT INTO items VALUES (9); ALTER PUBLICATION pub SET TABLE items",
    ],
    ids=["rewritten", "truncated", "swapped"],
)
async def test_a_table_changed_under_the_snapshot_is_not_read_short(new_server, change):
    source = Source(new_server(autovacuum="off").conninfo)
    source.insert(1, 5)
    source.sql("CREATE TABLE a (id int PRIMARY KEY); CREATE PUBLICATION pub FOR TABLE a, items")
    replica = Replica()

    async def load():
        async with source.stream(snapshot=True, reconnect_timeout=0) as stream:
            replica.apply(await take_until(stream, is_load_end))

    def waits_for(kind):
        waiting = "SELECT pid FROM pg_stat_activity WHERE datname = current_database() AND "
        return source.sql(waiting + "backend_type = 'walsender' AND wait_event = %s", kind)

    # Hold the load between its snapshot and its lock on `items`, by locking `a` ahead of it.
    # A new slot waits out two generations of writers, and then no more.
    with ExitStack() as stack:
        first, second, third = (stack.enter_context(psycopg.connect(source.dsn)) for _ in range(3))
        first.execute("SELECT txid_current()")
        async with trio.open_nursery() as nursery:
            nursery.start_soon(load)
            await until(lambda: waits_for("transactionid"))
            second.execute("SELECT txid_current()")
            first.commit()
            await until(lambda: source.value(BLOCKS, second.info.backend_pid))
            third.execute("LOCK a")
            second.commit()
            await until(lambda: waits_for("relation"))
            third.execute(change)
            third.commit()
    replica.check(source)


async def test_row_security_fails_the_load_instead_of_hiding_rows(source, role):
    source.insert(1, 2)
    source.sql(f"""
        CREATE PUBLICATION pub FOR TABLE items; GRANT SELECT ON items TO {role};
        ALTER TABLE items ENABLE ROW LEVEL SECURITY; CREATE POLICY p ON items USING (id = 1)""")
    dsn = make_conninfo(source.dsn, user=role, password="secret")
    with pytest.raises(psycopg.errors.InsufficientPrivilege, match="BYPASSRLS"):
        await source.prepare(dsn=dsn, snapshot=True)
    assert source.slots() == []
    source.sql(f"ALTER ROLE {role} BYPASSRLS")
    async with source.stream(dsn, snapshot=True) as stream:
        assert ids(await take_until(stream, is_load_end)) == [1, 2]


SHAPES = """
CREATE TABLE t (id int PRIMARY KEY, gone int, n int, twice int GENERATED ALWAYS AS (id * 2) STORED)
"""


@pytest.mark.parametrize(
    ("ddl", "publication", "columns"),
    [
        (SHAPES, "", ["id", "n"]),
        (
            f"{SHAPES} PARTITION BY LIST (id); CREATE TABLE leaf PARTITION OF t DEFAULT",
            "WITH (publish_via_partition_root = true)",
            ["id", "n"],
        ),
        (
            f"{SHAPES} PARTITION BY LIST (id); CREATE TABLE l PARTITION OF t DEFAULT",
            "",
            ["id", "n"],
        ),
        (f"{SHAPES}; CREATE TABLE child (PRIMARY KEY (id)) INHERITS (t)", "", ["id", "n"]),
        pytest.param(SHAPES, "(id) WHERE (id % 2 = 0)", ["id"], marks=pytest.mark.postgres(15)),
        pytest.param(
            SHAPES,
            "WITH (publish_generated_columns = stored)",
            ["id", "n", "twice"],
            marks=pytest.mark.postgres(18),
        ),
    ],
    ids=["plain", "root", "leaves", "heir", "filtered", "generated"],
)
async def test_a_load_has_the_rows_and_columns_that_changes_have(source, ddl, publication, columns):
    source.sql(f"{ddl}; ALTER TABLE t DROP gone; CREATE PUBLICATION pub FOR TABLE t {publication}")
    fill = "INSERT INTO t VALUES (1, 5), (2, NULL);"
    fill += "INSERT INTO child VALUES (3, 6)" if "child" in ddl else ""
    source.sql(fill)
    async with source.stream(snapshot=True, create_publication=False) as stream:
        loaded = [e for e in await take_until(stream, is_load_end) if e.op is Op.READ]
        source.sql("TRUNCATE t")
        await take_until(stream, lambda event: event.ends_transaction)
        source.sql(fill)
        changed = await take_until(stream, lambda event: event.ends_transaction)

    def shapes(events):
        return {e.after["id"]: (e.table, e.columns, e.after) for e in events}, len(events)

    assert shapes(loaded) == shapes(changed)
    assert list(loaded[0].after) == columns


async def test_a_slow_consumer_outlasts_the_servers_timeouts_and_sees_progress(
    source, server_version
):
    source.insert(1, 5000, width=1900)
    source.sql("ANALYZE items; CREATE PUBLICATION pub FOR TABLE items")
    names = ["statement", "idle_in_transaction_session", "idle_session", "wal_sender"]
    names += ["transaction"] if server_version >= 17 else []
    dsn = make_conninfo(source.dsn, options=" ".join(f"-c {n}_timeout=800" for n in names))
    async with source.stream(dsn, snapshot=True, control_conninfo=source.dsn) as stream:
        await take(stream, 11)
        await trio.sleep(1)
        now = stream.statistics()
        assert (now.loading_table, now.estimated_rows) == ("public.items", 5000)
        assert 10 <= now.loaded_rows <= 10 + 256
        await take(stream, 4990)
        assert is_load_end(await anext(stream))
        await trio.sleep(1)
        source.insert(-1)
        await anext(stream)
        assert ids(await take(stream, 1)) == [-1]
        assert (stream.statistics().loading_table, stream.statistics().reconnects) == (None, 0)
