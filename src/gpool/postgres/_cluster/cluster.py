"""The cluster, as the program sees it."""

import inspect
import re
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal

import trio
from trio.lowlevel import enable_ki_protection

from ..._api.errors import InvalidConfigError
from ..._api.statistics import PoolStatistics
from ..._util import checks
from ..._util.nursery import open_background
from ...cdc import LSN, Position
from .._pool import Pool
from .options import ClusterConfig
from .router import Router
from .routes import Primary, Replica
from .server import Server
from .topology import Standing

_PLAIN_LSN = re.compile("([0-9A-F]{1,8})/([0-9A-F]{1,8})").fullmatch
_UNHEARD = Standing(None, "it has not been heard yet")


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
        self._any_replica = Replica(router, None, 0, router.config.fallback)

    def __repr__(self) -> str:
        members = self.members()
        state = f"{sum(each.healthy for each in members)} of {len(members)} servers healthy"
        return f"<gpool.postgres.Cluster, {'closed' if self._router.closed else state}>"

    @property
    def primary(self) -> Primary:
        """The pool's calls, on the primary. A reference to this follows every promotion."""
        return self._primary

    def replica(
        self, after: LSN | Position | int | str | None = None, *, fallback: bool | None = None
    ) -> Replica:
        """Return the pool's calls, for reading. Each call or transaction chooses its own replica.

        With `after`, reads see everything that was committed up to there. Give it what
        `current_lsn` returned or an event's `position`, or the text of either. `fallback`
        overrides the cluster's option.
        """
        if after is None and fallback is None:
            return self._any_replica
        router = self._router
        return Replica(
            router,
            after,
            0 if after is None else _target(after),
            router.config.fallback if fallback is None else checks.flag("fallback", fallback),
        )

    async def current_lsn(self) -> LSN:
        """Return a place in the primary's log that lies past every commit made so far."""
        # Not the write or flush LSN, which can lie before a commit with synchronous_commit=off.
        text = await self._primary.fetchval("SELECT pg_catalog.pg_current_wal_insert_lsn()::text")
        return LSN(self._router.end_of_record(LSN(text)))

    def members(self) -> list[Member]:
        """Return the state of each server, in the order given. This does no I/O."""
        return [self._describe(server) for server in self._router.servers]

    def _describe(self, server: Server) -> Member:
        standing = self._router.topology.standings.get(server, _UNHEARD)
        return Member(
            host=server.address.host,
            port=server.address.port,
            role=standing.role,
            healthy=standing.problem is None and not self._router.closed,
            problem="the cluster is closed" if self._router.closed else standing.problem,
            lag=standing.lag,
            statistics=server.pool.statistics(),
        )


def _target(after: object) -> int:
    """Return the position that a replica must have replayed."""
    if type(after) is LSN:
        return after
    if type(after) is str and len(after) < 18 and (target := _read_plain_lsn(after)):
        return target
    try:
        if isinstance(after, str) and ":" in after:
            after = Position.parse(after)
        if isinstance(after, Position):
            # Inside a transaction the LSN is where its commit begins, so replay has to pass it.
            return after.lsn + 1 if after.index else after.lsn
        if isinstance(after, int | str):
            return LSN(after)
    except InvalidConfigError:
        pass
    if inspect.iscoroutine(after):
        after.close()
        raise InvalidConfigError("after is a coroutine: write `await cluster.current_lsn()`")
    raise InvalidConfigError(
        "after must be what `await cluster.current_lsn()` or `event.position` gives, or its "
        f"text, such as '0/16B3748', not {after!r:.80}"
    )


@lru_cache(1024)
def _read_plain_lsn(text: str) -> int:
    """Return the LSN, or 0 if the text needs a closer look.

    Making an `LSN` of it would take as long as all the rest of the routing. The answer is kept
    because a cookie comes back with each of its user's requests.
    """
    found = _PLAIN_LSN(text)
    return int(found[1], 16) << 32 | int(found[2], 16) if found else 0


def open_cluster(conninfo: object, **options: Any) -> AbstractAsyncContextManager[Cluster]:
    return _open_cluster(ClusterConfig(conninfo, options))


@asynccontextmanager
@enable_ki_protection
async def _open_cluster(config: ClusterConfig) -> AsyncIterator[Cluster]:
    # The monitors outlast the pools, so a primary can still be deposed during their grace.
    async with open_background() as background, AsyncExitStack() as pools:
        router = Router(config, background)
        opened: list[Pool] = []
        try:
            for server in router.servers:
                await pools.enter_async_context(server.open())
                opened.append(server.pool)
            if config.lazy:
                background.start_soon(router.survey, name="gpool survey")
            else:
                await router.survey()
                router.check_survey()
            yield Cluster(router)
        finally:
            router.close()
            for pool in opened:  # Side by side, so that close_timeout passes only once.
                background.start_soon(pool.aclose, name="gpool close")
    await trio.lowlevel.checkpoint_if_cancelled()
