"""A load says what it waits for, and leaves the source alone whatever its consumer does."""

import signal
import sys
from contextlib import asynccontextmanager

import psycopg
import pytest
import trio
from psycopg.conninfo import make_conninfo

from gpool.cdc import Op

from ..support.servers import temporary_database
from ..support.waiting import until
from .chunks import FIRST, Copy, is_read
from .helpers import Source, has_id, ids, is_load_end, take, take_until

LOCKS = """
SELECT count(*) FROM pg_locks WHERE relation = 'items'::regclass AND pid <> pg_backend_pid()
  AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
"""


@pytest.fixture
def own(new_server):
    """A source on a server of its own, since an open transaction holds up every new slot."""
    return Source(new_server(autovacuum="off").conninfo)


@pytest.mark.parametrize("schema_changes", [False, True])
async def test_a_snapshot_names_the_transaction_that_it_waits_for(own, schema_changes):
    async with own.stream(schema_changes=schema_changes) as stream:
        with temporary_database(own.dsn) as elsewhere, psycopg.connect(elsewhere) as writer:
            writer.execute("SELECT txid_current()")
            stream.request_snapshot("items")
            await until(lambda: stream.statistics().blocking_pid == writer.info.backend_pid)
            now = stream.statistics()
            assert now.waiting_tables == ("public.items",) and "transaction" in now.load_waits_for
        await take_until(stream, is_load_end)
        now = stream.statistics()
        assert (now.waiting_tables, now.load_waits_for, now.blocking_pid) == ((), None, None)


@pytest.mark.parametrize(
    "hindrance", ["LOCK held", "REINDEX TABLE held", "INSERT INTO held VALUES (2)"]
)
async def test_a_busy_table_delays_only_itself(own, hindrance):
    own.sql("CREATE TABLE held (id int PRIMARY KEY); INSERT INTO held VALUES (1)")
    own.insert(1, 5)
    copy = Copy()
    async with own.stream(tables=["held", "items"], incremental=True) as stream:
        with psycopg.connect(own.dsn) as blocker:
            blocker.execute(hindrance)
            stream.request_snapshot("held", "items")
            await copy.follow(stream, lambda event: event.op is Op.LOADED)
            own.insert(6)
            await copy.follow(stream, has_id(6))
            await until(lambda: stream.statistics().blocking_pid == blocker.info.backend_pid)
            now = stream.statistics()
            assert now.waiting_tables == ("public.held",) and "public.held" in now.load_waits_for
        await copy.follow(stream)
    copy.check(own, "held")
    copy.check(own, "items")


async def test_a_lock_in_the_middle_of_a_load_is_waited_out(source):
    source.insert(1, 50)
    copy = Copy()
    async with source.stream(chunk_size=5, buffer=1, **FIRST) as stream:
        await copy.follow(stream, is_read("items", "5"))
        with psycopg.connect(source.dsn) as blocker:
            await trio.to_thread.run_sync(blocker.execute, "LOCK items")
            async with trio.open_nursery() as nursery:
                nursery.start_soon(copy.follow, stream)
                await until(lambda: stream.statistics().blocking_pid == blocker.info.backend_pid)
                blocker.execute("ALTER TABLE items ALTER name TYPE text USING name || ''")
                blocker.commit()
    copy.check(source, "items")
    assert copy.counts[Op.READ, "items"] == 50


async def test_a_write_that_is_open_while_its_table_is_published_is_loaded(own):
    own.sql("CREATE TABLE late (id int PRIMARY KEY)")
    copy = Copy()
    async with own.subscriber() as subscriber, subscriber.subscribe(incremental=True) as stream:
        with psycopg.connect(own.dsn) as writer:
            writer.execute("INSERT INTO late VALUES (1)")
            await subscriber.add_tables("late")
            stream.request_snapshot("late")
            await until(lambda: stream.statistics().blocking_pid)
        with trio.fail_after(20):
            await copy.follow(stream)
    copy.check(own, "late")


async def test_a_commit_that_is_streamed_and_not_yet_visible_is_waited_for(own):
    own.insert(1, 50)
    own.sql("ALTER SYSTEM SET synchronous_commit = local")
    own.sql("ALTER SYSTEM SET synchronous_standby_names = 'absent'")
    own.sql("SELECT pg_reload_conf()")
    waiting = "SELECT pid FROM pg_stat_activity WHERE wait_event = 'SyncRep'"
    copy = Copy()
    async with own.stream(chunk_size=5, buffer=1, **FIRST) as stream, trio.open_nursery() as tasks:
        await copy.follow(stream, is_read("items", "1"))
        script = "SET synchronous_commit = on; DELETE FROM items WHERE id = 45"
        tasks.start_soon(trio.to_thread.run_sync, own.sql, script)
        pid = await until(lambda: own.value(waiting))
        tasks.start_soon(copy.follow, stream)
        try:
            await until(lambda: "not yet visible" in (stream.statistics().load_waits_for or ""))
        finally:
            own.sql("SELECT pg_cancel_backend(%s)", pid)
    copy.check(own, "items")


