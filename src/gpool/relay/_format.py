"""How one table's keys and values are written, with schemas off. No I/O.

The JSON is put together as text, from pieces that are worked out once for each table.
"""

import json
import re
from collections.abc import Iterable, Mapping
from json.encoder import encode_basestring as string
from typing import Any

from ..cdc import Column, Event, SchemaChange
from ._topics import table_topic
from ._values import Encode, encoder, placeholder

Row = Mapping[str, str | None]

_DIFFERS_IN_JAVA = re.compile(r"\\\\|\\u....|[\U00010000-\U0010ffff]")


def to_json(data: Any) -> str:
    return _ENCODER.encode(data)


_ENCODER = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":"))


def utf8(text: str) -> bytes:
    # A byte that was no character in the database is a surrogate by now, and JSON can escape it.
    return text.encode("utf-8", "backslashreplace")


def key_bytes(text: str) -> bytes:
    """Escape a key just as Debezium does, since its bytes choose the partition."""

    def as_java(found: re.Match[str]) -> str:
        escaped = found[0] if found[0].isascii() else json.dumps(found[0])[1:-1]
        return escaped.upper().replace("U", "u")

    plain = text.isascii() and "\\" not in text
    return utf8(text if plain else _DIFFERS_IN_JAVA.sub(as_java, text))


def key_columns(columns: tuple[Column, ...]) -> list[Column]:
    """Choose columns that every change of a row carries, so that all go to one partition."""
    primary = [column for column in columns if column.in_primary_key]
    identity = [column for column in columns if column.is_key]
    if not identity or (primary and all(column.is_key for column in primary)):
        return primary
    # The identity is another index, and a delete has nothing else. A whole row is no key, though.
    return identity if len(identity) < len(columns) else []


class RowWriter:
    """Writes some columns of a row as a JSON object, and passes over the others."""

    def __init__(self, fields: Iterable[tuple[Column, Encode, str]], width: int) -> None:
        """Each field has its encoder and its placeholder. A whole row has `width` columns."""
        self._fields: list[tuple[str, str, Encode]] = []
        self._placeholders: dict[str, str] = {}
        self._width = width
        for column, encode, stand_in in fields:
            label = f"{string(column.name)}:"
            self._fields.append((column.name, label, encode))
            self._placeholders[column.name] = label + stand_in

    def sent(self, row: Row) -> str:
        """Write the columns that were sent, and no others."""
        parts = [
            label + ("null" if (text := row[name]) is None else encode(text))
            for name, label, encode in self._fields
            if name in row
        ]
        return f"{{{','.join(parts)}}}"

    def _padded(self, row: Row) -> str:
        """Write every column, with a placeholder for each that was not sent."""
        absent = [field for name, field in self._placeholders.items() if name not in row]
        return f"{{{','.join(filter(None, [self.sent(row)[1:-1], *absent]))}}}"

    def key(self, row: Row) -> str:
        parts = [
            self._placeholders[name] if (text := row.get(name)) is None else label + encode(text)
            for name, label, encode in self._fields
        ]
        return f"{{{','.join(parts)}}}"

    def envelope(self, before: Row | None, after: Row | None, code: str, rest: str) -> str:
        old = "null" if before is None else self.sent(before)
        new = "null"
        if after is not None:
            new = self.sent(after) if len(after) == self._width else self._padded(after)
        return f'{{"before":{old},"after":{new},"op":"{code}",{rest}}}'


class TableFormat:
    """`rest` is always the envelope's fields from `source` on, as JSON without the braces."""

    def __init__(self, prefix: str, event: Event, masked: frozenset[str]) -> None:
        self.columns = event.columns
        self.topic = table_topic(prefix, event.schema, event.table)
        self.name = f"{event.schema}.{event.table}"
        self.source = f'"schema":{string(event.schema)},"table":{string(event.table)}'
        self._masked = masked
        self._shown = [column for column in self.columns if column.name not in masked]
        self._in_key = key_columns(self.columns)
        self._row_writer = self._writer(self._shown)
        self._key_writer = self._writer(self._in_key)

    def _writer(self, columns: list[Column]) -> RowWriter:
        return RowWriter(((c, encoder(c), placeholder(c)) for c in columns), len(self.columns))

    def key(self, row: Row) -> bytes | None:
        return key_bytes(self._key_writer.key(row)) if self._in_key else None

    def key_in_header(self, row: Row) -> bytes:
        return key_bytes(self._key_writer.key(row))

    def value(self, before: Row | None, after: Row | None, code: str, rest: str) -> bytes:
        return utf8(self._row_writer.envelope(before, after, code, rest))

    def schema_change(self, change: SchemaChange, fill: Row | None, rest: str) -> bytes:
        filled = None if fill is None else self._row_writer.sent(fill)
        return utf8(self._schema_change(change, filled, rest))

    def _schema_change(self, change: SchemaChange, fill: str | None, rest: str) -> str:
        """Brokers keep these records, so each field is named here, and not derived."""

        def shown(names: Iterable[str]) -> list[str]:
            return [name for name in names if name not in self._masked]

        previous = change.previous and {"schema": change.previous[0], "table": change.previous[1]}
        renamed = change.renamed_columns.items()
        fields = {
            "previous": previous,
            "dropped": change.dropped,
            "dropped_columns": shown(change.dropped_columns),
            "renamed_columns": {old: new for old, new in renamed if new not in self._masked},
            "added_columns": shown(change.added_columns),
            "retyped_columns": shown(change.retyped_columns),
        }
        told = to_json(fields) if fill is None else f'{to_json(fields)[:-1]},"fill":{fill}}}'
        columns = [
            {"name": c.name, "type": c.type_name, "in_key": c in self._in_key} for c in self._shown
        ]
        rest += f',"change":{told},"columns":{to_json(columns)}'
        return self._row_writer.envelope(None, None, "s", rest)

    @staticmethod
    def message(key: str, value: str) -> tuple[bytes, bytes]:
        """Finish the key and the value of a logical message."""
        return key_bytes(key), utf8(value)
