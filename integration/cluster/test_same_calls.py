"""One set of tests for a pool, a cluster's primary, and its reads on a replica or falling back."""

import inspect
import re
from pathlib import Path

import psycopg
import pytest
import trio
from psycopg.sql import SQL, Identifier

import gpool
import gpool.postgres

from ..support.servers import run_sql
from ..support.waiting import until
from .helpers import INSERT, WHERE, caught_up, open_cluster, port, value

WRITERS = ["pool", "primary"]
writes = pytest.mark.parametrize("kind", WRITERS)
reads = pytest.mark.parametrize("kind", [*WRITERS, "replica", "fallback"])

PID = "SELECT pg_backend_pid()"
SLEEPERS = "SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'PgSleep'"


@pytest.fixture
def home(kind, servers):
    """The server that the calls should reach."""
    return servers[kind == "replica"]


@pytest.fixture
async def db(kind, servers):
    options = {"max_conns": 2, "settings": {"lock_timeout": "9s"}}
    if kind == "pool":
        async with gpool.open_pool(servers[0].conninfo, **options) as pool:
            yield pool
        return
    await caught_up(*servers)
    async with open_cluster(*servers[: 1 if kind == "fallback" else 2], **options) as cluster:
        yield cluster.primary if kind == "primary" else cluster.replica(fallback=kind != "replica")


def test_no_call_is_left_out():
    def calls(cls):
        return {name for name, _ in inspect.getmembers(cls) if not name.startswith("_")}

    pool = calls(gpool.postgres.Pool)
    assert pool <= set(re.findall(r"\b(?:db|each)\.(\w+)", Path(__file__).read_text()))
    assert calls(gpool.postgres.Primary) == pool
    not_for_reads = {"aclose", "evict", "leases", "notifications", "resize", "statistics"}
    assert pool - calls(gpool.postgres.Replica) == not_for_reads


@reads
async def test_single_statements(db, home):
    assert isinstance(db, gpool.ParamsExecutor)
    async with db.acquire() as conn, db.transaction() as tx:
        for each in (conn, tx):
            await check_statements(each, home)
    for each in (db, db.multiplexed):
        await check_statements(each, home)
    assert (await db.execute("SELECT 1; SELECT 2")).rows == [(2,)]
    assert await db.fetchval("SHOW lock_timeout") == "9s"


async def check_statements(db, home):
    assert await db.fetchval(WHERE) == port(home)
    assert await db.fetch("SELECT $1::int AS a", 1, into=dict) == [{"a": 1}]
    assert await db.fetchrow("SELECT $a::text, $b::int[]", params={"a": "x", "b": [2]}) == (
        "x",
        [2],
    )
    assert await db.fetchrow("SELECT 1 WHERE false") is None
    composed = SQL("SELECT 3 AS {}").format(Identifier("a b"))
    assert (await db.fetchrow(composed, prepare=False))["a b"] == 3
    assert (await db.execute("SELECT $1::int", 4)).status == "SELECT 1"


@reads
async def test_an_error_spoils_nothing(db):
    async with db.acquire() as conn:
        for each in (db, db.multiplexed, conn):
            with pytest.raises(psycopg.errors.DivisionByZero):
                await each.fetchval("SELECT 1 / $1", 0)
            assert await each.fetchval("SELECT 1 / $1", 1) == 1


@reads
async def test_batches_and_streams(db):
    async with db.acquire() as conn:
        for each in (db, conn):
            batch = gpool.Batch().queue("SELECT 1").queue("SELECT $a::int", params={"a": 2})
            assert [result.rows for result in await each.send_batch(batch)] == [[(1,)], [(2,)]]
            assert (await each.executemany("SELECT $1::int", [(1,), (2,)])).rows == [(1,), (2,)]
            async with each.query("SELECT generate_series(1, $1) AS n", 1200) as rows:
                assert [row["n"] async for row in rows] == list(range(1, 1201))
            async with each.query("SHOW lock_timeout") as rows:
                assert [row async for row in rows] == [("9s",)]
            async with each.query("SELECT generate_series(1, 1e9::int)") as rows:
                assert await anext(rows) == (1,)
            async with each.copy_out("COPY (SELECT $1::int) TO STDOUT", 5) as chunks:
                assert [chunk async for chunk in chunks] == [b"5\n"]


@reads
async def test_transactions(db):
    async with db.acquire() as conn:
        for each in (db, conn):
            options = {"isolation": "repeatable read", "settings": {"app.tenant": 7}}
            async with each.transaction(**options) as tx:
                assert await tx.fetchval("SHOW transaction_isolation") == "repeatable read"
                with pytest.raises(psycopg.errors.DivisionByZero):
                    async with tx.transaction():
                        await tx.execute("SELECT 1 / 0")
                async with tx.query("SELECT generate_series(1, 600)") as rows:
                    await anext(rows)
                    assert await tx.fetchval("SHOW app.tenant") == "7"
                    assert len([row async for row in rows]) == 599
            with pytest.raises(gpool.TransactionAbortedError):
                async with each.transaction() as tx:
                    with pytest.raises(psycopg.errors.DivisionByZero):
                        await tx.execute("SELECT 1 / 0")
        assert await conn.fetchval("SHOW app.tenant") == ""


