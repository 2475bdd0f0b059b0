"""The handle of a running mirror."""

from collections.abc import Iterator
from contextlib import contextmanager

import trio

from .. import InvalidConfigError
from .._following import Follower, Handle
from ..cdc._interfaces import Table
from ..cdc._stream import BufferedStream
from ..postgres._source.options import table_names
from ._checks import Checks
from ._source import Source
from ._statistics import MirrorStatistics, Progress
from ._target import Difference, Writer
from ._waiting import waiting_out_outages


class Run:
    """What a mirror's handle shares with its loop. It outlasts each stream and each writer."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.checks = Checks()
        self.progress = Progress()
        self.current: tuple[BufferedStream, Writer] | None = None

    @contextmanager
    def using(self, stream: BufferedStream, writer: Writer) -> Iterator[None]:
        self.current = stream, writer
        try:
            yield
        finally:
            self.current = None


class Mirror(Handle):
    """What `await nursery.start(gpool.mirror.run, subscriber, target)` returns.

    Its async methods wait through outages, and raise `SubscriberClosedError` if the run stops.
    """

    def __init__(self, follower: Follower, run: Run) -> None:
        super().__init__(follower)
        self._run = run
        self._verifying = trio.Lock()

    async def caught_up(self) -> None:
        """Wait until all that the source has committed by now is in the copy, and each due load."""

        async def catch_up() -> None:
            _, writer = await self._catch_up()
            await self._follow_publication()
            await writer.refresh_types(self._follower.caught_up)
            # The caller may go on to `reload` a table under a name that it has just been given.
            await self._run.source.learn_of((t.schema, t.table) for t in self.statistics().tables)

        await waiting_out_outages(catch_up)

    async def _follow_publication(self) -> None:  # noqa: ASYNC910
        source, progress = self._run.source, self._run.progress
        if not source.has_schema_changes and await source.memberships() != progress.memberships:
            progress.wants_look = True
            while progress.wants_look:  # Only the run's own task may use its writer.
                await self._follower.check_running()
                await trio.sleep(0.01)
            await self._catch_up()

    async def _catch_up(self) -> tuple[BufferedStream, Writer]:
        while True:
            requests = self._run.progress.requests
            await self._follower.caught_up()
            # What was applied on the way may have shown that a table needs a load.
            if requests == self._run.progress.requests and self._run.current is not None:
                return self._run.current

    def reload(self, *tables: Table) -> None:
        """Load these tables again. Readers see the old rows until the new ones are whole."""
        super().reload(*tables)
        self._run.checks.note_reload(table_names(tables))

    async def verify(self, *tables: Table) -> list[Difference]:
        """Compare the copy of these tables, or of all, with the source. It changes nothing.

        The source may be written meanwhile. Each table is read once, as for a load, and needs
        room in the target for a second copy of its rows.
        """
        await self._follower.check_running()
        names, differences = table_names(tables), list[Difference]()
        published = await waiting_out_outages(self._run.source.published)
        for name in names:
            if published.find(name) is None:
                raise InvalidConfigError(f"cannot verify {name}: it is not published")
        chosen = {published.find(name) for name in names} or published.names
        left = {oid for name, oid in published.names.items() if name in chosen}
        await self.caught_up()
        async with self._verifying:
            while left:
                stream, _ = await self._catch_up()
                self._run.checks.ask(left)
                stream.request_loads(left)
                await self._catch_up()
                for oid in list(left):
                    if (found := self._run.checks.take_result(oid)) is not None:
                        differences += found
                        left.remove(oid)
                if left:  # A migration or an outage came between. Some may have been dropped.
                    published = await waiting_out_outages(self._run.source.published)
                    left &= set(published.names.values())
        return sorted(differences, key=lambda each: (each.schema, each.table, each.kind))

    async def copy_sequences(self) -> None:
        """Catch up, and then advance the target's sequences so that the next insert fits."""
        await self.caught_up()  # This brings the labels that no row has needed yet.

        async def copy() -> None:
            _, writer = await self._catch_up()
            await writer.copy_sequences(self._run.progress.tables)

        await waiting_out_outages(copy)

    def statistics(self) -> MirrorStatistics:
        """Return the lag, some counts, and each table's state, without I/O."""
        return self._run.progress.statistics(self._follower.statistics())
