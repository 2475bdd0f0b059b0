"""Where the pieces of `query` and `copy_out` come from."""

from typing import Any

import psycopg
from psycopg import pq
from psycopg.adapt import PyFormat
from psycopg.pq.abc import PGresult

from ..._client import Source
from .._values import placeholders, results, sqltext
from .._values.bound import Bound
from .._values.placeholders import Arguments
from .._wire.link import COPY_OUT, COPYING, FATAL_ERROR, check
from .failures import failure
from .session import PostgresSession
from .statement import Statement

_ROWS_PER_CHUNK = 100
_ROWS_PER_FETCH = 500  # Each is a round trip.
_BYTES_PER_CHUNK = 65536


class QuerySource(Source[PostgresSession, Any]):
    """Rows in chunks from libpq or, in a transaction, from a cursor."""

    _statement: Statement
    _cursor: bytes

    def __init__(self, args: Arguments, into: Any) -> None:
        self._args = args
        self._into = into
        self._binary = False

    async def start(self, session: PostgresSession, sql: str) -> list[Any]:
        if session.in_transaction:
            await self._declare(session, sql)
        else:
            self._statement, bound = await session.statements.bind_unnamed(sql, self._args)
            session.statements.send(self._statement, bound)
            session.read_rows_in_chunks(_ROWS_PER_CHUNK)
            await session.link.flush()
        return await self.read(session)

    async def _declare(self, session: PostgresSession, sql: str) -> None:
        name = session.transactions.new_name()
        try:
            declare = f"DECLARE {name} NO SCROLL CURSOR FOR {sql}"
            statement, bound = await session.statements.bind_unnamed(declare, self._args)
            session.cache.forget(statement)  # The cursor's name will not come again.
            session.statements.send(statement, bound)
            if (result := (await session.link.collect())[-1]).status == FATAL_ERROR:
                raise failure(session.cache, statement, result)
        except (psycopg.errors.SyntaxError, psycopg.errors.FeatureNotSupported) as error:
            error.add_note("In a transaction, query() is a cursor: it takes only SELECT or VALUES.")
            raise
        self._cursor, self.is_cursor = name.encode(), True
        if session.converter.floats_are_rounded:
            session.pgconn.send_describe_portal(self._cursor)
            [description] = check(await session.link.collect())
            self._binary = session.statements.suits_binary(results.column_types(description))

    async def read(self, session: PostgresSession) -> list[Any]:
        if self.is_cursor:
            fetch = b"FETCH %d %s" % (_ROWS_PER_FETCH, self._cursor)
            session.pgconn.send_query_params(fetch, None, None, None, self._binary)
            [fetched] = check(await session.link.collect())
            self.exhausted = fetched.ntuples < _ROWS_PER_FETCH
            return self._rows(session, fetched)
        if (result := await session.link.next_result()) is None:
            session.link.check_replicated()
            self.exhausted = True
            return []
        if result.status == FATAL_ERROR or result.status in COPYING:
            raise failure(session.cache, self._statement, result)
        session.statements.check_format(self._statement, result)
        return self._rows(session, result)  # Even after the last, a failed commit may follow.

    def _rows(self, session: PostgresSession, result: PGresult) -> list[Any]:
        self.columns = self.columns or results.column_names(result)
        return results.all_rows(session.converter.transformer(), result, self.columns, self._into)

    async def close_cursor(self, session: PostgresSession) -> None:
        session.pgconn.send_close_portal(self._cursor)  # Unlike CLOSE, this cannot fail.
        await session.link.collect_whole()


class CopyOutSource(Source[PostgresSession, bytes]):
    def __init__(self, args: Arguments) -> None:
        self._args = args
        self._copying = True

    async def start(self, session: PostgresSession, sql: str) -> list[bytes]:
        if self._args != ():
            sql = await _with_literals(session, sql, self._args)
        if (await session.send_script(sql)).status != COPY_OUT:
            raise psycopg.ProgrammingError("copy_out needs a statement like COPY ... TO STDOUT")
        return []

    async def read(self, session: PostgresSession) -> list[bytes]:
        link = session.link
        if not self._copying:
            if check(await link.collect())[-1].status in COPYING:
                raise psycopg.ProgrammingError("copy_out takes one COPY statement")
            self.exhausted = True
            return []
        # libpq's buffer grows without limit unless it is emptied before each read.
        chunk = bytearray()
        while len(chunk) < _BYTES_PER_CHUNK:
            size, data = link.pgconn.get_copy_data(1)
            if size <= 0:
                self._copying = size == 0
                break
            chunk += data
        if chunk:
            link.note_size(len(chunk))
            return [bytes(chunk)]
        if self._copying:
            await link.read()
        return []


async def _with_literals(session: PostgresSession, sql: str, given: Arguments) -> str:
    """COPY cannot bind, so write each argument into it, with the type that binding would give."""
    transformer = session.converter.transformer()
    bound = Bound(transformer, sql, given)
    sql, args, values, containers = bound.sql, bound.args, bound.values, bound.containers
    sqltext.check_arguments(sql, len(args), escapes := session.escapes)
    types = list(bound.types)
    if containers:
        query = sqltext.first_bracketed(sql, escapes)
        inner = tuple(args[: sqltext.highest_parameter(query, escapes)])
        if containers[-1] >= len(inner):
            raise psycopg.ProgrammingError("a list or dict can stand only in COPY's own query")
        statement, filled = await session.statements.bind_unnamed(query, inner)
        values[: len(inner)], types[: len(inner)] = filled.values, statement.types

    def literal(placeholder: str) -> str:
        if not placeholder[1:].isdigit() or (at := int(placeholder[1:]) - 1) < 0:
            return placeholder  # The server will refuse it.
        value = values[at]
        if value is not None and at not in containers:
            value = transformer.get_dumper(args[at], PyFormat.TEXT).dump(args[at])
        if value is None:
            return " NULL "
        if b"\0" in bytes(value):
            raise psycopg.DataError("PostgreSQL text cannot hold a NUL")
        quoted = pq.Escaping(session.pgconn).escape_literal(value).decode()
        info = transformer.adapters.types.get(types[at])
        if info is None:  # An untyped literal takes the type that the SQL expects.
            return f" {quoted} "
        return f" CAST({quoted} AS {info.regtype}{'[]' * (types[at] != info.oid)}) "

    return placeholders.replace(sql, literal, escapes)
