"""One server of a cluster: its pool, kept in step with what its monitor sees.

Calls are routed by the monitor's last report, so every connection of the pool has to lead
to the server that this report describes. Each new connection is checked against it, and
the old ones are dropped when a report shows that the server has restarted or changed role.
"""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Self
from weakref import WeakSet

import psycopg
import trio

from ..._api import errors as _errors
from ..._api.errors import PoolClosedError
from ..._client import Client, open_client
from ..._pooling.instruments import Instruments
from ..._pooling.lender import Lender
from ..._util.backoff import Backoff
from ..._util.nursery import Background
from .._pool.multiplexer import Multiplexer
from .._pool.options import PostgresConfig
from .._pool.pool import set_up
from .._session.session import PostgresSession
from .._wire.connect import ConnectError
from .._wire.link import Link
from .monitor import Monitor
from .options import Address
from .report import Report, ask

# How much longer the reads on a silent replica may hang, once the silence has been noticed.
# The manual promises an end within 5.5 s, and noticing takes up to 2.5 s.
_LAST_CHANCE = 2.75


class Redirected(ConnectError):
    """Tells a caller that waits for a connection to choose a server anew. Users never see it."""


class Unreachable(Redirected):
    """The same, because the pool could not connect. It has the reason as its message."""


class Server:
    # These are set by `open`.
    client: Client[PostgresSession]
    lender: Lender[PostgresSession]
    multiplexer: Multiplexer

    def __init__(
        self,
        address: Address,
        config: PostgresConfig,
        period: float,
        background: Background,
        on_change: Callable[[Self], None],
    ) -> None:
        self.address = address
        self.last: Report | None = None  # Unlike the monitor's, it is kept through an outage.
        self.unfit: str | None = None  # Why this standby's connections cannot be set up.
        self._config = config
        self._limits = config.max_conns, config.min_conns
        self._background = background
        self._on_change = partial(on_change, self)
        self._links: WeakSet[Link] = WeakSet()
        self._came_up = trio.lowlevel.ParkingLot()
        self._watching = self._probing = trio.CancelScope()
        # The pool's settings are for the user's statements. A pooler may even refuse them.
        plain = replace(
            config.connector, settings={}, defaults={"application_name": "gpool monitor"}
        )
        self.monitor = Monitor(plain, period, self._take_note, self._suspect_links)

    def __str__(self) -> str:
        return str(self.address)

    @asynccontextmanager
    @trio.lowlevel.enable_ki_protection
    async def open(self) -> AsyncIterator[None]:
        """Open the pool, which connects through this object, and start the monitor."""
        async with open_client(self._connect, self._config) as self.client:
            self.lender = self.client.lender
            self.multiplexer = Multiplexer(self.client)
            self._watching = self._background.start_soon(self.monitor.run, name="gpool monitor")
            yield

    def stop_watching(self) -> None:
        self._watching.cancel()
        self._probing.cancel()

    def redirect_waiters(self) -> None:
        self.lender.fail_waiters(Redirected())

    def disconnect(self) -> None:
        """Close every connection now. To those who hold one, it is a lost link."""
        for link in list(self._links):
            link.close()
        self._links.clear()

    def evict(self) -> None:
        with suppress(PoolClosedError):
            self.lender.evict()

    def resize(self, max_conns: int, min_conns: int) -> None:
        with suppress(PoolClosedError):
            self.lender.resize(max_conns, min_conns)

    def restore_limits(self) -> None:
        """Go back to the limits that the cluster was opened with."""
        self.resize(*self._limits)

    # Making connections.

    async def _connect(self, instruments: Instruments) -> PostgresSession:
        while (report := self.monitor.report) is None:
            await self._came_up.park()
        connector = self._config.connector
        if report.standby and not report.behind_pooler:
            # Otherwise a write would succeed between a promotion and the report that shows it.
            settings = {**connector.settings, "default_transaction_read_only": "on"}
            connector = replace(connector, settings=settings)
        try:
            return await connector.connect(partial(self._admit, report.standby, instruments))
        except _errors.ConnectError as error:
            raise Unreachable(str(error)) from error

    async def _admit(self, standby: bool, instruments: Instruments, link: Link) -> PostgresSession:
        self._links.add(link)
        step = "the first statement on a new connection"
        try:
            await self._check_same_server(link, standby)
            step = "after_connect"
            config = self._config
            session = await set_up(PostgresSession(link, config.session), config, instruments)
        except Exception as error:
            if standby and not isinstance(error, _errors.ConnectError):
                self._set_unfit(f"{step} failed: {type(error).__name__}: {error}")
            raise
        self._set_unfit(None)
        return session

    async def _check_same_server(self, link: Link, standby: bool) -> None:
        believed = self.last
        try:
            found = await ask(link)
        except psycopg.OperationalError as error:
            raise ConnectError(f"lost a new connection to {self}: {error}") from error
        if believed is None or not found.is_same_run(believed) or found.standby != standby:
            changed = ConnectError(
                f"{self} has just restarted or changed role, or it leads to more than one server"
            )
            if believed is self.last:  # Otherwise the monitor has been there since.
                self.lender.fail_waiters(Unreachable(str(changed)))
                self.monitor.distrust(changed)
            raise changed

    def _set_unfit(self, why: str | None) -> None:
        """An unfit replica leaves the rotation, which sends its waiting callers elsewhere."""
        earlier, self.unfit = self.unfit, why
        if why != earlier:
            self._on_change()
        if why is not None and earlier is None:
            self._probing.cancel()
            self._probing = self._background.start_soon(self._probe, name="gpool probe")

    async def _probe(self) -> None:
        """No call goes to an unfit replica, so none would find out that it has recovered."""
        backoff = Backoff(0.1, 5)
        while True:
            await backoff.sleep()
            if self.unfit is None:
                return
            with suppress(Exception):
                session = await self._connect(self.lender.instruments)
                await session.aclose()

    # Following the monitor.

    def _take_note(self) -> None:
        if (report := self.monitor.report) is not None:
            self._is_up(report)
        self._on_change()

    def _is_up(self, report: Report) -> None:
        earlier, self.last = self.last, report
        if not report.standby:
            self.unfit = None
        if earlier is not None and not report.is_same_run(earlier):
            self.redirect_waiters()
            self.disconnect()
        elif earlier is not None and report.standby != earlier.standby:
            self.redirect_waiters()
            if report.behind_pooler:  # There, nothing keeps a reader's connection read-only.
                self.disconnect()
            self.evict()  # Elsewhere, reads that are under way can finish.
        self._came_up.unpark_all()

    def _suspect_links(self, silent: Link) -> None:
        """The monitor's link has gone silent, so the pool's links may have too.

        A new link proves nothing about the old ones, for a firewall may have forgotten only
        those. What clears them is a late answer on the silent link itself.
        """
        self.evict()
        # On a primary, a write in doubt is worse than a wait, so statements there are left alone.
        suspects = list(self._links) if self.last and self.last.standby else []
        self._background.start_soon(_close_unless_heard, silent, suspects, name="gpool countdown")


async def _close_unless_heard(silent: Link, suspects: list[Link]) -> None:
    try:
        with trio.move_on_after(_LAST_CHANCE), suppress(psycopg.Error):
            await silent.drain()
            return
    finally:
        silent.close()
    for link in suspects:
        link.close()
