"""A block that reads one statement's results piece by piece, as `query` and `copy_out` do.

The pieces come from a vendor's `Source`. An ordinary source keeps its turn on the connection
until its data ends. A cursor takes a turn for each read, so other statements can run between.
"""

from abc import ABC, abstractmethod
from functools import partial
from typing import Generic, Self, TypeVar

import trio
from trio.lowlevel import checkpoint, checkpoint_if_cancelled, enable_ki_protection

from .._api.errors import RowsClosedError, TransactionClosedError
from .._util.misuse import AsyncWithOnly
from .._util.nursery import without_cancellations
from .lease import Lease
from .observation import Finish, observe
from .runner import Runner
from .session import S
from .state import Level

T = TypeVar("T")


class Source(ABC, Generic[S, T]):
    """One statement's results. `start` sets `columns` and `is_cursor`."""

    columns: tuple[str, ...] = ()
    is_cursor = False
    exhausted = False

    @abstractmethod
    async def start(self, session: S, sql: str) -> list[T]:
        """Send the statement, and return its first items, if any."""

    @abstractmethod
    async def read(self, session: S) -> list[T]:
        """Return more items, perhaps none. Unless this is a cursor, cancelling loses nothing."""

    async def close_cursor(self, session: S) -> None:
        """Close the cursor, which a rollback may have done already."""


class RowStream(AsyncWithOnly, Generic[S, T]):
    def __init__(self, runner: Runner[S], sql: object, source: Source[S, T], usage: str) -> None:
        self._usage = usage
        self._runner = runner
        self._sql = sql
        self._source = source
        self._entered = False
        self._lease: Lease[S] | None = None  # Set from entering until the data or the block ends.
        self._has_turn = False
        self._in_transaction = False
        self._level: Level | None = None  # The one that a cursor belongs to.
        self._finish: Finish | None = None
        self._ready: list[T] = []  # Last first.
        self._reading = False
        self._closed = False

    @property
    def columns(self) -> tuple[str, ...]:
        return self._source.columns

    @enable_ki_protection
    async def __aenter__(self) -> Self:
        if self._entered or self._closed:
            raise RowsClosedError("this block has been entered before: call it anew")
        self._entered = True
        self._lease = lease = await self._runner.borrow()
        try:
            await lease.enter()
            self._has_turn = True
            await self._start(lease)
        except BaseException as error:
            try:
                lease.failed(error, self._in_transaction)
            finally:
                self._close(error)
            raise
        return self

    async def _start(self, lease: Lease[S]) -> None:
        session, levels = lease.session, lease.session.transactions.levels
        self._level = levels[-1] if levels else None
        self._in_transaction = bool(levels) or session.in_transaction
        await checkpoint_if_cancelled()
        await session.catch_up()
        lease.note_statement(sql := session.render(self._sql))
        if lease.instruments.installed:
            self._finish = observe(lease.instruments, session.backend_pid, sql)
        self._ready = (await self._source.start(session, sql))[::-1]
        if self._source.is_cursor:
            self._has_turn = False
            lease.leave()

    @enable_ki_protection
    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        cancelled = error is not None and without_cancellations(error) is None
        self._close(error if cancelled else None)
        if error is None:
            await trio.lowlevel.cancel_shielded_checkpoint()

    @enable_ki_protection
    async def aclose(self) -> None:
        """Give up the rest at once. The pool stops the statement and cleans up."""
        self._close(None)
        await checkpoint()

    def __aiter__(self) -> Self:
        if not self._entered:
            raise TypeError(f"this must be entered first: write `async with {self._usage}:`")
        return self

    async def __anext__(self) -> T:
        await checkpoint()
        if not self._ready:
            await self._refill()
        return self._ready.pop()

    @enable_ki_protection
    async def _refill(self) -> None:
        if self._closed or not self._entered:
            raise RowsClosedError(
                "these results are closed: their block has ended, or a read failed part-way"
            )
        if self._reading:
            raise trio.BusyResourceError("another task is reading these results")
        if (lease := self._lease) is None:
            raise StopAsyncIteration
        self._reading = True
        try:
            while not self._ready and not self._source.exhausted:
                self._ready = (await self._read(lease))[::-1]
        except trio.Cancelled:
            raise
        except BaseException as error:
            self._reading = False
            if self._closed and isinstance(error, Exception):
                raise RowsClosedError("another task closed these results") from error
            try:
                if self._has_turn:
                    lease.failed(error, self._in_transaction)
            finally:
                self._close(error)
            raise
        finally:
            self._reading = False
        if not self._ready:
            self._let_go(None)
            raise StopAsyncIteration

    async def _read(self, lease: Lease[S]) -> list[T]:
        lease.check_held()
        lease.note_task()
        if not self._source.is_cursor:
            return await self._source.read(lease.session)
        if self._level is not None and self._level.ended:
            raise TransactionClosedError("the transaction that these rows belong to has ended")
        return await lease.step(partial(self._read_cursor, lease.session), dooms=True)

    async def _read_cursor(self, session: S) -> list[T]:
        try:
            return await self._source.read(session)
        except trio.Cancelled:
            self._closed = True  # A rollback to a savepoint does not move the cursor back.
            raise

    def _close(self, error: BaseException | None) -> None:
        self._closed = True
        self._ready = []
        self._let_go(error)

    def _let_go(self, error: BaseException | None) -> None:
        lease, self._lease = self._lease, None
        if lease is None:
            return
        if self._source.is_cursor and lease.is_held():
            lease.session.transactions.add_step(partial(self._source.close_cursor, lease.session))
            lease.clean_up_soon()
        if self._has_turn:
            self._has_turn = False
            if self._reading:
                lease.release(discard=True)  # Another task is on the link, and cannot be replaced.
            elif self._in_transaction and lease.session.busy:
                lease.doom()
            lease.leave()
        if self._finish is not None:
            self._finish(error)
        if self._runner.lends:
            lease.release()
