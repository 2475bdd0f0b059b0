"""`open_cluster`, which loads the PostgreSQL driver only when it is called."""

from __future__ import annotations

import importlib
from collections.abc import Iterable
from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING, Unpack

from .._util.misuse import Opening

if TYPE_CHECKING:
    from .. import postgres
    from ..postgres._cluster import ClusterOptions


def open_cluster(
    conninfo: str | Iterable[str] = "", **options: Unpack[ClusterOptions]
) -> AbstractAsyncContextManager[postgres.Cluster, None]:
    """Open a pool for a PostgreSQL primary and each replica, for an `async with` block.

    Give a connection string for each server, or one that lists them all, in any order. The
    options are the pool's, and `max_lag`, `max_wait` and `fallback`. They are checked here,
    before any I/O. Entering needs one server that answers, unless `lazy=True`.
    """
    opener = importlib.import_module("gpool.postgres._cluster").open_cluster
    return Opening(opener(conninfo, **options), "gpool.open_cluster(...) as cluster")
