"""The PostgreSQL subscriber."""

import warnings
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypeVar, TypeVarTuple

import trio

from ... import cdc
from ..._util import checks
from ..._util.misuse import Opening
from ..._util.nursery import Background, open_background
from ..._util.observers import Observers
from ...cdc._stream import BufferedStream
from .._catalog import publications, slots
from .._catalog.queries import require_logical
from .._source.connection import ordinary_link
from .._source.options import Config, Request, read_options, read_request, slot_name, table_names
from .._sql.names import Table, TableName, check_name
from .._sql.oneshot import fetch
from .._tracking.tracking import Tracking, forget_slot
from .._wire.connect import ConnectError, Connector
from .._wire.link import Link
from .parts import Parts
from .producer import Producer
from .publisher import Publisher
from .watch import Watch

T = TypeVar("T")
Args = TypeVarTuple("Args")


def open_subscriber(conninfo: str, **options: Any) -> AbstractAsyncContextManager["Subscriber"]:
    return _open(read_options(conninfo, options))


@asynccontextmanager
async def _open(config: Config) -> AsyncIterator["Subscriber"]:
    async with open_background() as background:
        subscriber = Subscriber(config, background)
        try:
            await subscriber._publisher.enter()
            yield subscriber
        finally:
            await subscriber._close()  # noqa: ASYNC102 - shields itself


class Inside(NamedTuple):
    """What a subscriber lends to `consumers.py`. As methods, these would be public."""

    config: Config
    publisher: Publisher
    call: Callable[..., Awaitable[Any]]
    stream: Callable[[Config, Request], AbstractAsyncContextManager[BufferedStream]]


