"""Rows on their way into DuckDB, and finding the value that does not fit. No I/O of its own.

Binding values one by one takes a hundred times as long as binding one long string and letting
DuckDB split it. So a set of rows travels as the one parameter of a query.
"""

import json
import re
from collections.abc import Sequence
from typing import NamedTuple

from ...postgres._pgoutput.values import split_copy_line
from .._changes import Key
from .._errors import MirrorError
from .._table import Field, Table
from . import values
from .session import Session
from .shapes import Shape, without_enum
from .types import TEXT, types_option

_FROM_JSON = """SELECT unnest(from_json($1, '[["varchar"]]')) AS f"""
_FROM_COPY = "SELECT string_split(unnest(string_split($1, chr(10))), chr(9)) AS f"
_COPY_ESCAPES = {"b": 8, "t": 9, "n": 10, "v": 11, "f": 12, "r": 13}
_MOST_DIGITS = 38


class Incoming(NamedTuple):
    """Rows of text. `query` gives a column for each of `names`, called t0, t1 and so on."""

    names: Sequence[str]
    query: str
    parameter: str

    def typed(self, shape: Shape) -> str:
        """Return a query that gives the rows in the table's types, as v0, v1 and so on."""
        fields = {field.name: field for field in shape.table.fields}
        columns = []
        for at, name in enumerate(self.names):
            type_ = without_enum(shape.type_of(name))
            columns.append(f"{values.exactly(f't{at}', fields[name].type, type_)} AS v{at}")
        return f"SELECT {', '.join(columns) or 'NULL'} FROM ({self.query})"

    def find_misfit(self, session: Session, shape: Shape) -> MirrorError | None:
        fields = {field.name: field for field in shape.table.fields}
        for at, name in enumerate(self.names):
            type_ = without_enum(shape.type_of(name))
            attempt = values.attempt(f"t{at}", fields[name].type, type_)
            sql = f"FROM ({self.query}) WHERE t{at} IS NOT NULL AND {attempt} IS NULL LIMIT 1"
            for row in session.fetch(sql, self.parameter):
                where = _describe(shape.table, self.names, row)
                return misfit_error(shape.copy, fields[name], type_, row[at], where)
        return None


def from_rows(shape: Shape, names: Sequence[str], rows: Sequence[Key]) -> Incoming:
    text = json.dumps(rows, ensure_ascii=False, check_circular=False, separators=(",", ":"))
    if not text.isascii() and _has_stray_bytes(text):
        row = next(row for row in rows if _has_stray_bytes("".join(filter(None, row))))
        name = next(n for n, value in zip(names, row, strict=True) if _has_stray_bytes(value or ""))
        raise MirrorError(
            f"the column {name!r} of {shape.copy} has a value that is not valid UTF-8, in "
            f"{_describe(shape.table, names, row)}. DuckDB holds no such text: mend it at the "
            "source, and call `gpool.mirror.start_over`"
        )
    columns = ", ".join(f"f[{at + 1}] AS t{at}" for at in range(len(names)))
    return Incoming(names, f"SELECT {columns or 'NULL'} FROM ({_FROM_JSON})", text)


def from_copy(shape: Shape, lines: bytes) -> Incoming:
    """`lines` are in COPY's text format. They never become Python's objects."""
    names = shape.table.names
    try:
        text = str(memoryview(lines)[:-1], "utf-8")
    except UnicodeDecodeError:
        rows = [tuple(split_copy_line(line + b"\n")) for line in lines.split(b"\n")[:-1]]
        return from_rows(shape, names, rows)
    escapes = (
        [each for each in ["\\", *_COPY_ESCAPES] if f"\\{each}" in text] if "\\" in text else []
    )
    columns = (f"{_unescaped(f'f[{at + 1}]', escapes)} AS t{at}" for at in range(len(names)))
    return Incoming(names, f"SELECT {', '.join(columns) or 'NULL'} FROM ({_FROM_COPY})", text)


def _unescaped(field: str, escapes: list[str]) -> str:
    text = field
    if escapes:
        # No text of PostgreSQL's has a NUL, so that can stand for a backslash meanwhile.
        text = rf"replace({text}, '\\', chr(0))"
        for letter in _COPY_ESCAPES.keys() & escapes:
            text = rf"replace({text}, '\{letter}', chr({_COPY_ESCAPES[letter]}))"
        text = rf"replace({text}, chr(0), '\')"
    return rf"CASE WHEN encode({field}) <> encode('\N') THEN {text} END"


def _has_stray_bytes(text: str) -> bool:
    """A database in SQL_ASCII can have them. The stream makes a surrogate of each."""
    return re.search("[\udc80-\udcff]", text) is not None


def _describe(table: Table, names: Sequence[str], row: Sequence[str | None]) -> str:
    found = dict(zip(names, row, strict=True))
    key = [name for name in table.identity or table.primary_key if name in found] or names
    return "the row with " + ", ".join(f"{name} = {found[name]!r:.80}" for name in key)


def misfit_error(table: Table, field: Field, type_: str, value: str, where: str) -> MirrorError:
    holder = TEXT
    if type_.startswith("DECIMAL") and (number := re.fullmatch(r"-?(\d+)(?:\.(\d+))?", value)):
        scale = max(len(number[2] or ""), int(type_.rpartition(",")[2].rstrip(")")))
        if len(number[1]) + scale <= _MOST_DIGITS:
            holder = f"DECIMAL({_MOST_DIGITS},{scale})"
    return MirrorError(
        f"the column {field.name!r} of {table} is {type_} in DuckDB, which cannot hold the value "
        f"{value!r:.80} of {where}. To hold it, give open_duckdb "
        f"{types_option(table, field.name, holder)}, and run the mirror again"
    )
