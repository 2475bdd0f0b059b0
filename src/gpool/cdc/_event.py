"""One change. What events share is kept once, and the rest is worked out when asked for."""

import enum
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple

from .._api.errors import InvalidConfigError
from ._checkpoint import Checkpoint, Stamp
from ._json import plain
from ._position import LSN, NOWHERE, At, Position

Values = dict[str, Any]

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)
_PLACE = ("_follows", "_origin", "_serial")
_SHOWN = ("before", "after", "prefix", "content", "change")


class Op(enum.StrEnum):
    """What an event reports. The first four always come; the others only when asked for."""

    INSERT = "insert"
    UPDATE = "update"
    DELETE = "delete"
    TRUNCATE = "truncate"
    MESSAGE = "message"
    HEARTBEAT = "heartbeat"
    SNAPSHOT = "snapshot"
    READ = "read"
    SNAPSHOT_END = "snapshot_end"
    SCHEMA = "schema"
    LOADED = "loaded"


@dataclass(frozen=True)
class Column:
    """A column as it was when the change was made."""

    name: str
    type_oid: int
    type_modifier: int
    is_key: bool
    """Whether it is part of the replica identity."""
    type_name: str = field(default="", compare=False)
    """The type as SQL declares it, such as `numeric(10,2)`. Empty if it is not known."""
    in_primary_key: bool = field(default=False, compare=False)
    base_type_oid: int = field(default=0, compare=False)
    """In an event with a row, the built-in type under this column's domain. Otherwise 0."""

    def __setstate__(self, state: Values | list[Any]) -> None:
        if isinstance(state, list):  # Older pickles have the first four fields, in order.
            state = vars(Column(*state))
        self.__dict__.update(state)


@dataclass(frozen=True, slots=True, kw_only=True)
class SchemaChange:
    """How a table differs from what it was. Drop columns first, then rename, add and retype."""

    previous: tuple[str, str] | None = None
    """The old `(schema, table)`, or `None` for a table that is new to the stream."""
    dropped: bool = False
    """Whether the table has left the stream."""
    renamed_columns: Mapping[str, str] = field(default_factory=dict, hash=False)
    """Each old name with its new one."""
    added_columns: tuple[str, ...] = ()
    """These start as NULL, unless they are in `fill`."""
    dropped_columns: tuple[str, ...] = ()
    retyped_columns: tuple[str, ...] = ()
    """These go by their new names."""
    fill: Mapping[str, Any] = field(default_factory=dict, hash=False)
    """Under `incremental=True`, added columns with the value that existing rows have in them."""


def _unpickle_change(change: SchemaChange, state: list[Any]) -> None:
    padded: list[Any] = [*state, {}]  # Older pickles end before `fill`.
    for name, value in zip(SchemaChange.__slots__, padded, strict=False):
        object.__setattr__(change, name, value)


# Early releases of Python 3.11 would replace a method that was defined in the class.
SchemaChange.__setstate__ = _unpickle_change  # type: ignore[attr-defined]


class Subject(NamedTuple):
    """What an event is about."""

    schema: str = ""
    table: str = ""
    columns: tuple[Column, ...] = ()
    truncated_with: tuple[tuple[str, str], ...] = ()
    prefix: str | None = None
    content: bytes | None = None
    oid: int = 0
    """The table's OID, which stays the same through a rename."""
    change: SchemaChange | None = None
    load_key: tuple[str, ...] = ()
    withheld: bool = False
    """See `load_withheld`."""


# A transaction's id, and its commit time in microseconds since 1970.
Origin = tuple[int | None, int | None]
NO_ORIGIN: Origin = (None, None)


