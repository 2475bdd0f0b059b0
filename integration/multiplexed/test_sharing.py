"""Which connection a call goes to, and how the connections stay the pool's."""

import time

import pytest
import trio

import gpool
from gpool.postgres._session.shared import MOST_BYTES, MOST_CALLS

from ..pool.helpers import at_rest, backends, task_count
from ..support.waiting import until
from .helpers import ECHO, GATED, PID, Caller, at_the_gate, outcomes, together, warm


async def test_a_slow_statement_delays_only_those_already_behind_it(single, admin, gate):
    open_gate = gate()
    async with together(single, (GATED, 1), (ECHO, 2)) as (_, behind):
        single.resize(max_conns=2)
        await trio.sleep(0.01)  # Long enough for that statement to count as slow.
        assert await single.multiplexed.fetchval(PID) not in at_the_gate(admin)
        assert not behind.done
        open_gate()
    assert behind.outcome == 2


async def test_a_long_turn_of_the_loop_does_not_make_a_connection_look_slow(single, admin, gate):
    open_gate = gate()
    async with together(single, (GATED, 1), (GATED, 2)):
        await until(lambda: at_the_gate(admin))
        single.resize(max_conns=2, min_conns=2)
        await until(lambda: single.statistics().idle_connections)
        open_gate()
        # No reader can run while this task keeps the loop, though the answers come meanwhile.
        long_after = time.monotonic() + 0.3
        while backends(admin, "state <> 'idle'") or time.monotonic() < long_after:
            pass
        before = single.statistics().acquire_count
        assert await single.multiplexed.fetchval(ECHO, 3) == 3
        assert single.statistics().acquire_count == before


@pytest.mark.parametrize("who", ["holder", "child", "holder that lent it to a child"])
async def test_a_task_within_a_lease_never_queues_behind_others(dsn, monkeypatch, who):
    monkeypatch.setattr("gpool.postgres._session.shared.SLOW", 600)
    async with gpool.open_pool(dsn, max_conns=3, min_conns=3) as pool:
        async with pool.acquire() as a, pool.acquire() as b, pool.acquire() as c:
            for conn in (a, b, c):
                await conn.execute(GATED, 0)
        locked = trio.Event()

        async def holder():
            async with pool.transaction() as tx:
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(tx.execute, "SELECT pg_advisory_xact_lock(1)")
                if who != "holder that lent it to a child":
                    await tx.execute("SELECT 1")
                locked.set()
                await until(lambda: "pool.multiplexed" in [x.task_name for x in pool.leases()])
                if who == "child":
                    async with trio.open_nursery() as nursery:
                        nursery.start_soon(unblocked)
                else:
                    await unblocked()

        async def unblocked():
            assert await pool.multiplexed.fetchval(ECHO, 5) == 5

        async with pool.acquire() as a, pool.acquire() as b, pool.acquire() as c:
            for conn in (a, b, c):
                await conn.execute(ECHO, 0)
        with trio.fail_after(20):
            async with trio.open_nursery() as nursery:
                nursery.start_soon(holder)
                await locked.wait()
                assert await pool.multiplexed.fetchval(GATED, 1) == 1


@pytest.mark.parametrize("flood", ["multiplexed", "ordinary"])
async def test_neither_kind_of_caller_starves_the_other(single, flood):
    busy, other = (single.multiplexed, single)[:: 1 if flood == "multiplexed" else -1]

    async def keep_asking():
        while True:
            await busy.fetchval(ECHO, 1)

    async with trio.open_nursery() as nursery:
        for _ in range(50):
            nursery.start_soon(keep_asking)
        with trio.fail_after(20):
            for number in range(10):
                # In a child, because this task's own lease would enclose the whole flood.
                caller = Caller(nursery, other.fetchval, ECHO, number)
                await until(lambda: caller.done)  # noqa: B023
                assert caller.outcome == number
        nursery.cancel_scope.cancel()


@pytest.mark.parametrize("why", ["evicted", "expired"])
async def test_a_connection_in_constant_use_still_goes_back(dsn, why):
    pids = set()

    async def keep_asking():
        while len(pids) < 3:
            pids.add(await pool.multiplexed.fetchval(PID))

    lifetime = 0.1 if why == "expired" else None
    async with gpool.open_pool(dsn, max_conns=1, max_conn_lifetime=lifetime) as pool:
        with trio.fail_after(20):
            async with trio.open_nursery() as nursery:
                for _ in range(20):
                    nursery.start_soon(keep_asking)
                for seen in (1, 2) if why == "evicted" else ():
                    await until(lambda: len(pids) == seen)  # noqa: B023
                    pool.evict()
        assert getattr(pool.statistics(), f"{why}_connections") >= 2


async def test_at_rest_nothing_is_held_and_the_pool_has_one_task(dsn, admin):
    before = task_count()
    async with gpool.open_pool(dsn, max_conns=1) as pool:
        await warm(pool, ECHO)
        assert await outcomes(pool, *[(ECHO, n) for n in range(50)]) == list(range(50))
        await at_rest(pool)
        await until(lambda: task_count() == before + 1)
        assert len(backends(admin, "state = 'idle'")) == 1


async def test_depth_is_bounded_and_the_rest_wait(single, admin, gate):
    open_gate = gate()
    calls = [(GATED, n) for n in range(MOST_CALLS + 7)]
    async with together(single, *calls) as callers:
        assert single.statistics().waiting_acquires == 7
        assert [lease.task_name for lease in single.leases()] == ["pool.multiplexed"]
        open_gate()
    assert [caller.outcome for caller in callers] == list(range(len(calls)))


async def test_bytes_in_flight_are_bounded(single, gate):
    sql, value = "SELECT length($1::bytea)", bytes(MOST_BYTES // 2)
    await single.multiplexed.execute(sql, b"")
    open_gate = gate()
    async with together(single, (GATED, 1), *[(sql, value)] * 10) as callers:
        assert single.statistics().waiting_acquires == 8
        open_gate()
    assert [caller.outcome for caller in callers[1:]] == [len(value)] * 10


@pytest.mark.parametrize(
    ("limit", "error"),
    [
        ({"acquire_timeout": 0.05}, gpool.PoolTimeoutError),
        ({"max_waiting": 0}, gpool.TooManyWaitersError),
    ],
)
async def test_waiting_is_under_the_pools_limits_and_running_is_not(dsn, admin, gate, limit, error):
    async with gpool.open_pool(dsn, max_conns=1, **limit) as pool:
        await warm(pool, GATED)
        open_gate = gate()
        async with trio.open_nursery() as nursery:
            running = Caller(nursery, pool.multiplexed.fetchval, GATED, 1)
            await until(lambda: at_the_gate(admin))
            await trio.sleep(0.01)  # Long enough for that statement to count as slow.
            with pytest.raises(error):
                await pool.multiplexed.fetchval(GATED, 2)
            open_gate()
        assert running.outcome == 1
