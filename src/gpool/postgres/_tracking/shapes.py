"""A table as one publication shows it, and what the difference between two such views means."""

import re
from collections.abc import Collection, Iterable
from functools import cached_property
from typing import Any

from ...cdc import Column, SchemaChange
from ...cdc._event import Subject

Json = dict[str, Any]
Name = tuple[str, str]

_TEXT_TYPES = {25, 1043}  # Between text and varchar, values keep their text.


def sum_of(partitions: Iterable[int]) -> int:
    """Return the number that stands for a set of partitions, as `describing.sql` works it out."""
    return sum(oid**5 for oid in partitions)


class Shape:
    """All that decides which events a table has, and what they look like."""

    def __init__(self, description: Json) -> None:
        self.description = description
        """What `describing.sql` gives, for one publication only. This is also what is stored."""

    @classmethod
    def of(cls, description: Json | None, publication: str) -> "Shape | None":
        """Return `None` for a table that is not in the publication."""
        if description is None or (how := description["publications"].get(publication)) is None:
            return None
        description = description | {"publications": {publication: how}}
        if isinstance(description["partitions"], list):  # Version 1 listed them.
            description["partitions"] = sum_of(description["partitions"])
        return cls(description)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Shape) and self.description == other.description

    def __hash__(self) -> int:
        return hash(self.name)

    @property
    def name(self) -> Name:
        return self.description["schema"], self.description["table"]

    @cached_property
    def columns(self) -> dict[int, Column]:
        """Each published column under its number, which stays the same through a rename."""
        how, key = self.listing, self.primary_key
        listed = {int(number) for number in re.findall(r"\d+", how["columns"] or "")}
        with_generated = self.description["lists_generated"] and (listed or how["generated"] == "s")
        shown = {
            number: rest
            for number, *rest, generated in self.description["columns"]
            if (number in listed or not listed)
            and (not generated or (generated == "s" and with_generated))
        }
        whole = shown.keys() >= set(key)
        return {
            number: Column(name, type_oid, modifier, is_key, type_name, whole and number in key)
            for number, (name, type_oid, modifier, is_key, type_name) in shown.items()
        }

    @property
    def numbers(self) -> set[int]:
        """The numbers of all the columns, published or not."""
        return {column[0] for column in self.description["columns"]}

    @property
    def key_is_partial(self) -> bool:
        return not self.columns.keys() >= set(self.primary_key)

    @property
    def listing(self) -> Any:
        """The publication's column list and row filter for this table."""
        [how] = self.description["publications"].values()
        return how

    @property
    def primary_key(self) -> Any:
        return self.description["primary_key"]

    def subject(self, oid: int) -> Subject:
        return Subject(*self.name, tuple(self.columns.values()), oid=oid)

    def fits(self, columns: Iterable[Column]) -> bool:
        """Say whether a row with these columns is a row of this shape."""
        ours = [(column.name, column.type_oid) for column in self.columns.values()]
        return ours == [(column.name, column.type_oid) for column in columns]

    def is_spelled_otherwise(self, spelling: Json) -> bool:
        """Say whether `spelling` gives another text to a value that the table may hold."""
        ours = self.description["spelling"]
        return any(ours.get(what, how) != how for what, how in spelling.items())

    def change_since(self, old: "Shape") -> SchemaChange | None:
        was, now = old.columns, self.columns
        if (old.name, was, old.primary_key) == (self.name, now, self.primary_key):
            return None
        kept = [(was[number], column) for number, column in now.items() if number in was]
        return SchemaChange(
            previous=old.name,
            renamed_columns={a.name: b.name for a, b in kept if a.name != b.name},
            added_columns=tuple(c.name for number, c in now.items() if number not in was),
            dropped_columns=tuple(c.name for number, c in was.items() if number not in now),
            retyped_columns=tuple(
                b.name
                for a, b in kept
                if (a.type_oid, a.type_modifier) != (b.type_oid, b.type_modifier)
            ),
        )

    def has_other_rows_than(self, old: "Shape", created: Collection[int] = ()) -> bool:
        """Say whether the rows differ, apart from added columns. `created` are empty partitions."""
        for number, before in old.columns.items():
            if (column := self.columns.get(number)) is None:
                if number in self.numbers:
                    return True  # Taking it off a publication's list does not wait for writers.
            elif before.type_oid != column.type_oid and not (
                {before.type_oid, column.type_oid} <= _TEXT_TYPES
            ):
                return True  # Values can print differently even without a rewrite.
        gained = self.description["partitions"] - old.description["partitions"]
        return (
            gained not in (0, sum_of(created))
            or old.listing["filter"] != self.listing["filter"]
            or old.is_spelled_otherwise(self.description["spelling"])
        )


def look_alike(old: Shape | None, new: Shape | None) -> bool:
    """Say whether a consumer can go from one to the other with no event and no load."""
    if old is None or new is None or old == new:
        return old == new
    return new.change_since(old) is None and not new.has_other_rows_than(old)
