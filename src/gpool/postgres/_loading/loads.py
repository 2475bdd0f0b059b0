"""What a stream remembers about its loads. It outlives any one link, and does no I/O.

A load that breaks is tried again at a later point in the log. From its first try until one is
complete, the tables that it has begun are *unfinished*: the consumer was told to forget their
rows, and may not have them all back.

Invariants:

- A change to an unfinished table is withheld, because the next try includes its effect.
- The slot is held where the load began until the consumer has done `SNAPSHOT_END`. If the
  stream closes before that, one that starts from the slot gets the withheld changes, and one
  that starts from a checkpoint loads the tables again.
- From its first try on, a load knows its tables by OID, so it follows them through a rename.

Loads are *requested* by the consumer, or *owed* because of a migration. The link's `Tracker`
knows which are owed. Between links, only the place from which to find that out again is kept.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import trio

from ..._api.errors import InvalidConfigError
from ..._api.instrument import LoadFinished, LoadStarted
from ..._util.observers import Observers
from ...cdc import Event, Op
from ...cdc._acks import AckTracker
from ...cdc._checkpoint import NO_HOLD, Hold
from .._catalog.publications import Published
from .._source.outage import Outage
from .._sql.names import TableName
from .._tracking.tracker import EVERY_TABLE, Tracker

# A checkpoint has room for this many OIDs. For a larger load it says "every table" instead.
_ROOM_IN_A_CHECKPOINT = 4
_EVERY_TABLE = (EVERY_TABLE,)


class Loads:
    def __init__(self, slot: str, acks: AckTracker, outage: Outage, observers: Observers) -> None:
        self.unfinished: set[int] = set()
        """The OIDs of the unfinished tables."""
        self.owed_from = 0
        """The LSN from which a new link must read to learn what is owed, or 0."""
        self.table: str | None = None
        self.rows = 0
        self.estimate: int | None = None
        self._slot = slot
        self._acks = acks
        self._outage = outage
        self._observers = observers
        # Requests that no try has taken up, each with the OID that its name was last known by.
        self._requested: dict[TableName, int | None] = {}
        self._taken_up: dict[int, TableName] = {}
        self._hold = NO_HOLD  # For requested loads alone.
        self._tracker: Tracker | None = None
        self._wanted: set[int] = set()
        self._tables_begun = 0
        self._total_rows = 0

    @property
    def is_due(self) -> bool:
        owed = self._tracker is not None and self._tracker.owed
        return bool(self._requested or self.is_awaited or owed)

    @property
    def is_awaited(self) -> bool:
        """Whether the consumer expects a `SNAPSHOT_END`, even if no table is left to load."""
        return bool(self._taken_up or self.unfinished)

    def follow(self, tracker: Tracker) -> None:
        self._tracker = tracker

    def owe_from(self, lsn: int) -> None:
        if lsn != self.owed_from:
            self.owed_from = lsn
            self._hold_slot()

    def _hold_slot(self) -> None:
        lsn = min(filter(None, [self._hold.lsn, self.owed_from]), default=0)
        self._acks.hold(self._hold._replace(lsn=lsn))

    def request(self, tables: dict[TableName, int | None]) -> None:
        self._requested |= tables

    def resume(self, hold: Hold, published: Published) -> None:
        """Take over the load that an earlier stream was in when it gave out a checkpoint."""
        self.unfinished.update(
            published.names.values() if hold.tables == _EVERY_TABLE else hold.tables
        )
        self._hold = hold if self.unfinished else NO_HOLD
        self._hold_slot()

    def take_up(self, published: Published) -> set[int]:
        """Return the OIDs of the tables that the next try must read."""
        for name, last_known in self._requested.items():
            found = published.find(name)
            if (oid := published.names[found] if found else last_known) is None:
                raise InvalidConfigError(
                    f"cannot load {name}: it is not published. Check its name, or call "
                    "add_tables() first"
                )
            self._taken_up[oid] = name
        self._requested.clear()
        self._wanted = {*self._taken_up, *self.unfinished}
        if self._tracker is not None:
            self._wanted.update(self._tracker.owed)
            if EVERY_TABLE in self._wanted:
                self._wanted.update(published.names.values())
        return self._wanted

    def check_found(self, found: set[int]) -> None:
        for oid, name in self._taken_up.items():
            if oid not in found and self._tracker is None:  # Otherwise an event says so.
                raise InvalidConfigError(f"cannot load {name}: it is no longer in the publication")

    @contextmanager
    def trying(self, tables: Iterable[TableName]) -> Iterator[None]:
        """Surround the reading of one snapshot."""
        names, started, failure = tuple(map(str, tables)), trio.current_time(), None
        self._tables_begun = self._total_rows = 0
        self._observers.tell("load_started", LoadStarted(slot_name=self._slot, tables=names))
        try:
            yield
        except BaseException as error:
            failure = error
            self._outage.load_broke(self._tables_begun, self.rows)
            raise
        finally:
            self.table, self.rows, self.estimate = None, 0, None
            record = LoadFinished(
                slot_name=self._slot,
                tables=names,
                rows=self._total_rows,
                duration=trio.current_time() - started,
                error=failure,
            )
            self._observers.tell("load_finished", record)

    def table_begun(self, table: TableName, oid: int, estimate: int) -> None:
        if self._taken_up and not self._tables_begun:
            tables = (*{*self._taken_up, *self._hold.tables},)
            if len(tables) > _ROOM_IN_A_CHECKPOINT or self._hold.tables == _EVERY_TABLE:
                tables = _EVERY_TABLE
            self._hold = Hold(self._hold.lsn or self._acks.latest[0], tables)
            self._hold_slot()
        self.unfinished.add(oid)
        self._tables_begun += 1
        self.table, self.rows, self.estimate = str(table), 0, estimate

    def rows_read(self, count: int) -> None:
        self.rows += count
        self._total_rows += count

    def completed(self, begun: int) -> None:
        """Call this just before `SNAPSHOT_END`, with where the log ended as the try began."""
        self.unfinished.clear()
        self._taken_up.clear()
        self._hold = NO_HOLD
        if self._tracker is not None:
            self._tracker.settle(self._wanted, begun)
            self.owed_from = self._tracker.hold
        self._hold_slot()
        self._outage.load_completed()

    def between_tries(self, events: list[Event]) -> list[Event]:
        """Return what to deliver of the changes that lie between a broken load and its next try.

        They join the load's transaction, because a consumer that committed at their end would
        commit half a table.
        """
        events = [
            event
            for event in events
            if event._subject.oid not in self.unfinished or event.op is Op.SCHEMA
        ]
        for event in events:
            event.ends_transaction = False
        return events
