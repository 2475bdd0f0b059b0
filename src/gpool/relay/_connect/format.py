"""One table's keys and values, each with its schema.

A value that its column's type cannot hold, such as a `numeric` NaN, must be neither lost nor
changed. Every record has its own schema, so in that one record the column becomes a string,
with the server's text.
"""

import logging
from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from typing import NamedTuple

from ...cdc import Column, Event, SchemaChange
from .._format import Row, RowWriter, TableFormat, key_bytes, to_json, utf8
from . import schemas
from .schemas import Schema
from .types import AS_TEXT, Misfit, Type, connect_type

_log = logging.getLogger("gpool.relay")

_ALL_FIT: frozenset[str] = frozenset()


class _Layout(NamedTuple):
    writer: RowWriter
    opening: str
    """All that comes before the payload."""


def _opening(schema: Schema) -> str:
    return f'{{"schema":{to_json(schema)},"payload":'


class ConnectFormat(TableFormat):
    def __init__(self, prefix: str, event: Event, masked: frozenset[str]) -> None:
        super().__init__(prefix, event, masked)
        self._types = {column.name: connect_type(column) for column in self._shown}
        self._warned: set[str] = set()
        # Each of these takes the names of the columns that are to be strings.
        self._key_layout = lru_cache(16)(partial(self._layout, schemas.key, self._in_key))
        self._value_layout = lru_cache(16)(partial(self._layout, schemas.envelope, self._shown))

    def _type(self, name: str, as_text: frozenset[str]) -> Type:
        return AS_TEXT if name in as_text else self._types[name]

    def _layout(
        self,
        describe: Callable[[str, Mapping[str, Schema]], Schema],
        columns: list[Column],
        as_text: frozenset[str],
    ) -> _Layout:
        types = {column: self._type(column.name, as_text) for column in columns}
        fields = ((c, each.encode, each.placeholder or "null") for c, each in types.items())
        schema = describe(self.topic, {c.name: each.schema for c, each in types.items()})
        return _Layout(RowWriter(fields, len(self.columns)), _opening(schema))

    def _misfits(self, *rows: Row | None) -> frozenset[str]:
        found = set()
        for row in filter(None, rows):
            for name, each in self._types.items():
                try:
                    if (text := row.get(name)) is not None:
                        each.encode(text)
                except Misfit:
                    found.add(name)
        self._warn(found, "a value that its type in Kafka Connect cannot hold")
        return frozenset(found)

    def _unsent(self, row: Row | None) -> frozenset[str]:
        """Name the columns that need a placeholder, and whose types cannot hold one."""
        if row is None or len(row) == len(self.columns):
            return _ALL_FIT
        found = {name for name, each in self._types.items() if not each.placeholder} - row.keys()
        self._warn(found, "a large value that an update left alone")
        return frozenset(found)

    def _warn(self, names: set[str], what: str) -> None:
        for name in sorted(names - self._warned):
            message = "the column %r of %s has %s, so it is a string in the records where it does"
            _log.warning(message, name, self.name, what)
        self._warned |= names

    def _key(self, row: Row) -> tuple[str, str]:
        try:
            writer, opening = self._key_layout(_ALL_FIT)
            return opening, writer.key(row)
        except Misfit:
            writer, opening = self._key_layout(self._misfits(row))
            return opening, writer.key(row)

    def key(self, row: Row) -> bytes | None:
        return key_bytes("{}{}}}".format(*self._key(row))) if self._in_key else None

    def key_in_header(self, row: Row) -> bytes:
        return key_bytes(self._key(row)[1])

    def value(self, before: Row | None, after: Row | None, code: str, rest: str) -> bytes:
        unsent = self._unsent(after)
        try:
            writer, opening = self._value_layout(unsent)
            payload = writer.envelope(before, after, code, rest)
        except Misfit:
            writer, opening = self._value_layout(unsent | self._misfits(before, after))
            payload = writer.envelope(before, after, code, rest)
        return utf8(f"{opening}{payload}}}")

    def schema_change(self, change: SchemaChange, fill: Row | None, rest: str) -> bytes:
        filled = types = None
        if fill is not None:
            as_text = self._misfits(fill)
            filled = self._value_layout(as_text).writer.sent(fill)
            types = {name: self._type(name, as_text).schema for name in self._types if name in fill}
        opening = _opening(schemas.schema_change(self.topic, types))
        return utf8(f"{opening}{self._schema_change(change, filled, rest)}}}")

    @staticmethod
    def message(key: str, value: str) -> tuple[bytes, bytes]:
        return key_bytes(f"{_MESSAGE_KEY}{key}}}"), utf8(f"{_MESSAGE_VALUE}{value}}}")


_MESSAGE_KEY, _MESSAGE_VALUE = _opening(schemas.MESSAGE_KEY), _opening(schemas.MESSAGE_VALUE)
