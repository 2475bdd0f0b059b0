"""A statement sent at the hand-over, and a BEGIN sent with its first statement, change nothing."""

import psycopg
import pytest
import trio
import trio.testing

import gpool

from ..support.waiting import until
from .helpers import at_rest, backends, count, sleeping

INSERT = "INSERT INTO items VALUES ($1)"


@pytest.fixture
async def single(dsn, items):
    async with gpool.open_pool(dsn, max_conns=1) as pool:
        await pool.execute(INSERT, 0)
        await pool.execute("DELETE FROM items")
        yield pool


async def behind_a_lease(pool, call, before_release=lambda: None):
    """Return what `call()` returns or raises, having made it wait for its connection."""
    outcomes = []

    async def wait():
        try:
            outcomes.append(await call())
        except Exception as error:
            outcomes.append(error)

    async with trio.open_nursery() as nursery, pool.acquire():
        nursery.start_soon(wait)
        await until(lambda: pool.statistics().waiting_acquires)
        before_release()
    return outcomes[0]


async def test_a_waiter_cancelled_before_the_release_sends_nothing(single, admin):
    scope = trio.CancelScope()

    async def insert():
        with scope:
            await single.execute(INSERT, 1)

    await behind_a_lease(single, insert, scope.cancel)
    await at_rest(single)
    assert scope.cancelled_caught and count(admin, "items") == 0


async def test_a_waiter_cancelled_after_the_release_has_its_statement_stopped(single, admin):
    await single.execute("SELECT pg_sleep($1)", 0)
    async with trio.open_nursery() as nursery:
        async with single.acquire():
            nursery.start_soon(single.execute, "SELECT pg_sleep($1)", 60)
            await trio.testing.wait_all_tasks_blocked()
        while not sleeping(admin):  # Blocks trio, so the waiter has not run yet.
            pass
        nursery.cancel_scope.cancel()
    assert await single.fetchval("SELECT 7") == 7
    assert (await at_rest(single)).opened_connections == 1


@pytest.mark.parametrize(
    ("args", "error"), [(("a\0b",), "NUL"), ((1, 2), "takes 1"), ((None,), "null")]
)
async def test_a_waiters_error_is_its_own(single, args, error):
    assert error in str(await behind_a_lease(single, lambda: single.execute(INSERT, *args)))
    assert await single.fetchval("SELECT 7") == 7


async def test_a_waiters_stale_statement_is_prepared_again(single, admin):
    def call():
        return single.fetchrow("INSERT INTO items VALUES ($1) RETURNING *", count(admin, "items"))

    await call()
    admin.execute("ALTER TABLE items ADD COLUMN more int")
    assert await behind_a_lease(single, call) == (1, None, None)


async def test_a_transaction_without_statements_costs_the_server_nothing(single, admin):
    async with single.transaction():
        assert backends(admin, "query = 'DELETE FROM items' AND state = 'idle'")
    await single.execute(INSERT, 1)
    assert count(admin, "items") == 1


@pytest.mark.parametrize("first", [(INSERT, None), ("SELEC $1", 1), ("SELECT nope($1)", [1])])
async def test_a_first_statement_that_fails_takes_the_transaction_with_it(single, first):
    for _ in range(2):  # The second time, it may be cached.
        with pytest.raises(gpool.TransactionAbortedError):
            async with single.transaction() as tx:
                with pytest.raises(psycopg.Error):
                    await tx.execute(*first)


@pytest.mark.parametrize("sql", ["COPY items FROM STDIN", "COPY items TO STDOUT"])
async def test_a_copy_as_the_first_statement_is_refused_and_cleaned_up(single, sql):
    for _ in range(2):
        with pytest.raises(psycopg.ProgrammingError, match="use copy_from"):
            async with single.transaction() as tx:
                await tx.fetch(sql)
    assert (await at_rest(single)).unhealthy_connections == 0


async def in_a_savepoint(tx):
    async with tx.transaction() as savepoint:
        await savepoint.execute(INSERT, 1)


@pytest.mark.parametrize(
    "first",
    [
        lambda tx: tx.execute(INSERT, 1),
        lambda tx: tx.execute(INSERT, 1, prepare=False),
        lambda tx: tx.execute("INSERT INTO items VALUES (1)"),
        lambda tx: tx.executemany(INSERT, [(1,)]),
        lambda tx: tx.send_batch(gpool.Batch().queue(INSERT, 1)),
        lambda tx: tx.copy_from("items", ["id"], [(1,)]),
        in_a_savepoint,
    ],
)
async def test_every_kind_of_first_call_is_inside_the_transaction(single, admin, first):
    async with single.transaction() as tx:
        await first(tx)
        assert await tx.fetchval("SELECT count(*) FROM items") == 1
        await tx.rollback()
    assert count(admin, "items") == 0
