"""The PostgreSQL vendor, with every capability."""

from .._registry import register_pool, register_subscriber
from . import _cdc, _pool
from ._cdc import Subscriber
from ._pool import Connection, Pool, Transaction

__all__ = ["Connection", "Pool", "Subscriber", "Transaction"]

register_pool("postgres", _pool.open_pool)
register_subscriber("postgres", _cdc.open_subscriber)
