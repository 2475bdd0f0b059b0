"""How far a stream's loads have come, for its statistics and its instruments."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import trio

from ..._api.instrument import LoadFinished, LoadStarted
from ..._util.observers import Observers


@dataclass(slots=True)
class Reading:
    """The table whose rows are being delivered."""

    table: str | None = None
    rows: int = 0
    estimate: int | None = None


class Tally:
    """Counts one attempt at a load, and tells the instruments when it starts and ends."""

    def __init__(self, slot: str, observers: Observers, tables: Iterable[object]) -> None:
        self.rows = 0
        self.tables_begun = 0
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
        self._slot = slot
        self._observers = observers

    def start(self, tables: Iterable[object]) -> Tally:
        return Tally(self._slot, self._observers, tables)

    @contextmanager
    def attempt(self, tables: Iterable[object]) -> Iterator[Tally]:
        tally, failure = self.start(tables), None
        try:
            yield tally
        except BaseException as error:
            failure = error
            raise
        finally:
            self.reading = Reading()
            tally.finish(failure)
