"""Pauses between attempts at something that keeps failing."""

import random

import trio


class Backoff:
    """Gives pauses that double from `first` to `longest` seconds.

    Each is shortened by a random part, up to half, so that processes which failed together do
    not all try again together.
    """

    def __init__(self, first: float, longest: float) -> None:
        self._first = self._next = first
        self._longest = longest

    def next_pause(self) -> float:
        pause, self._next = self._next, min(self._next * 2, self._longest)
        return pause * random.uniform(0.5, 1)

    async def sleep(self) -> None:
        await trio.sleep(self.next_pause())

    def reset(self) -> None:
        self._next = self._first
