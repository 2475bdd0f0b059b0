"""When the maintainer wakes, and when connecting is tried again."""

import math

import trio

from .._util.backoff import Backoff


class Alarm:
    """Wakes one task at the earliest time asked for. Waking forgets the later ones."""

    def __init__(self) -> None:
        self._scope = trio.CancelScope()
        self._deadline = math.inf  # The scope's own is slow to read.

    def set(self, deadline: float) -> None:
        if deadline < self._deadline:
            self._deadline = self._scope.deadline = deadline

    async def wait(self) -> None:
        with self._scope:
            await trio.sleep_forever()
        self._scope, self._deadline = trio.CancelScope(), math.inf


class ConnectAttempts:
    """Remembers why connecting last failed, and says when to try again."""

    def __init__(self) -> None:
        self.error: Exception | None = None
        # Waiting callers get the verdict of a fresh attempt, so for them the pause stays short.
        self._backoff, self._short_backoff = Backoff(0.05, 15), Backoff(0.05, 1)
        self._due = self._due_for_callers = -math.inf

    def failed(self, error: Exception, now: float) -> None:
        self.error = error
        self._due = now + self._backoff.next_pause()
        self._due_for_callers = now + self._short_backoff.next_pause()

    def interrupted(self, now: float) -> None:
        """Ctrl-C ended an attempt. The next must not block in the same hook straight away."""
        self._due = self._due_for_callers = now + 1

    def succeeded(self) -> None:
        self.error = None
        self._backoff.reset()
        self._short_backoff.reset()
        self._due = self._due_for_callers = -math.inf

    def next_attempt(self, callers_wait: bool) -> float:
        return min(self._due, self._due_for_callers) if callers_wait else self._due
