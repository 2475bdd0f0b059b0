"""Vendors by name, and the functions that open their pools and subscribers."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING, Any, Literal, Unpack, overload

from . import _options
from ._errors import InvalidConfigError, VendorNotRegisteredError
from ._misuse import Opening

if TYPE_CHECKING:
    from . import cdc, postgres
    from ._interfaces import Pool
    from .postgres._pool import PoolOptions
    from .postgres._replication import SubscriberOptions

Factory = Callable[..., AbstractAsyncContextManager[Any]]

_factories: dict[str, dict[str, Factory]] = {"pool": {}, "subscriber": {}}


def register_pool(vendor: str, factory: Callable[..., AbstractAsyncContextManager[Pool]]) -> None:
    """Make `open_pool(conninfo, vendor=vendor, **options)` call `factory(conninfo, **options)`."""
    _register("pool", vendor, factory)


def register_subscriber(
    vendor: str, factory: Callable[..., AbstractAsyncContextManager[cdc.Subscriber]]
) -> None:
    """Like `register_pool`, for `open_subscriber`."""
    _register("subscriber", vendor, factory)


def _register(kind: str, vendor: str, factory: Factory) -> None:
    if not callable(factory):
        raise InvalidConfigError(
            f"factory must be a function that returns an async context manager, not {factory!r}"
        )
    _factories[kind][_options.text("vendor", vendor)] = factory


def _open(kind: str, vendor: str, conninfo: str, options: dict[str, Any]) -> Opening[Any]:
    known = _factories[kind]
    if _options.text("vendor", vendor) == "postgres" and vendor not in known:
        importlib.import_module("gpool.postgres")
    if vendor not in known:
        raise VendorNotRegisteredError(
            f"no {kind} vendor {vendor!r}; import its package first. "
            f"Known: {', '.join(sorted({'postgres', *known}))}"
        )
    return Opening(known[vendor](conninfo, **options), f"gpool.open_{kind}(...) as {kind}")


@overload
def open_pool(
    conninfo: str = "", *, vendor: Literal["postgres"] = ..., **options: Unpack[PoolOptions]
) -> AbstractAsyncContextManager[postgres.Pool, None]: ...
@overload
def open_pool(
    conninfo: str = "", *, vendor: str, **options: object
) -> AbstractAsyncContextManager[Pool, None]: ...
def open_pool(conninfo: str = "", *, vendor: str = "postgres", **options: Any) -> Any:
    """Open a connection pool, for the length of an `async with` block.

    Options are checked here, before any I/O. Entering connects, unless `lazy=True`, and
    raises the real cause if it cannot. Leaving closes the pool, also when cancelled.
    """
    return _open("pool", vendor, conninfo, options)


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
    return _open("subscriber", vendor, conninfo, options)
