"""What `query` and `copy_out` share: a block that reads results piece by piece."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, Generic, Self, TypeVar

import trio
from trio.lowlevel import checkpoint, checkpoint_if_cancelled, enable_ki_protection

from ..._errors import RowsClosedError
from ..._misuse import AsyncWithOnly
from . import sqltext
from .observation import observe
from .sqltext import Query

if TYPE_CHECKING:
    from .connection import Connection
    from .executor import Executor

T = TypeVar("T")


class Stream(AsyncWithOnly, ABC, Generic[T]):
    """Occupies its connection from entering until the end of the data, or of the block."""

    def __init__(self, executor: Executor, sql: Query) -> None:
        self._executor = executor
        self._sql = sql
        self._conn: Connection | None = None
        self._must_release = False
        self._occupies = False
        self._in_transaction = False
        self._report: Callable[[BaseException | None], None] | None = None
        self._ready: list[T] = []  # Last first.
        self._exhausted = False
        self._reading = False
        self._closed = False

    @abstractmethod
    async def _start(self, conn: Connection, sql: str) -> None: ...

    @abstractmethod
    async def _read(self, conn: Connection) -> None:
        """Add to `_ready`, or set `_exhausted`. A cancellation must lose nothing."""

    @enable_ki_protection
    async def __aenter__(self) -> Self:
        if self._conn is not None or self._closed:
            raise RowsClosedError("this block has been entered before: call it anew")
        conn, self._must_release = await self._executor._borrow()
        self._conn = conn
        try:
            await conn._enter()
            self._occupies, self._in_transaction = True, conn._session.in_transaction
            await checkpoint_if_cancelled()
            conn._slot.last_statement = sql = sqltext.render(self._sql, conn._session.converter)
            if conn._core.instruments.installed:
                self._report = observe(conn._core, conn._slot, sql)
            await self._start(conn, sql)
        except BaseException as error:
            if self._in_transaction and isinstance(error, trio.Cancelled):
                conn._doom()
            self._close(error)
            conn._explain(error)
            raise
        return self

    @enable_ki_protection
    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._close(error if isinstance(error, trio.Cancelled) else None)
        if error is None:
            await trio.lowlevel.cancel_shielded_checkpoint()

    @enable_ki_protection
    async def aclose(self) -> None:
        """Give up the rest at once. The pool stops the statement and cleans up."""
        self._close(None)
        await checkpoint()

    def __aiter__(self) -> Self:
        if self._conn is None:
            raise TypeError(f"this must be entered first: write `async with {self._usage}:`")
        return self

    async def __anext__(self) -> T:
        await checkpoint()
        if not self._ready:
            await self._refill()
        return self._ready.pop()

    @enable_ki_protection
    async def _refill(self) -> None:
        conn = self._conn
        if self._closed or conn is None:
            raise RowsClosedError(
                "these results are closed: their block has ended, or a read failed part-way"
            )
        if self._reading:
            raise trio.BusyResourceError("another task is reading these results")
        self._reading = True
        try:
            while not self._ready and not self._exhausted:
                conn._check_lent()
                conn._core.leases.assign(conn._slot, trio.lowlevel.current_task())
                await self._read(conn)
        except Exception as error:
            self._reading = False
            if self._closed:
                raise RowsClosedError("another task closed these results") from error
            self._close(error)
            conn._explain(error)
            raise
        finally:
            self._reading = False
        if not self._ready:
            self._let_go(None)
            raise StopAsyncIteration

    def _close(self, error: BaseException | None) -> None:
        self._closed = True
        self._ready = []
        self._let_go(error)

    def _let_go(self, error: BaseException | None) -> None:
        if (conn := self._conn) is None:
            return
        if self._occupies and self._reading:
            conn.discard()  # Another task is on the link, so nobody can take it over.
        if self._in_transaction and self._occupies and conn._session.link.busy:
            conn._doom()
        self._vacate(conn)
        if report := self._report:
            self._report = None
            report(error)
        if self._must_release:
            conn.release()

    def _vacate(self, conn: Connection) -> None:
        if self._occupies:
            self._occupies = False
            conn._leave()
