"""The task behind a stream. It keeps a `LinkRunner` going until the stream closes or fails."""

from collections.abc import Callable, Iterable
from typing import NoReturn

import psycopg
import trio

from ..._util.backoff import Backoff
from ...cdc import LSN, StreamStatistics
from .._catalog import activity
from .._catalog.publications import Published
from .._source.connection import CLEANUP_TIMEOUT, NotPrimaryError, is_transient, ordinary_link
from .._source.options import table_names
from .._sql.names import Table, TableName
from .._tracking.tracker import EVERY_TABLE
from .link_runner import LinkRunner
from .parts import Parts
from .reconnector import Reconnector


class Producer:
    def __init__(self, parts: Parts, published: Callable[[], Published]) -> None:
        """`published` gives the subscriber's list of tables, which may be out of date."""
        self.buffer = parts.buffer
        self.finished = trio.Event()
        self._parts = parts
        self._published = published
        self._reconnector = Reconnector(parts)
        self._runner = LinkRunner(parts, self._reconnector)
        self._scope = trio.CancelScope()
        self._start_error: Exception | None = None

    @property
    def began_with_load(self) -> bool:
        return self._runner.began_with_load

    async def wait_until_started(self) -> None:
        await self._reconnector.started.wait()
        if self._start_error is not None:
            raise self._start_error
        self.buffer.check_open()

    async def run(self) -> None:
        started = self._reconnector.started
        try:
            with self._scope:
                try:
                    await self._keep_following()
                except Exception as error:
                    self._start_error = None if started.is_set() else error
                    started.set()
                    self.buffer.fail(error)
                await trio.sleep_forever()  # The consumer may yet finish the buffered events.
        finally:
            self.buffer.close()
            started.set()
            try:
                with trio.move_on_after(CLEANUP_TIMEOUT, shield=True):
                    await self._runner.confirm_last()
            finally:
                await self._runner.hang_up()  # noqa: ASYNC102 - shields itself
                self.finished.set()

    async def _keep_following(self) -> NoReturn:
        while True:
            try:
                await self._runner.follow()
            except Exception as error:
                await self._runner.hang_up()
                await self._reconnector.link_failed(error)
            else:
                await self._runner.hang_up()

    async def close(self) -> None:
        """Like `aclose`, but never raises `Cancelled`, which would erase the body's error."""
        self.buffer.close()
        self._scope.cancel()
        with trio.CancelScope(shield=True):  # `run` has the deadline.
            await self.finished.wait()

    async def aclose(self) -> None:
        await self.close()
        await trio.lowlevel.checkpoint_if_cancelled()

    def request_snapshot(self, tables: tuple[Table, ...]) -> None:
        published, requests = self._published(), dict[TableName, int | None]()
        for name in table_names(tables):
            found = published.find(name)
            requests[found or name] = found and published.names[found]
        self._parts.loader.ledger.request(requests)
        self._wake_loader()

    def request_loads(self, oids: Iterable[int]) -> None:
        self._parts.loader.ledger.request_by_oid(oids)
        self._wake_loader()

    def _wake_loader(self) -> None:
        if (pump := self._runner.pump) is not None:
            pump.load_was_requested()

    async def caught_up(self) -> None:
        target, ledger = await self._log_end(), self._parts.loader.ledger

        def is_delivered() -> bool:
            if (pump := self._runner.pump) is None:
                return False
            if pump.sequencer.reached < target:
                pump.link.report(ask_for_reply=True)  # An idle server says where it is when asked.
                return False
            return not (ledger.has_tables or ledger.is_awaited or pump.sequencer.events)

        await self._until(is_delivered)
        await self._until(self.buffer.acks.watch_all())

    async def _log_end(self) -> int:
        """Return an LSN past every commit so far. An outage is waited out, as the stream does."""
        config, backoff = self._parts.config, Backoff(0.05, 1)
        while True:
            self.buffer.check_running()
            try:
                async with ordinary_link(config.control) as link:
                    if config.schema_changes:  # A migration that fired no trigger counts too.
                        await self._parts.tracking.catch_up(link, None)
                    return await activity.log_end(link)
            except NotPrimaryError:
                pass  # The watch meets this too, and ends the stream if it lasts.
            except psycopg.Error as error:
                if not is_transient(error):
                    raise
            await backoff.sleep()

    async def _until(self, is_so: Callable[[], bool]) -> None:
        backoff = Backoff(0.002, 0.05)
        while not is_so():
            self.buffer.check_running()
            await backoff.sleep()

    def statistics(self) -> StreamStatistics:
        runner, acks, progress = self._runner, self.buffer.acks, self._parts.loader.progress
        reading, wait = progress.reading, progress.wait
        runner.note_progress()
        return StreamStatistics(
            received_lsn=LSN(max(runner.received, acks.latest[0])),
            confirmed_lsn=LSN(runner.confirmed),
            buffered_events=self.buffer.count,
            delivered_events=self.buffer.delivered,
            reconnects=self._reconnector.reconnects,
            lag=acks.lag,
            loading_table=reading.table,
            loaded_rows=reading.rows,
            estimated_rows=reading.estimate,
            waiting_tables=self._waiting_tables(),
            load_waits_for=wait and wait.what,
            blocking_pid=wait and wait.pid,
        )

    def _waiting_tables(self) -> tuple[str, ...]:
        ledger, progress = self._parts.loader.ledger, self._parts.loader.progress
        if not (ledger.has_tables or progress.in_attempt):
            return ()
        published = self._published()
        wanted = published.names.values() if EVERY_TABLE in ledger.tables else ledger.tables
        return tuple(
            sorted(progress.waiting(wanted, published) | {*map(str, ledger.requested_names)})
        )
