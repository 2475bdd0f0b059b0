"""Deciding what a new link is for. There is no I/O here.

Each time a stream connects, it asks the server about its log and the slot. `make_plan` puts the
answers beside what the stream remembers, and chooses one of four things:

    Load      There is no slot. Read the existing rows, which also creates it.
    Create    There is no slot, and the consumer has no position to lose. Create it, and ask again.
    Resume    Stream from the slot.
    Refuse    Going on could skip or repeat changes, or the slot cannot be used.

Invariants:

- Once a stream has started, it resumes after the last event that it read, and never from the
  slot, whose position can go back in a restart. So there is no gap and no repeat.
- The slot is created only before anything has been read from it.
"""

from dataclasses import dataclass

from ...cdc import LSN, PositionLostError
from ...cdc._position import NOWHERE, At
from .._catalog import slots
from .._catalog.slots import ReplicationSlot
from .._source.history import History, NotReadyError
from .._source.options import Config, Request


@dataclass(frozen=True)
class Memory:
    """What a stream knows from its earlier links."""

    position: At | None = None
    """The place after the last event that was read, or `None` if the stream has not started."""
    history: History | None = None
    """The log of the last server that was found to continue this stream."""
    had_slot: bool = False


@dataclass(frozen=True)
class Load:
    again: bool
    """Whether the consumer may have tables from an earlier load."""


@dataclass(frozen=True)
class Create:
    pass


@dataclass(frozen=True)
class Resume:
    at: At
    replay_from: int = 0
    """An earlier LSN to read from, in silence, to learn what an earlier stream left undone."""
    make_failover: bool = False


@dataclass(frozen=True)
class Refuse:
    error: Exception
    is_wrong_log: bool = False
    """If so, nothing else that this server says is worth checking."""


Plan = Load | Create | Resume | Refuse


def make_plan(
    config: Config, request: Request, memory: Memory, history: History, slot: ReplicationSlot | None
) -> Plan:
    has_position = memory.position is not None or request.after != NOWHERE
    loading = slot is None and request.snapshot and not memory.had_slot
    try:
        _check_log(config, request, memory, history, slot, loading)
    except (PositionLostError, NotReadyError) as error:
        return Refuse(error, is_wrong_log=True)
    if loading:
        return Load(again=has_position or request.origin is not None)
    if slot is None:
        may_create = config.create_slot and not has_position
        return Create() if may_create else Refuse(slots.lost(config.slot))
    if problem := slot.problem() or _other_reader(request, memory, slot):
        return Refuse(problem)
    make_failover = config.failover and not slot.failover and not history.is_standby
    if memory.position is not None:
        return Resume(memory.position, make_failover=make_failover)
    confirmed = int(slot.status.confirmed_lsn)
    at = max(request.after, (confirmed, 0))
    start = max(_earliest_needed(config, request, at), confirmed)
    return Resume(at, start if start < at[0] else 0, make_failover)


def _check_log(
    config: Config,
    request: Request,
    memory: Memory,
    history: History,
    slot: ReplicationSlot | None,
    loading: bool,
) -> None:
    """Raise unless this server's log goes on from where the consumer is."""
    if history.is_standby and (slot.synced if slot else config.failover and memory.had_slot):
        raise NotReadyError("a failover slot cannot be read until its standby is promoted")
    if memory.position is not None and memory.history is not None:
        history.check_continues(memory.position, memory.history.origin(memory.position))
    elif not loading and (slot is not None or request.origin is not None):
        history.check_continues(request.after, request.origin)


def _other_reader(request: Request, memory: Memory, slot: ReplicationSlot) -> Exception | None:
    if slot.status.active_pid is not None:
        return slots.in_use(slot.name, slot.status.active_pid)
    confirmed = slot.status.confirmed_lsn
    if memory.position is not None:
        gap = confirmed > memory.position[0]
    else:
        # Without heartbeats, an idle slot rightly moves past the last event that was stored.
        gap = request.heartbeats and request.after != NOWHERE and confirmed > request.after[0]
    if not gap:
        return None
    return PositionLostError(
        f"the slot {slot.name!r} has moved on to {LSN(confirmed)}, past changes that "
        "this consumer has not had. See that nothing else reads it, then drop it and "
        "load again with snapshot=True"
    )


def _earliest_needed(config: Config, request: Request, at: At) -> int:
    """Return how far back the log may say that a load is due. 0 means as far as the slot goes."""
    origin = request.origin
    if origin is not None and (origin.tracking or not config.schema_changes):
        return origin.hold.lsn or at[0]
    return 0  # A bare position does not say whether a load was unfinished.
