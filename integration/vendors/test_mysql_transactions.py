"""Nothing ends a transaction of MySQL's half-way in silence."""

from contextlib import suppress

import pymysql
import pytest
import trio

import gpool

from ..pool.helpers import at_rest
from ..support.waiting import until

COMMIT_FIRST = [
    "CREATE TABLE other (n int)",
    " /* a; */ -- b\n truncate items",
    "/*!50000 ALTER TABLE items ADD n int */",
    "ANALYZE TABLE items",
    "LOCK TABLES items WRITE",
    "START TRANSACTION",
    "COMMIT AND CHAIN",
    "DO ';'; DROP TABLE IF EXISTS other",
    "DO 1; --\nDO 2; TRUNCATE items",
    "DO 1--1; TRUNCATE items",
    "DO 1 # '\n; TRUNCATE items",
    "DO '\\''; TRUNCATE items",
    "SET STATEMENT max_statement_time=10 FOR TRUNCATE items",
    "set /**/ statement a=' FOR ' FOR SET STATEMENT b=1 for/**/DROP TABLE items",
    "ANALYZE /* x */ TABLE items",
    "ANALYZE /*!50000 LOCAL */ TABLE items",
    "/*!99999 SELECT */ TRUNCATE items",
    "SELECT */* all */ FROM items; TRUNCATE items",
    "EXECUTE IMMEDIATE 'TRUNCATE items'",
    "EXECUTE IMMEDIATE '/* '' */\\nTRUN' \"CATE items\"",
    "CREATE TEMPORARY SEQUENCE s",
    "BEGIN NOT ATOMIC TRUNCATE items; END",
    "IF 1 THEN DO 1; ELSE TRUNCATE items; END IF",
    "SET autocommit = 0; SET @@`autocommit` = 1",
    "SET sql_mode = 'NO_BACKSLASH_ESCAPES'; DO '\\'; TRUNCATE items; -- '",
    "RESET QUERY CACHE",
    "CACHE INDEX items IN default",
    "SET DEFAULT ROLE NONE",
]


async def test_a_statement_that_would_commit_half_is_refused(mysql):
    async with mysql.open() as pool, pool.transaction() as tx:
        await tx.execute(mysql.insert, 1, "")
        for sql in COMMIT_FIRST:
            with pytest.raises(pymysql.ProgrammingError, match="outside a transaction"):
                await tx.execute(sql)
        await tx.execute("CREATE TEMPORARY TABLE mine (n int); DO '; DROP TABLE items'")
        await tx.execute(
            "CREATE /* a */ TEMPORARY TABLE also (n int); DROP -- \n TEMPORARY TABLE also"
        )
        await tx.execute("DO 'it\\'s; DROP TABLE items', \"\\\"; DROP TABLE items\"")
        await tx.execute("/*!99999 TRUNCATE items; */ DO 1")
        assert (await tx.execute("SELECT 1 --\n; SELECT 2")).rows == [(2,)]
        assert mysql.stored() == []
    assert mysql.stored() == [1]


@pytest.mark.parametrize(
    ("mode", "sql"),
    [
        ("NO_BACKSLASH_ESCAPES", "DO '\\'; TRUNCATE items; -- '"),
        ("ANSI_QUOTES", 'SELECT 1 AS "\\"; TRUNCATE items; -- "'),
    ],
)
async def test_a_literal_is_read_as_the_sessions_mode_has_it(mysql, mode, sql):
    async with mysql.open() as pool, pool.acquire() as conn:
        await conn.execute("SET sql_mode = %s", mode)
        async with conn.transaction() as tx:
            with pytest.raises(pymysql.ProgrammingError, match="outside a transaction"):
                await tx.execute(sql)


@pytest.mark.parametrize(
    "body",
    [
        "COMMIT",
        "TRUNCATE other",
        "START TRANSACTION",
        "COMMIT AND CHAIN",
        "BEGIN START TRANSACTION; SIGNAL SQLSTATE '45000'; END",
    ],
)
async def test_a_procedure_that_commits_raises_at_once(mysql, body):
    mysql.ask("CREATE TABLE other (n int)")
    mysql.ask(f"CREATE PROCEDURE p() {body}")
    async with mysql.open() as pool, pool.transaction() as tx:
        await tx.execute(mysql.insert, 1, "")
        with pytest.raises(gpool.TransactionClosedError, match="the server has committed"):
            await tx.execute("CALL p()")
        await tx.rollback()
    assert mysql.stored() == [1]


