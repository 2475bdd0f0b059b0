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


def open_by_vendor(kind: str, vendor: str, conninfo: str, options: dict[str, Any]) -> Opening[Any]:
    known = _factories[kind]
    if _options.text("vendor", vendor) == "postgres" and vendor not in known:
        importlib.import_module("gpool.postgres")
    if vendor not in known:
        raise VendorNotRegisteredError(
            f"no {kind} vendor {vendor!r}; import its package first. "
            f"Known: {', '.join(sorted({'postgres', *known}))}"
        )
    return Opening(known[vendor](conninfo, **options), f"gpool.open_{kind}(...) as {kind}")
