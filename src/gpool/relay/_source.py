"""What the relay asks of PostgreSQL itself, beside the stream."""

from __future__ import annotations

import hashlib
import json
import math
from collections.abc import Awaitable, Callable, Collection
from contextlib import AsyncExitStack
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

import trio

from .. import InvalidConfigError
from ..cdc import SlotInUseError
from ..postgres._catalog import publications, slots
from ..postgres._catalog.queries import array, query
from ..postgres._loading.snapshot import first_load_slot
from ..postgres._replication.consumers import config_of, has_slot
from ..postgres._source.connection import is_transient, ordinary_link
from ..postgres._source.outage import Outage
from ..postgres._sql.names import TableName
from ..postgres._sql.oneshot import fetch
from ..postgres._wire.link import Link
from ._sink import Outage as Wait

if TYPE_CHECKING:
    from ..postgres import Subscriber

T = TypeVar("T")

# A running relay lets go of the slot for a moment after its first load, and when it replaces its
# link. So a standby takes over only once it has found the slot free for this many seconds.
_FREE_FOR = 1.0
_POLL = 0.1

# Of the given transactions, those that have altered a table and have not ended.
_STILL_COMMITTING = """
SELECT pid FROM pg_locks
WHERE transactionid = ANY ({}::xid[]) AND mode = 'ExclusiveLock' AND granted
  AND pid IN (SELECT pid FROM pg_locks WHERE mode = 'AccessExclusiveLock' AND relation IS NOT NULL)
"""

_CLUSTER = """
SELECT to_hex(system_identifier), (CASE WHEN pg_is_in_recovery() THEN pg_last_wal_replay_lsn()
  ELSE pg_current_wal_insert_lsn() END - '0/0')::int8
FROM pg_control_system()
"""

# A table's relatives are those that inherit from it, and the parent of a partition if changes
# are published under the parent's name. Column lists are read as JSON, because 14 has none.
_TABLES = """
WITH RECURSIVE publication AS (SELECT oid, pubviaroot FROM pg_publication WHERE pubname = $1),
related(oid, relative) AS (
  SELECT CASE WHEN relispartition THEN inhrelid ELSE inhparent END,
    CASE WHEN relispartition THEN inhparent ELSE inhrelid END
  FROM pg_inherits JOIN pg_class ON oid = inhrelid, (SELECT pubviaroot FROM publication) p
  WHERE pubviaroot OR NOT relispartition),
wanted(oid) AS (
  SELECT unnest($2::oid[])
  UNION SELECT c.oid FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
    JOIN json_array_elements($3::json) e ON (n.nspname, c.relname) = (e ->> 0, e ->> 1)
  UNION SELECT relative FROM wanted JOIN related USING (oid))
SELECT c.oid, n.nspname, c.relname,
  (SELECT json_agg(json_build_array(attnum, attname, attgenerated = '') ORDER BY attnum)
    FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped),
  EXISTS (SELECT FROM pg_publication_rel r JOIN publication p ON p.oid = r.prpubid
    WHERE r.prrelid = c.oid AND to_jsonb(r) ->> 'prattrs' IS NOT NULL),
  ARRAY(SELECT unnest((indkey::int2[])[0:indnkeyatts - 1]) FROM pg_index
    WHERE indrelid = c.oid AND (indisprimary OR indisreplident)),
  ARRAY(SELECT relative FROM related r WHERE r.oid = c.oid),
  c.relkind = 'p' AND NOT coalesce((SELECT pubviaroot FROM publication), true), c.relnatts
FROM wanted JOIN pg_class c USING (oid) JOIN pg_namespace n ON n.oid = c.relnamespace
"""


@dataclass(frozen=True)
class CatalogTable:
    oid: int
    name: TableName
    columns: dict[int, str]
    """Each column's name under its number."""
    surely_sent: frozenset[int]
    """The numbers of the columns that the publication is known to include."""
    key: frozenset[int] = frozenset()
    """The numbers of the columns of the primary key and of the replica identity's index."""
    relatives: tuple[int, ...] = ()
    is_sent_as_partitions: bool = False
    highest: int = 0
    """The highest number that a column has ever had, be it dropped or not."""

    def number_of(self, column: str) -> int | None:
        return next((number for number, name in self.columns.items() if name == column), None)


@dataclass(frozen=True)
class Catalog:
    """Some tables and all their relatives, at one moment."""

    cluster: str
    lsn: int
    """A place in the log that is no earlier than that moment."""
    tables: dict[int, CatalogTable]


