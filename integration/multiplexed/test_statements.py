import contextvars
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal

import psycopg
import pytest
import trio
from psycopg.sql import SQL, Identifier

import gpool

from ..pool.helpers import at_rest, count
from ..support.proxy import run_proxy
from ..support.waiting import until
from .helpers import ECHO, INSERT, PID, Caller, outcomes, warm


async def crowd(tasks, fn):
    async with trio.open_nursery() as nursery:
        for number in range(tasks):
            nursery.start_soon(fn, number)


async def test_many_callers_each_get_their_own_answer_on_few_leases(pool):
    async def ask(task):
        for number in range(task * 100, task * 100 + 20):
            sql = f"SELECT $1::int + {number % 7}, $2::text = ANY($3)"
            row = await pool.multiplexed.fetchrow(sql, number, "a", ["b", "ab"[number % 2]])
            assert row == (number + number % 7, number % 2 == 0)

    await crowd(200, ask)
    assert (await at_rest(pool)).acquire_count < 200 * 20 / 4


@dataclass
class Pair:
    a: int
    b: str


@pytest.mark.parametrize("prepare", [True, False])
@pytest.mark.parametrize("settings", [{}, {"extra_float_digits": 0, "DateStyle": "SQL, DMY"}])
async def test_arguments_and_values_are_those_of_the_ordinary_calls(dsn, prepare, settings):
    moment = datetime(2026, 2, 3, 4, 5, tzinfo=UTC)
    calls = [
        ("fetchrow", "SELECT $1, $2, $3, 0.1::float8 + 0.2", (1, Decimal("1.50"), moment), {}),
        ("fetchrow", "SELECT $1::jsonb, $2::int[]", ({"a": [1]}, [1, None]), {}),
        ("fetchrow", "SELECT $a AS a, $b AS b", (), {"params": {"a": 1, "b": "x"}, "into": Pair}),
        ("fetchrow", "SELECT 1 WHERE false", (), {}),
        ("fetch", "SELECT generate_series(1, $1) AS n", (3000,), {"into": dict}),
        ("fetchval", SQL("SELECT $1 AS {}").format(Identifier("a b")), ("é",), {}),
        ("execute", "VALUES (1), (2);", (), {}),
    ]
    async with gpool.open_pool(dsn, max_conns=2, settings=settings) as pool:
        wanted = [await getattr(pool, f)(sql, *args, **more) for f, sql, args, more in calls]

        async def ask(_):
            for (f, sql, args, more), want in zip(calls, wanted, strict=True):
                assert (
                    await getattr(pool.multiplexed, f)(sql, *args, **more, prepare=prepare) == want
                )

        await crowd(10, ask)


async def test_each_statement_commits_alone_and_an_error_reaches_nobody_else(single, admin):
    await warm(single, "SELECT 1 / ($1::int - 1)")
    calls = [(INSERT, 1), (INSERT, 1), ("SELECT 1 / ($1::int - 1)", 1), (INSERT, 2), (ECHO, 5)]
    before = single.statistics().acquire_count
    first, duplicate, division, other, echo = await outcomes(single, *calls)
    assert single.statistics().acquire_count == before + 2  # The helper's, and the shared one.
    assert isinstance(duplicate, psycopg.errors.UniqueViolation)  # It is checked at the commit.
    assert isinstance(division, psycopg.errors.DivisionByZero)
    assert (first, other, echo, count(admin, "items")) == (None, None, 5, 2)


async def test_a_callers_own_mistakes_reach_nobody_else(single):
    calls = [(ECHO, 1), (ECHO, object()), (ECHO,), ("SELECT nonsense",), (ECHO, 2)]
    first, *errors, last = await outcomes(single, *calls)
    assert (first, last) == (1, 2)
    assert all(isinstance(error, psycopg.ProgrammingError) for error in errors)


