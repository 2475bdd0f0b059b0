"""Queries that work on ordinary and replication links alike, and checks of the server."""

from typing import Any

from psycopg import pq
from psycopg.adapt import Transformer

from ...cdc import ServerConfigError
from .._wire.link import Link


async def query(link: Link, sql: str, *values: str) -> list[tuple[Any, ...]]:
    """Run a simple query, the only kind that a replication link takes. libpq quotes each `{}`."""
    if values:
        escape = pq.Escaping(link.pgconn).escape_literal
        sql = sql.format(*(escape(value.encode()).decode() for value in values))
    result = (await link.execute(sql.encode()))[-1]
    if not result.ntuples:
        return []
    transformer = Transformer()
    transformer.set_pgresult(result)
    return transformer.load_rows(0, result.ntuples, tuple)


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
