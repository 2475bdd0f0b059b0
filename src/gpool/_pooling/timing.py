"""When the maintainer wakes, and when connecting is tried again."""

import math
import random

import trio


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


class Backoff:
    """Spaces out attempts while they fail, with jitter so that processes do not move in step."""

    def __init__(self) -> None:
        self.error: Exception | None = None
        self._failed_at = -math.inf
        self._pause = 0.0
        self._jitter = 1.0

    def failed(self, error: Exception, now: float) -> None:
        self.error = error
        self._failed_at = now
        self._pause = min(max(self._pause * 2, 0.05), 15)
        self._jitter = random.uniform(0.5, 1)

    def interrupted(self, now: float) -> None:
        """Ctrl-C ended an attempt. The next must not block in the same hook straight away."""
        self._failed_at, self._pause, self._jitter = now, 1.0, 1.0

    def succeeded(self) -> None:
        self.error = None
        self._pause = 0.0

    def next_attempt(self, callers_wait: bool) -> float:
        # Callers get the verdict of a fresh attempt, so for them the pause stays short.
        pause = min(self._pause, 1.0) if callers_wait else self._pause
        return self._failed_at + pause * self._jitter
