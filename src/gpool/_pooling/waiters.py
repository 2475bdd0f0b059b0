"""The one queue of tasks that wait for a connection.

A waiter leaves it in the same step that wakes it, by a hand-over, a failure or a
cancellation. So a cancellation and a release in one tick cannot both claim it.
"""

import copy
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import outcome
import trio
from trio.lowlevel import Task

from .._api.errors import Error
from .connection import Holder, PooledConnection

# Called with the connection as it is handed over, a tick before its waiter runs. Must not raise.
HeadStart = Callable[[Any], None] | None


class Failure:
    """An error on its way to any number of tasks, each of which gets its own traceback."""

    def __init__(self, error: Exception) -> None:
        self._error = error
        self._traceback = error.__traceback__

    def exception(self) -> Exception:
        # A hook's own exception may not survive copying.
        error = copy.copy(self._error) if isinstance(self._error, Error) else self._error
        return error.with_traceback(self._traceback)


class Waiters:
    def __init__(self) -> None:
        # Not plain dicts, whose first key gets slow to find after many deletions.
        # Tasks that already hold a connection go first, since others may be waiting for theirs.
        self.holders: OrderedDict[Task, HeadStart] = OrderedDict()
        self.others: OrderedDict[Task, HeadStart] = OrderedDict()

    def __len__(self) -> int:
        return len(self.holders) + len(self.others)

    def add(
        self, task: Task, holds_a_lease: bool, head_start: HeadStart
    ) -> Callable[[object], trio.lowlevel.Abort]:
        """Queue `task`, and return the abort function for its `wait_task_rescheduled`."""
        queue = self.holders if holds_a_lease else self.others
        queue[task] = head_start

        def abort(_: object) -> trio.lowlevel.Abort:
            del queue[task]
            return trio.lowlevel.Abort.SUCCEEDED

        return abort

    def wake_first(self, value: PooledConnection[Any] | Failure) -> Task | None:
        queue = self.holders or self.others
        if not queue:
            return None
        task, head_start = queue.popitem(False)
        if head_start is not None and not isinstance(value, Failure):
            head_start(value.conn)
        trio.lowlevel.reschedule(task, outcome.Value(value))
        return task

    def invite(self, task: Task, holder: Holder) -> bool:
        """Wake `task`, which holds no lease, to share `holder`'s. Say if it was still waiting."""
        if waiting := task in self.others:
            del self.others[task]
            trio.lowlevel.reschedule(task, outcome.Value(holder))
        return waiting

    def fail_all(self, error: Exception) -> None:
        failure = Failure(error)
        while self.wake_first(failure):
            pass

    def fail_last_holder(self, error: Exception) -> None:
        trio.lowlevel.reschedule(self.holders.popitem()[0], outcome.Value(Failure(error)))
