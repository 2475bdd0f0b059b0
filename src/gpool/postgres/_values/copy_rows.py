"""Rows in COPY's two formats: text, which takes anything, and binary, which is much faster."""

import datetime
import decimal
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, islice
from operator import contains
from typing import Any

import psycopg
from psycopg.adapt import AdaptersMap, PyFormat, Transformer
from psycopg.pq import Format

from .._wire.undocumented import format_row_binary, format_row_text
from . import arguments, casts
from .adapters import is_stock
from .arguments import ExpectedType, check_row
from .converter import Converter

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


class Misfit(Exception):
    """Carries a row that has to go as text."""


class BinaryRows:
    def __init__(self, converter: Converter, types: Sequence[int]) -> None:
        adapters = converter.adapters
        self._allowed = [_stock_classes(adapters, oid) | {type(None)} for oid in types]
        self._last_shape: list[type] = []
        self._vetted = False
        self._transformer = Transformer(converter)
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
    if not is_stock(adapters.get_dumper_by_oid(oid, Format.BINARY)):
        return set()
    return {
        cls for cls in _SAME_IN_BINARY[oid] if is_stock(adapters.get_dumper(cls, PyFormat.TEXT))
    }


class TextRows:
    def __init__(
        self, converter: Converter, columns: Sequence[str], types: Sequence[ExpectedType]
    ) -> None:
        self._converter = converter
        self._transformer = converter.transformer()
        self._columns = columns
        self.count = 0
        # The columns that cannot take every value as it is: where, which values, and how.
        self._converted: list[tuple[int, tuple[type, ...], Callable[[Any], Any]]] = []
        for at, expected in enumerate(types):
            if expected.is_array or expected.is_json or expected.name == "hstore":
                self._converted.append((at, (list, dict), partial(self._as_text, expected)))
            elif cast := casts.BY_TYPE.get(expected.name):
                self._converted.append((at, cast.classes, partial(cast.apply, converter)))

    def _as_text(self, expected: ExpectedType, value: list[Any] | dict[Any, Any]) -> str:
        return str(arguments.dump_container(self._converter, value, expected) or b"", "utf-8")

    def write(self, row: Sequence[Any], buffer: bytearray) -> None:
        self.count += 1
        try:
            if type(row) is not tuple:
                check_row(row)
            if len(row) != len(self._columns):
                raise psycopg.DataError(f"{len(row)} values for {len(self._columns)} columns")
            format_row_text(
                self._convert(row) if self._converted else row, self._transformer, buffer
            )
        except Exception as error:
            error.add_note(f"in row {self.count}{self._find_bad_column(row)}")
            raise

    def _convert(self, row: Sequence[Any]) -> Sequence[Any]:
        for at, classes, convert in self._converted:
            if isinstance(row[at], classes):
                row = list(row)
                row[at] = convert(row[at])
        return row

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
