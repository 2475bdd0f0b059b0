"""A pool's connections, from opening to closing.

A connection is *live* from when it opens until it is *retired*, which starts its closing. A
*clean-up* is a task of the pool's that pings, cleans or closes one connection.

Invariants:

- A live connection is idle, lent, or being cleaned up. A lent one has a clean-up only while
  a statement that its holder abandoned is being stopped.
- Live, opening and closing connections together never exceed `max_conns`, except just after
  that has been lowered. A closing one counts until the server lets go, or time runs out.
- Nobody waits while a connection that is ready to lend lies idle.
- Sync methods make every decision. Async ones do the I/O, and record its outcome in one sync
  step, so no cancellation can fall between a decision and its record.
"""

import bisect
import random
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Generic

import trio

from .._api.errors import ConnectError, PoolDeadlockError
from .._api.instrument import ConnectFailed, ConnectionClosed, ConnectionOpened
from .._util.nursery import Background
from .config import Config
from .connection import C, Cleanup, CloseReason, PooledConnection
from .instruments import Instruments
from .leases import Leases
from .timing import Alarm, ConnectAttempts
from .waiters import Failure, Waiters

# How long waiters count on a connection that is being pinged or cleaned. Past that its
# link may be silent, and they are found another.
PATIENCE = 0.25

# Opens a connection, under a deadline of its own. It raises `ConnectError` if the server is at
# fault. Any other error, such as a hook's, is passed to one waiting caller.
Connect = Callable[[Instruments], Awaitable[C]]
_Job = Callable[[PooledConnection[C]], Awaitable[bool]]


