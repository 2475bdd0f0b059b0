"""Following one link: its events, heartbeats and requested loads go into the feed in order."""

import math
import secrets
from dataclasses import dataclass, field
from typing import NoReturn

import trio

from ..._nursery import open_background
from ...cdc import Op
from ...cdc._event import new_mark
from ...cdc._feed import Feed
from ...cdc._loan import Loan
from .._sql.names import TableName
from .load import Load, Progress, StartOver
from .options import Config
from .sender import Sender
from .server import Server, close


@dataclass
class Loads:
    """The state of loading, which outlives any one link."""

    requested: list[TableName] = field(default_factory=list)
    progress: Progress = field(default_factory=Progress)


class Follower:
    def __init__(
        self, server: Server, config: Config, feed: Feed, loads: Loads, *, heartbeats: bool
    ) -> None:
        self.sender = Sender(server, config, feed)
        self._sequencer = self.sender.sequencer
        self._server = server
        self._config = config
        self._feed = feed
        self._loads = loads
        self._heartbeats = heartbeats
        self._loading = False

    async def run(self) -> NoReturn:
        async with open_background() as background:
            background.start_soon(self._keep_time)
            background.start_soon(self.sender.watch_for_shutdown)
            self.sender.report(ask=True)
            while True:
                self._sequencer.limit = self._next_boundary() if self._loads.requested else math.inf
                await self._read_to_limit()
                self._loading = True
                try:
                    await self._load_requested()
                except StartOver:
                    await trio.sleep(0.05)
                self._loading = False

    def notice_request(self) -> None:
        if not self._loading:
            self._sequencer.limit = self._next_boundary()
            self.sender.report(ask=True)  # The answer wakes the reader of an idle link.

    def _next_boundary(self) -> int:
        """Return a limit that admits only the rest of a transaction that an earlier link began.

        A load waits for open writers, and the consumer may be one until it has had that rest.
        """
        lsn, index = self._feed.ledger.latest
        return lsn + 1 if index else 0  # Only compared with, never sent or given out.

    async def _read_to_limit(self) -> None:
        sender, sequencer, feed = self.sender, self._sequencer, self._feed
        if (frame := sequencer.deferred) is not None:
            await feed.wait_for_room()
            sequencer.deferred = None
            sequencer.feed(frame)
            self._pass_on()
        while sequencer.deferred is None:
            await feed.wait_for_room()
            starved = feed.starved
            status = self._take_in()
            if status == 0 and starved:
                status = await feed.lend(Loan(sender.readable, sender.link.wake, self._step))
            if status == 0:
                await sender.wait_for_input()
            elif status < 0:
                await sender.raise_ending()

    def _step(self) -> int:
        self.sender.link.pgconn.consume_input()
        return self._take_in()

    def _take_in(self) -> int:
        try:
            return self.sender.take_in()
        finally:
            self._pass_on()  # What came before an error is still good.

    def _pass_on(self) -> None:
        sequencer = self._sequencer
        if events := sequencer.events:
            sequencer.events = []
            if unfinished := self._loads.progress.unfinished:
                # A load broke. Its next try has the changes to its own tables, whose rows the
                # consumer may lack. The others join its transaction, or half a table would commit.
                events = [e for e in events if (e.schema, e.table) not in unfinished]
                for event in events:
                    event.ends_transaction = False
            self._feed.put(events)
        if not self._heartbeats:
            self._feed.ledger.advance((sequencer.reached, 0))
        if sequencer.reply_wanted:
            self.sender.reply()

    async def _load_requested(self) -> None:
        # The stream stands still until the load's point is known, so it cannot be past it.
        loads, tables = self._loads, self._loads.requested.copy()
        slot = f"{self._config.slot[:40]}_load_{secrets.token_hex(8)}"
        server = await Server.connect(self._server.connector)
        try:
            load = await Load.begin(server, self._config, slot, tables)
            self._sequencer.limit = load.lsn
            self.sender.report(ask=True)
            await self._read_to_limit()
            await load.run(self._feed, loads.progress)
            del loads.requested[: len(tables)]
        finally:
            await close(server.link)  # noqa: ASYNC102 - shields itself

    async def _keep_time(self) -> None:
        period = self._config.standby_interval
        period = self.sender.interval if period == math.inf else period
        last_beat = trio.current_time()
        while True:
            await trio.sleep(self.sender.interval)
            self.sender.tick()
            if self._heartbeats and trio.current_time() - last_beat >= period and self._beat():
                last_beat = trio.current_time()

    def _beat(self) -> bool:
        feed, reached = self._feed, self._sequencer.reached
        busy = self._sequencer.in_transaction or self._loads.progress.unfinished or feed.full
        if busy or (reached, 0) <= feed.ledger.latest:
            return False
        feed.put([new_mark(Op.HEARTBEAT, reached)])
        return True
