"""The object that `subscribe()` yields, and the iterators that `async for` gets from it."""

import math
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Iterable
from functools import partial
from typing import Generic, Protocol, TypeVar

from trio.lowlevel import checkpoint

from .._api.errors import InvalidConfigError
from .._util import checks
from ._buffer import EventBuffer
from ._dispatcher import Dispatcher
from ._errors import NoTablesError
from ._event import Event
from ._interfaces import CheckpointStream, StreamStatistics, Table
from ._loops import Loop
from ._position import Position

T = TypeVar("T")


class Producer(Protocol):
    """The vendor's side of a stream, which fills the buffer."""

    def request_snapshot(self, tables: tuple[Table, ...]) -> None: ...

    def request_loads(self, oids: Iterable[int]) -> None: ...

    async def caught_up(self) -> None: ...

    def statistics(self) -> StreamStatistics: ...

    async def aclose(self) -> None: ...


class BufferedStream(CheckpointStream):
    def __init__(self, buffer: EventBuffer, producer: Producer, *, manual_ack: bool) -> None:
        self._buffer = buffer
        self._producer = producer
        self._dispatcher = Dispatcher(buffer, manual_ack)
        self._own_loop = _EventLoop(buffer, self._dispatcher)  # For callers of `anext(stream)`.

    def __repr__(self) -> str:
        return f"<EventStream at {self.position}{', closed' if self._buffer.closed else ''}>"

    def __aiter__(self) -> AsyncIterator[Event]:
        return aiter(self._own_loop)

    async def __anext__(self) -> Event:
        if not self._dispatcher.is_serving(self._own_loop):
            self._own_loop.drop_claim()  # Other loops have run since, so this one starts afresh.
        return await anext(self._own_loop)

    def batches(
        self, max_size: int | None = None, max_wait: float | None = 0
    ) -> AsyncIterator[list[Event]]:
        limit = math.inf if max_size is None else checks.count("max_size", max_size, least=1)
        wait = checks.seconds("max_wait", max_wait, zero=True)
        if limit == wait == math.inf:
            raise InvalidConfigError("a batch would never end: set max_size or max_wait")
        return _GroupLoop(self._dispatcher, partial(self._dispatcher.next_batch, limit, wait))

    def transactions(self) -> AsyncIterator[AsyncIterable[Event]]:
        return _GroupLoop(self._dispatcher, self._dispatcher.next_transaction)

    def ack(self, event: Event) -> None:
        self._dispatcher.ack(event)

    @property
    def position(self) -> Position:
        return Position(*self._buffer.acks.position)

    @property
    def checkpoint(self) -> str:
        return self._buffer.acks.checkpoint

    def stop(self) -> None:
        self._buffer.stop()

    def request_snapshot(self, *tables: Table) -> None:
        self._buffer.check_open()
        if not tables:
            raise NoTablesError("name the tables to load; for all, pass *subscriber.tables")
        self._producer.request_snapshot(tables)

    def request_loads(self, oids: Iterable[int]) -> None:
        """For gpool's own consumers: request tables by OID, and pass over any that have gone."""
        self._buffer.check_open()
        self._producer.request_loads(oids)

    def growing_batches(
        self, max_size: int, max_wait: float, brisk: int
    ) -> AsyncIterator[list[Event]]:
        """For gpool's own consumers: `batches`, which go on filling while a backlog lasts."""
        step = partial(self._dispatcher.next_batch, max_size, max_wait, brisk=brisk)
        return _GroupLoop(self._dispatcher, step)

    async def caught_up(self) -> None:
        """For gpool's own consumers: wait until all commits so far, and due loads, are done."""
        await self._producer.caught_up()

    def statistics(self) -> StreamStatistics:
        return self._producer.statistics()

    async def aclose(self) -> None:
        await self._producer.aclose()


class _EventLoop(Loop):
    """A loop over single events. Its usual step awaits nothing but one checkpoint."""

    def __init__(self, buffer: EventBuffer, dispatcher: Dispatcher) -> None:
        self._buffer = buffer
        self._dispatcher = dispatcher

    def __aiter__(self) -> "_EventLoop":
        return _EventLoop(self._buffer, self._dispatcher)

    async def __anext__(self) -> Event:
        dispatcher = self._dispatcher
        dispatcher.begin_step(self)
        try:
            if self._buffer.ready:
                await checkpoint()
            else:
                await self._buffer.wait()
            return dispatcher.take_event() or (await dispatcher.next_batch(1, 0, self))[0]
        except BaseException:
            self.drop_claim()
            raise


class _GroupLoop(Loop, Generic[T]):
    """A loop over batches or transactions."""

    def __init__(self, dispatcher: Dispatcher, step: Callable[[Loop], Awaitable[T]]) -> None:
        self._dispatcher = dispatcher
        self._step = step

    def __aiter__(self) -> "_GroupLoop[T]":
        # Each `async for` gets a new object. Otherwise a second loop over a saved
        # `stream.batches()` would look like the first coming back, and finish its last batch.
        return _GroupLoop(self._dispatcher, self._step)

    async def __anext__(self) -> T:
        self._dispatcher.begin_step(self)
        try:
            return await self._step(self)
        except BaseException:
            self.drop_claim()
            raise
