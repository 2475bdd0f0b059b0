"""Reading a table's existing rows, exactly as they were at one point in the log.

A `Snapshot` is one attempt at a load, on one connection. Creating a temporary slot gives it a point
in the log, `lsn`, and a view of the database that matches that point.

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
from psycopg.abc import Buffer
from psycopg.pq.abc import PGresult

from ...cdc import LSN
from .._catalog import slots, tables
from .._catalog.queries import literal, query
from .._catalog.tables import PublishedTable
from .._source.connection import ReplicationConnection, ordinary_link
from .._source.options import Config
from .._sql.names import quote
from .._tracking.tracker import EVERY_TABLE
from .._tracking.tracking import Shapes, Tracking
from .._wire.link import Link, check
from .rows import take_lines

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


def later_load_slot(slot: str) -> str:
    """This name is fixed too, so that a run finds the slot which a killed one has left."""
    return f"{slot[:40]}_next_{hashlib.sha256(slot.encode()).hexdigest()[:16]}"


def estimate_in(explained: PGresult) -> int:
    [plan] = json.loads(explained.get_value(0, 0) or b"")
    return int(plan["Plan"]["Plan Rows"])


@contextmanager
def explaining_errors() -> Iterator[None]:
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
    tables: list[PublishedTable] = field(repr=False)
    shapes: Shapes | None = field(repr=False)
    """Under `schema_changes`, the tables as the consumer must have been told of them."""
    # The table whose rows are coming, and its name in the query until one of them has come.
    _copying: tuple[PublishedTable, str | None] | None = field(default=None, init=False)

    @property
    def link(self) -> Link:
        return self.connection.link

    @classmethod
    async def take(
        cls,
        connection: ReplicationConnection,
        config: Config,
        tracking: Tracking,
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
                if (announced := await tracking.catch_up(control, only)) is None:
                    raise StartOver
        wanted = await tables.describe(link, config.publication, only)
        await query(link, "BEGIN READ ONLY ISOLATION LEVEL REPEATABLE READ")
        create = f"CREATE_REPLICATION_SLOT {quote(slot)} TEMPORARY LOGICAL pgoutput"
        with slots.explaining_limit():
            [(_, lsn, _, _)] = await query(link, f"{create} USE_SNAPSHOT")
        snapshot = cls(connection, slot, int(LSN(lsn)), wanted, announced)
        with explaining_errors():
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
        if config.schema_changes and await tracking.look(link, only) != announced:
            raise StartOver
        return snapshot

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

    async def open_table(self, table: PublishedTable) -> int:
        """Have the server start to send a table's rows, and return its estimate of their number."""
        # A lock does not keep a table's schema from being renamed, so its name is looked up
        # now. If the name changes hands even so, the query gives no rows and the load restarts.
        name = await self._live_name(table)
        is_same = f"{literal(self.link, name)}::regclass::oid = {table.oid}"
        select = f"{table.select(name)} WHERE ({table.row_filter}) AND {is_same}"
        encoding = self.connection.raw_encoding or "UTF8"
        with explaining_errors():
            explained = await self._execute(f"EXPLAIN (FORMAT JSON) {select}")
            await self._execute(f"COPY ({select}) TO STDOUT (ENCODING '{encoding}')")
        self._copying = table, name
        return estimate_in(explained)

    async def read(self, max_rows: int, max_bytes: int) -> list[Buffer]:
        """Return the open table's next lines of COPY text, or none once it has ended."""
        lines: list[Buffer] = []
        while self._copying is not None and not lines:
            table, name = self._copying
            lines, status = take_lines(self.link, max_rows, max_bytes)
            if lines:
                self._copying = table, None
            if status < 0:
                self._copying = None
                with explaining_errors():
                    check(await self._unless_dead(self.link.collect))
                if not lines and name is not None and await self._live_name(table) != name:
                    raise StartOver
            elif not lines:
                await self._unless_dead(self.link.read)
        return lines

    async def finish(self) -> None:
        """Let go of the snapshot and the locks. The temporary slot stays."""
        await self._execute("COMMIT")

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

    async def keep_slot(self, name: str) -> None:
        """Create the permanent slot, at the snapshot's point in the log."""
        copy = "SELECT pg_copy_logical_replication_slot({}, {}, false)"
        with slots.explaining_limit():
            await query(self.link, copy, self.slot, name)
        await query(self.link, f"DROP_REPLICATION_SLOT {quote(self.slot)}")
