"""Snapshots of a pool."""

from dataclasses import dataclass, field


@dataclass(frozen=True, slots=True, kw_only=True)
class PoolRates:
    """What happened between two snapshots: the figures that size a pool."""

    acquires_per_second: float
    waited_fraction: float
    """The share of acquires that had to wait."""
    mean_wait: float
    """Seconds, over all acquires."""
    mean_busy_connections: float
    """Connections lent at an average moment: the rate times the mean hold (Little's law)."""


@dataclass(frozen=True, slots=True, kw_only=True)
class PoolStatistics:
    """A pool's gauges, and its counters since it opened. Durations are seconds."""

    total_connections: int
    """Idle, lent, or being cleaned or pinged."""
    idle_connections: int
    active_connections: int
    max_connections: int
    waiting_acquires: int

    acquire_count: int
    acquire_duration: float
    """Time spent waiting, by the acquires that succeeded."""
    empty_acquire_count: int
    """Acquires that succeeded after a wait."""
    canceled_acquire_count: int
    """Waits ended by a cancellation or by `acquire_timeout`."""
    hold_duration: float
    """Time that connections were lent, present leases included."""
    opened_connections: int
    expired_connections: int
    """Closed for their lifetime or idle time."""
    unhealthy_connections: int
    """Found dead, or failed a ping or a clean-up."""
    evicted_connections: int
    """Closed by `evict()`, `resize()` or `discard()`."""
    connect_errors: int

    taken_at: float = field(compare=False)
    """When this snapshot was taken, on trio's clock."""

    def since(self, earlier: "PoolStatistics") -> PoolRates:
        """Return the rates between an earlier snapshot and this one."""
        elapsed = self.taken_at - earlier.taken_at
        if elapsed < 0:
            raise ValueError("the snapshots are swapped: write later.since(earlier)")
        acquires = self.acquire_count - earlier.acquire_count
        return PoolRates(
            acquires_per_second=_per(acquires, elapsed),
            waited_fraction=_per(self.empty_acquire_count - earlier.empty_acquire_count, acquires),
            mean_wait=_per(self.acquire_duration - earlier.acquire_duration, acquires),
            mean_busy_connections=_per(self.hold_duration - earlier.hold_duration, elapsed),
        )


def _per(amount: float, unit: float) -> float:
    return amount / unit if unit else 0.0


@dataclass(frozen=True, slots=True, kw_only=True)
class LeaseInfo:
    """Who holds a connection, for how many seconds so far, and what it last ran."""

    task_name: str
    held_for: float
    last_statement: str | None

    def __str__(self) -> str:
        last = " ".join(self.last_statement[:200].split()) if self.last_statement else "none"
        return f"task {self.task_name!r} for {self.held_for:.1f} s (last statement: {last})"
