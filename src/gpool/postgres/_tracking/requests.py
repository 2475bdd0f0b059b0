"""Calling the functions in `sql/subscribing.sql`."""

import json
from collections.abc import Collection, Iterable
from typing import NamedTuple

import psycopg
import trio
from psycopg import errors

from ...cdc import LSN, ServerConfigError
from .._catalog.queries import array, query
from .._source.connection import NotPrimaryError
from .._wire.link import Link
from .announcements import Installation
from .shapes import Json, Name, Shape

# The LSN is read after the snapshot is taken, so every commit that the snapshot sees is before it.
_LOOK = """
SELECT gpool_tracking.look(nullif({}, 'all')::oid[], {}),
  pg_snapshot_xmax(pg_current_snapshot())::text::int8 - 1,
  CASE WHEN pg_is_in_recovery() THEN pg_last_wal_replay_lsn() ELSE pg_current_wal_insert_lsn() END
"""

# The transaction is open for one round trip. The timeout ends it if this process freezes just then.
_BEGIN = """
BEGIN ISOLATION LEVEL READ COMMITTED, READ WRITE;
SET LOCAL synchronous_commit = local; SET LOCAL idle_in_transaction_session_timeout = '30s';
SELECT pg_current_xact_id()::text
"""

# The setting is a list of slot names, which need no quotes but may have them.
_LAGGING_STANDBYS = """
SELECT FROM pg_replication_slots WHERE restart_lsn < {} AND slot_name::text = ANY (
  regexp_split_to_array(lower(current_setting('synchronized_standby_slots', true)), '[", ]+'))
"""


class Catalog(NamedTuple):
    """Published tables, as one snapshot saw them."""

    shapes: dict[int, Shape]
    xid: int
    """The latest transaction that had ended."""
    lsn: int
    """Where the log ended just afterwards."""


async def exist(link: Link) -> bool:
    """Say whether version 2 is there. Unlike a query of the catalog, this ignores snapshots."""
    [(found,)] = await query(link, "SELECT to_regproc('gpool_tracking.look') IS NOT NULL")
    return bool(found)


async def look(link: Link, publication: str, oids: Collection[int] | None) -> Catalog:
    which = "all" if oids is None else array(oids)
    [(found, xid, lsn)] = await query(link, _LOOK, which, publication)
    return Catalog({int(oid): Shape(each) for oid, each in found.items()}, xid, int(LSN(lsn)))


async def recall(link: Link, slot: str) -> str | None:
    [(memory,)] = await query(link, "SELECT gpool_tracking.recall({})", slot)
    return memory and str(memory)


async def past_names(link: Link, publication: str) -> set[Name]:
    [(names,)] = await query(link, "SELECT gpool_tracking.past_names({})", publication)
    return {(schema, table) for schema, table in names}


def noting(publication: str, names: Iterable[Name]) -> Json:
    """Return the part of a request that adds to `past_names`."""
    rows = [(publication, *name) for name in names]
    return {"names": rows} if rows else {}


async def send(link: Link, installation: Installation, request: Json) -> None:
    """Have a request carried out, in a transaction of its own."""
    try:
        [(xid,)] = await query(link, _BEGIN)
        body = json.dumps(request, ensure_ascii=False)
        signature = installation.sign(f"request {xid}{body}".encode()).hex()
        await query(link, "SELECT gpool_tracking.request({}); COMMIT", signature + body)
    except (errors.ReadOnlySqlTransaction, errors.FeatureNotSupported) as error:
        raise needs_primary() from error
    except errors.InsufficientPrivilege as error:
        raise ServerConfigError(
            f"schema tracking refused this subscriber: {error.diag.message_primary}. If that "
            "function has been revoked, GRANT EXECUTE on it to the role of control_conninfo. If "
            "the secret has been replaced, drop the slot and load again with snapshot=True"
        ) from error
    except errors.LockNotAvailable as error:
        # Without a SQLSTATE this counts as a lost link, and the stream tries again.
        raise psycopg.OperationalError(
            "a long transaction has locked gpool_tracking.memories or gpool_tracking.names"
        ) from error


async def wait_for_standbys(link: Link) -> None:
    """Wait until what the link has written is on the standbys that failover slots wait for."""
    [(lsn,)] = await query(link, "SELECT pg_current_wal_flush_lsn()")
    while await query(link, _LAGGING_STANDBYS, lsn):  # noqa: ASYNC110 - the server cannot tell us
        await trio.sleep(0.01)


def needs_primary() -> NotPrimaryError:
    return NotPrimaryError(
        "schema_changes=True must write to the primary: point control_conninfo at it"
    )
