"""The cluster, as the program sees it."""

from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Any, Literal

import trio
from trio.lowlevel import enable_ki_protection

from ..._api.statistics import PoolStatistics
from ..._util import checks
from ..._util.nursery import open_background
from ...cdc import LSN
from .monitor import SILENCE
from .options import ClusterConfig
from .primary import Primary
from .replica import After, Replica, read_after
from .router import Router
from .routes import ReadRoute
from .server import Server


@dataclass(frozen=True, slots=True, kw_only=True)
class Member:
    """A snapshot of one server of a cluster."""

    host: str
    port: int
    role: Literal["primary", "replica", "deposed"] | None
    """`"deposed"` claims to be the primary, on an old timeline. `None` is down, or a stranger."""
    healthy: bool
    """Whether calls are sent to it."""
    problem: str | None
    """Why not, for people to read."""
    lag: float | None
    """The most seconds by which it was behind the primary when last asked, if that is known."""
    statistics: PoolStatistics


class Cluster:
    """A primary and its replicas, from `gpool.open_cluster`. Any task of the run may use it."""

    def __init__(self, router: Router) -> None:
        self._router = router
        self._primary = Primary(router)
        self._any_replica = Replica(ReadRoute(router, 0, False, router.config.fallback))

    def __repr__(self) -> str:
        members = self.members()
        state = f"{sum(each.healthy for each in members)} of {len(members)} servers healthy"
        return f"<gpool.postgres.Cluster, {'closed' if self._router.closed else state}>"

    @property
    def primary(self) -> Primary:
        """A pool on the primary. A reference to it follows every promotion."""
        return self._primary

    def replica(self, after: After = None, *, fallback: bool | None = None) -> Replica:
        """Return the pool's calls, for reading. Each call or transaction chooses its own replica.

        With `after`, reads see everything that was committed up to there. Give it what
        `current_lsn` returned, an event's `checkpoint` or `position`, or their text. `fallback`
        overrides the cluster's option.
        """
        if after is None and fallback is None:
            return self._any_replica
        router = self._router
        target, streamed = (0, False) if after is None else read_after(after, router)
        fallback = router.config.fallback if fallback is None else checks.flag("fallback", fallback)
        return Replica(ReadRoute(router, target, streamed, fallback))

    async def current_lsn(self) -> LSN:
        """Return a place in the primary's log that lies past every commit made so far."""
        # Not the write or flush LSN, which can lie before a commit with synchronous_commit=off.
        text = await self._primary.fetchval("SELECT pg_catalog.pg_current_wal_insert_lsn()::text")
        return LSN(self._router.end_of_record(LSN(text)))

    def members(self) -> list[Member]:
        """Return the state of each server, in the order given. This does no I/O."""
        return [self._describe(server) for server in self._router.servers]

    async def aclose(self) -> None:
        """Close every server's pool, as leaving the block does."""
        await self._primary.aclose()

    def _describe(self, server: Server) -> Member:
        standing = self._router.topology.standings[server]
        return Member(
            host=server.address.host,
            port=server.address.port,
            role=standing.role,
            healthy=standing.problem is None and not self._router.closed,
            problem="the cluster is closed" if self._router.closed else standing.problem,
            lag=standing.lag,
            statistics=server.lender.statistics(),
        )


def open_cluster(conninfo: object, **options: Any) -> AbstractAsyncContextManager[Cluster]:
    return _open_cluster(ClusterConfig(conninfo, options))


@asynccontextmanager
@enable_ki_protection
async def _open_cluster(config: ClusterConfig) -> AsyncIterator[Cluster]:
    # The monitors outlast the pools, so a primary can still be deposed during their grace.
    async with open_background() as background, AsyncExitStack() as pools:
        router = Router(config, background)
        opened: list[Server] = []
        try:
            for server in router.servers:
                await pools.enter_async_context(server.open())
                opened.append(server)
            if config.lazy:
                background.start_soon(router.survey, name="gpool survey")
            else:
                await router.survey()
                router.check_survey()
                if config.pool.after_connect is not None:
                    await _try_each_replica(router)
            yield Cluster(router)
        finally:
            router.close()
            for server in opened:  # Side by side, so that close_timeout passes only once.
                background.start_soon(server.lender.shut_down, name="gpool close")
    await trio.lowlevel.checkpoint_if_cancelled()


async def _try_each_replica(router: Router) -> None:
    """A hook that writes fails only on replicas, and `members()` should show it from the start."""

    async def connect(server: Server) -> None:
        with suppress(Exception):  # The server keeps the reason.
            (await server.client.borrow()).release()

    with trio.move_on_after(SILENCE):
        async with trio.open_nursery() as nursery:
            for server, _ in router.topology.rotation:
                nursery.start_soon(connect, server)
