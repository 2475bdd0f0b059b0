"""Whether a server's log continues the one that a stream was reading.

A cluster's log is divided into *timelines*. Promoting a standby ends its timeline at the last
record that it had, and begins a new one there. Anything that the old primary wrote beyond that
point is not in the new log, although the new log goes on to use the same LSNs. So a position is
safe to resume from only if the server has the position's timeline, and followed it that far.

A standby can change timeline under an open link, and the link does not say so. A position read
from a standby may therefore be on a later timeline than the one noted for it. For that case its
origin also records when the server was started: one run of one server has only one history.
"""

import hashlib
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import psycopg
from psycopg import errors

from ..._api.errors import InvalidConfigError
from ...cdc import LSN, PositionLostError
from ...cdc._checkpoint import NO_HOLD, Checkpoint, Hold
from ...cdc._position import NOWHERE, At
from .._catalog.queries import query
from .._wire.link import Link

_VENDOR = "pg"

_SERVER = """
SELECT oid, (extract(epoch FROM pg_postmaster_start_time()) * 1000000)::int8, pg_is_in_recovery()
FROM pg_database WHERE datname = current_database()
"""


class NotReadyError(psycopg.OperationalError):
    """A standby cannot continue the stream yet. It may once it has caught up or been promoted."""


class Origin(NamedTuple):
    """Where a position came from. A checkpoint stores these numbers in this order, in hex."""

    system_id: int
    database: int
    slot: int
    """A hash of the slot's name."""
    timeline: int
    timeline_start: int
    """Tells apart two standbys that were promoted to the same number. 0 if it is not known."""
    standby_started: int
    """0 unless the position came from a standby."""
    tracking: int
    """Names the installation of schema tracking that the stream followed. 0 if there was none."""
    hold: Hold
    """Stored as its LSN, followed by the OIDs of its tables."""

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "Origin":
        if not checkpoint.vendor:
            raise InvalidConfigError(
                "this checkpoint names no server, because its event was made by hand or pickled "
                "before there were checkpoints. Pass the event's position instead"
            )
        if checkpoint.vendor != _VENDOR:
            return cls(0, 0, 0, 0, 0, 0, 0, NO_HOLD)  # No PostgreSQL cluster matches this.
        try:
            numbers = [int(field, 16) for field in checkpoint.history.split(".")]
            return cls._make([*numbers[:7], Hold(numbers[7], tuple(numbers[8:]))])
        except (IndexError, ValueError):
            raise InvalidConfigError(f"cannot read {str(checkpoint)!r} as a checkpoint") from None


@dataclass(frozen=True)
class History:
    """One server's log, as it was when a connection asked."""

    system_id: int
    database: int
    slot: int
    timelines: dict[int, int]
    """The LSN at which each timeline starts, oldest first."""
    end: int
    started: int
    is_standby: bool
    tracking: int = 0

    @classmethod
    async def read(cls, link: Link, slot: str) -> "History":
        [(database, started, is_standby)] = await query(link, _SERVER)
        [(system_id, timeline, end, _)] = await query(link, "IDENTIFY_SYSTEM")
        timelines = await _read_timelines(link, timeline)
        digest = int.from_bytes(hashlib.sha256(slot.encode()).digest()[:8])
        return cls(int(system_id), database, digest, timelines, int(LSN(end)), started, is_standby)

    def origin(self, at: At, hold: Hold = NO_HOLD) -> Origin:
        needed = _bytes_needed(at)
        for timeline in reversed(self.timelines):
            if (start := self.timelines[timeline]) < needed or not start:
                break
        started = self.started if self.is_standby else 0
        return Origin(
            self.system_id, self.database, self.slot, timeline, start, started, self.tracking, hold
        )

    def checkpoint(self, at: At, hold: Hold, /) -> Checkpoint:
        return Checkpoint(at, _VENDOR, _origin_text(self.origin(at, hold)))

    def check_continues(self, at: At, origin: Origin | None) -> None:
        """Raise unless a stream can go on from `at` here. A bare position has no `origin`."""
        if origin is not None:
            if origin.system_id != self.system_id:
                raise _lost("the connection leads to another cluster than the one that was read")
            if origin.database != self.database:
                raise _lost("the connection leads to another database than the one that was read")
            if origin.slot != self.slot:
                raise _lost("the checkpoint came from another slot")
            if origin.tracking and self.tracking and origin.tracking != self.tracking:
                raise _lost("schema tracking has been installed again, and may have missed changes")
            if at != NOWHERE and origin.standby_started != self.started:
                self._check_timeline(at, origin)
        if _bytes_needed(at) > self.end:
            problem = f"{LSN(at[0])} is beyond the server's log, which ends at {LSN(self.end)}"
            if self.is_standby:
                raise NotReadyError(f"the standby has not caught up: {problem}")
            raise _lost(problem)

    def _check_timeline(self, at: At, origin: Origin) -> None:
        if self.is_standby and origin.timeline > max(self.timelines):
            raise NotReadyError(f"the standby has not reached timeline {origin.timeline}")
        start = self.timelines.get(origin.timeline)
        ends = [lsn for number, lsn in self.timelines.items() if number > origin.timeline]
        if (
            start is None
            or (start and origin.timeline_start and start != origin.timeline_start)
            or (ends and _bytes_needed(at) > ends[0])
        ):
            raise _lost(f"the server's history parted from the one read, before {LSN(at[0])}")


@lru_cache(maxsize=64)  # Nearly all of a stream's events have one origin.
def _origin_text(origin: Origin) -> str:
    numbers = [*origin[:-1], origin.hold.lsn, *origin.hold.tables]
    return ".".join(f"{number:x}" for number in numbers)


def _bytes_needed(at: At) -> int:
    """Return how far a log must reach to contain a position. This is only ever compared.

    Inside a transaction, a position's LSN is where the commit record starts. A log that ends
    exactly there lacks the commit.
    """
    lsn, index = at
    return lsn + 1 if index else lsn


async def _read_timelines(link: Link, current: int) -> dict[int, int]:
    timelines, start = {}, 0
    try:
        rows = await query(link, f"TIMELINE_HISTORY {current:d}") if current > 1 else []
    except errors.UndefinedFile:  # Someone has tidied the file away, and the server can do without.
        rows = []
    for _, text in rows:
        # Each line has an earlier timeline and the LSN at which it ended.
        for fields in map(str.split, text.splitlines()):
            if fields and fields[0].isdigit():
                timelines[int(fields[0])], start = start, int(LSN(fields[1]))
    return timelines | {current: start}


def _lost(problem: str) -> PositionLostError:
    return PositionLostError(
        f"cannot resume: {problem}. Check the connection string and slot_name; after a restore "
        "or a failover that lost data, drop the slot and load again with snapshot=True"
    )