async def test_a_faulty_dumper_fails_only_its_own_caller(dsn):
    class Odd(int):
        pass

    class OddDumper(psycopg.adapt.Dumper):
        def dump(self, value):
            return "text, not bytes" if value else b"0"

    async def set_up(conn):
        conn.adapters.register_dumper(Odd, OddDumper)

    async with gpool.open_pool(dsn, max_conns=1, after_connect=set_up) as pool:
        await warm(pool, ECHO)
        await pool.multiplexed.execute(ECHO, Odd(0))
        for at in (0, 1):
            calls = [(ECHO, 1), (ECHO, 2)]
            calls.insert(at, (ECHO, Odd(1)))
            answers = await outcomes(pool, *calls)
            assert isinstance(answers.pop(at), TypeError)
            assert answers == [1, 2]
        assert pool.statistics().opened_connections == 1


async def test_whatever_a_connection_did_before_leaves_no_mark(single):
    async def stream(x):
        async with x.query("SELECT generate_series(1, 300)") as rows:
            await anext(rows)

    async def in_a_transaction(x):
        async with x.transaction() as tx:
            await stream(tx)

    async def copy_out(x):
        async with x.copy_out("COPY (SELECT 1) TO STDOUT") as chunks:
            await anext(chunks)

    for before in (stream, in_a_transaction, copy_out):
        await before(single)
        assert await outcomes(single, (ECHO, 1), (ECHO, 2)) == [1, 2]
    # Nor does the mode reach gpool's other pipelines.
    await stream(single)
    assert (await single.executemany(ECHO, [(1,)])).rows == [(1,)]
    await stream(single)
    async with single.transaction() as tx:
        assert await tx.fetch(ECHO, 1) == [(1,)]


async def test_rows_are_made_in_the_callers_context(single):
    who = contextvars.ContextVar("who")

    class Tagged:
        def __init__(self, int4):
            self.pair = int4, who.get()

    async def ask(number):
        who.set(number)
        assert (await single.multiplexed.fetchrow(ECHO, number, into=Tagged)).pair == (number,) * 2

    await crowd(20, ask)


@pytest.mark.parametrize(
    ("sql", "named"),
    [
        *[(sql, "anything but") for sql in ["BEGIN", "/* SELECT */ start transaction", ""]],
        *[(sql, "anything but") for sql in ["SET a.b = 1", "LISTEN a", "COPY items TO STDOUT"]],
        *[(sql, "anything but") for sql in ["CALL f()", "DO $$ $$", "CREATE TEMP TABLE t ()"]],
        ("SELECT 1; BEGIN", "several statements"),
        ("SELECT set_config('a.b', '1', false)", "set_config"),
        ("""SELECT pg_catalog."set_config" /* */ ('a.b', '1', false)""", "set_config"),
        ("SELECT * FROM PG_ADVISORY_LOCK(1)", "pg_advisory_lock"),
        ("VALUES (pg_try_advisory_lock_shared(1))", "pg_try_advisory_lock_shared"),
        ("WITH a AS (SELECT 1) SELECT * INTO TEMP t FROM a", "SELECT INTO"),
        ("UPDATE pg_catalog.pg_settings SET setting = 'UTC'", "pg_settings"),
        ("UPDATE ONLY pg_catalog.pg_settings SET setting = 'UTC'", "pg_settings"),
        *[(f"SELECT {x} INTO TEMP x", "SELECT INTO") for x in ["1 AS merge", "1 insert", "1."]],
        *[(f"SELECT {x} INTO TEMP x", "SELECT INTO") for x in ["1 AS as", "t.*", ".5e1", "t.as"]],
        ("SELECT (SELECT 1) merge INTO TEMP x", "SELECT INTO"),
        ("SELECT (1).pg_advisory_lock", "pg_advisory_lock"),
        ("SELECT n . /* */ pg_try_advisory_lock FROM abs(1) n", "pg_try_advisory_lock"),
        ("SELECT setseed(0.5)", "setseed"),
        ("""SELECT U&"set\\005fconfig"('a.b', '1', false)""", "set_config"),
        ("""SELECT u&"set!+00005Fconfig" UESCAPE '!' ('a.b', '1', false)""", "set_config"),
        ("SELECT $é€$ ' $é€$, pg_advisory_lock(1) -- '", "pg_advisory_lock"),
        ("UPDATE postgres.pg_catalog.pg_settings SET setting = 'UTC'", "pg_settings"),
        ("""WITH a AS (UPDATE ONLY ("pg_settings") SET setting = '') SELECT 1""", "pg_settings"),
        (SQL("SET {} = 1").format(Identifier("a", "b")), "anything but"),
    ],
)
async def test_whatever_could_change_the_session_is_refused_unsent(single, admin, sql, named):
    async def refused():
        with pytest.raises(psycopg.ProgrammingError, match=rf"{named}.*pool\.execute"):
            await single.multiplexed.execute(sql)

    pid = await single.multiplexed.fetchval(PID)
    await refused()
    assert admin.execute(f"SELECT query FROM pg_stat_activity WHERE pid = {pid}").fetchone() == (
        PID,
    )
    single.resize(max_conns=2)
    async with single.acquire():
        await refused()


