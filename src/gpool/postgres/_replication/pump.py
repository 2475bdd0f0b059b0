"""Moves one link's changes into the buffer, with heartbeats and loads among them.

A load by one snapshot has to enter the stream exactly at the snapshot's point in the log. So the
pump pauses between two transactions, and the loader takes the snapshot on a second connection. The
pump then reads on as far as the snapshot's point, and the loader delivers the rows there.

Invariants:

- The stream stands still from before a snapshot is taken until its point is known, so it
  cannot already be past that point.
- Heartbeats and loads enter the buffer only between transactions.
"""

import math
from contextlib import suppress
from dataclasses import replace
from typing import NoReturn

import trio

from ..._util.nursery import open_background
from ...cdc import Op
from ...cdc._buffer import MAX_BYTES
from ...cdc._event import new_mark
from .._pgoutput.facts import Described
from .._pgoutput.sequencer import Arrival, Sequencer
from .._source.connection import ReplicationConnection, close
from .link import ReplicationLink
from .parts import Parts
from .shutdown import is_shutting_down

_PROBE_PERIOD = 3.0


class Pump:
    def __init__(
        self, connection: ReplicationConnection, sequencer: Sequencer, parts: Parts
    ) -> None:
        buffer = parts.buffer
        self.sequencer = sequencer
        self.link = ReplicationLink(
            connection, parts.config, sequencer, buffer.acks, buffer.fork_guard
        )
        self.history = connection.history
        self._connection = connection
        self._outage = parts.outage
        self._lookups = parts.lookups
        self._config = parts.config
        self._buffer = buffer
        self._loader = parts.loader
        self._ledger = parts.loader.ledger
        self._chunks = parts.loader.chunks
        # The mirror commits in the middle of a load, and needs to know where transactions end.
        self._joins_transactions = not parts.request.raw_rows
        self._heartbeats = parts.request.heartbeats
        self._loading = False

    async def start(self, lsn: int) -> None:
        self.sequencer.starts_at(lsn)
        await self.link.start(lsn)

    async def run(self) -> NoReturn:
        async with open_background() as background:
            background.start_soon(self._keep_time)
            background.start_soon(self._watch_for_shutdown)
            background.start_soon(self._watch_for_promotion)
            if self._chunks is not None:
                background.start_soon(
                    self._chunks.run, self._connection, self.sequencer, self.link.report
                )
            self.link.report(ask_for_reply=True)
            while True:
                self.sequencer.pause_at(
                    self._next_pause() if self._ledger.snapshot_is_due else math.inf
                )
                await self._read_until_paused()
                self._loading = True
                if self._ledger.snapshot_is_due:  # An owed table may have been dropped meanwhile.
                    await self._loader.load_due(self._connection.connector, self._read_to)
                self._loading = False
                if self._chunks is not None:
                    self._chunks.wake()

    def load_was_requested(self) -> None:
        if self._chunks is not None:
            self._chunks.wake()
        elif not self._loading:
            self.sequencer.pause_at(self._next_pause())
            self.link.report(ask_for_reply=True)  # On an idle link, the reply wakes the pump.

    def _next_pause(self) -> int:
        """Return where to pause for a load: at once, or after a half-delivered transaction.

        Taking a snapshot waits for open write transactions. The consumer may have one open
        until it has had the rest of a transaction that an earlier link began.
        """
        lsn, index = self._buffer.acks.latest
        if index:
            return lsn + 1  # This LSN is only compared with, never sent or given out.
        return lsn if self.sequencer.is_repeating else 0

    async def _read_to(self, lsn: int) -> None:
        self.sequencer.pause_at(lsn)
        self.link.report(ask_for_reply=True)
        await self._read_until_paused()

    async def _read_until_paused(self) -> None:
        link, sequencer, buffer = self.link, self.sequencer, self._buffer
        if sequencer.paused_on is not None and sequencer.question is None:
            await self._resume()
        while sequencer.paused_on is None or sequencer.question is not None:
            if sequencer.question is not None:
                await self._resume()
                if sequencer.paused_on is None and self._can_load():
                    return
                continue
            if buffer.full:
                await self._wait_for_room()
            try:
                status = link.receive(buffer.capacity - buffer.count, MAX_BYTES - buffer.size)
            finally:
                self._deliver()  # The events that came before an error are still good.
            if self._ledger.replay_from and status >= 0 and self._can_load():
                return
            if status == 0:
                await link.wait_for_input()
            elif status < 0:
                await link.raise_ending()

    def _can_load(self) -> bool:
        """Say whether an owed load can begin now. If it must wait, have the sequencer pause."""
        if self._loading or not self._ledger.snapshot_is_due:
            return False
        self.sequencer.pause_at(self._next_pause())
        return self.sequencer.is_at_rest and not self._buffer.acks.latest[1]

    async def _resume(self) -> None:
        question = self.sequencer.question
        if isinstance(question, Described):
            await self._lookups.answer(question, self.sequencer.received)
        elif callable(question):
            await question()
        await self._wait_for_room()
        if isinstance(question, Arrival) and self._chunks is not None:
            await self._chunks.deliver(question, self._connection.codec)
        self.sequencer.resume()
        self._deliver()

    async def _wait_for_room(self) -> None:
        with self._outage.paused():
            await self._buffer.wait_for_room()

    def _deliver(self) -> None:
        sequencer, ledger = self.sequencer, self._ledger
        if sequencer.events:
            events = sequencer.take_events()
            if ledger.is_broken and self._joins_transactions:
                # These changes lie between a broken load and its next attempt. They join the
                # load's transaction, or a consumer would commit half a table at their end.
                for event in events:
                    event.ends_transaction = False
            self._buffer.put(events)
        if ledger.replay_from:
            if sequencer.is_at_rest:
                ledger.settle()
            if self._chunks is not None:
                self._chunks.wake()
        if not (self._heartbeats or ledger.is_broken):
            self._buffer.acks.advance((sequencer.reached, 0))
        if sequencer.take_reply_request():
            self.link.reply()
        if self._outage.ongoing:
            self.note_progress()

    def note_progress(self) -> None:
        # While a load is waiting, it is the load that has to get further.
        if not self._ledger.snapshot_is_due:
            reached = self.sequencer.reached
            self._outage.stream_reached(max(self._buffer.acks.latest, (reached, 0)))
            if reached >= self._connection.history.end:
                self._outage.end()

    async def _keep_time(self) -> None:
        period = self._config.standby_interval
        period = self.link.report_interval if period == math.inf else period
        last_beat = trio.current_time()
        while True:
            await trio.sleep(self.link.report_interval)
            self.link.tick()
            if self._heartbeats and trio.current_time() - last_beat >= period and self._beat():
                last_beat = trio.current_time()

    def _beat(self) -> bool:
        """Deliver a heartbeat if the stream is idle and has moved on. Say whether it did."""
        buffer, reached = self._buffer, self.sequencer.reached
        busy = self.sequencer.in_transaction or self._ledger.is_broken or buffer.full
        if busy or (reached, 0) <= buffer.acks.latest:
            return False
        buffer.put([new_mark(Op.HEARTBEAT, reached)])
        return True

    async def _watch_for_shutdown(self) -> None:
        """Let go of a server that is shutting down while the buffer is full.

        Such a server waits until its last frame is answered, and that frame is behind others
        that the pump has no room for. The only way to notice is to try a new connection.
        """
        while not self._connection.link.broken:
            await trio.sleep(min(_PROBE_PERIOD, max(self.link.report_interval, 0.5)))
            if self._buffer.full and await is_shutting_down(self._connection.connector):
                self.link.drop("the server is shutting down")

    async def _watch_for_promotion(self) -> None:
        """Keep checkpoints on the right timeline, which a standby can change under this link."""
        seen = 0
        while self.history.is_standby:
            await trio.sleep(max(self.link.report_interval, 0.5))
            if (received := self.sequencer.received) == seen:
                continue
            with suppress(Exception):  # The server may be full, or the user's hook may fail.
                probe = await ReplicationConnection.open(
                    self._connection.connector, self._config.slot
                )
                await close(probe.link)
                if probe.history.started == self.history.started:
                    self.history = replace(probe.history, tracking=self.history.tracking)
                    seen = received
                    self._buffer.acks.set_history(self.history)
