"""The vendor "dbapi" on drivers that read PEP 249 differently, and the threads of all three."""

import sqlite3
import subprocess
import sys
import threading
from functools import partial
from pathlib import Path

import duckdb
import psycopg
import pytest
import trio
from psycopg.rows import dict_row

import gpool

from ..pool.helpers import cancel_once
from ..support.waiting import until

EXAMPLE = Path(__file__).parents[2] / "docs" / "examples" / "any_driver.py"

open_dbapi = partial(gpool.open_pool, vendor="dbapi")
in_memory = partial(sqlite3.connect, ":memory:")


@pytest.fixture(params=["duckdb", "sqlite3", "psycopg", "pymysql"])
def connect(request, tmp_path, autocommit):
    match request.param:
        case "duckdb":
            return partial(duckdb.connect, tmp_path / "db")
        case "sqlite3":
            level = None if autocommit else "DEFERRED"
            return partial(sqlite3.connect, tmp_path / "db", isolation_level=level)
        case "psycopg":
            dsn = request.getfixturevalue("dsn")
            return partial(psycopg.connect, dsn, autocommit=autocommit, row_factory=dict_row)
    name = request.getfixturevalue("mysql_url").rpartition("/")[2]
    return partial(request.getfixturevalue("mysql_server").connect, name, autocommit=autocommit)


@pytest.mark.parametrize("autocommit", [False, True])
async def test_transactions_are_real_whatever_the_drivers_mode(connect):
    async with open_dbapi(connect=connect) as pool, pool.acquire() as other:
        await pool.execute("CREATE TABLE t (n int PRIMARY KEY)")
        await pool.execute("INSERT INTO t VALUES (1)")
        async with pool.transaction() as tx:
            await tx.execute("INSERT INTO t VALUES (2)")
            await tx.rollback()
        async with pool.transaction() as tx, tx.query("SELECT n FROM t") as rows:
            await tx.execute("INSERT INTO t VALUES (3)")
            assert [row async for row in rows] == [(1,)]
            assert await other.fetch("SELECT n FROM t") == [(1,)]
        with pytest.raises(gpool.TransactionAbortedError):
            async with pool.transaction() as tx:
                await tx.execute("INSERT INTO t VALUES (4)")
                with pytest.raises(Exception, match=r"(?i)duplicate|unique"):
                    await tx.execute("INSERT INTO t VALUES (1)")
        for sql in ["BEGIN", "start transaction", "/* */ COMMIT", "SELECT 1; BEGIN -- now"]:
            with pytest.raises(gpool.Error, match=r"use transaction\(\)"):
                await pool.execute(sql)
        assert await other.fetch("SELECT n FROM t ORDER BY n", into=dict) == [{"n": 1}, {"n": 3}]
        assert pool.statistics().unhealthy_connections == 0


async def test_a_transaction_that_the_sql_hid_is_not_left_to_the_next_lease(mysql, mysql_server):
    mysql.ask("CREATE PROCEDURE opens() START TRANSACTION")
    connect = partial(mysql_server.connect, mysql.conninfo.rpartition("/")[2])
    async with open_dbapi(connect=connect, max_conns=1) as pool:
        with pytest.raises(gpool.Error, match="left a transaction open"):
            await pool.execute("CALL opens()")
        await pool.execute(mysql.insert, 1, "")
        assert mysql.stored() == [1]
        await pool.execute("SET autocommit = 0")
        await pool.execute(mysql.insert, 2, "")
        assert mysql.stored() == [1, 2]
        with pytest.raises(gpool.TransactionClosedError, match="has committed"):
            async with pool.transaction() as tx:
                await tx.execute(mysql.insert, 3, "")
                await tx.execute("CREATE TABLE other (n int)")
                raise AssertionError("it went on")


async def test_the_body_of_a_function_is_not_taken_for_statements(dbapi):
    async with dbapi.open() as pool, pool.transaction() as tx:
        await tx.execute("""
            CREATE FUNCTION one() RETURNS int BEGIN ATOMIC SELECT CASE WHEN true THEN 1 END; END;
            CREATE PROCEDURE p() LANGUAGE plpgsql AS $a$ BEGIN NULL; COMMIT; END; $a$;
            SAVEPOINT s; ROLLBACK TO s; SELECT E'\\'; COMMIT' /* /* */ ; COMMIT */
        """)
    assert dbapi.ask("SELECT one()") == [(1,)]


