"""What every vendor does alike when calls are cancelled and connections die."""

from contextlib import suppress

import pytest
import trio

import gpool

from ..pool.helpers import at_rest, cancel_once
from ..pool.test_cancellation import CancelAtCheckpoint, CancelAtStep
from ..support.waiting import until


async def test_cancelling_stops_the_statement_and_keeps_the_connection(db):
    async with db.open(max_conns=1) as pool:
        await cancel_once(db.running, pool.execute, db.slow)
        assert await pool.fetchval("SELECT 1") == 1
        assert not db.running() and pool.statistics().opened_connections == 1


async def test_a_cancelled_statement_fails_its_transaction_or_savepoint(db):
    async def in_a_savepoint():
        async with tx.transaction():
            await tx.execute(db.insert, 3, "")
            await tx.execute(db.slow)

    async with db.open(max_conns=1) as pool:
        with pytest.raises(gpool.TransactionAbortedError):
            async with pool.transaction() as tx:
                await tx.execute(db.insert, 1, "")
                await cancel_once(db.running, tx.execute, db.slow)
        async with pool.transaction() as tx:
            await tx.execute(db.insert, 2, "")
            await cancel_once(db.running, in_a_savepoint)
    assert db.stored() == [2]


@pytest.mark.parametrize("db", ["postgres", "sqlite", "mysql"], indirect=True)
async def test_a_cancelled_statement_fails_a_transaction_that_the_sql_began(db):
    async with db.open() as pool, pool.acquire() as conn:
        await conn.execute("BEGIN")
        await conn.execute(db.insert, 1, "")
        await cancel_once(db.running, conn.execute, db.slow)
        with suppress(gpool.TransactionAbortedError):  # PostgreSQL answers with ROLLBACK.
            await conn.execute("COMMIT")
        await conn.execute("ROLLBACK")
        await conn.execute(db.insert, 2, "")
    assert db.stored() == [2]


async def test_a_cancelled_read_loses_no_row(db):
    seen = []
    async with db.open() as pool, pool.query(db.series(1000)) as rows:
        with suppress(StopAsyncIteration):
            for step in range(10**6):
                with trio.CancelScope() as scope:
                    trio.lowlevel.add_instrument(canceller := CancelAtCheckpoint(scope, step % 7))
                    try:
                        seen.append((await anext(rows))[0])
                    finally:
                        trio.lowlevel.remove_instrument(canceller)
    assert seen == list(range(1, 1001))


async def in_a_transaction(db, pool):
    async with pool.transaction() as tx:
        await tx.execute(db.insert, 1, "")
        async with tx.query(db.series(2)) as rows:
            await anext(rows)
            async with tx.transaction() as savepoint:
                await savepoint.executemany(db.insert, [(2, "")])
        async with tx.transaction() as savepoint:
            await savepoint.execute(db.insert, 3, "")
            await savepoint.rollback()


async def on_a_lease(db, pool):
    async with pool.acquire() as conn:
        async with conn.query(db.series(2)) as rows:
            await anext(rows)
        await conn.executemany(db.insert, [(1, ""), (2, "")])


async def with_a_new_connection(db, pool):
    pool.evict()
    await pool.executemany(db.insert, [(1, ""), (2, "")])


@pytest.mark.parametrize("canceller", [CancelAtCheckpoint, CancelAtStep])
@pytest.mark.parametrize("work", [in_a_transaction, on_a_lease, with_a_new_connection])
async def test_a_cancellation_at_every_checkpoint(db, work, canceller):
    """Work that returns has committed, work that is cancelled has not, and nothing leaks."""
    async with db.open(max_conns=1) as pool:
        cancelled = 0
        for step in range(1, 1000):
            with trio.CancelScope() as scope:
                trio.lowlevel.add_instrument(instrument := canceller(scope, step))
                try:
                    await work(db, pool)
                finally:
                    trio.lowlevel.remove_instrument(instrument)
            assert not pool.leases()
            expected = [] if scope.cancelled_caught else [1, 2]
            assert [id for (id,) in await pool.fetch("SELECT id FROM items ORDER BY 1")] == expected
            assert db.stored() == expected
            db.ask("DELETE FROM items")
            cancelled += scope.cancelled_caught
            if instrument.left > 0:
                break
        assert instrument.left > 0 and cancelled >= 2
        stats = await at_rest(pool)
        assert stats.opened_connections == 1 or work is with_a_new_connection


