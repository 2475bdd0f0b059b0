"""Several pools, clusters and subscribers under one block."""

from __future__ import annotations

from collections.abc import AsyncIterator, Iterable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import TYPE_CHECKING, Any, Final, Literal, Unpack, overload

import trio

from .._util.misuse import Opening
from .._util.nursery import Background, open_background, without_cancellations
from . import functions
from .cluster import open_cluster
from .members import Members
from .registry import takes_a_name

if TYPE_CHECKING:
    from os import PathLike

    from .. import cdc, dbapi, postgres
    from .._api.interfaces import Pool
    from ..dbapi._options import UnnamedDbapiOptions, UnnamedMysqlOptions, UnnamedSqliteOptions
    from ..postgres._cluster import UnnamedClusterOptions
    from ..postgres._pool import UnnamedPoolOptions
    from ..postgres._replication import SubscriberOptions

DEFAULT: Final = "default"
"""The name of the pool and the subscriber given to `open_engine`."""


class Engine:
    """Pools, clusters and subscribers by name, from `open_engine`. They share only a lifetime.

    Registering a name again replaces its member without closing it. One that the engine
    opened still closes with the engine.
    """

    def __init__(self, background: Background) -> None:
        self._pools: Members[Pool] = Members("pool", background)
        self._clusters: Members[postgres.Cluster] = Members("cluster", background)
        self._subscribers: Members[cdc.Subscriber] = Members("subscriber", background)
        self._closed = trio.Event()
        self._failure: ExceptionGroup[Exception] | None = None

    @overload
    async def open_pool(
        self,
        name: str,
        conninfo: str = "",
        *,
        vendor: Literal["postgres"] = ...,
        **options: Unpack[UnnamedPoolOptions],
    ) -> postgres.Pool: ...
    @overload
    async def open_pool(
        self,
        name: str,
        conninfo: str | PathLike[str],
        *,
        vendor: Literal["sqlite"],
        **options: Unpack[UnnamedSqliteOptions],
    ) -> dbapi.Pool: ...
    @overload
    async def open_pool(
        self,
        name: str,
        conninfo: str,
        *,
        vendor: Literal["mysql"],
        **options: Unpack[UnnamedMysqlOptions],
    ) -> dbapi.Pool: ...
    @overload
    async def open_pool(
        self, name: str, *, vendor: Literal["dbapi"], **options: Unpack[UnnamedDbapiOptions]
    ) -> dbapi.Pool: ...
    @overload
    async def open_pool(
        self, name: str, conninfo: str = "", *, vendor: str, **options: object
    ) -> Pool: ...
    async def open_pool(self, name: str, conninfo: Any = "", **options: Any) -> Any:
        """Open a pool as `gpool.open_pool` would, register it, and return it."""
        if takes_a_name(options.get("vendor", "postgres")):
            options["name"] = name
        return await self._pools.open(name, functions.open_pool(conninfo, **options))

    def add_pool(self, name: str, pool: Pool) -> None:
        """Adopt an open pool, to be closed with the engine."""
        self._pools.add(name, pool)

    def pool(self, name: str = DEFAULT) -> Pool:
        """Return a pool, or raise `NotRegisteredError`."""
        return self._pools.get(name)

    def pools(self) -> list[str]:
        """Return the pools' names."""
        return list(self._pools.by_name)

    async def remove_pool(self, name: str) -> None:
        """Unregister a pool and close it."""
        await self._pools.remove(name)

    async def open_cluster(
        self,
        name: str,
        conninfo: str | Iterable[str] = "",
        **options: Unpack[UnnamedClusterOptions],
    ) -> postgres.Cluster:
        """Open a cluster as `gpool.open_cluster` would, register it, and return it."""
        return await self._clusters.open(name, open_cluster(conninfo, name=name, **options))

    def add_cluster(self, name: str, cluster: postgres.Cluster) -> None:
        """Adopt an open cluster, to be closed with the engine."""
        self._clusters.add(name, cluster)

    def cluster(self, name: str = DEFAULT) -> postgres.Cluster:
        """Return a cluster, or raise `NotRegisteredError`."""
        return self._clusters.get(name)

    def clusters(self) -> list[str]:
        """Return the clusters' names."""
        return list(self._clusters.by_name)

    async def remove_cluster(self, name: str) -> None:
        """Unregister a cluster and close it."""
        await self._clusters.remove(name)

    @overload
    async def open_subscriber(
        self,
        name: str,
        conninfo: str = "",
        *,
        vendor: Literal["postgres"] = ...,
        **options: Unpack[SubscriberOptions],
    ) -> postgres.Subscriber: ...
    @overload
    async def open_subscriber(
        self, name: str, conninfo: str = "", *, vendor: str, **options: object
    ) -> cdc.Subscriber: ...
    async def open_subscriber(self, name: str, conninfo: str = "", **options: Any) -> Any:
        """Open a subscriber as `gpool.open_subscriber` would, register it, and return it."""
        return await self._subscribers.open(name, functions.open_subscriber(conninfo, **options))

    def add_subscriber(self, name: str, subscriber: cdc.Subscriber) -> None:
        """Adopt an open subscriber, to be closed with the engine."""
        self._subscribers.add(name, subscriber)

    def subscriber(self, name: str = DEFAULT) -> cdc.Subscriber:
        """Return a subscriber, or raise `NotRegisteredError`."""
        return self._subscribers.get(name)

    def subscribers(self) -> list[str]:
        """Return the subscribers' names."""
        return list(self._subscribers.by_name)

    async def remove_subscriber(self, name: str) -> None:
        """Unregister a subscriber and close it."""
        await self._subscribers.remove(name)

    async def aclose(self) -> None:
        """Close the subscribers, then the rest, and raise any failures as an `ExceptionGroup`.

        Calling it again repeats that result. If cancelled, it still closes every member.
        """
        await self._close()
        if self._failure is not None:
            raise self._failure
        await trio.lowlevel.checkpoint()

    @asynccontextmanager
    async def _closing(self) -> AsyncIterator[None]:
        """Close the engine after a block. An error from the block outranks a failure to close."""
        try:
            yield
        except BaseException as error:
            await self._close()  # noqa: ASYNC102 - raises no Cancelled
            if self._failure is not None and self._failure is not error:
                if without_cancellations(error) is None:  # A cancel scope would swallow a note.
                    raise self._failure from None  # noqa: ASYNC104
                error.add_note(f"Closing the engine failed too: {self._failure.exceptions!r}")
            raise
        await self.aclose()

    @trio.lowlevel.enable_ki_protection
    async def _close(self) -> None:
        if self._pools.closed:
            with trio.CancelScope(shield=True):  # Bounded, as each member's close is.
                await self._closed.wait()
            return
        kinds = self._subscribers, self._pools, self._clusters
        for members in kinds:
            members.closed = True
        try:
            failures = [error for members in kinds for error in await members.close_all()]
            if failures:
                self._failure = ExceptionGroup("some of the engine's members failed", failures)
        finally:
            self._closed.set()


def open_engine(
    pool: Pool | None = None, subscriber: cdc.Subscriber | None = None
) -> AbstractAsyncContextManager[Engine, None]:
    """Open an engine, for the length of an `async with` block. It adopts these as `DEFAULT`."""
    return Opening(_open_engine(pool, subscriber), "gpool.open_engine() as engine")


@asynccontextmanager
async def _open_engine(
    pool: Pool | None, subscriber: cdc.Subscriber | None
) -> AsyncIterator[Engine]:
    async with open_background() as background:
        engine = Engine(background)
        if pool is not None:
            engine.add_pool(DEFAULT, pool)
        if subscriber is not None:
            engine.add_subscriber(DEFAULT, subscriber)
        async with engine._closing():
            await trio.lowlevel.checkpoint()
            yield engine
