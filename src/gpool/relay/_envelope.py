"""From events to records in Debezium's JSON envelope, with schemas off. No I/O.

The JSON is put together as text, from pieces that are worked out once for each table. An event
gives the same number of records whenever it is read, which resuming inside one relies on.
"""

import base64
import json
import re
import time
from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from importlib.metadata import PackageNotFoundError, version
from json.encoder import encode_basestring as string

from ..cdc import Column, Event, Op, SchemaChange
from ._sink import SinkRecord
from ._topics import table_topic
from ._values import encoder, placeholder

Row = Mapping[str, str | None]

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)
_MOST_TABLES = 10_000  # Tables can come and go for ever, so the cache has a limit.
_DIFFERS_IN_JAVA = re.compile(r"\\\\|\\u....|[\U00010000-\U0010ffff]")


def _utf8(text: str) -> bytes:
    # A byte that was no character in the database is a surrogate by now, and JSON can escape it.
    return text.encode("utf-8", "backslashreplace")


def _key_bytes(text: str) -> bytes:
    """Escape a key just as Debezium does, since its bytes choose the partition."""

    def as_java(found: re.Match[str]) -> str:
        escaped = found[0] if found[0].isascii() else json.dumps(found[0])[1:-1]
        return escaped.upper().replace("U", "u")

    plain = text.isascii() and "\\" not in text
    return _utf8(text if plain else _DIFFERS_IN_JAVA.sub(as_java, text))


def _key_columns(columns: tuple[Column, ...]) -> list[Column]:
    """Choose columns that every change of a row carries, so that all go to one partition."""
    primary = [column for column in columns if column.in_primary_key]
    identity = [column for column in columns if column.is_key]
    if not identity or (primary and all(column.is_key for column in primary)):
        return primary
    # The identity is another index, and a delete has nothing else. A whole row is no key, though.
    return identity if len(identity) < len(columns) else []


class _Table:
    def __init__(self, prefix: str, event: Event) -> None:
        self.columns = event.columns
        self.topic = table_topic(prefix, event.schema, event.table)
        self.name = f"{event.schema}.{event.table}"
        self.source = f'"schema":{string(event.schema)},"table":{string(event.table)}'
        self._fields = [(c.name, f"{string(c.name)}:", encoder(c)) for c in self.columns]
        self._placeholders = {column.name: placeholder(column) for column in self.columns}
        key = {column.name for column in _key_columns(self.columns)}
        self._key_fields = [field for field in self._fields if field[0] in key]

    def old(self, row: Row | None) -> str:
        """Write the columns that were sent, and no others."""
        if row is None:
            return "null"
        parts = [
            label + ("null" if (text := row[name]) is None else encode(text))
            for name, label, encode in self._fields
            if name in row
        ]
        return f"{{{','.join(parts)}}}"

    def new(self, row: Row) -> str:
        """Write every column, with a placeholder for each that was not sent."""
        if len(row) == len(self._fields):
            return self.old(row)
        absent = [
            label + self._placeholders[name] for name, label, _ in self._fields if name not in row
        ]
        sent = [self.old(row)[1:-1]] if row else []
        return f"{{{','.join(sent + absent)}}}"

    def key(self, row: Row) -> bytes | None:
        if not self._key_fields:
            return None
        parts = [
            label + (self._placeholders[name] if (text := row.get(name)) is None else encode(text))
            for name, label, encode in self._key_fields
        ]
        return _key_bytes(f"{{{','.join(parts)}}}")


