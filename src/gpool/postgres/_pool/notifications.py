"""`pool.notifications`: a task that keeps one connection listening, and a bounded backlog."""

import math
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from typing import Protocol, Self

import psycopg
import trio
from trio.lowlevel import current_task, enable_ki_protection

from ..._api.errors import InvalidConfigError, PoolClosedError, RowsClosedError
from ..._api.notification import Notification, NotificationGap
from ..._pooling.connection import PooledConnection
from ..._pooling.lender import Lender
from ..._util.backoff import Backoff
from ..._util.fork import ForkGuard
from ..._util.misuse import AsyncWithOnly, already_entered
from ..._util.nursery import Background
from .._session.session import PostgresSession
from .._sql.names import quote

Loan = tuple[Lender[PostgresSession], PooledConnection[PostgresSession]]

_BACKLOG = 10_000  # A payload is under 8 kB.
# Once the backlog is full, reading pauses for a consumer that takes this many within about a
# tenth of a second. The server queues what we do not read, so there is a limit to that.
_ROOM = 100
_LONGEST_BURST = 60.0


class Supplier(Protocol):
    """Where a listener gets each connection: from a `Lender`, or from a cluster's primary."""

    background: Background
    process: ForkGuard

    def check_open(self) -> None: ...
    async def lend(self) -> Loan: ...


class Notifications(AsyncWithOnly):
    """Reads all the time, because a listener that does not holds up the server's whole queue."""

    _usage = "pool.notifications(...) as notifications"

    def __init__(self, supplier: Supplier, channels: Sequence[str]) -> None:
        if not channels:
            raise InvalidConfigError("notifications() needs at least one channel")
        self._sql = "; ".join(f"LISTEN {quote(name, 'channel name')}" for name in channels)
        self._supplier = supplier
        self._backlog: deque[Notification | NotificationGap] = deque()
        self._overflowed = False
        self._room = trio.Event()
        self._burst_began = math.inf
        self._entered = False
        self._arrived = trio.lowlevel.ParkingLot()
        self._loan: Loan | None = None
        self._scope: trio.CancelScope | None = None
        self._stopped = trio.Event()

    @enable_ki_protection
    async def __aenter__(self) -> Self:
        if self._entered:
            raise already_entered(self._usage)
        self._entered, self._consumer = True, current_task()
        try:
            loan = await self._listen()
        except BaseException:
            self._entered = False
            raise
        self._stopped, self._overflowed = trio.Event(), False
        self._scope = self._supplier.background.start_soon(
            self._run, loan, name="gpool notifications"
        )
        return self

    @enable_ki_protection
    async def __aexit__(self, *_: object) -> None:
        self._supplier.process.check()
        if self._scope is not None:
            self._scope.cancel()
            with trio.CancelScope(shield=True):  # It stops at its next step, without I/O.
                await self._stopped.wait()
        self._backlog.clear()
        self._entered = False

    def __aiter__(self) -> Self:
        if self._scope is None:
            raise TypeError(f"this must be entered first: write `async with {self._usage}:`")
        return self

    async def __anext__(self) -> Notification | NotificationGap:
        self._consumer = current_task()
        if self._loan is not None:
            lender, pooled = self._loan
            lender.leases.assign(pooled, self._consumer)
        await trio.lowlevel.checkpoint()
        while not self._backlog:
            if self._stopped.is_set():
                self._supplier.check_open()
                raise RowsClosedError("these notifications are closed: their block has ended")
            await self._arrived.park()
        if len(self._backlog) == 1:
            self._overflowed, self._burst_began = False, math.inf
        if len(self._backlog) <= _BACKLOG - _ROOM:
            self._room.set()
        return self._backlog.popleft()

    async def _listen(self) -> Loan:
        lender, pooled = await self._supplier.lend()
        try:
            await trio.lowlevel.checkpoint_if_cancelled()
            lender.leases.exempt(pooled)
            pooled.last_statement = self._sql
            with trio.move_on_after(lender.config.cleanup_timeout) as scope:
                await pooled.conn.listen(self._sql, forget_others=True)
            if scope.cancelled_caught:
                pooled.conn.close()
                raise psycopg.OperationalError("no answer to LISTEN within cleanup_timeout")
        except BaseException:
            lender.release(pooled)
            raise
        lender.leases.assign(pooled, self._consumer)  # So that a deadlock is seen to be one.
        return lender, pooled

    async def _run(self, loan: Loan) -> None:
        try:
            with suppress(PoolClosedError):
                while True:
                    await self._relay(loan)
                    loan = await self._listen_again()
                    self._add_gap()
        finally:
            self._stopped.set()
            self._arrived.unpark_all()

    async def _relay(self, loan: Loan) -> None:
        """Pass notifications on until the link fails, and release it however that ends."""
        lender, pooled = self._loan = loan
        config, session = lender.config, pooled.conn
        quiet = min(config.ping_after_idle or 1, config.health_check_period)
        try:
            while True:
                while notification := session.next_notification():
                    if len(self._backlog) >= _BACKLOG and not self._overflowed:
                        await self._wait_for_room()
                    self._add(notification)
                with trio.move_on_after(quiet) as scope:
                    await session.wait_for_input()
                if scope.cancelled_caught:
                    with trio.fail_after(config.cleanup_timeout):
                        await session.ping()
        except (psycopg.Error, trio.TooSlowError):
            if pooled.close_reason is None:
                session.close()
        finally:
            self._loan = None
            lender.release(pooled)

    async def _wait_for_room(self) -> None:
        """We read a burst faster than any consumer can take it, so let one that keeps up do so."""
        self._room = trio.Event()
        self._burst_began = min(self._burst_began, trio.current_time())
        # Many short waits, so that a moment for which the program blocks trio counts as one.
        for _ in range(20 if trio.current_time() < self._burst_began + _LONGEST_BURST else 0):
            with trio.move_on_after(0.005):
                await self._room.wait()
                return
        self._overflowed = True

    async def _listen_again(self) -> Loan:
        backoff = Backoff(0.2, 0.5)
        while True:
            try:
                return await self._listen()
            except PoolClosedError:
                raise
            except Exception:  # The server is down or the pool is full; neither need last.
                await backoff.sleep()

    def _add(self, notification: Notification) -> None:
        if self._overflowed:  # Until the consumer reaches the gap, which covers it all.
            self._add_gap()
        else:
            self._backlog.append(notification)
            self._arrived.unpark()

    def _add_gap(self) -> None:
        if not self._backlog or not isinstance(self._backlog[-1], NotificationGap):
            self._backlog.append(NotificationGap())
            self._arrived.unpark()
