"""How far a stream's loads have come, for its statistics and its instruments."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import trio

from ..._api.instrument import LoadFinished, LoadStarted
from ..._util.observers import Observers
from ...cdc import PublicationWarning
from .._catalog.publications import Published
from .._sql.names import TableName


@dataclass(slots=True)
class Reading:
    """The table whose rows are being delivered."""

    table: str | None = None
    rows: int = 0
    estimate: int | None = None


class Wait(NamedTuple):
    """What a load is waiting for."""

    what: str
    pid: int | None = None


class Tally:
    """Counts one attempt at a load, and tells the instruments when it starts and ends."""

    def __init__(self, slot: str, observers: Observers, tables: Iterable[object]) -> None:
        self.rows = 0
        self._slot = slot
        self._observers = observers
        self._tables = tuple(map(str, tables))
        self._started = trio.current_time()
        observers.tell("load_started", LoadStarted(slot_name=slot, tables=self._tables))

    def finish(self, error: BaseException | None = None) -> None:
        record = LoadFinished(
            slot_name=self._slot,
            tables=self._tables,
            rows=self.rows,
            duration=trio.current_time() - self._started,
            error=error,
        )
        self._observers.tell("load_finished", record)


class Progress:
    def __init__(self, slot: str, observers: Observers) -> None:
        self.reading = Reading()
        self.wait: Wait | None = None
        self.in_attempt: dict[int, bool] = {}
        """The tables of the snapshot that is being delivered, and whether each has been begun."""
        self._names: dict[int, TableName] = {}
        self._slot = slot
        self._observers = observers

    def learn_name(self, oid: int, name: TableName) -> None:
        self._names[oid] = name

    def learn_names(self, published: Published) -> None:
        self._names = {oid: name for name, oid in published.names.items()}

    def name_of(self, oid: int) -> str:
        return str(self._names.get(oid) or f"the table with OID {oid}")

    def warn_of_lapse(self, oid: int) -> None:
        message = (
            f"{self.name_of(oid)} has left the publication in the middle of its load, so you have "
            "only a part of its rows, and no LOADED will come"
        )
        self._observers.warn(PublicationWarning(message))

    def waiting(self, wanted: Iterable[int], published: Published) -> set[str]:
        """Name the tables that are wanted and are not being read."""
        names = self._names | {oid: name for name, oid in published.names.items()}
        oids = {oid for oid in (*wanted, *self.in_attempt) if not self.in_attempt.get(oid)}
        return {str(names[oid]) for oid in oids if oid in names} - {self.reading.table}

    def start(self, tables: Iterable[object]) -> Tally:
        return Tally(self._slot, self._observers, tables)

    @contextmanager
    def attempt(self, tables: dict[int, TableName]) -> Iterator[Tally]:
        tally, failure = self.start(tables.values()), None
        self._names |= tables
        self.in_attempt = dict.fromkeys(tables, False)
        try:
            yield tally
        except BaseException as error:
            failure = error
            raise
        finally:
            self.reading, self.in_attempt = Reading(), {}
            tally.finish(failure)
