"""A subscriber's publication: what it has, changes to it, and watching it for gaps.

The *listed* tables are those that the program asked for by name. A publication follows a table
and not its name, so a migration can leave a listed name with a table that is not published.
"""

import warnings
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from typing import Any, TypeVarTuple

import psycopg
import trio
from psycopg import errors

from ..._api.errors import CommitUnknownError
from ...cdc import PublicationWarning, ReplicaIdentityError, ServerConfigError
from .._catalog import identity, publications
from .._source.connection import CLEANUP_TIMEOUT, is_transient
from .._source.options import Config
from .._sql import oneshot
from .._sql.names import TableName, quote
from .._tracking import installation, requests, tracking, version_1
from .._wire.link import Link

Args = TypeVarTuple("Args")

# A change reads the publication and then alters it. This lock keeps other subscribers, in any
# process, from coming in between.
_TAKE_TURNS = "SELECT pg_advisory_xact_lock(hashtext('gpool publication'), hashtext($1))"

_OLD_TRIGGERS = (
    "this database has version 1 of schema tracking, which can break backups and other "
    "replication. Once every subscriber runs this gpool, have a superuser run the SQL from "
    "gpool.postgres.schema_tracking_sql(), which upgrades it"
)


class Publisher:
    def __init__(
        self, config: Config, call: Callable[[Callable[[Link], Awaitable[Any]]], Awaitable[Any]]
    ) -> None:
        """`call` runs a job on a new connection to the control server."""
        self.published = publications.Published()
        self.added_on_entering: list[TableName] = []
        """The tables that an existing publication lacked."""
        self._config = config
        self._call = call
        self._turn = trio.Lock()  # So that the last list read is the last list kept.
        # Each listed name, with the OID of the published table that it last stood for.
        self._listed: dict[TableName, int | None] = dict.fromkeys(config.tables)
        self._departed: set[TableName] = set()  # Listed names that were once published.
        self._outside: dict[int, int] = {}  # Each partitioned table's schema, if not published.
        self._complaints: set[str] = set()

    async def enter(self) -> None:
        config = self._config
        if config.schema_changes:
            await self._call(self._start_tracking)
        if config.create_publication:
            await self.alter(self._create, config.publication)
        for message in await self._call(lambda link: self._inspect(link, entering=True)):
            warnings.warn(message, PublicationWarning, stacklevel=2)

    async def _start_tracking(self, link: Link) -> None:
        if await installation.install(link) == 1:
            warnings.warn(_OLD_TRIGGERS, PublicationWarning, stacklevel=2)
            await version_1.catch_up(link, None)
        gone = await tracking.past_names(link, self._config.publication)
        names = {TableName(each, table) for schema, table in gone for each in (schema, None)}
        self._departed = names.intersection(self._listed)

    async def _create(self, link: Link, name: str) -> None:
        config = self._config
        existed, before = await publications.exists(link, name), await self._read(link)
        related = await publications.relatives(link, self._departed)
        tables = [each for each in config.tables if each not in related or related[each].oid]
        await publications.create(link, name, tables, config.publish, config.schemas)
        if existed:
            self.added_on_entering = sorted((await self._read(link)).names.keys() - before.names)

    async def _read(self, link: Link) -> publications.Published:
        return await publications.published(link, self._config.publication)

    async def refresh(self) -> None:
        async with self._turn:
            self.published = await self._call(self._read)

    async def alter(
        self, change: Callable[[Link, str, *Args], Awaitable[None]], name: str, *args: *Args
    ) -> None:
        """Change a publication, in one transaction."""

        async def in_transaction(link: Link) -> None:
            await link.execute(b"BEGIN ISOLATION LEVEL READ COMMITTED")
            await oneshot.fetch(link, _TAKE_TURNS, name)
            before = await self._read(link)
            await change(link, name, *args)
            after = await self._read(link)
            await _commit(link)
            # What the program has removed itself is no longer asked for.
            removed = set(before.names.values()).difference(after.names.values())
            self._listed = {k: oid for k, oid in self._listed.items() if oid not in removed}
            self.published = after
            await self._note_names(link)

        async with self._turn:
            await self._call(in_transaction)

    async def _note_names(self, link: Link) -> None:
        """Leave word of the published names, so that a later run can tell one from a typo."""
        if self._config.schema_changes:
            names = [(str(table.schema), table.name) for table in self.published.names]
            with suppress(psycopg.Error, ServerConfigError):  # A stream notes them too.
                await tracking.note_names(link, self._config.publication, names)

    def list_tables(self, tables: Iterable[TableName]) -> None:
        """Note tables that the program has just published."""
        for table in tables:
            if found := self.published.find(table):
                self._listed[table] = self.published.names[found]

    @property
    def needs_watching(self) -> bool:
        return bool(self._listed or self._config.schemas or self._config.schema_changes)

    async def check(self, link: Link) -> list[str]:
        """Look for what has changed behind the stream's back, and mend what the options allow.

        Returns the warnings that have not been given yet.
        """
        return await self._inspect(link, entering=False)

    async def _inspect(self, link: Link, *, entering: bool) -> list[str]:
        config, earlier = self._config, self.published
        if not await publications.exists(link, config.publication):
            return []  # Subscribing says so, and other calls may be about to create it.
        published = await self._read(link)
        related = await publications.relatives(link, list(self._listed))
        problems = await identity.find_problems(link, config.publication)
        lacking = await publications.lacks_schemas(link, config.publication, config.schemas)
        if not entering and await self._read(link) != published:
            return []  # A migration has come between these queries, so they may disagree.
        if self.published is not earlier or self._turn.locked():
            return []  # The program has changed the publication meanwhile.
        self.published, oids = published, set(published.names.values())
        messages = [*(problems.failing_writes | problems.doubts).values()]
        messages += [self._not_published(f"the schema {each}", "schemas") for each in lacking]
        if not entering:  # Then `subscribe` refuses these.
            messages += problems.wrong_events.values()
        for table, each in related.items():
            if message := await self._check_listed(table, each, oids):
                messages.append(message)
        if not (config.schema_changes and await requests.exist(link)):
            messages += await self._look_for_moved_tables(link)
        fresh = [message for message in messages if message not in self._complaints]
        self._complaints = set(messages)
        return fresh

    async def _look_for_moved_tables(self, link: Link) -> list[str]:
        """Warn of the bug that version 2 of schema tracking works around, in `refresh_senders`."""
        publication, outside = self._config.publication, self._outside
        found = await publications.partitioned_tables(link, publication)
        self._outside = {t.oid: t.schema_oid for t in found if not t.is_in_published_schema}
        return [
            f"the partitioned table {name} has come into a published schema by SET SCHEMA, after "
            "which a bug in PostgreSQL can keep its changes from arriving. Run ALTER PUBLICATION "
            f"{quote(publication)} ADD TABLE {name}, and call request_snapshot()"
            for oid, schema_oid, name, is_published in found
            if is_published and outside.get(oid, schema_oid) != schema_oid
        ]

    async def _check_listed(
        self, table: TableName, now: publications.Relatives, published: set[int]
    ) -> str | None:
        config, was = self._config, self._listed.get(table)
        if now.any_in(published):
            if table in self._listed:
                self._listed[table] = now.oid
            if was in (None, now.oid) or config.schema_changes:
                return None
            return (
                f"{table} is now another table than the one that was being read, and its rows "
                "have not been loaded. Call request_snapshot(), or pass schema_changes=True"
            )
        if now.oid is None and was in published:
            return None  # It was renamed, and its changes arrive under the new name.
        if config.schema_changes and (was is not None or table in self._departed):
            if now.oid in (None, was):
                return None  # An `Op.SCHEMA` has said that it went.
            if config.create_publication:
                return await self._take_over(table)
        return self._not_published(str(table), "tables")

    async def _take_over(self, table: TableName) -> str | None:
        try:
            with suppress(errors.UndefinedTable):  # The migration is not over.
                await self.alter(publications.add, self._config.publication, [table])
                self.list_tables([table])
        except (ReplicaIdentityError, errors.InsufficientPrivilege) as error:
            return f"another table has taken the name {table}, and cannot be published: {error}"
        return None

    def _not_published(self, what: str, option: str) -> str:
        return (
            f"{what} is in `{option}` and is not in the publication {self._config.publication!r}, "
            "so its changes do not arrive. Publish it with add_tables() or "
            "create_publication=True, and load its rows with request_snapshot()"
        )


async def _commit(link: Link) -> None:
    """Commit, and see it through a cancellation, so that `tables` cannot miss the outcome."""
    cause = None
    with trio.move_on_after(CLEANUP_TIMEOUT, shield=True):
        try:
            await link.execute(b"COMMIT")
            return
        except psycopg.Error as error:
            if not is_transient(error):
                raise
            cause = error
    raise CommitUnknownError(
        "the server did not confirm the change to the publication; it is safe to call again"
    ) from cause
