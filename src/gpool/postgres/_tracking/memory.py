"""What a slot's consumer has been told of its tables, at each place in the log. No I/O.

A stream can start from any place that its slot still has, and must know what the consumer's
tables looked like there. So a memory is a *base*, followed by a *journal* of the changes that
each transaction made. The oldest changes are folded into the base once the slot has passed them.

The base is exact from the LSN `exact_from` on. Before that it is only a *guess*, as when it was
read from the catalog for a slot that lags. The stream then takes each table's first announcement
at its word about what the table looked like.

A memory is stored as base 64 of zlib of a JSON object, whose `version` is 1.
"""

import base64
import json
import zlib
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from ...cdc import DecodeError
from .shapes import Json, Name, Shape

NEVER = 2**64  # As `exact_from` under version 1, which keeps no memories and can give no base.

# A crash can move a slot back, so this many changes stay in the journal after it has passed them.
_SLACK = 100


class Known(NamedTuple):
    shape: Shape | None
    """`None` for a table that is not in the stream."""
    xid: int
    """A transaction that a snapshot must see, to see this shape."""


Tables = dict[int, Known]


class Memory:
    def __init__(self, shapes: Mapping[int, Shape], *, exact_from: int, xid: int) -> None:
        """`xid` is a transaction that had ended when `shapes` were read."""
        self._is_saved = False
        self._exact_from = exact_from
        self._absent = Known(None, xid)
        self._base = {oid: Known(shape, xid) for oid, shape in shapes.items()}
        self._journal: dict[int, Tables] = {}
        self.rewind(0)

    @property
    def needs_saving(self) -> bool:
        return not self._is_saved and self._exact_from != NEVER

    def saved(self) -> None:
        self._is_saved = True

    def rewind(self, lsn: int) -> None:
        """Go to just before the commit at `lsn`. The journal keeps what comes later."""
        self._changed: Tables = {}
        for commit in sorted(self._journal):
            if commit < lsn:
                self._changed |= self._journal[commit]
        self._uncommitted: Tables = {}
        self._by_name = {shape.name: oid for oid, shape in self.shapes()}

    def forget_after(self, lsn: int) -> None:
        """Drop what a lost link read and did not deliver. A new primary may not have it."""
        kept = {commit: tables for commit, tables in self._journal.items() if commit <= lsn}
        self._journal, self._is_saved = kept, self._is_saved and len(kept) == len(self._journal)

    def __getitem__(self, oid: int) -> Known:
        return self._changed.get(oid) or self._base.get(oid, self._absent)

    def shapes(self) -> Iterator[tuple[int, Shape]]:
        tables = self._base | self._changed
        return ((oid, shape) for oid, (shape, _) in tables.items() if shape is not None)

    def is_guess(self, oid: int, lsn: int) -> bool:
        return lsn < self._exact_from and oid not in self._changed

    def has_had_name(self, oid: int, name: Name) -> bool:
        """Say whether the table has had this name, as far back as the journal goes."""
        if self._exact_from == NEVER:
            return True  # There is no journal to ask.
        found = (tables.get(oid) for tables in (self._changed, self._base, *self._journal.values()))
        return any(known and known.shape and known.shape.name == name for known in found)

    def holder_of(self, name: Name, lsn: int) -> int | None:
        """Return the table that the consumer knows by this name."""
        oid = self._by_name.get(name)
        if oid is None or self.is_guess(oid, lsn):
            return None
        shape = self[oid].shape
        return oid if shape is not None and shape.name == name else None

    def change(self, oid: int, shape: Shape | None, xid: int, lsn: int) -> None:
        if shape != self[oid].shape or self.is_guess(oid, lsn):
            self._changed[oid] = self._uncommitted[oid] = Known(shape, xid)
        if shape is not None:
            self._by_name[shape.name] = oid

    def replace(self, shapes: Mapping[int, Shape], lsn: int, xid: int) -> None:
        """Take `shapes` as the whole truth from the commit at `lsn` on."""
        for oid in shapes.keys() | self._base.keys() | self._changed.keys():
            self._changed[oid] = self._uncommitted[oid] = Known(shapes.get(oid), xid)
        self._by_name = {shape.name: oid for oid, shape in shapes.items()}
        if lsn < self._exact_from:
            self._exact_from, self._is_saved = lsn, False

    def commit(self, lsn: int) -> None:
        tables, self._uncommitted = self._uncommitted, {}
        if tables and self._exact_from != NEVER:
            self._is_saved = self._is_saved and self._journal.get(lsn) == tables
            self._journal[lsn] = tables

    def fold(self, confirmed: int) -> None:
        """Shorten the journal, given that no stream will start before `confirmed`."""
        passed = sorted(commit for commit in self._journal if commit < confirmed)
        excess = sum(len(self._journal[commit]) for commit in passed) - _SLACK
        for commit in passed if self._exact_from <= confirmed else ():
            if excess <= 0:
                break
            tables = self._journal.pop(commit)
            excess -= len(tables)
            self._exact_from = max(self._exact_from, commit + 1)
            for oid, known in tables.items():
                if self._changed.get(oid) == known:
                    del self._changed[oid]
                self._base[oid] = known
                if known.shape is None:
                    del self._base[oid]
                    self._absent = Known(None, max(self._absent.xid, known.xid))

    def dump(self, **labels: object) -> str:
        """Return the stored form. `labels` say what it is a memory of."""
        fields = labels | {
            "version": 1,
            "exact_from": self._exact_from,
            "xid": self._absent.xid,
            "base": _dump(self._base),
            "journal": {commit: _dump(tables) for commit, tables in self._journal.items()},
        }
        text = json.dumps(fields, separators=(",", ":"))
        return base64.b64encode(zlib.compress(text.encode(), 1)).decode()

    @classmethod
    def load(cls, text: str) -> tuple["Memory", Json]:
        """Return the memory, and its labels among other fields."""
        fields = json.loads(zlib.decompress(base64.b64decode(text)))
        if fields["version"] != 1:
            raise DecodeError("this slot was last read by a later version of gpool: upgrade it")
        memory = cls({}, exact_from=fields["exact_from"], xid=fields["xid"])
        memory._base = _load(fields["base"])
        memory._journal = {int(commit): _load(each) for commit, each in fields["journal"].items()}
        memory._is_saved = True
        memory.rewind(0)
        return memory, fields


def _dump(tables: Tables) -> dict[int, object]:
    return {oid: [shape and shape.description, xid] for oid, (shape, xid) in tables.items()}


def _load(tables: Json) -> Tables:
    return {int(oid): Known(found and Shape(found), xid) for oid, (found, xid) in tables.items()}
