"""Queries that work on ordinary and replication links alike, and checks of the server."""

from collections.abc import Iterable
from typing import Any

from psycopg import errors, pq
from psycopg.adapt import Transformer

from ...cdc import ServerConfigError
from .._wire.link import IDLE, Link

_TRIES = 5


async def query(link: Link, sql: str, *values: str) -> list[tuple[Any, ...]]:
    """Run a simple query, the only kind that a replication link takes. libpq quotes each `{}`."""
    if values:
        sql = sql.format(*(literal(link, value) for value in values))
    result = (await link.execute(sql.encode()))[-1]
    if not result.ntuples:
        return []
    transformer = Transformer()
    transformer.set_pgresult(result)
    return transformer.load_rows(0, result.ntuples, tuple)


async def query_tables(link: Link, sql: str, *args: str) -> list[tuple[Any, ...]]:
    """Like `query`, for one that asks the server's functions for a publication's tables.

    They list the tables and then open each, and fail if one was dropped in between.
    """
    # The planner expects thousands of rows from them, and would spend far longer compiling the
    # query than running it. LOCAL leaves nothing behind in a session that a pooler shares.
    sql = "SET LOCAL jit = off; " + sql
    nested = link.pgconn.transaction_status != IDLE
    for _ in range(_TRIES - 1):
        try:
            return await query(link, "SAVEPOINT listing; " * nested + sql, *args)
        except errors.InternalError_:
            if nested:
                await query(link, "ROLLBACK TO listing")
    return await query(link, sql, *args)


def literal(link: Link, value: str) -> str:
    return pq.Escaping(link.pgconn).escape_literal(value.encode()).decode()


def array(numbers: Iterable[int]) -> str:
    """Write numbers as a value for `query` that can be cast to an array."""
    return "{" + ",".join(f"{number:d}" for number in numbers) + "}"


def quote_stored(name: str) -> str:
    """Quote a name that came from the catalog.

    `names.quote` refuses over 63 bytes of UTF-8, but the server counts in its own encoding.
    """
    return '"' + name.replace('"', '""') + '"'


def version_of(link: Link) -> int:
    return link.pgconn.server_version // 10_000


def require_version(link: Link, least: int, what: str) -> None:
    if (version := version_of(link)) < least:
        raise ServerConfigError(f"{what} needs PostgreSQL {least} or later; this is {version}")


async def require_logical(link: Link) -> None:
    [(level,)] = await query(link, "SHOW wal_level")
    if level != "logical":
        raise ServerConfigError(
            f"the server has wal_level={level}, and change data capture needs logical: run "
            "ALTER SYSTEM SET wal_level = logical, and restart it"
        )
