"""The sequencer of a stream that has `schema_changes`.

It turns announcements into `Op.SCHEMA` events, and keeps track of the tables that are *owed* a
load because their rows changed without events. What is owed is stored nowhere. The slot is held
before the announcement instead, and each new link reads on from there and finds it again.

Renaming a schema, or taking a table out of a publication, does not wait for the table's writers.
A *straggler* is a transaction that wrote before such a command and commits after it. Its rows
are given the new name, or withheld. To know that on every link, the slot is held until all
stragglers have ended. A load of no table finds that moment, since its snapshot waits for them.

Invariants:

- An owed table's row events are withheld, and its `SCHEMA` events are not.
- Every message counts towards positions, delivered or not, as it does without the option.
- `hold` is at or before every announcement whose effect the events not yet taken depend on. It
  moves forward only in `settle`.
"""

from collections.abc import Callable, Collection

from ...cdc import Event, Op
from ...cdc._position import At
from .._pgoutput.decoder import PREFIX, LoneMessage
from .._pgoutput.facts import Facts
from .._pgoutput.sequencer import Sequencer
from .announcements import Announcement, Installation, Json, tracking_missing

EVERY_TABLE, _STRAGGLERS = 0, 1  # In place of an OID.


class Tracker(Sequencer):
    def __init__(
        self,
        resume: At,
        *,
        hold: int,
        installation: Installation,
        publication: str,
        on_change: Callable[[], None],
        on_unreadable: Callable[[], None],
        typed: bool,
        messages: bool,
        codec: str,
        facts: Facts,
    ) -> None:
        super().__init__(resume, typed=typed, messages=messages, codec=codec, facts=facts)
        self.hold = hold
        """The LSN that the slot must not pass, or 0. The link must start there."""
        self.owed: dict[int, int] = {}
        """Each owed table's OID, with the commit that made it so, oldest first."""
        self._installation = installation
        self._publication = publication
        self._on_change = on_change
        self._on_unreadable = on_unreadable
        self._learn = facts.learn
        # After CREATE TABLE AS has begun: its transaction, and the tables that are not the new one.
        self._existing: tuple[int, set[int]] = 0, set()
        self._departed: set[int] = set()
        self._stragglers_since = 0
        self._repeats_until = resume[0] if hold else 0

    @property
    def is_repeating(self) -> bool:
        """Whether the link is still in the part of the log that the consumer has had."""
        return self.received < self._repeats_until

    @property
    def is_at_rest(self) -> bool:
        return not (self.in_transaction or self.is_repeating)

    def settle(self, loaded: Collection[int] = (), begun: int = 0) -> None:
        """Forget what is no longer owed. Call this only at rest, with all events taken.

        `begun` is where the log ended before the snapshot for `loaded` was asked for.
        """
        for oid in loaded:
            if oid != _STRAGGLERS or self._stragglers_since < begun:
                self.owed.pop(oid, None)
        self.hold = next(iter(self.owed.values()), 0)

    def _change(self, event: Event) -> None:
        if (lsn := self._commit_lsn) is not None:
            subject = event._subject
            if event.op is not Op.MESSAGE:
                if self._existing[0] == lsn and subject.oid not in self._existing[1]:
                    self._owe(subject.oid, lsn)
                owed = subject.oid in self.owed or EVERY_TABLE in self.owed
                found = None if owed or subject.oid in self._departed else event
            elif subject.prefix == PREFIX:
                found = self._own_message(subject.content, lsn)
            else:
                found = event
            if found is None or lsn < self._resume[0]:
                self._index += 1
                return
            event = found
        super()._change(event)

    def _lone_message(self, message: LoneMessage, frame: bytes) -> None:
        if message.end_lsn > self._resume[0]:
            super()._lone_message(message, frame)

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
                self._owe(oid, lsn)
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
                self._owe(oid, lsn)
        elif announcement.old is not None:
            self.owed.pop(oid, None)
        if announcement.can_have_stragglers():
            if new is None:
                self._departed.add(oid)
            self._stragglers_since = lsn
            self._owe(_STRAGGLERS, lsn)
        if (event := announcement.event()) is not None:
            self._on_change()
        return event

    def _owe(self, oid: int, lsn: int) -> None:
        self.owed.setdefault(oid, lsn)
        self.hold = self.hold or lsn
