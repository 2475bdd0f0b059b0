"""A lease, dressed as the blocking connection and cursors that SQLAlchemy drives (the DBAPI).

SQLAlchemy runs its blocking code in a greenlet, and `await_` hands a coroutine from there to the
trio task that is waiting outside. So every call here runs in the caller's task and cancel scope.

The first statement begins a transaction, as the DBAPI requires. Rolling back and closing never
raise `Cancelled`.
"""

import weakref
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any, Self

import psycopg
import trio
from sqlalchemy.engine import AdaptedConnection

import gpool
from gpool import _client
from gpool.postgres import Connection
from gpool.postgres._session.session import PostgresSession

from ._internals import await_
from ._schema import SchemaVersion
from ._transactions import Transactions, ended_by_another_task

Values = tuple[Any, ...]

# Longer statements are batches of inserts or long IN lists, which seldom come twice alike.
_MOST_ARGUMENTS_TO_PREPARE = 100


class Lease(AdaptedConnection):
    """One borrowed connection, from a checkout to its checkin."""

    def __init__(self, lease: _client.Lease[PostgresSession], schema: SchemaVersion) -> None:
        self._connection = self.conn = Connection(lease)  # type: ignore[assignment]
        self.transactions = Transactions(lease, self.conn)
        self.schema = schema
        self.on_close: Callable[[], None] | None = None
        self.streams: set[StreamingCursor] = set()
        self.closed = False
        self._changed_schema = False
        self._discard: Callable[[], object] = self.conn.discard
        self._token = trio.lowlevel.current_trio_token()

    @property
    def autocommit(self) -> bool:
        return self.transactions.autocommit

    @autocommit.setter
    def autocommit(self, value: bool) -> None:
        self.transactions.check_not_open("autocommit")
        self.transactions.autocommit = value

    def cursor(self) -> "Cursor":
        return Cursor(self)

    def execute(self, sql: str, parameters: Sequence[object] | None = ()) -> "Cursor":
        return self.cursor().execute(sql, parameters)

    def note_schema_change(self) -> None:
        self.schema.advance()
        self._changed_schema = True

    def savepoint(self, name: str) -> None:
        await_(self.transactions.savepoint(name))

    def commit(self, savepoint: str | None = None) -> None:
        if not self._is_streaming_outside_a_transaction():
            self._end(self.transactions.commit(savepoint), savepoint)

    def rollback(self, savepoint: str | None = None) -> None:
        transactions = self.transactions
        # Every checkin asks for a rollback, and nearly always there is nothing left to do.
        if not self.closed and (transactions.any_open or transactions.is_busy):
            self._end(transactions.roll_back(savepoint), savepoint)

    def _is_streaming_outside_a_transaction(self) -> bool:
        """Such a stream occupies the connection, and so proves that there is nothing to commit."""
        return any(stream.occupies_connection for stream in self.streams)

    def _end(self, ending: Awaitable[None], savepoint: str | None) -> None:
        try:
            await_(ending)
        finally:
            if self._changed_schema:
                self.schema.advance()  # Others see the change only now, or it has been undone.
                self._changed_schema = savepoint is not None

    def close(self) -> None:
        self.closed = True
        try:
            while self.streams:
                self.streams.pop().close()
            if self.on_close is not None:
                self.on_close()
        finally:
            self.conn.release()

    def detach(self) -> None:
        """SQLAlchemy's pool has let go, so from now on only the garbage collector would notice."""
        self._discard = weakref.finalize(self, _discard_soon, self._token, self.conn)

    def terminate(self) -> None:
        """Close the connection itself, so that the pool replaces it."""
        self.closed = True
        self._discard()


def _discard_soon(token: trio.lowlevel.TrioToken, conn: Connection) -> None:
    # The garbage collector may run in any thread, or in the middle of the pool's own code, so the
    # pool is told between two steps of its tasks.
    with suppress(trio.RunFinishedError):
        token.run_sync_soon(conn.discard)