class Envelopes:
    def __init__(self, prefix: str, database: str) -> None:
        self._prefix = prefix
        self._tables: dict[tuple[str, str], _Table] = {}
        self._origin = f'"version":"gpool-{_version()}","connector":"postgresql","name":"{prefix}"'
        self._origin += f',"db":{string(database)}'
        self._xid: int | None = None
        self._transaction = ""  # The fields that all the events of `_xid` share.
        self.begin_batch()

    def begin_batch(self) -> None:
        """Read the clock, for the records that follow."""
        self._now, self._xid = _times(time.time_ns()), None

    def records(self, event: Event) -> list[SinkRecord]:
        """Return the records of an event whose values are text. Some marks have none."""
        op = event.op
        if op is Op.MESSAGE:
            return [self._message(event)]
        if not event.table:
            return []
        table = self._table(event)
        before, after = event.before, event.after
        if after is None and before is None:
            return self._mark(event, table)
        rest = self._rest(event, table.source)
        old_key = None if before is None else table.key(before)
        if after is None:
            return self._delete(table, old_key, table.old(before), rest)
        key = table.key(after)
        if before is None or old_key == key:
            code = "c" if op is Op.INSERT else "u" if op is Op.UPDATE else "r"
            value = _value(table.old(before), table.new(after), code, rest)
            return [SinkRecord(table.topic, key, value, table.name)]
        # The two keys may belong to different partitions, so each gets a record of its own.
        delete, tombstone = self._delete(table, old_key, table.old(before), rest)
        create = SinkRecord(
            table.topic, key, _value("null", table.new(after), "c", rest), table.name
        )
        moved_to = (("__debezium.newkey", key or b""),)
        return [
            delete._replace(headers=moved_to),
            tombstone._replace(headers=moved_to),
            create._replace(headers=(("__debezium.oldkey", old_key or b""),)),
        ]

    def _table(self, event: Event) -> _Table:
        name = event.schema, event.table
        table = self._tables.get(name)
        if table is None or table.columns is not event.columns:
            if len(self._tables) >= _MOST_TABLES:
                self._tables.clear()
            table = self._tables[name] = _Table(self._prefix, event)
        return table

    def _delete(self, table: _Table, key: bytes | None, before: str, rest: str) -> list[SinkRecord]:
        delete = SinkRecord(table.topic, key, _value(before, "null", "d", rest), table.name)
        return [delete] if key is None else [delete, delete._replace(value=None)]

    def _mark(self, event: Event, table: _Table) -> list[SinkRecord]:
        """A load begins with a truncate, since every consumer knows to drop its rows at one."""
        code, rest, topics = "t", self._rest(event, table.source), [table.topic]
        if (change := event.change) is not None:
            code, rest = "s", f"{rest},{_describe(change, event.columns)}"
            if change.previous not in (None, (event.schema, event.table)):
                topics.insert(0, table_topic(self._prefix, *change.previous))
        value = _value("null", "null", code, rest)
        return [SinkRecord(topic, None, value, table.name, everywhere=True) for topic in topics]

    def _message(self, event: Event) -> SinkRecord:
        prefix = f'"prefix":{string(event.prefix or "")}'
        content = base64.b64encode(event.content or b"").decode()
        rest = self._rest(event, '"schema":"","table":""')
        value = f'{{"op":"m",{rest},"message":{{{prefix},"content":"{content}"}}}}'
        key = _key_bytes(f"{{{prefix}}}")
        return SinkRecord(f"{self._prefix}.message", key, _utf8(value), "a message")

    def _rest(self, event: Event, table: str) -> str:
        """Write the fields that say where and when the event is from."""
        xid = event.xid
        if xid is None or xid != self._xid:
            self._xid, self._transaction = xid, self._describe_transaction(event)
        if xid is None and event.op is not Op.MESSAGE:
            # It is part of a load. Its position is the one from before that, and says nothing.
            place = '"snapshot":"true","sequence":null,"lsn":null'
        else:
            position = event.position
            lsn = int.__repr__(position.lsn)
            sequence = f'"[\\"{lsn}\\",\\"{position.index}\\"]"'
            place = f'"snapshot":"false","sequence":{sequence},"lsn":{lsn}'
        return f'"source":{{{self._transaction},{table},{place}}},"transaction":null,{self._now}'

    def _describe_transaction(self, event: Event) -> str:
        committed, xid = event.commit_time, event.xid
        times = self._now
        if committed is not None:
            times = _times((committed - _EPOCH) // _MICROSECOND * 1000)
        return f'{self._origin},{times},"txId":{"null" if xid is None else xid},"xmin":null'


def _times(nanoseconds: int) -> str:
    return f'"ts_ms":{nanoseconds // 10**6},"ts_us":{nanoseconds // 1000},"ts_ns":{nanoseconds}'


def _describe(change: SchemaChange, columns: tuple[Column, ...]) -> str:
    """Write a schema change. Brokers keep these, so each field is named here, not derived."""
    previous = change.previous and {"schema": change.previous[0], "table": change.previous[1]}
    key = _key_columns(columns)
    fields = {
        "change": {
            "previous": previous,
            "dropped": change.dropped,
            "dropped_columns": change.dropped_columns,
            "renamed_columns": dict(change.renamed_columns),
            "added_columns": change.added_columns,
            "retyped_columns": change.retyped_columns,
        },
        "columns": [{"name": c.name, "type": c.type_name, "in_key": c in key} for c in columns],
    }
    return json.dumps(fields, ensure_ascii=False, separators=(",", ":"))[1:-1]


def _value(before: str, after: str, code: str, rest: str) -> bytes:
    return _utf8(f'{{"before":{before},"after":{after},"op":"{code}",{rest}}}')


def _version() -> str:
    try:
        return version("gpool")
    except PackageNotFoundError:  # It has been copied into a program, or frozen with one.
        return "unknown"
