"""COPY FROM STDIN: `copy_from` and `copy_in`. One statement, so all of it counts or none."""

from collections.abc import AsyncIterable, Callable, Iterable, Sequence
from typing import Any, TypeVar

import psycopg
import trio
from psycopg.adapt import PyFormat

from ..._errors import InvalidConfigError
from .._sql import oneshot
from .._sql.names import TableName, quote
from .._wire.link import COPY_IN, check
from .._wire.undocumented import format_row_text
from . import containers
from .outcome import await_outcome
from .pipeline import check_row
from .session import Session

T = TypeVar("T")
Source = Iterable[T] | AsyncIterable[T]

_CHUNK = 65536

# Finds nothing rather than failing, which would take a transaction with it.
_COLUMNS = """
SELECT a.attname, a.atttypid FROM pg_catalog.pg_class c
LEFT JOIN pg_catalog.pg_attribute a ON a.attrelid = c.oid AND a.attnum > 0 AND NOT a.attisdropped
WHERE c.oid = pg_catalog.to_regclass($1)
"""


def copy_statement(table: TableName, columns: Sequence[str]) -> str:
    if isinstance(columns, str) or not columns:
        raise InvalidConfigError(f"columns must be a list of one or more names, not {columns!r}")
    quoted = ", ".join(quote(column, "column name") for column in columns)
    return f"COPY {table.quoted} ({quoted}) FROM STDIN"


async def copy_from(
    session: Session,
    sql: str,
    table: TableName,
    columns: Sequence[str],
    rows: Source[Sequence[object]],
) -> int:
    types = await _column_types(session, table, columns)
    await containers.learn(session, types)
    return await _copy(session, sql, rows, _RowWriter(session, columns, types).write)


async def copy_in(session: Session, sql: str, chunks: Source[bytes]) -> int:
    if isinstance(chunks, bytes | bytearray | memoryview):
        chunks = [bytes(chunks)]
    return await _copy(session, sql, chunks, _write_bytes)


def _write_bytes(chunk: bytes, buffer: bytearray) -> None:
    if isinstance(chunk, str | int):
        raise TypeError("copy_in takes chunks of bytes: open the file in binary mode, with 'rb'")
    buffer += chunk


async def _column_types(session: Session, table: TableName, columns: Sequence[str]) -> list[int]:
    types = dict(await oneshot.fetch(session.link, _COLUMNS, table.quoted))
    if not types:
        hint = await oneshot.suggest_table(session.link, table)
        raise psycopg.errors.UndefinedTable(f"table {table.quoted} does not exist. {hint}".strip())
    for column in columns:
        if column not in types:
            close = [name for name in types if name and name.lower() == column.lower()]
            hint = f"; names are taken exactly, so did you mean {close[0]!r}?" if close else ""
            raise psycopg.errors.UndefinedColumn(f"{table.quoted} has no column {column!r}{hint}")
    return [types[column] for column in columns]


class _RowWriter:
    def __init__(self, session: Session, columns: Sequence[str], types: list[int]) -> None:
        self._transformer = session.converter.transformer()
        self._columns = columns
        self._count = 0
        expectations = [session.expectations[oid] for oid in types]
        self._containers = [
            (at, expected)
            for at, expected in enumerate(expectations)
            if expected.is_array or expected.is_json or expected.name == "hstore"
        ]

    def write(self, row: Sequence[Any], buffer: bytearray) -> None:
        self._count += 1
        try:
            if type(row) is not tuple:
                check_row(row)
            if len(row) != len(self._columns):
                raise psycopg.DataError(f"{len(row)} values for {len(self._columns)} columns")
            format_row_text(
                self._convert(row) if self._containers else row, self._transformer, buffer
            )
        except Exception as error:
            error.add_note(f"in row {self._count}{self._find_bad_column(row)}")
            raise

    def _convert(self, row: Sequence[Any]) -> list[Any]:
        values = list(row)
        for at, expected in self._containers:
            if isinstance(values[at], list | dict):
                values[at] = str(
                    containers.dump(self._transformer, values[at], expected) or b"", "utf-8"
                )
        return values

    def _find_bad_column(self, row: Sequence[Any]) -> str:
        if not isinstance(row, tuple | list) or len(row) != len(self._columns):
            return ""
        for at, column in enumerate(self._columns):
            alone = [value if other == at else None for other, value in enumerate(row)]
            try:
                self._transformer.dump_sequence(self._convert(alone), [PyFormat.TEXT] * len(row))
            except Exception:
                return f", column {column!r}"
        return ""


async def _copy(
    session: Session, sql: str, source: Source[T], write: Callable[[T, bytearray], None]
) -> int:
    commits = not session.in_transaction
    if (await session.run_script(session.encode(sql))).status != COPY_IN:
        raise psycopg.ProgrammingError("copy_in needs a statement of the form COPY ... FROM STDIN")
    buffer = bytearray()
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
    await _send(session, buffer)
    await trio.lowlevel.checkpoint_if_cancelled()
    session.pgconn.put_copy_end()

    async def answer() -> int:
        return check(await session.link.collect())[0].command_tuples or 0

    return await await_outcome(session, answer, commits=commits, interrupt=True)


async def _send(session: Session, buffer: bytearray) -> None:
    """libpq's buffer grows without limit unless each piece is flushed."""
    for start in range(0, len(buffer), 2 * _CHUNK):
        session.pgconn.put_copy_data(buffer[start : start + 2 * _CHUNK])
        await session.link.flush()
        await trio.lowlevel.checkpoint()
    buffer.clear()
