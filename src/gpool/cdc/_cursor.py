"""When an event is done, and which loop gets it.

Without `manual_ack`, one loop at a time has the seat, and `_held` is what its last step
gave out. That is done when the same loop, in the same task, comes back; any other arrival
gets it again. With `manual_ack` nothing is held, and only `ack` finishes an event.
"""

import trio
from trio.lowlevel import current_task

from ._event import Event, Op, renewed
from ._feed import MAX_BYTES, Feed
from ._loops import Loop, Seat, Transaction


class Cursor:
    def __init__(self, feed: Feed, manual: bool) -> None:
        self.feed = feed
        self._ledger = feed.ledger
        self._manual = manual
        self._seat: Seat | None = None
        self._held: list[Event] = []
        self._held_size = 0
        self._held_from_boundary = True
        self._passed = 0  # The serial of the last event that a loop came back from.
        self._transaction: Transaction | None = None
        self._folded = False  # Part of `_transaction` is undone, and no longer held.
        self._skipping = False  # The rest of a finished transaction is still to come.

    def ack(self, event: Event) -> None:
        self.feed.check_open()
        if not self._ledger.owns(event):
            raise ValueError(f"ack() takes one event that came from this stream, not {event!r:.80}")
        if event._serial <= self._passed:
            raise RuntimeError(
                "the loop has passed this event, which marked it done before this ack. To finish "
                "events later or in other tasks, use subscribe(manual_ack=True)"
            )
        self._ledger.finish((event,))

    def arrive(self, loop: Loop) -> None:
        """Settle what was given out before, as `loop` asks for more."""
        if self.feed.closed:
            self.feed.check_open()
        seat = loop.seat
        if self._manual:
            self._arrive_manually(loop)
        elif seat is self._seat and seat is not None and seat.task is current_task():
            if held := self._held:
                self._ledger.finish(held)
                self._passed, self._held = held[-1]._serial, []
            if self._transaction is not None:
                self._finish_transaction(self._transaction)
        elif (seat and seat is not self._seat) or (
            self._seat and self._seat.is_taken_by_another_task()
        ):
            raise trio.BusyResourceError(
                "another loop is reading this stream; to share it, use subscribe(manual_ack=True)"
            )
        else:
            self._rewind()
            self._seat = loop.seat = Seat(loop)

    def is_seated(self, loop: Loop) -> bool:
        return loop.seat is self._seat

    def _arrive_manually(self, loop: Loop) -> None:
        if (unread := self._unread()) is None or unread.seat.is_taken_by_another_task():
            return
        if unread.seat is loop.seat:
            raise RuntimeError(
                "with manual_ack, read each transaction to its end: what is not read cannot be "
                "acked, and would hold the slot back for good"
            )
        if unread.first is None:
            raise _cannot_repeat()
        self.feed.put_back([unread.first], self._held_from_boundary)
        unread.expired, self._transaction = True, None

    def _unread(self) -> Transaction | None:
        transaction = self._transaction
        return None if transaction is None or transaction.read.is_set() else transaction

    def _finish_transaction(self, transaction: Transaction) -> None:
        self._ledger.finish_folded()
        self._skipping = not transaction.last_taken
        transaction.expired, self._transaction, self._folded = True, None, False

    def _rewind(self) -> None:
        if (transaction := self._transaction) is not None:
            if self._folded or (transaction.first is None and not transaction.last_taken):
                raise _cannot_repeat()
            transaction.expired, self._transaction = True, None
        boundary, again = self._held_from_boundary, list[Event]()
        for event in self._held:
            if not self._ledger.is_done(event):
                again.append(renewed(event))
            elif not again:
                boundary = event.ends_transaction
        self._held = []
        if again:
            self.feed.put_back(again, boundary)

    async def _wait(self, loop: Loop) -> None:
        """Checkpoint until the feed's next event is for `loop`."""
        feed = self.feed
        while await feed.wait():
            if self._skipping:
                self._ledger.finish((event := feed.take(),))
                self._skipping = not event.ends_transaction
            elif self._transaction is not None and (unread := self._unread()):
                with trio.move_on_after(1):  # Nothing tells us if its reader walks away.
                    await unread.read.wait()
                self._arrive_manually(loop)
            else:
                self._held_from_boundary = feed.between_transactions
                return
        feed.raise_ending()

    def take_event(self) -> Event | None:
        """Take the next event, unless it is absent or `_wait` has something to settle first."""
        feed = self.feed
        if not feed.ready or feed.stopped or self._skipping or self._transaction is not None:
            return None
        self._held_from_boundary = feed.between_transactions
        event = feed.take()
        if not self._manual:
            self._held = [event]
        return event

    async def next_batch(self, limit: float, patience: float, loop: Loop) -> list[Event]:
        await self._wait(loop)
        boundary = self.feed.between_transactions
        batch = self.feed.take_many(limit)
        if patience:
            try:
                with trio.move_on_after(patience):
                    await self._fill(batch, limit)
            except BaseException:
                self.feed.put_back(batch, boundary)
                raise
            self.feed.check_open()
        if not self._manual:
            self._held = batch.copy()  # The consumer may change its list.
        return batch

    async def _fill(self, batch: list[Event], limit: float) -> None:
        size = sum(event._size for event in batch)
        while len(batch) < limit and size < MAX_BYTES and batch[-1].op is not Op.SNAPSHOT_END:
            if not await self.feed.wait() or self._unread():
                return
            batch += (more := self.feed.take_many(limit - len(batch)))
            size += sum(event._size for event in more)

    async def next_transaction(self, loop: Loop) -> Transaction:
        await self._wait(loop)
        first = self.feed.take()
        if self._manual or loop.seat is None:
            loop.seat = Seat(loop)
        else:
            self._held, self._held_size = [first], first._size
        self._transaction = Transaction(self, loop.seat, first)
        return self._transaction

    def hold_more(self, event: Event) -> None:
        """Add to the open transaction, keeping no more of it than the read-ahead would."""
        if self._manual:
            return
        if len(self._held) >= self.feed.capacity or self._held_size + event._size > MAX_BYTES:
            self._folded = self._ledger.fold(self._held)
            self._held, self._held_size = [], 0
        self._held.append(event)
        self._held_size += event._size


def _cannot_repeat() -> RuntimeError:
    return RuntimeError(
        "a loop was left inside a transaction whose first events are no longer in memory: "
        "subscribe again to receive it whole"
    )
