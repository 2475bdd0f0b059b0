"""Where the slot must stay for the sake of unfinished loads. This is part of the ledger.

The next run learns what is due by reading the log from the slot, or from the hold in its
checkpoint. Three things can keep the hold back:

- A migration that is owed a load, until a watermark records that debt.
- The start of a requested load by one snapshot. The checkpoint also names its tables.
- The *base*: the watermark from which the loads in chunks can be taken over.

To *park* on a watermark is to confirm exactly its commit, so that it is the first thing that the
next link reads. Nobody else can put a message in that place, and the slot gets there only once
the consumer has finished with the watermark's events. So its bookmarks can be trusted. The same
goes for the last watermark that was delivered, which a checkpoint names.
"""

from collections import deque
from collections.abc import Callable

from ...cdc._checkpoint import NO_HOLD, Hold
from .._tracking.tracker import EVERY_TABLE

# A checkpoint has room for this many OIDs. For a larger load it says "every table" instead.
_ROOM_IN_A_CHECKPOINT = 4


def watermark_in(hold: Hold) -> int:
    """Return the LSN of the last watermark that a checkpoint's consumer has had, or 0.

    It is stored as a table after `EVERY_TABLE`. A release that knows no watermarks therefore
    loads every table, instead of forgetting the load.
    """
    return hold.tables[1] if len(hold.tables) == 2 and hold.tables[0] == EVERY_TABLE else 0


class SlotHold:
    def __init__(self, publish: Callable[[Hold], None]) -> None:
        self.replay_from = 0
        """The LSN from which a new link must read to learn what is due, or 0."""
        self.base = 0
        self.last_watermark = 0
        self._named = NO_HOLD
        self._candidates: deque[int] = deque()  # Delivered watermarks that could be the base.
        self._publish = publish

    def resume(self, stored: Hold, replay_from: int) -> None:
        self.last_watermark = watermark_in(stored)
        self._named = stored if stored.tables and not self.last_watermark else NO_HOLD
        self.move_to(replay_from)

    def move_to(self, lsn: int) -> None:
        """Set `replay_from`. The hold applies from the next event on."""
        self.replay_from, named = lsn, self._named
        tables = named.tables or ((EVERY_TABLE, self.last_watermark) if self.last_watermark else ())
        self._publish(Hold(min(filter(None, [named.lsn, lsn]), default=0), tables))

    def name(self, oids: set[int], lsn: int) -> None:
        """Have checkpoints name these tables too, and keep the slot at or before `lsn`."""
        named = oids.union(self._named.tables)
        if len(named) > _ROOM_IN_A_CHECKPOINT or EVERY_TABLE in named:
            named = {EVERY_TABLE}
        self._named = Hold(self._named.lsn or lsn, tuple(named))
        self.move_to(self.replay_from)

    def names(self, oid: int) -> bool:
        return oid in self._named.tables or EVERY_TABLE in self._named.tables

    def drop_names(self) -> None:
        self._named = NO_HOLD

    def start_base(self, lsn: int) -> None:
        self.base = self.base or lsn

    def delivered(self, lsn: int, *, may_park: bool) -> None:
        self.start_base(lsn)
        self.last_watermark = max(self.last_watermark, lsn)
        if may_park:
            self._candidates.append(lsn)

    def park_before(self, limit: float) -> None:
        while self._candidates and self._candidates[0] < limit:
            self.base = self._candidates.popleft()

    def drop_candidates(self) -> None:
        self._candidates.clear()

    def rewind(self) -> None:
        self.base = 0
        self.drop_candidates()

    def drop_watermarks(self) -> None:
        self.rewind()
        self.last_watermark = 0
