"""query and copy_out."""

import psycopg
import pytest
import trio

import gpool

from ..support.waiting import until
from .helpers import at_rest, backends, cancel_once, sleeping

ENDLESS = "SELECT generate_series(1, 1e12::int8)"


@pytest.mark.parametrize("size", [0, 1, 100, 500, 1234])
async def test_query_yields_every_row_on_every_executor(pool, size):
    async with pool.acquire() as conn, pool.transaction() as tx:
        for x in (pool, conn, tx):
            query = "SELECT n, $2::int[] AS a FROM generate_series(1, $1) n;"
            async with x.query(query, size, [7], into=dict) as rows:
                assert rows.columns == ("n", "a")
                assert [row async for row in rows] == [{"n": n + 1, "a": [7]} for n in range(size)]
                assert await x.fetchval("SELECT 1") == 1
            with pytest.raises(gpool.RowsClosedError):
                await anext(rows)


@pytest.mark.parametrize("how", ["break", "exception", "cancel", "aclose"])
@pytest.mark.parametrize("call", ["query", "copy_out"])
@pytest.mark.parametrize("held", [False, True])
async def test_leaving_early_reuses_the_connection(dsn, call, how, held):
    async def leave(x):
        sql = ENDLESS if call == "query" else f"COPY ({ENDLESS}) TO STDOUT"
        with trio.CancelScope() as scope:
            async with getattr(x, call)(sql) as stream:
                async for _ in stream:
                    if how == "exception":
                        raise KeyError
                    if how == "cancel":
                        scope.cancel()
                        continue
                    if how == "aclose":
                        await stream.aclose()
                        await stream.aclose()
                    break

    async with gpool.open_pool(dsn, max_conns=1) as pool, pool.acquire() as conn:
        x = conn if held else pool
        if not held:
            conn.release()
        try:
            await leave(x)
        except KeyError:
            assert how == "exception"
        assert await x.fetchval("SELECT pg_backend_pid()") == conn.backend_pid


async def test_outside_a_transaction_query_occupies_its_connection(pool):
    async with pool.acquire() as conn, conn.query(ENDLESS) as rows:
        with pytest.raises(trio.BusyResourceError, match="still open"):
            await conn.execute("SELECT 1")
        assert await anext(rows) == (1,)


async def test_in_a_transaction_query_is_a_cursor(pool, items):
    async with pool.transaction() as tx:
        async with tx.query(ENDLESS) as rows, tx.query(ENDLESS) as others:
            async for (n,) in rows:
                await tx.execute("INSERT INTO items VALUES ($1)", (await anext(others))[0])
                if n == 600:
                    break
        assert await tx.fetchval("SELECT count(*) FROM pg_cursors WHERE name <> ''") == 0
        async with tx.transaction() as savepoint, savepoint.query(ENDLESS) as rows:
            await savepoint.rollback()
            with pytest.raises(gpool.TransactionClosedError):
                async for _ in rows:
                    pass
        with pytest.raises(psycopg.errors.SyntaxError, match="only SELECT or VALUES"):
            async with tx.transaction() as savepoint, savepoint.query("DELETE FROM items"):
                pass
    assert await pool.fetchval("SELECT count(*) FROM items") == 600


async def test_an_error_part_way_never_looks_like_the_end(pool):
    failing = "SELECT 1 / (5000 - n) FROM generate_series(1, 9000) n"
    for stream in (pool.query(failing), pool.copy_out(f"COPY ({failing}) TO STDOUT")):
        async with stream as items:
            with pytest.raises(psycopg.errors.DivisionByZero):
                async for _ in items:
                    pass
            with pytest.raises(gpool.RowsClosedError):
                await anext(items)
    assert (await at_rest(pool)).unhealthy_connections == 0


async def test_a_write_whose_commit_fails_raises(pool):
    await pool.execute("CREATE TABLE t (n int UNIQUE INITIALLY DEFERRED)")
    with pytest.raises(psycopg.errors.UniqueViolation):
        async with pool.query("INSERT INTO t VALUES (1), (1) RETURNING n") as rows:
            async for _ in rows:
                pass


async def test_a_cancelled_wait_for_a_row_loses_none(proxy):
    async with gpool.open_pool(proxy.dsn) as pool:
        proxy.delay, seen = 0.01, []
        async with pool.query("SELECT n, repeat('x', 999) FROM generate_series(1, 900) n") as rows:
            while len(seen) < 900:
                with trio.move_on_after(0.002):
                    seen.append((await anext(rows))[0])
    assert seen == list(range(1, 901))


async def test_closing_rows_that_another_task_is_reading(pool, admin):
    async def read():
        with pytest.raises(gpool.RowsClosedError):
            async for _ in rows:
                pass

    query = "SELECT repeat('x', 999), pg_sleep(600 * (n / 300)) FROM generate_series(1, 300) n"
    async with trio.open_nursery() as nursery, pool.query(query) as rows:
        nursery.start_soon(read)
        await until(lambda: sleeping(admin))
        await trio.testing.wait_all_tasks_blocked(0.01)
    await until(lambda: not backends(admin))


async def test_copy_out_gives_the_servers_bytes(pool, admin):
    sql = r"COPY (SELECT n, E'a\tb\n' FROM generate_series(1, 50000) n) TO STDOUT (FORMAT csv)"
    with admin.cursor().copy(sql) as copy:
        expected = b"".join(copy)
    async with pool.acquire() as conn, pool.transaction() as tx:
        for x in (pool, conn, tx):
            async with x.copy_out(sql) as chunks:
                assert b"".join([chunk async for chunk in chunks]) == expected
    with pytest.raises(psycopg.ProgrammingError, match="TO STDOUT"):
        async with pool.copy_out("SELECT 1"):
            pass


async def test_copy_out_left_early_fails_its_savepoint_only(pool):
    async with pool.transaction() as tx:
        with pytest.raises(gpool.TransactionAbortedError):
            async with tx.transaction(), tx.copy_out(f"COPY ({ENDLESS}) TO STDOUT") as chunks:
                await anext(chunks)
        assert await tx.fetchval("SELECT 1") == 1


async def test_a_cursor_whose_fetch_was_cancelled_skips_no_rows(pool, admin):
    async def read_in_a_savepoint():
        async with tx.transaction():
            async for _ in rows:
                pass

    slow = "SELECT n, pg_sleep(CASE n WHEN 600 THEN 10 END) FROM generate_series(1, 1500) n"
    async with pool.transaction() as tx, tx.query(slow) as rows:
        await cancel_once(lambda: sleeping(admin), read_in_a_savepoint)
        with pytest.raises(gpool.RowsClosedError):
            await anext(rows)
