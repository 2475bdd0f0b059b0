import contextvars
import os

import psycopg
import pytest
import trio

import gpool

from ..support.waiting import until
from .helpers import at_rest, backends, sleeping, task_count


async def test_5000_callers_leave_one_task_and_stay_within_the_cap(dsn, admin):
    pids, tasks, descriptors = set(), task_count(), len(os.listdir("/dev/fd"))

    async def call(n):
        echo, pid = await pool.fetchrow("SELECT $1, pg_backend_pid()", n)
        assert echo == n
        pids.add(pid)

    async with gpool.open_pool(dsn, max_conns=10) as pool:
        async with trio.open_nursery() as nursery:
            for n in range(5000):
                nursery.start_soon(call, n)
        await until(lambda: task_count() == tasks + 1)
        assert pids <= backends(admin) and len(backends(admin)) <= 10
        assert pool.statistics().acquire_count == 5000
    assert (task_count(), len(os.listdir("/dev/fd")), backends(admin)) == (
        tasks,
        descriptors,
        set(),
    )


async def test_a_server_error_leaves_the_block_as_itself(dsn):
    with pytest.raises(psycopg.errors.DivisionByZero) as caught:
        async with gpool.open_pool(dsn) as pool, pool.acquire() as conn, conn.transaction() as tx:
            await tx.execute("SELECT 1 / 0")
    assert caught.value.__context__ is None


async def test_a_released_connection_cannot_touch_the_next_lease(dsn):
    async with gpool.open_pool(dsn, max_conns=1) as pool, pool.acquire() as first:
        first.release()
        async with pool.acquire() as second:
            first.release()
            first.discard()
            with pytest.raises(gpool.ConnectionReleasedError):
                await first.execute("SELECT 1")
            assert await second.fetchval("SELECT pg_backend_pid()") == first.backend_pid


async def test_releasing_inside_a_transaction_does_not_pass_for_a_commit(pool, items):
    with pytest.raises(gpool.ConnectionReleasedError):
        async with pool.acquire() as conn, conn.transaction():
            await conn.execute("INSERT INTO items VALUES (1)")
            conn.release()
    assert await pool.fetch("TABLE items") == []


@pytest.mark.parametrize("end", ["discard", "release"])
async def test_ending_a_lease_stops_another_tasks_statement_on_it(pool, admin, end):
    async def sleeper():
        with pytest.raises(gpool.ConnectionReleasedError):
            await conn.execute("SELECT pg_sleep(600)")

    async with pool.acquire() as conn, trio.open_nursery() as nursery:
        nursery.start_soon(sleeper)
        await until(lambda: sleeping(admin))
        getattr(conn, end)()
    await until(lambda: conn.backend_pid not in backends(admin))
    assert pool.statistics().evicted_connections == 1


async def test_a_second_task_on_one_connection_is_refused_and_the_first_unharmed(pool, admin):
    async def first():
        assert await conn.fetchval("SELECT 7 FROM pg_advisory_xact_lock(1)") == 7

    admin.execute("SELECT pg_advisory_lock(1)")
    async with pool.acquire() as conn, conn.transaction() as tx, trio.open_nursery() as nursery:
        nursery.start_soon(first)
        await until(lambda: backends(admin, "wait_event = 'advisory'"))
        for call in (tx.commit, lambda: conn.fetch("SELECT 1"), conn.wait_for_notification):
            with pytest.raises(trio.BusyResourceError):
                await call()
        admin.execute("SELECT pg_advisory_unlock(1)")


async def test_a_deadlock_names_the_holder_and_follows_the_last_user(dsn):
    async def child():
        await conn.execute("SELECT 'from the child'")
        with pytest.raises(gpool.PoolDeadlockError, match=r"task 'child'.*from the child"):
            await pool.execute("SELECT 1")

    async with gpool.open_pool(dsn, max_conns=1) as pool, pool.acquire() as conn:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(child, name="child")
        assert [(x.task_name, x.last_statement) for x in pool.leases()] == [
            ("child", "SELECT 'from the child'")
        ]


