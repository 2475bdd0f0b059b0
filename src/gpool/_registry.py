"""Vendors by name. Each registers itself here when it is imported."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING, Any

from . import _options
from ._errors import InvalidConfigError, VendorNotRegisteredError
from ._misuse import Opening

if TYPE_CHECKING:
    from . import cdc
    from ._interfaces import Pool

Factory = Callable[..., AbstractAsyncContextManager[Any]]

_factories: dict[str, dict[str, Factory]] = {"pool": {}, "subscriber": {}}

# These are never registered, so a program's own vendor of the same name always wins.
_THREADED = {
    "dbapi": "gpool.dbapi._generic",
    "mysql": "gpool.dbapi._mysql",
    "sqlite": "gpool.dbapi._sqlite",
}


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


def takes_a_name(vendor: object) -> bool:
    """Whether this is one of gpool's own pool vendors. Others may have no `name` option."""
    return vendor == "postgres" or (vendor in list(_THREADED) and vendor not in _factories["pool"])


def open_by_vendor(kind: str, vendor: str, conninfo: str, options: dict[str, Any]) -> Opening[Any]:
    factory = _find(kind, _options.text("vendor", vendor))
    return Opening(factory(conninfo, **options), f"gpool.open_{kind}(...) as {kind}")


def _find(kind: str, vendor: str) -> Factory:
    known, threaded = _factories[kind], _THREADED if kind == "pool" else {}
    if vendor == "postgres" and vendor not in known:
        importlib.import_module("gpool.postgres")
    if vendor in known:
        return known[vendor]
    if vendor in threaded:
        factory: Factory = importlib.import_module(threaded[vendor]).open_pool
        return factory
    fix = (
        "change streams are PostgreSQL-only" if vendor in _THREADED else "import its package first"
    )
    raise VendorNotRegisteredError(
        f"no {kind} vendor {vendor!r}; {fix}. "
        f"Known: {', '.join(sorted({'postgres', *threaded, *known}))}"
    )