async def test_a_refused_commit_is_the_drivers_error(dbapi):
    dbapi.ask("CREATE TABLE t (n int UNIQUE INITIALLY DEFERRED)")
    async with dbapi.open(max_conns=1) as pool:
        with pytest.raises(psycopg.IntegrityError):
            await pool.execute("INSERT INTO t VALUES (1), (1)")
        with pytest.raises(psycopg.IntegrityError):
            await pool.executemany("INSERT INTO t VALUES (%s)", [(1,), (1,)])
        assert await pool.fetch("TABLE t") == [] and pool.statistics().opened_connections == 1


async def test_each_connection_has_one_thread_outside_trios_limiter():
    limiter, threads = trio.to_thread.current_default_thread_limiter(), set(threading.enumerate())
    limiter.total_tokens = 1
    async with limiter, open_dbapi(connect=in_memory) as pool:
        async with pool.acquire() as first, pool.acquire() as second:
            used = [
                await conn.run_sync(lambda _: threading.current_thread())
                for conn in [first, second, first, second]
            ]
    assert used[:2] == used[2:] and len(set(used) - threads) == 2
    await until(lambda: not any(thread.is_alive() for thread in used))


async def test_a_stuck_call_keeps_its_place_under_the_cap_until_it_returns():
    async def get_stuck():
        async with pool.acquire() as conn:
            await conn.run_sync(lambda _: started.set() or unstuck.wait())

    started, unstuck = threading.Event(), threading.Event()
    options = {"max_conns": 1, "cleanup_timeout": 0.05}
    with pytest.warns(RuntimeWarning, match="cleanup_timeout"):
        async with open_dbapi(connect=in_memory, connect_timeout=0.5, **options) as pool:
            await cancel_once(started.is_set, get_stuck)
            with pytest.raises(gpool.ConnectError, match="abandoned call"):
                await pool.execute("SELECT 1")
            unstuck.set()
            assert await pool.fetchval("SELECT 1") == 1


NEVER_RETURNS = """
import sqlite3, threading, trio, gpool

async def get_stuck(pool, started):
    try:
        async with pool.acquire() as conn:
            await conn.run_sync(lambda _: started.set() or threading.Event().wait())
    except gpool.PoolClosedError:
        print("told")

async def main():
    options = dict(vendor="dbapi", cleanup_timeout=0.05, close_timeout=0)
    options["connect"] = lambda: sqlite3.connect("")
    options["interrupt"] = lambda _: threading.Event().wait()
    async with trio.open_nursery() as nursery, gpool.open_pool(**options) as pool:
        nursery.start_soon(get_stuck, pool, started := threading.Event())
        await trio.to_thread.run_sync(started.wait)
    print("closed")

trio.run(main)
"""


def output_of(*arguments):
    return subprocess.check_output([sys.executable, "-W", "error", *arguments], text=True)


def test_threads_that_never_return_hang_neither_the_close_nor_the_exit():
    assert output_of("-c", NEVER_RETURNS) == "told\nclosed\n"


def test_the_example():
    assert output_of(EXAMPLE) == "cancelled: True\n[Row(word='trio'), Row(word='pool')]\n"


async def test_first_mistakes_are_named():
    async def connect():
        pass

    for options, cause in [
        ({}, "connect=lambda"),
        ({"conninfo": "app.db", "connect": in_memory}, "no connection string"),
        ({"connect": connect}, "an async one"),
        ({"connect": (conn := in_memory())}, "not Connection"),
        ({"connect": in_memory, "settings": {}}, "after_connect"),
    ]:
        with pytest.raises(gpool.InvalidConfigError, match=cause):
            open_dbapi(**options)
    conn.close()
    with pytest.raises(gpool.InvalidConfigError, match="not NoneType"):
        async with open_dbapi(connect=lambda: None):
            pass
    async with open_dbapi(connect=in_memory) as pool:
        with pytest.raises(TypeError, match=r"\(value,\)"):
            await pool.executemany("SELECT ?", ["a"])
        with pytest.raises(gpool.InvalidConfigError, match="no isolation"):
            async with pool.transaction(isolation="serializable"):
                pass
