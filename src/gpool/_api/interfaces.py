"""What a vendor provides. Programs that keep to these run on any vendor."""

from __future__ import annotations

from collections.abc import AsyncIterable, AsyncIterator, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any, Protocol, TypeVar, overload, runtime_checkable

from .._rows import Result, Row
from .batch import Batch
from .notification import Notification

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)

_Params = Mapping[str, object]


@runtime_checkable
class Rows(Protocol[T_co]):
    """Rows that arrive as they are read, for `async for`."""

    @property
    def columns(self) -> tuple[str, ...]:
        """The column names."""
        ...

    def __aiter__(self) -> AsyncIterator[T_co]: ...

    async def __anext__(self) -> T_co: ...

    async def aclose(self) -> None:
        """Give up the remaining rows."""


@runtime_checkable
class Executor(Protocol):
    """Runs statements: a pool, a connection or a transaction.

    `fetch` returns all rows, `fetchrow` the first or `None`, and `query` a block that streams
    them. Each takes `(sql, *args, into=Row)`.
    """

    async def execute(self, sql: str, /, *args: object) -> Result:
        """Run a statement or, without arguments, a script."""
        ...

    async def executemany(self, sql: str, rows: Iterable[Sequence[object]], /) -> Result:
        """Run a statement once for each row of arguments: for all of them, or for none."""
        ...

    @overload
    async def fetch(self, sql: str, /, *args: object) -> list[Row]: ...
    @overload
    async def fetch(self, sql: str, /, *args: object, into: type[T]) -> list[T]: ...

    @overload
    async def fetchrow(self, sql: str, /, *args: object) -> Row | None: ...
    @overload
    async def fetchrow(self, sql: str, /, *args: object, into: type[T]) -> T | None: ...

    async def fetchval(self, sql: str, /, *args: object) -> Any:
        """Return the first value of the first row, or `None`."""

    @overload
    def query(self, sql: str, /, *args: object) -> AbstractAsyncContextManager[Rows[Row], None]: ...
    @overload
    def query(
        self, sql: str, /, *args: object, into: type[T]
    ) -> AbstractAsyncContextManager[Rows[T], None]: ...


@runtime_checkable
class ParamsExecutor(Executor, Protocol):
    """An `Executor` that also takes arguments by name, as `params`. All of gpool's own do.

    `isinstance` sees only the methods' names, so it is true of every `Executor`.
    """

    async def execute(self, sql: str, /, *args: object, params: _Params | None = None) -> Result:
        """Run a statement or, without arguments, a script."""
        ...

    async def executemany(self, sql: str, rows: Iterable[Sequence[object] | _Params], /) -> Result:
        """Run a statement once for each row of arguments, which may be a mapping of names."""
        ...

    @overload
    async def fetch(
        self, sql: str, /, *args: object, params: _Params | None = None
    ) -> list[Row]: ...
    @overload
    async def fetch(
        self, sql: str, /, *args: object, params: _Params | None = None, into: type[T]
    ) -> list[T]: ...

    @overload
    async def fetchrow(
        self, sql: str, /, *args: object, params: _Params | None = None
    ) -> Row | None: ...
    @overload
    async def fetchrow(
        self, sql: str, /, *args: object, params: _Params | None = None, into: type[T]
    ) -> T | None: ...

    async def fetchval(self, sql: str, /, *args: object, params: _Params | None = None) -> Any:
        """Return the first value of the first row, or `None`."""

    @overload
    def query(
        self, sql: str, /, *args: object, params: _Params | None = None
    ) -> AbstractAsyncContextManager[Rows[Row], None]: ...
    @overload
    def query(
        self, sql: str, /, *args: object, params: _Params | None = None, into: type[T]
    ) -> AbstractAsyncContextManager[Rows[T], None]: ...


class _Transactor(Executor, Protocol):
    def transaction(self) -> AbstractAsyncContextManager[Transaction, None]:
        """Begin a transaction or, inside one, a savepoint."""
        ...


@runtime_checkable
class Transaction(_Transactor, Protocol):
    """Commits when its block ends normally, and otherwise rolls back."""

    async def commit(self) -> None:
        """Commit before the block ends."""

    async def rollback(self) -> None:
        """Roll back before the block ends."""


@runtime_checkable
class Connection(_Transactor, Protocol):
    """A connection on loan from a pool."""

    def release(self) -> None:
        """Give it back before its block ends."""


@runtime_checkable
class Occupancy(Protocol):
    """How full a pool is now."""

    @property
    def total_connections(self) -> int: ...
    @property
    def idle_connections(self) -> int: ...
    @property
    def active_connections(self) -> int: ...
    @property
    def max_connections(self) -> int: ...
    @property
    def waiting_acquires(self) -> int: ...


@runtime_checkable
class Acquisition(Protocol):
    """How callers have fared since a pool opened."""

    @property
    def acquire_count(self) -> int: ...
    @property
    def acquire_duration(self) -> float: ...
    @property
    def empty_acquire_count(self) -> int: ...
    @property
    def canceled_acquire_count(self) -> int: ...


class _Statistics(Occupancy, Acquisition, Protocol):
    pass


@runtime_checkable
class Pool(_Transactor, Protocol):
    """Lends connections, and runs single statements on whichever is free."""

    def acquire(self) -> AbstractAsyncContextManager[Connection, None]:
        """Borrow a connection for the length of a block."""
        ...

    def statistics(self) -> _Statistics:
        """Return a snapshot that is both an `Occupancy` and an `Acquisition`."""
        ...

    async def aclose(self) -> None:
        """Close the pool. Closing again does nothing."""


@runtime_checkable
class BulkCopier(Protocol):
    """An optional capability: moving rows in bulk."""

    async def copy_from(
        self,
        table: str | tuple[str, str],
        columns: Sequence[str],
        rows: Iterable[Sequence[object]] | AsyncIterable[Sequence[object]],
    ) -> int:
        """Load rows into a table, all or none, and return how many."""
        ...

    async def copy_in(self, sql: str, chunks: Iterable[bytes] | AsyncIterable[bytes]) -> int:
        """Feed raw bytes to a bulk load, and return the number of rows."""
        ...

    def copy_out(self, sql: str) -> AbstractAsyncContextManager[AsyncIterator[bytes], None]:
        """Stream the raw bytes of a bulk export."""
        ...


@runtime_checkable
class Batcher(Protocol):
    """An optional capability: many statements in one round trip."""

    async def send_batch(self, batch: Batch) -> list[Result]:
        """Run a batch, all or none, and return a result for each statement."""
        ...


@runtime_checkable
class Notifier(Protocol):
    """An optional capability of connections: receiving notifications."""

    async def listen(self, channel: str) -> None:
        """Start listening on a channel."""

    async def unlisten(self, channel: str) -> None:
        """Stop listening on a channel."""

    async def wait_for_notification(self) -> Notification:
        """Return the next notification. Cancelling the wait loses none."""
        ...
