"""Reading a table's existing rows, exactly as they were at one point in the log.

A *load* is what the consumer sees: `SNAPSHOT` and `READ` events for each table, and then
`SNAPSHOT_END`. A `Snapshot` is one try at a load, on one connection. A temporary slot gives it
a point in the log, `lsn`, and a view of the database that matches that point.

Invariants:

- The rows hold every transaction that committed before `lsn`, and no other. A stream that goes
  on from `lsn` therefore has no gap and no overlap.
- No row is read until every table is locked and known to be the one that the view describes.
"""

import hashlib
import json
from collections.abc import Awaitable, Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import TypeVar

import trio
from psycopg import errors
from psycopg.pq.abc import PGresult

from ...cdc import LSN, Event, Op
from ...cdc._buffer import MAX_BYTES, EventBuffer
from ...cdc._event import Subject, Values, new_event, new_mark
from .._catalog import slots, tables
from .._catalog.queries import literal, query
from .._catalog.tables import PublishedTable
from .._pgoutput.values import Convert, converter, recoding, split_copy_line
from .._source.connection import ReplicationConnection, ordinary_link
from .._source.options import Config
from .._sql.names import quote
from .._tracking import installation as tracking
from .._tracking.announcements import arrival, departure
from .._tracking.tracker import EVERY_TABLE
from .._wire.link import Link, check
from .loads import Loads

T = TypeVar("T")

_LOADER = """
FROM pg_replication_slots s JOIN pg_stat_activity a ON a.pid = s.active_pid
WHERE s.slot_name = {} AND a.pid = {}
"""
_IS_WORKING = f"SELECT 1 {_LOADER} AND a.wait_event_type IS DISTINCT FROM 'Client'"
_TERMINATE = f"SELECT pg_terminate_backend(a.pid) {_LOADER}"


class StartOver(Exception):
    """This snapshot cannot give the right rows, and a new one probably can."""


def first_load_slot(slot: str) -> str:
    """Name a first load's temporary slot after the real one, so that a second loader collides."""
    return f"{slot[:40]}_load_{hashlib.sha256(slot.encode()).hexdigest()[:16]}"


@contextmanager
def _explaining_errors() -> Iterator[None]:
    try:
        yield
    except (errors.UndefinedTable, errors.UndefinedColumn, errors.InvalidSchemaName):
        raise StartOver from None
    except errors.InsufficientPrivilege as error:
        error.add_note(
            "A load needs USAGE on the schema, SELECT on each column that is published or in a "
            "row filter, and BYPASSRLS under row security."
        )
        raise