async def test_look_alikes_are_allowed(single):
    for sql in [
        "(SELECT 'set_config(); BEGIN' AS into, 1 AS set_config) ; -- INTO",
        "SELECT pg_advisory_xact_lock(7), $$ pg_advisory_lock(1) $$",
        "WITH a AS (INSERT INTO items VALUES (1) RETURNING id) INSERT INTO items SELECT 2 FROM a",
        "SELECT count(*) FROM pg_settings",
        "SELECT t.into, t.set_config FROM (SELECT 1 AS into, 2 AS set_config) t",
        "WITH a AS (SELECT 3) INSERT INTO items TABLE a RETURNING id AS into",
        "UPDATE items SET id = 4 FROM pg_settings WHERE id = 3 AND name = 'port'",
    ]:
        assert (await single.multiplexed.execute(sql)).rowcount == 1


@pytest.mark.parametrize(
    ("conforming", "hidden", "harmless"),
    [
        ("on", r"SELECT '\', pg_advisory_lock(1) -- '", r"SELECT '\' -- ', pg_advisory_lock(1)"),
        ("off", r"SELECT '\' -- ', pg_advisory_lock(1)", r"SELECT '\', pg_advisory_lock(1) -- '"),
    ],
)
async def test_a_backslash_is_read_as_the_session_reads_it(dsn, conforming, hidden, harmless):
    async with gpool.open_pool(dsn, settings={"standard_conforming_strings": conforming}) as pool:
        with pytest.raises(psycopg.ProgrammingError, match="cannot run pg_advisory_lock"):
            await pool.multiplexed.execute(hidden)
        assert len(await pool.multiplexed.fetchrow(harmless)) == 1


@pytest.mark.parametrize(
    ("body", "named"),
    [
        ("SET work_mem = '1234kB'", "a setting"),
        ("SET ROLE pg_monitor", "a setting"),
        ("PERFORM pg_advisory_lock(5)", "an advisory lock"),
        ("CREATE TEMP TABLE x ()", "a temporary table"),
        ("LISTEN x", "a LISTEN"),
    ],
)
async def test_the_server_is_asked_what_a_function_left_behind(single, admin, body, named):
    admin.execute(f"CREATE FUNCTION f() RETURNS void LANGUAGE plpgsql AS $$BEGIN {body}; END$$")
    for _ in range(2):
        pid = await single.multiplexed.fetchval(PID)
        with pytest.raises(psycopg.ProgrammingError, match=f"has committed, but it left {named}"):
            await single.multiplexed.execute("SELECT f()")
        assert await single.multiplexed.fetchval(PID) != pid


async def test_state_that_ends_with_the_statement_or_came_before_it_is_no_fault(single, admin):
    admin.execute("""
        CREATE FUNCTION f() RETURNS int LANGUAGE plpgsql AS $$BEGIN
            SET LOCAL work_mem = '2345kB'; CREATE TEMP TABLE y () ON COMMIT DROP;
            PERFORM pg_advisory_xact_lock(6); RETURN 1;
        END$$
    """)
    await single.execute("SET work_mem = '1234kB'; CREATE TEMP TABLE x ()")
    assert await single.multiplexed.fetchval("SELECT f()") == 1


