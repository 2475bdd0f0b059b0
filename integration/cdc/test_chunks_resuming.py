"""A load in chunks goes on after a kill, a lost link or a failover, and is never forgotten."""

import random
import sys
from functools import partial

import pytest
import trio

from gpool.cdc import Op, ServerConfigError
from gpool.postgres._loading import loader
from gpool.postgres._loading.watermark import Bookmark, Watermark

from ..support.servers import run_sql
from ..support.waiting import until
from .chunks import BUSY, FIRST, Copy, churning, is_read
from .helpers import ids, is_load_end, span, take, take_until
from .test_standbys import nudging, pair, promote, replayed, synced, whichever_is_primary

__all__ = ["pair"]


def after_some_transactions(count):
    left = iter(range(count - 1, -1, -1))
    return lambda event: is_load_end(event) or (event.ends_transaction and not next(left))


@pytest.mark.parametrize("heartbeats", [False, True])
async def test_from_a_checkpoint_no_range_is_read_again(source, heartbeats):
    source.insert(1, 40)
    copy, events, options = Copy(), [], {"chunk_size": 5, "heartbeats": heartbeats, **FIRST}
    while not (events and is_load_end(events[-1])):
        async with source.stream(after=copy.checkpoint, **options) as stream:
            events += await copy.follow(stream, after_some_transactions(2))
        assert len(copy.checkpoint) <= 200
    assert ids(events) == span(1, 40)
    assert copy.counts[Op.SNAPSHOT, "items"] == copy.counts[Op.LOADED, "items"] == 1
    source.insert(41)
    async with source.stream(after=copy.checkpoint, **options) as stream:
        events = await take_until(stream, lambda event: event.op is not Op.HEARTBEAT)
    assert events[-1].op is Op.INSERT


@pytest.mark.parametrize("resume", ["checkpoint", "slot", "link"])
@pytest.mark.slow
async def test_a_busy_load_that_keeps_being_interrupted_is_exact(source, proxy, resume):
    source.sql(BUSY)
    copy, rng = Copy(is_exact=resume != "slot"), random.Random(1)
    options = {"dsn": proxy.dsn, "tables": ["busy"], "chunk_size": 10, "patience": 90, **FIRST}

    def some_events():
        left = iter(range(rng.randrange(40, 90), -1, -1))
        return lambda event: is_load_end(event) or (event.op is Op.READ and not next(left))

    with churning(source):
        while not copy.counts[Op.SNAPSHOT_END, ""]:
            after = copy.checkpoint if resume == "checkpoint" else None
            async with source.stream(after=after, **options) as stream:
                while not is_load_end((await copy.follow(stream, some_events()))[-1]):
                    if resume != "link":
                        break
                    proxy.cut()
                # The slot alone repeats a part of a transaction, which is no test of the load.
                if resume == "slot" and not copy.counts[Op.SNAPSHOT_END, ""]:
                    await copy.follow(stream, lambda event: event.ends_transaction)
    async with source.stream(after=copy.checkpoint, **options) as stream:
        await copy.catch_up(stream)
    assert copy.counts[Op.SNAPSHOT, "busy"] == 1
    if resume == "slot":  # A replayed change of key can leave a row without its large value.
        expected = {(str(id),) for (id,) in source.sql("SELECT id FROM busy")}
        assert copy.tables["busy"].keys() >= expected
    else:
        copy.check(source, "busy")


KILLED = """
import os, sys, trio, gpool

async def main(dsn, slot, fatal, *requested):
    options = dict(slot_name=slot, publication_name="pub", chunk_size=10, standby_interval=60)
    async with gpool.open_subscriber(dsn, **options) as subscriber:
        async with subscriber.subscribe(snapshot=True, incremental=True) as stream:
            if requested:
                stream.request_snapshot(*requested)
            async for event in stream:
                if fatal in (event.op, event.after and event.after["id"]):
                    os.kill(os.getpid(), 9)

trio.run(main, *sys.argv[1:])
"""


async def run_until_killed(source, *arguments):
    command = [sys.executable, "-c", KILLED, source.dsn, source.slot, *arguments]
    assert (await trio.run_process(command, check=False)).returncode == -9
    await until(lambda: not source.slot_field("active"))


