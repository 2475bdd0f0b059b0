"""The engine and its connections."""

from collections.abc import AsyncIterator
from typing import TYPE_CHECKING, Any

import sqlalchemy
from sqlalchemy import event
from sqlalchemy.dialects import registry
from sqlalchemy.ext import asyncio as base

import gpool
from gpool.postgres import Pool, Replica
from gpool.postgres._cluster.replica import After

from ._errors import handle_error
from ._internals import adopt_engine, asyncstartablecontext
from ._pool import FRESHER, LeasePool

registry.register("postgresql.gpool", f"{__package__}._dialect", "GpoolDialect")

# SQLAlchemy's options for pooling and connecting, and what does their job here.
_BELONG_TO_THE_POOL = {
    "pool_size": "pass max_conns to open_pool",
    "max_overflow": "pass max_conns to open_pool",
    "pool_timeout": "pass acquire_timeout to open_pool",
    "pool_recycle": "pass max_conn_lifetime to open_pool",
    "pool_pre_ping": "leave it out, as the pool checks its connections",
    "pool_use_lifo": "leave it out",
    "pool_reset_on_return": "leave it out, as the pool always rolls back",
    "pool_logging_name": "pass name to open_pool",
    "echo_pool": "pass instruments to open_pool",
    "poolclass": "leave it out",
    "connect_args": "put these in open_pool's connection string or settings",
    "client_encoding": "leave it out, as it is always UTF8",
    "creator": "pass before_connect or after_connect to open_pool",
    "async_creator": "pass before_connect or after_connect to open_pool",
}


class AsyncConnection(base.AsyncConnection):
    """SQLAlchemy's `AsyncConnection`, on trio. It holds a lease until it is closed."""

    __slots__ = ()

    if not TYPE_CHECKING:  # Type checkers keep the overloads of the method that this replaces.

        @asyncstartablecontext
        async def stream(
            self, statement: Any, parameters: Any = None, *, execution_options: Any = None
        ) -> AsyncIterator[Any]:
            """Like SQLAlchemy's, but an error that leaves the block closes the result too."""
            result = await super().stream(
                statement, parameters, execution_options=execution_options
            )
            try:
                yield result
            except GeneratorExit:  # It was awaited, not entered, so the caller closes it.
                return
            except BaseException:
                await result.close()  # noqa: ASYNC102 - raises no Cancelled
                raise
            await result.close()


class AsyncEngine(base.AsyncEngine):
    """SQLAlchemy's `AsyncEngine`, on trio, from `create_async_engine`."""

    __slots__ = ()

    def connect(self) -> AsyncConnection:
        """Return a connection, which borrows from the pool when it is entered or awaited."""
        return AsyncConnection(self)

    def execution_options(self, **options: Any) -> "AsyncEngine":
        """Return an engine on the same pool whose connections have these options."""
        return AsyncEngine(self.sync_engine.execution_options(**options))

    def after(self, after: After, /) -> "AsyncEngine":
        """Return this replica's engine, with reads that see all that was committed up to `after`.

        `after` is as in `Cluster.replica`. The result shares this engine's caches and listeners,
        so it is cheap enough to make for each request: `sessions(bind=reader.after(cookie))`.
        """
        pool: Any = self.pool
        source = self.get_execution_options().get(FRESHER, pool.source)
        if not isinstance(source, Replica):
            raise TypeError(
                "after() is for an engine made by create_async_engine(cluster.replica())"
            )
        return self.execution_options(**{FRESHER: source.after(after)})


def create_async_engine(pool: Pool | Replica, /, **options: Any) -> AsyncEngine:
    """Return an engine that borrows its connections from `pool`. It needs no closing.

    `pool` may also be a cluster's `primary`, or its `replica()`, whose engine only reads.
    `options` are those of SQLAlchemy's `create_engine`, but for pooling and connecting.
    """
    if not isinstance(pool, Pool | Replica):
        raise TypeError(
            "create_async_engine takes an open PostgreSQL pool, or a cluster's primary or "
            f"replica(), not {type(pool).__name__}: "
            "call it inside `async with gpool.open_pool(dsn) as pool:`"
        )
    for name in options.keys() & _BELONG_TO_THE_POOL:
        raise gpool.InvalidConfigError(
            f"{name} does not apply, since gpool does the pooling: {_BELONG_TO_THE_POOL[name]}"
        )
    engine = sqlalchemy.create_engine("postgresql+gpool://", pool=LeasePool(pool), **options)
    adopt_engine(engine)
    event.listen(engine, "handle_error", handle_error)
    return AsyncEngine(engine)
