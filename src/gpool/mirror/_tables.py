"""Keeps the target's tables in step with the source's, as they come, change and go.

Invariants:

- A table gets an entry only if the mirror creates it, or finds it empty.
- A table is dropped only if the mirror created it, and it still has the mirror's mark.
- An entry has a staging table exactly while it is `LOADING`.
- Whenever the copy may lack something, its entry is not `LIVE`, so a load follows.
"""

import warnings
from dataclasses import replace

from ..cdc import Event, SchemaChange
from ..cdc._event import table_oid
from ..postgres._sql.names import TableName
from ._errors import MirrorError, MirrorWarning
from ._records import Entry, Records, State, table_key
from ._source import Source
from ._table import MARK, OWN_SCHEMA, Table
from ._target import Writer

START_OVER = "call `await gpool.mirror.start_over(subscriber, target)` and run the mirror again"


class Tables:
    def __init__(self, records: Records, writer: Writer, source: Source) -> None:
        self.wanted: set[int] = set()
        """The OIDs of tables whose loads are to be asked for."""
        self._records = records
        self._writer = writer
        self._source = source
        self._memberships: dict[int, int] = {}
        self._unexamined = set(records)  # These may have generated columns that are not sent.

    async def begin(self) -> None:
        """Ask for the loads that an earlier run wanted, or never heard of."""
        for entry in self._records:
            if await self._writer.refit(entry.table) and entry.state is not State.FORGOTTEN:
                await self.make_stale(entry)
        self.wanted |= {entry.oid for entry in self._records if entry.state is State.STALE}
        await self.look(may_depart=False)  # Changes to a table that has left may be on their way.

    async def look(self, *, may_depart: bool) -> set[int]:  # noqa: ASYNC910
        """Without `schema_changes`, no event says that a table has come or gone, so look.

        Returns the OIDs of the tables that are new.
        """
        if self._source.has_schema_changes:
            return set()
        self._memberships = await self._source.memberships()
        if self._records.checkpoint is None:
            return set()
        for entry in self._records:
            if entry.state is State.FORGOTTEN or not entry.oid:
                continue
            if (membership := self._memberships.get(entry.oid)) is None:
                if may_depart:
                    await self._depart(entry)
            elif membership != entry.membership:  # Its changes were not published for a while.
                entry.membership = membership
                await self.make_stale(entry)
        new = set(self._memberships) - {each.oid for each in self._records}
        self.wanted |= new
        return new

    async def entry_for_rows(self, event: Event) -> Entry | None:
        """Return the entry of a row event's table, once it is known to suit the event."""
        if (entry := await self._known(event)) is None:
            if not self._source.has_schema_changes:  # With them, an announcement follows.
                self.wanted.add(table_oid(event))
        elif entry.state in (State.LIVE, State.LOADING) and not _suits(entry, event):
            await self.make_stale(entry)
        return entry

    async def _known(self, event: Event) -> Entry | None:
        name, oid = TableName(event.schema, event.table), table_oid(event)
        entry = self._records.find(name, oid)
        if not self._source.has_schema_changes:
            other = entry or self._records.named(name)
            if other and other.oid and other.state is not State.FORGOTTEN:
                _require_fixed(other, event)
        if entry is None:
            return None
        if not entry.oid:
            entry.oid = oid
            if set(entry.table.names) == {column.name for column in event.columns}:
                entry.table = await self._describe(event)
            self._records.put(entry)
        if oid in self._records.drifted:
            self._records.drifted.remove(oid)
            await self.make_stale(entry)
        return entry

    async def make_stale(self, entry: Entry) -> None:
        """Leave the copy as it is, until the load that this asks for."""
        await self.set_state(entry, State.STALE)
        self.wanted.add(entry.oid)

    async def set_state(self, entry: Entry, state: State) -> None:
        if entry.state is State.LOADING:
            await self._writer.drop(entry.staging)
        if state is State.LOADING:
            await self._writer.begin_load(entry.table, entry.staging)
        entry.state, entry.loaded_rows, entry.is_checking = state, 0, False
        self._records.put(entry)

    async def entry_for_load(self, event: Event) -> Entry:
        """Return the entry of a `SNAPSHOT`'s table, with the columns that its rows will have."""
        entry = await self._start_afresh(await self._known(event), event)
        entry.membership = self._memberships.get(entry.oid, 0)
        self._unexamined.add(entry)
        return entry

    async def follow(self, event: Event, change: SchemaChange) -> None:
        """Apply an `Op.SCHEMA`."""
        name = TableName(*change.previous or (event.schema, event.table))
        entry = self._records.find(name, table_oid(event))
        if change.dropped:
            if entry is not None:
                await self._depart(entry)
        elif change.previous is not None:
            if entry is not None and entry.source == name and _can_follow(entry, event, change):
                await self._migrate(entry, event, change)
            else:  # The mirror has missed an earlier change.
                await self.make_stale(await self._start_afresh(entry, event))
        elif event.xid is None:  # No transaction made it just now, so it has rows to load.
            await self.set_state(await self._start_afresh(entry, event), State.DUE)
        elif entry is not None:
            await self.make_stale(await self._start_afresh(entry, event))
        else:
            await self.set_state(await self._arrive(event), State.LIVE)

    async def forget_all(self) -> None:
        """Prepare for a first load, which names each table that is still to be copied."""
        for entry in self._records:
            await self.set_state(entry, State.FORGOTTEN)
        self._records.checkpoint, self._records.drifted = None, set()

    async def end_of_loads(self) -> None:
        """The stream has no load left, so a table that still lacks one must ask."""
        for entry in self._records:
            if entry.state is State.FORGOTTEN:
                await self._depart(entry)
            elif entry.state is not State.LIVE:
                await self.make_stale(entry)

    async def warn_of_generated_columns(self) -> None:
        entries = {entry.oid: entry for entry in self._unexamined}
        self._unexamined = set()
        for oid, name in await self._source.generated_columns(entries) if entries else ():
            entry = entries[oid]
            found = await self._writer.find(entry.table)
            if found and name not in entry.table.names and name not in found.computed:
                warn(
                    f"the source does not send the generated column {name!r} of {entry.source}, "
                    f"so the copy lacks its values. To have them, add it to {entry.table} in the "
                    "target, with its GENERATED ALWAYS AS clause"
                )

    async def _start_afresh(self, entry: Entry | None, event: Event) -> Entry:
        if entry is None:
            return await self._arrive(event)
        await self._migrate(entry, event, None)
        return entry

    async def _describe(self, event: Event) -> Table:
        schema = self._source.target_schema(event.schema)
        if schema == OWN_SCHEMA:
            raise MirrorError(
                f"the source publishes {event.schema}.{event.table}, and the target's schema "
                f"{OWN_SCHEMA} is the mirror's own. Stop publishing it, or map it with schema_map"
            )
        table = Table(schema, event.table, await self._source.fields(event.columns))
        # A key that is also the replica identity cannot be deferrable.
        if (key := set(table.primary_key)) and key != set(table.identity):
            immediate = await self._source.immediate_key(table_oid(event))
            return replace(table, key_is_deferrable=key != immediate)
        return table

    async def _arrive(self, event: Event) -> Entry:
        table, name = await self._describe(event), TableName(event.schema, event.table)
        await self._make_room(name, table)
        entry = Entry(name, table_oid(event), table, created=False, state=State.DUE)
        if (found := await self._writer.find(table)) is None:
            await self._writer.create(table)
            entry.created = True
        elif found.has_rows:
            raise MirrorError(
                f"the target's table {table} has rows that this mirror did not write. Empty it, "
                "and the mirror adopts it; or drop it, rename it, or use schema_map"
            )
        else:
            await self._writer.check(table)
        self._records.put(entry)
        self._unexamined.add(entry)
        return entry

    async def _make_room(self, name: TableName, table: Table) -> None:
        if (namesake := self._records.named(name)) is not None:
            await self._depart(namesake)
        stored = await self._writer.records(table_key(table))
        if (owner := self._records.owner_of(table, stored)) is not None:
            raise MirrorError(
                f"cannot copy {name} to {table}, since the mirror {owner!r} copies another table "
                "there. Give each source schema its own in schema_map"
            )

    async def _migrate(self, entry: Entry, event: Event, change: SchemaChange | None) -> None:
        """Give the copy the event's name and columns. With no `change`, go by their names."""
        old, new = entry.table, await self._describe(event)
        name, is_whole = TableName(event.schema, event.table), True
        self._records.remove(entry)
        if name != entry.source:
            await self._make_room(name, new)
        found = await self._writer.find(old)
        is_doubtful = entry.created and entry.state in (State.STALE, State.FORGOTTEN)
        if is_doubtful and found and found.has_rows and not found.is_marked:
            raise MirrorError(
                f"{old} must be loaded again, but it lacks the mirror's comment, so its rows may "
                f"be somebody else's. Empty or rename it, or COMMENT ON TABLE {old} IS '{MARK}'"
            )
        if table_key(old) != table_key(new) and await self._writer.find(new) is not None:
            raise MirrorError(
                f"the source has renamed {entry.source} to {name}, and the target's table {new} "
                "is in the way. Rename or drop that, and run the mirror again"
            )
        if found is None:
            warn(f"{old} has gone from the target, so the mirror creates and loads it again")
            await self._writer.create(new)
            entry.created, is_whole = True, False
        elif change is None:
            if old != new:
                is_whole = await self._writer.alter(old, new, _change_by_names(old, new))
                is_whole &= _suits(entry, event)
        else:
            is_whole = await self._writer.alter(old, new, change)
            if entry.state is State.LOADING:
                is_whole &= await self._writer.alter(entry.staging, entry.staging_for(new), change)
        entry.source, entry.oid, entry.table = name, table_oid(event), new
        self._records.put(entry)
        if not is_whole:
            await self.make_stale(entry)

    async def _depart(self, entry: Entry) -> None:
        await self.set_state(entry, State.FORGOTTEN)
        self._records.remove(entry)
        self._unexamined.discard(entry)
        if (found := await self._writer.find(entry.table)) is None:
            return
        if entry.created and found.is_marked:
            await self._writer.drop(entry.table)
        else:
            warn(
                f"{entry.source} has left the stream. The mirror did not create {entry.table}, "
                "so that keeps its rows, and changes no more"
            )


