"""Which table's turn it is, among the loads in chunks. There is no I/O here.

A table begins as soon as it can, because its changes may be withheld until then. Chunks go by
turns to the smallest table, so that it need not wait for a large one, and to the table that has
waited longest, so that a small one which keeps starting over cannot starve the others.
"""

from collections.abc import Container
from dataclasses import dataclass

from .._catalog.activity import Writers
from .._catalog.unlocked import Description
from .ledger import Ledger
from .progress import Tally
from .steps import Kind
from .table_load import TableLoad

# Each watermark has a bookmark for every table that has begun, so their number is limited.
MOST_BEGUN = 100


@dataclass
class Visit:
    """What the loader has found out about one table. It lasts until the table is wanted anew."""

    load: TableLoad
    reasons: int
    writers: Writers | None = None
    """Those that were open when the table was first looked at, and still are."""
    rest_until: float = 0.0
    rests_for: str = ""
    description: Description | None = None
    announced: Description | None = None
    """The description that was last found to agree with what the consumer has been told."""
    estimate: int | None = None
    limit: int = 0
    """How many rows to ask for, as far as their width goes. 0 if that is not known."""
    last_turn: int = 0
    read_keys_last: bool = False
    tally: Tally | None = None

    @property
    def has_no_key(self) -> bool:
        return self.description is not None and self.description.key is None


class Schedule:
    def __init__(self, ledger: Ledger) -> None:
        self.visits: dict[int, Visit] = {}
        self._ledger = ledger
        self._turns = 0
        self._just_begun: set[int] = set()

    def visit(self, oid: int) -> Visit:
        if oid not in self.visits:
            load = self._ledger.tables[oid]
            self.visits[oid] = Visit(load, load.reasons)
        return self.visits[oid]

    def drop_outdated(self) -> list[Visit]:
        tables = self._ledger.tables
        outdated = [
            oid
            for oid, visit in self.visits.items()
            if tables.get(oid) is not visit.load or visit.load.reasons != visit.reasons
        ]
        return [self.visits.pop(oid) for oid in outdated]

    def blocked(self, now: float) -> set[int]:
        return {oid for oid, each in self.visits.items() if each.writers or each.rest_until > now}

    def choose(self, blocked: Container[int]) -> tuple[Kind, int] | None:
        ready = {oid: load for oid, load in self._ledger.tables.items() if oid not in blocked}
        begun = [oid for oid, load in ready.items() if not load.must_begin]
        for oid in begun:
            if (chunks := ready[oid].chunks) is not None and chunks.is_whole:
                return Kind.FINISH, oid
        waiting = [oid for oid, load in ready.items() if load.must_begin]
        for oid in waiting if len(begun) < MOST_BEGUN else ():
            # A table with no key goes last, since its load will hold everything else up.
            if not (self.visit(oid).has_no_key or (begun and oid in self._just_begun)):
                return Kind.BEGIN, oid
        if begun:
            return Kind.CHUNK, self._next_to_read(begun)
        return (Kind.BEGIN, waiting[0]) if waiting else None

    def _next_to_read(self, begun: list[int]) -> int:
        if self._turns % 2 == 0:
            return min(begun, key=lambda oid: self.visit(oid).estimate or 0)
        # The ledger is in order of arrival. Later tables that have had no turn yet are left out,
        # so that few are half read at once.
        under_way = [begun[0], *(oid for oid in begun if self._is_half_read(oid))]
        return min(under_way, key=lambda oid: self.visit(oid).last_turn)

    def _is_half_read(self, oid: int) -> bool:
        chunks = self._ledger.tables[oid].chunks
        return bool(self.visit(oid).last_turn or (chunks and chunks.missing))

    def note_turn(self, kind: Kind, oid: int) -> None:
        if kind is Kind.CHUNK:
            self._turns += 1
            self._just_begun.clear()
            self.visit(oid).last_turn = self._turns
        elif kind is Kind.BEGIN:
            self._just_begun.add(oid)
