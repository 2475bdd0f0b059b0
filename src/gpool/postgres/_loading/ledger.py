"""The one record of a stream's loads: which tables are wanted, why, and how far each has come.

The ledger outlives any one link, and does no I/O. A table can be wanted for three reasons:

    requested    The consumer asked for it.
    owed         A migration changed its rows without events.
    unfinished   A load told the consumer to forget its rows, and then broke off.

                 request, owe             begun                    completed
    (not here) ---------------> waiting -------> unfinished ------------------> (not here)
                                 |   ^                                              ^
                           BEGIN |   | request, owe                                 |
                                 v   |                                 FINISH       |
                               in chunks -------------------------------------------+

The upper path is a load by one snapshot. The lower is a load in chunks, which `steps.py` drives.

The row events of an owed or unfinished table are *withheld*. The consumer could not apply them,
and the load will include their effect. That is safe only if the load is sure to happen, even when
the process dies. So the ledger *holds* the slot: it does not let the slot advance past the place
from which the next run can learn that the load is due. `hold.py` has the rules for that place.

Invariants:

- An event is withheld only for a reason that the log, or the hold in a checkpoint, also shows.
- A new link is like a new run. The ledger forgets what the log told it, and reads that again.
- Tables are known by OID, so a load follows its table through a rename.
"""

import math
import secrets
from collections.abc import Callable, Collection, Iterable

from ..._api.errors import InvalidConfigError
from ...cdc import DecodeError, Event, Op
from ...cdc._checkpoint import Hold
from ...cdc._event import table_oid
from .._catalog.publications import Published
from .._sql.names import TableName
from .._tracking.tracker import EVERY_TABLE
from .chunk import Text
from .chunked_load import ChunkedLoad
from .hold import SlotHold, watermark_in
from .table_load import TableLoad
from .watermark import Bookmark, Watermark, header


