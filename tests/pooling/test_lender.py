import itertools

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

import gpool

from .fake import borrow, fake_pool


async def test_service_is_in_order_of_arrival_with_holders_first(autojump_clock):
    served = []

    async def use(name, nested=False):
        outer = await borrow(lender) if nested else None
        await trio.sleep(1 if nested else 0)
        pooled = await borrow(lender)
        served.append(name)
        await trio.sleep(0.01)
        lender.release(pooled)
        await trio.sleep(0.001)
        if outer:
            lender.release(outer)

    async with fake_pool(max_conns=2) as (lender, _), trio.open_nursery() as nursery:
        mine = await borrow(lender)
        nursery.start_soon(use, "holder", True)
        for name in "abc":
            await trio.sleep(0.1)
            nursery.start_soon(use, name)
        await trio.sleep(2)
        lender.release(mine)
    assert served == ["holder", "a", "b", "c"]


@pytest.mark.parametrize("order", ["cancel first", "release first"])
async def test_a_cancel_and_a_release_in_one_tick(autojump_clock, order):
    scope, got = trio.CancelScope(), []

    async def waiter():
        with scope:
            got.append(await borrow(lender))
            lender.release(got[0])

    async with fake_pool(max_conns=1) as (lender, _):
        pooled = await borrow(lender)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(waiter)
            await wait_all_tasks_blocked()
            steps = [scope.cancel, lambda: lender.release(pooled)]
            for step in steps if order == "cancel first" else reversed(steps):
                step()
        stats = lender.statistics()
        assert (stats.idle_connections, stats.active_connections, stats.waiting_acquires) == (
            1,
            0,
            0,
        )
        assert (len(got), stats.canceled_acquire_count) == (
            (0, 1) if order == "cancel first" else (1, 0)
        )


@pytest.mark.parametrize("limit", [0, 2])
async def test_one_waiter_too_many_is_refused_at_once(autojump_clock, limit):
    async with (
        fake_pool(max_conns=1, max_waiting=limit) as (lender, _),
        trio.open_nursery() as nursery,
    ):
        await nursery.start(hold, lender)
        for _ in range(limit):
            nursery.start_soon(borrow, lender)
        await wait_all_tasks_blocked()
        with trio.testing.assert_no_checkpoints(), pytest.raises(gpool.TooManyWaitersError):
            await borrow(lender)
        nursery.cancel_scope.cancel()


async def hold(lender, task_status):
    task_status.started(await borrow(lender))
    await trio.sleep_forever()


@pytest.mark.parametrize("cause", ["last to ask", "resize"])
async def test_the_last_holder_to_ask_gets_the_deadlock(autojump_clock, cause):
    outcomes = {}

    async def nest(name, delay):
        outer = await borrow(lender)
        await trio.sleep(delay)
        try:
            lender.release(await borrow(lender))
            outcomes[name] = "served"
        except gpool.PoolDeadlockError as error:
            outcomes[name] = "first" in str(error) and "second" in str(error) and "deadlock"
        lender.release(outer)

    async with fake_pool(max_conns=3) as (lender, _), trio.open_nursery() as nursery:
        mine = await borrow(lender)
        nursery.start_soon(nest, "first", 1, name="first")
        nursery.start_soon(nest, "second", 2, name="second")
        await trio.sleep(3 if cause == "resize" else 0.5)
        lender.resize(2, None)
        lender.release(mine)
    assert outcomes == {"first": "served", "second": "deadlock"}


async def test_a_long_lease_is_warned_of_once(autojump_clock):
    async with fake_pool(leak_threshold=2) as (lender, _):
        pooled = await borrow(lender)
        await trio.sleep(1.9)
        lender.release(pooled)
        pooled = await borrow(lender)
        pooled.last_statement = "SELECT\n  1"
        await trio.sleep(1.9)
        with pytest.warns(gpool.LeaseWarning, match=r"task .+ for 2\.0 s .*SELECT 1") as warnings:
            await trio.sleep(500)
        assert len(warnings) == 1
        lender.release(pooled)


async def test_the_pool_shrinks_to_min_conns_under_light_use(autojump_clock):
    options = {"min_conns": 2, "max_conns": 6, "max_conn_idle_time": 100, "health_check_period": 7}
    async with fake_pool(**options) as (lender, driver):
        for pooled in [await borrow(lender) for _ in range(6)]:
            lender.release(pooled)
        for second in range(1, 200):
            await trio.sleep(1)
            lender.release(await borrow(lender))
            if second < 99:
                assert len(driver.open) == 6
        stats = lender.statistics()
        assert (stats.total_connections, stats.expired_connections, stats.opened_connections) == (
            2,
            4,
            6,
        )


async def test_a_lifetime_is_a_ceiling_but_never_closes_a_lent_connection(autojump_clock):
    async with fake_pool(max_conn_lifetime=100, max_conns=20) as (lender, driver):
        lent, *rest = [await borrow(lender) for _ in range(20)]
        for pooled in rest:
            lender.release(pooled)
        sizes = []
        for second in range(89, 103):
            await trio.sleep_until(second)
            sizes.append(len(driver.open))
        assert (sizes[0], sizes[-1]) == (20, 1) and len(set(sizes)) > 3
        lender.release(lent)
        assert lender.statistics().expired_connections == 20


async def test_only_a_connection_that_lay_idle_is_pinged(autojump_clock):
    async with fake_pool(ping_after_idle=5) as (lender, _):
        pings = []
        for idle in (0, 4.9, 4.9, 5.1, 0):
            await trio.sleep(idle)
            lender.release(pooled := await borrow(lender))
            pings.append(pooled.conn.pings)
        assert pings == [0, 0, 0, 1, 1]


async def test_attempts_on_a_dead_server_are_spaced_and_jittered(autojump_clock):
    async with fake_pool(min_conns=5, max_conns=5) as (lender, driver):
        driver.go_down()
        await trio.sleep(120)
        pauses = [b - a for a, b in itertools.pairwise(driver.attempts)]
        assert 10 < len(pauses) < 30 and len({round(p, 6) for p in pauses[-5:]}) == 5
        with trio.fail_after(1.1), pytest.raises(gpool.ConnectError):
            await borrow(lender)
        driver.error = None
        await trio.sleep(16)
        assert lender.statistics().idle_connections == 5


async def test_evict_retires_idle_now_and_lent_on_return(autojump_clock):
    async with fake_pool() as (lender, _):
        lent, idle = await borrow(lender), await borrow(lender)
        lender.release(idle)
        lender.connections.evict()
        await trio.sleep(1)
        assert (lent.conn.closed, idle.conn.closed) == (False, True)
        lender.release(lent)
        assert lender.statistics().evicted_connections == 2


async def test_statistics_give_littles_law(autojump_clock):
    async def caller():
        for _ in range(10):
            pooled = await borrow(lender)
            await trio.sleep(1)
            lender.release(pooled)

    async with fake_pool(min_conns=2, max_conns=2) as (lender, _):
        await lender.connections.fill()
        before = lender.statistics()
        async with trio.open_nursery() as nursery:
            for _ in range(4):
                nursery.start_soon(caller)
            await trio.sleep(0.5)
            assert lender.statistics().since(before).mean_busy_connections == pytest.approx(2)
        rates = lender.statistics().since(before)
    assert rates.acquires_per_second == pytest.approx(2)
    assert rates.mean_busy_connections == pytest.approx(2)
    assert rates.waited_fraction == rates.mean_wait == pytest.approx(38 / 40)
    with pytest.raises(ValueError, match=r"later\.since\(earlier\)"):
        before.since(lender.statistics())
