"""Opening a target, which is when its driver is imported."""

from __future__ import annotations

from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING, Any

from .._util.misuse import Opening
from . import _postgres
from ._target import Target

if TYPE_CHECKING:
    from collections.abc import Mapping
    from os import PathLike

    from duckdb import DuckDBPyConnection


def open_postgres(conninfo: str, **options: Any) -> AbstractAsyncContextManager[Target, None]:
    """Connect to the PostgreSQL database that is to have the copy, for an `async with` block.

    Args:
        conninfo: A connection string. It must not lead through a pooler in transaction mode.
        **options: `connect_timeout`, `before_connect`, `settings`, `instruments` and `lazy`, as
            for `gpool.open_pool`.
    """
    opening: Any = Opening(
        _postgres.open_target(conninfo, options), "gpool.mirror.open_postgres(...) as target"
    )
    return opening  # type: ignore[no-any-return]


def open_duckdb(
    database: str | PathLike[str] | DuckDBPyConnection, *, types: Mapping[Any, str] | None = None
) -> AbstractAsyncContextManager[Target, None]:
    """Open the DuckDB database that is to have the copy, for an `async with` block.

    This needs the `duckdb` extra.

    Args:
        database: The path of its file, which is created if it is missing. Or a connection, which
            stays open and yours to query: the mirror makes further connections from it.
        types: DuckDB's type for some columns, such as `{"public.orders.total": "DECIMAL(18,2)"}`.
            A key is `"table.column"`, `"schema.table.column"`, a tuple of those names, or the
            name of a PostgreSQL type. The schema is the target's.
    """
    try:
        from . import _duckdb
    except ModuleNotFoundError as error:
        if error.name != "duckdb":
            raise
        raise ModuleNotFoundError(
            'open_duckdb needs DuckDB: install gpool\'s "duckdb" extra, or pip install duckdb',
            name="duckdb",
        ) from None
    opening: Any = Opening(
        _duckdb.open_target(database, types), "gpool.mirror.open_duckdb(...) as target"
    )
    return opening  # type: ignore[no-any-return]
