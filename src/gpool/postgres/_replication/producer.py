"""The task behind a stream. It keeps a `Follower` going until the stream closes or fails."""

from collections.abc import Callable
from typing import NoReturn

import trio

from ...cdc import LSN, StreamStatistics
from .._source.connection import CLEANUP_TIMEOUT
from .._sql.names import Table, TableName
from .follower import Follower
from .parts import Parts
from .reconnector import Reconnector


class Producer:
    def __init__(
        self, parts: Parts, resolve: Callable[[Table], tuple[TableName, int | None]]
    ) -> None:
        """`resolve` gives a table's full name, and the OID that it was last known by."""
        self.buffer = parts.buffer
        self.finished = trio.Event()
        self._parts = parts
        self._resolve = resolve
        self._reconnector = Reconnector(parts)
        self._follower = Follower(parts, self._reconnector)
        self._scope = trio.CancelScope()
        self._start_error: Exception | None = None

    @property
    def began_with_load(self) -> bool:
        return self._follower.began_with_load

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
                    await self._follower.confirm_last()
            finally:
                await self._follower.hang_up()  # noqa: ASYNC102 - shields itself
                self.finished.set()

    async def _keep_following(self) -> NoReturn:
        while True:
            try:
                await self._follower.follow()
            except Exception as error:
                await self._follower.hang_up()
                await self._reconnector.link_failed(error)
            else:
                await self._follower.hang_up()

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
        self._parts.loader.ledger.request(dict(map(self._resolve, tables)))
        if (pump := self._follower.pump) is not None:
            pump.load_was_requested()

    def statistics(self) -> StreamStatistics:
        follower, acks, reading = (
            self._follower,
            self.buffer.acks,
            self._parts.loader.progress.reading,
        )
        follower.note_progress()
        return StreamStatistics(
            received_lsn=LSN(max(follower.received, acks.latest[0])),
            confirmed_lsn=LSN(follower.confirmed),
            buffered_events=self.buffer.count,
            delivered_events=self.buffer.delivered,
            reconnects=self._reconnector.reconnects,
            lag=acks.lag,
            loading_table=reading.table,
            loaded_rows=reading.rows,
            estimated_rows=reading.estimate,
        )
