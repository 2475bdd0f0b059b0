"""PostgreSQL connection pooling and change data capture for trio."""

from importlib import import_module as _import_module

from ._api.batch import Batch
from ._api.errors import (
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
from ._api.instrument import (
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
from ._api.interfaces import (
    Acquisition,
    Batcher,
    BulkCopier,
    Connection,
    Executor,
    Notifier,
    Occupancy,
    ParamsExecutor,
    Pool,
    Rows,
    Transaction,
)
from ._api.notification import Notification, NotificationGap
from ._api.statistics import LeaseInfo, PoolRates, PoolStatistics
from ._opening.cluster import open_cluster
from ._opening.engine import DEFAULT, Engine, open_engine
from ._opening.functions import open_pool, open_subscriber
from ._opening.registry import register_pool, register_subscriber
from ._rows import Result, Row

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
    "ParamsExecutor",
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


_SUBPACKAGES = ("cdc", "dbapi", "mirror", "postgres", "relay", "sqlalchemy", "testing")


def _import_subpackage(name: str) -> object:
    """Let `gpool.cdc` and its like be used after a plain `import gpool`, which loads none."""
    if name not in _SUBPACKAGES:
        raise AttributeError(f"module 'gpool' has no attribute {name!r}")
    return _import_module(f"gpool.{name}")


# Assigned where type checkers do not look, since it would make them accept any name.
globals()["__getattr__"] = _import_subpackage
