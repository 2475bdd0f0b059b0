"""COPY FROM STDIN: `copy_from` and `copy_in`. Each is one query, so all of it counts or none.

A COPY has one format, and only the values can tell if binary will do. So a large load is
sent as a binary COPY, for rows up to the first that does not fit, and a text COPY for any
others. Only a trigger could see the seam, and a table that has one gets text alone.
"""

import re
from collections.abc import AsyncIterable, Callable, Iterable, Sequence, Sized
from typing import NamedTuple, TypeVar

import psycopg
import trio
from trio.lowlevel import disable_ki_protection, enable_ki_protection

from ..._api.errors import InvalidConfigError
from .._sql import oneshot
from .._sql.names import TableName, quote
from .._values.copy_rows import BINARY_HEADER, BINARY_TRAILER, BinaryRows, Misfit, TextRows
from .._wire.link import COPY_IN, COPYING, check
from .session import PostgresSession
from .user_code import let_ctrl_c_arrive

T = TypeVar("T")
Items = Iterable[T] | AsyncIterable[T]

_CHUNK = 65536
_FEW_ROWS = 500  # Below this, binary saves less than its extra round trip may cost.

# Finds nothing rather than failing, which would take a transaction with it.
_COLUMNS = """
SELECT a.attname, a.atttypid, n.nspname,
    c.relkind = 'r' AND NOT c.relhastriggers AND pg_catalog.has_table_privilege(c.oid, 'INSERT')
FROM pg_catalog.pg_class c JOIN pg_catalog.pg_namespace n ON n.oid = c.relnamespace
LEFT JOIN pg_catalog.pg_attribute a ON a.attrelid = c.oid AND a.attnum > 0 AND NOT a.attisdropped
WHERE c.oid = pg_catalog.to_regclass($1)
"""


class _Target(NamedTuple):
    table: TableName  # With its schema.
    columns: Sequence[str]
    types: list[int]
    is_plain: bool


def copy_statement(table: TableName, columns: Sequence[str]) -> str:
    if isinstance(columns, str) or not columns:
        raise InvalidConfigError(f"columns must be a list of one or more names, not {columns!r}")
    quoted = ", ".join(quote(column, "column name") for column in columns)
    return f"COPY {table.quoted} ({quoted}) FROM STDIN"


async def copy_in(session: PostgresSession, sql: str, chunks: Items[bytes]) -> int:
    if isinstance(chunks, bytes | bytearray | memoryview):
        chunks = [bytes(chunks)]
    return await _copy(session, sql, chunks, _write_bytes)


def _write_bytes(chunk: bytes, buffer: bytearray) -> None:
    if isinstance(chunk, str | int):
        raise TypeError("copy_in takes chunks of bytes: open the file in binary mode, with 'rb'")
    buffer += chunk


async def copy_from(
    session: PostgresSession,
    sql: str,
    table: TableName,
    columns: Sequence[str],
    rows: Items[Sequence[object]],
) -> int:
    target = await _look_up(session, table, columns)
    await (known := session.statements.expected_types).learn(session.link, target.types)
    text = TextRows(session.converter, columns, [known[oid] for oid in target.types])
    types = [oid if known[oid].is_array else known[oid].oid for oid in target.types]
    few = isinstance(rows, Sized) and len(rows) < _FEW_ROWS
    if few or not target.is_plain or not BinaryRows.suit(types):
        return await _copy(session, sql, rows, text.write)
    return await _copy_in_two_parts(session, target._replace(types=types), rows, text)


async def _look_up(session: PostgresSession, table: TableName, columns: Sequence[str]) -> _Target:
    if not (found := await oneshot.fetch(session.link, _COLUMNS, table.quoted)):
        hint = await oneshot.suggest_table(session.link, table)
        raise psycopg.errors.UndefinedTable(f"table {table.quoted} does not exist. {hint}".strip())
    types, (*_, schema, is_plain) = {name: oid for name, oid, *_ in found}, found[0]
    for column in columns:
        if column not in types:
            close = [name for name in types if name and name.lower() == column.lower()]
            hint = f"; names are taken exactly, so did you mean {close[0]!r}?" if close else ""
            raise psycopg.errors.UndefinedColumn(f"{table.quoted} has no column {column!r}{hint}")
    return _Target(TableName(schema, table.name), columns, [types[c] for c in columns], is_plain)


