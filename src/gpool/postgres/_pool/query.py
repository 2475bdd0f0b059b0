"""`query`: rows in chunks from libpq or, in a transaction, from a cursor."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import psycopg
import trio
from psycopg.pq import ExecStatus
from psycopg.pq.abc import PGresult

from ..._errors import TransactionClosedError
from .._wire.link import COPYING, FATAL_ERROR, check
from . import binding, loading, statements
from .session import Session
from .sqltext import CONTINUED, Query
from .stream import Stream

if TYPE_CHECKING:
    from .cache import Statement
    from .connection import Connection
    from .executor import Executor
    from .transaction import Transaction

_ROWS_PER_CHUNK = 100
_ROWS_PER_FETCH = 500  # Each is a round trip.


class QueryRows(Stream[Any]):
    _usage = "x.query(...) as rows"

    def __init__(self, executor: Executor, sql: Query, args: Sequence[object], into: Any) -> None:
        super().__init__(executor, sql)
        self._args = args
        self._into = into
        self._statement: Statement | None = None
        self._cursor: bytes | None = None
        self._owner: Transaction | None = None
        self.columns: tuple[str, ...] = ()

    async def _start(self, conn: Connection, sql: str) -> None:
        session = conn._session
        if not self._in_transaction:
            self._statement = await binding.send_unnamed(session, sql, self._args)
            session.pgconn.set_chunked_rows_mode(_ROWS_PER_CHUNK)
            await session.link.flush()
            await self._read(conn)
            return
        name = session.new_name()
        await _declare(session, name, sql, self._args)
        self._cursor = name
        self._owner = conn._transactions[-1] if conn._transactions else None
        await self._fetch(session)
        self._vacate(conn)

    async def _read(self, conn: Connection) -> None:
        if self._cursor is None:
            await self._read_chunk(conn._session)
        elif self._owner is not None and not self._owner._open:
            raise TransactionClosedError("the transaction that these rows belong to has ended")
        else:
            await conn._call(self._fetch, CONTINUED)

    async def _fetch(self, session: Session) -> None:
        try:
            [result] = await session.link.execute(b"FETCH %d %s" % (_ROWS_PER_FETCH, self._cursor))
        except trio.Cancelled:
            self._closed = True  # A rollback to a savepoint does not move the cursor back.
            raise
        self._take(session, result)
        self._exhausted = result.ntuples < _ROWS_PER_FETCH

    async def _read_chunk(self, session: Session) -> None:
        link = session.link
        result = await link.next_result()
        if result is not None and result.status == ExecStatus.TUPLES_CHUNK:
            self._take(session, result)
        elif result is None:
            self._exhausted = True
        elif result.status == FATAL_ERROR or result.status in COPYING:
            raise statements.failure(session, self._statement, result)
        else:  # The last result. A failed commit may still follow it.
            self._take(session, result)

    def _take(self, session: Session, result: PGresult) -> None:
        self.columns = self.columns or loading.column_names(result)
        rows = loading.all_rows(session.converter.transformer(), result, self.columns, self._into)
        self._ready = rows[::-1]

    def _let_go(self, error: BaseException | None) -> None:
        conn, name, self._cursor = self._conn, self._cursor, None
        if conn is not None and name is not None and conn._is_lent():
            # By protocol, which is no error if a rollback has closed it already.
            conn._session.owed.append(partial(conn._session.pgconn.send_close_portal, name))
            conn._recover_soon()
        super()._let_go(error)


async def _declare(session: Session, name: bytes, sql: str, args: Sequence[object]) -> None:
    declare = f"DECLARE {name.decode()} NO SCROLL CURSOR FOR {sql}"
    try:
        statement = await binding.send_unnamed(session, declare, args)
        session.statements.forget(statement)  # The cursor's name will not come again.
        check(await session.link.collect())
    except (psycopg.errors.SyntaxError, psycopg.errors.FeatureNotSupported) as error:
        error.add_note("In a transaction, query() is a cursor: it takes only SELECT or VALUES.")
        raise
