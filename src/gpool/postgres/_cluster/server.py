"""One server of a cluster: its pool, kept in step with what its monitor sees.

Calls are routed by the monitor's last report, so every connection of the pool has to lead
to the server that this report describes. Each new connection is checked against it, and
the old ones are dropped when a report shows that the server has restarted or changed role.
"""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar
from weakref import WeakSet

import psycopg
import trio

from ..._api import errors as _errors
from ..._api.errors import PoolClosedError
from ..._client import Runner
from ..._util.nursery import Background
from .._pool import Pool
from .._pool.options import PostgresConfig
from .._pool.pool import open_configured
from .._session.session import PostgresSession
from .._wire.connect import ConnectError, Connector
from .._wire.link import Link
from .monitor import Monitor
from .options import Address
from .report import Report, ask

T = TypeVar("T")

# How much longer the reads on a silent replica may hang, once it has left the rotation.
_LAST_CHANCE = 3.0


class Redirected(ConnectError):
    """Tells a caller that waits for a connection to choose a server anew. Users never see it."""


class Unreachable(Redirected):
    """The same, because the pool could not connect. It has the reason as its message."""


class Server:
    # Both are set by `open`.
    pool: Pool
    runner: Runner[PostgresSession]

    def __init__(
        self,
        address: Address,
        config: PostgresConfig,
        period: float,
        background: Background,
        on_change: Callable[[], None],
    ) -> None:
        self.address = address
        self.last: Report | None = None  # Unlike the monitor's, it is kept through an outage.
        self.latest_timeline = 0
        self._config = config
        self._connector = config.connector
        self._background = background
        self._on_change = on_change
        self._links: WeakSet[Link] = WeakSet()
        self._came_up = trio.lowlevel.ParkingLot()
        self._countdown: trio.CancelScope | None = None
        # The pool's settings are for the user's statements. A pooler may even refuse them.
        plain = replace(
            self._connector, settings={}, defaults={"application_name": "gpool monitor"}
        )
        self.monitor = Monitor(plain, period, self._take_note)

    @asynccontextmanager
    @trio.lowlevel.enable_ki_protection
    async def open(self) -> AsyncIterator[None]:
        """Open the pool, which connects through this object, and start the monitor."""
        self._config.connector = _CheckedConnector(self._connector.params, server=self)
        async with open_configured(self._config) as self.pool:
            self.runner = self.pool._runner
            self._background.start_soon(self.monitor.run, name="gpool monitor")
            yield

    def demand(self) -> int:
        """Return how many callers hold one of the pool's connections, or wait for one."""
        return self.pool._lender.demand

    def redirect_waiters(self) -> None:
        self.pool._lender.fail_waiters(Redirected())

    def disconnect(self) -> None:
        """Close every connection now. To those who hold one, it is a lost link."""
        for link in list(self._links):
            link.close()
        self._links.clear()

    async def connect(self, set_up: Callable[[Link], Awaitable[T]]) -> T:
        """Make a connection for the pool, as a `Connector` does."""
        while (report := self.monitor.report) is None:
            await self._came_up.park()
        connector = self._connector
        if report.standby and not report.behind_pooler:
            # Otherwise a write would succeed between a promotion and the report that shows it.
            settings = {**connector.settings, "default_transaction_read_only": "on"}
            connector = replace(connector, settings=settings)
        try:
            return await connector.connect(partial(self._admit, report.standby, set_up))
        except _errors.ConnectError as error:
            raise Unreachable(str(error)) from error

    async def _admit(self, standby: bool, set_up: Callable[[Link], Awaitable[T]], link: Link) -> T:
        self._links.add(link)
        believed = self.last
        try:
            found = await ask(link)
        except psycopg.OperationalError as error:
            raise ConnectError(f"lost a new connection to {self.address}: {error}") from error
        if believed is None or not found.is_same_run(believed) or found.standby != standby:
            changed = ConnectError(
                f"{self.address} has just restarted or changed role, "
                "or it leads to more than one server"
            )
            if believed is self.last:  # Otherwise the monitor has been there since.
                self.pool._lender.fail_waiters(Unreachable(str(changed)))
                self.monitor.distrust(changed)
            raise changed
        return await set_up(link)

    def _take_note(self) -> None:
        if (report := self.monitor.report) is not None:
            self._is_up(report)
        elif self.monitor.silent and self._countdown is None and self.last and self.last.standby:
            self._countdown = self._background.start_soon(self._give_up, name="gpool countdown")
        self._on_change()

    def _is_up(self, report: Report) -> None:
        earlier, self.last = self.last, report
        if self._countdown is not None:
            self._countdown.cancel()
            self._countdown = None
        if earlier is not None and not report.is_same_run(earlier):
            self.redirect_waiters()
            self.disconnect()
        elif earlier is not None and report.standby != earlier.standby:
            self.redirect_waiters()
            with suppress(PoolClosedError):
                self.pool.evict()  # Reads that are under way can finish.
        # A name that led to a new primary and leads to the old one again undoes no promotion.
        # Only a server that has been rebuilt as a standby starts afresh.
        floor = 0 if report.standby else self.latest_timeline
        self.latest_timeline = max(report.timeline, floor)
        self._came_up.unpark_all()

    async def _give_up(self) -> None:
        await trio.sleep(_LAST_CHANCE)
        self.disconnect()


@dataclass(frozen=True, kw_only=True)
class _CheckedConnector(Connector):
    server: Server

    async def connect(self, set_up: Callable[[Link], Awaitable[T]]) -> T:
        return await self.server.connect(set_up)
