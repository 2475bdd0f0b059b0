"""The sequencer of a stream that has `schema_changes`.

It turns announcements into `Op.SCHEMA` events, by comparing each with what the stream's `Memory`
says that the consumer has. When a migration has changed a table's rows without events, it tells
the ledger of loads that the table is *owed* a load. The ledger then holds the slot before the
announcement, so each new link reads it again.

A table is also owed a load whenever its shape is in doubt: an announcement was written under an
old snapshot, or a row does not fit the shape that was announced. That is all the mending needed,
because a load begins by having its tables announced afresh.

Renaming a schema, or taking a table out of a publication, does not wait for the table's writers.
A *straggler* is a transaction that wrote before such a command and commits after it. The memory
gives its rows the new name, or has them withheld. Version 1 saves no memory. There the slot is held
until all stragglers have ended, so that every link reads the command again.

Every message counts towards positions, delivered or not, as it does without the option.
"""

from collections.abc import Callable
from typing import Protocol

from ...cdc import Event, Op
from ...cdc._event import Subject, set_subject, subject_of
from ...cdc._position import At
from .._pgoutput.decoder import PREFIX, WATERMARK
from .._pgoutput.facts import Described, Facts
from .._pgoutput.sequencer import Screen, Sequencer
from .announcements import Announcement, departure, tracking_missing
from .shapes import Json, Shape
from .tracking import Tracking

EVERY_TABLE = 0  # In place of an OID.


class Debts(Screen, Protocol):
    """The ledger of loads, as the tracker needs it."""

    def owe(self, oid: int, lsn: int) -> None: ...

    def forget(self, oid: int) -> None: ...

    def expect_stragglers(self, lsn: int) -> None: ...

    def note_migration(self, xid: int, lsn: int) -> None: ...


