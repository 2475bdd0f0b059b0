"""What the protocol leaves out when it describes a table: type names, and the primary key.

The server marks the columns of the replica identity. Under the default identity those are the
primary key, exactly as it was at the change. Under any other, the key has to come from the
catalog, which knows only the present. Type names always come from there.
"""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from ...cdc import Column

# A type's OID and its modifier.
Type = tuple[int, int]


class Described(NamedTuple):
    """A table as the server has just described it."""

    oid: int
    name: tuple[str, str]
    columns: tuple[Column, ...]
    marks_primary_key: bool


class _Known(NamedTuple):
    columns: tuple[Column, ...]
    key_is_partial: bool  # Part of the primary key is not published.


class Facts:
    """What has been learnt from the catalog. It outlives any one link."""

    def __init__(self) -> None:
        self._type_names: dict[Type, str] = {}
        self._tables: dict[int, _Known] = {}
        # For each table, the LSN up to which a new look at the catalog would tell no more.
        self._good_until: dict[int, float] = {}

    def learn(
        self, oid: int, columns: tuple[Column, ...], key_is_partial: bool, until: float = math.inf
    ) -> None:
        self._tables[oid] = _Known(columns, key_is_partial)
        self._good_until[oid] = until
        self._type_names |= {(c.type_oid, c.type_modifier): c.type_name for c in columns}

    def learn_types(self, names: Iterable[tuple[Type, str]]) -> None:
        self._type_names.update(names)

    def unknown_types(self, table: Described) -> set[Type]:
        types = ((column.type_oid, column.type_modifier) for column in table.columns)
        return {each for each in types if each not in self._type_names}

    def lacks(self, table: Described) -> bool:
        """Say whether a column's type name or the table's primary key was never learnt."""
        no_key = not table.marks_primary_key and table.oid not in self._tables
        return no_key or bool(self.unknown_types(table))

    def should_look_up(self, table: Described, commit_lsn: int) -> bool:
        if self._good_until.get(table.oid, 0) < commit_lsn and not table.marks_primary_key:
            return True
        return bool(self.unknown_types(table))

    def make_do(self, table: Described, until: int) -> None:
        """Note that a look-up has been tried, so that what it did not find is not asked again."""
        self.learn_types((each, "") for each in self.unknown_types(table))
        self._good_until[table.oid] = max(until, self._good_until.get(table.oid, 0))

    def complete(self, table: Described) -> tuple[Column, ...]:
        key = self._primary_key(table)
        return tuple(
            replace(
                column,
                type_name=self._type_names.get((column.type_oid, column.type_modifier), ""),
                in_primary_key=column.name in key,
            )
            for column in table.columns
        )

    def _primary_key(self, table: Described) -> set[str]:
        known = self._tables.get(table.oid, _Known((), False))
        if known.key_is_partial:
            return set()
        if table.marks_primary_key:
            return {column.name for column in table.columns if column.is_key}
        key = {column.name for column in known.columns if column.in_primary_key}
        if key <= {column.name for column in table.columns}:
            return key
        # A key column has been renamed since the change. It is still in the same place if the
        # columns up to it have the same types.
        found = set()
        for then, now in zip(table.columns, known.columns, strict=False):
            if then.type_oid != now.type_oid:
                break
            if now.in_primary_key:
                found.add(then.name)
        return (
            found if len(found) == len(key) and len(known.columns) >= len(table.columns) else set()
        )
