"""Every name that gpool takes from psycopg beyond its documented API.

These are why psycopg's version has an upper bound. Its documented API offers compiled COPY rows,
and adapters that know a session's settings, only on a connection of its own, which cannot run on
trio. tests/test_undocumented.py says which name moved, if one does.
"""

import ctypes
import inspect
from typing import Any, cast

from psycopg import Connection, OperationalError, pq
from psycopg._copy_base import format_row_binary, format_row_text
from psycopg.errors import error_from_result
from psycopg.pq.abc import PGconn, PGresult

__all__ = [
    "adapter_connection",
    "error_from_result",
    "format_row_binary",
    "format_row_text",
    "memory_size",
    "sync_without_flush",
]


class _AdapterConnection:
    def __init__(self, pgconn: PGconn) -> None:
        self.pgconn = pgconn


def adapter_connection(pgconn: PGconn) -> Connection[Any]:
    """Stand in for psycopg's connection, of which adapters read only `pgconn`."""
    return cast(Connection[Any], _AdapterConnection(pgconn))


def _from_libpq(name: str, returns: type) -> Any:
    """psycopg does not wrap these functions, but its extension module links to their libpq."""
    try:
        function = getattr(ctypes.PyDLL(inspect.getfile(pq.PGconn)), name)
    except (OSError, AttributeError):
        return None
    function.argtypes, function.restype = [ctypes.c_void_p], returns
    return function


_memory_size = _from_libpq("PQresultMemorySize", ctypes.c_size_t)
_send_pipeline_sync = _from_libpq("PQsendPipelineSync", ctypes.c_int)


def memory_size(result: PGresult) -> int:
    """Return the bytes that libpq holds for a result, or 0 if this psycopg cannot tell."""
    return 0 if _memory_size is None else int(_memory_size(cast(Any, result).pgresult_ptr))


def sync_without_flush(pgconn: Any) -> None:
    """Like `pipeline_sync`, which makes a system call each time. The caller must flush."""
    if _send_pipeline_sync is None:
        pgconn.pipeline_sync()
    elif not _send_pipeline_sync(pgconn.pgconn_ptr):  # libpq refuses a closed one's NULL.
        raise OperationalError(f"failed to sync pipeline: {pgconn.get_error_message()}")