class Tracker(Sequencer):
    def __init__(
        self,
        resume: At,
        *,
        ledger: Debts,
        tracking: Tracking,
        publication: str,
        on_change: Callable[[], None],
        typed: bool,
        fills: bool,
        messages: bool,
        codec: str,
        facts: Facts,
    ) -> None:
        """`fills` says that the consumer takes a constant default from the event, not a load."""
        super().__init__(
            resume, typed=typed, messages=messages, codec=codec, facts=facts, screen=ledger
        )
        self._ledger = ledger
        self._tracking = tracking
        self._memory = tracking.memory
        self._publication = publication
        self._on_change = on_change
        self._typed = typed
        self._fills = fills
        self._learn = facts.learn
        # For each table, the server's description that was last found to fit its shape.
        self._fitting: dict[int, Subject] = {}
        # A message can give only one event. A second one takes the place of the empty message
        # that follows each.
        self._second_event: Event | None = None
        # After CREATE TABLE AS has begun: its transaction, and the tables that are not the new one.
        self._existing: tuple[int, set[int]] = 0, set()
        for oid, shape in self._memory.shapes():
            self._learn(oid, tuple(shape.columns.values()), shape.key_is_partial)

    def _change(self, event: Event) -> None:
        if (lsn := self._commit_lsn) is not None:
            subject = event._subject
            found: Event | None = event
            if event.op is Op.MESSAGE:
                if subject.prefix == PREFIX and not (subject.content or b"").startswith(WATERMARK):
                    found = self._own_message(subject.content, lsn)
            elif self._fitting.get(subject.oid) is not subject and not self._fits(event, lsn):
                self._ledger.owe(subject.oid, lsn)
                found = None
            if found is None:
                self._index += 1
                return
            event = found
        super()._change(event)

    def _commit(self, frame: bytes) -> None:
        self._memory.commit(self._commit_lsn or 0)
        if self._memory.needs_saving:
            self.paused_on, self.question = frame, self._tracking.save
        else:
            super()._commit(frame)

    def _described(self, table: Described, frame: bytes) -> None:
        lsn, memory = self._commit_lsn or 0, self._memory
        is_known = memory[table.oid].shape is not None and not memory.is_guess(table.oid, lsn)
        # A straggler's rows have an earlier name. Any other name was never announced, as when a
        # schema is renamed while the table is being created in it.
        if is_known and not memory.has_had_name(table.oid, table.name):
            self._ledger.owe(table.oid, lsn)
        super()._described(table, frame)

    def _fits(self, event: Event, lsn: int) -> bool:
        """Say whether the consumer can apply this change, and give it the name that it knows."""
        subject = subject_of(event)
        oid = subject.oid
        if self._memory.is_guess(oid, lsn):
            return self._existing[0] != lsn or oid in self._existing[1]
        if (shape := self._memory[oid].shape) is None or not shape.fits(subject.columns):
            return False
        if shape.name == (subject.schema, subject.table):
            self._fitting[oid] = subject
        else:
            self._decoder.rename(oid, *shape.name)
            set_subject(event, subject._replace(schema=shape.name[0], table=shape.name[1]))
            self._on_change()
        return True

    def _own_message(self, content: bytes | None, lsn: int) -> Event | None:
        if content is None:  # It stands for a change to one of version 1's own tables.
            return None
        if not content:
            event, self._second_event = self._second_event, None
            return event
        if (fields := self._tracking.installation.read(content, self._origin[0])) is None:
            if lsn >= self._resume[0]:
                self._tracking.met_unreadable(lsn)
                self._on_change()
            return None
        self._on_change()
        self._ledger.note_migration(self._origin[0] or 0, lsn)
        if "table" in fields:
            self._tracking.met_announcement(lsn)
            return self._announced(Announcement(fields, self._publication), lsn)
        for oid in self._called_into_doubt(fields):
            self._ledger.owe(oid, lsn)
        if "existing" in fields:
            self._existing = lsn, set(fields["existing"])
        elif "baseline" in fields:
            self._upgraded(fields, lsn)
        elif "removed" in fields:
            raise tracking_missing()
        return None

    def _called_into_doubt(self, fields: Json) -> list[int]:
        if "respelled" in fields:
            spelling, shapes = fields["respelled"], self._memory.shapes()
            return [oid for oid, shape in shapes if shape.is_spelled_otherwise(spelling)]
        oids = fields.get("rewritten") or fields.get("doubtful", [])
        if oids is None:
            return [EVERY_TABLE]
        return [oid for oid in oids if fields["version"] == 1 or self._memory[oid].shape]

    def _upgraded(self, fields: Json, lsn: int) -> None:
        shapes = {
            int(oid): shape
            for oid, description in fields["baseline"].items()
            if (shape := Shape.of(description, self._publication))
        }
        self._memory.replace(shapes, lsn, int(fields["xid"]))
        self._fitting.clear()

    def _announced(self, announcement: Announcement, lsn: int) -> Event | None:
        oid, new = announcement.oid, announcement.new
        known, since = self._memory[oid]
        if announcement.is_version_1 or self._memory.is_guess(oid, lsn):
            if not announcement.is_from_command:
                return None
            known, has_gap = announcement.old, False
        elif announcement.is_out_of_date(known, since):
            if announcement.is_from_command:
                self._ledger.owe(oid, lsn)
            return None
        else:
            has_gap = announcement.reveals_a_gap(known, since)
        if known is None and new is None:
            return None
        if announcement.is_version_1 and announcement.can_have_stragglers():
            self._ledger.expect_stragglers(lsn)

        fill = announcement.fill(known, typed=self._typed) if self._fills and not has_gap else {}
        event = announcement.event(known, fill)
        usurped = self._memory.holder_of(new.name, lsn) if new else None
        self._remember(oid, new, announcement.xid, lsn)
        if new is None:
            self._ledger.forget(oid)
        elif has_gap or announcement.needs_load(known, fill):
            self._ledger.owe(oid, lsn)
        if new is None or usurped is None or usurped == oid:
            return event
        # A table whose own change was missed is still known by this name. It leaves the stream,
        # and comes back under its present name if it has one. The load of this table keeps its
        # rows from coming between the two events.
        self._remember(usurped, None, announcement.xid, lsn)
        self._ledger.owe(usurped, lsn)
        self._ledger.owe(oid, lsn)
        self._second_event = event
        return departure(new.name, usurped)

    def _remember(self, oid: int, shape: Shape | None, xid: int, lsn: int) -> None:
        self._memory.change(oid, shape, xid, lsn)
        self._fitting.pop(oid, None)
        if shape is not None:
            self._existing[1].add(oid)
            self._learn(oid, tuple(shape.columns.values()), shape.key_is_partial)
            self._decoder.rename(oid, *shape.name)
