"""The events that have been read from the server and not yet given to the consumer.

The *producer* is the vendor's task that reads the server. It puts events in, and the
consumer's loops take them out. They cross a memory channel in lists, called *chunks*, because
sending each event by itself would cost more than decoding it.

Invariants:

- The producer waits for room before it reads, so a slow consumer slows the server down
  instead of filling memory.
- An event leaves only through `take` or `take_many`. Both are sync, so no cancellation can
  drop one.
- `count` and `size` cover the events in the channel and those in `ready`.
"""

from collections import deque
from contextlib import suppress
from typing import NoReturn

import trio
from trio.lowlevel import checkpoint

from .._util.fork import ForkGuard
from ._acks import AckTracker
from ._errors import SubscriberClosedError
from ._event import Event, Op, total_size

MAX_BYTES = 64 * 2**20


class EventBuffer:
    def __init__(self, capacity: int) -> None:
        self.acks = AckTracker()
        self.fork_guard = ForkGuard("this stream", "subscriber")
        self.capacity = capacity
        self.count = 0
        self.size = 0
        self.closed = False
        self.stopped = False
        self.between_transactions = True
        """Whether the last event that was taken ended its transaction."""
        self.ready: deque[Event] = deque()
        """The events that have come out of the channel, and can be taken without waiting."""
        self._total = 0  # All events that were put, except those that `close` discarded.
        self._load_end = 0  # The serial number of the latest event that ends its batch.
        self._send, self._receive = trio.open_memory_channel[list[Event]](capacity)
        self._receiving = trio.StrictFIFOLock()  # Keeps chunks in order when several tasks loop.
        self._room = trio.lowlevel.ParkingLot()
        self._producer_paused = False
        self._resume_at = capacity // 2
        self._send_closed = False
        self._channel_ended = False
        self._stop_requested = False
        self._failure: Exception | None = None

    @property
    def delivered(self) -> int:
        return self._total - self.count

    # The producer's side.

    @property
    def full(self) -> bool:
        return self._producer_paused or self.count >= self.capacity or self.size >= MAX_BYTES

    async def wait_for_room(self) -> None:
        """Return once a chunk may be put. This is a checkpoint only if it has to wait."""
        while self.full:
            self._producer_paused = True
            await self._room.park()

    def put(self, events: list[Event]) -> None:
        """Add a chunk. The caller has seen that the buffer is not full."""
        self.acks.register(events)
        self._total += len(events)
        self.count += len(events)
        size, load_end = 0, Op.SNAPSHOT_END
        for event in events:
            size += event._size
            if event.op is load_end:
                self._load_end = event._serial
        self.size += size
        if events and not self._send_closed:
            self._send.send_nowait(events)

    def end_batch_at(self, event: Event) -> None:
        """Let no batch wait for more after this event, since none comes until it is done."""
        self._load_end = event._serial

    def ends_batch(self, event: Event) -> bool:
        return event.op is Op.SNAPSHOT_END or event._serial == self._load_end

    def fail(self, error: Exception) -> None:
        """Have loops raise `error` once they have had the events already put."""
        self._failure = error
        self._close_channel()

    def _close_channel(self) -> None:
        self._send_closed = True
        self._send.close()

    # The consumer's side.

    async def wait(self) -> bool:
        """Checkpoint until an event can be taken. If none ever can, return False."""
        if self.ready or self._channel_ended or self.stopped:
            await checkpoint()
        while not (self.ready or self._channel_ended or self.stopped):
            if self._receiving.locked():
                await self._receiving.acquire()
            else:
                self._receiving.acquire_nowait()  # `receive` will be the checkpoint.
            try:
                if not self.ready:
                    self.ready += await self._receive.receive()
            except trio.EndOfChannel:
                self._channel_ended = True
            finally:
                self._receiving.release()
        return bool(self.ready) and not self.stopped

    def raise_ending(self) -> NoReturn:
        """Say why `wait` returned False. A failure never looks like the end of the stream."""
        self.check_open()
        if self._failure is None or self.stopped:
            raise StopAsyncIteration
        raise self._failure

    def check_running(self) -> None:
        """Raise if the stream will bring no more events."""
        self.check_open()
        if self._failure is not None:
            raise self._failure
        if self.stopped:
            raise SubscriberClosedError("the stream has been stopped")

    def check_open(self) -> None:
        self.fork_guard.check()
        if self.closed:
            raise SubscriberClosedError("the stream is closed: use it inside its `async with`")

    def take(self) -> Event:
        event = self.ready.popleft()
        self.count -= 1
        self.size -= event._size
        self.between_transactions = event.ends_transaction
        if self._stop_requested or (self._producer_paused and self.count <= self._resume_at):
            self._after_taking()
        return event

    def take_many(self, limit: float) -> list[Event]:
        """Take what has come, up to `limit`. The end of a load, or a `stop`, ends it sooner."""
        ready, stopping = self.ready, self._stop_requested
        if len(ready) < self.count and not self._receiving.locked():
            with suppress(trio.WouldBlock, trio.EndOfChannel):
                while len(ready) < limit:
                    ready += self._receive.receive_nowait()
        events, size = [], 0
        if len(ready) == self.count <= limit and not stopping and ready[0]._serial > self._load_end:
            events, size = list(ready), self.size  # The usual case needs no look at each event.
            ready.clear()
        for _ in range(int(min(limit, len(ready)))):
            events.append(event := ready.popleft())
            size += event._size
            if event.ends_transaction and (stopping or self.ends_batch(event)):
                break
        self.count -= len(events)
        self.size -= size
        self.between_transactions = events[-1].ends_transaction
        self._after_taking()
        return events

    def _after_taking(self) -> None:
        if self._stop_requested:
            self.stop()
        # The producer resumes only when half of the room is free. Waking it for every free
        # place would shrink its chunks to one event each.
        if self.count <= self._resume_at and self._producer_paused and self.size * 2 <= MAX_BYTES:
            self._producer_paused = False
            self._room.unpark_all()

    def put_back(self, events: list[Event], between_transactions: bool) -> None:
        """Undo the taking of `events`."""
        self.ready.extendleft(reversed(events))
        self.count += len(events)
        self.size += total_size(events)
        self.between_transactions = between_transactions
        # An empty chunk wakes another task's loop. If none is waiting it must not be sent,
        # because it would use up the place of a real chunk.
        if self._send.statistics().tasks_waiting_receive:
            self._send.send_nowait([])

    def stop(self) -> None:
        """End all loops as soon as the transaction in hand has been taken whole."""
        self._stop_requested = True
        if self.between_transactions:
            self.stopped = True
            self._close_channel()

    def close(self) -> None:
        """Discard what is buffered. Those events stay undone, so they are not confirmed."""
        self.closed = self.stopped = True
        self._close_channel()
        self.ready.clear()
        with suppress(trio.EndOfChannel):
            while True:
                self._receive.receive_nowait()
        self._total -= self.count
        self.count = self.size = 0
