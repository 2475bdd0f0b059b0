"""A connection's place in the pool."""

from dataclasses import dataclass, field
from typing import Generic, Literal

import trio

from .._statistics import LeaseInfo
from .driver import C

Reason = Literal["expired", "unhealthy", "evicted", "pool closed"]


@dataclass(slots=True)
class Chore:
    """The one task that works on a connection for the pool."""

    scope: trio.CancelScope = field(default_factory=trio.CancelScope)
    done: trio.Event = field(default_factory=trio.Event)


class Slot(Generic[C]):
    __slots__ = (
        "backend_pid",
        "checked_at",
        "chore",
        "conn",
        "evicted",
        "expires_at",
        "fate",
        "last_statement",
        "leak_at",
        "opened_at",
        "since",
        "task",
    )

    # Set for each lease.
    task: trio.lowlevel.Task
    leak_at: float

    def __init__(self, conn: C, backend_pid: int, now: float, lifetime: float) -> None:
        self.conn = conn
        self.backend_pid = backend_pid
        self.opened_at = now
        self.expires_at = now + lifetime
        self.since = now  # Lent, or idle.
        self.checked_at = now  # Last known to work.
        self.last_statement: str | None = None
        self.evicted = False
        self.chore: Chore | None = None
        self.fate: Reason | None = None  # Once set, it has left the pool for good.

    def lease_info(self, now: float) -> LeaseInfo:
        return LeaseInfo(
            task_name=self.task.name, held_for=now - self.since, last_statement=self.last_statement
        )