class Event:
    """A change, or a mark between changes. Streams make these; so can a test of a handler."""

    __slots__ = (
        "_after",
        "_at",
        "_before",
        "_checkpoint",
        "_follows",
        "_new",
        "_old",
        "_origin",
        "_serial",
        "_size",
        "_stamp",
        "_subject",
        "ends_transaction",
        "op",
    )

    op: Op
    ends_transaction: bool
    """Whether this is the last event of its transaction."""

    # `_old` and `_new` stay as sent, whatever the consumer does to its copies of them.
    _before: Values | None
    _after: Values | None
    _size: int
    _follows: At
    _stamp: Stamp
    _serial: int
    _checkpoint: str  # Set only on an event that was made by hand or unpickled.

    def __init__(
        self,
        op: Op,
        *,
        schema: str = "",
        table: str = "",
        columns: Iterable[Column] = (),
        before: Mapping[str, Any] | None = None,
        after: Mapping[str, Any] | None = None,
        xid: int | None = None,
        commit_time: datetime | None = None,
        position: Position | None = None,
        ends_transaction: bool = True,
        truncated_with: Iterable[tuple[str, str]] = (),
        prefix: str | None = None,
        content: bytes | None = None,
        checkpoint: str | None = None,
        change: SchemaChange | None = None,
        load_key: Iterable[str] = (),
    ) -> None:
        self.op = Op(op)
        self.ends_transaction = ends_transaction
        self._subject = Subject(
            schema,
            table,
            tuple(columns),
            tuple(truncated_with),
            prefix,
            content,
            change=change,
            load_key=tuple(load_key),
        )
        self._old = None if before is None else dict(before)
        self._new = None if after is None else dict(after)
        committed = (commit_time - _EPOCH) // _MICROSECOND if commit_time else None
        self._origin: Origin = xid, committed
        self._at: At = (position.lsn, position.index) if position else NOWHERE
        self._before = self._after = None
        if checkpoint is not None:
            self._checkpoint = checkpoint
            if position is None:
                with suppress(InvalidConfigError):  # A test may use any text.
                    self._at = Checkpoint.parse(checkpoint).at

    @property
    def schema(self) -> str:
        """The table's schema; empty if the event is about no table."""
        return self._subject.schema

    @property
    def table(self) -> str:
        """The table's name; empty if the event is about no table."""
        return self._subject.table

    @property
    def columns(self) -> tuple[Column, ...]:
        return self._subject.columns

    @property
    def before(self) -> Values | None:
        """The old row, or as much of it as was sent. A column that was not sent is absent."""
        if self._before is None and self._old is not None:
            self._before = self._old.copy()
        return self._before

    @property
    def after(self) -> Values | None:
        """The new row. A large value that an update left alone may be absent."""
        if self._after is None and self._new is not None:
            self._after = self._new.copy()
        return self._after

    @property
    def key(self) -> Values | None:
        """The row's replica identity before the change; `None` if the event has no row."""
        if self._old is not None:
            return self._identity(self._old) or self._old.copy()
        return None if self._new is None else self._identity(self._new)

    def _identity(self, row: Values) -> Values:
        return {c.name: row[c.name] for c in self.columns if c.is_key and c.name in row}

    @property
    def primary_key(self) -> Values | None:
        """The row's primary key before the change; `None` if it has none, or it was not sent."""
        if names := [column.name for column in self.columns if column.in_primary_key]:
            for row in (self._old, self._new):
                if row is not None and all(name in row for name in names):
                    return {name: row[name] for name in names}
        return None

    @property
    def load_key(self) -> tuple[str, ...]:
        """While the table is being loaded in chunks, the columns that identify a row."""
        return self._subject.load_key

    @property
    def change(self) -> SchemaChange | None:
        """For `Op.SCHEMA`, what has changed."""
        return self._subject.change

    @property
    def truncated_with(self) -> tuple[tuple[str, str], ...]:
        """For a truncate, each `(schema, table)` that the statement emptied, this one included."""
        return self._subject.truncated_with

    @property
    def prefix(self) -> str | None:
        """A message's prefix."""
        return self._subject.prefix

    @property
    def content(self) -> bytes | None:
        """A message's content."""
        return self._subject.content

    @property
    def xid(self) -> int | None:
        return self._origin[0]

    @property
    def commit_time(self) -> datetime | None:
        microseconds = self._origin[1]
        return None if microseconds is None else _EPOCH + microseconds * _MICROSECOND

    @property
    def position(self) -> Position:
        """The place in the stream just after this event."""
        return Position(*self._at)

    @property
    def checkpoint(self) -> str:
        """`position` with the history that it belongs to. As `after`, it gives the next event."""
        if hasattr(self, "_stamp"):
            return self._stamp.checkpoint(self._at)
        return self._checkpoint if hasattr(self, "_checkpoint") else str(Checkpoint(self._at))

    @property
    def lsn(self) -> LSN:
        """`position.lsn`. Resuming from it may repeat part of a transaction."""
        return LSN(self._at[0])

    def to_dict(self) -> dict[str, Any]:
        """Return every public attribute under its own name, as `json.dumps` accepts it."""
        committed = self.commit_time
        return {
            "op": self.op.value,
            "schema": self.schema,
            "table": self.table,
            "columns": [vars(column).copy() for column in self.columns],
            "before": plain(self.before),
            "after": plain(self.after),
            "key": plain(self.key),
            "primary_key": plain(self.primary_key),
            "load_key": list(self.load_key),
            "change": plain(self.change and asdict(self.change)),
            "truncated_with": plain(self.truncated_with),
            "prefix": self.prefix,
            "content": plain(self.content),
            "xid": self.xid,
            "commit_time": committed and committed.isoformat(),
            "ends_transaction": self.ends_transaction,
            "position": str(self.position),
            "lsn": str(self.lsn),
            "checkpoint": self.checkpoint,
        }

    def _fields(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in Event.__slots__ if hasattr(self, name)}

    def __copy__(self) -> "Event":
        # Unlike a pickle, a copy still belongs to its stream and can be acked.
        event = _allocate(type(self))
        event.__setstate__((getattr(self, "__dict__", None), self._fields()))
        return event

    def __getstate__(self) -> tuple[dict[str, Any] | None, dict[str, Any]]:
        fields = self._fields()
        if fields.pop("_stamp", None):
            fields["_checkpoint"] = self.checkpoint
        return getattr(self, "__dict__", None), fields

    def __setstate__(self, state: tuple[dict[str, Any] | None, dict[str, Any]]) -> None:
        for name, value in ((state[0] or {}) | state[1]).items():
            if name != "_ledger":  # Older pickles have this in place of a checkpoint.
                setattr(self, name, value)

    def __repr__(self) -> str:
        where = f" {self.schema}.{self.table}" if self.table else ""
        fields = {name: getattr(self, name) for name in _SHOWN}
        shown = "".join(f" {k}={v!r:.500}" for k, v in fields.items() if v is not None)
        return f"<Event {self.op.name}{where} at {self.position}{shown}>"


