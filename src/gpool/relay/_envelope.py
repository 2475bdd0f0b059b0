"""From events to records in Debezium's JSON envelope. No I/O.

An event gives the same number of records whenever it is read, which resuming inside one relies on.
"""

import base64
import time
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from importlib.metadata import PackageNotFoundError, version
from json.encoder import encode_basestring as string

from ..cdc import Event, Op
from ..cdc._event import position_of, rows_of, subject_of
from ._format import TableFormat
from ._sink import SinkRecord
from ._topics import table_topic

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)
_CODES = {Op.INSERT: "c", Op.UPDATE: "u"}
_MESSAGE = Op.MESSAGE  # Looking up an enum's member is slow before Python 3.12.
_MOST_TABLES = 10_000  # Tables can come and go for ever, so the cache has a limit.


class Envelopes:
    def __init__(
        self,
        prefix: str,
        database: str,
        form: type[TableFormat] = TableFormat,
        masked: Callable[[Event], frozenset[str]] = lambda _: frozenset(),
        *,
        with_fill: bool = False,
    ) -> None:
        """`masked` names the columns to leave out of an event, and of all with its `columns`."""
        self._prefix = prefix
        self._form = form
        self._masked = masked
        self._with_fill = with_fill
        self._tables: dict[tuple[str, str], TableFormat] = {}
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
        op, subject = event.op, subject_of(event)
        if op is _MESSAGE:
            return [self._message(event)]
        if not subject.table:
            return []
        table = self._tables.get((subject.schema, subject.table))
        if table is None or table.columns is not subject.columns:
            table = self._new_format(event)
        before, after = rows_of(event)
        if after is None and before is None:
            return self._mark(event, table)
        rest = self._rest(event, table.source)
        old_key = None if before is None else table.key(before)
        if after is None:
            return _delete(table, old_key, table.value(before, None, "d", rest))
        key = table.key(after)
        if before is None or old_key == key:
            value = table.value(before, after, _CODES.get(op, "r"), rest)
            return [SinkRecord(table.topic, key, value, table.name)]
        # The two keys may belong to different partitions, so each gets a record of its own.
        delete, tombstone = _delete(table, old_key, table.value(before, None, "d", rest))
        create = SinkRecord(table.topic, key, table.value(None, after, "c", rest), table.name)
        moved_to = (("__debezium.newkey", table.key_in_header(after)),)
        return [
            delete._replace(headers=moved_to),
            tombstone._replace(headers=moved_to),
            create._replace(headers=(("__debezium.oldkey", table.key_in_header(before)),)),
        ]

    def _new_format(self, event: Event) -> TableFormat:
        if len(self._tables) >= _MOST_TABLES:
            self._tables.clear()
        table = self._form(self._prefix, event, self._masked(event))
        self._tables[event.schema, event.table] = table
        return table

    def _mark(self, event: Event, table: TableFormat) -> list[SinkRecord]:
        """A load begins with a truncate, since every consumer knows to drop its rows at one."""
        rest, topics = self._rest(event, table.source), [table.topic]
        if (change := event.change) is not None:
            value = table.schema_change(change, change.fill if self._with_fill else None, rest)
            if change.previous not in (None, (event.schema, event.table)):
                topics.insert(0, table_topic(self._prefix, *change.previous))
        elif event.op in (Op.TRUNCATE, Op.SNAPSHOT):
            value = table.value(None, None, "t", rest)
        else:
            return []
        return [SinkRecord(topic, None, value, table.name, everywhere=True) for topic in topics]

    def _message(self, event: Event) -> SinkRecord:
        prefix = f'"prefix":{string(event.prefix or "")}'
        content = base64.b64encode(event.content or b"").decode()
        rest = self._rest(event, '"schema":"","table":""')
        value = f'{{"op":"m",{rest},"message":{{{prefix},"content":"{content}"}}}}'
        encoded = self._form.message(f"{{{prefix}}}", value)
        return SinkRecord(f"{self._prefix}.message", *encoded, "a message")

    def _rest(self, event: Event, table: str) -> str:
        """Write the fields that say where and when the event is from."""
        xid = event.xid
        if xid is None or xid != self._xid:
            self._xid, self._transaction = xid, self._describe_transaction(event)
        if xid is None and event.op is not Op.MESSAGE:
            # It is part of a load. Its position is the one from before that, and says nothing.
            place = '"snapshot":"true","sequence":null,"lsn":null'
        else:
            number, index = position_of(event)
            lsn = int.__repr__(number)
            sequence = f'"[\\"{lsn}\\",\\"{index}\\"]"'
            place = f'"snapshot":"false","sequence":{sequence},"lsn":{lsn}'
        return f'"source":{{{self._transaction},{table},{place}}},"transaction":null,{self._now}'

    def _describe_transaction(self, event: Event) -> str:
        committed, xid = event.commit_time, event.xid
        times = self._now
        if committed is not None:
            times = _times((committed - _EPOCH) // _MICROSECOND * 1000)
        return f'{self._origin},{times},"txId":{"null" if xid is None else xid},"xmin":null'


def _delete(table: TableFormat, key: bytes | None, value: bytes) -> list[SinkRecord]:
    delete = SinkRecord(table.topic, key, value, table.name)
    return [delete] if key is None else [delete, delete._replace(value=None)]


def _times(nanoseconds: int) -> str:
    return f'"ts_ms":{nanoseconds // 10**6},"ts_us":{nanoseconds // 1000},"ts_ns":{nanoseconds}'


def _version() -> str:
    try:
        return version("gpool")
    except PackageNotFoundError:  # It has been copied into a program, or frozen with one.
        return "unknown"
