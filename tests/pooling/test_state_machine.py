"""Any mix of events keeps the cap, the order of service and the counters, and strands nobody.

Hypothesis draws the transitions as a list, because they must all run inside one
`trio.run`. The invariants are checked after each one and after every step of every task.
"""

from dataclasses import dataclass, field

import pytest
import trio
from hypothesis import given, settings
from hypothesis import strategies as st
from trio.testing import MockClock

import gpool

from .fake import fake_pool

PICK = st.integers(0, 20)
TRANSITIONS = st.one_of(
    *[st.tuples(st.just("acquire"))] * 3,
    st.tuples(
        st.just("release"), PICK, st.sampled_from(["clean", "dirty", "abandoned", "discard"])
    ),
    st.tuples(st.just("nest"), PICK),
    st.tuples(st.just("cancel"), PICK),
    st.tuples(st.just("harm"), PICK, st.sampled_from(["dead", "silent"])),
    st.tuples(st.just("connects"), st.sampled_from([None, gpool.ConnectError, KeyError])),
    st.tuples(st.just("resize"), st.integers(1, 4), st.integers(0, 4)),
    st.tuples(st.just("evict")),
    *[st.tuples(st.just("wait"), st.sampled_from([0, 0.005, 0.02, 0.3, 6, 70]))] * 3,
)


@dataclass(eq=False)
class Caller:
    scope: trio.CancelScope = field(default_factory=trio.CancelScope)
    orders: trio.MemorySendChannel = None
    held: list = field(default_factory=list)


class Machine(trio.abc.Instrument):
    def __init__(self, lender, driver, nursery):
        self.lender, self.driver, self.nursery = lender, driver, nursery
        self.callers, self.queue, self.violations = [], [], []
        self.served = self.cancelled = 0
        self.allowed = lender.config.max_conns

    def acquire(self):
        self.callers.append(caller := Caller())
        caller.orders, orders = trio.open_memory_channel(100)
        caller.orders.send_nowait("nest")
        self.nursery.start_soon(self.run_caller, caller, orders)

    def nest(self, pick):
        self.order(pick, "nest")

    def release(self, pick, how):
        self.order(pick, how)

    def order(self, pick, order):
        if holders := [caller for caller in self.callers if caller.held]:
            holders[pick % len(holders)].orders.send_nowait(order)

    def cancel(self, pick):
        if self.callers:
            self.callers[pick % len(self.callers)].scope.cancel()

    def harm(self, pick, how):
        if conns := sorted(self.driver.open, key=lambda conn: conn.backend_pid):
            setattr(conns[pick % len(conns)], how, True)

    def connects(self, error):
        self.driver.error = error and error("refused")

    def resize(self, most, least):
        self.lender.resize(most, min(least, most))

    def evict(self):
        self.lender.connections.evict()

    async def run_caller(self, caller, orders):
        with caller.scope:
            try:
                async for order in orders:
                    if order == "nest":
                        await self.borrow(caller)
                    else:
                        self.give_back(caller.held.pop(), order)
                    if not caller.held:
                        break
            finally:
                self.callers.remove(caller)
                while caller.held:
                    self.give_back(caller.held.pop(), "clean")

    async def borrow(self, caller):
        lender, entry = self.lender, (trio.lowlevel.current_task(), bool(caller.held))
        try:
            if pooled := lender.take():
                assert not self.waiting(), "jumped the queue"
                assert not pooled.conn.dead and trio.current_time() < pooled.expires_at
            else:
                self.queue.append(entry)
                pooled = await lender.wait()
        except trio.Cancelled:
            self.cancelled += 1
            raise
        except (gpool.ConnectError, gpool.PoolClosedError, gpool.PoolDeadlockError, KeyError):
            return
        finally:
            self.queue = [other for other in self.queue if other is not entry]
        assert not pooled.conn.dirty and not pooled.conn.closed
        assert not any(pooled in other.held for other in self.callers), "lent twice"
        caller.held.append(pooled)
        self.served += 1

    def give_back(self, pooled, how):
        if how == "discard":
            return self.lender.revoke(pooled, "evicted")
        pooled.conn.dirty = how != "clean"
        if how == "abandoned" and pooled.close_reason is None:
            self.lender.connections.recover(pooled)
        self.lender.release(pooled)

    def waiting(self):
        waiters = self.lender.connections.waiters
        return [entry for entry in self.queue if entry[0] in waiters.holders | waiters.others]

    def watch_hand_overs(self):
        waiters = self.lender.connections.waiters
        wake_first = waiters.wake_first

        def checked(value):
            in_turn = sorted(self.waiting(), key=lambda entry: not entry[1])
            task = wake_first(value)
            if task is not (in_turn[0][0] if in_turn else None):
                self.violations.append("served out of turn")
            return task

        waiters.wake_first = checked

    def after_task_step(self, task):
        try:
            self.check()
        except AssertionError as error:  # trio would only log it.
            self.violations.append(error)

    def check(self):
        stats, on_server = self.lender.statistics(), len(self.driver.open) + self.driver.connecting
        # After a resize downwards the surplus may only shrink.
        assert on_server <= max(self.allowed, stats.max_connections)
        self.allowed = max(stats.max_connections, min(self.allowed, self.lender.connections.size))
        assert stats.idle_connections + stats.active_connections <= stats.total_connections
        assert stats.waiting_acquires == len(self.waiting())
        if not self.lender.connections.closed:
            gone = (
                stats.expired_connections + stats.unhealthy_connections + stats.evicted_connections
            )
            assert stats.opened_connections - gone == stats.total_connections

    def check_settled(self):
        stats = self.lender.statistics()
        assert stats.active_connections == sum(len(caller.held) for caller in self.callers)
        assert (stats.acquire_count, stats.canceled_acquire_count) == (self.served, self.cancelled)
        if stats.waiting_acquires:
            assert stats.active_connections >= stats.max_connections, "a waiter is stranded"
            stuck = {task for task, _ in self.waiting()}
            assert not set(self.lender.leases.held_by) <= stuck, "a deadlock went unnoticed"
        assert len(self.driver.open) >= self.lender.config.min_conns


