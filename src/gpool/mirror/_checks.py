"""Tells the loads that `verify` asked for from all others. No I/O.

A load fills a staging table, which equals the source at the place in the stream where it ends.
If the copy has gone on taking the table's changes meanwhile, the two can be compared there, with
no false alarm and no long snapshot on the source. Such a load is a *check*.

When in doubt, a load is not a check. It then replaces the copy's rows, and `verify` asks again.
"""

from collections.abc import Iterable

from ..postgres._sql.names import TableName
from ._target import Difference


class Checks:
    def __init__(self) -> None:
        self._asked: set[int] = set()
        self._results: dict[int, list[Difference]] = {}
        self._reloads: set[TableName] = set()

    def ask(self, oids: Iterable[int]) -> None:
        for oid in oids:
            self._asked.add(oid)
            self._results.pop(oid, None)

    def note_reload(self, tables: Iterable[TableName]) -> None:
        """The stream may serve a reload and a check with one load, which must then be a reload."""
        self._reloads.update(tables)

    def note_rename(self, old: tuple[str, str], new: tuple[str, str]) -> None:
        if asked := self._reloads & {TableName(*old), TableName(None, old[1])}:
            self._reloads = self._reloads - asked | {TableName(*new)}

    def is_check(self, oid: int, name: TableName) -> bool:
        return oid in self._asked and self._reloads.isdisjoint([name, (None, name.name)])

    def load_ended(self, oid: int, name: TableName, found: list[Difference] | None) -> None:
        """`found` is `None` if the load replaced the copy's rows."""
        self._asked.discard(oid)
        if found is None:
            self._reloads -= {name, TableName(None, name.name)}
        else:
            self._results[oid] = found

    def take_result(self, oid: int) -> list[Difference] | None:
        return self._results.pop(oid, None)
