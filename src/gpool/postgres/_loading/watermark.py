"""Watermarks: the messages that a load in chunks writes into the source's log.

A watermark does two jobs. When it comes back through the stream, it marks the place at which a
step of the load is delivered. And it describes every unfinished load as it is after that step, so
a later run that finds it in the log can go on from there.

Slots keep watermarks, so this format must stay readable:

    gpool-load SLOT VERSION BODY

`SLOT` is a hash of the slot's name, `VERSION` is 1, and `BODY` is JSON, compressed with zlib.
Any role can write a message, so nothing read here is trusted to do more than cause a load.
"""

import hashlib
import json
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from .._pgoutput.decoder import WATERMARK

Key = tuple[str, ...]
"""The text of a row's key columns."""

_VERSION = b"1 "
_LARGEST_BODY = 64 * 2**20


class Bookmark(NamedTuple):
    """How far one table's load in chunks has come."""

    key: tuple[str, ...]
    """The names of the key's columns."""
    layout: str
    """Changes if the key's order or the row filter does, and `cursor` then means nothing."""
    cursor: Key | None = None
    """The last key of the last range that was read."""
    is_at_end: bool = False
    rows: int = 0
    was_withheld: bool = False


@dataclass(frozen=True)
class Watermark:
    run: str
    """Tells apart the streams that have used this slot."""
    number: int = 0
    as_of: int = 0
    """The writer knew of every commit before this LSN."""
    begins: int | None = None
    """The table whose load begins here. Whoever finds such a watermark must load it."""
    is_awaited: bool = True
    requested: tuple[int, ...] = ()
    """Tables whose load has yet to begin, and whose changes are delivered meanwhile."""
    withheld: tuple[int, ...] = ()
    """Tables whose load has yet to begin, and whose changes are not."""
    bookmarks: Mapping[int, Bookmark] = field(default_factory=dict)

    def encode(self, slot: str) -> bytes:
        body = [self.run, self.number, self.as_of, self.begins, self.is_awaited]
        tables = [_gaps(self.requested), _gaps(self.withheld), list(self.bookmarks.items())]
        return header(slot) + _VERSION + zlib.compress(json.dumps([*body, *tables]).encode(), 1)

    @classmethod
    def decode(cls, content: bytes, slot: str) -> "Watermark | None":
        """Return `None` for anything but a watermark of this slot, in this version."""
        if not content.startswith(start := header(slot) + _VERSION):
            return None
        try:
            text = zlib.decompressobj().decompress(content[len(start) :], _LARGEST_BODY)
            run, number, as_of, begins, awaited, requested, withheld, marks = json.loads(text)
            return cls(
                str(run),
                int(number),
                int(as_of),
                None if begins is None else _oid(begins),
                bool(awaited),
                tuple(map(_oid, accumulate(map(int, requested)))),
                tuple(map(_oid, accumulate(map(int, withheld)))),
                {_oid(oid): _bookmark(*fields) for oid, fields in marks},
            )
        except (zlib.error, ValueError, TypeError, OverflowError, RecursionError):
            return None


def header(slot: str) -> bytes:
    return WATERMARK + hashlib.sha256(slot.encode()).hexdigest()[:16].encode() + b" "


def _gaps(oids: Iterable[int]) -> list[int]:
    """Tables that were made together have OIDs at even distances, which compress very well."""
    return [later - earlier for earlier, later in pairwise([0, *oids])]


def _oid(value: object) -> int:
    if not isinstance(value, int) or not 0 <= value < 2**32:
        raise ValueError
    return value


def _bookmark(key: Any, layout: Any, cursor: Any, at_end: Any, rows: Any, held: Any) -> Bookmark:
    if not key or (cursor is not None and len(cursor) != len(key)):
        raise ValueError
    cursor = None if cursor is None else tuple(map(str, cursor))
    return Bookmark(tuple(map(str, key)), str(layout), cursor, bool(at_end), int(rows), bool(held))