class ConnectionSet(Generic[C]):
    def __init__(self, connect: Connect[C], config: Config, background: Background) -> None:
        self.config = config
        self.now = trio.lowlevel.current_clock().current_time
        self.alarm = Alarm()
        self.attempts = ConnectAttempts()
        self.waiters = Waiters()
        self.leases: Leases[C] = Leases(config.leak_threshold, self.alarm)
        self.instruments = Instruments(config, background)
        self.live: set[PooledConnection[C]] = set()
        # Longest idle first. The last is the next to be lent, so the first can grow old.
        self.idle: list[PooledConnection[C]] = []
        self.counts: Counter[str] = Counter()
        self.changed = trio.lowlevel.ParkingLot()  # Woken as a connect or a close ends.
        self.closed = False
        self._connect = connect
        self._background = background
        # Connections that should be ready soon, each with the time when we stop counting on it.
        self._expected: dict[PooledConnection[C], float] = {}
        self._first_fill = 0  # Stands in for min_conns while the pool opens.
        self._opening: set[trio.CancelScope] = set()
        self._closing = 0
        self._evictions = 0

    @property
    def size(self) -> int:
        """Connections as the server counts them."""
        return len(self.live) + len(self._opening) + self._closing

    @property
    def nearly_ready(self) -> int:
        """How many connections need only a ping or a clean-up before they can be lent."""
        return len(self.idle) + len(self._expected)

    async def fill(self) -> None:
        """Open `min_conns` connections, at least one, or raise why not."""
        self._first_fill = max(1, self.config.min_conns)
        self.balance()
        while self.counts["opened"] < self._first_fill:
            await self.changed.park()
            if self.attempts.error is not None:
                raise self.attempts.error
        self._first_fill = 0

    def pop_ready(self, now: float) -> PooledConnection[C] | None:
        """Take an idle connection that can be lent as it is."""
        idle = self.idle
        while idle:
            pooled = idle[-1]
            if now >= pooled.expires_at:
                self.retire(pooled, "expired")
            elif not pooled.conn.is_alive():
                self.retire(pooled, "unhealthy")
            elif now - pooled.checked_at >= self.config.ping_after_idle:
                break
            else:
                return idle.pop()
        return None

    def take_back(self, pooled: PooledConnection[C], now: float, just_used: bool) -> None:
        """Route a released connection: to a waiter, to the idle list, or to its cleanup."""
        pooled.since = now
        if pooled.cleanup is not None or not pooled.conn.is_clean():
            self._expect(pooled, self._clean)
        elif not just_used and not pooled.conn.is_alive():
            self.retire(pooled, "unhealthy")
        elif self._offer(pooled, now):
            return
        self.balance()

    def _offer(self, pooled: PooledConnection[C], now: float) -> bool:
        """Find a place for a connection that works, and say if it was kept."""
        if self.closed:
            self.retire(pooled, "pool closed")
        elif pooled.evicted or len(self.live) > self.config.max_conns:
            self.retire(pooled, "evicted")
        elif now >= pooled.expires_at or pooled.conn.worn_out:
            self.retire(pooled, "expired")
        else:
            pooled.checked_at = now
            if task := self.waiters.wake_first(pooled):
                self.leases.add(pooled, task, now)
                if self.waiters.holders:
                    self._break_deadlock()
            elif pooled.since == now:
                self.idle.append(pooled)
            else:
                bisect.insort(self.idle, pooled, key=lambda each: each.since)
            return True
        return False

    def wants_back(self, pooled: PooledConnection[C], now: float) -> bool:
        """Whether a lent connection would be closed if it were released now."""
        return (
            self.closed
            or pooled.evicted
            or now >= pooled.expires_at
            or len(self.live) > self.config.max_conns
            or pooled.conn.worn_out
        )

    def balance(self) -> None:
        """After any change but a plain hand-over: serve who can be, and provide for the rest."""
        now = self.now()
        while self.waiters and (pooled := self.pop_ready(now)):
            self._offer(pooled, now)
        self._break_deadlock()
        self.provide(now)

    def provide(self, now: float) -> None:
        """Start the pings and connects that waiters and `min_conns` call for. Wakes nobody."""
        if self.closed:
            return
        unserved = len(self.waiters)
        if unserved and self._expected:
            self._expected = {pooled: at for pooled, at in self._expected.items() if at > now}
            unserved -= len(self._expected)
        while unserved > 0 and self.idle:
            self.ping(self.idle[-1])
            unserved -= 1
        if self.waiters and self._expected:
            self.alarm.set(next(iter(self._expected.values())))
        short = max(self.config.min_conns, self._first_fill) - len(self.live)
        wanted = min(max(unserved, short) - len(self._opening), self.config.max_conns - self.size)
        if wanted > 0 and (self.attempts.error or not self.live):
            # One attempt at a time, until the server is known to answer.
            wanted = 0 if self._opening else 1
            if now < (due := self.attempts.next_attempt(callers_wait=unserved > 0)):
                self.alarm.set(due)
                return
        for _ in range(wanted):
            self._opening.add(scope := trio.CancelScope())
            self._background.start_soon(self._open, scope, name="gpool connect")

    def deadlock(self, *also_waiting: trio.lowlevel.Task) -> PoolDeadlockError | None:
        leases, config = self.leases, self.config
        if len(leases.lent) < config.max_conns:
            return None
        if not leases.all_held_by([*self.waiters.holders, *also_waiting]):
            return None
        return PoolDeadlockError(
            f"every connection of {config.label} (max_conns={config.max_conns}) is held by a task "
            "that waits for another. Use the connection or transaction that you already hold."
            + leases.describe(self.now())
        )

    def _break_deadlock(self) -> None:
        if self.waiters.holders and (error := self.deadlock()):
            self.waiters.fail_last_holder(error)

    def ping(self, pooled: PooledConnection[C]) -> None:
        self.idle.remove(pooled)
        self._expect(pooled, self._ping)

    def recover(self, pooled: PooledConnection[C]) -> None:
        """Stop what a holder abandoned, without waiting for the release."""
        self._start_cleanup(pooled, self._clean)

    def retire(self, pooled: PooledConnection[C], reason: CloseReason) -> None:
        """Take a connection out of the pool. It keeps its place under the cap until closed."""
        if pooled.close_reason is not None:
            return
        pooled.close_reason = reason
        self.live.remove(pooled)
        self._expected.pop(pooled, None)
        with suppress(ValueError):
            self.idle.remove(pooled)
        self._closing += 1
        self.counts[reason] += 1
        self._start_cleanup(pooled, None).scope.cancel()
        self.instruments.report(
            "connection_closed",
            ConnectionClosed,
            backend_pid=pooled.conn.backend_pid,
            reason=reason,
            age=self.now() - pooled.opened_at,
            error=pooled.failure,
        )

    def evict(self) -> None:
        self._evictions += 1
        for pooled in self.live:
            pooled.evicted = True
        while self.idle:
            self.retire(self.idle[-1], "evicted")
        self.balance()

    def close(self) -> None:
        """Stop opening, and retire all that is not lent."""
        self.closed = True
        for scope in self._opening:
            scope.cancel()
        for pooled in self.live.difference(self.leases.lent):
            self.retire(pooled, "pool closed")

    async def _open(self, scope: trio.CancelScope) -> None:
        started, evictions = self.now(), self._evictions
        conn = failure = None
        try:
            with scope:
                conn = await self._connect(self.instruments)
        except Exception as error:
            failure = error
        except KeyboardInterrupt:
            self.attempts.interrupted(self.now())
            raise
        finally:  # Also after Ctrl-C in a hook, or closing the pool would wait for ever.
            self._opening.remove(scope)
            self.changed.unpark_all()
        if conn is not None:
            self._opened(conn, started, evicted=evictions != self._evictions)
        elif failure is not None:
            self._failed_to_open(failure, started)
        self.balance()

    def _opened(self, conn: C, started: float, evicted: bool) -> None:
        now = self.now()
        # Drawn once, so that connections opened together do not all close together.
        lifetime = self.config.max_conn_lifetime * random.uniform(0.9, 1)
        pooled = PooledConnection(conn, now, lifetime)
        pooled.evicted = evicted
        self.live.add(pooled)
        self.counts["opened"] += 1
        self.attempts.succeeded()
        self.alarm.set(pooled.expires_at)
        self.instruments.report(
            "connection_opened",
            ConnectionOpened,
            backend_pid=conn.backend_pid,
            duration=now - started,
        )
        self._offer(pooled, now)

    def _failed_to_open(self, error: Exception, started: float) -> None:
        now = self.now()
        self.counts["connect errors"] += 1
        self.attempts.failed(error, now)
        if not self.live and not self._opening:
            self.waiters.fail_all(error)
        elif not isinstance(error, ConnectError):
            self.waiters.wake_first(Failure(error))
        duration = now - started
        self.instruments.report("connect_failed", ConnectFailed, error=error, duration=duration)

    def _expect(self, pooled: PooledConnection[C], job: _Job[C]) -> None:
        self._expected[pooled] = self.now() + PATIENCE
        self._start_cleanup(pooled, job)

    def _start_cleanup(self, pooled: PooledConnection[C], job: _Job[C] | None) -> Cleanup:
        """A cleanup that is already under way sees the connection's new state at its next step."""
        if pooled.cleanup is None:
            pooled.cleanup = Cleanup()
            self._background.start_soon(
                self._run_cleanup, pooled, pooled.cleanup, job, name="gpool clean-up"
            )
        return pooled.cleanup

    async def _run_cleanup(
        self, pooled: PooledConnection[C], cleanup: Cleanup, job: _Job[C] | None
    ) -> None:
        healthy = False
        if job is not None and pooled.close_reason is None:
            with cleanup.scope:  # Cancelled by `retire`.
                healthy = await job(pooled)
        if not healthy and pooled not in self.leases.lent:
            self.retire(pooled, "unhealthy")
        if pooled.close_reason is not None:
            await self._close(pooled)
        pooled.cleanup = None
        cleanup.done.set()
        if pooled.close_reason is None and pooled not in self.leases.lent:
            self._expected.pop(pooled, None)
            self._offer(pooled, self.now())
        self.balance()

    async def _ping(self, pooled: PooledConnection[C]) -> bool:
        if await self._attempt(pooled, pooled.conn.ping, "a ping", "cleanup_timeout", warn=False):
            return True
        pooled.conn.close()  # No statement is running, so there is nothing to wait for.
        return False

    async def _clean(self, pooled: PooledConnection[C]) -> bool:
        conn, limit = pooled.conn, "cleanup_timeout"
        if await self._attempt(pooled, conn.recover, "stopping or undoing abandoned work", limit):
            if pooled in self.leases.lent:
                return True
            if await self._attempt(pooled, conn.clean, "cleaning up after a lease", limit):
                return await self._attempt(pooled, conn.reset, "reset_query", "reset_query_timeout")
        conn.hang_up()  # It may still be lent, and its holder must not use it again.
        return False

    async def _attempt(
        self,
        pooled: PooledConnection[C],
        step: Callable[[], Awaitable[None]],
        what: str,
        limit: str,
        warn: bool = True,
    ) -> bool:
        """Run `step` within the option named `limit`. If it fails, record why and return False."""
        seconds = getattr(self.config, limit)
        try:
            with trio.move_on_after(seconds):
                await step()
                return True
            raise TimeoutError(f"no answer within {limit} ({seconds:g} s)")
        except Exception as error:
            pooled.failure = pooled.failure or error
            # A lost connection is an outage, not a fault of the clean-up.
            if warn and not pooled.conn.lost:
                self.instruments.warn_once(
                    (what, type(error).__name__),
                    f"{self.config.label} closed a connection because {what} failed, and will not "
                    f"warn of this again: {type(error).__name__}: {error}",
                )
            return False

    async def _close(self, pooled: PooledConnection[C]) -> None:
        self.balance()  # There may be room for a replacement already.
        with trio.move_on_after(self.config.cleanup_timeout), suppress(Exception):
            await pooled.conn.aclose()
        pooled.conn.close()
        self._closing -= 1
        self.changed.unpark_all()
