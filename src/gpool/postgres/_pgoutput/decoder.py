"""Version 1 of the `pgoutput` protocol: bytes in, messages out, no I/O.

Begin and Commit hold nothing but positions, and are read by `sequencer`.

Invariants:

- Any input is decoded or raises `DecodeError`. A length is only ever used to slice.
- Rows are read with the last Relation sent for their table, never with the live catalog.
- A column that was not sent is absent from its row. `None` is always a real NULL.
"""

import struct
from collections.abc import Container
from typing import NamedTuple

from ...cdc import Column, DecodeError, Event, Op
from ...cdc._event import Subject, Values, new_event, rows_of
from .facts import Described, Facts
from .values import ERRORS, Convert, builtin_oid, converter, recoding

# The prefix of gpool's own logical messages, which no stream delivers. It cannot change, since
# earlier releases hide only this one.
PREFIX = "gpool.schema"
WATERMARK = b"gpool-load "  # Loads in chunks begin their messages with this.
OWN_SCHEMA = "gpool_tracking"

_INSERT, _UPDATE, _DELETE = b"IUD"
_NEW, _KEY, _OLD = b"NKO"
_NULL, _UNCHANGED = b"nu"
_DEFAULT_IDENTITY = ord("d")
_OPS = {_INSERT: Op.INSERT, _UPDATE: Op.UPDATE, _DELETE: Op.DELETE}

_uint32 = struct.Struct("!I").unpack_from
_row_head = struct.Struct("!BIBH").unpack_from
_tuple_head = struct.Struct("!BH").unpack_from


class LoneMessage(NamedTuple):
    """A message outside any transaction."""

    end_lsn: int
    event: Event


Rows = tuple[Values | None, Values | None]
Message = Event | list[Event] | LoneMessage | Described | None


# A table, its column names, and the function that types its values. A plain tuple unpacks fastest.
_Relation = tuple[Subject, tuple[str, ...], Convert | None]

# A publication FOR ALL TABLES includes the tables of schema tracking. Their changes are passed
# on as gpool's own messages, which count towards positions and are never delivered.
_OWN_TABLE = Subject(prefix=PREFIX)


class _Fields:
    """Reads the messages that are too rare to be worth unrolling."""

    def __init__(self, data: bytes, at: int, codec: str) -> None:
        self.data = data
        self.at = at
        self._codec = codec

    def numbers(self, layout: str) -> tuple[int, ...]:
        values = struct.unpack_from(layout, self.data, self.at)
        self.at += struct.calcsize(layout)
        return values

    def string(self) -> str:
        start, self.at = self.at, self.data.index(0, self.at) + 1
        return self.data[start : self.at - 1].decode(self._codec, ERRORS)