@reads
async def test_run_transaction_starts_over(db):
    tries = []

    async def work(tx, answer):
        tries.append(answer)
        if len(tries) < 3:
            await tx.execute("DO $$BEGIN RAISE serialization_failure; END$$")
        return await tx.fetchval("SELECT $1::int", answer)

    assert (await db.run_transaction(work, 42), tries) == (42, [42] * 3)


@reads
async def test_a_lease_keeps_its_session_and_its_own_transaction(db):
    async with db.acquire() as conn:
        await conn.execute("SET app.a = 1")
        await conn.fetchval("SELECT set_config('app.b', $1, false)", "2")
        async with conn.transaction():
            await conn.execute("SET app.c = 3")
        shown = "SELECT current_setting('app.' || n) FROM unnest('{a,b,c}'::text[]) n"
        assert await conn.fetch(shown) == [("1",), ("2",), ("3",)]
        for end in ("COMMIT", "ROLLBACK"):
            await conn.execute("BEGIN ISOLATION LEVEL REPEATABLE READ")
            assert await conn.fetchval("SHOW transaction_isolation") == "repeatable read"
            assert (await conn.execute(end)).status == end
            assert await conn.fetchval("SHOW transaction_isolation") == "read committed"
    with pytest.raises(gpool.ConnectionReleasedError):
        await conn.fetchval(PID)


@reads
async def test_a_cancelled_statement_stops_on_the_server(db, home):
    async with db.acquire() as conn:
        for each in (db, db.multiplexed, conn):
            async with trio.open_nursery() as nursery:
                nursery.start_soon(each.fetchval, "SELECT pg_sleep(600)")
                await until(lambda: value(home, SLEEPERS))
                nursery.cancel_scope.cancel()
            await until(lambda: not value(home, SLEEPERS))
            assert await each.fetchval("SELECT 1") == 1


@reads
async def test_multiplexed_callers_get_their_own_answers(db):
    answers = {}

    async def echo(number):
        answers[number] = await db.multiplexed.fetchval("SELECT $1::int", number)

    async with trio.open_nursery() as nursery:
        for number in range(200):
            nursery.start_soon(echo, number)
    assert answers == {number: number for number in range(200)}
    with pytest.raises(psycopg.ProgrammingError, match="multiplexed cannot run"):
        await db.multiplexed.execute("SET app.a = 1")


@reads
async def test_asking_for_one_lease_too_many_is_a_deadlock(db):
    async with db.acquire(), db.acquire():
        with pytest.raises(gpool.PoolDeadlockError):
            await db.fetchval("SELECT 1")


@writes
async def test_writes(db, home):
    assert isinstance(db, gpool.postgres.Pool) and isinstance(db, gpool.Pool)
    first = await db.fetchval(INSERT)
    await db.multiplexed.execute(INSERT)
    await db.executemany("INSERT INTO items (note) VALUES ($1)", [("a",)])
    await db.copy_from("items", ["note"], [("b",)])
    await db.copy_in("COPY items (note) FROM STDIN", [b"c\n"])
    notes = run_sql(home.conninfo, "SELECT note FROM items WHERE id > %s ORDER BY id", first)
    assert notes == [(None,), ("a",), ("b",), ("c",)]


@writes
async def test_notifications(db, home):
    async with db.notifications("jobs") as notifications:
        await db.execute("NOTIFY jobs, 'a'")
        assert (await anext(notifications)).payload == "a"
        run_sql(
            home.conninfo,
            "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE query LIKE 'LISTEN%'",
        )
        assert await anext(notifications) == gpool.NotificationGap()
        await db.execute("NOTIFY jobs, 'b'")
        assert (await anext(notifications)).payload == "b"
    assert db.leases() == []


@writes
async def test_watching_and_steering(db):
    before = db.statistics()
    async with db.acquire() as conn:
        pid = await conn.fetchval(PID)
        assert [lease.last_statement for lease in db.leases()] == [PID]
        assert db.statistics().active_connections == 1
        assert "1 of 2 connections" in repr(db)
    assert db.statistics().acquire_count == before.acquire_count + 1
    db.evict()
    assert await db.fetchval(PID) != pid
    with pytest.raises(gpool.InvalidConfigError, match="must not exceed"):
        db.resize(min_conns=3)
    db.resize(max_conns=4, min_conns=3)
    await until(lambda: db.statistics().idle_connections == 3)
    assert db.statistics().max_connections == 4


@writes
async def test_closing_with_an_engine(db):
    async with gpool.open_engine(db) as engine:
        assert await engine.pool().fetchval("SELECT 1") == 1
    await db.aclose()
    for call in (db.fetchval, db.multiplexed.fetchval):
        with pytest.raises(gpool.PoolClosedError):
            await call("SELECT 1")
    for steer in (db.evict, db.resize):
        with pytest.raises(gpool.PoolClosedError):
            steer()
    with pytest.raises(gpool.PoolClosedError):
        async with db.notifications("jobs"):
            pass
    assert db.statistics().total_connections == 0 and "closed" in repr(db)
