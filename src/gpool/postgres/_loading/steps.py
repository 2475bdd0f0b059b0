"""The steps of loads in chunks, and what each does to the ledger. There is no I/O here.

Every step ends by writing a watermark, and takes effect when the stream reaches that. One step
is under way at a time, so a watermark can say exactly how things are after it.

    BEGIN     `SNAPSHOT`. The table's changes are delivered from here on.
    CHUNK     `READ` for each row of a range, or of some missing keys.
    FINISH    `LOADED`. The table leaves the ledger.
    HAND_OVER The table has no key to go by, so it will be read by one snapshot.
    LAPSE     The table is not published any more, and leaves the ledger.
    NOTE      Only records how things are. If no load is left, it is also `SNAPSHOT_END`.

If something happens to its table before the watermark arrives, the step is *void*: it has no
effect, and is taken again.
"""

import enum
from dataclasses import dataclass, field

from .._tracking.tracker import EVERY_TABLE
from .chunk import Chunk, Edits
from .chunked_load import ChunkedLoad, Missing
from .ledger import Ledger
from .table_load import TableLoad
from .watermark import Bookmark, Key, Watermark

_MOST_KEYS = 1000  # In one query.


class Kind(enum.Enum):
    BEGIN = enum.auto()
    CHUNK = enum.auto()
    FINISH = enum.auto()
    HAND_OVER = enum.auto()
    LAPSE = enum.auto()
    NOTE = enum.auto()


@dataclass
class Step:
    """Made by `Steps.start`. Whoever reads from the server then fills in the rest."""

    kind: Kind
    oid: int = 0
    load: TableLoad | None = None
    state: tuple[int, int] = (0, 0)
    bookmark: Bookmark | None = None
    """The table's bookmark after this step."""
    edits: Edits | None = None
    missing: dict[Key, Missing] = field(default_factory=dict)
    """Keys that may be read by name. One that goes missing later is removed by the edits."""
    asked: dict[Key, Missing] = field(default_factory=dict)
    """Those that were."""
    stragglers_ended: int = 0
    """No transaction is left that was open at the commit with this LSN."""
    chunk: Chunk | None = None
    ends_loads: bool = False
    version: int = 0


class Steps:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger

    def start(self, kind: Kind, oid: int | None = None) -> Step:
        """Call this before anything is read for the step."""
        if oid is None:
            return Step(kind)
        load = self._ledger.tables[oid]
        step = Step(kind, oid, load, load.state)
        if kind is Kind.CHUNK and load.chunks is not None:
            step.edits, step.bookmark = load.chunks.start_chunk(), load.chunks.bookmark
            step.missing = load.chunks.keys_to_read(_MOST_KEYS)
        return step

    def abandon(self, step: Step) -> None:
        self._ledger.expect(None)
        if step.load is not None and step.load.chunks is not None:
            step.load.chunks.edits = None

    def is_void(self, step: Step) -> bool:
        tables, load = self._ledger.tables, step.load
        if load is None:
            return step.ends_loads and step.version != self._ledger.version
        return EVERY_TABLE in tables or tables.get(step.oid) is not load or load.state != step.state

    def watermark(self, step: Step, reached: int) -> bytes:
        """Return the step's watermark, and have the ledger look out for it.

        The stream has read every commit before `reached`.
        """
        ledger, kind = self._ledger, step.kind
        requested, withheld, bookmarks = [], [], {}
        for oid, load in sorted(ledger.tables.items()):
            if load is not step.load:
                if load.is_withheld:
                    withheld.append(oid)
                    continue
                if load.chunks is not None:
                    bookmarks[oid] = load.chunks.bookmark
                if load.must_begin:
                    requested.append(oid)
            elif kind is Kind.HAND_OVER:
                withheld.append(oid)
            elif step.bookmark is not None and kind in (Kind.BEGIN, Kind.CHUNK):
                bookmarks[oid] = step.bookmark
        begins = kind in (Kind.BEGIN, Kind.HAND_OVER)
        step.version = ledger.version
        step.ends_loads = kind is Kind.NOTE and ledger.is_awaited and not ledger.has_tables
        watermark = Watermark(
            run=ledger.run,
            number=ledger.next_number(),
            as_of=max(reached, ledger.last_watermark + 1),
            begins=step.oid if begins else None,
            is_awaited=(begins or ledger.is_awaited) and not step.ends_loads,
            requested=tuple(requested),
            withheld=tuple(withheld),
            bookmarks=bookmarks,
        )
        content = watermark.encode(ledger.slot)
        ledger.expect(content)
        return content

    def arrive(self, step: Step, lsn: int) -> bool:
        """Take a step's effect, as the stream reaches its watermark. Return False if it is void.

        The hold stays as it was until `Ledger.settle`, which must come just before the step's
        last event.
        """
        ledger, kind, load = self._ledger, step.kind, step.load
        self.abandon(step)
        if self.is_void(step):
            return False
        if step.edits is not None and (chunk := step.edits.finish()) is None:
            return False
        is_up_to_date = step.version == ledger.version
        if step.edits is not None and load and load.chunks and step.bookmark and chunk:
            load.chunks.deliver(chunk, step.bookmark, step.asked)
            step.chunk = chunk
        elif kind is Kind.BEGIN and load and step.bookmark:
            load.begin(ChunkedLoad(step.bookmark, is_new=True))
        elif kind is Kind.HAND_OVER:
            ledger.hand_over(step.oid, lsn)
        elif kind in (Kind.FINISH, Kind.LAPSE):
            ledger.remove(step.oid)
        ledger.stragglers_ended(step.stragglers_ended + 1)
        if kind in (Kind.BEGIN, Kind.HAND_OVER):
            ledger.note_beginning(lsn)
        else:
            ledger.note_watermark(lsn, is_up_to_date=is_up_to_date, ends_loads=step.ends_loads)
        return True
