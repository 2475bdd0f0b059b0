"""Every name that gpool takes from psycopg beyond its documented API.

tests/test_undocumented.py says which one moved, if one does.
"""

import struct
from typing import Any, cast

from psycopg import Connection, DataError
from psycopg._copy_base import format_row_binary, format_row_text
from psycopg.adapt import Transformer
from psycopg.errors import error_from_result
from psycopg.pq import Format
from psycopg.pq.abc import PGconn

__all__ = [
    "adapter_connection",
    "binary_ints_wrap",
    "error_from_result",
    "format_row_binary",
    "format_row_text",
]


class _AdapterConnection:
    def __init__(self, pgconn: PGconn) -> None:
        self.pgconn = pgconn


def adapter_connection(pgconn: PGconn) -> Connection[Any]:
    """Stand in for psycopg's connection, of which adapters read only `pgconn`."""
    return cast(Connection[Any], _AdapterConnection(pgconn))


def binary_ints_wrap() -> bool:
    """Whether this psycopg, as 3.3.5 and earlier do, silently wraps an int that is too large."""
    transformer = Transformer()
    transformer.set_dumper_types([23], Format.BINARY)
    try:
        format_row_binary([2**31], transformer, bytearray())
    except (DataError, OverflowError, struct.error):
        return False
    return True
