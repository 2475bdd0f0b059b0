"""Hooks for metrics and tracing. Records may gain fields; durations are seconds."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True, kw_only=True)
class ConnectFailed:
    """An attempt to open a connection failed on every address, or in a hook."""

    pool_name: str | None
    error: Exception
    duration: float


@dataclass(frozen=True, slots=True, kw_only=True)
class _OfConnection:
    pool_name: str | None
    backend_pid: int


@dataclass(frozen=True, slots=True, kw_only=True)
class ConnectionOpened(_OfConnection):
    """A connection joined the pool."""

    duration: float


@dataclass(frozen=True, slots=True, kw_only=True)
class ConnectionClosed(_OfConnection):
    """A connection left the pool."""

    reason: str
    """`"expired"`, `"unhealthy"`, `"evicted"` or `"pool closed"`."""
    age: float


@dataclass(frozen=True, slots=True, kw_only=True)
class Acquired(_OfConnection):
    """A connection was lent."""

    waited: float


@dataclass(frozen=True, slots=True, kw_only=True)
class Released(_OfConnection):
    """A lease ended."""

    held_for: float


@dataclass(frozen=True, slots=True, kw_only=True)
class StatementStarted(_OfConnection):
    """A statement is about to be sent. Its arguments are left out: they may be secrets."""

    sql: str


@dataclass(frozen=True, slots=True, kw_only=True)
class StatementFinished(_OfConnection):
    """A statement returned, raised or was cancelled."""

    sql: str
    duration: float
    error: BaseException | None


@dataclass(frozen=True, slots=True, kw_only=True)
class Notice(_OfConnection):
    """The server sent a notice or a warning."""

    severity: str
    sqlstate: str
    message: str


class Instrument:
    """Override any of these, and pass instances to `open_pool(instruments=[...])`.

    They must not block. One that raises is disabled, with a `RuntimeWarning`. `acquired`,
    `statement_started` and `statement_finished` run in the caller's task and context.
    """

    def connection_opened(self, record: ConnectionOpened, /) -> None:
        """Called once a new connection has passed `after_connect`."""

    def connect_failed(self, record: ConnectFailed, /) -> None:
        """Called for each failed attempt, whether or not a caller sees it."""

    def connection_closed(self, record: ConnectionClosed, /) -> None:
        """Called when the pool gives up a connection."""

    def acquired(self, record: Acquired, /) -> None:
        """Called as a lease begins, also the one behind `pool.fetch`."""

    def released(self, record: Released, /) -> None:
        """Called as a lease ends."""

    def statement_started(self, record: StatementStarted, /) -> None:
        """Called for each of the program's calls; not for BEGIN, COMMIT or clean-up."""

    def statement_finished(self, record: StatementFinished, /) -> None:
        """Called once for each `statement_started`."""

    def notice(self, record: Notice, /) -> None:
        """Called for each notice, such as `RAISE NOTICE` sends."""
