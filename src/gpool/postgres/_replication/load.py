"""Reading existing rows, exactly as they were at one point in the log.

A temporary slot supplies the point and a snapshot that matches it. Transactions that commit
before `lsn` are in the rows; a stream that goes on from `lsn` brings all the others.
"""

import hashlib
import json
from collections.abc import Awaitable, Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TypeVar

import trio
from psycopg import errors
from psycopg.pq.abc import PGresult

from ..._errors import InvalidConfigError
from ...cdc import LSN, Column, Event, Op
from ...cdc._event import Subject, Values, new_event, new_mark
from ...cdc._feed import MAX_BYTES, Feed
from .._sql.names import TableName, quote
from .._wire.link import Link, check
from . import slots
from .options import Config
from .server import Server, ordinary_link, query, version_of
from .values import Convert, converter, split_copy_line

T = TypeVar("T")

# Row filters and column lists are read as JSON, because 14 has no such columns.
_TABLES = """
SELECT c.oid, n.nspname, c.relname, c.relkind = 'p', to_jsonb(t) ->> 'rowfilter',
  (SELECT json_agg(json_build_array(a.attname, a.atttypid::int8, a.atttypmod,
      c.relreplident = 'f' OR EXISTS (
        SELECT FROM pg_index i WHERE i.indrelid = c.oid AND i.indimmediate
          AND CASE c.relreplident WHEN 'd' THEN i.indisprimary WHEN 'i' THEN i.indisreplident END
          AND a.attnum = ANY ((i.indkey::int2[])[0:i.indnkeyatts - 1]))) ORDER BY a.attnum)
    FROM pg_attribute a WHERE a.attrelid = c.oid AND a.attnum > 0 AND NOT a.attisdropped
      AND (a.attgenerated = '' OR {}::bool)
      AND coalesce(to_jsonb(t) -> 'attnames' ? a.attname::text, true)),
  ARRAY(SELECT s.oid FROM pg_class s WHERE s.relkind = 'r'
      AND s.oid = ANY (c.oid || ARRAY(SELECT relid::oid FROM pg_partition_tree(c.oid)))
      AND s.relfilenode = pg_relation_filenode(s.oid) ORDER BY 1),
  to_regclass(format('%I.%I', n.nspname, c.relname))::oid
FROM pg_publication_tables t
JOIN pg_namespace n ON n.nspname = t.schemaname
JOIN pg_class c ON (c.relnamespace, c.relname) = (n.oid, t.tablename)
WHERE t.pubname = {} ORDER BY 2, 3
"""

_LOADER = """
FROM pg_replication_slots s JOIN pg_stat_activity a ON a.pid = s.active_pid
WHERE s.slot_name = {} AND a.pid = {}
"""
_IS_WORKING = f"SELECT 1 {_LOADER} AND a.wait_event_type IS DISTINCT FROM 'Client'"
_TERMINATE = f"SELECT pg_terminate_backend(a.pid) {_LOADER}"


class StartOver(Exception):
    """A table changed as the load began, in a way that the snapshot cannot see through."""


@dataclass(frozen=True)
class _Table:
    subject: Subject
    source: str  # For FROM and LOCK.
    condition: str
    # Differs if the table was replaced, rewritten or truncated, or its partitions changed.
    storage: tuple[object, ...]

    @property
    def select(self) -> str:
        names = ", ".join(quote(column.name) for column in self.subject.columns)
        return f"SELECT {names} FROM {self.source} WHERE {self.condition}"


@dataclass
class Progress:
    table: str | None = None
    rows: int = 0
    estimate: int | None = None
    # The tables that a load has begun. Until one ends, the consumer may have only part of them.
    unfinished: set[tuple[str | None, str]] = field(default_factory=set)


def temporary_name(slot: str) -> str:
    """Name a first load's slot after the real one, so that a second loader collides."""
    return f"{slot[:40]}_load_{hashlib.sha256(slot.encode()).hexdigest()[:16]}"


