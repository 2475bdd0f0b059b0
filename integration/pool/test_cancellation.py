import itertools
import random

import pytest
import trio

import gpool

from ..support.waiting import until
from .helpers import at_rest, backends, cancel_once, count, sleeping


class CancelAtStep(trio.abc.Instrument):
    """Cancels a scope after the nth step of any task, so also in the pool's own work."""

    def __init__(self, scope, step):
        self.scope, self.left = scope, step

    def after_task_step(self, task):
        self.left -= 1
        if self.left == 0:
            trio.lowlevel.current_trio_token().run_sync_soon(self.scope.cancel)


class CancelAtCheckpoint(trio.abc.Instrument):
    """Cancels a scope just before the calling task resumes for the nth time, or as it yields."""

    def __init__(self, scope, step):
        self.task, self.scope, self.left = trio.lowlevel.current_task(), scope, step

    def before_task_step(self, task):
        if task is self.task:
            self.left -= 1
            if self.left == 0:
                self.scope.cancel()

    after_task_step = before_task_step


async def in_a_transaction(pool, id):
    async with pool.transaction(settings={"app.id": id}) as tx:
        await tx.execute("INSERT INTO items VALUES ($1)", id)
        async with tx.transaction() as savepoint:
            await savepoint.fetch(f"SELECT {id} = ANY($1)", [1])
        async with tx.query("SELECT generate_series(1, 2)") as rows:
            await anext(rows)


async def on_a_lease(pool, id):
    async with pool.acquire() as conn:
        await conn.listen("channel")
        async with conn.query("SELECT generate_series(1, 200)") as rows:
            await anext(rows)
        async with conn.transaction():
            await conn.execute("INSERT INTO items VALUES ($1)", id)


async def by_executemany(pool, id):
    await pool.executemany("INSERT INTO items SELECT unnest($1::int[])", [([],), ([id],)])


async def by_batch(pool, id):
    batch = gpool.Batch().queue("INSERT INTO items VALUES ($1)", id)
    await pool.send_batch(batch.queue(f"SELECT {id}, $1::int[]", [1]))


async def by_copy(pool, id):
    async with pool.copy_out("COPY (SELECT 1) TO STDOUT") as chunks:
        await anext(chunks)
    await pool.copy_from("items", ["id"], [(id,)])


@pytest.mark.parametrize("canceller", [CancelAtCheckpoint, CancelAtStep])
@pytest.mark.parametrize("start", ["idle", "ping", "connect"])
@pytest.mark.parametrize("work", [in_a_transaction, on_a_lease, by_executemany, by_batch, by_copy])
async def test_a_cancel_at_every_checkpoint(dsn, admin, items, work, start, canceller):
    ping_after_idle = 0 if start == "ping" else None
    async with gpool.open_pool(dsn, max_conns=1, ping_after_idle=ping_after_idle) as pool:
        for step in itertools.count(1):
            if start == "connect":
                pool.evict()
            returned = False
            with trio.CancelScope() as scope:
                trio.lowlevel.add_instrument(instrument := canceller(scope, step))
                try:
                    await work(pool, step)
                    returned = True
                finally:
                    trio.lowlevel.remove_instrument(instrument)
            # Only one connection, so this comes after any clean-up.
            written = await pool.fetchval("SELECT count(*) FROM items WHERE id = $1", step)
            assert written == returned == count(admin, f"items WHERE id = {step}")
            stats = await at_rest(pool)
            assert (stats.total_connections, stats.unhealthy_connections) == (1, 0)
            assert len(backends(admin)) == 1 and not backends(admin, "state <> 'idle'")
            if instrument.left > 2:  # Well past the end, since a prompt answer saves a step.
                break
    assert step > 3


async def test_a_cancel_at_every_step_of_opening_leaves_nothing(dsn, admin):
    async def after_connect(conn):
        await conn.execute("SELECT 1")

    for step in itertools.count(1):
        opened = False
        with trio.CancelScope() as scope:
            trio.lowlevel.add_instrument(instrument := CancelAtStep(scope, step))
            try:
                async with gpool.open_pool(dsn, after_connect=after_connect):
                    opened, unused = True, instrument.left
            finally:
                trio.lowlevel.remove_instrument(instrument)
        await until(lambda: not backends(admin))
        if opened and unused > 2:  # Well past the end, since a prompt answer saves a step.
            break
        assert opened or (scope.cancelled_caught and instrument.left <= 0)
    assert step > 5


