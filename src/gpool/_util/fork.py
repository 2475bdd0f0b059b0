"""Noticing a fork. A child shares its parent's sockets, so it must use none of them."""

import os
from typing import Protocol
from weakref import WeakSet

from .._api.errors import Error


class ForkedError(Error, RuntimeError):
    """A pool or a subscriber was used in a child of the process that opened it."""


class ForkGuard:
    """Belongs to the process that made it. In a forked child, `forked` is true.

    A hook sets the flag, because asking for the process id would add a system call to
    every statement and every event.
    """

    def __init__(self, label: str, kind: str) -> None:
        self.forked = False
        self._message = (
            f"{label} belongs to process {os.getpid()}, from which this one was forked: "
            f"open a {kind} in each process, after the fork"
        )
        watch_for_fork(self)

    def note_fork(self) -> None:
        self.forked = True

    def check(self) -> None:
        if self.forked:
            raise ForkedError(self._message)


class _Watcher(Protocol):
    def note_fork(self) -> None: ...


_watchers: WeakSet[_Watcher] = WeakSet()


def watch_for_fork(watcher: _Watcher) -> None:
    """Have `watcher.note_fork()` called in each child, before any other code of ours runs."""
    _watchers.add(watcher)


def _note_fork() -> None:
    for watcher in _watchers:
        watcher.note_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)