async def test_with_the_slot_alone_few_chunks_are_read_again(source):
    source.insert(1, 300)
    source.sql("CREATE PUBLICATION pub FOR TABLE items")
    await run_until_killed(source, "200")
    async with source.stream(chunk_size=10, **FIRST) as stream:
        events = await take_until(stream, is_load_end)
    assert events[0].op is Op.READ and 120 <= ids(events)[0] <= 200
    assert ids(events) == span(ids(events)[0], 300)


@pytest.mark.parametrize("incremental", [True, False])
async def test_a_request_survives_a_kill_and_loads_only_its_tables(source, incremental):
    names = [f"t{number}" for number in range(6)]
    for name in names:
        source.sql(f"CREATE TABLE {name} (id int PRIMARY KEY); INSERT INTO {name} VALUES (1)")
    await source.prepare(tables=["items", *names])
    await run_until_killed(source, Op.SNAPSHOT, *names)
    copy = Copy()
    async with source.stream(incremental=incremental) as stream:
        events = await take_until(stream, is_load_end)
    assert sorted(event.table for event in events if event.op is Op.READ) == names
    assert (Op.LOADED in {event.op for event in events}) == incremental
    async with source.stream(incremental=incremental) as stream:
        await copy.catch_up(stream)
    assert not copy.counts


@pytest.mark.parametrize("after", [None, "checkpoint", "position", "lsn"])
async def test_a_stream_without_the_option_finishes_a_load_by_one_snapshot(source, after):
    source.insert(1, 50)
    async with source.stream(chunk_size=5, **FIRST) as stream:
        last = (await take_until(stream, is_read("items", "20")))[-1]
    source.sql("UPDATE items SET name = 'y' WHERE id = 40")
    start = {"start_lsn" if after == "lsn" else "after": after and getattr(last, after)}
    async with source.stream(**start) as stream:
        events = await take_until(stream, is_load_end)
    assert [event.op for event in events] == [Op.SNAPSHOT, *[Op.READ] * 50, Op.SNAPSHOT_END]


async def test_a_checkpoint_from_inside_a_whole_load_goes_on_in_chunks(source):
    source.insert(1, 5)
    async with source.stream() as stream:
        stream.request_snapshot("items")
        last = (await take(stream, 2))[-1]
    copy = Copy()
    async with source.stream(after=last.checkpoint, incremental=True) as stream:
        await copy.follow(stream)
    copy.check(source, "items")
    assert copy.keys["items"] == ("id",)


async def test_a_load_by_one_snapshot_that_was_cut_short_starts_over_alone(source):
    source.sql("CREATE TABLE t AS SELECT 1 AS id; ALTER TABLE t REPLICA IDENTITY FULL")
    source.insert(1)
    copy, options = Copy(), {"tables": ["items", "t"], **FIRST}
    async with source.stream(**options) as stream:
        await copy.follow(stream, is_read("t"))
    source.sql("INSERT INTO t VALUES (2)")
    async with source.stream(after=copy.checkpoint, **options) as stream:
        events = await copy.follow(stream)
    assert [event.table for event in events] == ["t"] * 4 + [""]
    copy.check(source, "t")


async def test_a_slot_that_replaces_another_is_kept_only_after_a_new_checkpoint(source):
    source.insert(1)
    copy, options = Copy(), {"heartbeats": True, **FIRST}
    async with source.stream(**options) as stream:
        await copy.follow(stream)
    source.sql("SELECT pg_drop_replication_slot(%s)", source.slot)
    async with source.stream(after=copy.checkpoint, **options) as stream:
        assert (await anext(stream.batches(100, None)))[0].op is Op.HEARTBEAT
    await until(lambda: source.slots() == [])
    async with source.stream(after=copy.checkpoint, **options) as stream:
        await copy.follow(stream, lambda event: True)
    async with source.stream(after=copy.checkpoint, **options) as stream:
        await copy.follow(stream)
    copy.check(source, "items")


