"""Keeping one server's report fresh.

The monitor has a connection of its own. One from the pool would not do: a busy pool would
look like a dead server.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import NoReturn

import psycopg
import trio

from ..._util.nursery import open_background
from .._wire.connect import ConnectError, Connector
from .._wire.link import Link
from .report import Report, ask, refuse_aurora

# A server that takes longer than this to answer is taken to be frozen.
SILENCE = 2.0
# The least time between two questions, however many callers are in a hurry. It grows from the
# first figure to the second while the answers stay the same.
_SHORTEST_GAP, _LONGEST_GAP = 0.001, 0.025
_RECONNECT_GAP = 0.1
# A primary that has flushed nothing for this long, though it has more, needs a nudge.
_STALL = 0.05


class _Silence(ConnectError):
    """The server has not answered a question, and its link still seems to be open."""


class Monitor:
    """Calls `on_change` after each report or failure.

    A link that has gone silent is given to `on_silence`, which must close it in the end.
    """

    def __init__(
        self,
        connector: Connector,
        period: float,
        on_change: Callable[[], None],
        on_silence: Callable[[Link], None],
    ) -> None:
        self.report: Report | None = None  # None while the server is down.
        self.error: Exception | None = None  # Why it is down.
        self.checked_at = -math.inf  # When the attempt began that gave this report or error.
        self._connector = connector
        self._period = period
        self._on_change = on_change
        self._on_silence = on_silence
        self._wanted = trio.Event()
        self._attempt = trio.CancelScope()

    def hurry(self) -> None:
        """See that a question is sent soon, and after this call."""
        self._wanted.set()

    def distrust(self, error: Exception) -> None:
        """Count the server as down until a new connection has brought a new report."""
        if self.report is not None:
            self._attempt.cancel()
            self._went_down(error)

    async def run(self) -> NoReturn:
        while True:
            began = trio.current_time()
            with trio.CancelScope() as self._attempt:
                try:
                    link = await self._connector.connect(_as_it_is)
                    try:
                        await self._follow(link)
                    except _Silence:
                        self._on_silence(link)
                        raise
                    except BaseException:
                        link.close()
                        raise
                except Exception as error:  # The user's `before_connect` may raise anything.
                    self.checked_at = max(self.checked_at, began)
                    self._went_down(error)
            # A link that had lasted is replaced at once, since it may be all that was lost.
            await self._rest(began, _RECONNECT_GAP)

    async def _follow(self, link: Link) -> NoReturn:
        gap, moved_at, nudged, nudge = _SHORTEST_GAP, 0.0, False, False
        while True:
            earlier, report = self.report, await self._ask(link, nudge)
            await trio.lowlevel.checkpoint_if_cancelled()  # `distrust` overrules this answer.
            if earlier is None or report.position != earlier.position:
                gap, moved_at, nudged = _SHORTEST_GAP, report.asked_at, False
            self._came_up(report)
            stalled = report.end > report.position and report.asked_at > moved_at + _STALL
            if nudge := stalled and not nudged:
                nudged = True
                continue
            await self._rest(report.asked_at, gap)
            hurried = trio.current_time() < report.asked_at + 2 * _LONGEST_GAP
            gap = min(gap * 2, _LONGEST_GAP) if hurried else _SHORTEST_GAP

    async def _ask(self, link: Link, nudge: bool) -> Report:
        async with open_background() as background:
            with trio.CancelScope() as waiting:
                background.start_soon(_cancel_after_silence, waiting, name="gpool monitor's timer")
                if self.report is None:
                    await refuse_aurora(link)
                if nudge:
                    await _nudge(link)
                return await ask(link)
        raise _Silence(f"no answer within {SILENCE:g} s")

    async def _rest(self, since: float, gap: float) -> None:
        with trio.move_on_at(since + self._period):
            await self._wanted.wait()
        await trio.sleep_until(since + gap)
        self._wanted = trio.Event()

    def _came_up(self, report: Report) -> None:
        earlier = self.report
        if earlier and report.is_same_run(earlier) and report.timeline < earlier.timeline:
            # A standby that has lost its upstream shows only the timeline in its control file.
            report = replace(report, timeline=earlier.timeline)
        self.report, self.error = report, None
        self.checked_at = report.asked_at
        self._on_change()

    def _went_down(self, error: Exception) -> None:
        self.report, self.error = None, error
        self._on_change()


async def _as_it_is(link: Link) -> Link:  # noqa: ASYNC124 - the connector awaits it
    return link


async def _cancel_after_silence(scope: trio.CancelScope) -> None:
    # Counted in ticks, so that time for which the program blocked trio is no silence.
    for _ in range(4):
        await trio.sleep(SILENCE / 4)
    scope.cancel()


async def _nudge(link: Link) -> None:
    """Make a quiet primary flush its log, by committing a transaction that changes nothing.

    Records that no commit follows, such as an open transaction's or those of a SELECT that
    pruned a page, can stay unflushed for 15 s. Until then no replica gets them, so none can
    reach the primary's current LSN, and one that has every commit seems to lag.
    """
    with suppress(psycopg.errors.InsufficientPrivilege):
        await link.execute(b"SELECT pg_catalog.pg_current_xact_id()")
