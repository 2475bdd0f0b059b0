"""`open_pool` and `open_subscriber`, typed so that a checker sees each vendor's own classes."""

from __future__ import annotations

from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING, Any, Literal, Unpack, overload

from .registry import open_by_vendor

if TYPE_CHECKING:
    from os import PathLike

    from .. import cdc, dbapi, postgres
    from .._api.interfaces import Pool
    from ..dbapi._options import DbapiOptions, MysqlOptions, SqliteOptions
    from ..postgres._pool import PoolOptions
    from ..postgres._replication import SubscriberOptions


@overload
def open_pool(
    conninfo: str = "", *, vendor: Literal["postgres"] = ..., **options: Unpack[PoolOptions]
) -> AbstractAsyncContextManager[postgres.Pool, None]: ...
@overload
def open_pool(
    conninfo: str | PathLike[str], *, vendor: Literal["sqlite"], **options: Unpack[SqliteOptions]
) -> AbstractAsyncContextManager[dbapi.Pool, None]: ...
@overload
def open_pool(
    conninfo: str, *, vendor: Literal["mysql"], **options: Unpack[MysqlOptions]
) -> AbstractAsyncContextManager[dbapi.Pool, None]: ...
@overload
def open_pool(
    *, vendor: Literal["dbapi"], **options: Unpack[DbapiOptions]
) -> AbstractAsyncContextManager[dbapi.Pool, None]: ...
@overload
def open_pool(
    conninfo: str = "", *, vendor: str, **options: object
) -> AbstractAsyncContextManager[Pool, None]: ...
def open_pool(conninfo: Any = "", *, vendor: str = "postgres", **options: Any) -> Any:
    """Open a connection pool, for the length of an `async with` block.

    Options are checked here, before any I/O. Entering connects, unless `lazy=True`, and
    raises the real cause if it cannot. Leaving closes the pool, also when cancelled.
    """
    return open_by_vendor("pool", vendor, conninfo, options)


@overload
def open_subscriber(
    conninfo: str = "", *, vendor: Literal["postgres"] = ..., **options: Unpack[SubscriberOptions]
) -> AbstractAsyncContextManager[postgres.Subscriber, None]: ...
@overload
def open_subscriber(
    conninfo: str = "", *, vendor: str, **options: object
) -> AbstractAsyncContextManager[cdc.Subscriber, None]: ...
def open_subscriber(conninfo: str = "", *, vendor: str = "postgres", **options: Any) -> Any:
    """Open a subscriber to a database's changes, for the length of an `async with` block.

    Options are checked here, before any I/O. Changes flow once `subscribe()` is entered.
    """
    return open_by_vendor("subscriber", vendor, conninfo, options)
