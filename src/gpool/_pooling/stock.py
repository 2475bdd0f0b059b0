"""The pool's connections, from opening to closing.

Invariants:

- A live slot is idle, lent, or in the hands of its chore. A lent one has a chore only
  while something that its holder abandoned is wound up.
- Nothing is opened unless live, opening and closing connections together leave room.
- Nobody waits while a connection that is ready to lend lies idle.
- Sync methods decide. The async ones do the I/O, and end in one sync step.
"""

import bisect
import random
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Generic

import trio

from .._errors import ConnectError, PoolDeadlockError
from .._instrument import ConnectFailed, ConnectionClosed, ConnectionOpened
from .._nursery import Background
from .config import Config
from .driver import C, Driver
from .instruments import Instruments
from .leases import Leases
from .slot import Chore, Reason, Slot
from .timing import Alarm, Backoff
from .waiters import Failure, Waiters

# How long waiters count on a connection that is being pinged or cleaned. Past that its
# link may be silent, and they are found another.
_PATIENCE = 0.25


class Stock(Generic[C]):
    def __init__(self, driver: Driver[C], config: Config, background: Background) -> None:
        self.config = config
        self.now = trio.lowlevel.current_clock().current_time
        self.alarm = Alarm()
        self.backoff = Backoff()
        self.waiters = Waiters()
        self.leases: Leases[C] = Leases(config.leak_threshold, self.alarm)
        self.instruments = Instruments(config, background)
        self.live: set[Slot[C]] = set()
        self.idle: list[Slot[C]] = []  # Longest idle first. The last is lent, so the first ages.
        self.counts: Counter[str] = Counter()
        self.changed = trio.lowlevel.ParkingLot()  # Woken as a connect or a close ends.
        self.floor = 0  # Stands in for min_conns while the pool opens.
        self.closed = False
        self._driver = driver
        self._background = background
        self._expected: dict[Slot[C], float] = {}
        self._opening: set[trio.CancelScope] = set()
        self._closing = 0
        self._evictions = 0

    @property
    def size(self) -> int:
        """Connections as the server counts them."""
        return len(self.live) + len(self._opening) + self._closing

    def pop_ready(self, now: float) -> Slot[C] | None:
        """Take an idle connection that can be lent as it is."""
        idle = self.idle
        while idle:
            slot = idle[-1]
            if now >= slot.expires_at:
                self.retire(slot, "expired")
            elif not self._driver.is_alive(slot.conn):
                self.retire(slot, "unhealthy")
            elif now - slot.checked_at >= self.config.ping_after_idle:
                break
            else:
                return idle.pop()
        return None

    def take_back(self, slot: Slot[C], now: float, just_used: bool) -> None:
        """Route a released connection: to a waiter, to the idle list, or to its chore."""
        slot.since = now
        if slot.chore is not None or not self._driver.is_clean(slot.conn):
            self._expect(slot, self._clean)
        elif not just_used and not self._driver.is_alive(slot.conn):
            self.retire(slot, "unhealthy")
        elif self._offer(slot, now):
            return
        self.balance()

    def _offer(self, slot: Slot[C], now: float) -> bool:
        """Find a place for a connection that works, and say if it was kept."""
        if self.closed:
            self.retire(slot, "pool closed")
        elif slot.evicted or len(self.live) > self.config.max_conns:
            self.retire(slot, "evicted")
        elif now >= slot.expires_at:
            self.retire(slot, "expired")
        else:
            slot.checked_at = now
            if task := self.waiters.wake_first(slot):
                self.leases.add(slot, task, now)
                if self.waiters.holders:
                    self._break_deadlock()
            elif slot.since == now:
                self.idle.append(slot)
            else:
                bisect.insort(self.idle, slot, key=lambda each: each.since)
            return True
        return False

    def balance(self) -> None:
        """After any change but a plain hand-over: serve who can be, and provide for the rest."""
        now = self.now()
        while self.waiters and (slot := self.pop_ready(now)):
            self._offer(slot, now)
        self._break_deadlock()
        self.provide(now)

    def provide(self, now: float) -> None:
        """Start the pings and connects that waiters and `min_conns` call for. Wakes nobody."""
        if self.closed:
            return
        unserved = len(self.waiters)
        if unserved and self._expected:
            self._expected = {slot: at for slot, at in self._expected.items() if at > now}
            unserved -= len(self._expected)
        while unserved > 0 and self.idle:
            self.ping(self.idle[-1])
            unserved -= 1
        if self.waiters and self._expected:
            self.alarm.set(next(iter(self._expected.values())))
        short = max(self.config.min_conns, self.floor) - len(self.live)
        wanted = min(max(unserved, short) - len(self._opening), self.config.max_conns - self.size)
        if wanted > 0 and (self.backoff.error or not self.live):
            # One attempt at a time, until the server is known to answer.
            wanted = 0 if self._opening else 1
            if now < (due := self.backoff.next_attempt(callers_wait=unserved > 0)):
                self.alarm.set(due)
                return
        for _ in range(wanted):
            self._opening.add(scope := trio.CancelScope())
            self._background.start_soon(self._open, scope, name="gpool connect")

    def deadlock(self, *also_waiting: trio.lowlevel.Task) -> PoolDeadlockError | None:
        leases, config = self.leases, self.config
        if len(leases.slots) < config.max_conns:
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

    def ping(self, slot: Slot[C]) -> None:
        self.idle.remove(slot)
        self._expect(slot, self._ping)

    def recover(self, slot: Slot[C]) -> None:
        """Wind up what a holder abandoned, without waiting for the release."""
        self._start_chore(slot, self._clean)

    def retire(self, slot: Slot[C], reason: Reason) -> None:
        """Take a connection out of the pool. It keeps its place under the cap until closed."""
        if slot.fate is not None:
            return
        slot.fate = reason
        self.live.remove(slot)
        self._expected.pop(slot, None)
        with suppress(ValueError):
            self.idle.remove(slot)
        self._closing += 1
        self.counts[reason] += 1
        self._start_chore(slot, None).scope.cancel()
        age = self.now() - slot.opened_at
        self.instruments.tell("connection_closed", ConnectionClosed, slot, reason=reason, age=age)

    def evict(self) -> None:
        self._evictions += 1
        for slot in self.live:
            slot.evicted = True
        while self.idle:
            self.retire(self.idle[-1], "evicted")
        self.balance()

    def close(self) -> None:
        """Stop opening, and retire all that is not lent."""
        self.closed = True
        for scope in self._opening:
            scope.cancel()
        for slot in self.live.difference(self.leases.slots):
            self.retire(slot, "pool closed")

    async def _open(self, scope: trio.CancelScope) -> None:
        started, evictions = self.now(), self._evictions
        conn = failure = None
        with scope:
            try:
                conn = await self._driver.connect()
            except Exception as error:
                failure = error
        self._opening.remove(scope)
        if conn is not None:
            self._opened(conn, started, evicted=evictions != self._evictions)
        elif failure is not None:
            self._failed_to_open(failure, started)
        self.changed.unpark_all()
        self.balance()

    def _opened(self, conn: C, started: float, evicted: bool) -> None:
        now = self.now()
        # Drawn once, so that connections opened together do not all close together.
        lifetime = self.config.max_conn_lifetime * random.uniform(0.9, 1)
        slot = Slot(conn, self._driver.backend_pid(conn), now, lifetime)
        slot.evicted = evicted
        self.live.add(slot)
        self.counts["opened"] += 1
        self.backoff.succeeded()
        self.alarm.set(slot.expires_at)
        self.instruments.tell("connection_opened", ConnectionOpened, slot, duration=now - started)
        self._offer(slot, now)

    def _failed_to_open(self, error: Exception, started: float) -> None:
        now = self.now()
        self.counts["connect errors"] += 1
        self.backoff.failed(error, now)
        if not self.live and not self._opening:
            self.waiters.fail_all(error)
        elif not isinstance(error, ConnectError):
            self.waiters.wake_first(Failure(error))
        duration = now - started
        self.instruments.tell("connect_failed", ConnectFailed, None, error=error, duration=duration)

    def _expect(self, slot: Slot[C], job: Callable[[Slot[C]], Awaitable[bool]]) -> None:
        self._expected[slot] = self.now() + _PATIENCE
        self._start_chore(slot, job)

    def _start_chore(
        self, slot: Slot[C], job: Callable[[Slot[C]], Awaitable[bool]] | None
    ) -> Chore:
        """A chore that is already under way sees the slot's new state at its next step."""
        if slot.chore is None:
            slot.chore = Chore()
            self._background.start_soon(self._do, slot, slot.chore, job, name="gpool clean-up")
        return slot.chore

    async def _do(
        self, slot: Slot[C], chore: Chore, job: Callable[[Slot[C]], Awaitable[bool]] | None
    ) -> None:
        healthy = False
        if job is not None and slot.fate is None:
            with chore.scope:  # Cancelled by `retire`.
                healthy = await job(slot)
        if not healthy and slot not in self.leases.slots:
            self.retire(slot, "unhealthy")
        if slot.fate is not None:
            await self._close(slot)
        slot.chore = None
        chore.done.set()
        if slot.fate is None and slot not in self.leases.slots:
            self._expected.pop(slot, None)
            self._offer(slot, self.now())
        self.balance()

    async def _ping(self, slot: Slot[C]) -> bool:
        return await self._or_close(self._driver.ping, slot)

    async def _clean(self, slot: Slot[C]) -> bool:
        driver, config = self._driver, self.config
        recovered = await self._or_close(driver.recover, slot)
        if not recovered or slot in self.leases.slots:
            return recovered
        return await self._or_close(driver.clean, slot) and await _within(
            config.reset_query_timeout, driver.reset, slot.conn
        )

    async def _or_close(self, step: Callable[[C], Awaitable[None]], slot: Slot[C]) -> bool:
        """Run a step whose failure means that the link is past an orderly goodbye."""
        if await _within(self.config.cleanup_timeout, step, slot.conn):
            return True
        self._driver.close(slot.conn)
        return False

    async def _close(self, slot: Slot[C]) -> None:
        self.balance()  # There may be room for a replacement already.
        await _within(self.config.cleanup_timeout, self._driver.aclose, slot.conn)
        self._driver.close(slot.conn)
        self._closing -= 1
        self.changed.unpark_all()


async def _within(seconds: float, step: Callable[[C], Awaitable[None]], conn: C) -> bool:
    with trio.move_on_after(seconds), suppress(Exception):
        await step(conn)
        return True
    return False
