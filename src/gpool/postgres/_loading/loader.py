"""Runs a stream's loads, whether first, requested or owed.

A load by one snapshot is made here. One attempt takes the snapshot, waits for the stream to reach
the snapshot's place in the log, and puts the rows into the buffer there. The ledger says which
tables, and is told how far it got. An incremental stream leaves its tables to `ChunkLoader`, which
hands back only those that have no key.

A first load differs in two ways. There is no stream yet to wait for. And its temporary slot
becomes the real one, but only once a later run could not mistake the load for finished:

- By one snapshot, that is when the consumer has finished with every event.
- In chunks, it is when the slot has a watermark which asks for every table.
"""

from collections.abc import Awaitable, Callable

import psycopg
import trio

from ..._util.backoff import Backoff
from ..._util.observers import Observers
from ...cdc import Event, Op
from ...cdc._buffer import MAX_BYTES, EventBuffer
from ...cdc._checkpoint import Hold
from ...cdc._event import Subject, end_transaction, new_event, new_mark
from .._catalog import activity, publications, slots
from .._catalog.tables import PublishedTable
from .._source.connection import CLEANUP_TIMEOUT, ReplicationConnection, close, ordinary_link
from .._source.options import Config, Request
from .._source.outage import Outage
from .._tracking.announcements import arrival, departure
from .._tracking.tracker import EVERY_TABLE
from .._tracking.tracking import Tracking
from .._wire.connect import Connector
from .chunk_loader import ChunkLoader
from .chunk_reader import write_watermark
from .ledger import Ledger
from .lookout import looking_out
from .progress import Progress, Reading, Tally
from .rows import RowEvents
from .snapshot import Snapshot, StartOver, first_load_slot, later_load_slot
from .watermark import Watermark


