"""What a stream remembers of its tables survives its own death, a crash and a failover."""

import random
import subprocess
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import psycopg
import pytest
import trio

from gpool.cdc import DecodeError, Op

from ...support.proxy import run_proxy
from ...support.servers import run_sql
from ...support.waiting import until
from ..helpers import Source, ids, take
from ..test_examples import running
from ..test_migrations import apply_until, following
from ..test_standbys import nudging, promote, replayed, synced, whichever_is_primary
from .consumer import stored_events
from .helpers import converge, loaded, stored, summary, unseen

in_thread = trio.to_thread.run_sync


@asynccontextmanager
async def consuming(source, path):
    command = sys.executable, "-m", "integration.cdc.tracking.consumer", source.dsn, source.slot
    async with running(*command, path, cwd=Path(__file__).parents[3], stdout=subprocess.PIPE) as it:
        assert await it.stdout.receive_some()  # It has subscribed.
        yield it


@pytest.mark.slow
async def test_a_consumer_that_is_killed_at_any_moment_ends_exact(source, admin, tmp_path):
    source.sql("CREATE PUBLICATION pub FOR TABLE items")
    source.insert(1, 3)
    rng, path = random.Random(1), tmp_path / "sink"
    async with consuming(source, path):
        await until(lambda: source.slot_field("active"))
    for number in range(5):
        # The strict sink refuses any of these that comes twice, and the next if one is skipped.
        for step in range(8):
            name = f"c{number}_{step}"
            add = f"ALTER TABLE items ADD {name} int DEFAULT {rng.choice(['NULL'] * 7 + [7])}"
            admin.execute(unseen(add) if (number, step) == (2, 3) else add)
            admin.execute(f"ALTER TABLE items RENAME {name} TO {name}x")
            admin.execute(f"UPDATE items SET {name}x = {step} WHERE id = 1")
        before = len(stored_events(path))
        async with consuming(source, path) as process:
            await until(lambda before=before: len(stored_events(path)) > before)
            await trio.sleep(rng.uniform(0, 0.3))
            assert process.poll() is None
    sink = stored(path)
    async with following(source, sink, patience=60) as stream:
        await converge(source, admin, stream, sink)


@pytest.mark.parametrize("when", ["before", "after"])
async def test_a_link_that_is_lost_as_the_memory_is_saved_repeats_nothing(
    source, admin, sink, proxy, when
):
    options = {"control_conninfo": proxy.dsn}
    async with loaded(source, sink, **options) as stream:
        saved = source.value("SELECT memory FROM gpool_tracking.memories")
        if when == "before":
            proxy.freeze_on = b'"memory"'
        source.sql("ALTER TABLE items ADD a int; ALTER TABLE items RENAME a TO b")
        events = await apply_until(stream, sink, lambda event: event.op is Op.SCHEMA)
        if when == "before":
            await until(lambda: proxy.freeze_on is None)
            assert stream.statistics().buffered_events == 0  # The transaction has not ended.
            proxy.cut()
        else:
            await until(lambda: source.value("SELECT memory FROM gpool_tracking.memories") != saved)
    async with following(source, sink, **options) as stream:
        events += await converge(source, admin, stream, sink)
    assert summary(events) == ["schema items"] * 2


async def test_a_long_journal_is_folded_and_still_right(source, admin, sink):
    async with loaded(source, sink) as stream:
        for number in range(3):
            source.sql(
                "".join(f"CREATE TABLE t{number}_{n} (id int PRIMARY KEY);" for n in range(60))
            )
            names = ", ".join(f"t{number}_{n}" for n in range(60))
            source.sql(f"ALTER PUBLICATION pub ADD TABLE {names}")
            source.sql(f"DROP TABLE {names}; ALTER TABLE items ADD c{number} int")
            await converge(source, admin, stream, sink)
    source.sql(unseen("ALTER TABLE items DROP c0"))
    async with following(source, sink) as stream:
        events = await converge(source, admin, stream, sink)
    assert summary(events) == ["schema items", "snapshot items"]