@dataclass
class Load:
    server: Server
    slot: str
    lsn: int
    typed: bool
    tables: dict[TableName, _Table] = field(repr=False)

    @property
    def link(self) -> Link:
        return self.server.link

    @classmethod
    async def begin(
        cls, server: Server, config: Config, slot: str, only: Collection[TableName] = ()
    ) -> "Load":
        """Take the snapshot and lock the tables. After an error, the link is of no more use."""
        link = server.link
        try:
            tables = await _list_tables(link, config.publication, only)
            await query(link, "BEGIN READ ONLY ISOLATION LEVEL REPEATABLE READ")
            create = f"CREATE_REPLICATION_SLOT {quote(slot)} TEMPORARY LOGICAL pgoutput"
            with slots.explaining_limit():
                [(_, lsn, _, _)] = await query(link, f"{create} USE_SNAPSHOT")
            for table in tables.values():
                await query(link, f"LOCK TABLE {table.source} IN ACCESS SHARE MODE")
            # Rewrites and publications ignore snapshots, so see that none came in between.
            if await _list_tables(link, config.publication, only) != tables:
                raise StartOver
            for table in tables.values():
                await query(link, f"{table.select} LIMIT 0")  # Fail now, not hours in.
        except (errors.UndefinedTable, errors.UndefinedColumn, errors.InvalidSchemaName):
            raise StartOver from None
        except errors.InsufficientPrivilege as error:
            error.add_note("A load needs SELECT on every table, and BYPASSRLS under row security.")
            raise
        return cls(server, slot, int(LSN(lsn)), config.typed, tables)

    async def run(self, feed: Feed, progress: Progress) -> None:
        """Put the whole load into `feed`, as one transaction."""
        try:
            for name, table in self.tables.items():
                explained = await self._execute(f"EXPLAIN (FORMAT JSON) {table.select}")
                [plan] = json.loads(explained.get_value(0, 0) or b"")
                await feed.wait_for_room()
                feed.put([new_event(Op.SNAPSHOT, table.subject, at=feed.ledger.latest)])
                progress.unfinished.add(name)
                progress.table, progress.rows = str(name), 0
                progress.estimate = int(plan["Plan"]["Plan Rows"])
                await self._copy(table, feed, progress)
            await self._execute("COMMIT")
            await feed.wait_for_room()
            feed.put([new_mark(Op.SNAPSHOT_END, self.lsn)])
            progress.unfinished.clear()
        finally:
            progress.table, progress.rows, progress.estimate = None, 0, None

    async def _copy(self, table: _Table, feed: Feed, progress: Progress) -> None:
        link, convert = self.link, None
        if self.typed:  # A result describes a domain as its base type.
            result = await self._execute(f"{table.select} LIMIT 0")
            columns = enumerate(table.subject.columns)
            convert = converter((column.name, result.ftype(i)) for i, column in columns)
        await self._execute(f"COPY ({table.select}) TO STDOUT")
        while True:
            await feed.wait_for_room()
            events, status = self._take_rows(table.subject, convert, feed)
            feed.put(events)
            progress.rows += len(events)
            if status < 0:
                check(await self._watching(link.collect))
                return
            if status == 0:
                await self._watching(link.read)

    async def _execute(self, sql: str) -> PGresult:
        self.link.pgconn.send_query(sql.encode())
        return check(await self._watching(self.link.collect))[0]

    async def _watching(self, wait: Callable[[], Awaitable[T]]) -> T:
        """Wait on the link. A scan may rightly be silent, so ask what the backend is doing."""
        stuck = False
        while True:
            with trio.move_on_after(self.server.sender_timeout):
                return await wait()
            if stuck:  # It was gone or waiting for us, and still nothing came.
                await self._ask(_TERMINATE)  # Frees its slot and locks for the next try.
                raise errors.OperationalError("the link went silent during a load")
            stuck = await self._ask(_IS_WORKING) is False

    async def _ask(self, sql: str) -> bool | None:
        """Say whether a query about this load's backend finds it, or `None` if it cannot run."""
        with trio.move_on_after(self.server.sender_timeout), suppress(Exception):  # Or a hook's.
            async with ordinary_link(self.server.connector) as link:
                return bool(await query(link, sql, self.slot, str(self.link.backend_pid)))
        return None

    def _take_rows(
        self, subject: Subject, convert: Convert | None, feed: Feed
    ) -> tuple[list[Event], int]:
        get, names = self.link.pgconn.get_copy_data, [column.name for column in subject.columns]
        events: list[Event] = []
        room, op, at = MAX_BYTES - feed.size, Op.READ, feed.ledger.latest
        for _ in range(feed.capacity - feed.count):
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
        """Make the real slot, at the load's point."""
        copy = "SELECT pg_copy_logical_replication_slot({}, {}, false)"
        with slots.explaining_limit():
            await query(self.link, copy, self.slot, name)
        await query(self.link, f"DROP_REPLICATION_SLOT {quote(self.slot)}")


async def _list_tables(
    link: Link, publication: str, only: Collection[TableName]
) -> dict[TableName, _Table]:
    tables = {}
    # Before 18 the stream never has generated columns, whatever the view lists.
    rows = await query(link, _TABLES, str(version_of(link) >= 18), publication)
    for oid, schema, table, partitioned, condition, columns, leaves, named in rows:
        name = TableName(schema, table)
        if not only or name in only:
            subject = Subject(schema, table, tuple(Column(*column) for column in columns or ()))
            source = name.quoted if partitioned else f"ONLY {name.quoted}"
            tables[name] = _Table(subject, source, condition or "true", (oid, named, leaves))
    for name in only:
        if name not in tables:
            raise InvalidConfigError(f"cannot load {name}: it is no longer in the publication")
    return tables