class Loader:
    def __init__(
        self,
        config: Config,
        request: Request,
        buffer: EventBuffer,
        outage: Outage,
        observers: Observers,
        tracking: Tracking,
    ) -> None:
        self.ledger = Ledger(config.slot, buffer.acks.hold, incremental=request.incremental)
        self.progress = Progress(config.slot, observers)
        self.chunks: ChunkLoader | None = None
        if request.incremental:
            tracked = tracking if config.schema_changes else None
            self.chunks = ChunkLoader(config, request, self.ledger, buffer, self.progress, tracked)
        self._config = config
        self._request = request
        self._buffer = buffer
        self._outage = outage
        self._tracking = tracking
        self._backoff = Backoff(0.05, 0.2)
        # A first load that has been delivered, and whose slot is not created yet.
        self._awaiting_slot: Snapshot | None = None

    async def load_first(
        self, connection: ReplicationConnection, on_start: Callable[[], None], *, again: bool
    ) -> bool:
        """Make the first load as far as creating the slot. Return False to be called again.

        `again` says that the consumer may have tables, or a checkpoint, from an earlier load.
        """
        name, temporary = self._config.slot, first_load_slot(self._config.slot)
        if rival := await slots.find(connection.link, temporary):
            raise slots.in_use(name, rival.status.active_pid)
        try:
            if self.chunks is None:
                await self._first_by_snapshot(connection, on_start, again)
            else:
                await self._first_in_chunks(connection, on_start, again)
        except psycopg.errors.DuplicateObject:
            raise slots.in_use(name, None) from None
        except StartOver:
            await self._start_over(connection)  # noqa: ASYNC120 - nothing is being raised
            return False
        return True

    async def _take_first(self, connection: ReplicationConnection, *, locks: bool) -> Snapshot:
        config, slot = self._config, first_load_slot(self._config.slot)
        only = None if locks else ()
        snapshot = await Snapshot.take(connection, config, self._tracking, slot, only)
        if await slots.find(connection.link, config.slot):  # Another loader has just finished.
            raise StartOver
        if config.schema_changes:
            await self._tracking.begin(snapshot.link, snapshot.lsn)
        return snapshot

    async def _first_by_snapshot(
        self, connection: ReplicationConnection, on_start: Callable[[], None], again: bool
    ) -> None:
        slot, gives_way = first_load_slot(self._config.slot), self._config.schema_changes
        async with looking_out(connection, slot, self.progress, gives_way=gives_way) as taken:
            snapshot = await self._take_first(connection, locks=True)
            taken()
            departed = await self._departures(snapshot) if again else []
            on_start()
            for event in departed:
                await self._put(event)
            await self._deliver(snapshot, set(self.ledger.tables), first=True)
        await self._keep_slot_when_done(snapshot)

    async def _first_in_chunks(
        self, connection: ReplicationConnection, on_start: Callable[[], None], again: bool
    ) -> None:
        config, tracking, acks = self._config, self._tracking, self._buffer.acks
        opening: list[Event] = []
        async with ordinary_link(config.control) as control:
            if config.schema_changes and await tracking.catch_up(control, None) is None:
                raise StartOver
        snapshot = await self._take_first(connection, locks=False)
        if config.schema_changes:
            if not tracking.agrees(await tracking.look(snapshot.link, None)):
                raise StartOver
            opening = [*(await self._departures(snapshot) if again else ()), *tracking.arrivals()]
        await snapshot.finish()
        plan = Watermark(self.ledger.run, begins=EVERY_TABLE).encode(config.slot)
        async with ordinary_link(config.control) as control:
            with connection.expecting_answers():
                planned_at = await write_watermark(control, plan)
                written = await activity.log_end(control)
        # A later run heeds only the watermarks that its server has when it connects.
        while connection.history.is_standby and await activity.log_end(snapshot.link) < written:
            await self._backoff.sleep()
        start = snapshot.lsn
        if not config.schema_changes:
            # The changes before the watermark are of no use. Migrations among them would be.
            start = await slots.advance(snapshot.link, snapshot.slot, planned_at)
        # The consumer must have stored these tables, and replaced any checkpoint of an earlier
        # slot, before a later run can find this slot. Otherwise there is nothing to wait for.
        must_wait = bool(opening) or (again and self._request.heartbeats)
        if not must_wait:
            await snapshot.keep_slot(config.slot)
        on_start()
        if not opening and self._request.heartbeats:
            opening = [new_event(Op.HEARTBEAT, Subject())]
        for event in opening[:-1]:
            await self._put(event)
        await self._buffer.wait_for_room()
        self.ledger.resume(Hold(start, (EVERY_TABLE,)), 0)
        self._buffer.put([end_transaction(event, start) for event in opening[-1:]])
        acks.start_at((start, 0))
        if must_wait:
            self._buffer.end_batch_at(opening[-1])
            await self._keep_slot_when_done(snapshot)

    async def _keep_slot_when_done(self, snapshot: Snapshot) -> None:
        self._awaiting_slot = snapshot
        await self._buffer.acks.wait_until_all_done()
        # If a close cut this short, the slot's fate would be left to chance.
        with trio.move_on_after(CLEANUP_TIMEOUT, shield=True):
            await self.keep_slot_if_done()
            return
        raise psycopg.OperationalError("the server did not answer after the load")

    async def keep_slot_if_done(self) -> None:
        """Create the slot, if a first load has been delivered and the consumer has finished it."""
        snapshot, self._awaiting_slot = self._awaiting_slot, None
        if snapshot is not None and self._buffer.acks.all_done:
            await snapshot.keep_slot(self._config.slot)

    async def load_due(self, server: Connector, read_to: Callable[[int], Awaitable[None]]) -> None:
        """Make one attempt at what the ledger wants. `read_to` brings the stream up to an LSN."""
        config, ledger, slot = self._config, self.ledger, later_load_slot(self._config.slot)
        connection = await ReplicationConnection.open(server, config.slot)
        try:
            # This stream has the real slot, so whoever has this one is dead or has been replaced.
            await slots.evict(connection.link, slot)
            async with looking_out(
                connection, slot, self.progress, gives_way=config.schema_changes
            ) as taken:
                if self.chunks is None:
                    # This has no time limit, since it can wait for a long migration's lock.
                    names = list(ledger.requested_names)
                    published = await publications.published(connection.link, config.publication)
                    self.progress.learn_names(published)
                    ledger.look_up(published, names)
                wanted = ledger.for_snapshot()
                snapshot = await Snapshot.take(connection, config, self._tracking, slot, wanted)
                taken()
                if not config.schema_changes:  # Otherwise an event says that a table has gone.
                    ledger.require(wanted - {table.oid for table in snapshot.tables})
                await read_to(snapshot.lsn)
                if snapshot.shapes is not None and not self._tracking.agrees(snapshot.shapes):
                    raise StartOver
                if EVERY_TABLE in wanted:
                    wanted |= ledger.for_snapshot()
                if snapshot.tables or (ledger.is_awaited and self.chunks is None):
                    await self._deliver(snapshot, wanted)
                else:
                    self._complete(snapshot, wanted)
        except StartOver:
            await self._start_over(connection)  # noqa: ASYNC120 - nothing is being raised
        finally:
            await close(connection.link)  # noqa: ASYNC102 - shields itself

    async def _start_over(self, connection: ReplicationConnection) -> None:
        await close(connection.link)
        await self._backoff.sleep()

    async def _departures(self, snapshot: Snapshot) -> list[Event]:
        """Return events that drop any table which the consumer may have, and should not.

        Until there is a slot, nothing records migrations. So a consumer whose first load starts
        over may have tables under names that have gone.
        """
        if not self._config.schema_changes:
            return []
        present = {(event.schema, event.table) for event in self._tracking.arrivals()}
        departed = await self._tracking.departures(snapshot.link)
        return [departure(name) for name in departed if name not in present]

    async def _deliver(self, snapshot: Snapshot, wanted: set[int], *, first: bool = False) -> None:
        """Put the whole load into the buffer, as one transaction."""
        with self.progress.attempt({each.oid: each.name for each in snapshot.tables}) as tally:
            try:
                for table in snapshot.tables:
                    if first and self._config.schema_changes:
                        await self._put(arrival(table.subject))
                    await self._deliver_table(snapshot, table, tally)
                await snapshot.finish()
                await self._buffer.wait_for_room()
            except BaseException:
                begun = sum(self.progress.in_attempt.values())
                self._outage.load_broke(begun, self.progress.reading.rows)
                raise
            end = new_mark(Op.SNAPSHOT_END, snapshot.lsn)
            if self.chunks is not None:
                loaded = new_event(Op.LOADED, self._subject(snapshot.tables[0]))
                end = end_transaction(loaded, snapshot.lsn)
            self._complete(snapshot, wanted)
            self._buffer.put([end])

    def _subject(self, table: PublishedTable) -> Subject:
        load = self.ledger.tables.get(table.oid)
        return table.subject._replace(withheld=load is None or load.was_withheld)

    async def _deliver_table(self, snapshot: Snapshot, table: PublishedTable, tally: Tally) -> None:
        buffer = self._buffer
        codec, raw = snapshot.connection.codec, self._request.raw_rows
        rows = RowEvents(table.subject, self._config.typed, codec, raw=raw)
        await buffer.wait_for_room()
        estimate = await snapshot.open_table(table)
        await buffer.wait_for_room()
        self.ledger.begun(table.oid, buffer.acks.latest[0])
        self.progress.reading = reading = Reading(str(table.name), 0, estimate)
        self.progress.in_attempt[table.oid] = True
        buffer.put([new_event(Op.SNAPSHOT, self._subject(table), at=buffer.acks.latest)])
        while True:
            await buffer.wait_for_room()
            lines = await snapshot.read(rows.room_in(buffer), MAX_BYTES - buffer.size)
            if not lines:
                return
            buffer.put(rows.make(lines, buffer.acks.latest))
            reading.rows += len(lines)
            tally.rows += len(lines)

    def _complete(self, snapshot: Snapshot, wanted: set[int]) -> None:
        loaded = wanted.union(table.oid for table in snapshot.tables)
        self.ledger.completed(loaded, snapshot.connection.history.end)
        self._outage.load_completed()
        self._backoff.reset()

    async def _put(self, event: Event) -> None:
        await self._buffer.wait_for_room()
        self._buffer.put([event])
