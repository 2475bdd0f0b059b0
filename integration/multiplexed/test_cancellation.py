import itertools
import random

import psycopg
import pytest
import trio

import gpool

from ..pool.helpers import at_rest, backends, count, terminate_all
from ..pool.test_cancellation import CancelAtCheckpoint, CancelAtStep
from ..support.waiting import until
from .helpers import ECHO, GATED, INSERT, PID, Caller, at_the_gate, together, warm


async def test_a_sent_statement_runs_on_while_anyone_needs_the_connection(
    single, proxy, admin, gate
):
    open_gate = gate()
    async with together(single, (GATED, 1), (INSERT, 2), (ECHO, 3)) as (head, insert, echo):
        await until(lambda: at_the_gate(admin))
        await head.cancel()
        await insert.cancel()
        open_gate()
    assert (echo.outcome, count(admin, "items"), proxy.cancels) == (3, 1, 0)


@pytest.mark.parametrize("depth", [1, 2, 30])
async def test_once_all_are_abandoned_each_is_cancelled_on_the_server(single, admin, gate, depth):
    pid = await single.multiplexed.fetchval(PID)
    gate()
    async with together(single, *[(GATED, n) for n in range(depth)]) as callers:
        await until(lambda: at_the_gate(admin))
        for caller in callers:
            caller.scope.cancel()
    assert await single.multiplexed.fetchval(PID) == pid
    assert not at_the_gate(admin)


async def test_an_abandoned_statement_is_cancelled_once_those_ahead_are_answered(
    single, admin, gate
):
    forever = "SELECT pg_sleep($1)"
    await warm(single, forever)
    open_gate = gate()
    async with together(single, (GATED, 1), (forever, 600)) as (head, tail):
        await tail.cancel()
        open_gate()
    assert head.outcome == 1
    assert (await at_rest(single)).opened_connections == 1
    assert not backends(admin, "state <> 'idle'")


async def test_an_unsent_statement_is_never_sent(single, admin, gate):
    with trio.CancelScope() as scope:
        scope.cancel()
        await single.multiplexed.execute(INSERT, 1)
    open_gate = gate()
    async with together(single, (GATED, 1)), trio.open_nursery() as nursery:
        await trio.sleep(0.01)  # Long enough for that statement to count as slow.
        waiter = Caller(nursery, single.multiplexed.execute, INSERT, 2)
        await until(lambda: single.statistics().waiting_acquires)
        await waiter.cancel()
        open_gate()
    await at_rest(single)
    assert count(admin, "items") == 0


@pytest.mark.parametrize("canceller", [CancelAtCheckpoint, CancelAtStep])
@pytest.mark.parametrize("start", ["idle", "connect"])
@pytest.mark.parametrize("neighbours", [0, 3])
async def test_a_cancel_at_every_checkpoint(dsn, admin, items, canceller, start, neighbours):
    async def neighbour(number):
        for each in range(number, number + 3):
            assert await pool.multiplexed.fetchval(ECHO, each) == each

    async def work(step):
        assert await pool.multiplexed.fetchval(ECHO, step) == step
        assert await pool.multiplexed.fetchval(f"SELECT {step} = ANY($1)", [step])
        await pool.multiplexed.execute(INSERT, step)

    async with gpool.open_pool(dsn, max_conns=1) as pool:
        for step in itertools.count(1):
            if start == "connect":
                pool.evict()
            returned = False
            async with trio.open_nursery() as nursery:
                for number in range(neighbours):
                    nursery.start_soon(neighbour, 1000 + 10 * number)
                with trio.CancelScope() as scope:
                    trio.lowlevel.add_instrument(instrument := canceller(scope, step))
                    try:
                        await work(step)
                        returned = True
                    finally:
                        trio.lowlevel.remove_instrument(instrument)
            assert await pool.multiplexed.fetchval(ECHO, -step) == -step
            stats = await at_rest(pool)
            assert returned <= count(admin, f"items WHERE id = {step}")
            assert (stats.total_connections, stats.unhealthy_connections) == (1, 0)
            assert not backends(admin, "state <> 'idle'")
            if instrument.left > 2:
                break
    assert step > 3