class Decoder:
    """Decodes the messages of one link, in order. Events come out without a position."""

    def __init__(
        self,
        *,
        typed: bool = False,
        codec: str = "utf-8",
        facts: Facts | None = None,
        loading: Container[int] = (),
    ) -> None:
        """`loading` has the OIDs of the tables for which `as_text` may be called."""
        self._loading = loading
        self._converted: tuple[Event, Rows] | None = None
        self._facts = facts or Facts()
        self._codec = codec
        self._typed = typed
        self._relations: dict[int, _Relation] = {}
        self._base_types: dict[int, int] = {}
        self._names: dict[int, tuple[str, str]] = {}

    def decode(self, data: bytes, at: int = 0) -> Message:
        """Decode the message that runs from `at` to the end of `data`."""
        message: Message
        try:
            if (kind := data[at]) in _OPS:
                _, oid, part, width = _row_head(data, at)
                subject, names, convert = self._relations[oid]
                row, end = _row(data, at + 8, width, names)
                if part == _NEW and kind != _DELETE and convert is None:  # The usual case.
                    message = new_event(_OPS[kind], subject, None, row, end)
                else:
                    message, end = self._change(data, end, kind, part, self._relations[oid], row)
            else:
                fields = _Fields(data, at + 1, self._codec)
                message, end = self._read(kind, fields), fields.at
            if end != len(data):
                raise ValueError("its length is wrong")
        except (LookupError, ValueError, struct.error) as error:
            raise DecodeError(
                f"cannot decode a pgoutput message of kind {data[at : at + 1]!r} and "
                f"{len(data) - at} bytes: {error!r}"
            ) from None
        return message

    def _read(self, kind: int, fields: _Fields) -> Message:
        match chr(kind):
            case "R":
                return self._relation(fields)
            case "T":
                return self._truncate(fields)
            case "M":
                return self._message(fields)
            case "Y":
                self._type(fields)
            case "O" | "A":  # Origin, and Stream Abort, which 18 sends after a large rollback.
                fields.at = len(fields.data)
            case _:
                raise KeyError(kind)
        return None

    def rename(self, oid: int, schema: str, table: str) -> None:
        """Use this name from now on. After a schema's rename, the server may use the old one."""
        self._names[oid] = schema, table
        if oid in self._relations:
            subject, names, convert = self._relations[oid]
            self._relations[oid] = subject._replace(schema=schema, table=table), names, convert

    def _change(
        self, data: bytes, at: int, kind: int, part: int, relation: _Relation, row: Values
    ) -> tuple[Event, int]:
        """Go on from a change's first row, which ends at `at`."""
        subject, names, convert = relation
        if subject is _OWN_TABLE:
            return new_event(Op.MESSAGE, subject), len(data)
        old = new = None
        if part == _NEW and kind != _DELETE:
            new = row
        elif part not in (_KEY, _OLD) or kind == _INSERT:
            raise ValueError("it has the wrong kind of row")
        else:
            # No key column can be NULL, so in a key row each one is a placeholder.
            old = row if part == _OLD else {k: v for k, v in row.items() if v is not None}
            if kind == _UPDATE:
                new, at = _updated_row(data, at, names, old)
                if part == _KEY and old.items() <= new.items():
                    old = None  # The key is as it was, and came only because it is TOASTed.
        if convert is None:
            return new_event(_OPS[kind], subject, old, new, len(data)), at
        text = (old and old.copy(), new and new.copy()) if subject.oid in self._loading else None
        for values in (old, new):
            if values:
                convert(values)
        event = new_event(_OPS[kind], subject, old, new, len(data))
        self._converted = text and (event, text)
        return event, at

    def as_text(self, event: Event) -> Rows:
        """Return the latest change's old and new rows as the server sent them."""
        if self._converted is not None and self._converted[0] is event:
            return self._converted[1]
        return rows_of(event)

    def _relation(self, fields: _Fields) -> Described | None:
        [oid] = fields.numbers("!I")
        sent_name = fields.string() or "pg_catalog", fields.string()
        schema, table = self._names.get(oid, sent_name)
        columns = []
        identity, width = fields.numbers("!BH")
        for _ in range(width):
            [flags], name = fields.numbers("!B"), fields.string()
            type_oid, modifier = fields.numbers("!Ii")
            base = self._base_types.get(type_oid, 0)
            columns.append(Column(name, type_oid, modifier, bool(flags & 1), base_type_oid=base))
        names = tuple(column.name for column in columns)
        if schema == OWN_SCHEMA:  # Having a converter sends its rows through `_change`.
            self._relations[oid] = _OWN_TABLE, names, converter(())
            return None
        types = [(c.name, c.base_type_oid or c.type_oid) for c in columns]
        has_key = identity == _DEFAULT_IDENTITY and any(column.is_key for column in columns)
        described = Described(oid, sent_name, tuple(columns), has_key)
        self._relations[oid] = (
            Subject(schema, table, self._facts.complete(described), oid=oid),
            names,
            recoding(self._codec, converter(types) if self._typed else None),
        )
        return described

    def _type(self, fields: _Fields) -> None:
        # For a domain, the OID is its own and the name is its base type's.
        [oid], schema, name = fields.numbers("!I"), fields.string(), fields.string()
        self._base_types[oid] = (not schema and builtin_oid(name)) or 0

    def _truncate(self, fields: _Fields) -> list[Event]:
        [count] = fields.numbers("!Ix")
        subjects = [self._relations[fields.numbers("!I")[0]][0] for _ in range(count)]
        together = tuple((subject.schema, subject.table) for subject in subjects)
        return [new_event(Op.TRUNCATE, s._replace(truncated_with=together)) for s in subjects]

    def _message(self, fields: _Fields) -> Event | LoneMessage:
        (flags, lsn), prefix = fields.numbers("!BQ"), fields.string()
        [length] = fields.numbers("!I")
        content = fields.data[fields.at : fields.at + length]
        fields.at += length
        event = new_event(Op.MESSAGE, Subject(prefix=prefix, content=content), size=length)
        return event if flags & 1 else LoneMessage(lsn, event)


def _row(data: bytes, at: int, width: int, names: tuple[str, ...]) -> tuple[Values, int]:
    if width != len(names):
        raise ValueError("its row does not match its table")
    row: Values = {}
    short = len(data) - at <= 260  # If so, each length fits in its last byte.
    for name in names:
        if data[at] == 116:  # The letter "t": a value in text form.
            start = at + 5
            at = start + (data[at + 4] if short else _uint32(data, at + 1)[0])
            try:
                row[name] = data[start:at].decode()
            except UnicodeDecodeError:  # Naming the handler each time costs a tenth of a row.
                row[name] = data[start:at].decode("utf-8", ERRORS)
            continue
        if (kind := data[at]) == _NULL:
            row[name] = None
        elif kind != _UNCHANGED:
            raise ValueError("a value is of no known kind")
        at += 1
    return row, at


def _updated_row(data: bytes, at: int, names: tuple[str, ...], old: Values) -> tuple[Values, int]:
    part, width = _tuple_head(data, at)
    if part != _NEW:
        raise ValueError("it has no new row")
    new, at = _row(data, at + 3, width, names)
    if len(new) < width:  # An unchanged value is never NULL, so only a real one is carried over.
        known = {name: value for name, value in old.items() if value is not None} | new
        new = {name: known[name] for name in names if name in known}
    return new, at
