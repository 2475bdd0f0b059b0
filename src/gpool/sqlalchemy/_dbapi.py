"""A lease, dressed as the blocking connection and cursors that SQLAlchemy drives (the DBAPI).

SQLAlchemy runs its blocking code in a greenlet, and `await_` hands a coroutine from there to the
trio task that is waiting outside. So every call here runs in the caller's task and cancel scope.

Invariants:

- Each transaction and savepoint is a gpool `Transaction`, so gpool's rules for cancellation and
  for COMMIT apply unchanged. The first statement begins one, as the DBAPI requires.
- Rolling back and closing never raise `Cancelled`. SQLAlchemy's clean-up is a chain of calls that
  would stop half-way, with the lease still out. In a cancelled scope they return at once and the
  pool finishes the job; trio raises `Cancelled` again at the caller's next checkpoint.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

import psycopg
import trio
from sqlalchemy.engine import AdaptedConnection
from sqlalchemy.util import await_

import gpool
from gpool import _client
from gpool.postgres import Connection, Transaction

from ._schema import SchemaVersion

Values = tuple[Any, ...]

# Longer statements are batches of inserts or long IN lists, which seldom come twice alike.
_MOST_ARGUMENTS_TO_PREPARE = 100


class Lease(AdaptedConnection):
    """One borrowed connection, from a checkout to its checkin."""

    def __init__(self, conn: Connection, schema: SchemaVersion) -> None:
        self._connection = self.conn = conn  # type: ignore[assignment]
        self.schema = schema
        self.isolation: str | None = None
        self.read_only: bool | None = None
        self.deferrable: bool | None = None
        self.on_close: Callable[[], None] | None = None
        self.streams: set[StreamingCursor] = set()
        self.closed = False
        self._autocommit = False
        self._tx: Transaction | None = None
        self._savepoints: dict[str, Transaction] = {}  # Outermost first.
        self._changed_schema = False
        self._detached = False
        self._token = trio.lowlevel.current_trio_token()

    @property
    def in_transaction(self) -> bool:
        return self._tx is not None

    @property
    def autocommit(self) -> bool:
        return self._autocommit

    @autocommit.setter
    def autocommit(self, value: bool) -> None:
        self.check_no_transaction("autocommit")
        self._autocommit = value

    def check_no_transaction(self, setting: str) -> None:
        if self._tx is not None:
            raise psycopg.ProgrammingError(
                f"{setting} cannot change inside a transaction: commit or roll back first"
            )

    def cursor(self) -> "Cursor":
        return Cursor(self)

    async def executor(self) -> Connection | Transaction:
        """Return what runs the next statement, and begin a transaction if one is due."""
        if self._tx is not None:
            return self._tx
        if self._autocommit:
            return self.conn
        if self.isolation is None and self.read_only is None and self.deferrable is None:
            # The public `transaction()` would cost a round trip for its BEGIN.
            self._tx = Transaction(await _client.Transaction.begin_deferred(self.conn._runner))
            return self._tx
        # gpool has no name for this level, which PostgreSQL treats as READ COMMITTED.
        uncommitted = self.isolation == "READ UNCOMMITTED"
        isolation: Any = None if uncommitted else self.isolation
        block = self.conn.transaction(
            isolation=isolation, read_only=self.read_only, deferrable=self.deferrable
        )
        self._tx = tx = await block.__aenter__()
        if uncommitted:
            await tx.execute("SET TRANSACTION ISOLATION LEVEL READ UNCOMMITTED")
        return tx

    def note_schema_change(self) -> None:
        self.schema.advance()
        self._changed_schema = True

    def commit(self) -> None:
        if self._tx is not None:
            self._end(self._tx.commit)

    def rollback(self) -> None:
        if self._tx is not None:
            with suppress(trio.Cancelled):
                self._end(self._tx.rollback)

    def savepoint(self, name: str) -> None:
        executor = await_(self.executor())
        self._savepoints[name] = await_(executor.transaction().__aenter__())

    def has_savepoint(self, name: str) -> bool:
        return name in self._savepoints

    def release_savepoint(self, name: str) -> None:
        self._end(self._savepoints[name].commit, name)

    def rollback_to_savepoint(self, name: str) -> None:
        with suppress(trio.Cancelled):
            self._end(self._savepoints[name].rollback, name)

    def _end(self, end: Callable[[], Any], savepoint: str | None = None) -> None:
        """Commit or roll back a level. Failure ends it too, unless another task is in the way."""
        try:
            await_(end())
        except trio.BusyResourceError:
            raise
        except BaseException:
            self._forget(savepoint)
            raise
        self._forget(savepoint)

    def _forget(self, savepoint: str | None) -> None:
        if self._changed_schema:
            self.schema.advance()  # A rollback changes the schema once more.
        if savepoint is None:
            self._tx, self._changed_schema = None, False
            self._savepoints.clear()
        else:
            while self._savepoints.popitem()[0] != savepoint:
                pass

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
        self._detached = True

    def terminate(self) -> None:
        """Close the connection itself, so that the pool replaces it."""
        self.closed = True
        if not self._detached:
            self.conn.discard()
            return
        # The garbage collector detaches what was never closed. It may run in any thread, or in
        # the middle of the pool's own code, so the pool is told between two steps of its tasks.
        with suppress(trio.RunFinishedError):
            self._token.run_sync_soon(self.conn.discard)


class Cursor:
    """Runs a statement and holds all of its rows."""

    arraysize = 1
    server_side = False

    def __init__(self, lease: Lease) -> None:
        self.connection = lease
        self.description: list[Values] | None = None
        self.rowcount = -1
        self._rows: Iterator[Values] = iter(())

    def execute(self, sql: str, parameters: Sequence[object] = ()) -> None:
        self._take(await_(self._execute(sql, _positional(parameters))))

    async def _execute(self, sql: str, args: Sequence[object]) -> gpool.Result:
        lease = self.connection
        executor = await lease.executor()
        if args:
            prepare = len(args) <= _MOST_ARGUMENTS_TO_PREPARE
            return await executor.execute(sql + lease.schema.comment, *args, prepare=prepare)
        result = await executor.execute(sql)
        if result.status.startswith(("ALTER", "CREATE", "DROP")):
            lease.note_schema_change()
        return result

    def executemany(self, sql: str, rows: Sequence[Sequence[object]]) -> None:
        executor = await_(self.connection.executor())
        self._take(await_(executor.executemany(sql + self.connection.schema.comment, rows)))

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

    def __iter__(self) -> Iterator[Values]:
        return iter(self.fetchone, None)

    def close(self) -> None:
        self._rows = iter(())

    async def _async_soft_close(self) -> None:
        """SQLAlchemy calls this before rows are read outside its greenlet. They are all here."""


class StreamingCursor(Cursor):
    """Reads rows as they are asked for, through gpool's `query`."""

    server_side = True
    _stream: gpool.Rows[Values] | None = None

    def execute(self, sql: str, parameters: Sequence[object] = ()) -> None:
        lease = self.connection
        executor = await_(lease.executor())
        args = _positional(parameters)
        self._block = executor.query(sql + lease.schema.comment, *args, into=tuple)
        self._stream = await_(self._block.__aenter__())
        lease.streams.add(self)
        self.description = _describe(self._stream.columns) or None

    def fetchone(self) -> Values | None:
        return next(iter(self._fetch(1)), None)

    def _fetch(self, limit: int | None) -> list[Values]:
        if self._stream is None:  # An empty list would pass for the end of the rows.
            raise psycopg.InterfaceError(
                "this result is closed: its connection was closed, or a read failed part-way"
            )
        return await_(_read(self._stream, limit))

    def close(self) -> None:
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