class Subscriber(cdc.Subscriber):
    """A slot and a publication on a PostgreSQL server. Made by `gpool.open_subscriber`.

    Each management call makes a connection of its own, so all are safe beside a live stream
    and from several tasks.
    """

    def __init__(self, config: Config, background: Background) -> None:
        self._config = config
        self._background = background
        self._observers = Observers(config.instruments, background)
        self._publisher = Publisher(config, partial(self._call, config.control))
        self._producer: Producer | None = None
        self._calls: set[trio.CancelScope] = set()
        self._closed = False

    def __repr__(self) -> str:
        config, state = self._config, ", closed" if self._closed else ""
        return f"<Subscriber slot={config.slot!r} publication={config.publication!r}{state}>"

    def _inside(self) -> Inside:
        return Inside(self._config, self._publisher, self._call, self._stream)

    def subscribe(
        self,
        *,
        after: cdc.Position | str | None = None,
        snapshot: bool = False,
        manual_ack: bool = False,
        heartbeats: bool = False,
        typed: bool | None = None,
        incremental: bool = False,
    ) -> AbstractAsyncContextManager[cdc.CheckpointStream, None]:
        """Stream changes for the length of an `async with` block.

        Args:
            after: Resume just after this stored checkpoint or position, instead of at the slot.
            snapshot: If the slot does not exist, create it and load the existing rows.
            manual_ack: Count an event as done only on `stream.ack(event)`.
            heartbeats: Deliver idle progress as events, so that a gap can be proven.
            typed: Overrides the subscriber's option, for this stream.
            incremental: Read every load in chunks, between live changes, so that it can resume.

        Leaving the block confirms what is done and frees the slot, even when cancelled.
        """
        self._check_open()
        request = read_request(
            self._config,
            after,
            snapshot=snapshot,
            manual_ack=manual_ack,
            heartbeats=heartbeats,
            incremental=incremental,
        )
        config = self._config
        if typed is not None:
            config = replace(config, typed=checks.flag("typed", typed))
        opening: Any = Opening(self._stream(config, request), "subscriber.subscribe() as stream")
        return opening  # type: ignore[no-any-return]

    @asynccontextmanager
    async def _stream(self, config: Config, request: Request) -> AsyncIterator[BufferedStream]:
        self._check_open()
        if self._producer is not None and not self._producer.finished.is_set():
            raise cdc.AlreadySubscribedError(
                "this subscriber has a stream open, and a slot serves one consumer. To share "
                "its events among tasks, use subscribe(manual_ack=True)"
            )
        watch = Watch(
            self._config, self._publisher, self._observers, warn_of_generated=not request.raw_rows
        )
        parts = Parts.assemble(config, request, self._observers, watch.wake)
        self._producer = producer = Producer(parts, lambda: self._publisher.published)
        self._background.start_soon(producer.run, name=f"gpool stream of {self._config.slot}")
        try:
            try:
                await producer.wait_until_started()
            except ConnectError:
                # Under wal_level=minimal, a replication link is refused before it can ask.
                await self._call(self._config.source, require_logical)  # noqa: ASYNC120
                raise
            await watch.look_for_generated_columns()
            self._background.start_soon(self._watch, watch, parts.tracking, producer)
            if request.snapshot and not (producer.began_with_load or self._config.schema_changes):
                self._warn_of_unloaded_tables()
            self._publisher.added_on_entering.clear()
            yield BufferedStream(producer.buffer, producer, manual_ack=request.manual_ack)
        finally:
            await producer.close()  # noqa: ASYNC102 - shields itself

    async def _watch(self, watch: Watch, tracking: Tracking, producer: Producer) -> None:
        async def run() -> None:
            producer.buffer.fail(await watch.run(tracking))

        async with open_background() as background:
            background.start_soon(run)
            await producer.finished.wait()

    def _warn_of_unloaded_tables(self) -> None:
        if names := [str(table) for table in self._publisher.added_on_entering]:
            message = (
                f"{', '.join(names)} has just been published for a slot that exists, so "
                "snapshot=True does not load its rows. Call stream.request_snapshot(), or pass "
                "schema_changes=True"
            )
            warnings.warn(message, cdc.PublicationWarning, stacklevel=2)

    async def aclose(self) -> None:
        await self._close()
        await trio.lowlevel.checkpoint()

    async def _close(self) -> None:
        self._closed = True
        for scope in self._calls:
            scope.cancel()
        if self._producer is not None:
            await self._producer.close()

    def _check_open(self) -> None:
        if self._closed:
            raise cdc.SubscriberClosedError("the subscriber is closed")

    async def _call(
        self, connector: Connector, job: Callable[[Link, *Args], Awaitable[T]], *args: *Args
    ) -> T:
        self._check_open()
        with trio.CancelScope() as scope:
            self._calls.add(scope)
            try:
                async with ordinary_link(connector) as link:
                    return await job(link, *args)
            finally:
                self._calls.remove(scope)
        raise cdc.SubscriberClosedError("the subscriber was closed during this call")

    @property
    def tables(self) -> list[str]:
        return sorted(map(str, self._publisher.published.names))

    def is_tracking(self, table: Table) -> bool:
        return self._publisher.published.find(TableName.parse(table)) is not None

    async def verify_table(self, table: Table) -> bool:
        name = TableName.parse(table)
        await self._publisher.refresh()
        return self._publisher.published.find(name) is not None

    async def add_tables(self, *tables: Table) -> None:
        await self._change_tables(publications.add, table_names(tables))

    async def remove_tables(self, *tables: Table) -> None:
        await self._change_tables(publications.remove, table_names(tables))

    async def sync_tables(self, *tables: Table) -> None:
        await self._change_tables(publications.sync, table_names(tables))

    async def _change_tables(
        self,
        change: Callable[[Link, str, tuple[TableName, ...]], Awaitable[None]],
        tables: tuple[TableName, ...],
    ) -> None:
        await self._publisher.alter(change, self._config.publication, tables)
        self._publisher.list_tables(tables)

    async def create_publication(self, name: str, *tables: Table) -> None:
        if not (tables or self._config.messages):
            raise cdc.NoTablesError("create_publication needs at least one table after the name")
        name, names = check_name(name, "publication name"), table_names(tables)
        await self._publisher.alter(publications.create, name, names, self._config.publish)

    async def drop_publication(self, name: str) -> None:
        await self._publisher.alter(publications.drop, check_name(name, "publication name"))

    async def create_slot(self, name: str) -> None:
        async def create(link: Link, name: str) -> None:
            if (slot := await slots.find(link, name)) is not None:
                slot.check_usable()
                return
            if name == self._config.slot:  # A slot older than its publication cannot be read.
                await publications.require(link, self._config.publication)
            await forget_slot(link, self._config, name)
            await slots.create(link, name, failover=self._config.failover)

        await self._call(self._config.source, create, slot_name(name))

    async def drop_slot(self, name: str) -> None:
        await self._call(self._config.source, slots.drop, slot_name(name))

    async def database_name(self) -> str:
        """Ask the server for the name of the database that the changes come from."""
        rows = await self._call(self._config.source, fetch, "SELECT pg_catalog.current_database()")
        return str(rows[0][0])

    async def slot_status(self) -> cdc.SlotStatus:
        if (slot := await self._call(self._config.source, slots.find, self._config.slot)) is None:
            raise slots.lost(self._config.slot)
        slot.check_ours()
        return slot.status
