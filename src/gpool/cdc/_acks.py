"""The record of which events the consumer has finished with.

An event is *done* once the consumer has acknowledged it, by `ack` or by asking for the next
one. The server may forget a change only when it and everything before it are done, and this
module alone works out where that point is.

Invariants:

- Every event is registered, in stream order, before the consumer can see it.
- Each undone event remembers the position just before it. `position` is the one that the
  oldest of them remembers, so no order of acknowledgements can move it past undone work.
- Done events leave no trace, so one slow event does not make the record grow.

The bookkeeping is kept in private fields of the events themselves, because a second object
for each event would cost about as much as decoding it.
"""

import time
from collections import OrderedDict
from collections.abc import Iterable

import trio

from ._event import Event, new_event
from ._position import NOWHERE, At

# The key of the entry that `collapse` makes. Real events are numbered from 1.
_COLLAPSED = -1


class AckTracker:
    def __init__(self) -> None:
        self.latest = NOWHERE
        """Every event before this position has been registered, so a new link resumes here."""
        self._undone: OrderedDict[int, Event] = OrderedDict()
        self._serial = 0
        # Marks events as this stream's. A reference to `self` would make them unpicklable.
        self._token = object()
        self._emptied = trio.lowlevel.ParkingLot()

    @property
    def position(self) -> At:
        """The latest position with nothing undone before it."""
        for event in self._undone.values():
            return event._follows
        return self.latest

    @property
    def lag(self) -> float:
        """Seconds since the oldest undone event was committed."""
        for event in self._undone.values():
            committed = event._origin[1]
            return max(0.0, time.time() - committed / 1e6) if committed else 0.0
        return 0.0

    @property
    def all_done(self) -> bool:
        return not self._undone

    def register(self, events: Iterable[Event]) -> None:
        undone, latest, serial, token = self._undone, self.latest, self._serial, self._token
        for event in events:
            event._serial = serial = serial + 1
            event._ledger = token
            event._follows = latest
            undone[serial] = event
            latest = event._at
        self.latest, self._serial = latest, serial

    def start_at(self, at: At) -> None:
        """Set where the stream begins, before any event has been registered."""
        self.latest = at

    def advance(self, at: At) -> None:
        """Note that no further event lies before `at`."""
        if at > self.latest:
            self.latest = at

    def owns(self, event: object) -> bool:
        return getattr(event, "_ledger", None) is self._token

    def is_done(self, event: Event) -> bool:
        return event._serial not in self._undone

    def finish(self, events: Iterable[Event]) -> None:
        undone = self._undone
        for event in events:
            undone.pop(event._serial, None)
        if not undone and self._emptied:
            self._emptied.unpark_all()

    def collapse(self, events: Iterable[Event]) -> bool:
        """Replace the oldest undone events by one entry without rows, to free their memory.

        Returns whether there is such an entry. It stays undone until `finish_collapsed`.
        """
        undone = self._undone
        for event in events:
            if undone.pop(event._serial, None) and _COLLAPSED not in undone:
                undone[_COLLAPSED] = stand_in = new_event(event.op, event._subject)
                stand_in._follows, stand_in._origin = event._follows, event._origin
                undone.move_to_end(_COLLAPSED, last=False)
        return _COLLAPSED in undone

    def finish_collapsed(self) -> None:
        self._undone.pop(_COLLAPSED, None)
        self.finish(())

    async def wait_until_all_done(self) -> None:
        while self._undone:
            await self._emptied.park()