def warn(message: str) -> None:
    warnings.warn(message, MirrorWarning, stacklevel=2)


def _suits(entry: Entry, event: Event) -> bool:
    sent = {column.name: (column.type_oid, column.type_modifier) for column in event.columns}
    return sent == {field.name: field.declared for field in entry.table.fields}


def _can_follow(entry: Entry, event: Event, change: SchemaChange) -> bool:
    """Say whether the change, made to the copy's columns, gives the event's."""
    kept = set(entry.table.names).difference(change.dropped_columns)
    names = [change.renamed_columns.get(name, name) for name in kept]
    return sorted([*names, *change.added_columns]) == sorted(each.name for each in event.columns)


def _require_fixed(entry: Entry, event: Event) -> None:
    if entry.oid != table_oid(event):
        what = "has been replaced by another table"
    elif entry.source != (event.schema, event.table):
        what = f"has been renamed to {TableName(event.schema, event.table)}"
    elif not _suits(entry, event):
        was = ", ".join(f"{field.name} {field.type_name}" for field in entry.table.fields)
        now = ", ".join(f"{column.name} {column.type_name}" for column in event.columns)
        what = f"has changed its columns from ({was}) to ({now})"
    else:
        return
    raise MirrorError(
        f"{entry.source} {what}, and a mirror follows migrations only if its subscriber has "
        f"schema_changes=True. To load the tables as they are now, {START_OVER}"
    )


def _change_by_names(old: Table, new: Table) -> SchemaChange:
    was = {field.name: field.type for field in old.fields}
    return SchemaChange(
        dropped_columns=tuple(name for name in was if name not in new.names),
        added_columns=tuple(name for name in new.names if name not in was),
        retyped_columns=tuple(f.name for f in new.fields if was.get(f.name, f.type) != f.type),
    )
