"""Runs a stream's loads, whether first, requested or owed.

One attempt takes a snapshot, waits for the stream to reach the snapshot's place in the log, and
puts the rows into the buffer there. The ledger says which tables, and is told how far it got.

A first load differs in two ways. There is no stream yet to wait for. And its temporary slot
becomes the real one, but only once the consumer has finished with every event. So a slot that
exists is never one whose first load was cut short.
"""

import secrets
from collections.abc import Awaitable, Callable

import psycopg
import trio

from ..._util.backoff import Backoff
from ..._util.observers import Observers
from ...cdc import Event, Op
from ...cdc._buffer import MAX_BYTES, EventBuffer
from ...cdc._event import new_event, new_mark
from .._catalog import publications, slots
from .._catalog.tables import PublishedTable
from .._source.connection import CLEANUP_TIMEOUT, ReplicationConnection, close
from .._source.options import Config
from .._source.outage import Outage
from .._tracking.announcements import arrival, departure
from .._tracking.tracking import Tracking
from .._wire.connect import Connector
from .giving_way import giving_way
from .ledger import Ledger
from .progress import Progress, Reading, Tally
from .rows import RowEvents
from .snapshot import Snapshot, StartOver, first_load_slot


class Loader:
    def __init__(
        self,
        config: Config,
        buffer: EventBuffer,
        outage: Outage,
        observers: Observers,
        tracking: Tracking,
    ) -> None:
        self.ledger = Ledger(buffer.acks.hold)
        self.progress = Progress(config.slot, observers)
        self._config = config
        self._buffer = buffer
        self._outage = outage
        self._tracking = tracking
        self._backoff = Backoff(0.05, 0.2)
        # A first load that has been read to its end, and whose slot is not created yet.
        self._awaiting_slot: Snapshot | None = None

    async def load_first(
        self, connection: ReplicationConnection, on_start: Callable[[], None], *, again: bool
    ) -> bool:
        """Load every table and create the slot. Return False if that must be tried again.

        `again` says that the consumer may have tables from an earlier attempt.
        """
        name, temporary = self._config.slot, first_load_slot(self._config.slot)
        if rival := await slots.find(connection.link, temporary):
            raise slots.in_use(name, rival.status.active_pid)
        try:
            async with giving_way(connection, self._config):
                snapshot = await Snapshot.take(connection, self._config, self._tracking, temporary)
                if await slots.find(connection.link, name):  # Another loader has just finished.
                    raise StartOver
                if self._config.schema_changes:
                    await self._tracking.begin(snapshot.link, snapshot.lsn)
                departed = await self._departures(snapshot) if again else []
                on_start()
                for event in departed:
                    await self._put(event)
                await self._deliver(snapshot, set(self.ledger.tables), first=True)
            await self._keep_slot_when_done(snapshot)
            return True
        except psycopg.errors.DuplicateObject:
            raise slots.in_use(name, None) from None
        except StartOver:
            await self._start_over(connection)  # noqa: ASYNC120 - nothing is being raised
            return False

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
        config, ledger = self._config, self.ledger
        slot = f"{config.slot[:40]}_load_{secrets.token_hex(8)}"
        connection = await ReplicationConnection.open(server, config.slot)
        try:
            # This has no time limit, since it can wait for a long migration's lock.
            wanted = ledger.look_up(
                await publications.published(connection.link, config.publication)
            )
            async with giving_way(connection, config):
                snapshot = await Snapshot.take(connection, config, self._tracking, slot, wanted)
                if not config.schema_changes:  # Otherwise an event says that a table has gone.
                    ledger.require({table.oid for table in snapshot.tables})
                await read_to(snapshot.lsn)
                if snapshot.shapes is not None and not self._tracking.agrees(snapshot.shapes):
                    raise StartOver
                if snapshot.tables or ledger.is_awaited:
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
        present = {table.name for table in snapshot.tables}
        departed = await self._tracking.departures(snapshot.link)
        return [departure(name) for name in departed if name not in present]

    async def _deliver(self, snapshot: Snapshot, wanted: set[int], *, first: bool = False) -> None:
        """Put the whole load into the buffer, as one transaction."""
        with self.progress.attempt(table.name for table in snapshot.tables) as tally:
            try:
                for table in snapshot.tables:
                    if first and self._config.schema_changes:
                        await self._put(arrival(table.subject))
                    await self._deliver_table(snapshot, table, tally)
                await snapshot.finish()
                await self._buffer.wait_for_room()
            except BaseException:
                self._outage.load_broke(tally.tables_begun, self.progress.reading.rows)
                raise
            self._complete(snapshot, wanted)
            self._buffer.put([new_mark(Op.SNAPSHOT_END, snapshot.lsn)])

    async def _deliver_table(self, snapshot: Snapshot, table: PublishedTable, tally: Tally) -> None:
        buffer = self._buffer
        rows = RowEvents(table.subject, typed=self._config.typed, codec=snapshot.connection.codec)
        await buffer.wait_for_room()
        estimate = await snapshot.open_table(table)
        await buffer.wait_for_room()
        self.ledger.begun(table.oid, buffer.acks.latest[0])
        self.progress.reading = reading = Reading(str(table.name), 0, estimate)
        tally.tables_begun += 1
        buffer.put([new_event(Op.SNAPSHOT, table.subject, at=buffer.acks.latest)])
        while True:
            await buffer.wait_for_room()
            lines = await snapshot.read(buffer.capacity - buffer.count, MAX_BYTES - buffer.size)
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
