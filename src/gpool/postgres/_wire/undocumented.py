"""Every name that gpool takes from psycopg beyond its documented API.

tests/test_undocumented.py says which one moved, if one does.
"""

from typing import Any, cast

from psycopg import Connection
from psycopg._copy_base import format_row_binary, format_row_text
from psycopg.errors import error_from_result
from psycopg.pq.abc import PGconn

__all__ = ["adapter_connection", "error_from_result", "format_row_binary", "format_row_text"]


class _AdapterConnection:
    def __init__(self, pgconn: PGconn) -> None:
        self.pgconn = pgconn


def adapter_connection(pgconn: PGconn) -> Connection[Any]:
    """Stand in for psycopg's connection, of which adapters read only `pgconn`."""
    return cast(Connection[Any], _AdapterConnection(pgconn))
