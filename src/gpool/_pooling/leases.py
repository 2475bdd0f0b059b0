"""Which task holds which connection, and since when."""

from collections.abc import Iterable
from math import inf
from typing import Generic

from trio.lowlevel import Task

from .._api.statistics import LeaseInfo
from .connection import C, Holder, PooledConnection
from .timing import Alarm


class Leases(Generic[C]):
    def __init__(self, leak_threshold: float, alarm: Alarm) -> None:
        self.lent: dict[PooledConnection[C], None] = {}  # Oldest first.
        self.held_by: dict[Holder, int] = {}
        self.count = 0
        self._first_holders: dict[PooledConnection[C], Holder] = {}  # Of leases that changed hands.
        self._shared: set[PooledConnection[C]] = set()
        self._leak_threshold = leak_threshold
        self._alarm = alarm
        self._time_held = 0.0
        self._sum_of_starts = 0.0  # Gives the present leases' total age in O(1).

    def add(self, pooled: PooledConnection[C], task: Task, now: float) -> None:
        self.lent[pooled] = None
        self.held_by[task] = self.held_by.get(task, 0) + 1
        self.count += 1
        self._sum_of_starts += now
        pooled.task = task
        pooled.since = now
        pooled.last_statement = None
        pooled.leak_at = leak_at = now + self._leak_threshold
        if leak_at != inf:
            self._alarm.set(leak_at)

    def remove(self, pooled: PooledConnection[C], now: float) -> None:
        del self.lent[pooled]
        if (held := self.held_by.pop(pooled.task)) > 1:
            self.held_by[pooled.task] = held - 1
        if self._first_holders:
            self._first_holders.pop(pooled, None)
        if self._shared:
            self._shared.discard(pooled)
        self._time_held += now - pooled.since
        self._sum_of_starts = self._sum_of_starts - pooled.since if self.lent else 0.0

    def assign(self, pooled: PooledConnection[C], task: Task) -> None:
        """A lease belongs to the task that last used it."""
        if pooled in self.lent and pooled.task is not task:
            self._first_holders.setdefault(pooled, pooled.task)
            self._give(pooled, task)

    def share(self, pooled: PooledConnection[C], holder: Holder) -> None:
        """Pass a lease on to something that many tasks use, for as long as they need it."""
        self._give(pooled, holder)
        self.exempt(pooled)
        self._shared.add(pooled)

    def _give(self, pooled: PooledConnection[C], holder: Holder) -> None:
        if (held := self.held_by.pop(pooled.task)) > 1:
            self.held_by[pooled.task] = held - 1
        self.held_by[holder] = self.held_by.get(holder, 0) + 1
        pooled.task = holder

    def encloses(self, task: Task) -> bool:
        """Whether `task`, or one that it runs under, has taken or is using a present lease."""
        if len(self.lent) == len(self._shared):
            return False
        held_by, first = self.held_by, self._first_holders
        while task not in held_by and not (first and task in first.values()):
            if (nursery := task.parent_nursery) is None:
                return False
            task = nursery.parent_task
        return True

    def exempt(self, pooled: PooledConnection[C]) -> None:
        """Give no leak warning for this lease, which is meant to be long."""
        pooled.leak_at = inf

    def newly_overdue(self, now: float) -> list[LeaseInfo]:
        """Return the leases that have passed `leak_threshold` since the last call."""
        overdue = [pooled for pooled in self.lent if now >= pooled.leak_at]
        for pooled in overdue:
            self.exempt(pooled)
        self._alarm.set(min((pooled.leak_at for pooled in self.lent), default=inf))
        return [pooled.lease_info(now) for pooled in overdue]

    def all_held_by(self, tasks: Iterable[Task]) -> bool:
        return sum(self.held_by.get(task, 0) for task in tasks) == len(self.lent)

    def time_held(self, now: float) -> float:
        return self._time_held + max(0.0, len(self.lent) * now - self._sum_of_starts)

    def report(self, now: float) -> list[LeaseInfo]:
        return [pooled.lease_info(now) for pooled in self.lent]

    def describe(self, now: float) -> str:
        lines = [f"\n- {lease}" for lease in self.report(now)]
        return "".join(lines[:10]) + (f"\n- and {len(lines) - 10} more" if lines[10:] else "")
