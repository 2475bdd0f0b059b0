"""`request_snapshot`: a load inside a live stream."""

from itertools import pairwise

import psycopg
import pytest
from psycopg.conninfo import make_conninfo

import gpool
from gpool.cdc import NoTablesError, Op

from ..support.waiting import until
from .helpers import Replica, has_id, ids, is_load_end, span, take, take_until, writing


@pytest.fixture(autouse=True)
def _second_table(source):
    source.sql("CREATE TABLE late (LIKE items INCLUDING ALL)")


def fill_late(source, count, width=1):
    rows = "INSERT INTO late SELECT g, repeat('x', %s) FROM generate_series(1, %s::int) g"
    source.sql(rows, width, count)


@pytest.mark.parametrize("heartbeats", [False, True])
async def test_an_added_table_is_loaded_while_others_keep_their_order(source, heartbeats):
    source.insert(1, 500)
    fill_late(source, 1000)
    with writing(source, ["items", "late"]) as stop_writing:
        async with (
            source.subscriber(buffer=16) as subscriber,
            subscriber.subscribe(snapshot=True, heartbeats=heartbeats) as stream,
        ):
            events = await take(stream, 520)
            await subscriber.add_tables("late")
            events += await take_until(stream, lambda event: event.table == "late")
            stream.request_snapshot("late")
            events += await take_until(stream, lambda event: event.op is Op.SNAPSHOT)
            before, load = events[-2], [events[-1], *await take_until(stream, is_load_end)]
            events += load[1:] + await take(stream, 50)
            stop_writing()
            events += await take_until(stream, has_id(-1))
    replica = Replica()
    replica.apply(events)
    replica.check(source, "items")
    replica.check(source, "late")
    assert before.ends_transaction
    assert {(e.table, e.ends_transaction) for e in load[:-1]} == {("late", False)}
    assert before.position <= load[0].position == load[-2].position < load[-1].position
    assert all(a.position <= b.position for a, b in pairwise(events))
    assert source.slots() == [source.slot]


async def test_an_idle_stream_loads_at_once_and_resumes_after_the_load(source):
    source.insert(1, 2)
    async with source.stream(standby_interval=60, manual_ack=True) as stream:
        with pytest.raises(gpool.InvalidConfigError, match="not one table"):
            stream.request_snapshot("items", ["late"])
        with pytest.raises(NoTablesError):
            stream.request_snapshot()
        source.insert(3)
        stream.request_snapshot("items")
        await anext(stream)
        *load, end = await take_until(stream, is_load_end)
        assert ids(load) == [1, 2, 3]
        source.insert(4)
    async with source.stream(after=end.position) as stream:
        assert ids(await take(stream, 1)) == [4]


async def test_a_broken_load_starts_over_inside_the_same_transaction(source, proxy):
    fill_late(source, 6000, width=1900)
    async with source.stream(proxy.dsn, tables=["items", "late"]) as stream:
        stream.request_snapshot("late")
        await until(lambda: stream.statistics().loaded_rows)
        source.insert(1)
        source.sql("DELETE FROM late WHERE id > 10")
        proxy.cut()
        events = [event async for event in await anext(stream.transactions())]
    replica = Replica()
    replica.apply(events)
    replica.check(source, "late")
    assert [event.op for event in events].count(Op.SNAPSHOT) == 2
    assert ids(event for event in events if event.table == "items") == [1]
    assert ids(events[-11:]) == span(1, 10) and is_load_end(events[-1])
    await until(lambda: source.slots() == [source.slot])


async def test_a_broken_load_withholds_no_change_to_a_table_that_it_had_not_begun(source, proxy):
    source.insert(1, 6000, width=1900)
    async with source.stream(proxy.dsn, tables=["items", "late"]) as stream:
        stream.request_snapshot("items", "late")
        await until(lambda: stream.statistics().loaded_rows)
        source.sql("DELETE FROM items; INSERT INTO late VALUES (1)")
        proxy.cut()
        events = await take_until(stream, lambda event: event.ends_transaction)
    assert [(e.op, e.table) for e in events if (e.op, e.table) != (Op.READ, "items")] == [
        (Op.SNAPSHOT, "items"),
        (Op.INSERT, "late"),
        (Op.SNAPSHOT, "items"),
        (Op.SNAPSHOT, "late"),
        (Op.READ, "late"),
        (Op.SNAPSHOT_END, ""),
    ]


async def test_a_transaction_cut_in_two_is_finished_before_a_load_waits_for_writers(source, proxy):
    async with source.stream(proxy.dsn, tables=["items", "late"]) as stream:
        source.insert(1, 6000, width=1900)
        with psycopg.connect(source.dsn) as sink:  # Commits only when the transaction ends.
            sink.execute("SELECT txid_current()")
            events = await take(stream, 1)
            stream.request_snapshot("late")
            proxy.cut()
            events += await take_until(stream, lambda event: event.ends_transaction)
        assert ids(events) == span(1, 6000)
        assert [event.op for event in await take(stream, 2)] == [Op.SNAPSHOT, Op.SNAPSHOT_END]


async def test_a_load_that_cannot_be_whole_is_raised_in_the_loop(source, role):
    fill_late(source, 2)
    source.sql(f"""
        CREATE PUBLICATION pub FOR TABLE late; GRANT SELECT ON late TO {role};
        ALTER TABLE late ENABLE ROW LEVEL SECURITY; CREATE POLICY p ON late USING (id = 1)""")
    dsn = make_conninfo(source.dsn, user=role, password="secret")
    async with source.stream(dsn, tables=["late"]) as stream:
        stream.request_snapshot("late")
        with pytest.raises(psycopg.errors.InsufficientPrivilege, match="BYPASSRLS"):
            await anext(stream)
    async with source.stream(create_publication=False) as stream:
        source.sql("ALTER PUBLICATION pub DROP TABLE late")
        stream.request_snapshot("late")
        with pytest.raises(gpool.InvalidConfigError, match="no longer"):
            await anext(stream)
    assert source.slots() == [source.slot]