class Source:
    def __init__(self, subscriber: Subscriber) -> None:
        self._subscriber = subscriber
        self._config = config_of(subscriber)

    async def _patiently(self, job: Callable[[Outage], Awaitable[T]]) -> T:
        """Try a job again through an outage, for as long as the stream would."""
        outage = Outage(self._config.reconnect_timeout)
        while True:
            try:
                return await job(outage)
            except Exception as error:
                passes = is_transient(error) or isinstance(error, SlotInUseError)
                if not (passes and await outage.wait_to_retry()):  # noqa: ASYNC120
                    raise

    async def has_slot(self) -> bool:
        return await has_slot(self._subscriber)

    async def drop_slot(self) -> None:
        await self._patiently(lambda _: self._subscriber.drop_slot(self._config.slot))

    async def wait_for_turn(self, turn: AsyncExitStack) -> None:
        """Wait until no relay has the slot, and keep other standbys back until `turn` is closed.

        The caller fences before it takes the slot. Without the lock, two standbys would both see
        the slot free in that time, and the second would fence the first.
        """

        async def wait(outage: Outage) -> None:
            async with AsyncExitStack() as attempt:
                link = await attempt.enter_async_context(ordinary_link(self._config.source))
                outage.end()
                await self._lock_once_free(link)
                turn.push_async_exit(attempt.pop_all())

        await self._patiently(wait)

    async def _lock_once_free(self, link: Link) -> None:
        digest = hashlib.sha256(f"gpool relay {self._config.slot}".encode()).digest()
        lock = str(int.from_bytes(digest[:8], signed=True))
        # If this process freezes while it has the lock, the server takes the lock away.
        await query(link, "SET idle_session_timeout = '30s'")
        free_since = math.inf
        while True:
            now = trio.current_time()
            free_since = math.inf if await self._is_taken(link) else min(free_since, now)
            if now >= free_since + _FREE_FOR and await _try_lock(link, lock):
                if not await self._is_taken(link):
                    return
                await query(link, "SELECT pg_advisory_unlock({}::int8)", lock)
            await trio.sleep(_POLL)

    async def _is_taken(self, link: Link) -> bool:
        for name in (first_load_slot(self._config.slot), self._config.slot):
            if (slot := await slots.find(link, name)) and slot.status.active_pid is not None:
                return True
        return False

    async def published_table(self, name: TableName, asker: str) -> CatalogTable:
        """Look up a table that a transform names, and refuse one that the stream lacks."""
        async with ordinary_link(self._config.control) as link:
            published = await publications.published(link, self._config.publication)
            if (found := published.find(name)) is not None:
                oid = published.names[found]
                if table := (await self._read_catalog(link, [oid], ())).tables.get(oid):
                    return table
        listed = ", ".join(sorted(map(str, published.names)))
        raise InvalidConfigError(
            f"{asker}: the publication has no table {name}; it has {listed or 'none':.500}"
        )

    async def catalog(
        self,
        oids: Collection[int],
        names: Collection[TableName] = (),
        after: Collection[int | None] = (),
    ) -> Catalog:
        """Read these tables, once the transactions with the ids in `after` have become visible.

        A commit is streamed before that, and long before if it waits for a synchronous standby.
        """

        async def read(_: Outage) -> Catalog:
            async with ordinary_link(self._config.control) as link:
                await _wait_until_visible(link, array(filter(None, after)))
                return await self._read_catalog(link, oids, names)

        return await self._patiently(read)

    async def _read_catalog(
        self, link: Link, oids: Collection[int], names: Collection[TableName]
    ) -> Catalog:
        listed = json.dumps([*names], ensure_ascii=False)
        rows = await fetch(link, _TABLES, self._config.publication, array(oids), listed)
        [(cluster, lsn)] = await query(link, _CLUSTER)
        return Catalog(cluster, lsn, {row[0]: _table(*row) for row in rows})


async def _wait_until_visible(link: Link, xids: str) -> None:
    wait = Wait("a migration's commit, before it can apply its masks")
    while rows := await query(link, _STILL_COMMITTING, xids):
        await wait.wait(Exception(f"process {rows[0][0]} may be waiting for a synchronous standby"))


async def _try_lock(link: Link, lock: str) -> bool:
    [(locked,)] = await query(link, "SELECT pg_try_advisory_lock({}::int8)", lock)
    return bool(locked)


def _table(*row: Any) -> CatalogTable:
    oid, schema, name, columns, has_column_list, key, relatives, as_partitions, highest = row
    columns = columns or ()
    return CatalogTable(
        oid,
        TableName(schema, name),
        {number: column for number, column, _ in columns},
        frozenset(number for number, _, stored in columns if stored and not has_column_list),
        frozenset(key),
        tuple(relatives),
        as_partitions,
        highest,
    )