async def test_a_live_change_waits_for_a_chunk_or_two(source):
    source.sql("CREATE TABLE small (id int PRIMARY KEY)")
    source.insert(1, 2000)
    async with source.stream(tables=["items", "small"], chunk_size=20, **FIRST) as stream:
        await take_until(stream, is_read("items", "100"))
        source.sql("INSERT INTO small VALUES (1)")
        events = await take_until(stream, lambda event: event.op is Op.INSERT)
        assert len(ids(events)) <= 3 * 20 + 1
        now = stream.statistics()
        assert now.loading_table == "public.items" and now.loaded_rows >= 100
        # A consumer that stops reading leaves no lock behind.
        await until(lambda: not source.value(LOCKS))


# It freezes as soon as the server has begun to send rows, of which there are many.
FREEZING = """
import os, signal, sys, trio, gpool
from gpool.postgres._loading import chunk_reader, snapshot

def freeze_once(*args):
    chunk_reader.take_lines = snapshot.take_lines = take_lines
    os.write(1, b"freezing")
    os.kill(os.getpid(), signal.SIGSTOP)
    return take_lines(*args)

take_lines = snapshot.take_lines
chunk_reader.take_lines = snapshot.take_lines = freeze_once

async def main(dsn, slot, kind):
    options = dict(slot_name=slot, publication_name="pub", schema_changes=kind == "whole")
    options["reconnect_timeout"] = 60 if kind == "whole" else 0  # A chunk cut short is no outage.
    async with gpool.open_subscriber(dsn, **options) as subscriber:
        async with subscriber.subscribe(snapshot=True, incremental=kind == "chunks") as stream:
            async for event in stream:
                rows = 0 if event.op in ("snapshot", "schema") else rows + (event.op == "read")
                if event.op == "snapshot_end":
                    return os.write(1, b"%d" % rows)

trio.run(main, *sys.argv[1:])
"""


@asynccontextmanager
async def running(*arguments):
    command = [sys.executable, "-c", *arguments]
    process = await trio.lowlevel.open_process(command, stdout=-1)
    try:
        yield process
    finally:
        process.kill()
        with trio.CancelScope(shield=True):
            await process.wait()
            await process.stdout.aclose()


@pytest.mark.parametrize("kind", ["whole", "chunks"])
async def test_the_server_ends_the_locks_of_a_frozen_consumer(source, kind):
    source.insert(1, 10_000, width=1900)
    source.sql("CREATE PUBLICATION pub FOR TABLE items")
    options = "-c wal_sender_timeout=2s" if kind == "whole" else ""
    dsn = make_conninfo(source.dsn, options=options)
    async with running(FREEZING, dsn, source.slot, kind) as process:
        assert await process.stdout.receive_some() == b"freezing"
        assert source.value(LOCKS)
        await until(lambda: not source.value(LOCKS))
        open_ones = "SELECT 1 FROM pg_stat_activity WHERE application_name = 'gpool' AND "
        open_ones += "datname = current_database() AND backend_xmin IS NOT NULL"
        await until(lambda: not source.sql(open_ones))
        process.send_signal(signal.SIGCONT)
        assert await process.stdout.receive_some() == b"10000"


async def test_a_consumer_that_is_merely_slow_keeps_its_load(source):
    source.insert(1, 5000, width=1900)
    dsn = make_conninfo(source.dsn, options="-c wal_sender_timeout=2s")
    async with source.stream(dsn, snapshot=True, schema_changes=True) as stream:
        await take(stream, 10)
        await trio.sleep(4)
        assert Op.SNAPSHOT not in {event.op for event in await take_until(stream, is_load_end)}


REQUESTING = """
import os, sys, trio, gpool

async def main(dsn, slot):
    async with gpool.open_subscriber(dsn, slot_name=slot, publication_name="pub") as subscriber:
        async with subscriber.subscribe() as stream:
            stream.request_snapshot("items")
            while not stream.statistics().blocking_pid:
                await trio.sleep(0.01)
            os.write(1, b"waiting")
            await trio.sleep_forever()

trio.run(main, *sys.argv[1:])
"""


async def test_kills_while_a_load_waits_to_start_leave_one_temporary_slot(own):
    await own.prepare()
    with psycopg.connect(own.dsn) as writer:
        writer.execute("SELECT txid_current()")
        for _ in range(3):
            async with running(REQUESTING, own.dsn, own.slot) as process:
                assert await process.stdout.receive_some() == b"waiting"
        assert len(own.slots()) <= 2