async def test_closing_stops_a_statement_and_tells_its_caller(db):
    async def hold():
        with pytest.raises(gpool.PoolClosedError):  # A killed SLEEP must not pass for a result.
            await pool.fetchval(db.slow)

    async with trio.open_nursery() as nursery, db.open(close_timeout=0) as pool:
        nursery.start_soon(hold)
        await until(db.running)
    assert not db.running()


async def kill_all(server):
    for id in (doomed := server.connections()):
        server.kill(id)
    await until(lambda: not doomed & server.connections())


async def test_killed_connections_are_replaced(server):
    async def kill_when_running():
        await until(server.running)
        await kill_all(server)

    # Only a ping can show that the connection of an unknown driver has died.
    options = {"ping_after_idle": 0} if server.vendor == "dbapi" else {}
    async with server.open(max_conns=1, **options) as pool:
        await kill_all(server)
        assert await pool.fetchval("SELECT 1") == 1
        async with trio.open_nursery() as nursery:
            nursery.start_soon(kill_when_running)
            with pytest.raises(server.errors.OperationalError):
                await pool.execute(server.slow)
        with pytest.raises((server.errors.OperationalError, gpool.Error)):
            async with pool.transaction() as tx:
                await tx.execute(server.insert, 1, "")
                await kill_all(server)
                with pytest.raises(server.errors.OperationalError):
                    await tx.execute(server.insert, 2, "")
        await pool.execute(server.insert, 3, "")
        assert server.stored() == [3] and pool.statistics().opened_connections == 4
    await until(lambda: not server.connections())


@pytest.mark.parametrize("server", ["postgres", "mysql"], indirect=True)
async def test_a_killed_stream_does_not_end_quietly(server):
    async with server.open() as pool:
        with pytest.raises(server.errors.OperationalError):
            async with pool.query(server.endless) as rows:
                for id in server.connections():
                    server.kill(id)
                async for _ in rows:
                    pass
        assert await pool.fetchval("SELECT 1") == 1


@pytest.mark.parametrize("fault", ["cut", "silence", "late answer"])
async def test_a_commit_is_reported_truly_or_as_unknown(server, fault):
    async def interfere():
        await until(lambda: proxy.freeze_on is None)
        if fault == "cut":
            return proxy.cut()
        scope.cancel()
        if fault == "late answer":
            await trio.testing.wait_all_tasks_blocked()
            proxy.thaw()

    async def work():
        with scope:
            async with pool.transaction() as tx:
                await tx.execute(server.insert, 1, "")

    scope, patience = trio.CancelScope(), 0.2 if fault == "silence" else 20
    with server.behind_a_proxy() as proxy:
        async with server.open(cleanup_timeout=patience) as pool, trio.open_nursery() as nursery:
            proxy.freeze_on = b"COMMIT"
            nursery.start_soon(interfere)
            if fault == "late answer":
                await work()
                assert not scope.cancelled_caught and server.stored() == [1]
            else:
                with pytest.raises(gpool.CommitUnknownError):
                    await work()
                proxy.cut()
            assert await pool.fetchval("SELECT 1") == 1


async def test_a_silent_server_fails_a_connect_in_time(server):
    with server.behind_a_proxy() as proxy:
        proxy.freeze(new_links=True)
        with pytest.raises(gpool.ConnectError, match=r"0\.1"):
            async with server.open(connect_timeout=0.1):
                pass
