"""The loop that gives a stream's events to a relay or a mirror, in batches.

One run may use several streams in turn, and has none while it waits for its turn or for its
target. Its handle must work all the while, so what the handle asks for is kept here, and is put
to whichever stream is open.

Invariants:

- A batch is done, and so can be confirmed to the slot, only once `apply` has returned.
- A table that `reload` names is asked of each new stream, until its load is seen to begin.
"""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import NoReturn, Protocol, cast

import trio

from .._api.errors import Error, InvalidConfigError
from ..cdc import (
    Event,
    EventStream,
    NoTablesError,
    Op,
    StreamStatistics,
    SubscriberClosedError,
    TableManager,
)
from ..postgres._sql.names import Table, TableName

# A wait that brings this many events is taken for a backlog. The batch then waits again, since
# fewer and larger batches clear a backlog sooner.
_BRISK = 100


class _Stream(EventStream, Protocol):
    """gpool's own streams have more methods than the public protocol."""

    def growing_batches(
        self, max_size: int, max_wait: float, brisk: int
    ) -> AsyncIterator[list[Event]]: ...

    async def caught_up(self) -> None: ...


class Follower:
    def __init__(self, what: str, tables: TableManager) -> None:
        self._what = what
        self._tables = tables
        self._stream: _Stream | None = None
        self._stream_changed = trio.Event()
        self._waits: set[trio.CancelScope] = set()  # Calls of `caught_up` on the open stream.
        self._reloads: set[TableName] = set()
        # The names that migrations have given, which `subscriber.tables` learns only later.
        self._announced: set[tuple[str | None, str]] = set()
        self._stopped = False
        self._error: Exception | None = None

    async def follow(
        self,
        stream: EventStream,
        apply: Callable[[list[Event]], Awaitable[None]],
        *,
        batch_size: int,
        batch_wait: float,
        idle_period: float,
    ) -> NoReturn:
        """Call `apply` with each batch, or with an empty list after `idle_period` without one.

        `apply` must not return until every transaction that ends in the batch is safely stored.
        """
        self._set_stream(stream := cast(_Stream, stream))
        try:
            if self._reloads:
                stream.request_snapshot(*map(str, self._reloads))
            batches = stream.growing_batches(batch_size, batch_wait, _BRISK)
            while True:
                events: list[Event] | None = []
                with trio.move_on_after(idle_period):
                    events = await anext(batches, None)
                if events is None:
                    raise SubscriberClosedError(f"the {self._what}'s stream has been closed")
                self._note_names(events)
                begun = self._reloads and _loads_begun(events) & self._reloads
                await apply(events)
                if begun:
                    self._reloads -= begun
        finally:
            self._set_stream(None)

    def _note_names(self, events: list[Event]) -> None:
        schema = Op.SCHEMA
        for event in [event for event in events if event.op is schema]:
            if change := event.change:
                self._announced -= {change.previous, (event.schema, event.table)}
                # A load that was asked for follows its table, and lapses with it.
                old = change.previous or ("", "")
                asked = self._reloads & {TableName(*old), TableName(None, old[1])}
                self._reloads -= asked
                if not change.dropped:
                    self._announced.add((event.schema, event.table))
                    if asked:
                        self._reloads.add(TableName(event.schema, event.table))

    def _set_stream(self, stream: _Stream | None) -> None:
        self._stream = stream
        for scope in self._waits:
            scope.cancel()
        self._stream_changed.set()
        self._stream_changed = trio.Event()

    def stop(self, error: Exception | None = None) -> None:
        """Note that the run is over, so that nobody waits for another stream."""
        self._stopped, self._error = True, error
        self._set_stream(None)

    async def check_running(self) -> None:
        """Raise if the run is over. A caller that was cancelled along with it gets `Cancelled`."""
        await trio.lowlevel.checkpoint()
        self._raise_if_stopped()

    def _raise_if_stopped(self) -> None:
        if self._stopped:
            why = "" if self._error is None else f": {self._error}"
            raise SubscriberClosedError(f"the {self._what} has stopped{why}") from self._error

    async def caught_up(self) -> None:
        while True:
            await self.check_running()
            changed = self._stream_changed
            if self._stream is not None and await self._catch_up_with(self._stream):
                return
            await changed.wait()

    async def _catch_up_with(self, stream: _Stream) -> bool:
        """Return whether the stream lasted until it had caught up."""
        with trio.CancelScope() as scope:
            self._waits.add(scope)
            try:
                await stream.caught_up()
                return True
            except Error:
                # The stream has failed. The run meets the same error, and decides what follows.
                return False
            finally:
                self._waits.remove(scope)
        return False

    def reload(self, tables: tuple[Table, ...]) -> None:
        self._raise_if_stopped()
        if not tables:
            raise NoTablesError("name the tables to load; for all, pass *subscriber.tables")
        for table in tables:
            # The stream would find this out too, but later, and it would end the whole run.
            if not (self._tables.is_tracking(table) or TableName.parse(table) in self._announced):
                raise InvalidConfigError(
                    f"cannot load {TableName.parse(table)}: it is not among subscriber.tables. "
                    "If it is new, call `await subscriber.verify_table(...)` first"
                )
        self._reloads.update(map(TableName.parse, tables))
        if self._stream is not None:
            self._stream.request_snapshot(*tables)

    def statistics(self) -> StreamStatistics | None:
        """Return the open stream's statistics, or `None` while there is none."""
        return None if self._stream is None else self._stream.statistics()


@contextmanager
def following(what: str, tables: TableManager) -> Iterator[Follower]:
    """Surround a whole run. `what` is "relay" or "mirror", for messages."""
    follower = Follower(what, tables)
    try:
        yield follower
    except BaseException as error:
        follower.stop(error if isinstance(error, Exception) else None)
        raise
    follower.stop()


def _loads_begun(events: list[Event]) -> set[TableName]:
    """Return each table whose load begins among `events`, with its schema and without."""
    marks = [event for event in events if event.op is Op.SNAPSHOT]
    return {TableName(schema, mark.table) for mark in marks for schema in (mark.schema, None)}
