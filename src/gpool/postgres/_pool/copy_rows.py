"""Rows in COPY's two formats: text, which takes anything, and binary, which is much faster."""

import datetime
import decimal
import uuid
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from operator import contains
from typing import Any

import psycopg
from psycopg.adapt import AdaptersMap, PyFormat, Transformer
from psycopg.pq import Format

from .._wire.undocumented import format_row_binary, format_row_text
from . import containers
from .pipeline import check_row
from .session import Session

BINARY_HEADER = b"PGCOPY\n\xff\r\n\0" + bytes(8)
BINARY_TRAILER = b"\xff\xff"

# For each type of column, the values that are stored the same from either format.
_CLASSES: dict[str, list[type]] = {
    "int2 int4 int8": [int],
    "float8": [float, int],
    "numeric": [decimal.Decimal],
    "bool": [bool],
    "text varchar": [str],
    "bytea": [bytes],
    "uuid": [uuid.UUID],
    "date": [datetime.date],
    "timestamp timestamptz": [datetime.datetime],
}
_SAME_IN_BINARY = {
    psycopg.postgres.types[name].oid: classes
    for names, classes in _CLASSES.items()
    for name in names.split()
}
_STOCK = ("psycopg.", "psycopg_", "gpool.")


class Misfit(Exception):
    """Carries a row that has to go as text."""


class BinaryRows:
    def __init__(self, session: Session, types: Sequence[int]) -> None:
        adapters = session.converter.adapters
        self._allowed = [_stock_classes(adapters, oid) | {type(None)} for oid in types]
        self._last_shape: list[type] = []
        self._vetted = False
        self._transformer = Transformer(session.converter)
        self._transformer.set_dumper_types(types, Format.BINARY)

    @staticmethod
    def suit(types: Sequence[int]) -> bool:
        return all(oid in _SAME_IN_BINARY for oid in types)

    def iterate(self, rows: Iterable[Sequence[Any]]) -> Iterator[Sequence[Any]]:
        """Iterate for `write`. Rows already in memory are vetted by column, which is faster."""
        if type(rows) not in (list, tuple):
            return iter(rows)
        return chain.from_iterable(self._vet_in_parts(iter(rows)))

    def _vet_in_parts(self, rows: Iterator[Sequence[Any]]) -> Iterator[list[Sequence[Any]]]:
        while part := list(islice(rows, 256)):
            self._vetted = (
                {*map(type, part)} == {tuple}  # A list could change before it is written.
                and {*map(len, part)} == {len(self._allowed)}
                and all(
                    allowed.issuperset(map(type, column))
                    for allowed, column in zip(self._allowed, zip(*part, strict=True), strict=True)
                )
            )
            yield part

    def write(self, row: Sequence[Any], buffer: bytearray) -> None:
        if not self._vetted:  # A binary dumper takes its value on trust: it would store True as 1.
            if type(row) is not tuple and not isinstance(row, list | tuple):
                raise Misfit(row)
            if (shape := [*map(type, row)]) != self._last_shape or not shape:
                if len(shape) != len(self._allowed) or not all(map(contains, self._allowed, shape)):
                    raise Misfit(row)
                self._last_shape = shape
        size = len(buffer)
        try:
            format_row_binary(row, self._transformer, buffer)
        except Exception:  # Out of range, say, or naive. Text gets the server's own verdict.
            del buffer[size:]
            raise Misfit(row) from None


def _stock_classes(adapters: AdaptersMap, oid: int) -> set[type]:
    """Leave out what the program has given dumpers of its own."""
    if not adapters.get_dumper_by_oid(oid, Format.BINARY).__module__.startswith(_STOCK):
        return set()
    return {
        cls
        for cls in _SAME_IN_BINARY[oid]
        if adapters.get_dumper(cls, PyFormat.TEXT).__module__.startswith(_STOCK)
    }


class TextRows:
    def __init__(self, session: Session, columns: Sequence[str], types: Sequence[int]) -> None:
        self._transformer = session.converter.transformer()
        self._columns = columns
        self.count = 0
        expectations = [session.expectations[oid] for oid in types]
        self._containers = [
            (at, expected)
            for at, expected in enumerate(expectations)
            if expected.is_array or expected.is_json or expected.name == "hstore"
        ]

    def write(self, row: Sequence[Any], buffer: bytearray) -> None:
        self.count += 1
        try:
            if type(row) is not tuple:
                check_row(row)
            if len(row) != len(self._columns):
                raise psycopg.DataError(f"{len(row)} values for {len(self._columns)} columns")
            format_row_text(
                self._convert(row) if self._containers else row, self._transformer, buffer
            )
        except Exception as error:
            error.add_note(f"in row {self.count}{self._find_bad_column(row)}")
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
