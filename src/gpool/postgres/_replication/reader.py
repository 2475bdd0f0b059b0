"""The task behind a stream: it finds the place to start, follows a link, and replaces it.

Invariants:

- A new link resumes from the ledger's `latest`, never from the slot, whose position can go
  back. So there is no gap and no repeat, and earlier events can still be acked.
- The slot is created only before anything was read from it, and after a load only once the
  whole load is done.
- Whatever is confirmed is the ledger's `position`.
"""

import math
import random
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

import psycopg
import trio

from ..._errors import Error
from ...cdc import LSN, Op, PositionLostError, SlotInUseError, StreamStatistics
from ...cdc._event import new_mark
from ...cdc._feed import Feed
from ...cdc._position import NOWHERE
from .._sql.names import Table, TableName, quote
from .._wire.connect import ConnectError
from . import identity, publications, slots
from .follower import Follower, Loads
from .load import Load, StartOver, temporary_name
from .options import Config, Request
from .server import CLEANUP_TIMEOUT, Server, close, is_transient, query, require_version


class Reader:
    def __init__(
        self, config: Config, request: Request, resolve: Callable[[Table], TableName]
    ) -> None:
        self.feed = Feed(config.buffer)
        self.scope = trio.CancelScope()
        self.finished = trio.Event()
        self._config = config
        self._request = request
        self._resolve = resolve
        self._ledger = self.feed.ledger
        self._loads = Loads()
        self._started = trio.Event()
        self._start_error: Exception | None = None
        self._server: Server | None = None  # The present link's.
        self._known: Server | None = None  # The last that was found to continue the stream.
        self._follower: Follower | None = None
        self._loaded: Load | None = None  # A first load that is all read, and has no slot yet.
        self._has_slot = False
        self._verified = 0  # Where the slot was last seen to be.
        self._confirmed = 0  # What the server has been told.
        self._received = 0
        self._reconnects = 0
        self._outage_began = math.inf

    async def wait_until_started(self) -> None:
        await self._started.wait()
        if self._start_error is not None:
            raise self._start_error
        self.feed.check_open()

    async def run(self) -> None:
        try:
            with self.scope:
                try:
                    await self._keep_following()
                except Exception as error:
                    self._start_error = None if self._started.is_set() else error
                    self._started.set()
                    self.feed.fail(error)
                await trio.sleep_forever()  # Events already read may yet be done.
        finally:
            self.feed.close()
            self._started.set()
            try:
                with trio.move_on_after(CLEANUP_TIMEOUT, shield=True):
                    await self._confirm_last()
            finally:
                await self._hang_up()  # noqa: ASYNC102 - shields itself
                self.finished.set()

    async def close(self) -> None:
        """Like `aclose`, but never raises `Cancelled`, which would erase the body's error."""
        self.feed.close()
        self.scope.cancel()
        with trio.CancelScope(shield=True):  # `run` has the deadline.
            await self.finished.wait()

    async def aclose(self) -> None:
        await self.close()
        await trio.lowlevel.checkpoint_if_cancelled()

    def request_snapshot(self, tables: tuple[Table, ...]) -> None:
        self._loads.requested += [self._resolve(table) for table in tables]
        if self._follower is not None:
            self._follower.notice_request()

    def statistics(self) -> StreamStatistics:
        self._note_progress()
        progress = self._loads.progress
        return StreamStatistics(
            received_lsn=LSN(max(self._received, self._ledger.latest[0])),
            confirmed_lsn=LSN(self._confirmed),
            buffered_events=self.feed.count,
            delivered_events=self.feed.delivered,
            reconnects=self._reconnects,
            lag=self._ledger.lag,
            loading_table=progress.table,
            loaded_rows=progress.rows,
            estimated_rows=progress.estimate,
        )

    def _note_progress(self) -> None:
        if self._follower is not None:
            sender = self._follower.sender
            self._confirmed = max(self._confirmed, sender.confirmed)
            self._received = max(self._received, sender.sequencer.received)
            if sender.has_answered:
                self._outage_began = math.inf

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
        if self._known is None or not (is_transient(error) or isinstance(error, SlotInUseError)):
            raise error
        self._outage_began = min(self._outage_began, trio.current_time())
        lasted, timeout = trio.current_time() - self._outage_began, self._config.reconnect_timeout
        if lasted >= timeout:
            if isinstance(error, SlotInUseError):
                raise error
            raise ConnectError(
                f"the stream was lost for longer than reconnect_timeout ({timeout:g} s): {error}"
            ) from error
        pause = min(0.05 + lasted / 2, 2) * random.uniform(0.5, 1)
        await trio.sleep(min(pause, timeout - lasted))

    async def _follow(self) -> NoReturn:
        config = self._config
        self._server = server = await Server.connect(config.source)
        with server.answering():
            slot = await self._survey(server)
        loading = slot is None and self._request.snapshot and not self._has_slot
        if loading:
            await self._load(server)
        elif slot is None and config.create_slot and not self._is_placed():
            await slots.create(server.link, config.slot, failover=config.failover)
        with server.answering():
            await self._check_slot(server, slot or await slots.find(server.link, config.slot))
        follower = Follower(
            server, config, self.feed, self._loads, heartbeats=self._request.heartbeats
        )
        await follower.sender.start()
        self._follower, self._has_slot = follower, True
        if not self._started.is_set() and self._request.heartbeats and not self._is_placed():
            self.feed.put([new_mark(Op.HEARTBEAT, self._ledger.latest[0])])
        if not loading:
            self._announce()
        await follower.run()

    async def _survey(self, server: Server) -> slots.Slot | None:
        """See that the server and the publication will do, and look for the slot."""
        config = self._config
        if config.failover:
            require_version(server.link, 17, "failover=True")
        if self._started.is_set():
            await server.check_continues(self._known, self._ledger.latest[0])
        self._known = server
        await publications.require(server.link, config.publication)
        if not self._started.is_set():
            await identity.check_old_rows(server.link, config.publication)
        return await slots.find(server.link, config.slot)

    def _is_placed(self) -> bool:
        return self._started.is_set() or self._request.after != NOWHERE

    def _announce(self) -> None:
        self._reconnects += self._started.is_set()
        self._started.set()

    async def _check_slot(self, server: Server, slot: slots.Slot | None) -> None:
        """See that the slot can continue the stream, and on the first link, settle where."""
        if slot is None:
            raise slots.lost(self._config.slot)
        slot.check_usable()
        if slot.status.active_pid is not None:
            raise slots.in_use(slot.name, slot.status.active_pid)
        confirmed, after = int(slot.status.confirmed_lsn), self._request.after
        if self._started.is_set():
            gap = confirmed > self._ledger.latest[0]
        else:
            await server.check_continues(None, after[0])
            gap = self._request.heartbeats and after != NOWHERE and confirmed > after[0]
            self._ledger.latest = max(after, (confirmed, 0))
        if gap:
            raise PositionLostError(
                f"the slot {slot.name!r} has moved on to {LSN(confirmed)}, past changes that "
                "this consumer has not had. See that nothing else reads it, then drop it and "
                "load again with snapshot=True"
            )
        self._verified, self._confirmed = confirmed, max(self._confirmed, confirmed)
        if self._config.failover and not slot.failover and not server.is_standby:
            await query(server.link, f"ALTER_REPLICATION_SLOT {quote(slot.name)} (FAILOVER true)")

    async def _load(self, server: Server) -> None:
        name, temporary = self._config.slot, temporary_name(self._config.slot)
        if rival := await slots.find(server.link, temporary):
            raise slots.in_use(name, rival.status.active_pid)
        try:
            load = await Load.begin(server, self._config, temporary)
            if await slots.find(server.link, name):  # Another loader has just finished.
                raise StartOver
            if not self._started.is_set():
                self._ledger.latest = NOWHERE
            self._announce()
            self._outage_began = math.inf
            await load.run(self.feed, self._loads.progress)
            self._loaded = load
            await self._ledger.wait_until_all_done()
            # If a close cut this short, the slot's fate would be left to chance.
            with trio.move_on_after(CLEANUP_TIMEOUT, shield=True):
                await load.keep_slot(name)
                self._loaded = None
                return
            raise psycopg.OperationalError("the server did not answer after the load")
        except psycopg.errors.DuplicateObject:
            raise slots.in_use(name, None) from None

    async def _confirm_last(self) -> None:
        """Do what can be done to spare the next consumer a repeat."""
        with suppress(psycopg.Error, Error):
            if self._loaded is not None and self._ledger.all_done:
                await self._loaded.keep_slot(self._config.slot)
            if self._follower is not None:
                with trio.move_on_after(0.25):
                    await self._follower.sender.finish()
                    return
        # The link is dead, or deep in a transaction and not listening.
        await self._hang_up()
        if self._has_slot and (done := self._ledger.position[0]) > self._verified:
            with suppress(Exception):  # Includes a hook's; none should replace the body's outcome.
                self._server = server = await Server.connect(self._config.source)
                await server.check_continues(self._known, done)
                slot = await slots.find(server.link, self._config.slot)
                if slot is not None and slot.is_ours and slot.status.confirmed_lsn < done:
                    await slots.advance(server.link, slot.name, done)
                    self._confirmed = done

    async def _hang_up(self) -> None:
        self._note_progress()
        server, self._server, self._follower, self._loaded = self._server, None, None, None
        if server is not None:
            await close(server.link)
