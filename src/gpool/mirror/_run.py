"""A mirror's run: where it starts, and how it goes on after an outage.

Invariants:

- The records are read only once this run is the one writer, so they cannot change afterwards.
- Heartbeats are on, so the slot never passes the stored checkpoint. If it is found past it, the
  target has lost something, and the stream raises `PositionLostError`.
- After an outage nothing is taken from memory: the run starts again from what the target has.
"""

from __future__ import annotations

import logging
from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, NoReturn

import trio

from .. import InvalidConfigError
from .._following import Follower, following
from ..cdc import PositionLostError, SlotLostError
from ..postgres._replication import subscribe_raw
from ..postgres._sql.names import TableName, check_name
from ._applier import Applier
from ._errors import DriftError, MirrorError
from ._handle import Mirror, Run
from ._records import MIRRORS, Entry, Records, State, mirror_name
from ._source import Source
from ._table import OWN_SCHEMA
from ._tables import START_OVER, Tables
from ._target import Drift, Target, Writer
from ._waiting import waiting_out_outages

if TYPE_CHECKING:
    from ..postgres import Subscriber

# The stream reads this many events ahead while the target writes as many.
_BATCH_SIZE = 10_000
_IDLE_PERIOD = 0.25  # How soon an idle mirror sees that its handle wants something.

_log = logging.getLogger("gpool.mirror")


async def run(  # noqa: ASYNC114 - users start it
    subscriber: Subscriber,
    target: Target,
    *,
    schema_map: Mapping[str, str] | None = None,
    task_status: trio.TaskStatus[Mirror] = trio.TASK_STATUS_IGNORED,
) -> None:
    """Keep a copy of the subscriber's tables in the target, until cancelled.

    With `await nursery.start(run, subscriber, target)`, it gives a `Mirror`.

    Args:
        subscriber: From `gpool.open_subscriber`, with no stream open.
        target: From `open_postgres` or `open_duckdb`.
        schema_map: The target's name for each of the source's schemas that has another there.
    """
    name, source = _read_arguments(subscriber, target, schema_map)
    state = Run(source)

    def on_outage(error: Exception) -> None:
        _log.warning("the mirror %s is waiting out an outage: %s", name, error)
        state.progress.restarted(error)

    state.progress.waiting_for = "its turn in the target, and then for its slot"
    with following("mirror", subscriber) as follower:
        task_status.started(Mirror(follower, state))
        attempt = partial(_follow, subscriber, target, name, state, follower)
        await waiting_out_outages(attempt, on_outage)


async def start_over(
    subscriber: Subscriber, target: Target, *, schema_map: Mapping[str, str] | None = None
) -> None:
    """Drop the slot and forget the checkpoint, so that the next run loads every table again.

    The copy keeps its rows until each load is whole. This takes the arguments that `run` takes,
    and waits while a run is under way.
    """
    name, source = _read_arguments(subscriber, target, schema_map)
    async with target.writer(name, source) as writer:
        await subscriber.drop_slot(source.slot)
        records = await _read_records(writer, name)
        await Tables(records, writer, source).forget_all()
        await writer.commit(records.take_changes())


def _read_arguments(
    subscriber: Subscriber, target: Target, schema_map: Mapping[str, str] | None
) -> tuple[str, Source]:
    if not hasattr(subscriber, "database_name") or not isinstance(target, Target):
        raise TypeError(
            "a mirror takes what `async with gpool.open_subscriber(...)` yields, and then what "
            "`async with gpool.mirror.open_postgres(...)` or `open_duckdb(...)` yields"
        )
    if not isinstance(schema_map, Mapping | None):
        raise InvalidConfigError(
            f"schema_map must be a mapping such as {{'public': 'shop'}}, not {schema_map!r:.80}"
        )
    check = partial(check_name, what="name in schema_map")
    checked = {check(old): check(new) for old, new in (schema_map or {}).items() if old != new}
    if OWN_SCHEMA in checked.values():
        raise InvalidConfigError(f"the schema {OWN_SCHEMA} is the mirror's own: choose another")
    source = Source(subscriber, checked)
    return mirror_name(source.slot, checked), source


async def _read_records(writer: Writer, name: str) -> Records:
    records = Records(name, await writer.records(""))
    if not records.exist and (inherited := await writer.inherit(name)) is not None:
        records.exist, records.checkpoint = True, inherited.checkpoint
        for table in inherited.tables:
            records.put(Entry(TableName(table.schema, table.name), 0, table, True, State.LIVE))
    return records


async def _follow(
    subscriber: Subscriber, target: Target, name: str, state: Run, follower: Follower
) -> NoReturn:
    async with target.writer(name, state.source) as writer:
        records = await _read_records(writer, name)
        if not records.exist and await state.source.has_slot():
            raise PositionLostError(
                f"the slot {state.source.slot!r} exists, but the target has no checkpoint for it "
                "under this schema_map. If something else reads it, choose another slot_name. "
                f"Otherwise, to drop it and load every table, {START_OVER}"
            )
        if records.checkpoint is None:
            await subscriber.drop_slot(state.source.slot)  # A run may have made it, and no more.
            await Tables(records, writer, state.source).forget_all()
        # This comes first so that the next run knows the slot for its own.
        await writer.commit(records.take_changes())
        subscription = subscribe_raw(
            subscriber,
            after=records.checkpoint,
            snapshot=records.checkpoint is None,
            heartbeats=True,
            manual_ack=True,
            buffer=_BATCH_SIZE,
        )
        try:
            async with subscription as stream:
                applier = Applier(
                    stream, writer, state.source, records, state.checks, state.progress
                )
                await applier.begin()
                with state.using(stream, writer):
                    await follower.follow(
                        stream,
                        applier.apply,
                        batch_size=_BATCH_SIZE,
                        batch_wait=0,
                        idle_period=_IDLE_PERIOD,
                    )
        except (SlotLostError, PositionLostError) as error:
            cause = str(error).partition(". To ")[0].rstrip(".")
            message = f"{cause}. To load every table of the mirror again, {START_OVER}"
            raise type(error)(message) from None
        except MirrorError:
            with trio.move_on_after(5):
                await _withdraw(subscriber, writer, name, state.source)  # noqa: ASYNC120
            raise
        except Drift as error:
            drift = error
        await _stop_at_drift(writer, name, applier.entry_of(drift), drift)


async def _withdraw(subscriber: Subscriber, writer: Writer, name: str, source: Source) -> None:
    """If a run is refused before its first load, give up the slot's name for others to use."""
    await writer.rollback()
    if (await _read_records(writer, name)).checkpoint is None:
        await subscriber.drop_slot(source.slot)
        await writer.commit({MIRRORS + name: None})


async def _stop_at_drift(writer: Writer, name: str, entry: Entry, drift: Drift) -> NoReturn:
    """The next run would meet the same change, so have it load the table instead."""
    await writer.rollback()
    records = await _read_records(writer, name)
    records.drifted.add(entry.oid)
    await writer.commit(records.take_changes())
    raise DriftError(
        f"the copy of {entry.source} has drifted from its source: {drift}. Something other than "
        f"the mirror may have changed {entry.table}. The next run loads that table again"
    ) from drift.__cause__
