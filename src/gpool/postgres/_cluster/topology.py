"""Which server is the primary, and which replicas may be read. No I/O.

A timeline is a branch of the log's history. Each promotion starts one with a higher number,
and LSNs can be compared only within one. The rotation is the list of replicas that take reads.

Invariants, each restored in the same step as the report that would break it:

- The primary and the rotation are on the latest timeline that any server has shown, even if
  that server is down by now.
- A server that claims to be the primary, and has been outranked or tied, has no connections.
- Nobody waits for a connection to a server that has lost the duty for which they chose it.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from .lag import LogHistory
from .report import Identity, Report
from .server import Server

Role = Literal["primary", "replica", "deposed"]


@dataclass(frozen=True, slots=True)
class Standing:
    """The verdict on one server. It takes calls if it has no problem."""

    role: Role | None
    problem: str | None
    lag: float | None = None

    @property
    def duty(self) -> Role | None:
        return None if self.problem else self.role


class Topology:
    def __init__(self, max_lag: float) -> None:
        self.primary: Server | None = None
        self.rotation: list[tuple[Server, int]] = []  # Each with the position it has replayed.
        self.standings: dict[Server, Standing] = {}
        # While there is no primary, any standby may have been promoted since its last report, and
        # an LSN past its position may be from the new timeline. This is the least such position.
        self.earliest_fork: float = math.inf
        self.identity: Identity | None = None  # Fixed once all that answer agree.
        self._max_lag = max_lag
        self._timeline = 0
        self._history = LogHistory()
        self._history_has_primary = False
        self._lags: dict[Server, tuple[Report, float | None]] = {}
        self._diverged: dict[Server, tuple[float, int, Server]] = {}

    def review(self, servers: Sequence[Server]) -> None:
        """Judge every server by the latest reports."""
        reports = {each: each.monitor.report for each in servers if each.monitor.report}
        identities = {report.identity for report in reports.values()}
        if self.identity is None and len(identities) == 1:
            [self.identity] = identities
        ours = {
            each: report for each, report in reports.items() if report.identity == self.identity
        }
        known = [each for each in servers if each.last and each.last.identity == self.identity]
        timeline = max((each.latest_timeline for each in known), default=0)

        claims: dict[float, Server] = {}  # By start time, since a server may have two names.
        for server, report in ours.items():
            if not report.standby and report.timeline == timeline:
                claims.setdefault(report.started, server)
        claimants = list(claims.values())
        self.primary = claimants[0] if len(claimants) == 1 else None
        self._extend_history(timeline, ours)
        forks = [report.position for report in ours.values() if report.standby and not claimants]
        self.earliest_fork = min(forks, default=math.inf)

        before = self.standings
        self.standings = {each: self._judge(each, claimants) for each in servers}
        self.rotation = [
            (server, report.position)
            for server, report in ours.items()
            if self.standings[server].duty == "replica"
        ]
        for server, standing in before.items():
            if standing.duty not in (None, self.standings[server].duty):
                server.redirect_waiters()
        for server in known:
            if server is self.primary or server.last is None or server.last.standby:
                continue
            # A primary that is merely unreachable keeps its transactions, as with a pool.
            if claimants or server.last.timeline < timeline:
                server.disconnect()

    def replicas_left_out(self) -> list[Server]:
        standings = self.standings.items()
        return [server for server, each in standings if each.role == "replica" and each.problem]

    def _extend_history(self, timeline: int, reports: dict[Server, Report]) -> None:
        has_primary = self.primary is not None
        if timeline != self._timeline or (has_primary and not self._history_has_primary):
            self._timeline, self._history_has_primary = timeline, has_primary
            self._history = LogHistory()
            self._lags.clear()
        if self.primary is not None:
            sources = [reports[self.primary]]
        else:  # The replica that has come furthest is the best witness left.
            sources = [each for each in reports.values() if each.timeline == timeline]
        if furthest := max(sources, key=lambda each: each.position, default=None):
            self._history.add(furthest.position, furthest.asked_at)

    def _judge(self, server: Server, claimants: list[Server]) -> Standing:
        report = server.monitor.report
        if report is None:
            return Standing(None, str(server.monitor.error or "it has not answered yet"))
        if report.identity != self.identity:
            others = f"the cluster has {self.identity}" if self.identity else "the others differ"
            return Standing(None, f"it has {report.identity}, but {others}")
        if report.timeline != self._timeline:
            return self._left_behind(report)
        if len(claimants) > 1:
            names = " and ".join(str(each.address) for each in claimants)
            tie = f"{names} each claim to be the primary, on timeline {self._timeline}"
            return Standing("replica" if report.standby else "primary", tie)
        if report.standby:
            return self._judge_replica(server, report)
        if server is not claimants[0]:
            return Standing(None, f"it is the same server as {claimants[0].address}")
        return Standing("primary", None, 0.0)

    def _left_behind(self, report: Report) -> Standing:
        problem = f"it is on timeline {report.timeline}, but a promotion began {self._timeline}"
        if report.standby and not report.sees_timeline:
            problem += (
                ". If it has followed, that shows only at its next restartpoint, "
                "unless this role is granted pg_read_all_stats"
            )
        return Standing("replica" if report.standby else "deposed", problem)

    def _judge_replica(self, server: Server, report: Report) -> Standing:
        primary = self.primary.monitor.report if self.primary else None
        if self.primary is not None and primary is not None:
            # The primary's log will grow past this replica's, so the finding must be remembered.
            circumstances = report.started, report.timeline, self.primary
            if report.position > primary.end and report.answered_at < primary.asked_at:
                self._diverged[server] = circumstances
            if self._diverged.get(server) == circumstances:
                return Standing("replica", "it has replayed log that the primary never wrote")
        # Measured once for each report, or every step of the primary's would count against it.
        if server not in self._lags or self._lags[server][0] is not report:
            self._lags[server] = report, self._history.lag(report, primary)
        lag = self._lags[server][1]
        if (math.inf if lag is None else lag) <= self._max_lag:
            return Standing("replica", None, lag)
        amount = "an unknown time" if lag is None else f"{lag:.1f} s"
        return Standing("replica", f"it lags by {amount}, and max_lag is {self._max_lag:g}", lag)
