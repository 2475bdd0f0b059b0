"""What other sessions are doing, as far as a load must wait for them."""

from collections.abc import Iterable
from typing import NamedTuple

from ...cdc import LSN
from .._wire.link import Link
from .queries import query

# An exclusive lock counts while it is still awaited, because a read would queue behind it.
# A prepared transaction has no process, and keeps its locks.
_WRITERS = """
SELECT virtualtransaction, min(pid) FROM pg_locks
WHERE locktype = 'relation' AND pid IS DISTINCT FROM pg_backend_pid()
  AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
  AND (mode = 'AccessExclusiveLock'
    OR granted AND mode IN ('RowExclusiveLock', 'ShareRowExclusiveLock', 'ExclusiveLock'))
  AND ({0}::oid = 0 OR relation IN (
    WITH RECURSIVE tree(oid) AS (
      SELECT {0}::oid UNION ALL SELECT inhrelid FROM tree JOIN pg_inherits ON inhparent = tree.oid
      JOIN pg_class c ON c.oid = inhrelid AND c.relispartition)
    SELECT oid FROM tree UNION ALL SELECT indexrelid FROM tree JOIN pg_index ON indrelid = oid))
GROUP BY 1
"""
_OPEN = "SELECT DISTINCT virtualtransaction FROM pg_locks"
_SNAPSHOT = "SELECT pg_current_snapshot()::text, pg_is_in_recovery()"

_LOG_END = """
SELECT CASE WHEN pg_is_in_recovery() THEN pg_last_wal_replay_lsn()
  ELSE pg_current_wal_insert_lsn() END AS lsn,
  CASE WHEN pg_is_in_recovery() THEN pg_last_wal_replay_lsn() ELSE pg_current_wal_flush_lsn() END
"""

Writers = dict[str, int | None]
"""Open transactions, by their virtual ids, each with its process."""


async def writers(link: Link, oid: int) -> Writers:
    """Return the open transactions that have written to a table, or with 0, to any table."""
    return dict(await query(link, _WRITERS, str(oid)))


async def open_transactions(link: Link) -> set[str]:
    return {name for (name,) in await query(link, _OPEN)}


class Visibility(NamedTuple):
    """Which commits a new statement sees. One that waits for a standby is streamed, and unseen."""

    running: frozenset[int]
    next_xid: int | None

    def unseen(self, xids: Iterable[int]) -> set[int]:
        if self.next_xid is None:
            return set()
        return {x for x in xids if x in self.running or (x - self.next_xid) % 2**32 < 2**31}


async def visibility(link: Link) -> Visibility:
    [(snapshot, is_standby)] = await query(link, _SNAPSHOT)
    if is_standby:  # It streams only what it has replayed, and all of that is seen.
        return Visibility(frozenset(), None)
    _, next_xid, running = snapshot.split(":")
    return Visibility(frozenset(int(x) % 2**32 for x in running.split(",") if x), int(next_xid))


async def log_end(link: Link) -> int:
    """Return an LSN that is past every commit so far, and that a stream will soon reach."""
    [(written, flushed)] = await query(link, _LOG_END)
    if LSN(written) > LSN(flushed):
        # Only what is flushed is streamed. A commit of our own sees to that, and needs no right.
        await query(link, "BEGIN; SET LOCAL synchronous_commit = local; SELECT txid_current(); END")
    return int(LSN(written))
