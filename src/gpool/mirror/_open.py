"""Opening a target, which is when its driver is imported."""

from contextlib import AbstractAsyncContextManager
from typing import Any

from .._util.misuse import Opening
from . import _postgres
from ._target import Target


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
