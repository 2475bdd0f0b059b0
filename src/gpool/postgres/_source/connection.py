"""Connections to the server that has the slot, and what that server says about itself."""

from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, replace

import psycopg
import trio

from ...cdc import ServerConfigError
from .._catalog.queries import query, require_logical, require_version, version_of
from .._pgoutput.values import CODECS
from .._wire.connect import Connector
from .._wire.link import Link
from .history import History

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
    "tcp_user_timeout": "0",  # This also counts the time for which a client does not read.
    # The server should free a vanished loader's slot and locks within a minute.
    "tcp_keepalives_idle": "30",
    "tcp_keepalives_interval": "10",
    "tcp_keepalives_count": "3",
}

_SENDER_TIMEOUT = (
    "SELECT setting::int / 1e3::float8 FROM pg_settings WHERE name = 'wal_sender_timeout'"
)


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


def _no_more_timeouts(link: Link) -> str:
    """These are not among the pinned settings, because some versions would refuse to connect."""
    later = "SET transaction_timeout = 0;" if version_of(link) >= 17 else ""
    return f"SET idle_session_timeout = 0; {later}"


def same_host(connector: Connector, link: Link) -> Connector:
    """Return a connector to the very server that `link` reached, of all that are listed."""
    found = {key: getattr(link.pgconn, key).decode() for key in ("host", "hostaddr", "port")}
    return replace(connector, params=connector.params | found | {"target_session_attrs": "any"})


@dataclass(frozen=True)
class ReplicationConnection:
    """A connection that may run replication commands, and facts about the server at its end."""

    link: Link
    connector: Connector
    history: History
    sender_timeout: float
    """The server's `wal_sender_timeout`, or 60 if that is off. A longer silence is a dead link."""
    raw_encoding: str | None
    """The database's encoding, if its text must be sent as stored and decoded here."""

    @property
    def codec(self) -> str:
        return CODECS[self.raw_encoding] if self.raw_encoding else "utf-8"

    @classmethod
    async def open(cls, connector: Connector, slot: str) -> "ReplicationConnection":
        async def set_up(link: Link) -> ReplicationConnection:
            require_version(link, 14, "change data capture")
            await require_logical(link)
            [(timeout,)] = await query(link, _no_more_timeouts(link) + _SENDER_TIMEOUT)
            history = await History.read(link, slot)
            if history.is_standby:
                require_version(link, 16, "decoding on a standby")
            encoding = (link.pgconn.parameter_status(b"server_encoding") or b"").decode()
            return cls(
                link,
                same_host(connector, link),
                history,
                timeout or _DEFAULT_SENDER_TIMEOUT,
                encoding if encoding in CODECS else None,
            )

        params = connector.params | {"replication": "database"}
        return await replace(connector, params=params, settings=_PINNED).connect(set_up)

    @asynccontextmanager
    async def pinned_link(self) -> AsyncIterator[Link]:
        """Make an ordinary connection to the same server, with the same settings."""
        async with ordinary_link(replace(self.connector, settings=_PINNED)) as link:
            with self.expecting_answers():
                await query(link, _no_more_timeouts(link))
            yield link

    @contextmanager
    def expecting_answers(self, times: int = 1) -> Iterator[None]:
        """Put a time limit on commands that are quick on a live link, to notice a dead one."""
        with trio.move_on_after(seconds := self.sender_timeout * times):
            yield
            return
        raise psycopg.OperationalError(f"the server has been silent for {seconds:g} s")


class NotPrimaryError(ServerConfigError):
    """A write has reached a server that takes none.

    When a stream starts, that is a mistake. Later it may be a standby that is about to be
    promoted, so it counts as an outage.
    """


def is_transient(error: BaseException) -> bool:
    """Say whether a new link may fare better."""
    if not isinstance(error, psycopg.OperationalError):
        return False
    state = error.sqlstate or "08"  # libpq's own errors have none, and are about the link.
    # The last two are how a standby ends a session that is in the way of recovery.
    return state.startswith(("08", "57")) or state in ("53300", "40001", "40P01")
