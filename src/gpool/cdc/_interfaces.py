"""What a vendor's subscriber offers."""

from collections.abc import AsyncIterable, AsyncIterator
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from ._event import Event
from ._position import LSN, Position

Table = str | tuple[str, str]


@dataclass(frozen=True, slots=True, kw_only=True)
class StreamStatistics:
    """A stream at one moment."""

    received_lsn: LSN
    """How far the server's log has been read."""
    confirmed_lsn: LSN
    """How far the server has been told that it may forget."""
    buffered_events: int
    delivered_events: int
    reconnects: int
    lag: float
    """Seconds since the oldest event that is read and not done was committed, or 0."""
    loading_table: str | None = None
    """The table whose existing rows are being read, if any."""
    loaded_rows: int = 0
    """Rows read so far from that table."""
    estimated_rows: int | None = None
    """The planner's estimate for that table."""
    waiting_tables: tuple[str, ...] = ()
    """The other tables whose load is due and not finished."""
    load_waits_for: str | None = None
    """What a load is waiting for, in words, unless that is just the consumer."""
    blocking_pid: int | None = None
    """The server process that it is waiting for, if there is one."""


@dataclass(frozen=True, slots=True, kw_only=True)
class SlotStatus:
    """A slot as the server sees it."""

    active_pid: int | None
    wal_status: str | None
    """`"reserved"`, `"extended"`, `"unreserved"` or `"lost"`."""
    confirmed_lsn: LSN
    retained_bytes: int
    """How much log the slot keeps on the server's disk."""


@runtime_checkable
class EventStream(Protocol):
    """Changes in commit order, each delivered at least once.

    An event is done when its loop comes back for the next, or on `ack`. Leaving a loop
    finishes nothing, and cancelling a wait loses nothing.
    """

    def __aiter__(self) -> AsyncIterator[Event]:
        """Start a loop, at the first event that is not done (`manual_ack`: not delivered)."""

    async def __anext__(self) -> Event:
        """Take a step of a loop that the stream keeps for callers of `anext`."""

    def batches(
        self, max_size: int | None = None, max_wait: float | None = 0
    ) -> AsyncIterator[list[Event]]:
        """Yield non-empty lists, waiting `max_wait` after the first event for up to `max_size`."""

    def transactions(self) -> AsyncIterator[AsyncIterable[Event]]:
        """Yield each source transaction. It is done, read or not, when this loop comes back."""

    def ack(self, event: Event) -> None:
        """Mark this one event done."""

    @property
    def position(self) -> Position:
        """The latest position with nothing undone before it."""

    def stop(self) -> None:
        """End all loops, for good, at the next transaction boundary."""

    def request_snapshot(self, *tables: Table) -> None:
        """Put the present rows of published tables into the stream, between transactions."""

    def statistics(self) -> StreamStatistics:
        """Return counters, without I/O."""

    async def aclose(self) -> None:
        """Confirm what is done and let go of the slot. Does both even when cancelled."""


@runtime_checkable
class CheckpointStream(EventStream, Protocol):
    """An `EventStream` that has checkpoints, as PostgreSQL's does."""

    @property
    def checkpoint(self) -> str:
        """`position` with the history that it belongs to, as text to store and pass as `after`."""


@runtime_checkable
class Stream(Protocol):
    """Opens streams of changes."""

    def subscribe(
        self,
        *,
        after: Position | str | None = None,
        snapshot: bool = False,
        manual_ack: bool = False,
        heartbeats: bool = False,
    ) -> AbstractAsyncContextManager[EventStream, None]:
        """Stream changes for the length of an `async with` block."""

    async def aclose(self) -> None:
        """Close the open stream, if there is one, and refuse further use."""


@runtime_checkable
class TableManager(Protocol):
    """Chooses the tables whose changes are sent. Each change is all or nothing."""

    @property
    def tables(self) -> list[str]:
        """The published tables, as last read from the server."""

    def is_tracking(self, table: Table) -> bool:
        """Say whether `table` is among `tables`, without I/O."""

    async def verify_table(self, table: Table) -> bool:
        """Read `tables` from the server again, and say whether `table` is among them."""

    async def add_tables(self, *tables: Table) -> None:
        """Publish these too. Their existing rows are not loaded."""

    async def remove_tables(self, *tables: Table) -> None:
        """Stop publishing these."""

    async def sync_tables(self, *tables: Table) -> None:
        """Publish exactly these."""


@runtime_checkable
class ReplicationManager(Protocol):
    """Creates and drops slots and publications. Each call is a no-op when already so."""

    async def create_slot(self, name: str) -> None:
        """Start keeping changes. Waits for write transactions that are under way."""

    async def drop_slot(self, name: str) -> None:
        """Give up the changes that the slot keeps."""

    async def create_publication(self, name: str, *tables: Table) -> None:
        """Create the publication, or add the tables that it lacks."""

    async def drop_publication(self, name: str) -> None:
        """Drop the publication. Its slots cannot be read past this moment."""

    async def slot_status(self) -> SlotStatus:
        """Ask the server about this subscriber's slot."""


@runtime_checkable
class Subscriber(Stream, TableManager, ReplicationManager, Protocol):
    """What `gpool.open_subscriber` yields."""
