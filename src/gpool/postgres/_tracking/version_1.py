"""Calling version 1 of the triggers, which keeps what it last announced in a table of its own.

An upgrade can drop that table, and these functions, at any moment. Each call then says that it
has failed for now, and its caller's next try finds version 2.
"""

from collections.abc import Collection
from typing import Any

from psycopg import errors

from .._catalog.queries import array, query
from .._wire.link import IDLE, Link
from .requests import needs_primary
from .shapes import Name

_UPGRADED = errors.UndefinedTable, errors.UndefinedFunction


def _oids(oids: Collection[int] | None) -> str:
    return "NULL" if oids is None else f"'{array(oids)}'"


async def catch_up(link: Link, oids: Collection[int] | None) -> bool:
    """Announce what the triggers missed of these tables, or of all. Say whether that worked."""
    call = f"SELECT gpool_tracking.catch_up({_oids(oids)})"
    try:
        await query(link, f"BEGIN ISOLATION LEVEL READ COMMITTED; {call}; COMMIT")
    except (errors.LockNotAvailable, errors.DeadlockDetected, errors.UniqueViolation, *_UPGRADED):
        # A migration is under way.
        await query(link, "ROLLBACK")
        return False
    except errors.ReadOnlySqlTransaction as error:
        raise needs_primary() from error
    return True


async def last_announced(link: Link, oids: Collection[int] | None) -> int | None:
    """Return a number that changes with each announcement of these tables.

    It is `None` if, in the link's snapshot, one of them is not as it was last announced.
    """
    call = f"SELECT gpool_tracking.last_announced({_oids(oids)})"
    [(number,)] = await _unless_upgraded(link, call) or [(None,)]
    return None if number is None else int(number)


async def departures(link: Link, publication: str) -> list[Name] | None:
    """Return the names that have ever left the publication."""
    sql = "SELECT schema_name, table_name FROM gpool_tracking.departures WHERE publication = {}"
    return await _unless_upgraded(link, sql, publication)


async def _unless_upgraded(link: Link, sql: str, *values: str) -> list[Any] | None:
    """Run a query so that its failure does not spoil a transaction that the link may be in."""
    nested = link.pgconn.transaction_status != IDLE
    try:
        return await query(link, "SAVEPOINT asking; " * nested + sql, *values)
    except _UPGRADED:
        if nested:
            await query(link, "ROLLBACK TO asking")
        return None
