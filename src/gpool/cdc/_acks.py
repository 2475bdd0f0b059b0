"""The record of which events the consumer has finished with.

An event is *done* once the consumer has acknowledged it, by `ack` or by asking for the next
one. The server may forget a change only when it and everything before it are done, and this
module alone works out where that point is.

Invariants:

- Every event is registered, in stream order, before the consumer can see it.
- Each undone event remembers the position just before it. `position` is the one that the
  oldest of them remembers, so no order of acknowledgements can move it past undone work.
- A vendor that owes the consumer something can *hold* the slot at an LSN. Nothing beyond it is
  confirmed until the hold has been lifted and the event that lifted it is done.
- Done events leave no trace, so one slow event does not make the record grow.

The bookkeeping is kept in private fields of the events themselves, because a second object
for each event would cost about as much as decoding it.
"""

import time
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable

import trio

from ._checkpoint import History, Hold, Stamp
from ._event import Event, place_holder
from ._position import NOWHERE, At

# The key of the entry that `collapse` makes. Real events are numbered from 1.
_COLLAPSED = -1


class AckTracker:
    def __init__(self) -> None:
        self.latest = NOWHERE
        """Every event before this position has been registered, so a new link resumes here."""
        self._undone: OrderedDict[int, Event] = OrderedDict()
        self._serial = 0
        self._stamp = Stamp(stream=object())
        # Each hold that was lifted, and the serial number of the event that it waits for.
        self._lifted: deque[tuple[Hold, int]] = deque()
        self._emptied = trio.lowlevel.ParkingLot()

    @property
    def position(self) -> At:
        """The latest position with nothing undone before it."""
        for event in self._undone.values():
            return event._follows
        return self.latest

    @property
    def checkpoint(self) -> str:
        return self._stamp._replace(hold=self._holds()[0]).checkpoint(self.position)

    @property
    def confirmable(self) -> int:
        """The LSN before which the server may forget everything."""
        return min([self.position[0], *(hold.lsn for hold in self._holds() if hold.lsn)])

    def _holds(self) -> list[Hold]:
        """Return the holds that are in force at `position` or after it, oldest first."""
        oldest = self._oldest_serial()
        while self._lifted and (oldest is None or self._lifted[0][1] < oldest):
            self._lifted.popleft()
        return [*(hold for hold, _ in self._lifted), self._stamp.hold]

    def hold(self, hold: Hold) -> None:
        """Replace the hold, from the next event on."""
        if hold != self._stamp.hold:
            if self._stamp.hold.lsn:
                self._lifted.append((self._stamp.hold, self._serial + 1))
            self._stamp = self._stamp._replace(hold=hold)

    def set_history(self, history: History) -> None:
        """Say which log the events from now on come from."""
        self._stamp = self._stamp._replace(history=history)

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

    def watch_all(self) -> Callable[[], bool]:
        """Return a function that says whether every event registered until now is done."""
        last = self._serial
        return lambda: (oldest := self._oldest_serial()) is None or oldest > last

    def _oldest_serial(self) -> int | None:
        return next((event._serial for event in self._undone.values()), None)

    def register(self, events: Iterable[Event]) -> None:
        undone, latest, serial, stamp = self._undone, self.latest, self._serial, self._stamp
        for event in events:
            event._serial = serial = serial + 1
            event._stamp = stamp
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
        stamp = getattr(event, "_stamp", None)
        return isinstance(stamp, Stamp) and stamp.stream is self._stamp.stream

    def is_done(self, event: Event) -> bool:
        return event._serial not in self._undone

    def finish(self, events: Iterable[Event]) -> None:
        undone = self._undone
        for event in events:
            undone.pop(event._serial, None)
        if not undone and self._emptied:
            self._emptied.unpark_all()

    def finish_one(self, event: Event) -> None:
        (undone := self._undone).pop(event._serial, None)
        if not undone and self._emptied:
            self._emptied.unpark_all()

    def finish_run(self, events: list[Event]) -> None:
        """Like `finish`, for events in stream order with no undone one between them."""
        undone = self._undone
        if events[-1]._serial == self._serial and next(iter(undone), 0) >= events[0]._serial:
            undone.clear()
            events = []
        self.finish(events)

    def collapse(self, events: Iterable[Event]) -> bool:
        """Replace the oldest undone events by one entry without rows, to free their memory.

        Returns whether there is such an entry. It stays undone until `finish_collapsed`.
        """
        undone = self._undone
        for event in events:
            if undone.pop(event._serial, None) and _COLLAPSED not in undone:
                undone[_COLLAPSED] = place_holder(event)
                undone.move_to_end(_COLLAPSED, last=False)
        return _COLLAPSED in undone

    def finish_collapsed(self) -> None:
        self._undone.pop(_COLLAPSED, None)
        self.finish(())

    async def wait_until_all_done(self) -> None:
        while self._undone:
            await self._emptied.park()
