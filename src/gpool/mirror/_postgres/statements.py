"""The SQL that applies a set of rows to a table. No I/O.

Each column of the set travels as one JSON array of text, which Python writes and the server reads
quickly. Values are cast there by their column's own type, as if they had been typed in.
"""

import json
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from ...postgres._catalog.queries import quote_stored as quote
from .._changes import Key, Row
from .session import listed
from .shapes import Shape

_encode = json.JSONEncoder(ensure_ascii=False, check_circular=False, separators=(",", ":")).encode


class Statement(NamedTuple):
    sql: str
    args: list[str]
    rows: int
    """How many rows it should touch."""


class _Given:
    """The rows that a statement is given, which it knows as `b`."""

    def __init__(self, shape: Shape, rows: int) -> None:
        self._shape = shape
        self._rows = rows
        self._args: list[str] = []

    def add(self, values: Sequence[Any], cast: str) -> str:
        self._args.append(_encode(values))
        return f"b.v{len(self._args)}::{cast}"

    def column(self, name: str, values: Sequence[str | None]) -> str:
        return self.add(values, self._shape.columns[name].cast)

    def matching(self, key: tuple[str, ...], keys: list[Key]) -> str:
        columns = zip(key, zip(*keys, strict=True), strict=True)
        return " AND ".join(_equal(self._shape, n, self.column(n, each)) for n, each in columns)

    def statement(self, before: str, after: str, rows: int | None = None) -> Statement:
        """Return `before`, these rows as an item of FROM, and `after`."""
        numbers = range(1, len(self._args) + 1)
        arrays = ", ".join(f"json_array_elements_text(${n}::json)" for n in numbers)
        given = f"ROWS FROM ({arrays}) b({', '.join(f'v{n}' for n in numbers)})"
        given = given if self._args else f"generate_series(1, {self._rows})"
        return Statement(f"{before} {given} {after}", self._args, rows or self._rows)


def _equal(shape: Shape, name: str, value: str) -> str:
    return f"t.{quote(name)} {shape.columns[name].equals} {value}"


def insert_into(shape: Shape, names: list[str]) -> str:
    columns = f"({listed(names)}) OVERRIDING SYSTEM VALUE" if names else ""
    return f"INSERT INTO {shape.name} {columns}"


def insert(shape: Shape, rows: list[Row]) -> Statement:
    given, names = _Given(shape, len(rows)), shape.written
    values = ", ".join(given.column(name, [row[name] for row in rows]) for name in names)
    return given.statement(f"{insert_into(shape, names)} SELECT {values} FROM", "")


def delete(shape: Shape, key: tuple[str, ...], keys: list[Key]) -> Statement:
    given = _Given(shape, len(keys))
    where = given.matching(key, keys)
    return given.statement(f"DELETE FROM {shape.own_rows} t USING", f"WHERE {where}")


def update(
    shape: Shape, key: tuple[str, ...], pairs: list[tuple[Key, Row]], *, by_moving: bool
) -> Statement:
    """With `by_moving`, all the rows are deleted before any is inserted again.

    That is for values which an UPDATE cannot reach: a unique index is checked row by row, so it
    refuses two rows that swap their values, and an `ALWAYS` identity cannot be updated at all.
    """
    given, keys = _Given(shape, len(pairs)), [old for old, _ in pairs]
    rows, values = [row for _, row in pairs], {}
    where = given.matching(key, keys)
    for name in shape.written:
        column: list[Any] = [row.get(name, False) for row in rows]
        if name in key and column == [old[key.index(name)] for old in keys]:
            continue
        if False in column:  # Some updates have left a large value alone.
            is_sent = given.add([value is not False for value in column], "bool")
            value = given.column(name, [value if value is not False else None for value in column])
            values[name] = f"CASE WHEN {is_sent} THEN {value} ELSE t.{quote(name)} END"
        else:
            values[name] = given.column(name, column)
    if values and not (by_moving or any(shape.columns[name].is_always_identity for name in values)):
        changes = ", ".join(f"{quote(name)} = {value}" for name, value in values.items())
        return given.statement(f"UPDATE {shape.own_rows} t SET {changes} FROM", f"WHERE {where}")
    names = shape.written + shape.extra
    moved = ", ".join(values.get(name, f"t.{quote(name)}") for name in names)
    return given.statement(
        f"WITH gone AS (DELETE FROM {shape.own_rows} t USING",
        f"WHERE {where} RETURNING {moved}) {insert_into(shape, names)} "
        "SELECT * FROM gone WHERE (SELECT count(*) FROM gone) > 0",
    )


def hash_of(values: Sequence[str]) -> str:
    return f"hash_record_extended(ROW({', '.join(values)}), 0)"


def delete_whole_rows(
    shape: Shape, names: tuple[str, ...], rows: list[Key], probe: list[str], is_hashed: bool
) -> Statement:
    """Delete one row for each of `rows`. An index on `probe`, or on its hash, finds candidates.

    Rows are compared as they print. A type's `=` may be missing, as for `json`, or take two values
    for one, as with `1.0` and `1.00`; and a cast to text drops the padding of a `bpchar`.
    """
    counts = Counter(rows)
    given = _Given(shape, len(counts))
    values = {
        name: given.column(name, column)
        for name, column in zip(names, zip(*counts, strict=True), strict=True)
        if not shape.columns[name].is_generated
    }
    number, twins = given.add([*range(len(counts))], "int"), given.add([*counts.values()], "int")
    tests = [f"ROW({listed([*values], 't.')})::text = ROW({', '.join(values.values())})::text"]
    if is_hashed:
        tests.append(
            f"{hash_of([f't.{quote(n)}' for n in probe])} = {hash_of([values[n] for n in probe])}"
        )
    else:
        tests += [_equal(shape, name, values[name]) for name in probe]
    return given.statement(
        f"DELETE FROM {shape.own_rows} d USING (SELECT t.tableoid AS part, t.ctid AS place, "
        f"row_number() OVER (PARTITION BY {number}) <= {twins} AS goes FROM {shape.own_rows} t,",
        f"WHERE {' AND '.join(tests)}) found WHERE found.goes "
        "AND d.tableoid = found.part AND d.ctid = found.place",
        len(rows),
    )
