"""The one record of a stream's loads: which tables are wanted, why, and where the slot must stay.

The ledger outlives any one link, and does no I/O. A table can be wanted for three reasons:

    requested    The consumer asked for it.
    owed         A migration changed its rows without events.
    unfinished   A load told the consumer to forget its rows, and then broke off.

                 request, owe               begun                 completed
    (not here) ---------------> waiting -----------> unfinished -----------> (not here)
                                   |                   |    ^
          forget (owed tables only) +--> (not here)     +----+ the next attempt

The row events of an owed or unfinished table are *withheld*. The consumer could not apply them,
and the load will include their effect. That is safe only if the load is sure to happen, even when
the process dies. So the ledger *holds* the slot: it does not let the slot advance past the place
from which the next run can learn that the load is due.

Invariants:

- While a table is owed, the hold is at or before the migration that made it so. What is owed is
  stored nowhere else. Each new link starts at the hold, and reads the migration again.
- While a requested table is unfinished, the hold is at or before the start of its load, and names
  the table. A stream that starts from the slot then gets the withheld changes, and one that starts
  from a checkpoint loads the table again.
- Tables are known by OID, so a load follows its table through a rename.
"""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass

from ..._api.errors import InvalidConfigError
from ...cdc import Event, Op
from ...cdc._checkpoint import NO_HOLD, Hold
from ...cdc._event import table_oid
from .._catalog.publications import Published
from .._sql.names import TableName
from .._tracking.tracker import EVERY_TABLE

# A checkpoint has room for this many OIDs. For a larger load it says "every table" instead.
_ROOM_IN_A_CHECKPOINT = 4


@dataclass(slots=True)
class TableLoad:
    """Why one table is wanted."""

    requested_as: TableName | None = None
    owed_at: int = 0
    """The commit of the first migration that calls for this load, or 0."""
    unfinished: bool = False

    @property
    def is_withheld(self) -> bool:
        return bool(self.owed_at or self.unfinished)


class Ledger:
    def __init__(self, set_hold: Callable[[Hold], None]) -> None:
        self.tables: dict[int, TableLoad] = {}
        """The wanted tables. `EVERY_TABLE` stands for all that are published."""
        self.replay_from = 0
        """The LSN from which a new link must read to learn what is owed, or 0."""
        self.is_broken = False
        """Whether a load has begun to deliver a transaction, and has not ended it."""
        self._set_hold = set_hold
        # Requests that have not been looked up, each with the OID that its name last stood for.
        self._names: dict[TableName, int | None] = {}
        self._request_hold = NO_HOLD
        # The first and last commits that may have stragglers. `Tracker` explains the word.
        self._stragglers: tuple[int, int] | None = None

    @property
    def is_due(self) -> bool:
        return bool(self._names or self.tables or self._stragglers)

    @property
    def is_awaited(self) -> bool:
        """Whether the consumer expects a `SNAPSHOT_END`, even if no table is left to load."""
        return any(load.requested_as or load.unfinished for load in self.tables.values())

    # What the consumer asks for.

    def request(self, tables: dict[TableName, int | None]) -> None:
        self._names |= tables

    def resume(self, hold: Hold, replay_from: int) -> None:
        """Take over from an earlier stream, whose checkpoint has this hold."""
        for oid in hold.tables:
            self._entry(oid).unfinished = self.is_broken = True
        self._request_hold = hold if hold.tables else NO_HOLD
        self.replay_from = replay_from
        self._hold_slot()

    # What the log says.

    def rewind(self) -> None:
        """Forget what was learnt from the log, because a new link is about to read it again."""
        self._stragglers = None
        for oid in list(self.tables):
            self.forget(oid)

    def owe(self, oid: int, lsn: int) -> None:
        load = self._entry(oid)
        load.owed_at = load.owed_at or lsn
        self._replay(lsn)

    def forget(self, oid: int) -> None:
        """Owe nothing for a table that has left the publication."""
        if (load := self.tables.get(oid)) is not None:
            load.owed_at = 0
            if load == TableLoad():
                del self.tables[oid]

    def expect_stragglers(self, lsn: int) -> None:
        self._stragglers = self._stragglers[0] if self._stragglers else lsn, lsn
        self._replay(lsn)

    def screen(self, event: Event) -> Event | None:
        """Return a table's event as the consumer should have it, or `None` to withhold it."""
        if event.op is not Op.SCHEMA:
            for oid in (table_oid(event), EVERY_TABLE):
                if (load := self.tables.get(oid)) is not None and load.is_withheld:
                    return None
        return event

    def settle(self) -> None:
        """Let the hold move up to what is still owed.

        Call this only between transactions, and when all events so far are in the buffer. Until
        then, some of them may depend on a migration that no longer calls for anything.
        """
        owed = [load.owed_at for load in self.tables.values() if load.owed_at]
        self.replay_from = min([*owed, *(self._stragglers or ())], default=0)
        self._hold_slot()

    # What the loader does.

    def look_up(self, published: Published) -> set[int]:
        """Find the tables that were requested by name, and return the OIDs of all to be read."""
        for name, last_known in self._names.items():
            found = published.find(name)
            if (oid := published.names[found] if found else last_known) is None:
                raise InvalidConfigError(
                    f"cannot load {name}: it is not published. Check its name, or call "
                    "add_tables() first"
                )
            self._entry(oid).requested_as = name
        self._names.clear()
        everything = published.names.values() if EVERY_TABLE in self.tables else ()
        return {*self.tables, *everything}

    def require(self, found: Collection[int]) -> None:
        """Raise if a requested table is not among those that the loader has found."""
        for oid, load in self.tables.items():
            if load.requested_as and oid not in found:
                raise InvalidConfigError(
                    f"cannot load {load.requested_as}: it is no longer in the publication"
                )

    def begun(self, oid: int, lsn: int) -> None:
        """Note that a table's `SNAPSHOT` is the next event, and that the stream is at `lsn`."""
        self._entry(oid).unfinished = self.is_broken = True
        named = set(self._request_hold.tables)
        if not named.isdisjoint([oid, EVERY_TABLE]):
            return
        if requested := {each for each, load in self.tables.items() if load.requested_as}:
            if len(named := named | requested) > _ROOM_IN_A_CHECKPOINT:
                named = {EVERY_TABLE}
            self._request_hold = Hold(self._request_hold.lsn or lsn, tuple(named))
            self._hold_slot()

    def completed(self, oids: Iterable[int], asked_at: int) -> None:
        """Note that the next event ends a load of these tables.

        The log ended at `asked_at` before the load asked for its snapshot. A snapshot waits for
        the transactions that are open, so no straggler of an earlier commit is left.
        """
        for oid in oids:
            self.tables.pop(oid, None)
        if self._stragglers and self._stragglers[1] < asked_at:
            self._stragglers = None
        self._request_hold, self.is_broken = NO_HOLD, False
        self.settle()

    def _entry(self, oid: int) -> TableLoad:
        return self.tables.setdefault(oid, TableLoad())

    def _replay(self, lsn: int) -> None:
        if not self.replay_from:
            self.replay_from = lsn
            self._hold_slot()

    def _hold_slot(self) -> None:
        lsn = min(filter(None, [self._request_hold.lsn, self.replay_from]), default=0)
        self._set_hold(self._request_hold._replace(lsn=lsn))