async def test_a_crash_moves_the_slot_back_and_not_the_memory(new_server, sink):
    server = new_server()
    source = Source(server.conninfo)
    async with loaded(source, sink) as stream:
        source.sql("ALTER TABLE items ADD a int; INSERT INTO items VALUES (1, 'a', 1)")
        *_, last = await apply_until(stream, sink, lambda event: event.op is Op.INSERT)
        await until(lambda: source.confirmed() >= last.lsn)
    await in_thread(server.stop, "immediate")
    await in_thread(server.start)
    assert source.confirmed() < last.lsn

    # With the slot alone, the migration comes again as it came before.
    async with source.stream(schema_changes=True, manual_ack=True) as stream:
        assert (await anext(stream)).change.added_columns == ("a",)
    # With the checkpoint it does not, and the net still knows what was announced.
    source.sql(unseen("ALTER TABLE items RENAME a TO b"))
    with psycopg.connect(server.conninfo, autocommit=True) as admin:
        async with following(source, sink) as stream:
            events = await converge(source, admin, stream, sink)
    assert summary(events) == ["schema items", "snapshot items"]


@pytest.mark.postgres(17)
async def test_a_failover_keeps_the_memory(new_server, new_standby, sink):
    primary = new_server()
    source, standby = Source(primary.conninfo), new_standby(primary, primary_slot_name="standby")
    source.sql("ALTER SYSTEM SET synchronized_standby_slots = 'standby'")
    source.sql("SELECT pg_reload_conf()")
    options = {"dsn": whichever_is_primary(primary, standby), "failover": True, "patience": 60}
    async with loaded(source, sink, **options) as stream:
        await synced(source, standby)
        source.sql("ALTER TABLE items ADD a int")
        await apply_until(stream, sink, lambda event: event.op is Op.SCHEMA)
        await in_thread(primary.stop, "immediate")
    await promote(source, primary, standby)
    source.sql(unseen("ALTER TABLE items RENAME a TO b"))
    with psycopg.connect(standby.conninfo, autocommit=True) as admin:
        async with following(source, sink, **options) as stream:
            events = await converge(source, admin, stream, sink)
    [change] = [event.change for event in events if event.change]
    assert (change.added_columns, change.renamed_columns) == ((), {"a": "b"})


@pytest.mark.postgres(16)
async def test_a_stream_on_a_standby_saves_its_memory_on_the_primary(new_server, new_standby, sink):
    primary = new_server()
    source = Source(primary.conninfo)
    await source.prepare(schema_changes=True, slot_name="installer")
    standby = new_standby(primary)
    options = {"dsn": standby.conninfo, "control_conninfo": primary.conninfo, "patience": 60}
    await replayed(source, standby)
    with psycopg.connect(primary.conninfo, autocommit=True) as admin:
        async with nudging(source):
            async with following(source, sink, **options) as stream:
                await apply_until(stream, sink, lambda event: event.op is Op.SNAPSHOT_END)
                active = "SELECT FROM pg_replication_slots WHERE active AND NOT temporary"
                await until(lambda: run_sql(standby.conninfo, active))
            source.sql(unseen("ALTER TABLE items ADD a int"))
            async with following(source, sink, **options) as stream:
                events = await converge(source, admin, stream, sink)
    assert summary(events) == ["schema items", "snapshot items"]


async def test_a_stream_stops_if_the_server_keeps_crashing_at_one_change(new_server):
    server, crashes = new_server(), 0
    source = Source(server.conninfo)

    async def crash():
        await in_thread(server.stop, "immediate")
        await in_thread(server.start)

    async def crash_at_the_poison():
        nonlocal crashes
        while True:
            await until(lambda: proxy.freeze_on is None)
            await crash()
            crashes += 1
            proxy.freeze_on = b"poison"
            proxy.cut()

    with run_proxy(server.conninfo) as proxy:
        async with source.stream(proxy.dsn, patience=90) as stream:
            for number in range(4):  # These are ordinary, since the stream gets further.
                await crash()
                source.insert(number)
                assert ids(await take(stream, 1)) == [number]
            await until(lambda: stream.statistics().received_lsn >= source.wal_end())
            proxy.freeze_on = b"poison"
            source.sql("INSERT INTO items VALUES (9, 'poison')")
            async with trio.open_nursery() as nursery:
                nursery.start_soon(crash_at_the_poison)
                with pytest.raises(DecodeError, match="crashed 3 times in a row"):
                    await anext(stream)
                nursery.cancel_scope.cancel()
    # One link may get as far as the poisoned transaction's first frame, which is progress.
    assert crashes in (3, 4, 5)