async def _copy(
    session: PostgresSession, sql: str, source: Items[T], write: Callable[[T, bytearray], None]
) -> int:
    commits = not session.in_transaction
    if (await session.send_script(sql)).status != COPY_IN:
        raise psycopg.ProgrammingError("copy_in needs a statement of the form COPY ... FROM STDIN")
    await _pour(session, source, write, buffer := bytearray())
    await let_ctrl_c_arrive(source)
    return await _finish(session, buffer, commits)


async def _copy_in_two_parts(
    session: PostgresSession, target: _Target, rows: Items[Sequence[object]], text: TextRows
) -> int:
    commits = not session.in_transaction
    binary, buffer = BinaryRows(session.converter, target.types), bytearray(BINARY_HEADER)
    rest: Items[Sequence[object]]
    rest = aiter(rows) if isinstance(rows, AsyncIterable) else binary.iterate(rows)
    misfit: Iterable[Sequence[object]] = ()
    if await _start_two_parts(session, target):
        try:
            await _pour(session, rest, binary.write, buffer)
            rest = ()  # An iterator need not stay exhausted.
        except Misfit as error:
            misfit = error.args
    await _send(session, buffer + BINARY_TRAILER)
    session.pgconn.put_copy_end()
    text.count = before = check(await session.link.collect())[0].command_tuples or 0
    buffer.clear()
    await _pour(session, misfit, text.write, buffer)
    await _pour(session, rest, text.write, buffer)
    await let_ctrl_c_arrive(rows)
    try:
        return before + await _finish(session, buffer, commits)
    except psycopg.Error as error:
        place = (error.diag.context or "").rpartition(f" {target.table.name},")[2]
        if before and (line := re.match(r"\D*(\d+)", place)):
            error.add_note(f"in row {before + int(line[1])}; lines count from row {before + 1}")
        raise


async def _start_two_parts(session: PostgresSession, target: _Target) -> bool:
    """Say if the types still hold under the lock. Binary would pass an int8 off as a float8."""
    table, copy = target.table.quoted, copy_statement(target.table, target.columns)
    fields = ", ".join(f"(NULL::{table}).{quote(column)}" for column in target.columns)
    lock = f"LOCK ONLY {table} IN ROW EXCLUSIVE MODE"
    script = f"{lock}; SELECT {fields}; {copy} (FORMAT binary); {copy}"
    described = (await session.link.execute(script.encode()))[1]
    return [*map(described.ftype, range(described.nfields))] == target.types


@disable_ki_protection  # The source and its dumpers are the user's code, which may block.
async def _pour(
    session: PostgresSession,
    source: Items[T],
    write: Callable[[T, bytearray], None],
    buffer: bytearray,
) -> None:
    if isinstance(source, AsyncIterable):
        async for item in source:
            write(item, buffer)
            if len(buffer) >= _CHUNK:
                await _send(session, buffer)
    else:
        for item in source:
            write(item, buffer)
            if len(buffer) >= _CHUNK:
                await _send(session, buffer)


async def _finish(session: PostgresSession, buffer: bytearray, commits: bool) -> int:
    await _send(session, buffer)
    await trio.lowlevel.checkpoint_if_cancelled()
    session.pgconn.put_copy_end()

    async def answer() -> int:
        results = check(await session.link.collect())
        if results[-1].status in COPYING:
            raise psycopg.ProgrammingError("copy_in takes one COPY statement")
        return results[0].command_tuples or 0

    return await session.await_outcome(answer, commits=commits, interrupt=True)


@enable_ki_protection
async def _send(session: PostgresSession, buffer: bytearray) -> None:
    """libpq's buffer grows without limit unless each piece is flushed."""
    for start in range(0, len(buffer), 2 * _CHUNK):
        session.pgconn.put_copy_data(buffer[start : start + 2 * _CHUNK])
        await session.link.flush()
        await trio.lowlevel.checkpoint()
    buffer.clear()
