"""Every name that gpool takes from psycopg beyond its documented API.

tests/test_undocumented.py says which one moved, if one does.
"""

import ctypes
import inspect
from typing import Any, cast

from psycopg import Connection, pq
from psycopg._copy_base import format_row_binary, format_row_text
from psycopg.errors import error_from_result
from psycopg.pq.abc import PGconn, PGresult

__all__ = [
    "adapter_connection",
    "error_from_result",
    "format_row_binary",
    "format_row_text",
    "memory_size",
]


class _AdapterConnection:
    def __init__(self, pgconn: PGconn) -> None:
        self.pgconn = pgconn


def adapter_connection(pgconn: PGconn) -> Connection[Any]:
    """Stand in for psycopg's connection, of which adapters read only `pgconn`."""
    return cast(Connection[Any], _AdapterConnection(pgconn))


try:
    # psycopg does not wrap this function, but its extension module links to the libpq that has it.
    _memory_size: Any = ctypes.PyDLL(inspect.getfile(pq.PGconn)).PQresultMemorySize
    _memory_size.argtypes, _memory_size.restype = [ctypes.c_void_p], ctypes.c_size_t
except (OSError, AttributeError):
    _memory_size = None


def memory_size(result: PGresult) -> int:
    """Return the bytes that libpq holds for a result, or 0 if this psycopg cannot tell."""
    return 0 if _memory_size is None else int(_memory_size(cast(Any, result).pgresult_ptr))
