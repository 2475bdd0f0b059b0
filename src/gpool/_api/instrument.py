"""Hooks for metrics and tracing. Records may gain fields; durations are seconds."""

from dataclasses import dataclass
from typing import Literal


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
    error: Exception | None = None
    """Why a ping or a clean-up failed, if that is why it left."""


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


@dataclass(frozen=True, slots=True, kw_only=True)
class TransactionFinished(_OfConnection):
    """A transaction block's outermost transaction ended."""

    outcome: Literal["committed", "rolled back", "unknown"]
    duration: float
    error: BaseException | None
    """What ended it: the body's error, a cancellation, or the failure of its COMMIT."""


@dataclass(frozen=True, slots=True, kw_only=True)
class StreamReconnected:
    """A change stream lost its link, and has a new one."""

    slot_name: str
    error: Exception
    """Why the old link was lost."""
    duration: float
    """How long the stream was without a link."""


@dataclass(frozen=True, slots=True, kw_only=True)
class LoadStarted:
    """A change stream began to read existing rows."""

    slot_name: str
    tables: tuple[str, ...]


@dataclass(frozen=True, slots=True, kw_only=True)
class LoadFinished:
    """A load read its last row, or broke off."""

    slot_name: str
    tables: tuple[str, ...]
    rows: int
    duration: float
    error: BaseException | None


class Instrument:
    """Override any of these, and pass instances as `instruments` to a pool or a subscriber.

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

    def transaction_finished(self, record: TransactionFinished, /) -> None:
        """Called as a transaction commits or rolls back; not for savepoints."""

    def notice(self, record: Notice, /) -> None:
        """Called for each notice, such as `RAISE NOTICE` sends."""

    def stream_reconnected(self, record: StreamReconnected, /) -> None:
        """Called when a subscriber's stream has replaced a lost link."""

    def load_started(self, record: LoadStarted, /) -> None:
        """Called as a subscriber's stream begins a load, or begins it again."""

    def load_finished(self, record: LoadFinished, /) -> None:
        """Called once for each `load_started`."""