class RawRows(Event):
    """Many rows of a load in one `Op.READ`, for gpool's own consumers. It has no `after`."""

    __slots__ = ("count", "text")

    def __init__(self, subject: Subject, text: bytes, count: int, at: At) -> None:
        super().__init__(Op.READ, ends_transaction=False)
        self._subject, self._at, self._size = subject, at, len(text)
        self.text = text
        """Whole lines of COPY's text format, in UTF-8 and in the order of `columns`."""
        self.count = count

    def _fields(self) -> dict[str, Any]:
        return super()._fields() | {"text": self.text, "count": self.count}


_allocate = object.__new__


def new_event(
    op: Op,
    subject: Subject,
    old: Values | None = None,
    new: Values | None = None,
    size: int = 0,
    at: At = NOWHERE,
) -> Event:
    """Make an event at a fraction of the constructor's cost. `size` is its bytes on the wire."""
    event = _allocate(Event)
    event.op = op
    event.ends_transaction = False
    event._subject = subject
    event._old = old
    event._new = new
    event._before = event._after = None
    event._origin = NO_ORIGIN
    event._at = at
    event._size = size
    return event


def new_mark(op: Op, lsn: int) -> Event:
    """Make an event that is about no table and lies between transactions."""
    return end_transaction(new_event(op, Subject()), lsn)


# The rest is what gpool's own code may know of an event, and a user's program may not.


def end_transaction(event: Event, lsn: int) -> Event:
    """Make `event` the last of a transaction that ends at `lsn`."""
    event._at, event.ends_transaction = (lsn, 0), True
    return event


def subject_of(event: Event) -> Subject:
    return event._subject


def set_subject(event: Event, subject: Subject) -> None:
    event._subject = subject


def position_of(event: Event) -> At:
    """Return the numbers of `event.position`, without the cost of checking them again."""
    return event._at


def size_of(event: Event) -> int:
    return event._size


def total_size(events: Iterable[Event]) -> int:
    return sum(event._size for event in events)


def place_holder(event: Event) -> Event:
    """Return an event that has this one's place in its stream, and none of its data."""
    light = new_event(event.op, Subject())
    light.__setstate__((None, {name: getattr(event, name) for name in _PLACE}))
    return light


def rows_of(event: Event) -> tuple[Values | None, Values | None]:
    """Return the old and new rows themselves, which must not be changed."""
    return event._old, event._new


def table_oid(event: Event) -> int:
    """Return the OID of the event's table, which stays the same through a rename, or 0."""
    return subject_of(event).oid


def load_withheld(event: Event) -> bool:
    """At a `SNAPSHOT` or `LOADED`, say whether the table may have changed without events.

    If not, a consumer that has kept its old rows up to date has the same rows as the load.
    """
    return subject_of(event).withheld


def renewed(event: Event) -> Event:
    """Return the event for a second delivery, without the first one's edits to its dicts."""
    event = event.__copy__()
    event._before = event._after = None
    return event
