"""Lending connections, taking them back, and closing the pool."""

import math
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Generic, Self, overload

import trio
from trio.lowlevel import current_task, enable_ki_protection, wait_task_rescheduled

from .._api.errors import PoolClosedError, PoolTimeoutError, TooManyWaitersError
from .._api.instrument import Acquired, Released
from .._api.statistics import LeaseInfo, PoolStatistics
from .._util.fork import ForkGuard
from .._util.nursery import Background, open_background
from .config import Config
from .connection import C, CloseReason, Holder, PooledConnection
from .connection_set import PATIENCE, Connect, ConnectionSet
from .maintainer import maintain
from .waiters import Failure, HeadStart


class Lender(Generic[C]):
    """Borrow with `lender.take() or await lender.wait()`, then `release` in a `finally`."""

    def __init__(self, connect: Connect[C], config: Config, background: Background) -> None:
        self.config = config
        self.background = background
        self.connections = ConnectionSet(connect, config, background)
        self.leases = self.connections.leases
        self.instruments = self.connections.instruments
        self.now = self.connections.now
        self._waiters = self.connections.waiters
        self.process = ForkGuard(config.label, "pool")
        self._grace_ends = math.inf
        self._waits = 0
        self._abandoned_waits = 0
        self._time_waited = 0.0

    @property
    def demand(self) -> int:
        """How many callers hold a connection or wait for one."""
        return len(self.leases.lent) + len(self._waiters)

    def closed_error(self) -> PoolClosedError:
        return PoolClosedError(f"{self.config.label} is closed")

    def check_open(self) -> None:
        self.process.check()
        if self.connections.closed:
            raise self.closed_error()

    def take(self) -> PooledConnection[C] | None:
        """Lend a connection if that needs no wait. Not a checkpoint."""
        connections, waiters = self.connections, self._waiters
        if connections.closed or self.process.forked:
            self.check_open()
        if not connections.idle or waiters.others or waiters.holders:
            return None
        now = self.now()
        if pooled := connections.pop_ready(now):
            self.leases.add(pooled, current_task(), now)
            if self.instruments.installed:
                self._report_acquired(pooled, 0.0)
        return pooled

    @overload
    async def wait(self, head_start: HeadStart = None) -> PooledConnection[C]: ...
    @overload
    async def wait(self, *, since: float, admitted: bool) -> PooledConnection[C] | Holder: ...
    async def wait(
        self, head_start: HeadStart = None, *, since: float | None = None, admitted: bool = False
    ) -> PooledConnection[C] | Holder:
        """Queue for a connection, straight after `take` has found none.

        The keywords are for a caller who can share a lease. It may be invited out of the queue,
        and then gets that lease's holder. If it has waited before, this wait counts from `since`.
        One who was `admitted` has had a connection in this call, so `max_waiting` lets it by.
        """
        config, leases, task = self.config, self.leases, current_task()
        holds_a_lease = task in leases.held_by
        if holds_a_lease and (deadlock := self.connections.deadlock(task)):
            raise deadlock
        if config.max_waiting != math.inf and not admitted:
            self._check_queue_length()
        started = self.now() if since is None else since
        abort = self._waiters.add(task, holds_a_lease, head_start)
        if len(leases.lent) < config.max_conns:
            self.connections.provide(self.now())
        got: PooledConnection[C] | Holder | Failure
        try:
            if config.acquire_timeout == math.inf:
                got = await wait_task_rescheduled(abort)
            else:
                with trio.move_on_at(started + self._time_to_wait()) as scope:
                    got = await wait_task_rescheduled(abort)
                if scope.cancelled_caught:
                    raise self._timeout_error()
        except BaseException:
            self._abandoned_waits += 1
            raise
        if not isinstance(got, PooledConnection):
            if isinstance(got, Failure):
                raise got.exception()
            return got
        self._waits += 1
        self._time_waited += (waited := got.since - started)
        if self.instruments.installed:
            self._report_acquired(got, waited)
        if got.close_reason is not None:  # The pool closed between the hand-over and this step.
            raise self.closed_error()
        return got

    async def lend(self) -> tuple[Self, PooledConnection[C]]:
        """Return a connection with its lender, for code that also runs on a cluster's several."""
        return self, self.take() or await self.wait()

    def _time_to_wait(self) -> float:
        """The pool's own ping or clean-up should not fail the caller who is next in line for it."""
        if len(self._waiters) <= self.connections.nearly_ready:
            return max(self.config.acquire_timeout, PATIENCE)
        return self.config.acquire_timeout

    def _check_queue_length(self) -> None:
        config = self.config
        if config.max_waiting:
            room = config.max_waiting + self.connections.nearly_ready
        else:  # Under a limit of 0, callers may still wait for a connection to be opened for them.
            room = config.max_conns - len(self.leases.lent)
        if len(self._waiters) >= room:
            raise TooManyWaitersError(
                f"{config.label} already has max_waiting={config.max_waiting} callers waiting"
            )

    def _timeout_error(self) -> PoolTimeoutError:
        config, lent, error = self.config, len(self.leases.lent), self.connections.attempts.error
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

    def release(self, pooled: PooledConnection[C], just_used: bool = False) -> None:
        """End a lease. `just_used` spares a check that the connection is alive."""
        if pooled.close_reason is None:
            now = self.now()
            if self.instruments.installed:
                self._report_released(pooled, now)
            self.leases.remove(pooled, now)
            self.connections.take_back(pooled, now, just_used)

    def revoke(self, pooled: PooledConnection[C], reason: CloseReason) -> None:
        """End a lease by closing its connection, and stopping any statement on it."""
        if pooled.close_reason is None:
            now = self.now()
            self._report_released(pooled, now)
            self.leases.remove(pooled, now)
            self.connections.retire(pooled, reason)

    def _report_acquired(self, pooled: PooledConnection[C], waited: float) -> None:
        pid = pooled.conn.backend_pid
        self.instruments.report("acquired", Acquired, backend_pid=pid, waited=waited)

    def _report_released(self, pooled: PooledConnection[C], now: float) -> None:
        pid = pooled.conn.backend_pid
        self.instruments.report("released", Released, backend_pid=pid, held_for=now - pooled.since)

    def fail_waiters(self, error: Exception) -> None:
        """Raise `error` in every caller that is in the queue now."""
        self._waiters.fail_all(error)

    def resize(self, max_conns: int | None, min_conns: int | None) -> None:
        self.check_open()
        config, connections = self.config, self.connections
        config.resize(
            config.max_conns if max_conns is None else max_conns,
            config.min_conns if min_conns is None else min_conns,
        )
        while connections.idle and len(connections.live) > config.max_conns:
            connections.retire(connections.idle[0], "evicted")
        connections.balance()
        connections.alarm.set(self.now())  # Idle connections may now be above min_conns.

    def evict(self) -> None:
        self.check_open()
        self.connections.evict()

    def describe(self, class_name: str) -> str:
        config, connections = self.config, self.connections
        name = f" {config.name!r}" if config.name else ""
        size = f"{len(connections.live)} of {config.max_conns} connections"
        return f"<{class_name}{name}, {'closed' if connections.closed else size}>"

    def report_leases(self) -> list[LeaseInfo]:
        return self.leases.report(self.now())

    def statistics(self) -> PoolStatistics:
        now, connections = self.now(), self.connections
        return PoolStatistics(
            total_connections=len(connections.live),
            idle_connections=len(connections.idle),
            active_connections=len(self.leases.lent),
            max_connections=self.config.max_conns,
            waiting_acquires=len(self._waiters),
            acquire_count=self.leases.count,
            acquire_duration=self._time_waited,
            empty_acquire_count=self._waits,
            canceled_acquire_count=self._abandoned_waits,
            hold_duration=self.leases.time_held(now),
            opened_connections=connections.counts["opened"],
            expired_connections=connections.counts["expired"],
            unhealthy_connections=connections.counts["unhealthy"],
            evicted_connections=connections.counts["evicted"],
            connect_errors=connections.counts["connect errors"],
            taken_at=now,
        )

    @enable_ki_protection
    async def shut_down(self, grace: bool = True) -> None:
        """Close the pool. A cancellation ends the leases' grace, and is not raised from here."""
        self.process.check()
        connections = self.connections
        self._grace_ends = min(self._grace_ends, self.now() + self.config.close_timeout)
        self.fail_waiters(self.closed_error())
        connections.close()
        try:
            with trio.move_on_at(self._grace_ends):
                while grace and self.leases.lent:
                    await connections.changed.park()
        except trio.Cancelled:  # noqa: ASYNC103
            pass  # It would replace the error that the pool's block may be raising.
        finally:
            for pooled in list(self.leases.lent):
                self.revoke(pooled, "pool closed")
            connections.close()  # Again, for those released meanwhile and still being cleaned.
            # Every close is bounded by cleanup_timeout, and ends in a sync one.
            with trio.CancelScope(shield=True):
                while connections.size:
                    await connections.changed.park()


@asynccontextmanager
@enable_ki_protection
async def open_lender(connect: Connect[C], config: Config) -> AsyncIterator[Lender[C]]:
    """Yield a lender that has not connected yet."""
    async with open_background() as background:
        lender = Lender(connect, config, background)
        background.start_soon(maintain, lender.connections, name="gpool maintainer")
        try:
            yield lender
        except BaseException as error:
            await lender.shut_down(grace=isinstance(error, Exception))  # noqa: ASYNC102
            raise
        await lender.shut_down()
    await trio.lowlevel.checkpoint_if_cancelled()
