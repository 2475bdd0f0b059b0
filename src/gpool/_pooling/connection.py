"""What the pool needs from a connection, and what it records about each."""

from dataclasses import dataclass, field
from typing import Generic, Literal, Protocol, TypeVar

import trio

from .._api.statistics import LeaseInfo

CloseReason = Literal["expired", "unhealthy", "evicted", "pool closed"]


class Poolable(Protocol):
    """A vendor's connection. The pool sets the deadline for each async method.

    If `recover`, `clean`, `reset` or `ping` raises, the pool closes the connection.
    """

    @property
    def backend_pid(self) -> int: ...

    @property
    def worn_out(self) -> bool:
        """Whether it still works, but should be replaced once nobody holds it."""

    @property
    def lost(self) -> bool:
        """Whether the server has gone away, or the connection has been closed."""

    def is_alive(self) -> bool:
        """Say, without waiting, whether an idle connection may be lent."""

    def is_clean(self) -> bool:
        """Say whether a released connection needs none of the next three methods."""

    async def recover(self) -> None:
        """Stop whatever the holder abandoned. The holder may go on afterwards."""

    async def clean(self) -> None:
        """Undo what must not outlast a lease."""

    async def reset(self) -> None:
        """Run the user's own clean-up."""

    async def ping(self) -> None: ...

    def hang_up(self) -> None:
        """Make every further use fail. `aclose` can still wait for the server afterwards."""

    async def aclose(self) -> None:
        """Stop the server's work, and wait until the server has let the connection go."""

    def close(self) -> None:
        """Close at once, whatever the server is doing. May be called again."""


C = TypeVar("C", bound=Poolable)


class Holder(Protocol):
    """Whoever has a lease: a task, or else something that many tasks share."""

    @property
    def name(self) -> str: ...


@dataclass(slots=True)
class Cleanup:
    """The one task that is pinging, cleaning or closing a connection for the pool."""

    scope: trio.CancelScope = field(default_factory=trio.CancelScope)
    done: trio.Event = field(default_factory=trio.Event)


class PooledConnection(Generic[C]):
    """The pool's record of one connection.

    It is plain data, because a method call for each field would show in every statement.
    `Leases` writes the fields about the present lease, and `ConnectionSet` the others. Code
    outside this package writes only `last_statement`.
    """

    __slots__ = (
        "checked_at",
        "cleanup",
        "close_reason",
        "conn",
        "evicted",
        "expires_at",
        "failure",
        "last_statement",
        "leak_at",
        "opened_at",
        "since",
        "task",
    )

    task: Holder
    leak_at: float

    def __init__(self, conn: C, now: float, lifetime: float) -> None:
        self.conn = conn
        self.opened_at = now
        self.expires_at = now + lifetime
        self.since = now  # When it was lent or, if it is not lent, when it came back.
        self.checked_at = now  # When it was last known to work.
        self.last_statement: str | None = None
        self.evicted = False
        self.cleanup: Cleanup | None = None
        self.failure: Exception | None = None  # Why a ping or a clean-up failed.
        self.close_reason: CloseReason | None = None  # Once set, it has left the pool for good.

    def lease_info(self, now: float) -> LeaseInfo:
        return LeaseInfo(
            task_name=self.task.name, held_for=now - self.since, last_statement=self.last_statement
        )
