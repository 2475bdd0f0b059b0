"""What a mirror says about itself."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from ..cdc import StreamStatistics
from ..postgres._sql.names import TableName
from ._records import Entry, Records, State, table_key
from ._table import Table

TableState = Literal["live", "waiting", "loading", "verifying"]


@dataclass(frozen=True, slots=True, kw_only=True)
class TableStatistics:
    """One table of a mirror, under its name at the source."""

    schema: str
    table: str
    state: TableState
    """`"live"`, `"waiting"` for a load, `"loading"`, or `"verifying"`. While it waits or loads,
    the copy has its last whole contents, or none."""
    loaded_rows: int = 0
    """Rows stored so far by the load or the verification that is under way."""
    estimated_rows: int | None = None
    """The planner's estimate, for the table that is being read."""


@dataclass(frozen=True, slots=True, kw_only=True)
class MirrorStatistics:
    """A mirror at one moment. Its counts are of what this run has committed."""

    lag: float
    """Seconds since the source committed the oldest change that is read and not in the copy."""
    changes: int
    """Inserts, updates and deletes."""
    loaded_rows: int
    commits: int
    """Transactions of the target."""
    restarts: int
    """How often the run has had to go back to its checkpoint, after an outage."""
    waiting_for: str | None
    """What keeps the mirror or one of its loads from going on, if anything does."""
    tables: tuple[TableStatistics, ...]


class _Known(NamedTuple):
    table: Table
    statistics: TableStatistics
    membership: tuple[int, int]


class Progress:
    """What the handle knows of a run. It is told only of what readers of the copy can see."""

    def __init__(self) -> None:
        self.waiting_for: str | None = None
        self.requested: set[int] = set()
        """The OIDs of tables whose loads the mirror has asked of this stream, and not yet seen."""
        self.requests = 0
        self.wants_look = False
        """Whether the handle has seen the publication differ from the copy's tables."""
        self._counts = Counter[str]()
        self._tables: dict[str, _Known] = {}  # Under their records' keys.

    @property
    def tables(self) -> list[Table]:
        return [each.table for each in self._tables.values()]

    @property
    def memberships(self) -> dict[int, int]:
        return dict(each.membership for each in self._tables.values())

    def started(self, records: Records) -> None:
        self.waiting_for = None
        self._tables = {table_key(e.table): _know(e) for e in records}

    def restarted(self, error: Exception) -> None:
        self._counts["restarts"] += 1
        self.waiting_for = f"the end of an outage: {error}"
        self.requested.clear()

    def loads_requested(self, oids: Iterable[int]) -> None:
        self.requested.update(oids)
        self.requests += 1

    def load_begun(self, oid: int) -> None:
        self.requested.discard(oid)

    def committed(self, changed: Mapping[str, Entry | None], counts: Counter[str]) -> None:
        self._counts.update(counts, commits=1)
        for key, entry in changed.items():
            if entry is None:
                self._tables.pop(key, None)
            else:
                self._tables[key] = _know(entry)

    def statistics(self, stream: StreamStatistics | None) -> MirrorStatistics:
        tables = {str(TableName(s.schema, s.table)): s for _, s, _ in self._tables.values()}
        if stream is not None:
            # The stream is ahead of the copy, and knows of loads that the mirror has yet to see.
            for name in filter(None, [*stream.waiting_tables, stream.loading_table]):
                schema, table = TableName.parse(name)
                known = TableStatistics(schema=schema or "", table=table, state="waiting")
                if tables.setdefault(name, known).state == "live":
                    tables[name] = known
            if (name := stream.loading_table or "") in tables:
                tables[name] = replace(tables[name], estimated_rows=stream.estimated_rows)
        return MirrorStatistics(
            lag=0.0 if stream is None else stream.lag,
            changes=self._counts["changes"],
            loaded_rows=self._counts["loaded_rows"],
            commits=self._counts["commits"],
            restarts=self._counts["restarts"],
            waiting_for=self.waiting_for or (stream.load_waits_for if stream else None),
            tables=tuple(tables[name] for name in sorted(tables)),
        )


def _know(entry: Entry) -> _Known:
    return _Known(entry.table, _describe(entry), (entry.oid, entry.membership))


def _describe(entry: Entry) -> TableStatistics:
    state: TableState = "live" if entry.state is State.LIVE else "waiting"
    if entry.state is State.LOADING:
        state = "verifying" if entry.is_checking else "loading"
    schema, table = entry.source
    return TableStatistics(
        schema=schema or "", table=table, state=state, loaded_rows=entry.loaded_rows
    )
