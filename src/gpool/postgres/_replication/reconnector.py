"""The task behind a stream. It finds where to start, runs a pump, and replaces a lost link.

Invariants:

- A new link resumes after the last event that was read, and never from the slot, whose position
  can go back in a restart. So there is no gap and no repeat, and earlier events can still be acked.
- The slot is created only before anything has been read from it. After a first load, it is
  created only once the consumer has done the whole load.
- The only position ever confirmed is the one that the `AckTracker` gives.
- A link that streams has looked up no table or publication by name or OID. The server would
  keep that answer in its caches, and decode old changes as if they had been made today.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import NoReturn

import psycopg
import trio

from ..._api.errors import Error
from ..._api.instrument import StreamReconnected
from ..._util.observers import Observers
from ...cdc import LSN, Op, PositionLostError, PublicationWarning, SlotInUseError, StreamStatistics
from ...cdc._buffer import EventBuffer
from ...cdc._event import new_mark
from ...cdc._position import NOWHERE
from .._catalog import identity, publications, slots
from .._catalog.queries import query, require_version
from .._loading.giving_way import giving_way
from .._loading.loads import Loads
from .._loading.snapshot import Snapshot, StartOver, first_load_slot
from .._pgoutput.sequencer import Sequencer
from .._source.connection import (
    CLEANUP_TIMEOUT,
    ReplicationConnection,
    close,
    is_transient,
    ordinary_link,
)
from .._source.history import History, NotReadyError
from .._source.options import Config, Request
from .._source.outage import Outage
from .._sql.names import Table, TableName, quote
from .._tracking import installation as tracking
from .._tracking.announcements import Installation
from .._tracking.tracker import Tracker
from .._wire.connect import ConnectError
from .lookups import Lookups
from .pump import Pump

_UNREADABLE = (
    "the slot has changes to tables from before schema tracking was installed again, and they "
    "cannot be verified. To be sure of a copy, drop the slot and load again with snapshot=True"
)


class Reconnector:
    def __init__(
        self,
        config: Config,
        request: Request,
        resolve: Callable[[Table], tuple[TableName, int | None]],
        on_schema_change: Callable[[], None],
        observers: Observers,
    ) -> None:
        self.buffer = EventBuffer(config.buffer)
        self.began_with_load = False
        self._scope = trio.CancelScope()
        self.finished = trio.Event()
        self._config = config
        self._request = request
        self._resolve = resolve
        self._on_schema_change = on_schema_change
        self._observers = observers
        self._acks = self.buffer.acks
        self._outage = Outage(config.reconnect_timeout)
        self._loads = Loads(config.slot, self._acks, self._outage, observers)
        self._lookups = Lookups(config, observers)
        self._started = trio.Event()
        self._start_error: Exception | None = None
        self._connection: ReplicationConnection | None = None
        self._has_connected = False
        # The log of the last server that was found to continue this stream.
        self._history: History | None = None
        self._pump: Pump | None = None
        # A first load that has been read to its end, and whose slot is not created yet.
        self._awaiting_slot: Snapshot | None = None
        self._has_slot = False
        self._slot_lsn = 0  # Where the slot was last seen to be.
        self._confirmed = 0  # What the server has been told.
        self._received = 0
        self._reconnects = 0
        self._lost_link: tuple[Exception, float] | None = None  # Why and when, until replaced.

    async def wait_until_started(self) -> None:
        await self._started.wait()
        if self._start_error is not None:
            raise self._start_error
        self.buffer.check_open()

    async def run(self) -> None:
        try:
            with self._scope:
                try:
                    await self._keep_following()
                except Exception as error:
                    self._start_error = None if self._started.is_set() else error
                    self._started.set()
                    self.buffer.fail(error)
                await trio.sleep_forever()  # The consumer may yet finish the buffered events.
        finally:
            self.buffer.close()
            self._started.set()
            try:
                with trio.move_on_after(CLEANUP_TIMEOUT, shield=True):
                    await self._confirm_last()
            finally:
                await self._hang_up()  # noqa: ASYNC102 - shields itself
                self.finished.set()

    async def close(self) -> None:
        """Like `aclose`, but never raises `Cancelled`, which would erase the body's error."""
        self.buffer.close()
        self._scope.cancel()
        with trio.CancelScope(shield=True):  # `run` has the deadline.
            await self.finished.wait()

    async def aclose(self) -> None:
        await self.close()
        await trio.lowlevel.checkpoint_if_cancelled()

    def request_snapshot(self, tables: tuple[Table, ...]) -> None:
        self._loads.request(dict(map(self._resolve, tables)))
        if self._pump is not None:
            self._pump.load_was_requested()

    def statistics(self) -> StreamStatistics:
        self._note_progress()
        return StreamStatistics(
            received_lsn=LSN(max(self._received, self._acks.latest[0])),
            confirmed_lsn=LSN(self._confirmed),
            buffered_events=self.buffer.count,
            delivered_events=self.buffer.delivered,
            reconnects=self._reconnects,
            lag=self._acks.lag,
            loading_table=self._loads.table,
            loaded_rows=self._loads.rows,
            estimated_rows=self._loads.estimate,
        )

    def _note_progress(self) -> None:
        if self._pump is not None:
            self._confirmed = max(self._confirmed, self._pump.link.confirmed)
            self._received = max(self._received, self._pump.sequencer.received)
            self._history = self._pump.history

    async def _keep_following(self) -> NoReturn:
        while True:
            try:
                await self._follow()
            except StartOver:
                await self._hang_up()
                await trio.sleep(0.05)
            except Exception as error:
                await self._hang_up()
                await self._back_off(error)

    async def _back_off(self, error: Exception) -> None:
        # A first connection that fails is more likely a mistake than an outage.
        if not (self._has_connected and (is_transient(error) or isinstance(error, SlotInUseError))):
            raise error
        if self._started.is_set() and self._lost_link is None:
            self._lost_link = error, trio.current_time()
        if await self._outage.wait_to_retry():
            return
        if isinstance(error, SlotInUseError):
            raise error
        raise ConnectError(
            "the stream could not go on within reconnect_timeout "
            f"({self._config.reconnect_timeout:g} s): {error}"
        ) from error

    async def _follow(self) -> None:
        """Make a link, and use it either for the first load or to stream until it fails."""
        config, heartbeats = self._config, self._request.heartbeats
        self._connection = connection = await ReplicationConnection.open(config.source, config.slot)
        self._has_connected = True
        with connection.expecting_answers():
            slot = await slots.find(connection.link, config.slot)
            loading = slot is None and self._request.snapshot and not self._has_slot
            installation = None
            if config.schema_changes:
                installation = await tracking.find(connection.link)
                history = replace(connection.history, tracking=installation.id)
                self._connection = connection = replace(connection, history=history)
            self._check_history(connection.history, slot, loading)
            await self._check_server(connection)
        if loading:
            await self._load(connection)
            self._has_slot = True
            await self._hang_up()
            return
        if slot is None and config.create_slot and not self._has_position():
            await slots.create(connection.link, config.slot, failover=config.failover)
        with connection.expecting_answers():
            await self._check_slot(
                connection, slot or await slots.find(connection.link, config.slot)
            )
        sequencer, latest = (
            self._new_sequencer(connection.codec, installation),
            self._acks.latest[0],
        )
        pump = Pump(
            connection,
            config,
            self.buffer,
            self._loads,
            sequencer,
            self._outage,
            self._lookups,
            heartbeats=heartbeats,
        )
        await pump.link.start(min(self._loads.owed_from or latest, latest))
        self._pump, self._has_slot = pump, True
        if not self._started.is_set() and heartbeats and not self._has_position():
            self.buffer.put([new_mark(Op.HEARTBEAT, self._acks.latest[0])])
        self._mark_connected()
        await pump.run()

    def _new_sequencer(self, codec: str, installation: Installation | None) -> Sequencer:
        config, at, facts = self._config, self._acks.latest, self._lookups.facts
        typed, messages = config.typed, config.messages
        if installation is None:
            return Sequencer(at, typed=typed, messages=messages, codec=codec, facts=facts)
        tracker = Tracker(
            at,
            hold=self._loads.owed_from,
            installation=installation,
            publication=config.publication,
            on_change=self._on_schema_change,
            on_unreadable=lambda: self._observers.warn(PublicationWarning(_UNREADABLE)),
            typed=typed,
            messages=messages,
            codec=codec,
            facts=facts,
        )
        self._loads.follow(tracker)
        return tracker

    def _check_history(
        self, history: History, slot: slots.ReplicationSlot | None, loading: bool
    ) -> None:
        """See that this server's log goes on from where the consumer is."""
        if history.is_standby and (
            slot.synced if slot else self._config.failover and self._has_slot
        ):
            raise NotReadyError("a failover slot cannot be read until its standby is promoted")
        if self._started.is_set() and self._history is not None:
            history.check_continues(self._acks.latest, self._history.origin(self._acks.latest))
        elif not loading and (slot is not None or self._request.origin is not None):
            history.check_continues(self._request.after, self._request.origin)
        self._history = history
        self._acks.set_history(history)

    async def _check_server(self, connection: ReplicationConnection) -> None:
        """See that the server and the publication will do."""
        config = self._config
        if config.failover:
            require_version(connection.link, 17, "failover=True")
        await publications.require(connection.link, config.publication)
        if not self._started.is_set():
            async with ordinary_link(config.control) as link:
                problems = await identity.find_problems(link, config.publication)
                await self._lookups.read(link)
            problems.refuse_wrong_events()

    def _has_position(self) -> bool:
        """Say whether the stream must continue from some position, so a new slot is a gap."""
        return self._started.is_set() or self._request.after != NOWHERE

    def _mark_connected(self) -> None:
        if not self._started.is_set():
            self._outage.end()  # The wait for a slot that was in use is over.
        self._started.set()
        if self._lost_link is not None:
            (error, when), self._lost_link = self._lost_link, None
            self._reconnects += 1
            record = StreamReconnected(
                slot_name=self._config.slot, error=error, duration=trio.current_time() - when
            )
            self._observers.tell("stream_reconnected", record)

    async def _check_slot(
        self, connection: ReplicationConnection, slot: slots.ReplicationSlot | None
    ) -> None:
        """See that the slot can continue the stream, and on the first link, settle where."""
        if slot is None:
            raise slots.lost(self._config.slot)
        slot.check_usable()
        if slot.status.active_pid is not None:
            raise slots.in_use(slot.name, slot.status.active_pid)
        confirmed, after = int(slot.status.confirmed_lsn), self._request.after
        if self._started.is_set():
            gap = confirmed > self._acks.latest[0]
        else:
            gap = self._request.heartbeats and after != NOWHERE and confirmed > after[0]
            self._acks.start_at(max(after, (confirmed, 0)))
            await self._resume_loads(confirmed)
        if gap:
            raise PositionLostError(
                f"the slot {slot.name!r} has moved on to {LSN(confirmed)}, past changes that "
                "this consumer has not had. See that nothing else reads it, then drop it and "
                "load again with snapshot=True"
            )
        self._slot_lsn, self._confirmed = confirmed, max(self._confirmed, confirmed)
        if self._config.failover and not slot.failover and not connection.history.is_standby:
            await query(
                connection.link, f"ALTER_REPLICATION_SLOT {quote(slot.name)} (FAILOVER true)"
            )

    async def _resume_loads(self, confirmed: int) -> None:
        """Take over the loads that an earlier stream may have left unfinished."""
        origin, lsn = self._request.origin, self._acks.latest[0]
        if origin is not None and origin.hold.tables:
            async with ordinary_link(self._config.control) as link:
                published = await publications.published(link, self._config.publication)
            self._loads.resume(origin.hold, published)
        if self._config.schema_changes:
            # A bare position does not say whether a load was owed, so read all that the slot has.
            held = (origin.hold.lsn or lsn) if origin is not None and origin.tracking else 0
            if (start := max(held, confirmed)) < lsn:
                self._loads.owe_from(start)

    async def _load(self, connection: ReplicationConnection) -> None:
        name, temporary = self._config.slot, first_load_slot(self._config.slot)
        if rival := await slots.find(connection.link, temporary):
            raise slots.in_use(name, rival.status.active_pid)
        try:
            async with giving_way(connection, self._config):
                snapshot = await Snapshot.take(connection, self._config, temporary)
                if await slots.find(connection.link, name):  # Another loader has just finished.
                    raise StartOver
                if self._config.schema_changes:
                    again = self._has_position() or self._request.origin is not None
                    await snapshot.introduce_tables(self._config.publication, starting_over=again)
                if not self._started.is_set():
                    self._acks.start_at(NOWHERE)
                self.began_with_load = True
                self._mark_connected()
                await snapshot.read_into(self.buffer, self._loads)
                self._awaiting_slot = snapshot
            await self._acks.wait_until_all_done()
            # If a close cut this short, the slot's fate would be left to chance.
            with trio.move_on_after(CLEANUP_TIMEOUT, shield=True):
                await snapshot.keep_slot(name)
                self._awaiting_slot = None
                return
            raise psycopg.OperationalError("the server did not answer after the load")
        except psycopg.errors.DuplicateObject:
            raise slots.in_use(name, None) from None

    async def _confirm_last(self) -> None:
        """Do what can be done to spare the next consumer a repeat."""
        if self.buffer.fork_guard.forked:
            return  # The link and the slot are the parent's.
        with suppress(psycopg.Error, Error):
            if self._awaiting_slot is not None and self._acks.all_done:
                await self._awaiting_slot.keep_slot(self._config.slot)
            if self._pump is not None:
                with trio.move_on_after(0.25):
                    await self._pump.link.finish()
                    return
        # The link is dead, or deep in a transaction and not listening.
        await self._hang_up()
        done, known = self._acks.confirmable, self._history
        if self._has_slot and known is not None and done > self._slot_lsn:
            # No error here, not even a hook's, should replace the outcome of the user's block.
            with suppress(Exception):
                self._connection = connection = await ReplicationConnection.open(
                    self._config.source, self._config.slot
                )
                at = self._acks.position
                connection.history.check_continues(at, known.origin(at))
                slot = await slots.find(connection.link, self._config.slot)
                if slot is not None and slot.is_ours and slot.status.confirmed_lsn < done:
                    await slots.advance(connection.link, slot.name, done)
                    self._confirmed = done

    async def _hang_up(self) -> None:
        self._note_progress()
        if self._pump is not None:
            self._pump.note_progress()
        connection, self._connection, self._pump, self._awaiting_slot = (
            self._connection,
            None,
            None,
            None,
        )
        if connection is not None:
            await close(connection.link)
