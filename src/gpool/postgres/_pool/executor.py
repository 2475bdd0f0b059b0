"""The calls that a pool, a connection and a transaction have in common.

These classes only read their arguments. The runner finds a session, and `_session` does the work.
"""

from __future__ import annotations

from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any, TypeVar, overload

from ... import _client
from ..._api.batch import Batch
from ..._api.interfaces import Rows
from ..._client import RowStream, Runner, TransactionBlock
from ..._rows import Result, Row, check_into
from .._session import copy_in, pipeline
from .._session.begin import Isolation, Settings, read_begin_options
from .._session.request import PostgresRequest
from .._session.session import PostgresSession
from .._session.sources import CopyOutSource, QuerySource
from .._sql.names import Table, TableName
from .._values.placeholders import Params, Query, Template, combine
from .._values.results import summary
from .fetching import Fetching

T = TypeVar("T")


class Executor(Fetching):
    """A cancelled call returns at once and is cancelled on the server, unless it says otherwise.

    In a transaction that always fails the innermost transaction or savepoint. Outside
    one, a cancelled write may still have committed.
    """

    __slots__ = ()
    _runner: Runner[PostgresSession]

    def __init__(self, runner: Runner[PostgresSession]) -> None:
        self._runner = runner

    async def execute(
        self, sql: Query, /, *args: object, params: Params | None = None, prepare: bool = True
    ) -> Result:
        """Run a statement. Without arguments `sql` may be a script; its last result is returned."""
        request = PostgresRequest(sql, args, params, prepare, summary)
        if request.args == ():
            return await self._runner.call(PostgresSession.run_script, request.sql)
        result: Result = await self._runner.run(request)
        return result

    async def executemany(
        self, sql: Query, rows: Iterable[Sequence[object] | Params], /, *, prepare: bool = True
    ) -> Result:
        """Run a statement for each row of arguments, pipelined: for all of them, or for none.

        A row is a sequence for `$1`, or a mapping for `$name`. Once all are sent, a cancellation
        waits for the outcome, as in `Transaction.commit`. It leaves no prepared statement
        behind, whatever `prepare` says.
        """
        return await self._runner.call(pipeline.executemany, _without_values(sql), rows)

    @overload
    def query(
        self, sql: Query, /, *args: object, params: Params | None = None, prepare: bool = True
    ) -> AbstractAsyncContextManager[Rows[Row], None]: ...
    @overload
    def query(
        self,
        sql: Query,
        /,
        *args: object,
        params: Params | None = None,
        into: type[T],
        prepare: bool = True,
    ) -> AbstractAsyncContextManager[Rows[T], None]: ...
    def query(
        self,
        sql: Query,
        /,
        *args: object,
        params: Params | None = None,
        into: Any = Row,
        prepare: bool = True,
    ) -> Any:
        """Stream rows in constant memory: `async with x.query(...) as rows`, then `async for`.

        In a transaction it is a cursor: SELECT or VALUES only, and other statements may run
        between rows. Outside one it occupies the connection. Leaving early is quick. It
        leaves no prepared statement behind, whatever `prepare` says.
        """
        check_into(into)
        sql, given = combine(sql, args, params)
        return RowStream(self._runner, sql, QuerySource(given, into), "x.query(...) as rows")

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
        options = read_begin_options(isolation, read_only, deferrable, settings)
        return TransactionBlock(self._runner, options, Transaction)

    async def copy_from(
        self, table: Table, columns: Sequence[str], rows: copy_in.Items[Sequence[object]]
    ) -> int:
        """Load rows from a sync or async iterable with COPY, all or none, and return how many.

        Once all are sent, a cancellation waits for the outcome, as in `Transaction.commit`.
        """
        name = TableName.parse(table)
        sql = copy_in.copy_statement(name, columns)
        return await self._runner.call(copy_in.copy_from, sql, name, columns, rows)

    async def copy_in(self, sql: Query, chunks: copy_in.Items[bytes]) -> int:
        """Feed bytes, untouched, to a `COPY ... FROM STDIN`. Otherwise like `copy_from`."""
        return await self._runner.call(copy_in.copy_in, _without_values(sql), chunks)

    def copy_out(
        self, sql: Query, *args: object, params: Params | None = None
    ) -> AbstractAsyncContextManager[AsyncIterator[bytes], None]:
        """Stream the bytes of a `COPY ... TO STDOUT`. Leaving early cancels the statement.

        COPY cannot bind arguments, so libpq quotes them and they go into the text.
        """
        sql, given = combine(sql, args, params)
        return RowStream(self._runner, sql, CopyOutSource(given), "x.copy_out(...) as chunks")

    async def send_batch(self, batch: Batch) -> list[Result]:
        """Run a batch in one round trip, all or none, and return a result for each statement.

        Once all are sent, a cancellation waits for the outcome, as in `Transaction.commit`.
        """
        if not isinstance(batch, Batch):
            raise TypeError(f"send_batch takes a gpool.Batch, not {type(batch).__name__}")
        return await self._runner.call(pipeline.send_batch, f"-- batch of {len(batch)}", batch)


class Transaction(Executor):
    """A transaction or a savepoint, from `async with x.transaction() as tx`."""

    __slots__ = ()
    _runner: _client.Transaction[PostgresSession]

    async def commit(self) -> None:
        """Commit now, instead of at the end of the block.

        If cancelled before COMMIT is sent, this rolls back. After that it waits for the answer,
        and returns normally on success. `CommitUnknownError` means that none came within
        `cleanup_timeout` of the cancellation, or that the connection was lost.
        """
        await self._runner.commit()

    async def rollback(self) -> None:
        """Roll back now. If cancelled, this returns at once and the pool finishes the job."""
        await self._runner.rollback()


def _without_values(sql: Query) -> object:
    if isinstance(sql, Template):
        sql, values = combine(sql, (), None)
        if values:
            raise TypeError("this call's values come from its rows, not from a template string")
    return sql
