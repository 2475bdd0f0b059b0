import psycopg
import pytest
import trio
import trio.testing

import gpool

from ..support.waiting import until
from .helpers import at_rest, backends, cancel_once, count, sleeping, terminate_all

INSERT = "INSERT INTO items VALUES ($1)"


def ids(admin):
    return [id for (id,) in admin.execute("SELECT id FROM items ORDER BY id")]


async def test_a_block_commits_or_rolls_back(pool, admin, items):
    async with pool.transaction() as tx:
        await tx.execute(INSERT, 1)
        assert ids(admin) == []
    with pytest.raises(KeyError):
        async with pool.transaction() as tx:
            await tx.execute(INSERT, 2)
            raise KeyError
    assert ids(admin) == [1]
    assert backends(admin, "state <> 'idle'") == set()


async def test_savepoints_nest(pool, admin, items):
    async with pool.acquire() as conn, conn.transaction() as tx:
        await tx.execute(INSERT, 1)
        with pytest.raises(psycopg.errors.UniqueViolation):
            async with tx.transaction() as outer:
                async with outer.transaction() as inner:
                    await inner.execute(INSERT, 2)
                await outer.execute(INSERT, 1)
        async with conn.transaction() as savepoint:
            await savepoint.execute(INSERT, 3)
    assert ids(admin) == [1, 3]


@pytest.mark.parametrize(("settle", "expected"), [("commit", [1]), ("rollback", [])])
async def test_settling_early(pool, admin, items, settle, expected):
    async with pool.transaction() as tx, tx.transaction() as inner:
        await tx.execute(INSERT, 1)
        await getattr(tx, settle)()
        assert ids(admin) == expected and not backends(admin, "state <> 'idle'")
        for call in (tx.commit, tx.rollback, inner.commit, lambda: tx.execute(INSERT, 2)):
            with pytest.raises(gpool.TransactionClosedError):
                await call()
    assert ids(admin) == expected


async def test_a_swallowed_error_cannot_pass_for_a_commit(pool, admin, items):
    async def swallow(tx):
        await tx.execute(INSERT, 9)
        with pytest.raises(psycopg.DataError):
            await tx.execute("SELECT 1 / 0")

    with pytest.raises(gpool.TransactionAbortedError):
        async with pool.transaction() as tx:
            await swallow(tx)
    async with pool.transaction() as tx:
        with pytest.raises(gpool.TransactionAbortedError):
            async with tx.transaction() as savepoint:
                await swallow(savepoint)
        await tx.execute(INSERT, 1)
    assert ids(admin) == [1]


async def test_an_error_at_commit_is_the_servers(pool, admin):
    admin.execute("CREATE TABLE t (n int UNIQUE INITIALLY DEFERRED)")
    with pytest.raises(psycopg.errors.UniqueViolation):
        async with pool.transaction() as tx:
            await tx.execute("INSERT INTO t VALUES (1), (1)")
    assert (await at_rest(pool)).unhealthy_connections == 0


async def test_options_apply_to_that_transaction_alone(pool):
    names = "transaction_isolation", "transaction_read_only", "transaction_deferrable", "app.user"
    query = "SELECT " + ", ".join(f"current_setting('{name}', true)" for name in names)
    async with pool.acquire() as conn:
        async with conn.transaction(
            isolation="serializable",
            read_only=True,
            deferrable=True,
            settings={"app.user": "'; --"},
        ) as tx:
            assert await tx.fetchrow(query) == ("serializable", "on", "on", "'; --")
            with pytest.raises(gpool.InvalidConfigError, match="outermost"):
                async with tx.transaction(isolation="read committed"):
                    pass
        with pytest.raises(psycopg.errors.InvalidParameterValue):
            async with conn.transaction(settings={"work_mem": "lots"}):
                pass
        assert await conn.fetchrow(query) == ("read committed", "off", "off", "")
    with pytest.raises(gpool.InvalidConfigError, match="did you mean 'serializable'"):
        pool.transaction(isolation="serialisable")


async def test_release_rolls_back_a_raw_transaction_but_keeps_the_session(dsn, admin, items):
    async with gpool.open_pool(dsn, max_conns=1) as pool:
        async with pool.acquire() as conn:
            await conn.execute("SET app.kept = 'yes'; SET client_encoding = 'LATIN1'")
            await conn.execute("BEGIN; INSERT INTO items VALUES (1)")
        assert await pool.fetchrow("SELECT count(*), current_setting('app.kept') FROM items") == (
            0,
            "yes",
        )
        assert await pool.fetchval("SELECT length($1)", "é") == 1


async def test_run_transaction_retries_conflicts(pool, admin, items):
    admin.execute("INSERT INTO items VALUES (0)")
    runs = 0

    async def increment(tx, step):
        nonlocal runs
        runs += 1
        now = await tx.fetchval("SELECT id FROM items")
        if runs < 3:
            admin.execute("UPDATE items SET name = random()")
        return await tx.fetchval("UPDATE items SET id = $1 RETURNING id", now + step)

    assert await pool.run_transaction(increment, 5, isolation="serializable") == 5
    assert runs == 3
    runs = 0
    with pytest.raises(psycopg.errors.SerializationFailure):
        await pool.run_transaction(increment, 5, isolation="serializable", attempts=2)
    assert (runs, ids(admin)) == (2, [5])


@pytest.mark.parametrize(("code", "expected"), [("40P01", 5), ("23505", 1)])
async def test_run_transaction_retries_by_sqlstate(pool, code, expected):
    runs = []

    async def fail(tx):
        runs.append(1)
        await tx.execute(f"DO $$BEGIN RAISE sqlstate '{code}'; END$$")

    with pytest.raises(psycopg.errors.lookup(code)):
        await pool.run_transaction(fail)
    assert len(runs) == expected


