"""One table's load in chunks: how far it has come, and which rows it still lacks. No I/O.

Ranges are read in order of key. An update can move a row from the part that is still to be read
into the part that has been. The consumer ignores that update, since it lacks the row, and no
later range has it. So every key that a row moves to during the load is *missing* until a `READ`
has been delivered for it. Keys cannot be compared here, as only the server knows their order.

Usually the update has the whole row, and the next chunk delivers that. If it left out a large
value, the row is read again by its key.
"""

import math
from dataclasses import dataclass
from itertools import islice

from ...cdc import Event, Op
from ...cdc._event import Subject, set_subject, size_of, subject_of
from .chunk import Chunk, Edits, Text
from .watermark import Bookmark, Key

# Beyond this many missing keys the load starts over, and beyond this size their rows are let go.
_MOST_MISSING = 200_000
_MOST_BYTES = 32 * 2**20


@dataclass(slots=True)
class Missing:
    since: int
    """The commit that moved the row here."""
    row: Text | None


class ChunkedLoad:
    def __init__(self, bookmark: Bookmark, *, is_new: bool = False) -> None:
        self.bookmark = bookmark
        self.missing: dict[Key, Missing] = {}
        """Oldest first."""
        self._known: set[Key] = set()  # Missing keys whose rows may be here.
        self.is_spoilt = False
        """Whether track has been lost of the missing rows, so that the load must start over."""
        self.has_all_ranges = False
        """Whether this very link has seen the consumer get every row that is not missing."""
        self.edits: Edits | None = None
        self._has_read = not is_new  # Until a chunk is asked for, no row can be passed over.
        self._size = 0
        self._subject = self._stamped = Subject()

    @property
    def key(self) -> tuple[str, ...]:
        return self.bookmark.key

    @property
    def oldest_missing(self) -> float:
        return next((each.since for each in self.missing.values()), math.inf)

    @property
    def is_whole(self) -> bool:
        return self.has_all_ranges and not self.missing

    def stamp(self, event: Event) -> bool:
        """Give the event the load's key. Return False if it cannot be applied by that key."""
        if (subject := subject_of(event)) is not self._subject:
            identity = {column.name for column in subject.columns if column.is_key}
            if not identity.issuperset(self.key):
                self._spoil()
                return False
            self._subject, self._stamped = subject, subject._replace(load_key=self.key)
            if self.edits is not None:
                self.edits.note_columns(subject.columns)
        set_subject(event, self._stamped)
        return True

    def note_change(self, event: Event, old: Text | None, new: Text | None, lsn: int) -> None:
        if self.is_spoilt or not self._has_read:
            return
        if event.op is Op.TRUNCATE:
            self.missing.clear()
            if self.edits is not None:
                self.edits.truncate()
            return
        was, now = self._key_in(old), self._key_in(new)
        if (old is not None and was is None) or (new is not None and now is None):
            self._spoil()
        elif new is None or now is None:
            self._leave(was)
        elif event.op is Op.UPDATE and was in (None, now):
            self._update(now, new, size_of(event))
        else:
            self._arrive(event, was, now, new, lsn)

    def _key_in(self, row: Text | None) -> Key | None:
        key = tuple(row.get(name) for name in self.key) if row is not None else (None,)
        return None if None in key else key  # type: ignore[return-value]

    def _leave(self, key: Key | None) -> Missing | None:
        if key is None:
            return None
        if self.edits is not None:
            self.edits.remove(key)
        return self.missing.pop(key, None)

    def _update(self, key: Key, values: Text, size: int) -> None:
        if self.edits is not None:
            self.edits.update(key, values, size)
        if (missing := self.missing.get(key)) is not None and missing.row is not None:
            missing.row = {**missing.row, **values}
            self._count(size)

    def _arrive(self, event: Event, was: Key | None, now: Key, values: Text, lsn: int) -> None:
        """Note a row that was inserted, or whose key has changed."""
        earlier = self._leave(was)
        self._leave(now)
        row = {**((earlier and earlier.row) or {}), **values}
        is_whole = len(row) == len(event.columns)
        if self.has_all_ranges and earlier is None:
            return  # The consumer has this row, and moves it by itself.
        if was is None and is_whole:
            return  # Only an insert that a row filter has made of an update can lack values.
        self.missing[now] = Missing(lsn, row if is_whole else None)
        if is_whole:
            self._known.add(now)
        self._count(size_of(event))
        if len(self.missing) > _MOST_MISSING:
            self._spoil()

    def _count(self, size: int) -> None:
        self._size += size
        if self._size > _MOST_BYTES:
            self._forget_rows()

    def _forget_rows(self) -> None:
        self._size = 0
        for _, missing in self._take_known():
            missing.row = None

    def _take_known(self) -> list[tuple[Key, Missing]]:
        keys, self._known = self._known, set()
        return [(key, self.missing[key]) for key in keys if key in self.missing]

    def _spoil(self) -> None:
        self.is_spoilt = True
        self.missing.clear()

    def note_migration(self, event: Event) -> bool:
        """Follow an `Op.SCHEMA`, and say whether the load's key is still the table's."""
        renamed = event.change.renamed_columns if event.change else {}
        key = tuple(renamed.get(name, name) for name in self.key)
        self.bookmark = self.bookmark._replace(key=key)
        self._forget_rows()
        identity = {column.name for column in event.columns if column.is_key}
        primary = {column.name for column in event.columns if column.in_primary_key}
        is_full = len(identity) == len(event.columns)
        dropped = event.change.dropped_columns if event.change else ()
        return set(key).isdisjoint(dropped) and (
            set(key) == identity or (is_full and set(key) == primary)
        )

    def keys_to_read(self, limit: int) -> dict[Key, Missing]:
        unknown = ((key, each) for key, each in self.missing.items() if each.row is None)
        return dict(islice(unknown, limit))

    def start_chunk(self) -> Edits:
        """Begin to gather edits. The chunk must see every change that was streamed before now."""
        self._has_read, self.edits, self._subject = True, Edits(), Subject()
        return self.edits

    def deliver(self, chunk: Chunk, bookmark: Bookmark, asked: dict[Key, Missing]) -> None:
        """Note that a chunk goes to the consumer now, and add the missing rows that are known.

        `asked` has the keys that were read by name, and for which the read was complete.
        """
        is_few = len(self.missing) < len(chunk.lines)
        for key in chunk.find(self.missing) if is_few else map(chunk.key_of, chunk.lines):
            self.missing.pop(key, None)
        for key, missing in self._take_known():
            row, missing.row = missing.row, None
            if row is not None and row.keys() == set(chunk.names):
                chunk.add(row)
                del self.missing[key]
        for key, missing in asked.items():
            if self.missing.get(key) is missing:  # The row is gone.
                del self.missing[key]
        self.bookmark, self.has_all_ranges, self._size = bookmark, bookmark.is_at_end, 0