@dataclass
class Snapshot:
    connection: ReplicationConnection
    slot: str
    lsn: int
    typed: bool
    tables: list[PublishedTable] = field(repr=False)
    _introducing: bool = field(default=False, init=False)
    _departed: list[tuple[str, str]] = field(default_factory=list, init=False)

    @property
    def link(self) -> Link:
        return self.connection.link

    @classmethod
    async def take(
        cls,
        connection: ReplicationConnection,
        config: Config,
        slot: str,
        only: Collection[int] | None = None,
    ) -> "Snapshot":
        """Take the snapshot and lock the tables. After an error, the link is of no more use."""
        link = connection.link
        if only is not None and EVERY_TABLE in only:
            only = None  # That includes a table which is created before the snapshot is taken.
        announced = None
        if config.schema_changes:
            async with ordinary_link(config.control) as control:
                if not await tracking.catch_up(control, only):
                    raise StartOver
                if (announced := await tracking.last_announced(control, only)) is None:
                    raise StartOver
        wanted = await tables.describe(link, config.publication, only)
        await query(link, "BEGIN READ ONLY ISOLATION LEVEL REPEATABLE READ")
        create = f"CREATE_REPLICATION_SLOT {quote(slot)} TEMPORARY LOGICAL pgoutput"
        with slots.explaining_limit():
            [(_, lsn, _, _)] = await query(link, f"{create} USE_SNAPSHOT")
        snapshot = cls(connection, slot, int(LSN(lsn)), config.typed, wanted)
        with _explaining_errors():
            for table in wanted:
                await snapshot._lock(table)
        # A table that was rewritten after the snapshot reads as empty, and publications ignore
        # snapshots too. So see that nothing changed before the locks were granted.
        try:
            if await tables.describe(link, config.publication, only) != wanted:
                raise StartOver
        except errors.InternalError_:  # Another published table was dropped meanwhile.
            raise StartOver from None
        # The rows must come in the shape that the consumer was last told of. And the snapshot has
        # waited only for writers older than itself, who may still use a renamed enum label.
        if config.schema_changes and await tracking.last_announced(link, only) != announced:
            raise StartOver
        return snapshot

    async def introduce_tables(self, publication: str, *, starting_over: bool) -> None:
        """Have a first load say which tables there are, with `Op.SCHEMA` events.

        Until there is a slot, nothing records migrations. So a consumer that starts over may
        have tables under names that have gone, and is told to drop any that it might.
        """
        self._introducing = True
        if starting_over:
            present = {table.name for table in self.tables}
            departed = await tracking.departures(self.link, publication)
            self._departed = [name for name in departed if name not in present]

    async def _lock(self, table: PublishedTable) -> None:
        """Lock by reading no rows, which unlike `LOCK` needs only the columns' privileges.

        A missing privilege thereby fails the load now, and not hours into it.
        """
        name = await self._live_name(table)
        select = table.select(name)
        # The first query has no filter, so that it locks every partition.
        script = f"{select} LIMIT 0; {select} WHERE {table.row_filter} LIMIT 0"
        [result, _] = await self.link.execute(script.encode())
        found = [(result.ftable(i), result.ftablecol(i)) for i in range(result.nfields)]
        if found != [(table.oid, number) for number in table.column_numbers]:
            raise StartOver  # The names have come to mean other columns since the snapshot.

    async def _live_name(self, table: PublishedTable) -> str:
        with self.connection.expecting_answers():
            name = await tables.live_name(self.link, table.oid)
        if name is None:
            raise StartOver
        return name

    async def read_into(self, buffer: EventBuffer, loads: Loads) -> None:
        """Put the whole load into `buffer`, as one transaction."""
        with loads.trying(table.name for table in self.tables), _explaining_errors():
            for name in self._departed:
                await buffer.wait_for_room()
                buffer.put([departure(name)])
            for table in self.tables:
                if self._introducing:
                    await buffer.wait_for_room()
                    buffer.put([arrival(table.subject)])
                await self._read_table(table, buffer, loads)
            await self._execute("COMMIT")
            await buffer.wait_for_room()
            loads.completed(self.connection.history.end)
            buffer.put([new_mark(Op.SNAPSHOT_END, self.lsn)])

    async def _read_table(self, table: PublishedTable, buffer: EventBuffer, loads: Loads) -> None:
        await buffer.wait_for_room()
        # A lock does not keep a table's schema from being renamed, so its name is looked up
        # now. If the name changes hands even so, the query gives no rows and the load restarts.
        name = await self._live_name(table)
        is_same = f"{literal(self.link, name)}::regclass::oid = {table.oid}"
        select = f"{table.select(name)} WHERE ({table.row_filter}) AND {is_same}"
        explained = await self._execute(f"EXPLAIN (FORMAT JSON) {select}")
        [plan] = json.loads(explained.get_value(0, 0) or b"")
        await buffer.wait_for_room()
        loads.table_begun(table.name, table.oid, estimate=int(plan["Plan"]["Plan Rows"]))
        buffer.put([new_event(Op.SNAPSHOT, table.subject, at=buffer.acks.latest)])
        await self._copy(select, table.subject, buffer, loads)
        if not loads.rows and await self._live_name(table) != name:
            raise StartOver

    async def _copy(self, select: str, subject: Subject, buffer: EventBuffer, loads: Loads) -> None:
        link, convert, encoding = self.link, None, self.connection.raw_encoding
        if self.typed:
            # Types come from a result, because that describes a domain as its base type.
            result = await self._execute(f"{select} LIMIT 0")
            convert = converter((c.name, result.ftype(i)) for i, c in enumerate(subject.columns))
        convert = recoding(self.connection.codec, convert)
        await self._execute(f"COPY ({select}) TO STDOUT (ENCODING '{encoding or 'UTF8'}')")
        while True:
            await buffer.wait_for_room()
            events, status = self._take_rows(subject, convert, buffer)
            buffer.put(events)
            loads.rows_read(len(events))
            if status < 0:
                check(await self._unless_dead(link.collect))
                return
            if status == 0:
                await self._unless_dead(link.read)

    async def _execute(self, sql: str) -> PGresult:
        self.link.pgconn.send_query(sql.encode())
        return check(await self._unless_dead(self.link.collect))[0]

    async def _unless_dead(self, wait: Callable[[], Awaitable[T]]) -> T:
        """Return `wait()`, or raise if the link turns out to be dead.

        A scan can be silent for hours, so a timeout will not do. After a long silence, this
        asks on another connection whether the backend is still working.
        """
        stuck = False
        while True:
            with trio.move_on_after(self.connection.sender_timeout):
                return await wait()
            if stuck:  # The backend was gone or waiting for us, and still nothing has come.
                await self._ask(_TERMINATE)  # This frees its slot and locks for the next try.
                raise errors.OperationalError("the link went silent during a load")
            stuck = await self._ask(_IS_WORKING) is False

    async def _ask(self, sql: str) -> bool | None:
        """Say whether a query about this load's backend finds it, or `None` if it cannot run."""
        # Any error is possible, since connecting runs the user's `before_connect`.
        with trio.move_on_after(self.connection.sender_timeout), suppress(Exception):
            async with ordinary_link(self.connection.connector) as link:
                return bool(await query(link, sql, self.slot, str(self.link.backend_pid)))
        return None

    def _take_rows(
        self, subject: Subject, convert: Convert | None, buffer: EventBuffer
    ) -> tuple[list[Event], int]:
        """Return the rows that libpq has and the buffer has room for, and libpq's last status."""
        get, names = self.link.pgconn.get_copy_data, [column.name for column in subject.columns]
        events: list[Event] = []
        room, op, at = MAX_BYTES - buffer.size, Op.READ, buffer.acks.latest
        for _ in range(buffer.capacity - buffer.count):
            size, line = get(1)
            if size <= 0:
                break
            row: Values = dict(zip(names, split_copy_line(line), strict=False))
            if convert is not None:
                convert(row)
            events.append(new_event(op, subject, None, row, size, at))
            if (room := room - size) <= 0:
                break
        return events, size

    async def keep_slot(self, name: str) -> None:
        """Create the permanent slot, at the snapshot's point in the log."""
        copy = "SELECT pg_copy_logical_replication_slot({}, {}, false)"
        with slots.explaining_limit():
            await query(self.link, copy, self.slot, name)
        await query(self.link, f"DROP_REPLICATION_SLOT {quote(self.slot)}")
