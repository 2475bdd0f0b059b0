"""One stream's dealings with schema tracking on the server. It outlives any one link.

The stream keeps a `Memory` of what it has announced. This module fetches that when the stream
starts, saves it when it changes, and compares it with the catalog. The comparison is the *net*
that catches DDL which fired no trigger.

Invariants:

- A change to the memory is saved before its transaction ends in the stream. So no slot or
  checkpoint gets past an announcement that the next run would not know of.
- A comparison changes nothing by itself. It asks the server to announce the tables that differ,
  and the stream judges those announcements at their place in the log. If the stream was merely
  lagging, they say nothing new by then.
"""

from collections.abc import AsyncIterator, Callable, Collection
from contextlib import asynccontextmanager
from typing import NamedTuple

import psycopg
import trio

from ...cdc import Event, PositionLostError, PublicationWarning, ServerConfigError
from ...cdc._event import Subject
from .._catalog import tables
from .._catalog.queries import query
from .._source.connection import ordinary_link
from .._source.options import Config
from .._wire.link import Link
from . import installation as installing
from . import requests, version_1
from .announcements import Installation, arrival, tracking_missing
from .memory import NEVER, Memory
from .shapes import Name, Shape

_TIMEOUT = 60.0

_UNREADABLE = (
    "the slot has changes to tables from before schema tracking was installed again, and they "
    "cannot be verified. To be sure of a copy, drop the slot and load again with snapshot=True"
)


class Shapes(NamedTuple):
    """What some tables looked like under one snapshot."""

    oids: frozenset[int] | None
    """The tables that were asked about, or `None` for all."""
    found: dict[int, Shape] | int | None
    """Under version 1, this is what `version_1.last_announced` gave."""


