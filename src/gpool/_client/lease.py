"""One holder's use of a session, from borrowing it to giving it back.

A task takes a *turn* to use the session: `enter`, then the I/O, then `leave`.

Invariants:

- At most one turn is under way. A second task is refused, not queued.
- A turn starts only once the clean-up after the last one has ended.
- `leave` and `release` never wait. They hand any clean-up to the pool's own task.
- Once released, a lease never touches the session again, for it may have a new holder.
"""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, Generic, Self, TypeVar

import trio
from trio.lowlevel import checkpoint_if_cancelled, current_task, enable_ki_protection

from .._api.errors import ConnectionReleasedError
from .._pooling.connection import PooledConnection
from .._pooling.connection_set import PATIENCE
from .._pooling.instruments import Instruments
from .._pooling.lender import Lender
from .observation import observe, observed
from .request import Request
from .session import S

T = TypeVar("T")


class Lease(ABC, Generic[S]):
    __slots__ = ("_released", "in_use", "instruments", "session")

    lends = False

    def __init__(self, session: S, instruments: Instruments) -> None:
        self.session = session
        self.instruments = instruments
        self.in_use = False  # A turn is under way.
        self._released = False

    @enable_ki_protection
    async def run(self, request: Request) -> Any:
        """The fast path. It repeats parts of `_call` and `enter`, which saves a twentieth."""
        sql = request.sql
        if type(sql) is not str or self.instruments.installed or not self._begin_turn_now(sql):
            return await self._call(request.run_as, sql, (), catch_up=False)
        session = self.session
        state, in_transaction = session.transactions, False
        try:
            if state.levels:
                state.check_usable(state.levels[-1], state.begin_deferred or session.in_transaction)
            in_transaction = bool(state.levels) or session.in_transaction
            await checkpoint_if_cancelled()
            result = await session.run(request)
        except BaseException as error:
            try:
                self.failed(error, in_transaction)
            finally:
                self.leave()
            raise
        self.in_use = False
        if state.pending:
            self.clean_up_soon()
        return result

    def call(self, operation: Callable[..., Awaitable[T]], sql: object, *args: Any) -> Awaitable[T]:
        return self._call(operation, sql, args, catch_up=True)

    async def borrow(self) -> Self:
        return self

    @enable_ki_protection
    async def step(self, operation: Callable[[], Awaitable[T]], *, dooms: bool) -> T:
        """Take a turn for something that is not a new statement, so instruments do not see it.

        With `dooms`, cancelling it fails the transaction, as cancelling a statement does.
        """
        session = self.session
        await self.enter()
        in_transaction = bool(session.transactions.levels) or session.in_transaction
        try:
            await checkpoint_if_cancelled()
            await session.catch_up()
            return await operation()
        except BaseException as error:
            self.failed(error, in_transaction and (dooms or session.busy))
            raise
        finally:
            self.leave()

    @enable_ki_protection
    async def _call(
        self,
        operation: Callable[..., Awaitable[T]],
        sql: object,
        args: tuple[Any, ...],
        catch_up: bool,
    ) -> T:
        session = self.session
        await self.enter()
        in_transaction = bool(session.transactions.levels) or session.in_transaction
        try:
            await checkpoint_if_cancelled()
            if catch_up:
                await session.catch_up()
            text = sql if type(sql) is str else session.render(sql)
            self.note_statement(text)
            if self.instruments.installed:
                finish = observe(self.instruments, session.backend_pid, text)
                return await observed(finish, operation, session, text, *args)
            return await operation(session, text, *args)
        except BaseException as error:
            self.failed(error, in_transaction)
            raise
        finally:
            self.leave()

    async def enter(self, cancel_dooms: bool = True) -> None:
        """Begin a turn. This is a checkpoint only if it has to wait for a clean-up."""
        must_wait = self._begin_turn()
        session = self.session
        state = session.transactions
        level = state.levels[-1] if state.levels else None
        try:
            if must_wait:
                await self.wait_for_cleanup()
                self.check_held()
            if level is not None:
                state.check_usable(level, session.in_transaction)
        except BaseException as error:
            if level and not level.ended and cancel_dooms and isinstance(error, trio.Cancelled):
                self.doom()
            self.leave()
            raise

    def leave(self) -> None:
        self.in_use = False
        if self.session.transactions.pending or self.session.busy:
            self.clean_up_soon()

    def failed(self, error: BaseException, in_transaction: bool) -> None:
        """Act on an error that is on its way out of a turn, or raise its real cause instead."""
        if in_transaction and (isinstance(error, trio.Cancelled) or self.session.busy):
            self.doom()
        self._handle_error(error)

    def doom(self) -> None:
        """Fail the innermost transaction, whether or not the server has noticed anything."""
        if self.is_held():
            self.session.transactions.abandoned()

    def check_free(self) -> None:
        self.check_held()
        if self.in_use:
            raise trio.BusyResourceError(
                "this connection is in use, by another task or by a query or copy_out block "
                "that is still open. Give each its own: pool.acquire(), or pool.fetch()"
            )

    @abstractmethod
    def is_held(self) -> bool: ...

    @abstractmethod
    def check_held(self) -> None: ...

    @abstractmethod
    def release(self, *, discard: bool = False, just_used: bool = False) -> None:
        """Give the session back, once. If a turn is under way, it is discarded instead."""

    @abstractmethod
    def _begin_turn(self) -> bool:
        """Set `in_use`, or raise why not. Say whether there is a clean-up to wait for."""

    @abstractmethod
    async def wait_for_cleanup(self) -> None:
        """Return once pending steps have run. Not a checkpoint if there are none."""

    async def clean_up_now(self) -> None:
        """Run pending steps, and wait for them. If this is cancelled, they still run."""
        await self.wait_for_cleanup()

    # The rest matter only in a pool.

    def _begin_turn_now(self, sql: str) -> bool:
        """Do `_begin_turn` and `note_statement` if they would neither raise nor wait."""
        return False

    @property
    def is_unused(self) -> bool:
        """Whether this lease is known to have run no statement yet."""
        return False

    def note_statement(self, sql: str) -> None:
        """Keep `sql` for the pool's reports of who holds what."""

    def note_task(self) -> None:
        """Count the current task as the holder, so that a deadlock can be recognised."""

    def clean_up_soon(self) -> None:
        """Have pending steps run, without waiting for them."""

    def _handle_error(self, error: BaseException) -> None:
        """Let the pool learn from `error`."""


