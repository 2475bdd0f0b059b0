"""Turns one stream's events into transactions of the target.

Invariants:

- A commit comes only between two source transactions, and stores the checkpoint of that place.
- The first event after the last commit stays undone until the next commit. So the slot never
  passes the stored checkpoint, although a large transaction's other events are let go.
- Row changes wait in folds, for a batch or two. All folds are written before any other event.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple, cast

import trio

from ..cdc import Event, Op
from ..cdc._event import RawRows, load_withheld, rows_of, subject_of
from ..cdc._stream import BufferedStream
from ._changes import Changes, Fold, KeyedFold, Row, WholeRowFold
from ._checks import Checks
from ._records import Entry, Records, State
from ._source import Source
from ._statistics import Progress
from ._table import Table
from ._tables import Tables, warn
from ._target import Difference, Drift, Writer

_ROW_OPS = frozenset([Op.INSERT, Op.UPDATE, Op.DELETE])
# Other events than these may each create or drop a table, and a transaction has room for only so
# many locks. So where it can, the mirror commits after this many.
_MOST_OTHERS = 50
# A mirror with nothing to do looks at its publication, and commits, this often.
_LOOK_PERIOD = 10.0


class _Route(NamedTuple):
    """Where the row events of one table go."""

    subject: object  # Kept so that its id is not used again.
    entry: Entry | None
    width: int
    needs_old_row: bool
    adders: list[Callable[[Row | None, Row | None, bool], None]]


class _Pending(NamedTuple):
    """The changes that wait to be written to a copy or to its staging table."""

    entry: Entry
    key: tuple[str, ...]
    fold: Fold


class Applier:
    def __init__(
        self,
        stream: BufferedStream,
        writer: Writer,
        source: Source,
        records: Records,
        checks: Checks,
        progress: Progress,
    ) -> None:
        self._stream = stream
        self._writer = writer
        self._records = records
        self._checks = checks
        self._progress = progress
        self._tables = Tables(records, writer, source)
        self._routes: dict[int, _Route] = {}
        self._folds: dict[Table, _Pending] = {}
        self._held: Event | None = None
        self._next_look = trio.current_time() + _LOOK_PERIOD
        # A first load may announce its tables before it has a slot. A checkpoint from then would
        # make the next run take the slot for lost.
        self._has_slot = records.checkpoint is not None
        self._counts = Counter[str]()  # What the next commit will add to the statistics.

    async def begin(self) -> None:
        self._progress.started(self._records)
        await self._tables.begin()
        await self._apply_group([])

    async def apply(self, events: list[Event]) -> None:
        """Commit every source transaction that ends among `events`, and begin the next."""
        is_quiet = all(event.op is Op.HEARTBEAT for event in events)
        is_due = is_quiet and trio.current_time() >= self._next_look
        is_wanted = self._progress.wants_look
        if self._held is None and (is_due or is_wanted):
            self._next_look = trio.current_time() + _LOOK_PERIOD
            self._progress.requested -= await self._tables.look(may_depart=True)
            await self._apply_group([])
            if is_wanted:
                self._progress.wants_look = False
        start = others = 0
        for end, event in enumerate(events, 1):
            others += event.op not in _ROW_OPS
            if others >= _MOST_OTHERS and self._can_commit_after(event):
                await self._apply_group(events[start:end])
                start, others = end, 0
        if start < len(events):
            await self._apply_group(events[start:])

    def _can_commit_after(self, event: Event) -> bool:
        """A load by one snapshot is one transaction of the stream, but none of the source's.

        It must not be one of the target's. If both are in one cluster, a second try at the load
        would wait for that transaction to end. Nor need a first load's list of tables be one.
        """
        is_load = event.op in (Op.SNAPSHOT, Op.READ) and not event.load_key
        is_list = event.op is Op.SCHEMA and event.xid is None and not self._has_slot
        return event.ends_transaction or is_load or is_list

    async def _apply_group(self, events: list[Event]) -> None:
        cut = len(events)
        while cut and not self._can_commit_after(events[cut - 1]):
            cut -= 1
        # With no events, a commit is how an idle mirror learns that it has lost its target.
        if cut or not (events or self._held):
            await self._apply_all(events[:cut])
            await self._commit(events[cut - 1] if cut else None)
        await self._apply_all(events[cut:])
        if not cut:
            await self._write_folds()
        self._ask_for_loads()
        if cut and self._held is not None:
            self._stream.ack(self._held)
            self._held = None
        if self._held is None and cut < len(events):
            self._held = events[cut]
        held, ack = self._held, self._stream.ack
        for event in events:
            if event is not held:
                ack(event)

    def entry_of(self, drift: Drift) -> Entry:
        return next(e for e in self._records if drift.table in (e.table, e.staging))

    async def _commit(self, last: Event | None) -> None:
        await self._write_folds()
        await self._tables.warn_of_generated_columns()
        if last is not None and self._has_slot:
            self._records.checkpoint = last.checkpoint
        changed = self._records.changed
        await self._writer.commit(self._records.take_changes())
        self._progress.committed(changed, self._counts)
        self._counts.clear()

    def _ask_for_loads(self) -> None:
        if wanted := self._tables.wanted - self._progress.requested:
            self._stream.request_loads(wanted)
            self._progress.loads_requested(wanted)
        self._tables.wanted.clear()

    async def _apply_all(self, events: list[Event]) -> None:
        routes, insert, others = self._routes, Op.INSERT, 0
        for event in events:
            if (op := event.op) not in _ROW_OPS:
                others += 1
                await self._apply_other(event)
                continue
            # These are read without the copies that `before` and `after` would make.
            subject, (old, new) = subject_of(event), rows_of(event)
            route = routes.get(id(subject)) or await self._route(event, subject)
            _, _, width, needs_old_row, adders = route
            if op is insert and len(new) < width:  # type: ignore[arg-type]
                await self._insert_part(event, route)
                continue
            if needs_old_row and op is not insert and len(old or ()) < width:
                await self._lack_old_row(route)
                continue
            for add in adders:
                add(old, new, op is insert)
        self._counts["changes"] += len(events) - others

    async def _route(self, event: Event, subject: object) -> _Route:
        key = tuple(column.name for column in event.columns if column.is_key)
        key = key if len(key) < len(event.columns) else ()
        keys, needs_old_row = {}, False
        if (entry := await self._tables.entry_for_rows(event)) is not None:
            if _takes_changes(entry):
                keys[entry.table] = key
                needs_old_row = not key and len(entry.table.primary_key) < len(event.columns)
            if entry.state is State.LOADING and event.load_key:
                keys[entry.staging] = event.load_key
            # Without `schema_changes`, the replica identity can change with no event to say so.
            if any(self._folds[t].key != key for t, key in keys.items() if t in self._folds):
                await self._write_folds()
            for table, key in keys.items():
                fold = KeyedFold(key) if key else WholeRowFold(table.names)
                self._folds.setdefault(table, _Pending(entry, key, fold))
        adders = [self._folds[table].fold.add for table in keys]
        route = _Route(subject, entry, len(event.columns), needs_old_row, [*adders])
        self._routes[id(subject)] = route
        return route

    async def _lack_old_row(self, route: _Route) -> None:
        assert route.entry is not None
        warn(
            f"a change to {route.entry.source} came without its old row, so the mirror loads the "
            "table again. Give each of its partitions REPLICA IDENTITY FULL, as the table has"
        )
        await self._write_folds()
        await self._tables.make_stale(route.entry)

    async def _insert_part(self, event: Event, route: _Route) -> None:
        """A row filter has made an update into an insert, which lacks its large values."""
        entry, adders = route.entry, route.adders
        if entry is not None and _takes_changes(entry):
            await self._write_folds()
            await self._tables.make_stale(entry)
        else:  # In a load, the whole row follows.
            row = dict.fromkeys(column.name for column in event.columns) | (event.after or {})
            for add in adders:
                add(None, row, True)

    async def _write_folds(self) -> None:
        folds, self._folds = self._folds, {}
        self._routes.clear()
        for table, (entry, key, fold) in folds.items():
            changes = fold.changes()
            if not table.is_staging:
                if changes.deleted or changes.updated or changes.inserted:
                    await self._writer.write(table, changes)
            elif entry.state is State.LOADING:  # Otherwise the staging table has been dropped.
                await self._writer.write(table, replace(changes, inserted=[]))
                if changes.inserted:  # In a load, an insert replaces any row with its key.
                    await self._writer.write(table, Changes.replacing(key, changes.inserted))

    async def _apply_other(self, event: Event) -> None:
        if event.op in (Op.HEARTBEAT, Op.MESSAGE):
            return
        await self._write_folds()
        self._has_slot |= event.op in (Op.SNAPSHOT, Op.SNAPSHOT_END)
        if event.change is not None:
            await self._tables.follow(event, event.change)
            if event.change.previous is not None:
                self._checks.note_rename(event.change.previous, (event.schema, event.table))
        elif event.op is Op.SNAPSHOT:
            await self._begin_load(event)
        elif event.op is Op.SNAPSHOT_END:
            await self._tables.end_of_loads()
        elif (entry := await self._tables.entry_for_rows(event)) is None:
            pass
        elif event.op is Op.TRUNCATE:
            if _takes_changes(entry):
                await self._writer.clear(entry.table)
            if entry.state is State.LOADING:
                await self._writer.clear(entry.staging)
        elif entry.state is not State.LOADING:
            pass  # The mirror has given this load up, and asked for another.
        elif event.op is Op.LOADED:
            await self._end_load(entry, event)
        else:
            rows = cast(RawRows, event)
            await self._writer.load_rows(entry.staging, event.load_key, rows.text)
            entry.loaded_rows += rows.count
            self._records.put(entry)
            self._counts["loaded_rows"] += rows.count

    def _is_check(self, entry: Entry, event: Event) -> bool:
        can_compare = _takes_changes(entry) and not load_withheld(event)
        return can_compare and self._checks.is_check(entry.oid, entry.source)

    async def _begin_load(self, event: Event) -> None:
        entry = await self._tables.entry_for_load(event)
        is_check = self._is_check(entry, event)
        await self._tables.set_state(entry, State.LOADING)
        entry.is_checking = is_check
        self._tables.wanted.discard(entry.oid)
        self._progress.load_begun(entry.oid)

    async def _end_load(self, entry: Entry, event: Event) -> None:
        found = None
        if self._is_check(entry, event):
            found = await self._compare(entry, event.load_key)
        else:
            await self._writer.change_over(entry.table, entry.staging, event.load_key)
        await self._tables.set_state(entry, State.LIVE)
        self._checks.load_ended(entry.oid, entry.source, found)

    async def _compare(self, entry: Entry, load_key: tuple[str, ...]) -> list[Difference]:
        table = entry.table
        key = load_key or table.identity or table.primary_key or table.names
        return [
            Difference(
                schema=entry.source.schema or "",
                table=entry.source.name,
                kind=kind,
                count=count,
                keys=tuple(dict(zip(key, values, strict=True)) for values in keys),
            )
            for kind, count, keys in await self._writer.compare(table, entry.staging, key)
        ]


def _takes_changes(entry: Entry) -> bool:
    return entry.state is State.LIVE or entry.is_checking