class Tracking:
    installation: Installation
    """Set by `find`."""

    def __init__(
        self, config: Config, warn: Callable[[Warning], None], confirmable: Callable[[], int]
    ) -> None:
        """`confirmable` gives the LSN that the slot may be moved up to."""
        self.memory = Memory({}, exact_from=NEVER, xid=0)
        self._config = config
        self._warn = warn
        self._confirmable = confirmable
        self._has_memory = False
        self._is_on_standby = False
        self._doubts_secret = False
        self._asked_at = 0  # Where the log ended when announcements were last asked for.
        self._answered_at = 0
        self._arrivals: list[Subject] = []
        self._is_version_2 = False
        self._noted_names: set[Name] = set()

    async def find(self, link: Link) -> Installation:
        """Read the secret on a link to the source, and see that it has not changed."""
        if not await installing.intact_version(link):
            raise tracking_missing()
        if (found := await installing.read_secret(link)) is None:
            raise ServerConfigError(
                "this role may not read the secret of schema tracking. Give it REPLICATION, or "
                "run GRANT SELECT ON gpool_tracking.installation TO it"
            )
        if self._has_memory and found != self.installation:
            raise _secret_replaced()
        [(self._is_on_standby,)] = await query(link, "SELECT pg_is_in_recovery()")
        self.installation = found
        return found

    async def _has_version_2(self, link: Link) -> bool:
        self._is_version_2 = self._is_version_2 or await requests.exist(link)
        return self._is_version_2

    @asynccontextmanager
    async def _control(self) -> AsyncIterator[Link]:
        with trio.move_on_after(_TIMEOUT):
            async with ordinary_link(self._config.control) as link:
                yield link
                return
        raise psycopg.OperationalError(f"the primary has not answered for {_TIMEOUT:g} s")

    # What the stream meets in the log.

    def met_announcement(self, lsn: int) -> None:
        self._answered_at = lsn

    def met_unreadable(self, lsn: int) -> None:
        """Note a message that is forged, or was signed with an earlier or a later secret."""
        if lsn < self.installation.lsn:
            self._warn(PublicationWarning(_UNREADABLE))
        else:
            self._doubts_secret = True

    # The memory.

    async def begin(self, link: Link, lsn: int) -> None:
        """Start a new consumer, which will be told of the tables as `link` sees them at `lsn`."""
        publication = self._config.publication
        if await self._has_version_2(link):
            catalog = await requests.look(link, publication, None)
            self.memory = Memory(catalog.shapes, exact_from=lsn, xid=catalog.xid)
            self._arrivals = [shape.subject(oid) for oid, shape in catalog.shapes.items()]
        else:
            self.memory = Memory({}, exact_from=NEVER, xid=0)
            self._arrivals = [t.subject for t in await tables.describe(link, publication, None)]
        self._has_memory = True
        await self.save()

    def arrivals(self) -> list[Event]:
        """Return the events that introduce the tables which `begin` saw, in order of name."""
        subjects = sorted(self._arrivals, key=lambda subject: (subject.schema, subject.table))
        return [arrival(subject) for subject in subjects]

    async def resume(self, start: int, delivered: int) -> None:
        """Get ready for a link that starts at `start`, after events as far as `delivered`."""
        if self._has_memory:
            self.memory.forget_after(delivered)
        else:
            async with self._control() as control:
                if await self._has_version_2(control):
                    self.memory = await self._recall(control)
            self._has_memory = True
        self.memory.rewind(start)
        self._asked_at = self._answered_at = 0
        await self.save()

    async def _recall(self, control: Link) -> Memory:
        config = self._config
        if text := await requests.recall(control, config.slot):
            memory, labels = Memory.load(text)
            if labels["installation"] != self.installation.id:
                raise _secret_replaced()
            if labels["publication"] == config.publication:
                return memory
        catalog = await requests.look(control, config.publication, None)
        return Memory(catalog.shapes, exact_from=catalog.lsn, xid=catalog.xid)

    async def save(self) -> None:
        """Save the memory if it has changed."""
        config, memory = self._config, self.memory
        if not memory.needs_saving:
            return
        memory.fold(self._confirmable())
        text = memory.dump(installation=self.installation.id, publication=config.publication)
        names = {shape.name for _, shape in memory.shapes()} - self._noted_names
        request = {"slot": config.slot, "memory": text, "on_standby": self._is_on_standby}
        async with self._control() as control:
            if not await installing.intact_version(control):
                raise tracking_missing()
            await requests.send(
                control, self.installation, request | requests.noting(config.publication, names)
            )
            if config.failover:
                await requests.wait_for_standbys(control)
        memory.saved()
        self._noted_names |= names

    # Comparing it with the catalog.

    async def look(self, link: Link, oids: Collection[int] | None) -> Shapes:
        """Read these tables, or all, under the link's snapshot."""
        which = None if oids is None else frozenset(oids)
        if await self._has_version_2(link):
            return Shapes(which, (await requests.look(link, self._config.publication, oids)).shapes)
        return Shapes(which, await version_1.last_announced(link, oids))

    def agrees(self, shapes: Shapes) -> bool:
        """Say whether the tables have been announced in these shapes, where the stream now is."""
        if not isinstance(shapes.found, dict):
            return shapes.found is not None
        return not self._differing(shapes.oids, shapes.found)

    def _differing(self, oids: frozenset[int] | None, found: dict[int, Shape]) -> list[int]:
        asked = {*found, *dict(self.memory.shapes())} if oids is None else oids
        return sorted(oid for oid in asked if self.memory[oid].shape != found.get(oid))

    async def catch_up(self, control: Link, oids: Collection[int] | None) -> Shapes | None:
        """Have these tables, or all, announced if they are not as the stream knows them.

        Returns their present shapes, or `None` if a migration is in the way.
        """
        if not await self._has_version_2(control):
            if not await version_1.catch_up(control, oids):
                return None
            shapes = await self.look(control, oids)
            return shapes if isinstance(shapes.found, int) else None
        catalog = await requests.look(control, self._config.publication, oids)
        shapes = Shapes(None if oids is None else frozenset(oids), catalog.shapes)
        if self._has_memory and (differing := self._differing(shapes.oids, catalog.shapes)):
            await requests.send(control, self.installation, {"announce": differing})
            self._asked_at = catalog.lsn
        return shapes

    async def check(self, control: Link, *, compare: bool) -> None:
        """Raise if tracking no longer works. With `compare`, cast the net as well."""
        if self._doubts_secret:
            async with ordinary_link(self._config.source) as source:
                await self.find(source)
            self._doubts_secret = False
        if not await installing.intact_version(control):
            raise tracking_missing()
        # A stream that is stalled would otherwise ask for the same tables again and again.
        if compare and self._answered_at >= self._asked_at:
            await self.catch_up(control, None)

    async def departures(self, link: Link) -> list[Name]:
        return await past_names(link, self._config.publication)


async def past_names(link: Link, publication: str) -> list[Name]:
    """Return names that the publication has had a table under. It may still have some of them."""
    names = None if await requests.exist(link) else await version_1.departures(link, publication)
    return sorted(await requests.past_names(link, publication) if names is None else names)


async def note_names(link: Link, publication: str, names: Collection[Name]) -> None:
    """Add to `past_names` if the link's role may. If not, each stream adds the names it meets."""
    if not await requests.exist(link):
        return
    new = set(names) - await requests.past_names(link, publication)
    if new and (secret := await installing.read_secret(link)):
        await requests.send(link, secret, requests.noting(publication, new))


async def forget_slot(source: Link, config: Config, slot: str) -> None:
    """Call this before creating a slot, which must not inherit an earlier slot's memory."""
    if config.schema_changes and await requests.exist(source):
        secret = await installing.read_secret(source)
        async with ordinary_link(config.control) as control:
            if secret and await requests.recall(control, slot):
                await requests.send(control, secret, {"slot": slot})


def _secret_replaced() -> PositionLostError:
    return PositionLostError(
        "cannot resume: schema tracking has been installed again or has a new secret, and may "
        "have missed changes. Drop the slot and load again with snapshot=True"
    )
