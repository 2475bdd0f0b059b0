"""Lag in seconds, from positions in the log. No I/O.

A replica's lag is the time since the log last ended at a place that the replica has reached.
Its own view would mislead both ways. On an idle primary its last replayed commit grows old
though it lacks nothing, and once it has lost its upstream it has replayed all it knows of.
"""

import bisect

from .report import Report

_RESOLUTION = 0.02
_KEPT = 4096


class LogHistory:
    """Where the log of one timeline has ended, and when."""

    def __init__(self) -> None:
        self._positions: list[int] = []
        self._times: list[float] = []  # The last at which each position was still the end.

    def add(self, position: int, time: float) -> None:
        positions, times = self._positions, self._times
        if positions and position <= positions[-1]:
            if position == positions[-1]:
                times[-1] = max(times[-1], time)
        elif not times or time >= times[-1] + _RESOLUTION:
            positions.append(position)
            times.append(time)
            if len(positions) > _KEPT:
                # Thinning the older half can only overstate a lag that is long already.
                del positions[1 : _KEPT // 2 : 2], times[1 : _KEPT // 2 : 2]

    def lag(self, replica: Report, primary: Report | None) -> float | None:
        """Return the most by which the replica can have lagged when it reported, if known."""
        reached = bisect.bisect_right(self._positions, replica.position)
        if reached == len(self._positions):
            return 0.0
        if reached:
            return max(0.0, replica.asked_at - self._times[reached - 1])
        if primary is None or primary.clock is None or replica.clock is None:
            return None
        # It was behind before the history began, but it has everything up to its last commit.
        return max(0.0, primary.clock - replica.clock + replica.asked_at - primary.asked_at)
