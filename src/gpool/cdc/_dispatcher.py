"""Gives buffered events to the consumer's loops, and decides when they are done.

By default a stream serves one loop at a time. What that loop was last given is *pending*.
When the same loop, in the same task, asks for more, it must have run its body to the end, so
the pending events are done. When another loop asks instead, the first was left by a `break`,
an error or a cancellation, and the new loop is given the pending events again.

With `manual_ack` nothing is ever pending, any number of loops may run, and only `ack` makes an
event done.

Invariants:

- Every step of a loop calls `begin_step` before it takes anything.
- An event that was taken and is not done is pending, or belongs to the open transaction, or
  waits for its `ack`. A step that is cancelled puts back what it took.
- While a `Transaction` is being read, no loop takes an event from the buffer.
"""

import math

import trio
from trio.lowlevel import current_task

from ._buffer import MAX_BYTES, EventBuffer
from ._event import Event, renewed, total_size
from ._loops import Loop, LoopClaim, Transaction


class Dispatcher:
    def __init__(self, buffer: EventBuffer, manual_ack: bool) -> None:
        self._buffer = buffer
        self._acks = buffer.acks
        self._fork_guard = buffer.fork_guard
        self._manual_ack = manual_ack
        self._claim: LoopClaim | None = None
        self._pending: list[Event] = []
        self._pending_size = 0
        self._pending_starts_transaction = True
        self._last_passed = 0  # The serial number of the last event that a loop came back from.
        self._transaction: Transaction | None = None
        self._collapsed = False  # Part of `_transaction` is undone, and no longer in memory.
        self._skipping = False  # A transaction is done, and its unread rest is still to come.

    def ack(self, event: Event) -> None:
        self._buffer.check_open()
        if not self._acks.owns(event):
            raise ValueError(f"ack() takes one event that came from this stream, not {event!r:.80}")
        if event._serial <= self._last_passed:
            raise RuntimeError(
                "the loop has passed this event, which marked it done before this ack. To finish "
                "events later or in other tasks, use subscribe(manual_ack=True)"
            )
        self._acks.finish_one(event)

    def begin_step(self, loop: Loop) -> None:
        """Finish the pending events or put them back, now that `loop` asks for more."""
        if self._buffer.closed or self._fork_guard.forked:
            self._buffer.check_open()
        claim = loop.claim
        if self._manual_ack:
            self._recover_unread_transaction(loop)
        elif claim is self._claim and claim is not None and claim.task is current_task():
            if pending := self._pending:
                if len(pending) > 1:
                    self._acks.finish_run(pending)
                else:
                    self._acks.finish_one(pending[0])
                self._last_passed, self._pending = pending[-1]._serial, []
            if self._transaction is not None:
                self._finish_transaction(self._transaction)
        elif (claim and claim is not self._claim) or (
            self._claim and self._claim.is_held_by_another_task()
        ):
            raise trio.BusyResourceError(
                "another loop is reading this stream; to share it, use subscribe(manual_ack=True)"
            )
        else:
            self._put_pending_back()
            self._claim = loop.make_claim()

    def is_serving(self, loop: Loop) -> bool:
        return loop.claim is self._claim

    def _recover_unread_transaction(self, loop: Loop) -> None:
        """With `manual_ack`, take back a transaction that its loop has left unread."""
        unread = self._unread_transaction()
        if unread is None or unread.claim.is_held_by_another_task():
            return
        if unread.claim is loop.claim:
            raise RuntimeError(
                "with manual_ack, read each transaction to its end: what is not read cannot be "
                "acked, and would hold the slot back for good"
            )
        if unread.first is None:
            raise _cannot_repeat()
        self._buffer.put_back([unread.first], self._pending_starts_transaction)
        unread.expire()
        self._transaction = None

    def _unread_transaction(self) -> Transaction | None:
        transaction = self._transaction
        return None if transaction is None or transaction.fully_read.is_set() else transaction

    def _finish_transaction(self, transaction: Transaction) -> None:
        self._acks.finish_collapsed()
        self._skipping = not transaction.last_taken
        transaction.expire()
        self._transaction, self._collapsed = None, False

    def _put_pending_back(self) -> None:
        if (transaction := self._transaction) is not None:
            if self._collapsed or (transaction.first is None and not transaction.last_taken):
                raise _cannot_repeat()
            transaction.expire()
            self._transaction = None
        boundary, again = self._pending_starts_transaction, list[Event]()
        for event in self._pending:
            if not self._acks.is_done(event):
                again.append(renewed(event))
            elif not again:
                boundary = event.ends_transaction
        self._pending = []
        if again:
            self._buffer.put_back(again, boundary)

    async def _wait_for_turn(self, loop: Loop) -> None:
        """Checkpoint until the buffer's next event is one that `loop` may take."""
        buffer = self._buffer
        while await buffer.wait():
            if self._skipping:
                self._acks.finish_one(event := buffer.take())
                self._skipping = not event.ends_transaction
            elif self._transaction is not None and (unread := self._unread_transaction()):
                # Nothing tells us if the task that reads it leaves its loop, so look again.
                with trio.move_on_after(1):
                    await unread.fully_read.wait()
                self._recover_unread_transaction(loop)
            else:
                self._pending_starts_transaction = buffer.between_transactions
                return
        buffer.raise_ending()

    def take_event(self) -> Event | None:
        """Take the next event in the usual case, where `_wait_for_turn` would have no work."""
        buffer = self._buffer
        if not buffer.ready or buffer.stopped or self._skipping or self._transaction is not None:
            return None
        self._pending_starts_transaction = buffer.between_transactions
        event = buffer.take()
        if not self._manual_ack:
            self._pending = [event]
        return event

    async def next_batch(
        self, limit: float, max_wait: float, loop: Loop, brisk: float = math.inf
    ) -> list[Event]:
        """The wait starts over each time that it has brought at least `brisk` events."""
        await self._wait_for_turn(loop)
        boundary = self._buffer.between_transactions
        batch = self._buffer.take_many(limit)
        if max_wait:
            try:
                before = -math.inf
                while len(batch) - before >= brisk:
                    before = len(batch)
                    with trio.move_on_after(max_wait):
                        await self._fill(batch, limit)
            except BaseException:
                self._buffer.put_back(batch, boundary)
                raise
            self._buffer.check_open()
        if not self._manual_ack:
            self._pending = batch.copy()  # The consumer may change its list.
        return batch

    async def _fill(self, batch: list[Event], limit: float) -> None:
        size = total_size(batch)
        while len(batch) < limit and size < MAX_BYTES and not self._buffer.ends_batch(batch[-1]):
            if not await self._buffer.wait() or self._unread_transaction():
                return
            batch += (more := self._buffer.take_many(limit - len(batch)))
            size += total_size(more)

    async def next_transaction(self, loop: Loop) -> Transaction:
        await self._wait_for_turn(loop)
        first = self._buffer.take()
        if self._manual_ack or (claim := loop.claim) is None:
            claim = loop.make_claim()
        else:
            self._pending, self._pending_size = [first], first._size
        self._transaction = Transaction(self._buffer, claim, first, self._add_pending)
        return self._transaction

    def _add_pending(self, event: Event) -> None:
        """Note an event of the open transaction, keeping no more of it than the buffer would."""
        if self._manual_ack:
            return
        too_many = len(self._pending) >= self._buffer.capacity
        if too_many or self._pending_size + event._size > MAX_BYTES:
            self._collapsed = self._acks.collapse(self._pending)
            self._pending, self._pending_size = [], 0
        self._pending.append(event)
        self._pending_size += event._size


def _cannot_repeat() -> RuntimeError:
    return RuntimeError(
        "a loop was left inside a transaction whose first events are no longer in memory: "
        "subscribe again to receive it whole"
    )
