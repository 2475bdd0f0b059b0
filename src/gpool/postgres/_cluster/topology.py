"""Which server is the primary, and which replicas may be read. No I/O.

A timeline is a branch of the log's history. Each promotion starts one with a higher number,
and LSNs can be compared only within one. The rotation is the list of replicas that take reads.

The router passes on each piece of news with `hear` or `lose`. It then calls `review`, and
carries out the orders that come back. All of that is one step, after which these invariants hold:

- The primary and the rotation are on the latest timeline that any server has shown, even if
  that server is down by now.
- A server that claims to be the primary, and has been outranked or tied, has no connections.
- Nobody waits for a connection to a server that has lost the duty for which they chose it.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Generic, Literal, TypeVar

from .lag import LogHistory
from .report import Identity, Report

# A server. Here it is only a key, and a name for messages.
S = TypeVar("S")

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


@dataclass(frozen=True, slots=True)
class Orders(Generic[S]):
    """What must be done before any other task runs."""

    redirect: list[S]
    """Callers who wait for a connection to one of these must choose again."""
    disconnect: list[S]
    """Every connection to these must be closed."""


@dataclass(slots=True)
class _Record:
    """What is remembered about one server."""

    report: Report | None = None  # None while it is down.
    trouble: str | None = "it has not answered yet"  # Why it is down, or cannot serve reads.
    last: Report | None = None  # Kept through an outage.
    latest_timeline: int = 0
    measured: Report | None = None  # The report that `lag` was measured for.
    lag: float | None = None
    diverged: object = None  # The circumstances in which it was found ahead of the primary.


class Topology(Generic[S]):
    def __init__(self, servers: Iterable[S], max_lag: float) -> None:
        self._records = {server: _Record() for server in servers}
        self.primary: S | None = None
        self.rotation: list[tuple[S, int]] = []  # Each with the position it has replayed.
        self.standings = dict.fromkeys(self._records, Standing(None, "it has not been heard yet"))
        # While there is no primary, any standby may have been promoted since its last report, and
        # an LSN past its position may be from the new timeline. This is the least such position.
        self.earliest_fork: float = math.inf
        self.identity: Identity | None = None  # Fixed once all that answer agree.
        self._max_lag = max_lag
        self._timeline = 0
        self._history = LogHistory()
        self._history_has_primary = False

    def hear(self, server: S, report: Report, unfit: str | None = None) -> None:
        """Record a server's report. `unfit` says why, as a replica, it could not serve reads."""
        record = self._records[server]
        record.report = record.last = report
        record.trouble = unfit
        # A name that led to a new primary and leads to the old one again undoes no promotion.
        # Only a server that has been rebuilt as a standby starts afresh.
        floor = 0 if report.standby else record.latest_timeline
        record.latest_timeline = max(report.timeline, floor)

    def lose(self, server: S, why: str) -> None:
        """Record that a server does not answer."""
        record = self._records[server]
        record.report, record.trouble = None, why

    def review(self) -> Orders[S]:
        """Judge every server by the latest reports."""
        records = self._records
        reports = {server: each.report for server, each in records.items() if each.report}
        identities = {report.identity for report in reports.values()}
        if self.identity is None and len(identities) == 1:
            [self.identity] = identities
        ours = {server: each for server, each in reports.items() if each.identity == self.identity}
        known = {
            server: each.last
            for server, each in records.items()
            if each.last and each.last.identity == self.identity
        }
        timeline = max((records[server].latest_timeline for server in known), default=0)

        claims: dict[int, S] = {}  # By start time, since a server may have two names.
        for server, report in ours.items():
            if not report.standby and report.timeline == timeline:
                claims.setdefault(report.started, server)
        claimants = list(claims.values())
        self.primary = claimants[0] if len(claimants) == 1 else None
        self._extend_history(timeline, ours)
        forks = [report.position for report in ours.values() if report.standby and not claimants]
        self.earliest_fork = min(forks, default=math.inf)

        before, after = self.standings, {each: self._judge(each, claimants) for each in records}
        self.standings = after
        self.rotation = [
            (server, report.position)
            for server, report in ours.items()
            if after[server].duty == "replica"
        ]
        return Orders(
            redirect=[
                each for each in records if before[each].duty not in (None, after[each].duty)
            ],
            # A primary that is merely unreachable keeps its transactions, as with a pool.
            disconnect=[
                server
                for server, last in known.items()
                if not last.standby and server != self.primary
                if claimants or last.timeline < timeline
            ],
        )

    def replicas_left_out(self) -> list[S]:
        standings = self.standings.items()
        return [server for server, each in standings if each.role == "replica" and each.problem]

    def _extend_history(self, timeline: int, reports: dict[S, Report]) -> None:
        has_primary = self.primary is not None
        if timeline != self._timeline or (has_primary and not self._history_has_primary):
            self._timeline, self._history_has_primary = timeline, has_primary
            self._history = LogHistory()
            for record in self._records.values():
                record.measured = None
        if self.primary is not None:
            sources = [reports[self.primary]]
        else:  # The replica that has come furthest is the best witness left.
            sources = [each for each in reports.values() if each.timeline == timeline]
        if furthest := max(sources, key=lambda each: each.position, default=None):
            self._history.add(furthest.position, furthest.asked_at)

    def _judge(self, server: S, claimants: list[S]) -> Standing:
        record = self._records[server]
        if (report := record.report) is None:
            return Standing(None, record.trouble)
        if report.identity != self.identity:
            others = f"the cluster has {self.identity}" if self.identity else "the others differ"
            return Standing(None, f"it has {report.identity}, but {others}")
        if report.timeline != self._timeline:
            return self._left_behind(report)
        if len(claimants) > 1:
            names = " and ".join(map(str, claimants))
            tie = f"{names} each claim to be the primary, on timeline {self._timeline}"
            return Standing("replica" if report.standby else "primary", tie)
        if report.standby:
            return self._judge_replica(record, report)
        if server != claimants[0]:
            return Standing(None, f"it is the same server as {claimants[0]}")
        return Standing("primary", None, 0.0)

    def _left_behind(self, report: Report) -> Standing:
        problem = f"it is on timeline {report.timeline}, but a promotion began {self._timeline}"
        if report.standby and not report.sees_timeline:
            problem += (
                ". If it has followed, that shows only at its next restartpoint, "
                "unless this role is granted pg_read_all_stats"
            )
        return Standing("replica" if report.standby else "deposed", problem)

    def _judge_replica(self, record: _Record, report: Report) -> Standing:
        primary = None if self.primary is None else self._records[self.primary].report
        if primary is not None:
            # The primary's log will grow past this replica's, so the finding must be remembered.
            circumstances = report.started, report.timeline, self.primary
            if report.position > primary.end and report.answered_at < primary.asked_at:
                record.diverged = circumstances
            if record.diverged == circumstances:
                return Standing("replica", "it has replayed log that the primary never wrote")
        # Measured once for each report, or every step of the primary's would count against it.
        if record.measured is not report:
            record.measured, record.lag = report, self._history.lag(report, primary)
        lag = record.lag
        if (math.inf if lag is None else lag) <= self._max_lag:
            return Standing("replica", record.trouble, lag)
        amount = "an unknown time" if lag is None else f"{lag:.1f} s"
        return Standing("replica", f"it lags by {amount}, and max_lag is {self._max_lag:g}", lag)