@pytest.mark.parametrize("then", ["statement", "commit", "rollback"])
async def test_a_procedure_that_commits_and_gives_rows_is_found_out_next(mysql, then):
    mysql.ask("CREATE PROCEDURE p() BEGIN START TRANSACTION; SELECT 1; END")
    found_out = pytest.raises(gpool.TransactionClosedError, match="the server has committed")
    with pytest.warns(RuntimeWarning, match="too late") if then == "rollback" else found_out:
        async with mysql.open() as pool, pool.transaction() as tx:
            await tx.execute("CALL p()")
            if then == "statement":
                await tx.execute(mysql.insert, 1, "")
            elif then == "rollback":
                await tx.rollback()
    assert mysql.stored() == []


async def test_watching_a_procedure_hides_nothing_that_it_reports(mysql):
    mysql.ask("CREATE PROCEDURE adds() INSERT INTO items VALUES (1, ''), (2, '')")
    mysql.ask("CREATE PROCEDURE warns() SIGNAL SQLSTATE '01000' SET MESSAGE_TEXT = 'careful'")
    mysql.ask("CREATE PROCEDURE rests() DO 0")
    async with mysql.open() as pool, pool.transaction() as tx:
        for name, count in [("adds", 2), ("rests", 0)]:
            await tx.execute(f"CALL {name}()")
            assert await tx.fetchval("SELECT ROW_COUNT()") == count
        await tx.execute("CALL warns()")
        assert (await tx.fetchrow("SHOW WARNINGS"))[2] == "careful"
    assert mysql.stored() == [1, 2]


@pytest.mark.parametrize("hidden", ["ANALYZE TABLE items", "TRUNCATE other", "DROP TABLE nowhere"])
@pytest.mark.parametrize("goes_on", [False, True])
async def test_a_hidden_commit_does_not_pass_for_a_whole_one(mysql, hidden, goes_on):
    async with mysql.open() as pool:
        await pool.execute("CREATE TABLE other (n int)")
        with pytest.raises(gpool.TransactionClosedError):
            async with pool.transaction() as tx:
                await tx.execute(mysql.insert, 1, "")
                await tx.execute("PREPARE hidden FROM %s", hidden)
                with suppress(pymysql.OperationalError):
                    await tx.execute("EXECUTE hidden")
                if goes_on:
                    await tx.execute(mysql.insert, 2, "")
    assert mysql.stored() == [1]


@pytest.mark.parametrize("goes_on", [False, True])
async def test_a_deadlock_that_is_swallowed_fails_the_whole_transaction(mysql, goes_on):
    touch, locked, failed = "UPDATE items SET name = 'x' WHERE id = %s", [], []

    async def work(mine, theirs):
        try:
            async with pool.transaction() as tx:
                await tx.execute(mysql.insert, 10 + mine, "")
                await tx.execute(touch, mine)
                locked.append(mine)
                await until(lambda: len(locked) == 2)
                with suppress(pymysql.OperationalError):
                    async with tx.transaction():
                        await tx.execute(touch, theirs)
                if goes_on:
                    await tx.execute(mysql.insert, 20 + mine, "")
        except gpool.TransactionAbortedError:
            failed.append(mine)

    async with mysql.open() as pool:
        await pool.executemany(mysql.insert, [(1, ""), (2, "")])
        async with trio.open_nursery() as nursery:
            nursery.start_soon(work, 1, 2)
            nursery.start_soon(work, 2, 1)
        assert (await at_rest(pool)).unhealthy_connections == 0
    [loser] = failed
    assert mysql.stored() == [1, 2, 13 - loser, *[23 - loser] * goes_on]


@pytest.mark.parametrize("sql", ["UPDATE items SET name = 'a;b' WHERE id = 2", "CALL touch()"])
async def test_a_deadlock_fails_a_transaction_that_sql_began(mysql, sql):
    mysql.ask("CREATE PROCEDURE touch() UPDATE items SET name = 'x' WHERE id = 2")
    async with mysql.open() as pool, pool.acquire() as conn:
        await pool.executemany(mysql.insert, [(n, "") for n in range(1, 3)])
        await conn.execute("BEGIN; UPDATE items SET name = 'x' WHERE id = 1")
        async with pool.transaction() as heavier, trio.open_nursery() as nursery:
            await heavier.executemany(mysql.insert, [(n, "") for n in range(10, 50)])
            await heavier.execute("UPDATE items SET name = 'y' WHERE id = 2")
            nursery.start_soon(heavier.execute, "UPDATE items SET name = 'y' WHERE id = 1")
            with pytest.raises(pymysql.OperationalError, match="Deadlock"):
                await conn.execute(sql)
        with pytest.raises(gpool.TransactionAbortedError):
            await conn.execute(mysql.insert, 3, "")