async def test_random_deadlines_among_ordinary_callers_never_mix_answers(dsn, admin):
    rng, answered = random.Random(1), []

    async def ask(task):
        runner = pool.multiplexed if task % 8 else pool
        for number in range(task * 100, task * 100 + 25):
            pause = rng.choice([0] * 20 + [0.002, 0.02])
            with trio.move_on_after(rng.choice([20, 10 ** rng.uniform(-4, -1.5)])):
                assert (
                    await runner.fetchval("SELECT $1::int, pg_sleep($2)", number, pause) == number
                )
                answered.append(number)

    async with gpool.open_pool(dsn, max_conns=3) as pool:
        async with trio.open_nursery() as nursery:
            for task in range(40):
                nursery.start_soon(ask, task)
        assert (await at_rest(pool)).unhealthy_connections == 0
    assert 400 < len(answered) < 1000


@pytest.mark.parametrize("depth", [1, 5])
@pytest.mark.parametrize("fault", ["cut", "terminate"])
async def test_a_lost_link_fails_all_in_flight_and_none_is_sent_again(
    single, proxy, admin, gate, fault, depth
):
    counted = "SELECT pg_advisory_xact_lock_shared(1 + 0 * nextval('runs'))"
    admin.execute("CREATE SEQUENCE runs")
    await warm(single, counted)
    open_gate = gate()
    async with together(single, (counted,), *[(GATED, n) for n in range(1, depth)]) as callers:
        await until(lambda: at_the_gate(admin))
        proxy.cut() if fault == "cut" else await terminate_all(admin)
    assert all(isinstance(each.outcome, psycopg.OperationalError) for each in callers)
    assert fault == "cut" or "administrator" in str(callers[0].outcome)
    open_gate()
    assert await single.multiplexed.fetchval(ECHO, 7) == 7
    assert admin.execute("SELECT last_value FROM runs").fetchone() == (2,)


async def test_a_silent_link_holds_up_no_cancellation_and_is_replaced(proxy):
    async with gpool.open_pool(proxy.dsn, max_conns=1, cleanup_timeout=0.2) as pool:
        await warm(pool, ECHO)
        proxy.freeze()
        async with together(pool, (ECHO, 1), (ECHO, 2)) as callers:
            for caller in callers:
                await caller.cancel()
        with pytest.warns(RuntimeWarning, match="abandoned work"):
            assert await pool.multiplexed.fetchval(ECHO, 3) == 3


async def test_closing_the_pool_fails_what_outlasts_its_grace(dsn, admin, gate):
    async with gpool.open_pool(dsn, max_conns=1, close_timeout=0.05) as pool:
        await warm(pool, GATED)
        gate()
        async with together(pool, (GATED, 1), (GATED, 2), (GATED, 3)) as callers:
            await until(lambda: at_the_gate(admin))
            await pool.aclose()
        assert [type(each.outcome) for each in callers] == [gpool.PoolClosedError] * 3
        with pytest.raises(gpool.PoolClosedError):
            await pool.multiplexed.fetchval(ECHO, 1)
    await until(lambda: not backends(admin))


async def test_closing_stops_every_statement_of_a_deep_pipeline(dsn, admin, gate):
    async with gpool.open_pool(dsn, max_conns=1, close_timeout=0, cleanup_timeout=30) as pool:
        await warm(pool, GATED)
        gate()
        async with together(pool, *[(GATED, n) for n in range(40)]):
            await until(lambda: at_the_gate(admin))
            await pool.aclose()
    assert not at_the_gate(admin)


async def test_a_commit_whose_wait_for_a_standby_was_cancelled_is_unknown(new_server):
    server = new_server(synchronous_standby_names="absent", synchronous_commit="local")
    with psycopg.connect(server.conninfo, autocommit=True, application_name="admin") as admin:
        admin.execute("CREATE TABLE items (id int)")
        settings, sql = {"synchronous_commit": "on"}, "INSERT INTO items SELECT $1 WHERE $1 > 0"
        async with gpool.open_pool(server.conninfo, max_conns=1, settings=settings) as pool:
            await warm(pool, sql, ECHO)
            async with together(pool, (sql, 1), (ECHO, 2)) as (insert, echo):
                [pid] = await until(lambda: backends(admin, "wait_event = 'SyncRep'"))
                admin.execute(f"SELECT pg_cancel_backend({pid})")
    assert isinstance(insert.outcome, gpool.CommitUnknownError) and echo.outcome == 2
