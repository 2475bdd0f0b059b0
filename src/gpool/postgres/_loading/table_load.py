"""One table's line in the ledger."""

from dataclasses import dataclass, field

from .._sql.names import TableName
from .chunked_load import ChunkedLoad

# A table that is never read gathers no more transaction ids than this.
_MOST_XIDS = 100_000


@dataclass(slots=True, eq=False)
class TableLoad:
    # These three are known only to this process, and outlast a link.
    requested: bool = False
    requested_as: TableName | None = None
    """The name in the request, if it is an error for the table not to be published."""
    unfinished: bool = False
    """The consumer has forgotten the table's rows, and no load of them is under way."""

    # The rest is learnt from the log, and again by each new link.
    owed_at: int = 0
    """The LSN from which the log shows that this load is owed, or 0."""
    owed_last: int = 0
    """The latest commit that made it so."""
    carried_over: bool = False
    """A watermark says that the table was requested."""
    chunks: ChunkedLoad | None = None
    was_withheld: bool = False
    """The consumer has missed changes since it last had the whole table."""
    xids: set[int] = field(default_factory=set)
    """Transactions whose changes were streamed, and which a read may not see yet."""

    # Counters, by which a step notices that its table is no longer as it was.
    reasons: int = 0
    migrations: int = 0

    @property
    def state(self) -> tuple[int, int]:
        return self.reasons, self.migrations

    @property
    def is_withheld(self) -> bool:
        return bool(self.owed_at or self.unfinished)

    @property
    def must_begin(self) -> bool:
        """Whether the table needs a `SNAPSHOT`, be it the first or another."""
        if self.chunks is None or self.chunks.is_spoilt:
            return True
        return self.requested or self.carried_over or self.is_withheld

    @property
    def is_wanted(self) -> bool:
        reasons = self.requested, self.carried_over, self.is_withheld, self.chunks is not None
        return any(reasons)

    def request(self, name: TableName | None = None) -> None:
        if not self.must_begin:  # Otherwise the load that is about to begin will do.
            self.reasons += 1
        self.requested, self.requested_as = True, name or self.requested_as

    def owe(self, since: int, last: int) -> None:
        self.owed_at, self.owed_last = self.owed_at or since, max(self.owed_last, last)
        self.was_withheld = True
        self.reasons += 1

    def note_xid(self, xid: int) -> None:
        self.xids.add(xid)
        if len(self.xids) > _MOST_XIDS:
            self.xids.clear()
            self.reasons += 1  # The loader then waits for the table's writers instead.

    def begin(self, chunks: ChunkedLoad) -> None:
        self.forget_the_log()
        self.requested = self.unfinished = False
        self.requested_as = None
        self.chunks, self.was_withheld = chunks, chunks.bookmark.was_withheld

    def forget_the_log(self) -> None:
        self.owed_at = self.owed_last = 0
        self.carried_over, self.chunks = False, None
