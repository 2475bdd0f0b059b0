"""Reading the messages of schema tracking, which `tracking.sql` writes.

An *announcement* describes one table before and after a command, for all publications at once.
This module works out what that means for one publication: an event, a load, both or neither.
"""

import hashlib
import hmac
import json
import re
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ...cdc import Column, DecodeError, Event, Op, SchemaChange, ServerConfigError
from ...cdc._event import Subject, new_event

_SIGNATURE_SIZE = 32
_TEXT_TYPES = {25, 1043}  # Between text and varchar, values keep their text.

Json = dict[str, Any]


@dataclass(frozen=True)
class Installation:
    """One installation of the triggers in one database."""

    inner_key: bytes = field(repr=False)
    outer_key: bytes = field(repr=False)
    id: int
    lsn: int

    def read(self, content: bytes, xid: int | None) -> Json | None:
        """Return a message's fields, or `None` unless the triggers wrote it in this transaction."""
        signature, body = content[:_SIGNATURE_SIZE], content[_SIGNATURE_SIZE:]
        inner = hashlib.sha256(self.inner_key + body).digest()
        if not hmac.compare_digest(signature, hashlib.sha256(self.outer_key + inner).digest()):
            return None
        fields: Json = json.loads(body)
        if fields["version"] != 1:
            raise DecodeError("schema tracking is of a later version than this gpool: upgrade it")
        return fields if int(fields["xid"]) % 2**32 == xid else None


class Shape(NamedTuple):
    """A table as one publication shows it."""

    name: tuple[str, str]
    columns: dict[int, Column]
    """Each published column under its number, which stays the same through a rename."""
    primary_key: list[int]
    row_filter: int | None

    @property
    def key_is_partial(self) -> bool:
        return not self.columns.keys() >= set(self.primary_key)

    @classmethod
    def of(cls, description: Json | None, publication: str) -> "Shape | None":
        if description is None or (how := description["publications"].get(publication)) is None:
            return None
        listed = {int(number) for number in re.findall(r"\d+", how["columns"] or "")}
        with_generated = description["lists_generated"] and (listed or how["generated"] == "s")
        shown = {
            number: rest
            for number, *rest, generated in description["columns"]
            if (number in listed or not listed)
            and (not generated or (generated == "s" and with_generated))
        }
        key = description["primary_key"]
        whole = shown.keys() >= set(key)
        columns = {
            number: Column(name, type_oid, modifier, is_key, type_name, whole and number in key)
            for number, (name, type_oid, modifier, is_key, type_name) in shown.items()
        }
        return cls((description["schema"], description["table"]), columns, key, how["filter"])


class Announcement:
    def __init__(self, fields: Json, publication: str) -> None:
        self.oid: int = fields["table"]
        self.old = Shape.of(fields["old"], publication)
        self.new = Shape.of(fields["new"], publication)
        self._fields = fields

    def event(self) -> Event | None:
        old, new = self.old, self.new
        if new is None:
            return old and departure(old.name, self.oid)
        subject = Subject(*new.name, tuple(new.columns.values()), oid=self.oid)
        if old is None:
            return arrival(subject)
        if (old.name, old.columns, old.primary_key) == (new.name, new.columns, new.primary_key):
            return None
        kept = [(old.columns[n], now) for n, now in new.columns.items() if n in old.columns]
        change = SchemaChange(
            previous=old.name,
            renamed_columns={was.name: now.name for was, now in kept if was.name != now.name},
            added_columns=tuple(c.name for n, c in new.columns.items() if n not in old.columns),
            dropped_columns=tuple(c.name for n, c in old.columns.items() if n not in new.columns),
            retyped_columns=tuple(
                now.name
                for was, now in kept
                if (was.type_oid, was.type_modifier) != (now.type_oid, now.type_modifier)
            ),
        )
        return new_event(Op.SCHEMA, subject._replace(change=change))

    def needs_load(self) -> bool:
        """Say whether the table's rows have changed without events."""
        old, new, fields = self.old, self.new, self._fields
        if old is None or new is None:
            return new is not None and self.oid not in fields["created"]
        was, now = fields["old"], fields["new"]
        existed = {column[0] for column in was["columns"]}
        for number, column in new.columns.items():
            if (before := old.columns.get(number)) is None:
                if number in existed or column.name in fields["filled"]:
                    return True
            elif before.type_oid != column.type_oid and not (
                {before.type_oid, column.type_oid} <= _TEXT_TYPES
            ):
                return True  # Values can print differently even without a rewrite.
        # Taking a column off a publication's list does not wait for those who are writing it.
        unlisted = any(c[0] in old.columns and c[0] not in new.columns for c in now["columns"])
        came_or_went = set(was["partitions"]) ^ set(now["partitions"])
        return bool(
            fields["rewritten"]
            or unlisted
            or old.row_filter != new.row_filter
            or came_or_went.difference(fields["created"])
            or any(now["spelling"].get(what, how) != how for what, how in was["spelling"].items())
        )

    def can_have_stragglers(self) -> bool:
        """Say whether rows that were written before this change may be committed after it."""
        if self.old is None or not self._fields["exists"]:
            return False
        return self.new is None or self.new.name[0] != self.old.name[0]


def tracking_missing() -> ServerConfigError:
    return ServerConfigError(
        "schema tracking has been removed or disabled, so changes to tables may have gone unseen. "
        "Open the subscriber again to install it, then drop the slot and load with snapshot=True"
    )


def arrival(subject: Subject) -> Event:
    return new_event(Op.SCHEMA, subject._replace(change=SchemaChange()))


def departure(name: tuple[str, str], oid: int = 0) -> Event:
    change = SchemaChange(previous=name, dropped=True)
    return new_event(Op.SCHEMA, Subject(*name, oid=oid, change=change))
