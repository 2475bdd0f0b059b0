"""The ledger of lent connections."""

from collections.abc import Iterable
from math import inf
from typing import Generic

from trio.lowlevel import Task

from .._statistics import LeaseInfo
from .driver import C
from .slot import Slot
from .timing import Alarm


class Leases(Generic[C]):
    def __init__(self, leak_threshold: float, alarm: Alarm) -> None:
        self.slots: dict[Slot[C], None] = {}  # Oldest first.
        self.held_by: dict[Task, int] = {}
        self.count = 0
        self._leak_threshold = leak_threshold
        self._alarm = alarm
        self._time_held = 0.0
        self._sum_of_starts = 0.0  # Gives the present leases' total age in O(1).

    def add(self, slot: Slot[C], task: Task, now: float) -> None:
        self.slots[slot] = None
        self.held_by[task] = self.held_by.get(task, 0) + 1
        self.count += 1
        self._sum_of_starts += now
        slot.task = task
        slot.since = now
        slot.last_statement = None
        slot.leak_at = leak_at = now + self._leak_threshold
        if leak_at != inf:
            self._alarm.set(leak_at)

    def remove(self, slot: Slot[C], now: float) -> None:
        del self.slots[slot]
        if (held := self.held_by.pop(slot.task)) > 1:
            self.held_by[slot.task] = held - 1
        self._time_held += now - slot.since
        self._sum_of_starts = self._sum_of_starts - slot.since if self.slots else 0.0

    def assign(self, slot: Slot[C], task: Task) -> None:
        """A lease belongs to the task that last used it."""
        if slot in self.slots and slot.task is not task:
            if (held := self.held_by.pop(slot.task)) > 1:
                self.held_by[slot.task] = held - 1
            self.held_by[task] = self.held_by.get(task, 0) + 1
            slot.task = task

    def all_held_by(self, tasks: Iterable[Task]) -> bool:
        return sum(self.held_by.get(task, 0) for task in tasks) == len(self.slots)

    def time_held(self, now: float) -> float:
        return self._time_held + max(0.0, len(self.slots) * now - self._sum_of_starts)

    def report(self, now: float) -> list[LeaseInfo]:
        return [slot.lease_info(now) for slot in self.slots]

    def describe(self, now: float) -> str:
        lines = [f"\n- {lease}" for lease in self.report(now)]
        return "".join(lines[:10]) + (f"\n- and {len(lines) - 10} more" if lines[10:] else "")
