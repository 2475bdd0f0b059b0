"""How far the relay has come, as a line of text that the broker keeps. No I/O.

Brokers keep this for ever, so the format must stay readable:

    1 PLACE [POSITION COUNT]

`1` is the version. `PLACE` is the checkpoint of the last event whose records are all stored, or
one of the two words below. One event can give several records, and a relay can die between them.
Then `COUNT` says how many are stored of the event at `POSITION`.

`loading` may be followed by `@` and a checkpoint, which is no place to go on from. It tells the
next load that consumers already have tables, so that it names those which have gone.
"""

import re

from ..cdc import Event, Position
from ._errors import BrokerError
from ._sink import SinkRecord

LOADING = "loading"  # A first load has begun, and the slot is not created until it has ended.
AT_SLOT = "slot"  # Nothing is stored yet, and the relay is to start wherever the slot is.

_FORMAT = re.compile(r"1 (\S+)(?: ([0-9A-F]{8}/[0-9A-F]{8}:[0-9A-F]{8}) (\d))?")


class Progress:
    def __init__(self, place: str, partial: tuple[Position, int] | None = None) -> None:
        self.place = place
        self._partial = partial

    @classmethod
    def loading(cls, checkpoint: str | None) -> "Progress":
        return cls(LOADING if checkpoint is None else f"{LOADING}@{checkpoint}")

    @classmethod
    def parse(cls, text: str) -> "Progress":
        if not (found := _FORMAT.fullmatch(text)):
            raise BrokerError(
                f"cannot read the relay's progress in the broker, {text!r:.300}: it is damaged, "
                "or was written by a later version of gpool"
            )
        return cls(found[1], (Position.parse(found[2]), int(found[3])) if found[2] else None)

    def __str__(self) -> str:
        if self._partial is None:
            return f"1 {self.place}"
        return f"1 {self.place} {self._partial[0]} {self._partial[1]}"

    @property
    def checkpoint(self) -> str | None:
        return None if self.place in (LOADING, AT_SLOT) else self.place.rpartition("@")[2]

    @property
    def is_loading(self) -> bool:
        return self.place.startswith(LOADING)

    def advance(self, event: Event, records: list[SinkRecord]) -> list[tuple[SinkRecord, str]]:
        """Pass `event`. Return its records that are not stored yet, each with its progress."""
        stored, steps = 0, []
        if self._partial is not None:
            # A heartbeat or a load may come first, so the event is known by its position.
            position, count = self._partial
            if event.position == position and len(records) > count:
                stored = count
            if event.position >= position:
                self._partial = None
        for count in range(stored + 1, len(records)):
            steps.append((records[count - 1], str(Progress(self.place, (event.position, count)))))
        # Only the events of a first load have no LSN, and only those outside a transaction can be.
        if event.xid is not None or event.lsn:
            self.place = event.checkpoint
        elif self.checkpoint is None or not self.is_loading:
            self.place = self.loading(event.checkpoint).place
        if records:
            steps.append((records[-1], str(self)))
        return steps