class PooledLease(Lease[S]):
    __slots__ = ("_lender", "_pooled")

    def __init__(self, lender: Lender[S], pooled: PooledConnection[S]) -> None:
        # This sets the base's fields itself, to save a call in every acquire.
        self.session = pooled.conn
        self.instruments = lender.instruments
        self.in_use = self._released = False
        self._lender = lender
        self._pooled = pooled

    def is_held(self) -> bool:
        return not self._released and self._pooled.close_reason is None

    def check_held(self) -> None:
        self._lender.process.check()
        if not self.is_held():
            raise _gone(self._lender, self._pooled)

    def release(self, *, discard: bool = False, just_used: bool = False) -> None:
        if self._released:
            return
        lender = self._lender
        if lender.process.forked:
            lender.process.check()
        self._released = True
        if discard or self.in_use:
            lender.revoke(self._pooled, "evicted")
            return
        if self.session.transactions.levels:
            self.session.transactions.lease_ended()
        lender.release(self._pooled, just_used)

    def _begin_turn(self) -> bool:
        lender, pooled = self._lender, self._pooled
        if self.in_use or self._released or pooled.close_reason or lender.process.forked:
            self.check_free()
        if pooled.task is not current_task():
            self.note_task()
        self.in_use = True
        return pooled.cleanup is not None

    def _begin_turn_now(self, sql: str) -> bool:
        pooled = self._pooled
        if self.in_use or self._released or pooled.close_reason or pooled.cleanup:
            return False
        if self._lender.process.forked or pooled.task is not current_task():
            return False
        self.in_use, pooled.last_statement = True, sql
        return True

    async def wait_for_cleanup(self) -> None:
        if not self._released and (cleanup := self._pooled.cleanup) is not None:
            await cleanup.done.wait()

    async def clean_up_now(self) -> None:
        if self._pooled.cleanup is None:
            # Starting a task of the pool's would double the cost of a short transaction. If
            # the answer is slow, the pool takes over, and applies its own deadline.
            self.in_use = True
            try:
                with trio.move_on_after(PATIENCE), suppress(Exception):
                    await self.session.recover()
            finally:
                self.leave()
        await self.wait_for_cleanup()

    @property
    def is_unused(self) -> bool:
        return self._pooled.last_statement is None

    def note_statement(self, sql: str) -> None:
        self._pooled.last_statement = sql

    def note_task(self) -> None:
        self._lender.leases.assign(self._pooled, current_task())

    def clean_up_soon(self) -> None:
        if not self.in_use and self.is_held():  # If it is in use, `leave` comes back here.
            self._lender.connections.recover(self._pooled)

    def _handle_error(self, error: BaseException) -> None:
        handle_error(self._lender, self._pooled, error)


class SetUpLease(Lease[S]):
    """A new session, lent to a hook before it joins the pool. It does its own cleaning up."""

    __slots__ = ()

    def is_held(self) -> bool:
        return not self._released

    def check_held(self) -> None:
        if self._released:
            raise ConnectionReleasedError("the connection has been released: its hook has ended")

    def release(self, *, discard: bool = False, just_used: bool = False) -> None:
        if not self._released:
            self._released = True
            if discard or self.in_use:
                self.session.close()
            elif self.session.transactions.levels:
                self.session.transactions.lease_ended()

    def _begin_turn(self) -> bool:
        self.check_free()
        self.in_use = True
        return True

    async def wait_for_cleanup(self) -> None:
        if not self._released:
            await self.session.recover()


def handle_error(lender: Lender[S], pooled: PooledConnection[S], error: BaseException) -> None:
    """If the pool itself closed the connection, raise that. After a failover, evict the pool."""
    if pooled.close_reason is not None and pooled.conn.is_disconnection(error):
        raise _gone(lender, pooled) from error
    if not pooled.evicted and pooled.conn.shows_wrong_server(error):
        lender.connections.evict()


def _gone(lender: Lender[S], pooled: PooledConnection[S]) -> Exception:
    if pooled.close_reason == "pool closed":
        return lender.closed_error()
    return ConnectionReleasedError("the connection has been released: acquire another")