async def test_a_cancelled_statement_fails_only_the_innermost_level(pool, admin, items):
    async with pool.transaction() as tx:
        await tx.execute(INSERT, 1)
        with pytest.raises(gpool.TransactionAbortedError):
            async with tx.transaction() as savepoint:
                await savepoint.execute(INSERT, 2)
                await cancel_once(lambda: sleeping(admin), tx.execute, "SELECT pg_sleep(600)")
                with pytest.raises(gpool.TransactionAbortedError):
                    await savepoint.execute(INSERT, 3)
        await tx.execute(INSERT, 4)
    assert ids(admin) == [1, 4]


async def test_a_cancel_that_comes_too_late_still_fails_the_transaction(proxy, admin, items):
    async with gpool.open_pool(proxy.dsn) as pool, pool.acquire() as conn:
        for begin in ("block", "raw SQL"):

            async def cancel_after_it_ran():
                proxy.delay = 0.1
                done = lambda: backends(admin, "query LIKE 'INSERT%' AND state <> 'active'")  # noqa: E731
                await cancel_once(done, conn.execute, "INSERT INTO items VALUES (1)")
                proxy.delay = 0

            if begin == "block":
                with pytest.raises(gpool.TransactionAbortedError):
                    async with conn.transaction():
                        await cancel_after_it_ran()
            else:
                await conn.execute("BEGIN")
                await cancel_after_it_ran()
                assert (await conn.execute("COMMIT")).status == "ROLLBACK"
    assert ids(admin) == []


async def commit_one(pool, scope, outcomes):
    with scope:
        try:
            async with pool.transaction() as tx:
                await tx.execute(INSERT, 1)
            outcomes.append("returned")
        except gpool.CommitUnknownError:
            outcomes.append("unknown")


@pytest.mark.parametrize(
    ("then", "expected"), [("answer", "returned"), ("silence", "unknown"), ("loss", "unknown")]
)
async def test_a_commit_in_flight_is_waited_for(dsn, admin, slow_commits, then, expected):
    scope, outcomes = trio.CancelScope(), []
    async with gpool.open_pool(dsn, cleanup_timeout=0.3 if then == "silence" else 30) as pool:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(commit_one, pool, scope, outcomes)
            await until(lambda: backends(admin, "wait_event = 'advisory'"))
            if then == "loss":
                await terminate_all(admin)
            else:
                scope.cancel()
                await trio.testing.wait_all_tasks_blocked()
            if then == "answer":
                admin.execute("SELECT pg_advisory_unlock(1)")
        assert outcomes == [expected]
        await at_rest(pool)
        assert count(admin, "items") == (then == "answer")


async def test_a_savepoint_left_under_another_tasks_feet_fails_the_transaction(pool, admin, items):
    async def second(tx, task_status):
        async with tx.transaction() as savepoint:
            await savepoint.execute(INSERT, 1)
            task_status.started()
            await first_left.wait()

    first_left = trio.Event()
    with pytest.raises(gpool.TransactionAbortedError):
        async with pool.transaction() as tx, trio.open_nursery() as nursery:
            with pytest.raises(trio.BusyResourceError):
                async with tx.transaction():
                    await nursery.start(second, tx)
            first_left.set()
    assert ids(admin) == []


@pytest.mark.parametrize("ending", ["COMMIT", "ROLLBACK"])
@pytest.mark.parametrize("goes_on", [False, True])
async def test_a_transaction_that_sql_ended_is_noticed(pool, admin, items, ending, goes_on):
    with pytest.raises(gpool.TransactionClosedError, match="in the SQL"):
        async with pool.transaction() as tx:
            await tx.execute(ending)
            if goes_on:
                await tx.execute(INSERT, 1)
    assert ids(admin) == []


async def test_a_statement_that_waits_out_its_transaction_does_not_autocommit(proxy, admin, items):
    async def latecomer(tx):
        with pytest.raises(gpool.TransactionClosedError):
            await tx.execute(INSERT, 1)

    async with gpool.open_pool(proxy.dsn) as pool, pool.acquire() as conn:
        async with trio.open_nursery() as nursery:
            with pytest.raises(KeyError):
                async with conn.transaction() as tx:
                    async with tx.query("SELECT 1"):
                        proxy.delay = 0.05  # Closing the cursor keeps the next statement waiting.
                    nursery.start_soon(latecomer, tx)
                    await trio.testing.wait_all_tasks_blocked()
                    raise KeyError
    assert ids(admin) == []


async def test_a_rollback_during_another_tasks_commit_is_refused(pool, admin, slow_commits):
    async with pool.transaction() as tx, trio.open_nursery() as nursery:
        await tx.execute(INSERT, 1)
        nursery.start_soon(tx.commit)
        await until(lambda: backends(admin, "wait_event = 'advisory'"))
        with pytest.raises(trio.BusyResourceError):
            await tx.rollback()
        admin.execute("SELECT pg_advisory_unlock(1)")
    assert ids(admin) == [1]


async def test_a_savepoint_cancelled_before_it_begins_spares_its_transaction(pool, admin, items):
    async def nap(tx):
        async with tx.transaction():
            await tx.execute("SELECT pg_sleep(10)")

    async with pool.transaction() as tx:
        async with tx.query("SELECT 1"):
            pass  # Leaves a clean-up for the savepoint to wait for.
        with trio.move_on_after(0):
            await nap(tx)
        await tx.execute(INSERT, 1)
    assert ids(admin) == [1]
