"""An open stream: the consumer's cursor joined to a vendor's reader."""

import math
from collections.abc import AsyncIterable, AsyncIterator
from functools import partial
from typing import Protocol

from .. import _options
from .._errors import InvalidConfigError
from ._cursor import Cursor
from ._errors import NoTablesError
from ._event import Event
from ._feed import Feed
from ._interfaces import EventStream, StreamStatistics, Table
from ._loops import EventLoop, GroupLoop
from ._position import Position


class Source(Protocol):
    """Whatever fills the feed."""

    def request_snapshot(self, tables: tuple[Table, ...]) -> None: ...

    def statistics(self) -> StreamStatistics: ...

    async def aclose(self) -> None: ...


class FedStream(EventStream):
    def __init__(self, feed: Feed, source: Source, *, manual_ack: bool) -> None:
        self._feed = feed
        self._source = source
        self._cursor = Cursor(feed, manual_ack)
        self._direct = EventLoop(self._cursor)

    def __repr__(self) -> str:
        return f"<EventStream at {self.position}{', closed' if self._feed.closed else ''}>"

    def __aiter__(self) -> AsyncIterator[Event]:
        return aiter(self._direct)

    async def __anext__(self) -> Event:
        if not self._cursor.is_seated(self._direct):
            self._direct.seat = None  # Other loops have run since, so this one starts afresh.
        return await anext(self._direct)

    def batches(
        self, max_size: int | None = None, max_wait: float | None = 0
    ) -> AsyncIterator[list[Event]]:
        limit = math.inf if max_size is None else _options.count("max_size", max_size, least=1)
        patience = _options.seconds("max_wait", max_wait, zero=True)
        if limit == patience == math.inf:
            raise InvalidConfigError("a batch would never end: set max_size or max_wait")
        return GroupLoop(self._cursor, partial(self._cursor.next_batch, limit, patience))

    def transactions(self) -> AsyncIterator[AsyncIterable[Event]]:
        return GroupLoop(self._cursor, self._cursor.next_transaction)

    def ack(self, event: Event) -> None:
        self._cursor.ack(event)

    @property
    def position(self) -> Position:
        return Position(*self._feed.ledger.position)

    def stop(self) -> None:
        self._feed.stop()

    def request_snapshot(self, *tables: Table) -> None:
        self._feed.check_open()
        if not tables:
            raise NoTablesError("name the tables to load; for all, pass *subscriber.tables")
        self._source.request_snapshot(tables)

    def statistics(self) -> StreamStatistics:
        return self._source.statistics()

    async def aclose(self) -> None:
        await self._source.aclose()
