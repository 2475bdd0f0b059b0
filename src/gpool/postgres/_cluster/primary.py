"""`cluster.primary`: PostgreSQL's pool class, over whichever server is the primary."""

from dataclasses import fields
from typing import Any

import trio

from ..._api.statistics import LeaseInfo, PoolStatistics
from .._pool import Pool
from .._pool.notifications import Loan
from .router import Router
from .routes import PrimaryRoute


class Primary(Pool):
    """A pool whose calls go to whichever server is the primary.

    A connection that is on loan is closed if its server is deposed. `statistics`, `leases` and
    `resize` concern the present primary, while `evict` and `aclose` act on the whole cluster.
    """

    def __init__(self, router: Router) -> None:
        route = PrimaryRoute(router)
        super().__init__(route, PrimaryRoute(router, multiplexed=True), _PresentLender(route))

    def __repr__(self) -> str:
        return self._describe("gpool.postgres.Primary")


class _PresentLender:
    """Stands for the lender of the primary or, while there is none, of the last that there was."""

    def __init__(self, route: PrimaryRoute) -> None:
        self._route = route
        self._router = router = route.router
        self._limits = router.config.pool  # The router hands them on to each new primary.
        self.background = router.background
        self.process = router.process

    def check_open(self) -> None:
        self._router.check_open()

    async def lend(self) -> Loan:
        return await self._route.send(lambda server, _: server.lender.lend(), None)

    def describe(self, class_name: str) -> str:
        if (server := self._router.latest_primary) is None:
            return f"<{class_name}, {'closed' if self._router.closed else 'not found yet'}>"
        return server.lender.describe(class_name)

    def statistics(self) -> PoolStatistics:
        if (server := self._router.latest_primary) is not None:
            return server.lender.statistics()
        figures: dict[str, Any] = {field.name: 0 for field in fields(PoolStatistics)}
        figures.update(max_connections=self._limits.max_conns, taken_at=trio.current_time())
        return PoolStatistics(**figures)

    def report_leases(self) -> list[LeaseInfo]:
        server = self._router.latest_primary
        return [] if server is None else server.lender.report_leases()

    def resize(self, max_conns: int | None, min_conns: int | None) -> None:
        self.check_open()
        limits = self._limits
        limits.resize(
            limits.max_conns if max_conns is None else max_conns,
            limits.min_conns if min_conns is None else min_conns,
        )
        if (server := self._router.latest_primary) is not None:
            server.resize(limits.max_conns, limits.min_conns)

    def evict(self) -> None:
        # Whatever calls for new connections, such as a changed role setting, holds on replicas too.
        self.check_open()
        for server in self._router.servers:
            server.evict()

    async def shut_down(self) -> None:
        await self._router.shut_down()
