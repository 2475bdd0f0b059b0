"""The PostgreSQL pool: its driver, statements, transactions, COPY, batches and LISTEN."""

from .connection import Connection
from .options import PoolOptions, UnnamedPoolOptions
from .pool import Pool, open_pool
from .transaction import Transaction

__all__ = ["Connection", "Pool", "PoolOptions", "Transaction", "UnnamedPoolOptions", "open_pool"]