async def test_a_forged_watermark_costs_at_most_a_load(source):
    source.insert(1, 30)
    oid = source.value("SELECT 'items'::regclass::oid")
    at_end = {oid: Bookmark(("id",), "", ("30",), True)}
    forged = [
        Watermark("x", bookmarks=at_end).encode(source.slot),
        Watermark("x", begins=oid, withheld=(1,), bookmarks=at_end).encode(source.slot),
        Watermark("x").encode(source.slot)[:-3],
    ]
    copy, options = Copy(), {"chunk_size": 5, **FIRST}
    async with source.stream(**options) as stream:
        await copy.follow(stream, is_read("items", "10"))
    for content in forged:
        source.sql("SELECT pg_logical_emit_message(true, 'gpool.schema', %s)", content)
    async with source.stream(after=copy.checkpoint, **options) as stream:
        await copy.follow(stream)
    copy.check(source, "items")


async def test_a_position_past_what_cannot_be_read_still_works(source):
    await source.prepare()
    source.sql("DROP PUBLICATION pub")
    source.insert(1)
    source.sql("CREATE PUBLICATION pub FOR TABLE items")
    after = f"{source.wal_end() >> 32:08X}/{source.wal_end() % 2**32:08X}:00000000"
    source.insert(2)
    async with source.stream(after=after) as stream:
        assert ids(await take(stream, 1)) == [2]


@pytest.mark.postgres(16)
async def test_a_standby_as_the_source(pair):
    source, _, standby = pair
    source.sql(f"{BUSY}; ALTER PUBLICATION pub SET TABLE busy")
    await replayed(source, standby)
    copy = Copy()
    options = {"create_publication": False, "chunk_size": 10, "patience": 90, **FIRST}
    with pytest.raises(ServerConfigError, match="control_conninfo"):
        await source.prepare(dsn=standby.conninfo, **options)
    async with nudging(source):
        async with source.stream(
            standby.conninfo, control_conninfo=source.dsn, **options
        ) as stream:
            with churning(source):
                await copy.follow(stream)
            await copy.catch_up(stream)
    copy.check(source, "busy")


@pytest.mark.postgres(17)
async def test_a_load_goes_on_after_a_failover(pair):
    source, primary, standby = pair
    source.insert(1, 200)
    source.sql("ALTER SYSTEM SET synchronized_standby_slots = 'standby'")
    source.sql("SELECT pg_reload_conf()")
    copy, dsn = Copy(), whichever_is_primary(primary, standby)
    options = {"failover": True, "chunk_size": 5, "buffer": 1, "patience": 90}
    async with source.stream(dsn, incremental=True, **options) as stream:
        await synced(source, standby)
        stream.request_snapshot("items")
        events = await copy.follow(stream, is_read("items", "50"))
        await promote(source, primary, standby)
        source.sql("UPDATE items SET id = 0 WHERE id = 200")
        events += await copy.follow(stream)
    copy.check(source, "items")
    assert sorted(ids(event for event in events if event.op is Op.READ)) == span(0, 199)


@pytest.mark.postgres(16)
async def test_a_first_load_on_a_standby_has_no_slot_until_its_watermark_is_there(
    pair, monkeypatch
):
    source, _, standby = pair
    await replayed(source, standby)
    write_watermark, written = loader.write_watermark, trio.Event()

    async def write_unseen(*args):
        run_sql(standby.conninfo, "SELECT pg_wal_replay_pause()")
        state = "SELECT pg_get_wal_replay_pause_state()"
        await until(lambda: run_sql(standby.conninfo, state) == [("paused",)])
        lsn = await write_watermark(*args)
        written.set()
        return lsn

    monkeypatch.setattr(loader, "write_watermark", write_unseen)
    options = {"control_conninfo": source.dsn, "create_publication": False, **FIRST}
    kept = "SELECT 1 FROM pg_replication_slots WHERE NOT temporary"
    polling = "SELECT 1 FROM pg_stat_activity WHERE backend_type = 'walsender' AND query ~ 'replay'"
    async with nudging(source), trio.open_nursery() as nursery:
        nursery.start_soon(partial(source.prepare, dsn=standby.conninfo, **options))
        await written.wait()
        await until(lambda: run_sql(standby.conninfo, polling))
        assert not run_sql(standby.conninfo, kept)
        run_sql(standby.conninfo, "SELECT pg_wal_replay_resume()")
    assert run_sql(standby.conninfo, kept)
