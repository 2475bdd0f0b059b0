"""The iterators that a consumer's `async for` drives. The rules are in `_cursor`."""

from __future__ import annotations

import weakref
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Generic, Self, TypeVar

import trio
from trio.lowlevel import checkpoint

from ._event import Event

if TYPE_CHECKING:
    from ._cursor import Cursor

T = TypeVar("T")


class Loop:
    """One `async for`. Only a step of the same loop counts as coming back."""

    # Given up when a step raises: the traceback may keep the loop alive, but it has ended.
    seat: Seat | None = None


class EventLoop(Loop):
    """The loop over single events. Its usual step awaits nothing but the checkpoint."""

    def __init__(self, cursor: Cursor) -> None:
        self._cursor = cursor

    def __aiter__(self) -> EventLoop:
        return EventLoop(self._cursor)

    async def __anext__(self) -> Event:
        cursor = self._cursor
        cursor.arrive(self)
        try:
            if cursor.feed.ready:
                await checkpoint()
            else:
                await cursor.feed.wait()
            return cursor.take_event() or (await cursor.next_batch(1, 0, self))[0]
        except BaseException:
            self.seat = None
            raise


class GroupLoop(Loop, Generic[T]):
    """A loop over batches or transactions."""

    def __init__(self, cursor: Cursor, step: Callable[[Loop], Awaitable[T]]) -> None:
        self._cursor = cursor
        self._step = step

    def __aiter__(self) -> GroupLoop[T]:
        # A new one, or looping again over a saved `stream.batches()` would finish its last batch.
        return GroupLoop(self._cursor, self._step)

    async def __anext__(self) -> T:
        self._cursor.arrive(self)
        try:
            return await self._step(self)
        except BaseException:
            self.seat = None
            raise


class Seat:
    """A loop's claim on the stream.

    Python does not tell an iterator that its loop was left. It does drop it, so a weak
    reference tells a loop that is busy in its body from one that is over.
    """

    def __init__(self, loop: Loop) -> None:
        self.task = trio.lowlevel.current_task()
        self._loop = weakref.ref(loop)

    def is_taken_by_another_task(self) -> bool:
        loop, nursery = self._loop(), self.task.parent_nursery
        return (
            loop is not None
            and loop.seat is self
            and self.task is not trio.lowlevel.current_task()
            and (nursery is None or self.task in nursery.child_tasks)
        )


class Transaction:
    """The events of one source transaction, taken from the feed only as they are read."""

    def __init__(self, cursor: Cursor, seat: Seat, first: Event) -> None:
        self._cursor = cursor
        self.seat = seat
        self.first: Event | None = first  # Until it has been read.
        self.last_taken = first.ends_transaction
        self.read = trio.Event()
        self.expired = False

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        feed = self._cursor.feed
        if self.first is not None or self.last_taken or self.expired:
            await checkpoint()
            feed.check_open()
        elif not await feed.wait() and not self.last_taken:
            feed.raise_ending()
        if self.read.is_set():
            raise StopAsyncIteration
        if self.expired:
            raise RuntimeError(
                "the loop has moved on from this transaction: read it inside the loop's body"
            )
        if self.first is not None:
            event, self.first = self.first, None
        else:
            event = feed.take()
            self._cursor.hold_more(event)
        if event.ends_transaction:
            self.last_taken = True
            self.read.set()
        return event
