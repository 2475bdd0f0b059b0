"""Connections to the server that has the slot, and what that server says about itself."""

from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, replace

import psycopg
import trio

from ...cdc import LSN, PositionLostError
from .._catalog.queries import query, require_logical, require_version, version_of
from .._wire.connect import Connector
from .._wire.link import Link

CLEANUP_TIMEOUT = 5.0
_DEFAULT_SENDER_TIMEOUT = 60.0

_PINNED = {
    # Values arrive as text, and these settings decide what that text looks like.
    "DateStyle": "ISO",
    "IntervalStyle": "postgres",
    "extra_float_digits": "3",
    "bytea_output": "hex",
    "TimeZone": "UTC",
    # From 18 a missing publication is only a warning, so warnings must reach us.
    "client_min_messages": "warning",
    # A load must fail rather than miss rows, and go at its consumer's pace.
    "row_security": "off",
    "statement_timeout": "0",
    "lock_timeout": "0",
    "idle_in_transaction_session_timeout": "0",
    # The server should free a vanished loader's slot and locks within a minute.
    "tcp_keepalives_idle": "30",
    "tcp_keepalives_interval": "10",
    "tcp_keepalives_count": "3",
}

_SETTINGS = """
SELECT setting::int / 1000.0::float8, pg_is_in_recovery()
FROM pg_settings WHERE name = 'wal_sender_timeout'
"""


async def close(link: Link) -> None:
    """Close, and wait until the backend has let go of what it held, even when cancelled."""
    with trio.CancelScope(shield=True):
        await link.aclose(timeout=1)


@asynccontextmanager
async def ordinary_link(connector: Connector) -> AsyncIterator[Link]:
    """Connect for one job. Jobs are rare, and a link that is not kept cannot go stale."""

    async def set_up(link: Link) -> Link:  # noqa: ASYNC124
        return link

    link = await connector.connect(set_up)
    try:
        yield link
    finally:
        await close(link)  # noqa: ASYNC102 - shields itself


def same_host(connector: Connector, link: Link) -> Connector:
    """Return a connector to the very server that `link` reached, of all that are listed."""
    found = {key: getattr(link.pgconn, key).decode() for key in ("host", "hostaddr", "port")}
    return replace(connector, params=connector.params | found | {"target_session_attrs": "any"})


@dataclass(frozen=True)
class ReplicationConnection:
    """A connection that may run replication commands, and facts about the server at its end."""

    link: Link
    connector: Connector
    system_id: str
    timeline: int
    wal_end: int
    sender_timeout: float
    """The server's `wal_sender_timeout`, or 60 if that is off. A longer silence is a dead link."""
    is_standby: bool

    @classmethod
    async def open(cls, connector: Connector) -> "ReplicationConnection":
        async def set_up(link: Link) -> ReplicationConnection:
            require_version(link, 14, "change data capture")
            await require_logical(link)
            script = "SET idle_session_timeout = 0;"
            if version_of(link) >= 17:
                script += "SET transaction_timeout = 0;"
            if link.pgconn.parameter_status(b"server_encoding") == b"SQL_ASCII":
                # The server would otherwise stop for good at a byte that is not UTF-8.
                script += "SET client_encoding = SQL_ASCII;"
            [(timeout, is_standby)] = await query(link, script + _SETTINGS)
            if is_standby:
                require_version(link, 16, "decoding on a standby")
            [(system_id, timeline, end, _)] = await query(link, "IDENTIFY_SYSTEM")
            here, timeout = same_host(connector, link), timeout or _DEFAULT_SENDER_TIMEOUT
            return cls(link, here, system_id, timeline, int(LSN(end)), timeout, is_standby)

        params = connector.params | {"replication": "database"}
        return await replace(connector, params=params, settings=_PINNED).connect(set_up)

    @contextmanager
    def expecting_answers(self) -> Iterator[None]:
        """Put a time limit on commands that are quick on a live link, to notice a dead one."""
        with trio.move_on_after(self.sender_timeout):
            yield
            return
        raise psycopg.OperationalError(f"the server has been silent for {self.sender_timeout:g} s")

    async def check_continues(self, earlier: "ReplicationConnection | None", lsn: int) -> None:
        """Raise unless this server's log runs on from `lsn`, as read from `earlier`."""
        if earlier is not None and earlier.system_id != self.system_id:
            problem = "the connection now leads to another cluster"
        elif lsn > self.wal_end:
            problem = f"{LSN(lsn)} is beyond the server's log, which ends at {LSN(self.wal_end)}"
        elif earlier is not None and lsn > await self._end_of(earlier.timeline, lsn):
            problem = f"the server's history parted from the one that was read before {LSN(lsn)}"
        else:
            return
        raise PositionLostError(
            f"cannot resume: {problem}. Check the connection string; after a restore or a "
            "failover that lost data, drop the slot and load again with snapshot=True"
        )

    async def _end_of(self, timeline: int, lsn: int) -> int:
        if timeline >= self.timeline:
            return lsn if timeline == self.timeline else 0
        [(_, history)] = await query(self.link, f"TIMELINE_HISTORY {self.timeline:d}")
        for fields in map(str.split, history.splitlines()):
            if fields[:1] == [str(timeline)]:
                return LSN(fields[1])
        return 0


def is_transient(error: BaseException) -> bool:
    """Say whether a new link may fare better."""
    if not isinstance(error, psycopg.OperationalError):
        return False
    state = error.sqlstate or "08"  # libpq's own errors have none, and are about the link.
    # The last two are how a standby ends a session that is in the way of recovery.
    return state.startswith(("08", "57")) or state in ("53300", "40001", "40P01")
