"""The PostgreSQL vendor, with every capability."""

from .._registry import register_pool, register_subscriber
from . import _pool, _replication
from ._pool import Connection, Pool, Transaction
from ._replication import Subscriber

__all__ = ["Connection", "Pool", "Subscriber", "Transaction"]

register_pool("postgres", _pool.open_pool)
register_subscriber("postgres", _replication.open_subscriber)