class Ledger:
    def __init__(self, slot: str, set_hold: Callable[[Hold], None], *, incremental: bool) -> None:
        self.slot = slot
        self.run = secrets.token_hex(8)
        self.tables: dict[int, TableLoad] = {}
        """The wanted tables. `EVERY_TABLE` stands for all that are published."""
        self.is_awaited = False
        """Whether the consumer expects a `SNAPSHOT_END`, even if no table is left to load."""
        self.is_broken = False
        """Whether a load by one snapshot has begun its transaction, and has not ended it."""
        self.is_unrecorded = False
        """Whether a table has been loaded since the last watermark."""
        self.version = 0
        """Goes up with each change that a watermark which is on its way would lack."""
        self.stragglers: tuple[int, int] | None = None
        """The first and last commits that may have stragglers. `Tracker` explains the word."""
        self.migration_xids: set[int] = set()
        """Migrations that were streamed, and that a read may not see yet."""
        self._incremental = incremental
        self._hold = SlotHold(set_hold)
        # Requests that have not been looked up, each with the OID that its name last stood for.
        self._names: dict[TableName, int | None] = {}
        self._handed_over: int | None = None
        self._expected: bytes | None = None
        self._watermarks = 0
        self._last_migration = 0, -1  # Its transaction and its commit.
        self._settled = -1  # The version at which the hold was last worked out.
        self._link_start = self._consumer_at = self._log_end = 0

    @property
    def replay_from(self) -> int:
        return self._hold.replay_from

    @property
    def last_watermark(self) -> int:
        return self._hold.last_watermark

    @property
    def requested_names(self) -> Collection[TableName]:
        return self._names.keys()

    @property
    def has_tables(self) -> bool:
        return bool(self._names or self.tables)

    @property
    def is_due(self) -> bool:
        return bool(self.has_tables or self.is_awaited or self.stragglers or self.is_unrecorded)

    @property
    def snapshot_is_due(self) -> bool:
        return self._handed_over is not None if self._incremental else self.is_due

    # What the consumer asks for.

    def request(self, tables: dict[TableName, int | None]) -> None:
        self._names |= tables
        self.version += 1

    def request_by_oid(self, oids: Iterable[int]) -> None:
        for oid in oids:
            self._entry(oid).request()

    def resume(self, stored: Hold, replay_from: int) -> None:
        """Take over from an earlier stream, whose checkpoint has this hold."""
        for oid in () if watermark_in(stored) else stored.tables:
            load = self._entry(oid)
            load.unfinished = load.was_withheld = self.is_awaited = True
            self.is_broken = not self._incremental
        self._hold.resume(stored, replay_from)

    # What the log says.

    def rewind(self, start: int, consumer_at: int, log_end: int) -> None:
        """Forget what was learnt from the log, which a new link is about to read from `start`."""
        self._link_start, self._consumer_at, self._log_end = start, consumer_at, log_end
        self.stragglers = self._expected = None
        self._hold.rewind()
        self.version += 1
        for oid in list(self.tables):
            self.forget(oid)

    def give_up_replay(self) -> None:
        self._hold.move_to(0)

    def owe(self, oid: int, lsn: int) -> None:
        lsn = max(lsn, self._link_start)
        self._entry(oid).owe(lsn, lsn)
        if self._last_migration[1] == lsn:
            self.note_migration(*self._last_migration)
        self._replay(lsn)

    def forget(self, oid: int) -> None:
        """Forget what the log has said of a table, as when it has left the publication."""
        if (load := self.tables.get(oid)) is not None:
            load.forget_the_log()
            load.reasons += 1
            if not load.is_wanted:
                self.remove(oid)

    def expect_stragglers(self, lsn: int) -> None:
        self.stragglers = self.stragglers[0] if self.stragglers else lsn, lsn
        self._replay(lsn)

    def note_migration(self, xid: int, lsn: int) -> None:
        self._last_migration = xid, lsn
        if self._incremental and self.tables:
            self.migration_xids.add(xid)

    def keep_unseen(self, unseen: Callable[[Iterable[int]], set[int]]) -> None:
        """Forget the transactions that every read from now on will see."""
        self.migration_xids = unseen(self.migration_xids)
        for load in self.tables.values():
            if load.xids:
                load.xids = unseen(load.xids)

    def screen(
        self,
        event: Event,
        lsn: int,
        xid: int,
        as_text: Callable[[Event], tuple[Text | None, Text | None]],
    ) -> bool:
        """Take note of a table's event, and say whether it is to be delivered."""
        oid, everything = table_oid(event), self.tables.get(EVERY_TABLE)
        if event.op is Op.SCHEMA:
            self._screen_migration(event, lsn)
            return True
        if everything is not None and self._incremental and oid not in self.tables:
            self.owe(oid, lsn)  # The table may be too new to be in the loader's list.
        if (load := self.tables.get(oid)) is None:
            return everything is None
        if self._incremental:
            load.note_xid(xid)
        if (chunks := load.chunks) is not None:
            was_spoilt = chunks.is_spoilt
            if chunks.stamp(event):
                chunks.note_change(event, *as_text(event), lsn)
            elif not load.is_withheld:
                self.owe(oid, lsn)
            if chunks.is_spoilt and not was_spoilt:
                load.reasons += 1
                self.version += 1
                self._hold.drop_candidates()  # A replay from one might not find that out again.
        is_delivered = everything is None and not load.is_withheld
        load.was_withheld |= not is_delivered
        return is_delivered

    def _screen_migration(self, event: Event, lsn: int) -> None:
        if (load := self.tables.get(oid := table_oid(event))) is not None:
            load.migrations += 1
            self.version += 1
            chunks = load.chunks
            if chunks is not None and not (chunks.note_migration(event) and chunks.stamp(event)):
                self.owe(oid, lsn)

    def watermark(self, content: bytes, lsn: int) -> bool:
        """Take note of a watermark. Return True if it belongs to the step that is under way."""
        if content == self._expected:
            return True
        is_parked = lsn == self._link_start
        was_delivered = lsn == self.last_watermark and lsn < self._consumer_at
        if lsn >= self._log_end or not content.startswith(header(self.slot)):
            return False  # No earlier run can have delivered it.
        if (found := Watermark.decode(content, self.slot)) is None:
            if was_delivered:
                raise DecodeError("a later version of gpool has left a load unfinished: upgrade it")
        elif was_delivered or (is_parked and found.begins is None):
            self._adopt(found, lsn)
        elif found.begins is not None:
            self._obey(found, found.begins, lsn)
        return False

    def _obey(self, found: Watermark, begins: int, lsn: int) -> None:
        """Want the tables of a load that may have begun here. Its bookmarks are not trusted."""
        for oid in (begins, *found.withheld):
            self.owe(oid, lsn)
        for oid in found.requested:
            self._carry_over(oid, lsn)
        if self._incremental and (bookmark := found.bookmarks.get(begins)) is not None:
            # A later watermark that is trusted may say that this load has come further. Its
            # missing rows must then be known, so they are gathered from here on.
            load = self.tables[begins]
            if load.chunks is None or load.chunks.is_spoilt or load.chunks.key != bookmark.key:
                load.chunks = ChunkedLoad(Bookmark(bookmark.key, ""))
        self._hold.start_base(lsn)
        self.is_awaited = True

    def _adopt(self, found: Watermark, lsn: int) -> None:
        """Take a watermark's word for everything but what has happened since it was written."""
        gathered = {oid: load.chunks for oid, load in self.tables.items()}
        newer = {oid for oid, load in self.tables.items() if load.owed_last >= found.as_of}
        for oid in self.tables.keys() - newer:
            self.forget(oid)
        self._hold.delivered(lsn, may_park=False)
        since = self._hold.base
        for oid in found.withheld:
            self.owe(oid, since)
        for oid in found.requested:
            self._carry_over(oid, since)
        for oid, bookmark in found.bookmarks.items():
            is_new = lsn == self._link_start or oid == found.begins
            chunks = ChunkedLoad(bookmark) if is_new else gathered.get(oid)
            if not self._incremental or chunks is None or chunks.key != bookmark.key:
                self.owe(oid, since)
            else:
                is_ours = found.run == self.run
                chunks.bookmark = bookmark if is_ours else bookmark._replace(was_withheld=True)
                load = self._entry(oid)
                load.chunks = chunks
                load.was_withheld |= chunks.bookmark.was_withheld
        asked = any(load.requested_as or load.unfinished for load in self.tables.values())
        self.is_awaited = found.is_awaited or asked
        self._replay(lsn)

    def _carry_over(self, oid: int, lsn: int) -> None:
        if self._incremental:
            self._entry(oid).carried_over = True
        else:
            self.owe(oid, lsn)

    def settle(self) -> None:
        """Let the hold move up to what is still due.

        Call this only between transactions, and when all events so far are in the buffer. Until
        then, some of them may depend on a migration that no longer calls for anything.
        """
        if self._settled == self.version:
            return
        self._settled, hold = self.version, self._hold
        if not self.is_due:
            hold.drop_watermarks()
        if not self.tables:
            self.migration_xids.clear()
        needed = [hold.base, *(self.stragglers or ())]
        needed += [load.owed_at for load in self.tables.values()]
        hold.move_to(min(filter(None, needed), default=0))

    # What the loader does.

    def look_up(self, published: Published, names: Iterable[TableName]) -> None:
        """Find the tables that were requested by these names, before `published` was read."""
        for name in names:
            found, last_known = published.find(name), self._names[name]
            if (oid := published.names[found] if found else last_known) is None:
                raise InvalidConfigError(
                    f"cannot load {name}: it is not published. Check its name, or call "
                    "add_tables() first"
                )
            self._entry(oid).request(name)
            self.is_awaited = True
            del self._names[name]

    def spell_out(self, published: Iterable[int]) -> None:
        """Replace `EVERY_TABLE` by these tables, and by all that are wanted already."""
        if (everything := self.tables.pop(EVERY_TABLE, None)) is not None:
            self.version += 1
            for oid in [*published, *self.tables]:
                load = self._entry(oid)
                load.owe(everything.owed_at, everything.owed_last)
                load.unfinished |= everything.unfinished

    def for_snapshot(self) -> set[int]:
        """Return the tables that the next load by one snapshot must read."""
        return set(self.tables) if self._handed_over is None else {self._handed_over}

    def require(self, oids: Iterable[int]) -> None:
        """Raise if one of these tables, which are not published, was requested by name."""
        for oid in oids:
            if (load := self.tables.get(oid)) is not None and load.requested_as:
                raise InvalidConfigError(
                    f"cannot load {load.requested_as}: it is no longer in the publication"
                )

    def begun(self, oid: int, lsn: int) -> None:
        """Note that a load by one snapshot is about to begin a table, with the stream at `lsn`."""
        self._entry(oid).unfinished = self.is_broken = self.is_awaited = True
        if self._incremental:
            self.tables[oid].requested = False  # A request from now on is for another load.
        elif not self._hold.names(oid) and (
            requested := {each for each, load in self.tables.items() if load.requested}
        ):
            self._hold.name(requested, lsn)

    def completed(self, oids: Iterable[int], asked_at: int) -> None:
        """Note that the next event ends a load of these tables by one snapshot.

        The log ended at `asked_at` before the load asked for its snapshot. A snapshot waits for
        the transactions that are open, so no straggler of an earlier commit is left.
        """
        for oid in oids:
            load = self.tables.pop(oid, None)
            if self._incremental and load is not None and load.unfinished and load.requested:
                self._entry(oid).request()
        self.stragglers_ended(asked_at)
        self.is_broken, self._handed_over = False, None
        if self._incremental:
            self.is_unrecorded = True
        else:
            self.is_awaited = False
            self._hold.drop_names()
            self._hold.drop_watermarks()
        self.version += 1
        self.settle()

    def stragglers_ended(self, before: int) -> None:
        if self.stragglers and self.stragglers[1] < before:
            self.stragglers = None

    def remove(self, oid: int) -> None:
        self.tables.pop(oid, None)
        self.version += 1

    def hand_over(self, oid: int, lsn: int) -> None:
        load, self._handed_over = self.tables[oid], oid
        if load.chunks is not None:  # The consumer has only a part of the table.
            self.owe(oid, lsn)
        load.chunks, load.carried_over = None, True

    def next_number(self) -> int:
        self._watermarks += 1
        return self._watermarks

    def expect(self, content: bytes | None) -> None:
        self._expected = content

    def note_beginning(self, lsn: int) -> None:
        """Note the delivery of a watermark that begins a table's load."""
        self.note_watermark(lsn, is_up_to_date=False, ends_loads=False)
        self.is_awaited = True

    def note_watermark(self, lsn: int, *, is_up_to_date: bool, ends_loads: bool) -> None:
        """Note the delivery of a watermark, and park on the latest from which a replay is whole."""
        hold, limit = self._hold, self.stragglers[0] if self.stragglers else math.inf
        for load in self.tables.values():
            if load.chunks is not None and not load.is_withheld:
                limit = min(limit, load.chunks.oldest_missing)
        base = hold.base
        hold.drop_names()  # The watermark has those tables.
        hold.delivered(lsn, may_park=is_up_to_date)
        hold.park_before(limit)
        if hold.base != (base or lsn) or (is_up_to_date and not base):
            for load in self.tables.values():
                load.owed_at = load.owed_at and max(load.owed_at, hold.base)
        self.is_awaited &= not ends_loads
        self.is_unrecorded &= not is_up_to_date
        self.version += 1

    def _entry(self, oid: int) -> TableLoad:
        self.version += 1
        if (load := self.tables.get(oid)) is None:
            load = self.tables[oid] = TableLoad()
        return load

    def _replay(self, lsn: int) -> None:
        self.version += 1
        if not self.replay_from:
            self._hold.move_to(lsn)
