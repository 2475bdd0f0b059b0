"""The pool as a vendor uses it: lend, take back, report, close."""

import math
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Generic

import trio
from trio.lowlevel import current_task, enable_ki_protection, wait_task_rescheduled

from .._errors import PoolClosedError, PoolTimeoutError, TooManyWaitersError
from .._fork import ForkGuard
from .._instrument import Acquired, Released
from .._nursery import Background, open_background
from .._statistics import PoolStatistics
from .config import Config
from .driver import C, Driver
from .maintainer import maintain
from .slot import Reason, Slot
from .stock import Stock
from .waiters import Failure, HeadStart


class Core(Generic[C]):
    """Borrow with `slot = core.take() or await core.wait()`, then `release` in a `finally`."""

    def __init__(self, driver: Driver[C], config: Config, background: Background) -> None:
        self.config = config
        self.background = background
        self.stock = Stock(driver, config, background)
        self.leases = self.stock.leases
        self.instruments = self.stock.instruments
        self.now = self.stock.now
        self._waiters = self.stock.waiters
        self.process = ForkGuard(config.label, "pool")
        self._grace_ends = math.inf
        self._waits = 0
        self._abandoned_waits = 0
        self._time_waited = 0.0

    def check_process(self) -> None:
        self.process.check()

    def closed_error(self) -> PoolClosedError:
        return PoolClosedError(f"{self.config.label} is closed")

    def check_open(self) -> None:
        self.check_process()
        if self.stock.closed:
            raise self.closed_error()

    def take(self) -> Slot[C] | None:
        """Lend a connection if that needs no wait. Not a checkpoint."""
        stock, waiters = self.stock, self._waiters
        if stock.closed or self.process.forked:
            self.check_open()
        if not stock.idle or waiters.others or waiters.holders:
            return None
        now = self.now()
        if slot := stock.pop_ready(now):
            self.leases.add(slot, current_task(), now)
            if self.instruments.installed:
                self.instruments.tell("acquired", Acquired, slot, waited=0.0)
        return slot

    async def wait(self, head_start: HeadStart = None) -> Slot[C]:
        """Queue for a connection, straight after `take` has found none."""
        config, leases, task = self.config, self.leases, current_task()
        holds_a_lease = task in leases.held_by
        if holds_a_lease and (deadlock := self.stock.deadlock(task)):
            raise deadlock
        if config.max_waiting != math.inf:
            self._check_queue_length()
        started = self.now()
        abort = self._waiters.add(task, holds_a_lease, head_start)
        if len(leases.slots) < config.max_conns:
            self.stock.provide(started)
        got: Slot[C] | Failure
        try:
            if config.acquire_timeout == math.inf:
                got = await wait_task_rescheduled(abort)
            else:
                with trio.move_on_after(config.acquire_timeout) as scope:
                    got = await wait_task_rescheduled(abort)
                if scope.cancelled_caught:
                    raise self._timeout_error()
        except BaseException:
            self._abandoned_waits += 1
            raise
        if isinstance(got, Failure):
            raise got.exception()
        self._waits += 1
        self._time_waited += (waited := got.since - started)
        if self.instruments.installed:
            self.instruments.tell("acquired", Acquired, got, waited=waited)
        if got.fate is not None:  # The pool closed between the hand-over and this step.
            raise self.closed_error()
        return got

    def _check_queue_length(self) -> None:
        config = self.config
        # Under a limit of 0, callers may still wait for a connection to be opened for them.
        if len(self._waiters) >= (config.max_waiting or config.max_conns - len(self.leases.slots)):
            raise TooManyWaitersError(
                f"{config.label} already has max_waiting={config.max_waiting} callers waiting"
            )

    def _timeout_error(self) -> PoolTimeoutError:
        config, lent, error = self.config, len(self.leases.slots), self.stock.backoff.error
        if lent >= config.max_conns:
            why = f"it is full, with all {lent} connections (max_conns) held by"
        elif error is not None:
            why = f"it could not connect: {error}\nConnections lent: {lent}"
        else:
            why = f"it could not connect, ping or clean up in time. Connections lent: {lent}"
        return PoolTimeoutError(
            f"no connection from {config.label} within acquire_timeout "
            f"({config.acquire_timeout:g} s): {why}{self.leases.describe(self.now())}"
        )

    def release(self, slot: Slot[C], just_used: bool = False) -> None:
        """End a lease. `just_used` spares a check that the connection is alive."""
        if slot.fate is None:
            now = self.now()
            if self.instruments.installed:
                self.instruments.tell("released", Released, slot, held_for=now - slot.since)
            self.leases.remove(slot, now)
            self.stock.take_back(slot, now, just_used)

    def revoke(self, slot: Slot[C], reason: Reason) -> None:
        """End a lease by closing its connection, and stopping any statement on it."""
        if slot.fate is None:
            now = self.now()
            self.instruments.tell("released", Released, slot, held_for=now - slot.since)
            self.leases.remove(slot, now)
            self.stock.retire(slot, reason)

    def resize(self, max_conns: int | None, min_conns: int | None) -> None:
        self.check_open()
        config, stock = self.config, self.stock
        config.resize(
            config.max_conns if max_conns is None else max_conns,
            config.min_conns if min_conns is None else min_conns,
        )
        while stock.idle and len(stock.live) > config.max_conns:
            stock.retire(stock.idle[0], "evicted")
        stock.balance()
        stock.alarm.set(self.now())  # Idle connections may now be above min_conns.

    def statistics(self) -> PoolStatistics:
        now, stock = self.now(), self.stock
        return PoolStatistics(
            total_connections=len(stock.live),
            idle_connections=len(stock.idle),
            active_connections=len(self.leases.slots),
            max_connections=self.config.max_conns,
            waiting_acquires=len(self._waiters),
            acquire_count=self.leases.count,
            acquire_duration=self._time_waited,
            empty_acquire_count=self._waits,
            canceled_acquire_count=self._abandoned_waits,
            hold_duration=self.leases.time_held(now),
            opened_connections=stock.counts["opened"],
            expired_connections=stock.counts["expired"],
            unhealthy_connections=stock.counts["unhealthy"],
            evicted_connections=stock.counts["evicted"],
            connect_errors=stock.counts["connect errors"],
            taken_at=now,
        )

    async def fill(self) -> None:
        """Open `min_conns` connections, at least one, or raise why not."""
        stock = self.stock
        stock.floor = max(1, self.config.min_conns)
        stock.balance()
        while stock.counts["opened"] < stock.floor:
            await stock.changed.park()
            if stock.backoff.error is not None:
                raise stock.backoff.error
        stock.floor = 0

    @enable_ki_protection
    async def shut_down(self, grace: bool = True) -> None:
        """Close the pool. A cancellation ends the leases' grace, and is not raised from here."""
        self.check_process()
        stock = self.stock
        self._grace_ends = min(self._grace_ends, self.now() + self.config.close_timeout)
        self._waiters.fail_all(self.closed_error())
        stock.close()
        try:
            with trio.move_on_at(self._grace_ends):
                while grace and self.leases.slots:
                    await stock.changed.park()
        except trio.Cancelled:  # noqa: ASYNC103
            pass  # It would replace the error that the pool's block may be raising.
        finally:
            for slot in list(self.leases.slots):
                self.revoke(slot, "pool closed")
            stock.close()  # Again, for those released meanwhile and still being cleaned.
            # Every close is bounded by cleanup_timeout, and ends in a sync one.
            with trio.CancelScope(shield=True):
                while stock.size:
                    await stock.changed.park()


@asynccontextmanager
@enable_ki_protection
async def open_core(driver: Driver[C], config: Config) -> AsyncIterator[Core[C]]:
    """Yield a core that has not connected yet: `fill` it, unless it is to be lazy."""
    async with open_background() as background:
        core = Core(driver, config, background)
        background.start_soon(maintain, core.stock, name="gpool maintainer")
        try:
            yield core
        except BaseException as error:
            await core.shut_down(grace=isinstance(error, Exception))  # noqa: ASYNC102
            raise
        await core.shut_down()
    await trio.lowlevel.checkpoint_if_cancelled()
