"""The pool's limits hold under strain, and it does not hold up the rest of the program."""

import warnings

import psycopg
import pytest
import trio

import gpool

from .helpers import at_rest, backends, cancel_once, sleeping


async def test_a_backend_that_cannot_be_cancelled_keeps_its_place_for_a_while(
    dsn, admin, monkeypatch
):
    def no_descriptors(*_):
        raise OSError(24, "Too many open files")

    async with gpool.open_pool(dsn, max_conns=1, cleanup_timeout=600) as pool:
        admin.execute("SELECT pg_advisory_lock(1)")
        blocked = lambda: backends(admin, "wait_event = 'advisory'")  # noqa: E731
        with warnings.catch_warnings(action="ignore"), monkeypatch.context() as patch:
            patch.setattr("gpool.postgres._wire.cancel.handshake", no_descriptors)
            await cancel_once(blocked, pool.execute, "SELECT pg_advisory_xact_lock(1)")
            with trio.move_on_after(0.5):
                await pool.execute("SELECT 1")
                pytest.fail("a second backend was opened beside the one that still runs")
            assert len(backends(admin)) == 1
        await pool.execute("SELECT 1")  # A cancel gets through now.
        assert not blocked()


async def test_a_vanished_host_gives_up_its_place_in_the_end(proxy, admin):
    async with gpool.open_pool(proxy.dsn, max_conns=1, cleanup_timeout=0.2) as pool:
        proxy.cancel_delay = 600
        with pytest.warns(RuntimeWarning, match="cleanup_timeout"), trio.fail_after(20):
            await cancel_once(lambda: sleeping(admin), pool.execute, "SELECT pg_sleep(600)")
            assert await pool.fetchval("SELECT 1") == 1


@pytest.mark.parametrize("kind", ["acquire", "transaction", "query", "notifications"])
async def test_one_block_entered_by_two_tasks_leaks_nothing(pool, kind):
    block = getattr(pool, kind)(*{"query": ["SELECT 1"], "notifications": ["a"]}.get(kind, []))

    async def second():
        with pytest.raises((trio.BusyResourceError, gpool.RowsClosedError), match="this block"):
            async with block:
                pass

    async with block, trio.open_nursery() as nursery:
        nursery.start_soon(second)
    await at_rest(pool)


@pytest.mark.parametrize("limit", [{"acquire_timeout": 0}, {"max_waiting": 0}])
async def test_the_pools_own_ping_is_no_reason_to_refuse_a_caller(dsn, limit):
    async with gpool.open_pool(dsn, max_conns=1, ping_after_idle=0, **limit) as pool:
        assert [await pool.fetchval("SELECT $1", n) for n in range(3)] == [0, 1, 2]


@pytest.mark.parametrize("call", ["fetch", "execute", "executemany", "send_batch"])
async def test_other_tasks_run_while_a_large_result_is_converted(dsn, call):
    sql, made, seen = "SELECT generate_series(1, 100000)", 0, set()

    class Counting(psycopg.adapt.Loader):
        def load(self, data):
            nonlocal made
            made += 1
            return int(bytes(data))

    async def teach(conn):
        conn.adapters.register_loader("int4", Counting)

    async def watch():
        while True:
            seen.add(made)
            await trio.lowlevel.checkpoint()

    args = {"executemany": (sql, [()]), "send_batch": (gpool.Batch().queue(sql),)}.get(call, (sql,))
    async with gpool.open_pool(dsn, after_connect=teach) as pool, trio.open_nursery() as nursery:
        nursery.start_soon(watch)
        result = await getattr(pool, call)(*args)
        nursery.cancel_scope.cancel()
    rows = result if call == "fetch" else (result[0] if call == "send_batch" else result).rows
    assert rows == [(n,) for n in range(1, 100_001)]
    assert seen - {0, 100_000}


HUGE = 40_000_000


@pytest.mark.parametrize(
    ("sql", "args", "retired"),
    [
        (f"SELECT repeat('x', {HUGE})", (), 1),
        ("SELECT length($1)", ("x" * HUGE,), 1),
        ("SELECT repeat('x', 50) FROM generate_series(1, 700000)", (), 0),
    ],
    ids=["result", "argument", "many small rows"],
)
async def test_a_connection_whose_buffers_have_grown_is_retired(pool, sql, args, retired):
    await pool.fetchval(sql, *args)
    assert (await at_rest(pool)).expired_connections == retired


async def test_a_consumer_that_keeps_up_loses_none_of_a_burst(pool, admin):
    async with pool.notifications("a") as notifications:
        admin.execute("SELECT pg_notify('a', n::text) FROM generate_series(1, 25000) n")
        for number in range(1, 25_001):
            assert (await anext(notifications)).payload == str(number)
