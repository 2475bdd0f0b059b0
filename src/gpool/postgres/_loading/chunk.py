"""A chunk of rows, and how it is brought up to date. There is no I/O here.

A chunk is read at some moment after the stream's position was noted, and is delivered later, at
its watermark. Every change to the table between those two places is an *edit*:

    An update that keeps its key is merged into the row. Dropping the row would not do, since
    the update leaves out a large value that it did not change.

    Any other change removes its keys from the chunk. The consumer has had that change, or else
    `ChunkedLoad` has noted that the row is missing.

The read may have seen some of those changes already. Applying one again does no harm, because all
that came after it are applied too. So nobody needs to know exactly which the read saw.

Rows stay as lines of COPY's text, and only those that are edited are taken apart.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from operator import itemgetter

from ...cdc import Column
from ...cdc._event import Subject
from .._pgoutput.values import copy_field, split_copy_line
from .watermark import Key

Text = Mapping[str, str | None]
"""Some or all of a row's values, as the server sent them."""

_MOST_EDITS = 200_000
_MOST_BYTES = 32 * 2**20


class Chunk:
    def __init__(self, subject: Subject, key: Sequence[str], lines: list[bytes]) -> None:
        self.subject = subject
        self.key = tuple(key)
        self.lines = lines
        self.names = [column.name for column in subject.columns]
        self._places = [self.names.index(name) for name in key]

    def key_of(self, line: bytes) -> Key:
        fields = split_copy_line(line)
        return tuple(str(fields[place]) for place in self._places)

    def find(self, keys: Iterable[Key]) -> dict[Key, int]:
        """Return the line numbers of those keys that are here."""
        get, splits = itemgetter(*self._places), max(self._places) + 1
        if len(self._places) == 1:
            wanted: dict[object, Key] = {copy_field(key[0]): key for key in keys}
        else:
            wanted = {tuple(map(copy_field, key)): key for key in keys}
        if not wanted:
            return {}
        if splits < len(self.names):
            found = [get(line.split(b"\t", splits)) for line in self.lines]
        else:
            found = [get(line[:-1].split(b"\t")) for line in self.lines]
        return {wanted[key]: number for number, key in enumerate(found) if key in wanted}

    def apply(self, edits: Mapping[Key, Text | None]) -> None:
        """Merge values into rows, and remove the rows whose edit is `None`."""
        if not (found := self.find(edits)):
            return
        for key, number in found.items():
            values = edits[key]
            self.lines[number] = b"" if values is None else self._merge(self.lines[number], values)
        self.lines = [line for line in self.lines if line]

    def add(self, row: Text) -> None:
        self.lines.append(b"\t".join(copy_field(row[name]) for name in self.names) + b"\n")

    def _merge(self, line: bytes, values: Text) -> bytes:
        pairs = zip(self.names, line[:-1].split(b"\t"), strict=True)
        fields = (copy_field(values[name]) if name in values else old for name, old in pairs)
        return b"\t".join(fields) + b"\n"


@dataclass
class Edits:
    """What has happened to a table since a chunk of it was asked for."""

    chunk: Chunk | None = None
    """Set once the read is over."""
    _by_key: dict[Key, Text | None] = field(default_factory=dict)
    _shapes: set[tuple[tuple[str, int], ...]] = field(default_factory=set)
    _size: int = 0
    _truncated: bool = False
    _overflowed: bool = False

    def note_columns(self, columns: Iterable[Column]) -> None:
        self._shapes.add(_shape(columns))

    def update(self, key: Key, values: Text, size: int) -> None:
        if (earlier := self._by_key.get(key, {})) is not None:
            self._by_key[key] = {**earlier, **values}
            self._size += size
            self._limit_size()

    def remove(self, key: Key) -> None:
        self._by_key[key] = None
        self._limit_size()

    def truncate(self) -> None:
        self._truncated = True

    def finish(self) -> Chunk | None:
        """Return the chunk as it is now, or `None` if that cannot be known."""
        chunk = self.chunk
        if chunk is None or self._overflowed or self._shapes - {_shape(chunk.subject.columns)}:
            return None
        if self._truncated:
            chunk.lines = []
        chunk.apply(self._by_key)
        return chunk

    def _limit_size(self) -> None:
        """Keep memory flat under a huge transaction, or a stream that is far behind."""
        if len(self._by_key) > _MOST_EDITS or self._size > _MOST_BYTES:
            self._overflowed = self.finish() is None
            self._by_key, self._size = {}, 0


def _shape(columns: Iterable[Column]) -> tuple[tuple[str, int], ...]:
    return tuple((column.name, column.type_oid) for column in columns)
