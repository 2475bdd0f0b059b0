"""What a stream remembers about its loads. It outlives any one link, and does no I/O."""

from collections.abc import Iterable

from ...cdc import Event
from .._sql.names import TableName


class Loads:
    def __init__(self) -> None:
        self.requested: list[TableName] = []
        self.unfinished: set[tuple[str | None, str]] = set()
        """The tables that a load has begun. Until it ends, the consumer may lack their rows."""
        self.table: str | None = None
        self.rows = 0
        self.estimate: int | None = None

    def request(self, tables: Iterable[TableName]) -> None:
        self.requested += tables

    def requests_served(self, count: int) -> None:
        del self.requested[:count]

    def table_begun(self, table: TableName, estimate: int) -> None:
        self.unfinished.add(table)
        self.table, self.rows, self.estimate = str(table), 0, estimate

    def rows_read(self, count: int) -> None:
        self.rows += count

    def completed(self) -> None:
        self.unfinished.clear()

    def reading_stopped(self) -> None:
        self.table, self.rows, self.estimate = None, 0, None

    def between_tries(self, events: list[Event]) -> list[Event]:
        """Return what to deliver of the changes that lie between a broken load and its next try.

        Changes to the unfinished tables are left out: the consumer may lack their rows, and the
        next try includes them. The others join the load's transaction, because a consumer that
        committed at their end would commit half a table.
        """
        events = [event for event in events if (event.schema, event.table) not in self.unfinished]
        for event in events:
            event.ends_transaction = False
        return events
