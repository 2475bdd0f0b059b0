"""The relay's loop.

Invariants:

- An event is done, and so can be confirmed to the slot, only once the sink has stored its progress.
- Heartbeats are on, so the slot never passes the stored checkpoint. If it is found past it, the
  broker has lost something, and the stream raises `PositionLostError`.
- Earlier relays are fenced before their progress is read, so it cannot change afterwards.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import trio

from .. import InvalidConfigError
from ..cdc import EventStream, PositionLostError, SlotInUseError, SlotLostError
from ._envelope import Envelopes
from ._progress import AT_SLOT, Progress
from ._sink import Sink
from ._topics import check_prefix

if TYPE_CHECKING:
    from ..postgres import Subscriber

_BATCH_SIZE = 1000
# A batch waits this long to fill up, since each costs the broker a few round trips.
_BATCH_WAIT = 0.005
# An idle relay stores its progress again this often. That keeps it from the broker's retention,
# and is how the relay learns that it has been replaced and must free the slot.
_IDLE_PERIOD = 10.0


async def run(
    subscriber: Subscriber,
    sink: Sink,
    *,
    topic_prefix: str,
    snapshot: bool = True,
    from_slot: bool = False,
) -> None:
    """Relay the subscriber's changes into the sink, until cancelled.

    Args:
        subscriber: From `gpool.open_subscriber`, with no stream open.
        sink: From `open_jetstream` or `open_kafka`.
        topic_prefix: A table's records go to `topic_prefix.schema.table`.
        snapshot: If the slot does not exist, load the existing rows first.
        from_slot: If the slot exists and the broker has no checkpoint, start at the slot.
            Otherwise that is taken to mean that the broker has lost its records.
    """
    prefix = check_prefix(topic_prefix)
    if not (isinstance(snapshot, bool) and isinstance(from_slot, bool)):
        raise InvalidConfigError("snapshot and from_slot must be True or False")
    if not hasattr(subscriber, "database_name") or not hasattr(sink, "check_fence"):
        raise TypeError(
            "run takes what `async with gpool.open_subscriber(...)` yields, and then what "
            "`async with gpool.relay.open_jetstream(...)` or `open_kafka(...)` yields"
        )
    envelopes = Envelopes(prefix, await subscriber.database_name())
    stored = await sink.start(prefix)
    progress = Progress.loading(None) if stored is None else Progress.parse(stored)
    progress = _starting_point(progress, await _has_slot(subscriber), snapshot, from_slot)
    await sink.write([], str(progress))
    # Values are taken as text, since Python's types drop digits of JSON and months of intervals.
    subscription = subscriber.subscribe(
        after=progress.checkpoint, snapshot=snapshot, heartbeats=True, typed=False
    )
    try:
        async with subscription as stream:
            await _follow(stream, envelopes, progress, sink)
    except (PositionLostError, SlotInUseError):
        # A relay that was frozen and replaced may hear of it first from PostgreSQL.
        with trio.move_on_after(5):
            await sink.check_fence()  # noqa: ASYNC120 - a cancellation may replace it
        raise


async def _has_slot(subscriber: Subscriber) -> bool:
    try:
        await subscriber.slot_status()
    except SlotLostError:
        return False
    return True


def _starting_point(stored: Progress, has_slot: bool, snapshot: bool, from_slot: bool) -> Progress:
    if snapshot and not has_slot:
        # An earlier checkpoint is given up. If this load were cut short and somebody then made
        # the slot, it would let the next run go on from tables that are half loaded.
        return Progress.loading(stored.checkpoint)
    if not stored.is_loading:
        return stored
    if from_slot or not has_slot:
        return Progress(AT_SLOT)
    raise PositionLostError(
        "the slot exists, but the broker has no checkpoint for it. If the broker has lost or "
        "expired its records, drop the slot and run the relay again to load every table anew. "
        "If the slot was made for this relay, or consumers have all that it has passed, "
        "pass from_slot=True for one run"
    )


async def _follow(
    stream: EventStream, envelopes: Envelopes, progress: Progress, sink: Sink
) -> None:
    batches = stream.batches(_BATCH_SIZE, _BATCH_WAIT)
    while True:
        events = []
        with trio.move_on_after(_IDLE_PERIOD):
            events = await anext(batches)
        records = []
        envelopes.begin_batch()
        for event in events:
            records += progress.advance(event, envelopes.records(event))
        await sink.write(records, str(progress))
