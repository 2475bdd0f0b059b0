"""PostgreSQL connection pooling and change data capture for trio."""

from ._batch import Batch
from ._cluster import open_cluster
from ._engine import DEFAULT, Engine, open_engine
from ._errors import (
    CommitUnknownError,
    ConnectError,
    ConnectionReleasedError,
    Error,
    InvalidConfigError,
    LeaseWarning,
    NotRegisteredError,
    PoolClosedError,
    PoolDeadlockError,
    PoolTimeoutError,
    RowsClosedError,
    TooManyWaitersError,
    TransactionAbortedError,
    TransactionClosedError,
    VendorNotRegisteredError,
)
from ._instrument import (
    Acquired,
    ConnectFailed,
    ConnectionClosed,
    ConnectionOpened,
    Instrument,
    LoadFinished,
    LoadStarted,
    Notice,
    Released,
    StatementFinished,
    StatementStarted,
    StreamReconnected,
    TransactionFinished,
)
from ._interfaces import (
    Acquisition,
    Batcher,
    BulkCopier,
    Connection,
    Executor,
    Notifier,
    Occupancy,
    Pool,
    Rows,
    Transaction,
)
from ._notification import Notification, NotificationGap
from ._open import open_pool, open_subscriber
from ._registry import register_pool, register_subscriber
from ._rows import Result, Row
from ._statistics import LeaseInfo, PoolRates, PoolStatistics

__all__ = [
    "DEFAULT",
    "Acquired",
    "Acquisition",
    "Batch",
    "Batcher",
    "BulkCopier",
    "CommitUnknownError",
    "ConnectError",
    "ConnectFailed",
    "Connection",
    "ConnectionClosed",
    "ConnectionOpened",
    "ConnectionReleasedError",
    "Engine",
    "Error",
    "Executor",
    "Instrument",
    "InvalidConfigError",
    "LeaseInfo",
    "LeaseWarning",
    "LoadFinished",
    "LoadStarted",
    "NotRegisteredError",
    "Notice",
    "Notification",
    "NotificationGap",
    "Notifier",
    "Occupancy",
    "Pool",
    "PoolClosedError",
    "PoolDeadlockError",
    "PoolRates",
    "PoolStatistics",
    "PoolTimeoutError",
    "Released",
    "Result",
    "Row",
    "Rows",
    "RowsClosedError",
    "StatementFinished",
    "StatementStarted",
    "StreamReconnected",
    "TooManyWaitersError",
    "Transaction",
    "TransactionAbortedError",
    "TransactionClosedError",
    "TransactionFinished",
    "VendorNotRegisteredError",
    "open_cluster",
    "open_engine",
    "open_pool",
    "open_subscriber",
    "register_pool",
    "register_subscriber",
]


def _load_relay(name: str) -> object:
    """Let `gpool.relay` be used after a plain `import gpool`, which does not load it."""
    if name != "relay":
        raise AttributeError(f"module 'gpool' has no attribute {name!r}")
    return __import__("gpool.relay").relay


# Assigned where type checkers do not look, since it would make them accept any name.
globals()["__getattr__"] = _load_relay
