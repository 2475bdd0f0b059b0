"""The sequencer of a stream that has `schema_changes`.

It turns announcements into `Op.SCHEMA` events. When a migration has changed a table's rows without
events, it tells the ledger of loads that the table is *owed* a load. The ledger then holds the
slot before the announcement, so each new link reads it again.

Renaming a schema, or taking a table out of a publication, does not wait for the table's writers.
A *straggler* is a transaction that wrote before such a command and commits after it. Its rows
are given the new name, or withheld. To know that on every link, the slot is held until all
stragglers have ended. A load of no table finds that moment, since its snapshot waits for them.

Every message counts towards positions, delivered or not, as it does without the option.
"""

from collections.abc import Callable
from typing import Protocol

from ...cdc import Event, Op
from ...cdc._position import At
from .._pgoutput.decoder import PREFIX
from .._pgoutput.facts import Facts
from .._pgoutput.sequencer import Screen, Sequencer
from .announcements import Announcement, Installation, Json, tracking_missing

EVERY_TABLE = 0  # In place of an OID.


class Debts(Screen, Protocol):
    """The ledger of loads, as the tracker needs it."""

    def owe(self, oid: int, lsn: int) -> None: ...

    def forget(self, oid: int) -> None: ...

    def expect_stragglers(self, lsn: int) -> None: ...


class Tracker(Sequencer):
    def __init__(
        self,
        resume: At,
        *,
        ledger: Debts,
        installation: Installation,
        publication: str,
        on_change: Callable[[], None],
        on_unreadable: Callable[[], None],
        typed: bool,
        messages: bool,
        codec: str,
        facts: Facts,
    ) -> None:
        super().__init__(
            resume, typed=typed, messages=messages, codec=codec, facts=facts, screen=ledger
        )
        self._ledger = ledger
        self._installation = installation
        self._publication = publication
        self._on_change = on_change
        self._on_unreadable = on_unreadable
        self._learn = facts.learn
        # After CREATE TABLE AS has begun: its transaction, and the tables that are not the new one.
        self._existing: tuple[int, set[int]] = 0, set()
        self._departed: set[int] = set()

    def _change(self, event: Event) -> None:
        if (lsn := self._commit_lsn) is not None:
            subject = event._subject
            if event.op is not Op.MESSAGE:
                if self._existing[0] == lsn and subject.oid not in self._existing[1]:
                    self._ledger.owe(subject.oid, lsn)
                found = None if subject.oid in self._departed else event
            elif subject.prefix == PREFIX:
                found = self._own_message(subject.content, lsn)
            else:
                found = event
            if found is None:
                self._index += 1
                return
            event = found
        super()._change(event)

    def _own_message(self, content: bytes | None, lsn: int) -> Event | None:
        if content is None:  # It stands for a change to one of gpool's own tables.
            return None
        if (fields := self._installation.read(content, self._origin[0])) is None:
            if self._resume[0] <= lsn < self._installation.lsn:
                self._on_unreadable()
        elif "table" in fields:
            return self._announced(fields, lsn)
        elif "existing" in fields:
            self._existing = lsn, set(fields["existing"])
        elif "doubtful" in fields:
            for oid in fields["doubtful"] or [EVERY_TABLE]:
                self._ledger.owe(oid, lsn)
        elif "removed" in fields:
            raise tracking_missing()
        return None

    def _announced(self, fields: Json, lsn: int) -> Event | None:
        announcement = Announcement(fields, self._publication)
        oid, new = announcement.oid, announcement.new
        if new is not None:
            self._existing[1].add(oid)
            self._departed.discard(oid)
            self._learn(oid, tuple(new.columns.values()), new.key_is_partial)
            self._decoder.rename(oid, *new.name)
            if announcement.needs_load():
                self._ledger.owe(oid, lsn)
        elif announcement.old is not None:
            self._ledger.forget(oid)
        if announcement.can_have_stragglers():
            if new is None:
                self._departed.add(oid)
            self._ledger.expect_stragglers(lsn)
        if (event := announcement.event()) is not None:
            self._on_change()
        return event
