"""Vendors by name: gpool's own, which are imported on first use, and those of a program."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING, Any

from .._api.errors import InvalidConfigError, VendorNotRegisteredError
from .._util import checks
from .._util.misuse import Opening
from .._util.redaction import shown

if TYPE_CHECKING:
    from .. import cdc
    from .._api.interfaces import Pool

Factory = Callable[..., AbstractAsyncContextManager[Any]]

_factories: dict[str, dict[str, Factory]] = {"pool": {}, "subscriber": {}}

# These are never registered, so a program's own vendor of the same name always wins.
_BUILT_IN = {
    "pool": {
        "dbapi": "gpool.dbapi._generic",
        "mysql": "gpool.dbapi._mysql",
        "postgres": "gpool.postgres._pool",
        "sqlite": "gpool.dbapi._sqlite",
    },
    "subscriber": {"postgres": "gpool.postgres._replication"},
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
    _factories[kind][checks.text("vendor", vendor)] = factory


def takes_a_name(vendor: object) -> bool:
    """Whether this is one of gpool's own pool vendors. Others may have no `name` option."""
    own = vendor in list(_BUILT_IN["pool"]) and vendor not in _factories["pool"]
    return own or vendor == "postgres"


def open_by_vendor(kind: str, vendor: str, conninfo: str, options: dict[str, Any]) -> Opening[Any]:
    factory = _find(kind, checks.text("vendor", vendor))
    return Opening(factory(conninfo, **options), f"gpool.open_{kind}(...) as {kind}")


def _find(kind: str, vendor: str) -> Factory:
    registered, built_in = _factories[kind], _BUILT_IN[kind]
    if vendor in registered:
        return registered[vendor]
    if vendor in built_in:
        factory: Factory = getattr(importlib.import_module(built_in[vendor]), f"open_{kind}")
        return factory
    has_a_pool = vendor in _BUILT_IN["pool"]
    fix = "change streams are PostgreSQL-only" if has_a_pool else "import its package first"
    known = ", ".join(sorted({*built_in, *registered}))
    raise VendorNotRegisteredError(f"no {kind} vendor {shown(vendor)}; {fix}. Known: {known}")
