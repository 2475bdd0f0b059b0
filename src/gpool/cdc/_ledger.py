"""The one record of what the consumer has done.

Invariants:

- Every event is entered, in stream order, before the consumer can see it.
- Each undone event remembers the position just before it, so `position` is that of the
  oldest, and no order of acknowledgements can move it past undone work.
- Done events leave no trace: one straggler does not make the record grow.
"""

import time
from collections import OrderedDict
from collections.abc import Iterable

import trio

from ._event import Event, new_event
from ._position import NOWHERE, At

_FOLDED = -1


class Ledger:
    def __init__(self) -> None:
        self.latest = NOWHERE  # Where a new link resumes: all before it has been entered.
        self._undone: OrderedDict[int, Event] = OrderedDict()
        self._serial = 0
        self._token = object()  # Not `self`, which would make events unpicklable.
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

    def enter(self, events: Iterable[Event]) -> None:
        undone, latest, serial, token = self._undone, self.latest, self._serial, self._token
        for event in events:
            event._serial = serial = serial + 1
            event._ledger = token
            event._follows = latest
            undone[serial] = event
            latest = event._at
        self.latest, self._serial = latest, serial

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

    def fold(self, events: Iterable[Event]) -> bool:
        """Let one entry stand for the oldest undone events. Say whether there is such an entry."""
        undone = self._undone
        for event in events:
            if undone.pop(event._serial, None) and _FOLDED not in undone:
                undone[_FOLDED] = stand_in = new_event(event.op, event._subject)  # Without the row.
                stand_in._follows, stand_in._origin = event._follows, event._origin
                undone.move_to_end(_FOLDED, last=False)
        return _FOLDED in undone

    def finish_folded(self) -> None:
        self._undone.pop(_FOLDED, None)
        self.finish(())

    async def wait_until_all_done(self) -> None:
        while self._undone:
            await self._emptied.park()
