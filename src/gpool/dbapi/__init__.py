"""Pools over blocking drivers: the vendors `"sqlite"`, `"mysql"` and `"dbapi"`.

Each connection has a thread of its own, in which its driver runs. `gpool.open_pool` imports a
vendor's module when it is asked for, so importing this package loads no driver.
"""

from ._executor import Connection, Result, Transaction
from ._pool import Pool

__all__ = ["Connection", "Pool", "Result", "Transaction"]
