"""What the dispatcher knows about a consumer's loops, and about the transaction being read."""

import weakref
from collections.abc import Callable
from typing import Self

import trio
from trio.lowlevel import checkpoint

from ._buffer import EventBuffer
from ._event import Event


class Loop:
    """One `async for` over a stream."""

    claim: "LoopClaim | None" = None

    def make_claim(self) -> "LoopClaim":
        self.claim = LoopClaim(self)
        return self.claim

    def drop_claim(self) -> None:
        """Note that the loop has ended, even if a traceback keeps this object alive."""
        self.claim = None


class LoopClaim:
    """Says that one loop, in one task, is working on what the stream last gave out.

    Python does not tell an iterator that its loop was left. It does drop the iterator, so a
    weak reference can tell a loop that is busy in its body from one that is over.
    """

    def __init__(self, loop: Loop) -> None:
        self.task = trio.lowlevel.current_task()
        self._loop = weakref.ref(loop)

    def is_held_by_another_task(self) -> bool:
        loop, nursery = self._loop(), self.task.parent_nursery
        return (
            loop is not None
            and loop.claim is self
            and self.task is not trio.lowlevel.current_task()
            and (nursery is None or self.task in nursery.child_tasks)
        )


class Transaction:
    """What `stream.transactions()` yields: an iterator over one source transaction.

    It is given its first event, and takes each later one from the buffer only when it is
    asked for it. `on_take` is told of those.
    """

    def __init__(
        self, buffer: EventBuffer, claim: LoopClaim, first: Event, on_take: Callable[[Event], None]
    ) -> None:
        self.claim = claim
        self.first: Event | None = first
        """The first event, until the consumer has read it."""
        self.last_taken = first.ends_transaction
        self.fully_read = trio.Event()
        self._buffer = buffer
        self._on_take = on_take
        self._expired = False

    def expire(self) -> None:
        """Refuse further reads, because the stream has moved on."""
        self._expired = True

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        buffer = self._buffer
        buffer.fork_guard.check()
        if self.first is not None or self.last_taken or self._expired:
            await checkpoint()
            buffer.check_open()
        elif not await buffer.wait() and not self.last_taken:
            buffer.raise_ending()
        if self.fully_read.is_set():
            raise StopAsyncIteration
        if self._expired:
            raise RuntimeError(
                "the loop has moved on from this transaction: read it inside the loop's body"
            )
        if self.first is not None:
            event, self.first = self.first, None
        else:
            event = buffer.take()
            self._on_take(event)
        if event.ends_transaction:
            self.last_taken = True
            self.fully_read.set()
        return event
