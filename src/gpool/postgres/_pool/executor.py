"""The calls that a pool, a connection and a transaction have in common."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING, Any, TypeVar, overload

from ..._batch import Batch
from ..._interfaces import Rows
from ..._rows import Result, Row, check_into
from .._sql.names import Table, TableName
from . import copy_in, pipeline
from .begin import Begin, Isolation
from .copy_out import CopyOut
from .loading import Load, all_rows, first_row, first_value, summary
from .options import Settings
from .query import QueryRows
from .sqltext import Query
from .statements import run, run_script

if TYPE_CHECKING:
    from .connection import Connection
    from .transaction import Transaction

T = TypeVar("T")


class Executor(ABC):
    """A cancelled call returns at once and is cancelled on the server, unless it says otherwise.

    In a transaction that always fails the innermost transaction or savepoint. Outside
    one, a cancelled write may still have committed.
    """

    __slots__ = ()

    @abstractmethod
    async def _call(self, operation: Callable[..., Awaitable[T]], sql: Query, *args: Any) -> T:
        """Return `operation(session, sql_text, *args)`, with the session to itself."""

    def _run(
        self, sql: Query, args: Sequence[object], prepare: bool, load: Load, into: Any
    ) -> Awaitable[Any]:
        return self._call(run, sql, args, prepare, load, into)

    @abstractmethod
    async def _borrow(self) -> tuple[Connection, bool]:
        """Return the connection for a block, and whether the block must release it."""

    @abstractmethod
    def _transaction(self, begin: Begin) -> AbstractAsyncContextManager[Transaction, None]: ...

    async def execute(self, sql: Query, /, *args: object, prepare: bool = True) -> Result:
        """Run a statement. Without arguments `sql` may be a script; its last result is returned."""
        if not args:
            return await self._call(run_script, sql)
        result: Result = await self._run(sql, args, prepare, summary, Row)
        return result

    async def executemany(
        self, sql: Query, rows: Iterable[Sequence[object]], /, *, prepare: bool = True
    ) -> Result:
        """Run a statement for each row of arguments, pipelined: for all of them, or for none.

        Once all are sent, a cancellation waits for the outcome, as in `Transaction.commit`.
        It leaves no prepared statement behind, whatever `prepare` says.
        """
        return await self._call(pipeline.executemany, sql, rows)

    @overload
    async def fetch(self, sql: Query, /, *args: object, prepare: bool = True) -> list[Row]: ...
    @overload
    async def fetch(
        self, sql: Query, /, *args: object, into: type[T], prepare: bool = True
    ) -> list[T]: ...
    async def fetch(
        self, sql: Query, /, *args: object, into: Any = Row, prepare: bool = True
    ) -> Any:
        """Return all rows, as `Row`s or as `into`: `tuple`, `dict`, or a class built by name."""
        if into is not Row:
            check_into(into)
        return await self._run(sql, args, prepare, all_rows, into)

    @overload
    async def fetchrow(self, sql: Query, /, *args: object, prepare: bool = True) -> Row | None: ...
    @overload
    async def fetchrow(
        self, sql: Query, /, *args: object, into: type[T], prepare: bool = True
    ) -> T | None: ...
    async def fetchrow(
        self, sql: Query, /, *args: object, into: Any = Row, prepare: bool = True
    ) -> Any:
        """Return the first row, or `None`."""
        if into is not Row:
            check_into(into)
        return await self._run(sql, args, prepare, first_row, into)

    async def fetchval(self, sql: Query, /, *args: object, prepare: bool = True) -> Any:
        """Return the first value of the first row, or `None`."""
        return await self._run(sql, args, prepare, first_value, None)

    @overload
    def query(
        self, sql: Query, /, *args: object, prepare: bool = True
    ) -> AbstractAsyncContextManager[Rows[Row], None]: ...
    @overload
    def query(
        self, sql: Query, /, *args: object, into: type[T], prepare: bool = True
    ) -> AbstractAsyncContextManager[Rows[T], None]: ...
    def query(self, sql: Query, /, *args: object, into: Any = Row, prepare: bool = True) -> Any:
        """Stream rows in constant memory: `async with x.query(...) as rows`, then `async for`.

        In a transaction it is a cursor: SELECT or VALUES only, and other statements may run
        between rows. Outside one it occupies the connection. Leaving early is quick. It
        leaves no prepared statement behind, whatever `prepare` says.
        """
        check_into(into)
        return QueryRows(self, sql, args, into)

    def transaction(
        self,
        *,
        isolation: Isolation | None = None,
        read_only: bool | None = None,
        deferrable: bool | None = None,
        settings: Settings | None = None,
    ) -> AbstractAsyncContextManager[Transaction, None]:
        """Begin a transaction or, inside one, a savepoint. `settings` act as `SET LOCAL`.

        The block commits if it ends normally, and rolls back on an error or a cancellation.
        """
        return self._transaction(Begin.of(isolation, read_only, deferrable, settings))

    async def copy_from(
        self, table: Table, columns: Sequence[str], rows: copy_in.Source[Sequence[object]]
    ) -> int:
        """Load rows from a sync or async iterable with COPY, all or none, and return how many.

        Once all are sent, a cancellation waits for the outcome, as in `Transaction.commit`.
        """
        name = TableName.parse(table)
        sql = copy_in.copy_statement(name, columns)
        return await self._call(copy_in.copy_from, sql, name, columns, rows)

    async def copy_in(self, sql: Query, chunks: copy_in.Source[bytes]) -> int:
        """Feed bytes, untouched, to a `COPY ... FROM STDIN`. Otherwise like `copy_from`."""
        return await self._call(copy_in.copy_in, sql, chunks)

    def copy_out(self, sql: Query) -> AbstractAsyncContextManager[AsyncIterator[bytes], None]:
        """Stream the bytes of a `COPY ... TO STDOUT`. Leaving early cancels the statement."""
        return CopyOut(self, sql)

    async def send_batch(self, batch: Batch) -> list[Result]:
        """Run a batch in one round trip, all or none, and return a result for each statement.

        Once all are sent, a cancellation waits for the outcome, as in `Transaction.commit`.
        """
        if not isinstance(batch, Batch):
            raise TypeError(f"send_batch takes a gpool.Batch, not {type(batch).__name__}")
        return await self._call(pipeline.send_batch, f"-- batch of {len(batch)}", batch)