async def test_a_cancel_stops_the_statement_of_a_hook(dsn, admin):
    async def after_connect(conn):
        await conn.execute("SELECT pg_sleep(600)")

    async def open_pool():
        async with gpool.open_pool(dsn, after_connect=after_connect):
            pytest.fail("the hook never ends")

    await cancel_once(lambda: sleeping(admin), open_pool)
    await until(lambda: not backends(admin))


async def test_short_deadlines_on_long_statements_reuse_connections(dsn, admin):
    rng, seen = random.Random(1), set()

    async def impatient():
        for _ in range(15):
            with trio.move_on_after(rng.uniform(0, 0.03)):
                await pool.execute("SELECT pg_sleep($1)", 10)
                pytest.fail("it slept for ten seconds")

    async with gpool.open_pool(dsn, max_conns=4, min_conns=4) as pool:
        async with trio.open_nursery() as nursery:
            for _ in range(40):
                nursery.start_soon(impatient)
            while nursery.child_tasks:
                seen |= backends(admin)
                await trio.sleep(0.002)
        stats = await at_rest(pool)
        assert (len(seen), stats.opened_connections) == (4, 4)
        assert not sleeping(admin)


async def test_a_delayed_cancel_never_hits_the_next_statement(proxy, admin):
    async with gpool.open_pool(proxy.dsn, max_conns=1) as pool, pool.acquire() as conn:
        proxy.cancel_delay = 0.5
        admin.execute("SELECT pg_advisory_lock(1)")
        blocked = lambda: backends(admin, "wait_event = 'advisory'")  # noqa: E731
        await cancel_once(blocked, conn.execute, "SELECT pg_advisory_xact_lock(1)")
        await until(lambda: proxy.cancels)
        admin.execute("SELECT pg_advisory_unlock(1)")  # So it ends before the cancel arrives.
        assert await conn.fetchval("SELECT 1 FROM pg_sleep(0.8)") == 1


async def test_a_held_connections_statement_is_cancelled_before_its_next_use(pool, admin):
    async with pool.acquire() as conn:
        await cancel_once(lambda: sleeping(admin), conn.execute, "SELECT pg_sleep(600)")
        await until(lambda: not sleeping(admin))
        assert await conn.fetchval("SELECT pg_backend_pid()") == conn.backend_pid


async def test_nothing_is_sent_under_a_scope_that_is_already_cancelled(pool, admin):
    admin.execute("CREATE SEQUENCE runs")
    async with pool.acquire() as conn:
        for executor in (pool, conn):
            with trio.CancelScope() as scope:
                scope.cancel()
                await executor.execute("SELECT nextval('runs')")
    assert await pool.fetchval("SELECT nextval('runs')") == 1


async def test_every_call_is_a_checkpoint(pool, items):
    async with pool.acquire() as conn, pool.transaction() as tx:
        for x in (pool, conn, tx):
            for call in (
                x.execute(""),
                x.fetch("SELECT 1"),
                x.executemany("SELECT 1", []),
                x.send_batch(gpool.Batch()),
                x.copy_from("items", ["id"], []),
            ):
                with trio.testing.assert_checkpoints():
                    await call
            async with x.query("VALUES (1), (2)") as rows:
                for _ in range(3):
                    with trio.testing.assert_checkpoints():
                        await anext(rows, None)
    with trio.testing.assert_checkpoints():
        async with pool.acquire():
            pass


async def test_deadlines_shorter_than_the_handshake_still_fill_the_pool(proxy):
    async def after_connect(conn):
        await trio.sleep(0.2)

    async with gpool.open_pool(proxy.dsn, lazy=True, after_connect=after_connect) as pool:
        gave_up = 0
        with trio.fail_after(20):
            while True:
                with trio.move_on_after(0.05):
                    assert await pool.fetchval("SELECT 1") == 1
                    break
                gave_up += 1
        assert gave_up > 0 and pool.statistics().opened_connections == 1
