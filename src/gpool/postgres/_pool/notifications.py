"""`pool.notifications`: a task that keeps one connection listening, and a bounded backlog."""

import math
import random
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from typing import Self

import psycopg
import trio
from trio.lowlevel import current_task, enable_ki_protection

from ..._errors import InvalidConfigError, PoolClosedError, RowsClosedError
from ..._misuse import AsyncWithOnly
from ..._notification import Notification, NotificationGap
from ..._pooling.core import Core
from ..._pooling.slot import Slot
from .._sql.names import quote
from .session import Session

_BACKLOG = 10_000  # A payload is under 8 kB.


class Notifications(AsyncWithOnly):
    """Reads all the time, because a listener that does not holds up the server's whole queue."""

    _usage = "pool.notifications(...) as notifications"

    def __init__(self, core: Core[Session], channels: Sequence[str]) -> None:
        if not channels:
            raise InvalidConfigError("notifications() needs at least one channel")
        self._sql = "; ".join(f"LISTEN {quote(name, 'channel name')}" for name in channels)
        self._core = core
        self._backlog: deque[Notification | NotificationGap] = deque()
        self._overflowed = False
        self._arrived = trio.lowlevel.ParkingLot()
        self._slot: Slot[Session] | None = None
        self._scope: trio.CancelScope | None = None
        self._stopped = trio.Event()

    @enable_ki_protection
    async def __aenter__(self) -> Self:
        self._consumer = current_task()
        slot = await self._listen()
        self._scope = self._core.background.start_soon(self._run, slot, name="gpool notifications")
        return self

    @enable_ki_protection
    async def __aexit__(self, *_: object) -> None:
        self._core.check_process()
        if self._scope is not None:
            self._scope.cancel()
            with trio.CancelScope(shield=True):  # It stops at its next step, without I/O.
                await self._stopped.wait()
        self._backlog.clear()

    def __aiter__(self) -> Self:
        if self._scope is None:
            raise TypeError(f"this must be entered first: write `async with {self._usage}:`")
        return self

    async def __anext__(self) -> Notification | NotificationGap:
        self._consumer = current_task()
        if self._slot is not None:
            self._core.leases.assign(self._slot, self._consumer)
        await trio.lowlevel.checkpoint()
        while not self._backlog:
            if self._stopped.is_set():
                self._core.check_open()
                raise RowsClosedError("these notifications are closed: their block has ended")
            await self._arrived.park()
        if len(self._backlog) == 1:
            self._overflowed = False
        return self._backlog.popleft()

    async def _listen(self) -> Slot[Session]:
        core = self._core
        slot = core.take() or await core.wait()
        try:
            await trio.lowlevel.checkpoint_if_cancelled()
            slot.leak_at, slot.last_statement = math.inf, self._sql
            with trio.move_on_after(core.config.cleanup_timeout) as scope:
                await slot.conn.unlisten_all()
                await slot.conn.run_script(slot.conn.encode(self._sql))
            if scope.cancelled_caught:
                slot.conn.link.close()
                raise psycopg.OperationalError("no answer to LISTEN within cleanup_timeout")
        except BaseException:
            core.release(slot)
            raise
        core.leases.assign(slot, self._consumer)  # So that a deadlock is seen to be one.
        return slot

    async def _run(self, slot: Slot[Session]) -> None:
        try:
            with suppress(PoolClosedError):
                while True:
                    await self._relay(slot)
                    slot = await self._listen_again()
                    self._add_gap()
        finally:
            self._stopped.set()
            self._arrived.unpark_all()

    async def _relay(self, slot: Slot[Session]) -> None:
        """Pass notifications on until the link fails, and release it however that ends."""
        config, session = self._core.config, slot.conn
        quiet = min(config.ping_after_idle or 1, config.health_check_period)
        self._slot = slot
        try:
            while True:
                while notification := session.next_notification():
                    self._add(notification)
                with trio.move_on_after(quiet) as scope:
                    await session.link.read()
                if scope.cancelled_caught:
                    with trio.fail_after(config.cleanup_timeout):
                        await session.link.execute(b"")
        except (psycopg.Error, trio.TooSlowError):
            if slot.fate is None:
                session.link.close()
        finally:
            self._slot = None
            self._core.release(slot)

    async def _listen_again(self) -> Slot[Session]:
        while True:
            try:
                return await self._listen()
            except PoolClosedError:
                raise
            except Exception:  # The server is down or the pool is full; neither need last.
                await trio.sleep(random.uniform(0.1, 0.5))

    def _add(self, notification: Notification) -> None:
        if len(self._backlog) >= _BACKLOG:
            self._overflowed = True  # Until the consumer reaches the gap, which covers it all.
        if self._overflowed:
            self._add_gap()
        else:
            self._backlog.append(notification)
            self._arrived.unpark()

    def _add_gap(self) -> None:
        if not self._backlog or not isinstance(self._backlog[-1], NotificationGap):
            self._backlog.append(NotificationGap())
            self._arrived.unpark()
