"""Reading the messages of schema tracking, which `sql/triggers.sql` writes.

An *announcement* describes one table, for all publications at once. One that comes from a command
has the table before and after it. One that a subscriber has asked for has only the present. This
module works out what either means for one publication: an event, a load, both or neither.

A message is a signature followed by JSON, with a `version`, the `xid` of its transaction, and one
of these fields:

    table      an announcement of the table with this OID
    rewritten  tables whose rows have been computed anew
    respelled  enum labels and fields of composites that have changed
    doubtful   tables that may have changed and could not be described; null for every table
    baseline   at an upgrade, each table as version 1 last announced it
    existing   in version 1, the tables that a CREATE TABLE AS which has begun does not make
    removed    the triggers have been removed
"""

import hashlib
import hmac
import json
from dataclasses import dataclass, field, replace

from ...cdc import DecodeError, Event, Op, SchemaChange, ServerConfigError
from ...cdc._event import Subject, Values, new_event
from .._pgoutput.values import converter
from .shapes import Json, Name, Shape, look_alike

_SIGNATURE_SIZE = 32


@dataclass(frozen=True)
class Installation:
    """One installation of the triggers in one database. An upgrade keeps all of this."""

    inner_key: bytes = field(repr=False)
    outer_key: bytes = field(repr=False)
    id: int
    lsn: int

    def sign(self, body: bytes) -> bytes:
        inner = hashlib.sha256(self.inner_key + body).digest()
        return hashlib.sha256(self.outer_key + inner).digest()

    def read(self, content: bytes, xid: int | None) -> Json | None:
        """Return a message's fields, or `None` unless the triggers wrote it in this transaction."""
        signature, body = content[:_SIGNATURE_SIZE], content[_SIGNATURE_SIZE:]
        # A subscriber's request is signed with the same secret, and is no message.
        if not (body.startswith(b"{") and hmac.compare_digest(signature, self.sign(body))):
            return None
        fields: Json = json.loads(body)
        if fields["version"] > 2:
            raise DecodeError("schema tracking is of a later version than this gpool: upgrade it")
        return fields if int(fields["xid"]) % 2**32 == xid else None


class Announcement:
    def __init__(self, fields: Json, publication: str) -> None:
        self.oid: int = fields["table"]
        self.xid = int(fields["xid"])
        self.is_from_command = "old" in fields
        self.is_version_1: bool = fields["version"] == 1
        self.old = Shape.of(fields.get("old"), publication)
        self.new = Shape.of(fields["new"], publication)
        self._fields = fields

    def is_out_of_date(self, known: Shape | None, since: int) -> bool:
        """Say whether this was written without seeing the transaction `since`, which gave the
        table the shape `known`, and so may describe a table that never was.
        """
        return not (self._follows(known) or self._saw(since, "seen"))

    def reveals_a_gap(self, known: Shape | None, since: int) -> bool:
        """Say whether the table has had a change that nothing announced."""
        if not self.is_from_command:
            return not look_alike(known, self.new)
        # A command that waited for another's lock began before that one's change.
        return not self._follows(known) and since != self.xid and self._saw(since, "old_seen")

    def _follows(self, known: Shape | None) -> bool:
        return self.is_from_command and look_alike(self.old, known)

    def _saw(self, xid: int, snapshot: str) -> bool:
        _, first_unfinished, running = self._fields[snapshot].split(":")
        return xid == self.xid or (
            xid < int(first_unfinished) and str(xid) not in running.split(",")
        )

    def event(self, known: Shape | None, fill: Values) -> Event | None:
        """Return what takes a consumer from `known` to the new shape."""
        if (new := self.new) is None:
            return None if known is None else departure(known.name, self.oid)
        columns = tuple(
            replace(c, base_type_oid=self._filled[c.name][1]) if c.name in fill else c
            for c in new.columns.values()
        )
        subject = Subject(*new.name, columns, oid=self.oid)
        if known is None:
            return arrival(subject)
        if (change := new.change_since(known)) is None:
            return None
        change = replace(change, fill=fill) if fill else change
        return new_event(Op.SCHEMA, subject._replace(change=change))

    @property
    def _filled(self) -> Json:
        """Each added column that older rows have a value in: its text and base type, if certain."""
        filled = self._fields.get("filled", {})
        return dict.fromkeys(filled) if self.is_version_1 else filled

    def fill(self, known: Shape | None, *, typed: bool) -> Values:
        """Return the values that existing rows have in added columns, where those are certain."""
        if known is None or self.new is None:
            return {}
        existed = known.numbers
        certain = [
            (column, found[0], found[1])
            for number, column in self.new.columns.items()
            if number not in existed and (found := self._filled.get(column.name))
        ]
        values = {column.name: text for column, text, _ in certain}
        if typed:
            converter((column.name, base or column.type_oid) for column, _, base in certain)(values)
        return values

    def needs_load(self, known: Shape | None, fill: Values) -> bool:
        """Say whether the table's rows have changed in a way that the event does not say."""
        new, fields = self.new, self._fields
        created = fields.get("created", ())
        if known is None or new is None:
            return new is not None and self.oid not in created
        existed = known.numbers | (self.old.numbers if self.old else set())
        for number, column in new.columns.items():
            has_values = number in existed or column.name in self._filled
            if number not in known.columns and has_values and column.name not in fill:
                return True
        if self.is_version_1:
            created = set(created).intersection(fields["new"]["partitions"])
        return bool(fields.get("rewritten")) or new.has_other_rows_than(known, created)

    def can_have_stragglers(self) -> bool:
        """Say whether rows that were written before this change may be committed after it."""
        if self.old is None or not self._fields["exists"]:
            return False
        return self.new is None or self.new.name[0] != self.old.name[0]


def tracking_missing() -> ServerConfigError:
    return ServerConfigError(
        "schema tracking has been removed or disabled, or has lost its secret, so changes to "
        "tables may have gone unseen. Open the subscriber again to install it, then drop the slot "
        "and load with snapshot=True"
    )


def arrival(subject: Subject) -> Event:
    return new_event(Op.SCHEMA, subject._replace(change=SchemaChange()))


def departure(name: Name, oid: int = 0) -> Event:
    change = SchemaChange(previous=name, dropped=True)
    return new_event(Op.SCHEMA, Subject(*name, oid=oid, change=change))
