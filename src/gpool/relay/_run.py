"""One run of the relay: waiting for its turn, finding where to start, and following the stream.

Invariants:

- An event is done, and so can be confirmed to the slot, only once the sink has stored its progress.
- Heartbeats are on, so the slot never passes the stored checkpoint. If it is found past it, the
  broker has lost something, and the stream raises `PositionLostError`.
- Earlier relays are fenced before their progress is read, so it cannot change afterwards.
- Every argument is checked before that, so a run with a mistake in it stops no other.
"""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import AsyncExitStack
from functools import partial
from typing import TYPE_CHECKING

import trio

from .._following import following
from .._util import checks
from ..cdc import PositionLostError, SlotInUseError
from ._connect import ConnectFormat
from ._envelope import Envelopes
from ._format import TableFormat
from ._handle import Relay
from ._progress import AT_SLOT, LOADING, LOADING_CHUNKS, Progress
from ._sink import Sink
from ._source import Source
from ._topics import check_prefix
from ._transforms import Mask, Masks, Pipeline, Transform, read_transforms
from ._writer import Writer

if TYPE_CHECKING:
    from ..postgres import Subscriber

_BATCH_SIZE = 5000
# A batch waits this long to fill up, since each costs the broker a few round trips.
_BATCH_WAIT = 0.005
# An idle relay stores its progress again this often. That keeps it from the broker's retention,
# and is how the relay learns that it has been replaced and must free the slot.
_IDLE_PERIOD = 10.0


async def run(  # noqa: ASYNC114 - gpool never starts it
    subscriber: Subscriber,
    sink: Sink,
    *,
    topic_prefix: str,
    snapshot: bool = True,
    from_slot: bool = False,
    incremental: bool = False,
    standby: bool = False,
    connect_schemas: bool = False,
    transforms: Iterable[Transform] = (),
    task_status: trio.TaskStatus[Relay] = trio.TASK_STATUS_IGNORED,
) -> None:
    """Relay the subscriber's changes into the sink, until cancelled.

    `await nursery.start(...)` returns a `Relay` once the stream is open, or a standby is waiting.

    Args:
        subscriber: From `gpool.open_subscriber`, with no stream open.
        sink: From `open_jetstream` or `open_kafka`, or a `Sink` of your own.
        topic_prefix: A table's records go to `topic_prefix.schema.table`.
        snapshot: If the slot does not exist, load the existing rows first.
        from_slot: If the slot exists and the broker has no checkpoint, start at the slot.
            Otherwise that is taken to mean that the broker has lost its records.
        incremental: Load tables in chunks, so that the next run goes on with an unfinished load.
        standby: Wait while another relay has the slot, instead of replacing it.
        connect_schemas: Write each key and value with its schema, as Kafka Connect reads them.
        transforms: Functions that each take a `Record`, and return one or `None` to drop it.
    """
    prefix, transforms = check_prefix(topic_prefix), read_transforms(transforms)
    checks.flag("snapshot", snapshot)
    checks.flag("from_slot", from_slot)
    checks.flag("incremental", incremental)
    checks.flag("standby", standby)
    checks.flag("connect_schemas", connect_schemas)
    if not hasattr(subscriber, "database_name") or not hasattr(sink, "check_fence"):
        raise TypeError(
            "run takes what `async with gpool.open_subscriber(...)` yields, and then what "
            "`async with gpool.relay.open_jetstream(...)` or `open_kafka(...)` yields, or "
            "another object with the methods of gpool.relay.Sink"
        )
    source, database = Source(subscriber), await subscriber.database_name()
    masks = await Masks.checked([each for each in transforms if isinstance(each, Mask)], source)
    pipeline = await Pipeline.prepare(transforms, source, prefix, connect_schemas)
    form = ConnectFormat if connect_schemas else TableFormat
    envelopes = Envelopes(prefix, database, form, masks.columns_of, with_fill=incremental)
    writer, has_turn = Writer(sink, envelopes, masks, pipeline), trio.Event()

    with following("relay", subscriber) as follower:
        relay = Relay(follower, writer, has_turn)
        async with AsyncExitStack() as turn:
            if standby:
                task_status.started(relay)
                await source.wait_for_turn(turn)
            has_turn.set()
            stored = await _take_over(sink, prefix, source, snapshot and not from_slot)
            await masks.restore(stored.masks)
            has_slot = await source.has_slot()
            progress = _starting_point(stored, has_slot, snapshot, from_slot, incremental)
            await writer.write(progress, [])
            # Values are taken as text, since Python's types drop digits of JSON and months of
            # intervals.
            subscription = subscriber.subscribe(
                after=progress.checkpoint,
                snapshot=snapshot,
                heartbeats=True,
                typed=False,
                incremental=incremental,
            )
            try:
                async with subscription as stream:
                    await turn.aclose()
                    if not standby:
                        task_status.started(relay)
                    await follower.follow(
                        stream,
                        partial(writer.write, progress),
                        batch_size=_BATCH_SIZE,
                        batch_wait=_BATCH_WAIT,
                        idle_period=_IDLE_PERIOD,
                    )
            except (PositionLostError, SlotInUseError):
                # A relay that was frozen and replaced may hear of it first from PostgreSQL.
                with trio.move_on_after(5):
                    await sink.check_fence()  # noqa: ASYNC120 - a cancellation may replace it
                raise


async def _take_over(sink: Sink, prefix: str, source: Source, may_load: bool) -> Progress:
    """Fence earlier relays, and return how far they came."""
    text = await sink.start(prefix)
    stored = Progress.loading(None) if text is None else Progress.parse(text)
    if may_load and stored.is_before_first_chunk:
        # The last run may have made the slot, but it stored nothing to go on from. Nothing
        # proves that a slot is that run's, and still owes its load, so the load starts afresh.
        await source.drop_slot()
    return stored


def _starting_point(
    stored: Progress, has_slot: bool, snapshot: bool, from_slot: bool, incremental: bool = False
) -> Progress:
    if snapshot and not has_slot:
        # An earlier checkpoint is given up. If this load were cut short and somebody then made
        # the slot, it would let the next run go on from tables that are half loaded.
        return Progress.loading(stored.checkpoint, LOADING_CHUNKS if incremental else LOADING)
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