async def run(transitions, options, ending):
    async with trio.open_nursery() as nursery:
        async with fake_pool(**options) as (lender, driver):
            trio.lowlevel.add_instrument(machine := Machine(lender, driver, nursery))
            machine.watch_hand_overs()
            for name, *args in transitions:
                if name == "wait":
                    await trio.sleep(*args)
                else:
                    getattr(machine, name)(*args)
                machine.check()
            if ending == "settle":
                driver.error = None
                for _ in range(100):  # Until a moment when no timer has work under way.
                    await trio.sleep(30)
                    if lender.connections.size == len(lender.connections.idle) + len(
                        lender.leases.lent
                    ):
                        break
                machine.check_settled()
            elif ending == "cancelled close":
                with trio.move_on_after(0):
                    await lender.shut_down()
        stats = lender.statistics()
        assert (stats.total_connections, stats.active_connections, stats.waiting_acquires) == (
            0,
            0,
            0,
        )
        assert not driver.open and not driver.connecting and not lender.leases.held_by
        assert not machine.violations
        nursery.cancel_scope.cancel()


@pytest.mark.filterwarnings("ignore:the pool closed a connection because")
@settings(max_examples=600, derandomize=True, deadline=None, database=None)
@given(
    transitions=st.lists(TRANSITIONS, min_size=10, max_size=70),
    options=st.fixed_dictionaries(
        {
            "max_conns": st.integers(1, 3),
            "ping_after_idle": st.sampled_from([0, 5, None]),
            "max_conn_lifetime": st.sampled_from([10, 3600]),
            "max_conn_idle_time": st.sampled_from([3, None]),
        }
    ),
    ending=st.sampled_from(["settle", "settle", "close", "cancelled close"]),
    _=st.random_module(),
)
def test_any_mix_of_events_keeps_the_invariants(transitions, options, ending, _):
    trio.run(run, transitions, options, ending, clock=MockClock(autojump_threshold=0))