async def test_reset_query_clears_the_session_but_not_the_settings(dsn):
    settings = {"search_path": r'"a b", c\d', "application_name": "my app", "jit": False}
    query = "SELECT " + ", ".join(f"current_setting('{n}', true)" for n in [*settings, "app.x"])
    async with gpool.open_pool(
        f"{dsn} options='-c jit=on -c work_mem=7MB'",
        max_conns=1,
        reset_query="DISCARD ALL",
        settings=settings,
    ) as pool:
        await pool.execute("SET app.x = 'leaked'; SET jit = on")
        assert await pool.fetchrow(query) == (r'"a b", c\d', "my app", "off", "")
        assert await pool.fetchval("SHOW work_mem") == "7MB"


@pytest.mark.parametrize("query", ["SELECT 1 / 0", "SELECT pg_sleep(600)", "BEGIN"])
@pytest.mark.filterwarnings("ignore:the pool closed a connection because reset_query")
async def test_a_failed_reset_destroys_the_connection(dsn, admin, query):
    async with gpool.open_pool(
        dsn, max_conns=1, reset_query=query, reset_query_timeout=0.1
    ) as pool:
        first = await pool.fetchval("SELECT pg_backend_pid()")
        async with pool.acquire() as conn:
            assert backends(admin) == {conn.backend_pid} != {first}
            assert pool.statistics().unhealthy_connections == 1


async def test_connections_opened_together_expire_apart_and_are_never_lent_late(dsn):
    class Lifetimes(gpool.Instrument):
        def __init__(self):
            self.opened, self.ages, self.lent_at_age = {}, [], []

        def connection_opened(self, record):
            self.opened[record.backend_pid] = trio.current_time()

        def connection_closed(self, record):
            self.ages.append(record.age)

        def acquired(self, record):
            if not record.waited:
                self.lent_at_age.append(trio.current_time() - self.opened[record.backend_pid])

    seen = Lifetimes()
    options = {"min_conns": 20, "max_conns": 20, "max_conn_lifetime": 2}
    async with gpool.open_pool(dsn, instruments=[seen], **options) as pool:
        while len(seen.ages) < 20:
            await pool.fetchval("SELECT 1")
            await trio.sleep(0.005)
        ages = seen.ages[:20]
        assert min(ages) >= 1.8 and max(ages) - min(ages) > 0.05
        assert max(seen.lent_at_age) < 2.05  # The instrument reads the clock a little later.
        await until(lambda: pool.statistics().total_connections == 20)


async def test_hooks_run_in_the_pools_context(dsn):
    variable, seen = contextvars.ContextVar("variable", default="pool's"), []

    async def after_connect(conn):
        seen.append(variable.get())

    async with gpool.open_pool(dsn, lazy=True, after_connect=after_connect) as pool:
        variable.set("caller's")
        await pool.execute("SELECT 1")
    assert seen == ["pool's"]


class Recorder(gpool.Instrument):
    def __init__(self):
        self.seen = []
        for name in [name for name in vars(gpool.Instrument) if not name.startswith("_")]:
            setattr(self, name, lambda record, name=name: self.seen.append((name, record)))


async def test_instruments_see_a_connections_whole_life(dsn):
    recorder = Recorder()
    async with gpool.open_pool(dsn, name="main", instruments=[recorder]) as pool:
        with pytest.raises(psycopg.DataError) as caught:
            await pool.execute("DO $$BEGIN RAISE NOTICE 'hello'; END$$; SELECT 1 / 0")
        async with pool.query("SELECT pg_backend_pid()") as rows:
            [pid] = await anext(rows)
    statement = ["acquired", "statement_started", "statement_finished", "released"]
    assert [name for name, _ in recorder.seen] == [
        *("connection_opened", *statement[:2], "notice", *statement[2:]),
        *(*statement, "connection_closed"),
    ]
    assert {(r.pool_name, r.backend_pid) for _, r in recorder.seen} == {("main", pid)}
    notice, failed = recorder.seen[3][1], recorder.seen[4][1]
    assert (notice.severity, notice.message, failed.error) == ("NOTICE", "hello", caught.value)


async def test_an_instrument_that_raises_is_disabled(dsn):
    class Broken(gpool.Instrument):
        def statement_started(self, record):
            raise KeyError("oops")

    recorder = Recorder()
    async with gpool.open_pool(dsn, instruments=[Broken(), recorder]) as pool:
        with pytest.warns(RuntimeWarning, match="Broken.statement_started raised") as warnings:
            assert [await pool.fetchval("SELECT 1") for _ in range(2)] == [1, 1]
        assert len(warnings) == 1
        assert [name for name, _ in recorder.seen].count("statement_finished") == 2
        await at_rest(pool)
