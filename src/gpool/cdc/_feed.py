"""The read-ahead between a vendor's reader and the consumer's loops.

Events cross a bounded memory channel in chunks, since a send for each would cost more than
decoding it. The reader waits for room before it reads, so a full feed pushes back on the
server. An event leaves only through a sync `take`, so no cancellation can drop one.

While a loan is open the channel is empty, and a loop's own steps put events straight in `ready`.
"""

from collections import deque
from contextlib import suppress
from typing import NoReturn

import trio
from trio.lowlevel import checkpoint

from ._errors import SubscriberClosedError
from ._event import Event, Op
from ._ledger import Ledger
from ._loan import Loan

MAX_BYTES = 64 * 2**20


class Feed:
    def __init__(self, capacity: int) -> None:
        self.ledger = Ledger()
        self.capacity = capacity
        self.count = 0
        self.size = 0
        self.closed = False
        self.stopped = False
        self.between_transactions = True
        self.ready: deque[Event] = deque()  # Received, and not yet taken.
        self._entered = 0  # Events put, less any that a close discarded.
        self._send, self._receive = trio.open_memory_channel[list[Event]](capacity)
        self._receiving = trio.StrictFIFOLock()  # Keeps chunks in order when several tasks loop.
        self._loan: Loan | None = None
        self._shared = False  # Tasks have waited together, so none of them is lent the input.
        self._room = trio.lowlevel.ParkingLot()
        self._pushing_back = False
        self._low_water = capacity // 2
        self._sealed = False  # No more chunks will be sent.
        self._exhausted = False  # No more will be received.
        self._stopping = False
        self._failure: Exception | None = None

    @property
    def delivered(self) -> int:
        return self._entered - self.count

    # The reader's side.

    @property
    def full(self) -> bool:
        return self._pushing_back or self.count >= self.capacity or self.size >= MAX_BYTES

    @property
    def starved(self) -> bool:
        """Whether a lone loop has had everything, and would get the next chunk at once."""
        return not (self.count or self._shared) and self._has_receiver()

    def _has_receiver(self) -> bool:
        return self._receiving.locked() and self._send.statistics().tasks_waiting_receive > 0

    async def lend(self, loan: Loan) -> int:
        """Let the loop read for itself. The feed must have been `starved` since the last await."""
        self._loan = loan
        self._wake_receiver()
        try:
            return await loan.wait_until_returned()
        finally:
            self._loan = None

    def _wake_receiver(self) -> None:
        if self._has_receiver():  # Or the empty chunk would take a real one's place.
            self._send.send_nowait([])

    def _end_loan(self) -> None:
        if self._loan is not None:
            self._loan.end()

    async def wait_for_room(self) -> None:
        """Return once a chunk may be put. Checkpoints only if it has to wait."""
        while self.full:
            self._pushing_back = True
            await self._room.park()

    def put(self, events: list[Event]) -> None:
        """Add a chunk, which there must be room for."""
        self.ledger.enter(events)
        self._entered += len(events)
        self.count += len(events)
        for event in events:
            self.size += event._size
        if self._loan is not None and self._loan.stepping:
            self.ready += events
        elif events and not self._sealed:
            self._end_loan()
            self._send.send_nowait(events)

    def fail(self, error: Exception) -> None:
        """Have loops raise `error` once they have had the events already put."""
        self._failure = error
        self._seal()

    def _seal(self) -> None:
        self._sealed = True
        self._end_loan()
        self._send.close()

    # The consumer's side.

    async def wait(self) -> bool:
        """Checkpoint until an event can be taken. If none ever can, return False."""
        if self.ready or self._exhausted or self.stopped:
            await checkpoint()
            if self.ready:
                return not self.stopped
        while not (self.ready or self._exhausted or self.stopped):
            loan = self._loan
            if self._receiving.locked() or (loan and loan.open and loan.waiting):
                self._shared = True
                self._end_loan()
                await self._receiving.acquire()
            elif loan and loan.open:
                await loan.draw()
                continue
            else:
                self._receiving.acquire_nowait()  # Receiving is the checkpoint.
            try:
                if not self.ready:
                    self.ready += await self._receive.receive()
            except trio.EndOfChannel:
                self._exhausted = True
            finally:
                self._receiving.release()
        return bool(self.ready) and not self.stopped

    def raise_ending(self) -> NoReturn:
        """Say why `wait` returned False. A failure never looks like the end."""
        self.check_open()
        if self._failure is None or self.stopped:
            raise StopAsyncIteration
        raise self._failure

    def check_open(self) -> None:
        if self.closed:
            raise SubscriberClosedError("the stream is closed: use it inside its `async with`")

    def take(self) -> Event:
        event = self.ready.popleft()
        self.count -= 1
        self.size -= event._size
        self.between_transactions = event.ends_transaction
        if self._stopping or (self._pushing_back and self.count <= self._low_water):
            self._after_taking()
        return event

    def take_many(self, limit: float) -> list[Event]:
        """Take what has come, up to `limit`, the end of a load, or the boundary of a stop."""
        ready, stopping, load_end = self.ready, self._stopping, Op.SNAPSHOT_END
        if len(ready) < self.count and not self._receiving.locked():
            with suppress(trio.WouldBlock, trio.EndOfChannel):
                while len(ready) < limit:
                    ready += self._receive.receive_nowait()
        events, size = [], 0
        for _ in range(int(min(limit, len(ready)))):
            events.append(event := ready.popleft())
            size += event._size
            if event.ends_transaction and (stopping or event.op is load_end):
                break
        self.count -= len(events)
        self.size -= size
        self.between_transactions = events[-1].ends_transaction
        self._after_taking()
        return events

    def _after_taking(self) -> None:
        if self._stopping:
            self.stop()
        # Waking the reader for every free place would shrink chunks to one event.
        if self.count <= self._low_water and self._pushing_back and self.size * 2 <= MAX_BYTES:
            self._pushing_back = False
            self._room.unpark_all()

    def put_back(self, events: list[Event], between_transactions: bool) -> None:
        """Undo the taking of `events`."""
        self.ready.extendleft(reversed(events))
        self.count += len(events)
        self.size += sum(event._size for event in events)
        self.between_transactions = between_transactions
        self._end_loan()
        self._wake_receiver()  # Another task's loop may be waiting for a chunk.

    def stop(self) -> None:
        self._stopping = True
        if self.between_transactions:
            self.stopped = True
            self._seal()

    def close(self) -> None:
        self.closed = self.stopped = True
        self._seal()
        self.ready.clear()
        with suppress(trio.EndOfChannel):
            while True:
                self._receive.receive_nowait()
        self._entered -= self.count
        self.count = self.size = 0
