"""PostgreSQL's public pool classes, and their options."""

from .connection import Connection
from .executor import Executor, Transaction
from .multiplexed import Multiplexed
from .options import PoolOptions, UnnamedPoolOptions
from .pool import Pool, open_pool

__all__ = [
    "Connection",
    "Executor",
    "Multiplexed",
    "Pool",
    "PoolOptions",
    "Transaction",
    "UnnamedPoolOptions",
    "open_pool",
]
