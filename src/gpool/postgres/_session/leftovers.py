"""Asking the server whether a statement has left anything behind in its session.

A function, a trigger or a view can do that, and the statement's own SQL does not show it.
"""

from typing import Any

import psycopg

from .._values.standalone import ADVICE
from .._wire.link import FATAL_ERROR
from .request import PostgresRequest
from .session import PostgresSession

_KINDS = ("a setting", "an advisory lock", "a temporary table", "a LISTEN")
_STATE = b"""
SELECT
    ARRAY(SELECT (name, setting) FROM pg_catalog.pg_settings WHERE source = 'session' ORDER BY 1)
        ::text || current_user,
    ARRAY(SELECT (classid, objid, objsubid, mode) FROM pg_catalog.pg_locks
        WHERE locktype = 'advisory' AND pid = pg_catalog.pg_backend_pid() ORDER BY 1),
    ARRAY(SELECT oid FROM pg_catalog.pg_class WHERE pg_catalog.pg_my_temp_schema() <> 0
        AND relnamespace = pg_catalog.pg_my_temp_schema() ORDER BY 1),
    ARRAY(SELECT pg_catalog.pg_listening_channels() ORDER BY 1)
"""


async def run_watched(session: PostgresSession, request: PostgresRequest) -> Any:
    """Run a statement. If it has changed the session, close the connection and raise."""
    before = await _read_state(session)
    value = await session.run(request)
    for kind, was, now in zip(_KINDS, before, await _read_state(session), strict=False):
        if was != now:
            session.hang_up()
            raise psycopg.ProgrammingError(
                f"the statement ran and has committed, but it left {kind} in its session, so the "
                f"connection was closed. pool.multiplexed cannot run it, {ADVICE}"
            )
    return value


async def _read_state(session: PostgresSession) -> list[bytes | None]:
    """Return one value for each of `_KINDS`, or none if this role may not read the catalog."""
    session.pgconn.send_query(_STATE)
    answer = (await session.link.collect_whole())[-1]
    if answer.status == FATAL_ERROR:
        return []
    return [answer.get_value(0, column) for column in range(answer.nfields)]