class Cursor:
    """Runs a statement and holds all of its rows."""

    arraysize = 1
    server_side = False

    def __init__(self, lease: Lease) -> None:
        self.connection = lease
        self.description: list[Values] | None = None
        self.rowcount = -1
        self.closed = False
        self._rows: Iterator[Values] = iter(())
        self._overtaken = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def execute(self, sql: str, parameters: Sequence[object] | None = ()) -> Self:
        self._take(await_(self._execute(sql, _positional(parameters))))
        return self

    async def _execute(self, sql: str, args: Sequence[object]) -> gpool.Result:
        lease, transactions = self.connection, self.connection.transactions
        if self._overtaken:  # The later batches of a bulk insert must not begin a new transaction.
            raise ended_by_another_task()
        executor, ends = await transactions.executor(), transactions.ends
        if args:
            prepare = len(args) <= _MOST_ARGUMENTS_TO_PREPARE
            result = await executor.execute(sql + lease.schema.comment, *args, prepare=prepare)
        else:
            result = await executor.execute(sql)
            if result.status.startswith(("ALTER", "CREATE", "DROP")):
                lease.note_schema_change()
        self._overtaken = transactions.ends != ends
        transactions.statement_ran()
        return result

    def executemany(self, sql: str, rows: Sequence[Sequence[object]]) -> None:
        lease = self.connection
        executor = await_(lease.transactions.executor())
        self._take(await_(executor.executemany(sql + lease.schema.comment, rows)))
        lease.transactions.statement_ran()

    def _take(self, result: gpool.Result) -> None:
        self.rowcount = result.rowcount if result.status[-1:].isdigit() else -1
        self.description = _describe(result.columns) if result.columns or result.rows else None
        self._rows = map(tuple, result.rows)  # SQLAlchemy indexes plain tuples faster.

    def fetchone(self) -> Values | None:
        return next(self._rows, None)

    def fetchmany(self, size: int | None = None) -> list[Values]:
        return self._fetch(self.arraysize if size is None else size)

    def fetchall(self) -> list[Values]:
        return self._fetch(None)

    def _fetch(self, limit: int | None) -> list[Values]:
        return list(islice(self._rows, limit))

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Values:
        if (row := self.fetchone()) is None:
            raise StopIteration
        return row

    def setinputsizes(self, sizes: object) -> None:
        """The DBAPI asks for this method, and lets it do nothing."""

    def setoutputsize(self, size: int, column: int | None = None) -> None:
        """The DBAPI asks for this method, and lets it do nothing."""

    def close(self) -> None:
        self.closed = True
        self._rows = iter(())

    async def _async_soft_close(self) -> None:
        """SQLAlchemy calls this before rows are read outside its greenlet. They are all here."""


class StreamingCursor(Cursor):
    """Reads rows as they are asked for, through gpool's `query`."""

    server_side = True
    occupies_connection = False
    _stream: gpool.Rows[Values] | None = None

    def execute(self, sql: str, parameters: Sequence[object] | None = ()) -> Self:
        lease = self.connection
        executor = await_(lease.transactions.executor())
        args = _positional(parameters)
        self._block = executor.query(sql + lease.schema.comment, *args, into=tuple)
        self._stream = await_(self._block.__aenter__())
        self.occupies_connection = lease.transactions.is_busy
        lease.streams.add(self)
        self.description = _describe(self._stream.columns) or None
        return self

    def fetchone(self) -> Values | None:
        return next(iter(self._fetch(1)), None)

    def _fetch(self, limit: int | None) -> list[Values]:
        if self._stream is None:  # An empty list would pass for the end of the rows.
            raise psycopg.InterfaceError(
                "this result is closed: its connection was closed, or a read failed part-way"
            )
        rows = await_(_read(self._stream, limit))
        if len(rows) != limit:
            self.occupies_connection = False
        return rows

    def close(self) -> None:
        self.closed = True
        if self._stream is not None:
            self._stream = None
            self.connection.streams.discard(self)
            await_(self._block.__aexit__(None, None, None))


async def _read(stream: gpool.Rows[Values], limit: int | None) -> list[Values]:
    rows: list[Values] = []
    while len(rows) != limit and (row := await anext(stream, None)) is not None:
        rows.append(row)
    return rows


def _describe(columns: Sequence[str]) -> list[Values]:
    return [(name, None, None, None, None, None, None) for name in columns]


def _positional(parameters: Sequence[object] | None) -> Sequence[object]:
    if parameters and type(parameters) is not tuple and isinstance(parameters, Mapping):
        raise psycopg.ProgrammingError(
            "exec_driver_sql takes a tuple of values for $1, $2, ...: for names, use text()"
        )
    return parameters or ()