class Log(gpool.Instrument):
    def __init__(self):
        self.started, self.finished = [], []

    def statement_started(self, record):
        self.started.append(record)

    def statement_finished(self, record):
        self.finished.append(record)


async def test_a_stale_statement_is_retried_unseen(dsn, admin):
    admin.execute("CREATE SEQUENCE runs; CREATE TABLE t AS SELECT 1 AS a")
    sql, log = "SELECT nextval('runs') * 0, * FROM t", Log()
    async with gpool.open_pool(dsn, max_conns=1, instruments=[log]) as pool:
        await warm(pool, sql)
        admin.execute("ALTER TABLE t ADD b int DEFAULT 2")

        async def ask(_):
            assert await pool.multiplexed.fetchrow(sql) == (0, 1, 2)

        await crowd(30, ask)
    assert admin.execute("SELECT last_value FROM runs").fetchone() == (31,)
    assert len(log.started) == 31
    assert [(each.sql, each.error) for each in log.finished] == [(sql, None)] * 31


async def test_a_stale_crowd_is_neither_refused_nor_served_one_by_one(dsn, admin, monkeypatch):
    monkeypatch.setattr("gpool.postgres._session.shared.SLOW", 600)
    admin.execute("CREATE TABLE t AS SELECT 1 AS a")
    sql = "SELECT * FROM t"
    async with gpool.open_pool(dsn, max_conns=1, max_waiting=5) as pool:
        await warm(pool, sql)
        admin.execute("BEGIN; ALTER TABLE t ADD b int DEFAULT 2")
        async with trio.open_nursery() as nursery:
            callers = [Caller(nursery, pool.multiplexed.fetchrow, sql)]
            await until(
                lambda: (
                    admin.execute(
                        "SELECT FROM pg_locks WHERE NOT granted AND relation = 't'::regclass"
                    ).rowcount
                )
            )
            callers += [Caller(nursery, pool.multiplexed.fetchrow, sql) for _ in range(99)]
            await trio.testing.wait_all_tasks_blocked()
            before = pool.statistics().acquire_count
            admin.execute("COMMIT")
        assert [caller.outcome for caller in callers] == [(1, 2)] * 100
        assert pool.statistics().acquire_count - before < 10


async def test_instruments_see_each_statement_with_its_backend_and_error(dsn):
    log, sql = Log(), "SELECT 1 / ($1::int + 1)"
    async with gpool.open_pool(dsn, max_conns=1, instruments=[log]) as pool:
        await warm(pool, sql, PID)
        log.finished.clear()
        pid, error = await outcomes(pool, (PID,), (sql, -1))
    assert {(each.backend_pid, each.sql, each.error) for each in log.finished} == {
        (pid, PID, None),
        (pid, sql, error),
    }


async def test_large_values_both_ways_do_not_deadlock(proxy):
    async with gpool.open_pool(proxy.dsn, max_conns=2) as pool:

        async def ask(number):
            for size in (3_000_000, 10, 400_000):
                value = bytes([number]) * size
                assert await pool.multiplexed.fetchval("SELECT $1::bytea", value) == value

        await crowd(12, ask)


async def test_a_huge_answer_retires_its_connection(single):
    sql = "SELECT repeat('x', $1::int)"
    await warm(single, sql)
    assert len((await outcomes(single, (ECHO, 1), (sql, 40_000_000)))[1]) == 40_000_000
    assert single.statistics().expired_connections == 1


async def test_behind_pgbouncer_every_caller_gets_its_own_answer(pgbouncer):
    with run_proxy(pgbouncer) as proxy:
        async with gpool.open_pool(proxy.dsn, max_conns=4, statement_cache_capacity=0) as pool:

            async def ask(task):
                for number in range(task * 100, task * 100 + 10):
                    sql = f"SELECT {number}, length($1)"
                    assert await pool.multiplexed.fetchrow(sql, "x" * 900) == (number, 900)

            await crowd(60, ask)
