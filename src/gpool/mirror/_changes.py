"""Folds a run of changes to one table into their net effect. No I/O.

A target applies a set of rows many times faster than the same rows one by one. So a row that is
updated ten times is written once, and one that is inserted and then deleted is never written.

The net effect takes the table from one state that the source has had to another. The rows of the
second state therefore satisfy the source's unique indexes, whatever happened in between.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any

Row = dict[str, str | None]
Key = tuple[str | None, ...]


@dataclass(frozen=True)
class Changes:
    """What to do to a table: first the deletes, then all updates at once, then the inserts.

    Values are PostgreSQL's text, or `None`. Keys in `deleted` and `updated` are from before any
    of these changes, so two updates may swap their keys.
    """

    key: tuple[str, ...]
    """The columns of each `Key`."""
    deleted: list[Key] = field(default_factory=list)
    updated: list[tuple[Key, Row]] = field(default_factory=list)
    """Each old key with its new row. A column that is absent from the row keeps its value."""
    inserted: list[Row] = field(default_factory=list)
    by_whole_row: bool = False
    """If set, `key` is every column and there are no updates. Rows may have twins, and each entry
    in `deleted` removes one row that has exactly its values, NULLs included."""

    def paired(self, key: tuple[str, ...]) -> "Changes":
        """Say the same by `key`, which the table keeps unique, with updates where they will do."""
        places = [self.key.index(name) for name in key]
        gone = dict.fromkeys(tuple(row[place] for place in places) for row in self.deleted)
        if len(gone) < len(self.deleted):
            return self  # The table cannot have these rows, as its count will show.
        updated, inserted = [], []
        for row in self.inserted:
            if (found := tuple(row[name] for name in key)) in gone:
                del gone[found]
                updated.append((found, row))
            else:
                inserted.append(row)
        return Changes(key, list(gone), updated, inserted)

    @classmethod
    def replacing(cls, key: tuple[str, ...], rows: list[Row]) -> "Changes":
        """Insert `rows` in place of any that have their keys."""
        return cls(key, [tuple(row[name] for name in key) for row in rows], inserted=rows)


class KeyedFold:
    """For a table in which `key` names one row."""

    def __init__(self, key: tuple[str, ...]) -> None:
        self._key = key
        self._key_of = itemgetter(*key)  # For one column, this gives a value and not a tuple.
        self._deleted: list[Any] = []
        # Under its present key, each row with the key that it has in the table, if it is there.
        self._rows: dict[Any, tuple[Any, Row]] = {}

    def add(self, old: Row | None, new: Row | None, is_insert: bool) -> None:
        key = self._key_of(old or new)  # type: ignore[arg-type]
        earlier = self._rows.pop(key, None)
        if new is None or is_insert:
            if earlier is not None:
                if earlier[0] is not None:
                    self._deleted.append(earlier[0])
            elif new is None:
                self._deleted.append(key)
            if new is not None:
                self._rows[key] = None, new
        elif earlier is None:
            self._rows[key if old is None else self._key_of(new)] = key, new
        else:
            self._rows[key if old is None else self._key_of(new)] = earlier[0], earlier[1] | new

    def changes(self) -> Changes:
        rows = self._rows.values()
        inserted = [row for origin, row in rows if origin is None]
        if len(self._key) == 1:
            deleted = [(key,) for key in self._deleted]
            updated = [((origin,), row) for origin, row in rows if origin is not None]
            return Changes(self._key, [*deleted], [*updated], inserted)
        updated = [entry for entry in rows if entry[0] is not None]
        return Changes(self._key, self._deleted, [*updated], inserted)


class WholeRowFold:
    """For a table whose changes carry the whole old row, and which may have no key at all."""

    def __init__(self, names: tuple[str, ...]) -> None:
        self._names = names
        self._values_of = values_getter(names)
        self._gained = Counter[Key]()

    def add(self, old: Row | None, new: Row | None, is_insert: bool) -> None:
        if old is not None:
            self._gained[self._values_of(old)] -= 1
        # An update with no old row has changed nothing, since every column is in its key.
        if new is not None and (is_insert or old is not None):
            self._gained[self._values_of(new)] += 1

    def changes(self) -> Changes:
        inserted = [*_rows(self._names, self._gained.elements())]
        deleted = [*(-self._gained).elements()]
        return Changes(self._names, deleted, inserted=inserted, by_whole_row=True)


Fold = KeyedFold | WholeRowFold


def values_getter(names: tuple[str, ...]) -> Callable[[Row], Key]:
    if len(names) > 1:
        return itemgetter(*names)
    return lambda row: tuple(row[name] for name in names)


def _rows(names: tuple[str, ...], values: Iterable[Key]) -> Iterator[Row]:
    return (dict(zip(names, each, strict=True)) for each in values)
