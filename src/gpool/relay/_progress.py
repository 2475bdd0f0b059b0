"""How far the relay has come, as a line of text that the broker keeps. No I/O.

Brokers keep this for ever, so the format must stay readable:

    1 PLACE [POSITION COUNT]
    2 PLACE [POSITION COUNT] [masks=MASKS]

The first number is the version. `PLACE` is the checkpoint of the last event whose records are all
stored, or one of the words below. One event can give several records, and a relay can die between
them. Then `COUNT` says how many are stored of the event at `POSITION`.

`loading` may be followed by `@` and a checkpoint, which is no place to go on from. It tells the
next load that consumers already have tables, so that it names those which have gone.

Version 2 adds the columns that are masked, and the word `loading-chunks`, which may have a
checkpoint too. It is written only when one of those is needed. So an earlier release can take over
from any other run, and refuses to take over from one whose masks it would not apply.
"""

import re

from ..cdc import Event, Position
from ._errors import BrokerError
from ._sink import SinkRecord

LOADING = "loading"  # A first load has begun, and the slot is not created until it has ended.
# A first load in chunks is about to create the slot. Once it has stored an event, there is a
# checkpoint in place of this word.
LOADING_CHUNKS = "loading-chunks"
AT_SLOT = "slot"  # Nothing is stored yet, and the relay is to start wherever the slot is.

_FORMAT = re.compile(
    r"[12] (\S+)(?: ([0-9A-F]{8}/[0-9A-F]{8}:[0-9A-F]{8}) (\d))?"
    r"(?: masks=([0-9a-f]+:(?:\d+\.\d+\.[0-9a-f]{8},?)+))?"
)


class Progress:
    def __init__(
        self, place: str, partial: tuple[Position, int] | None = None, masks: str = ""
    ) -> None:
        self.place = place
        self.masks = masks
        self._partial = partial

    @classmethod
    def loading(cls, checkpoint: str | None, word: str = LOADING) -> "Progress":
        return cls(word if checkpoint is None else f"{word}@{checkpoint}")

    @classmethod
    def parse(cls, text: str) -> "Progress":
        if found := _FORMAT.fullmatch(text):
            partial = (Position.parse(found[2]), int(found[3])) if found[2] else None
            if str(progress := cls(found[1], partial, found[4] or "")) == text:
                return progress
        raise BrokerError(
            f"cannot read the relay's progress in the broker, {text!r:.300}: it is damaged, "
            "or was written by a later version of gpool"
        )

    def __str__(self) -> str:
        text = self.place
        if self._partial is not None:
            text += f" {self._partial[0]} {self._partial[1]}"
        if self.masks:
            return f"2 {text} masks={self.masks}"
        return f"2 {text}" if text.startswith(LOADING_CHUNKS) else f"1 {text}"

    @property
    def checkpoint(self) -> str | None:
        if self.place in (LOADING, LOADING_CHUNKS, AT_SLOT):
            return None
        return self.place.rpartition("@")[2]

    @property
    def is_loading(self) -> bool:
        return self.place.startswith(LOADING)

    @property
    def is_before_first_chunk(self) -> bool:
        return self.place.startswith(LOADING_CHUNKS)

    def advance(self, event: Event, records: list[SinkRecord]) -> list[tuple[SinkRecord, str]]:
        """Pass `event`. Return its records that are not stored yet, each with its progress."""
        if len(records) == 1 and self._partial is None and event.xid is not None:
            # The usual case, which repeats what the rest of this method and `__str__` would do.
            self.place = place = event.checkpoint
            return [(records[0], str(self) if self.masks else f"1 {place}")]
        stored, steps = 0, []
        if self._partial is not None:
            # A heartbeat or a load may come first, so the event is known by its position.
            position, count = self._partial
            if event.position == position and len(records) > count:
                stored = count
            if event.position >= position:
                self._partial = None
        for count in range(stored + 1, len(records)):
            within = Progress(self.place, (event.position, count), self.masks)
            steps.append((records[count - 1], str(within)))
        # Only the events of a first load have no LSN, and only those outside a transaction can be.
        if event.xid is not None or event.lsn:
            self.place = event.checkpoint
        elif self.checkpoint is None or not self.is_loading:
            word = LOADING_CHUNKS if self.is_before_first_chunk else LOADING
            self.place = self.loading(event.checkpoint, word).place
        if records:
            steps.append((records[-1], str(self)))
        return steps
