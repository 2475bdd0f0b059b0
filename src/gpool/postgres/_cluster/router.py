"""Choosing a server for a call, and waiting for one when none will do yet.

A target is the position that a replica must have replayed, or 0 if any will do.
"""

import math
from collections.abc import Callable, Iterable

import trio

from ..._api.errors import InvalidConfigError, PoolClosedError
from ..._util.fork import ForkGuard
from ..._util.nursery import Background
from ...cdc import LSN
from .._wire.connect import ConnectError
from .monitor import SILENCE
from .options import ClusterConfig
from .report import UnsupportedServerError
from .server import Server
from .topology import Topology

# How long a call that is about to fail waits for news from servers that are slow to answer.
_LAST_LOOK = 1.0
# Nearly every wait for a replica ends sooner than this, so only then is everyone else asked.
_USUAL_WAIT = 0.02
# How long opening waits for replicas that seem to lag.
_SECOND_LOOK = 0.25


class Router:
    def __init__(self, config: ClusterConfig, background: Background) -> None:
        self.config = config
        self.background = background
        self.servers = [
            Server(address, pool_config, config.period, background, self._take_news)
            for address, pool_config in config.servers
        ]
        self.topology = Topology(self.servers, config.max_lag)
        self.latest_primary: Server | None = None  # Unlike the topology's, kept through an outage.
        self.closed = False
        self.process = ForkGuard(config.label, "cluster")
        self._changed = trio.lowlevel.ParkingLot()
        self._surveyed = False
        self._turn = 0

    def _take_news(self, server: Server) -> None:
        if (report := server.monitor.report) is not None:
            self.topology.hear(server, report, server.unfit)
        else:
            error = server.monitor.error
            self.topology.lose(server, str(error) or type(error).__name__)
        if self._surveyed:
            self._review()
        self._changed.unpark_all()

    def _review(self) -> None:
        orders = self.topology.review()
        for server in orders.redirect:
            server.redirect_waiters()
        for server in orders.disconnect:
            server.disconnect()
        primary, former = self.topology.primary, self.latest_primary
        if primary is not None and primary is not former:
            self.latest_primary = primary
            if former is not None:
                former.restore_limits()
            primary.resize(self.config.pool.max_conns, self.config.pool.min_conns)

    async def survey(self) -> None:
        """Hear the servers out before the first choice, or the quickest would be believed."""
        monitors = [server.monitor for server in self.servers]

        def all_heard() -> bool:
            return all(each.report or each.error for each in monitors)

        with trio.move_on_after(SILENCE):
            while not all_heard():
                await self._changed.park()
        while not all_heard() and not any(each.report for each in monitors):
            await self._changed.park()
        self._review()
        # A first report cannot tell a replica that is one fresh commit behind an idle primary
        # from one that has been stuck since the commit before. The next few can.
        with trio.move_on_after(_SECOND_LOOK):
            while doubtful := self.topology.replicas_left_out():
                for server in doubtful:
                    server.monitor.hurry()
                await self._changed.park()
                self._review()
        self._surveyed = True
        self._review()
        self._changed.unpark_all()

    def check_survey(self) -> None:
        """Raise unless some server answered, and all that did belong together."""
        for server in self.servers:
            if isinstance(error := server.monitor.error, UnsupportedServerError):
                raise InvalidConfigError(f"cannot route to {server}: {error}")
        if self.topology.identity is not None:
            return
        if any(server.monitor.report for server in self.servers):
            raise InvalidConfigError(
                "these servers are not a primary and its standbys, with one database:"
                + "".join(
                    f"\n- {server} has {server.monitor.report.identity}"
                    for server in self.servers
                    if server.monitor.report
                )
            )
        for server in self.servers:
            if server.monitor.error and not isinstance(server.monitor.error, ConnectError):
                raise server.monitor.error
        raise self._failure(f"no server of {self.config.label} answers")

    def close(self) -> None:
        self.closed = True
        self._changed.unpark_all()

    @trio.lowlevel.enable_ki_protection
    async def shut_down(self) -> None:
        """Close every pool, side by side. As in one pool, a cancellation only ends the grace."""
        self.process.check()
        self.close()
        try:
            async with trio.open_nursery() as nursery:
                for server in self.servers:
                    nursery.start_soon(server.lender.shut_down)
        except* trio.Cancelled:  # noqa: ASYNC103 - it returns at the next checkpoint
            pass
        for server in self.servers:
            server.stop_watching()

    def pick_replica(self, target: int, since: float = math.inf) -> Server | None:
        """Return the least busy replica that is known to have reached `target`.

        A report that was asked for after `since` is newer than the target.
        """
        topology = self.topology
        if target > topology.earliest_fork and self._possibly_promoted(target, since):
            return None
        rotation = topology.rotation
        if len(rotation) == 1:
            server, position = rotation[0]
            return server if position >= target else None
        best, least = None, 0
        self._turn = turn = self._turn + 1  # Equally busy ones take turns.
        for step in range(len(rotation)):
            server, position = rotation[(turn + step) % len(rotation)]
            if position >= target:
                if not (demand := server.lender.demand):
                    return server
                if best is None or demand < least:
                    best, least = server, demand
        return best

    def _possibly_promoted(self, target: int, since: float) -> list[Server]:
        """Return the standbys that may, unseen, have begun the timeline that `target` is from."""
        if target <= self.topology.earliest_fork:
            return []
        return [
            server
            for server in self._unheard(self.servers, since)
            if (report := server.monitor.report) and report.position < target
        ]

    async def find_primary(self) -> Server:
        """Return the primary. If none is known, ask every server once more before giving up."""
        await self._ready()
        await self._look(self.servers, trio.current_time(), until=lambda: self.topology.primary)
        if self.topology.primary is None:
            raise self._failure(f"{self.config.label} has no primary")
        return self.topology.primary

    async def find_reader(self, target: int, fallback: bool, streamed: bool) -> Server:
        """Return a replica that has reached `target`, or else the primary, or raise.

        `streamed` says that the target is a change stream's position.
        """
        await self._ready()
        target = self.end_of_record(target)
        if server := await self._find_replica(target, fallback):
            return server
        why_not = "fallback is off"
        if fallback:
            if self.topology.primary is None and (server := await self._find_anyone(target)):
                return server
            if server := self.stand_in(streamed):
                return server
            if self.topology.primary is None:
                raise self._failure(f"{self.config.label} has no primary")
            if server := await self._find_replica(target, False):
                return server
            why_not = (
                "the primary cannot stand in: it streams a commit that still waits for a "
                "synchronous standby, but does not yet show it to readers"
            )
        wanted = f"has reached {LSN(min(target, 2**64 - 1))}" if target else "can be read"
        raise self._failure(f"no replica of {self.config.label} {wanted}, and {why_not}")

    def stand_in(self, streamed: bool) -> Server | None:
        """Return the primary, if there is one and it is sure to show what a replica would."""
        primary = self.topology.primary
        hides_commits = primary and primary.last and primary.last.synchronous
        return None if streamed and hides_commits else primary

    async def _find_anyone(self, target: int) -> Server | None:
        """Ask every server once more, for want of a primary. Return a replica if one will do."""
        topology, since = self.topology, trio.current_time()
        before = {server for server, _ in topology.rotation}

        def is_back() -> bool:
            return any(server not in before for server, _ in topology.rotation)

        await self._look(self.servers, since, until=lambda: topology.primary or is_back())
        if is_back() and (server := await self._find_replica(target, True)):
            return server
        await self._look(
            self.servers, since, until=lambda: topology.primary or self.pick_replica(target, since)
        )
        return self.pick_replica(target, since)

    async def _find_replica(self, target: int, fallback: bool) -> Server | None:
        """Wait briefly for a replica to reach `target`."""
        since, patience = trio.current_time(), self.config.max_wait(fallback)
        with trio.move_on_at(since + patience):
            while (server := self.pick_replica(target, since)) is None:
                if suspects := self._possibly_promoted(target, since):
                    await self._ask(suspects)
                    continue
                if fallback and not self._is_worth_waiting(target, since, patience):
                    return None
                replicas = [server for server, _ in self.topology.rotation]
                just_begun = trio.current_time() < since + _USUAL_WAIT
                await self._ask(replicas if replicas and just_begun else self.servers)
            return server
        if fallback:
            return None
        # However short the wait, a read does not fail on news that is older than itself.
        others = [server for server in self.servers if server is not self.topology.primary]
        await self._look(others, since, until=lambda: self.pick_replica(target, since))
        return self.pick_replica(target, since)

    async def _look(self, servers: list[Server], since: float, until: Callable[[], object]) -> None:
        """Wait until each server has been asked after `since`, or the news is good enough."""
        with trio.move_on_at(since + _LAST_LOOK):
            while not until() and (unheard := self._unheard(servers, since)):
                await self._ask(unheard)

    def _is_worth_waiting(self, target: int, since: float, patience: float) -> bool:
        topology = self.topology
        primary = topology.primary.monitor.report if topology.primary else None
        if primary is not None and target > primary.end:
            # The LSN is newer than this report, or made up, or from a primary that has replaced
            # this one. Fresh reports tell which, and the last would make a fallback stale.
            up = [server for server in self.servers if server.monitor.report]
            return bool(self._unheard(up, since))
        lags = (topology.standings[server].lag for server, _ in topology.rotation)
        return any(lag is not None and lag <= patience + self.config.period for lag in lags)

    def end_of_record(self, lsn: int) -> int:
        """Return the place at which replay has covered all that lies before `lsn`."""
        for server in self.servers:
            if server.last is not None and server.last.identity == self.topology.identity:
                return server.last.layout.end_of_record(lsn)
        return lsn

    def _unheard(self, servers: Iterable[Server], since: float) -> list[Server]:
        return [server for server in servers if server.monitor.checked_at < since]

    async def _ask(self, servers: Iterable[Server]) -> None:
        """Hurry some monitors, and wait for news from any."""
        for server in servers:
            server.monitor.hurry()
        await self._changed.park()
        self.check_open()

    async def _ready(self) -> None:
        self.check_open()
        while not self._surveyed:
            await self._ask(())

    def check_open(self) -> None:
        self.process.check()
        if self.closed:
            raise PoolClosedError(f"{self.config.label} is closed")

    def _failure(self, what: str) -> ConnectError:
        lines = [what]
        for server, standing in self.topology.standings.items():
            state = standing.problem
            if state is None and server.last is not None:
                state = f"a {standing.role} at {LSN(server.last.position)}"
            lines.append(f"- {server}: {state}".replace("\n", "\n  "))
        return ConnectError("\n".join(lines))
