"""Leaves columns out of every record, and keeps doing so when they or their tables are renamed.

A mask names a table and a column. What is masked is a *pin*: the OID of that table and the number
of that column, which no rename changes. Pins are stored with the relay's progress, so a column
stays masked after a restart too, even if another has taken its name meanwhile.

Each pin has a *label*, a checksum of the name under which it was masked. A pin is given up in
only two ways. Either its column still has that name, and no mask names it any more. Or its column
has been dropped, and the relay has passed the last change that could hold a value of it.

The stored text is `CLUSTER:OID.NUMBER.LABEL,...`. OIDs mean nothing in another cluster.
"""

import logging
import re
import zlib
from collections.abc import Iterable
from typing import NamedTuple, Self

from ... import InvalidConfigError
from ...cdc import Column, Event
from ...cdc._event import table_oid
from ...postgres._sql.names import Table, TableName, check_name
from .._format import key_columns
from .._source import Catalog, CatalogTable, Source
from .locating import locate
from .record import NeedsTheSource, Transform

_PIN = re.compile(r"(\d+)\.(\d+)\.([0-9a-f]{8})")
_MOST_SHAPES = 10_000

_log = logging.getLogger("gpool.relay")


def mask(table: Table, *columns: str) -> Transform:
    """Return a transform that leaves these columns out. It runs first, wherever it is listed."""
    if not columns:
        raise InvalidConfigError("mask takes a table, and then one or more of its columns")
    return Mask(TableName.parse(table), tuple(check_name(c, "column name") for c in columns))


class Mask(NeedsTheSource):
    def __init__(self, table: TableName, columns: tuple[str, ...]) -> None:
        self.table = table
        self.columns = columns

    def __repr__(self) -> str:
        return f"mask({', '.join(map(repr, [str(self.table), *self.columns]))})"


class _Pin(NamedTuple):
    oid: int
    number: int


def _label(table: TableName, column: str) -> str:
    return f"{zlib.crc32(ascii((*table, column)).encode()):08x}"


class Masks:
    """All the masks of one run."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._catalog = Catalog(cluster="", lsn=0, tables={})
        self._wanted: dict[TableName, set[str]] = {}
        # The masks of each table that has had one of those names, now or before.
        self._names_of: dict[int, set[TableName]] = {}
        self._pins: dict[_Pin, str] = {}  # Each with its label.
        self._last_called: dict[_Pin, str] = {}
        self._earlier_labels: set[str] = set()  # Those that the last run stored.
        self._dropped_by: dict[_Pin, int] = {}  # An LSN that is later than the column's drop.
        # The tables and columns that events have shown. Holding a tuple keeps its `id` unique.
        self._shapes: dict[tuple[int, str, str, int], tuple[Column, ...]] = {}
        self._warnings: set[str] = set()

    def __bool__(self) -> bool:
        return bool(self._wanted or self._pins)

    def __str__(self) -> str:
        pins = [f"{pin.oid}.{pin.number}.{label}" for pin, label in sorted(self._pins.items())]
        return f"{self._catalog.cluster}:{','.join(pins)}" if pins else ""

    @classmethod
    async def checked(cls, given: list[Mask], source: Source) -> Self:
        masks = cls(source)
        for each in given:
            await masks.add(each)
        return masks

    async def add(self, mask: Mask) -> None:
        """Take on a mask, or refuse it."""
        table = await self._source.published_table(mask.table, repr(mask))
        for column in mask.columns:
            if (number := table.number_of(column)) is None:
                raise InvalidConfigError(
                    f"{mask!r}: {table.name} has no column {column!r}; its columns are "
                    f"{', '.join(table.columns.values())}. If it has been renamed, give its new "
                    "name. If it has been dropped, take it out of the mask"
                )
            if number in table.key:
                raise _key_is_masked(table.name, column)
            self._pins[_Pin(table.oid, number)] = _label(table.name, column)
        self._wanted.setdefault(table.name, set()).update(mask.columns)
        self._names_of.setdefault(table.oid, set()).add(table.name)

    async def restore(self, stored: str) -> None:
        """Take on the pins of earlier runs, except for those whose masks have been removed."""
        cluster, _, listed = stored.partition(":")
        pins = {_Pin(int(oid), int(n)): label for oid, n, label in _PIN.findall(listed)}
        if not (pins or self):
            return
        catalog = await self._source.catalog({pin.oid for pin in [*pins, *self._pins]})
        wanted = {_label(name, c): name for name, columns in self._wanted.items() for c in columns}
        for pin, label in pins.items() if cluster == catalog.cluster else ():
            if label in wanted:
                self._names_of.setdefault(pin.oid, set()).add(wanted[label])
            elif label == _present_label(pin, catalog):
                continue
            self._pins.setdefault(pin, label)
            self._earlier_labels.add(label)
        self._learn(catalog)

    async def prepare_for(self, events: Iterable[Event]) -> None:
        """Read the catalog again if an event shows that a table may have changed."""
        new, xids = {}, set()
        for event in events:
            shape = table_oid(event), event.schema, event.table, id(event.columns)
            if event.table and shape not in self._shapes:
                new[shape] = event.columns
                xids.add(event.xid)
        if not new:
            return
        for oid, schema, table, _ in new:
            if (name := TableName(schema, table)) in self._wanted:
                self._names_of.setdefault(oid, set()).add(name)
        oids = {*self._names_of, *(pin.oid for pin in self._pins)}
        self._learn(await self._source.catalog(oids, self._wanted, after=xids))
        self._shapes = (self._shapes if len(self._shapes) < _MOST_SHAPES else {}) | new

    def _learn(self, catalog: Catalog) -> None:
        self._catalog = catalog
        for each in catalog.tables.values():
            self._pin_by_name(each)
        self._pin_relatives()
        for pin, label in self._pins.items():
            table = catalog.tables.get(pin.oid)
            if table is None or pin.number not in table.columns:
                self._dropped_by.setdefault(pin, catalog.lsn)
                continue
            self._dropped_by.pop(pin, None)
            self._last_called[pin] = column = table.columns[pin.number]
            if table.is_sent_as_partitions:
                raise InvalidConfigError(
                    f"cannot mask {table.name}, since its changes come under the names of its "
                    "partitions. Set the publication's publish_via_partition_root"
                )
            if label != _label(table.name, column):
                self._warn(f"the column {column!r} of {table.name} was renamed, and stays masked")

    def _pin_by_name(self, table: CatalogTable) -> None:
        if table.name in self._wanted:
            self._names_of.setdefault(table.oid, set()).add(table.name)
        for name in self._names_of.get(table.oid, ()):
            for column in self._wanted[name]:
                if (number := table.number_of(column)) is not None:
                    pin = _Pin(table.oid, number)
                    if name == table.name or pin not in self._pins:
                        self._pins[pin] = _label(name, column)

    def _pin_relatives(self) -> None:
        """Mask the same column in the other tables whose events can hold a table's rows."""
        tables, unvisited, visited = self._catalog.tables, list(self._pins), set(self._pins)
        while unvisited:
            pin = unvisited.pop()
            if (table := tables.get(pin.oid)) is None or pin.number not in table.columns:
                continue
            column = table.columns[pin.number]
            for relative in (tables[oid] for oid in table.relatives):
                if (number := relative.number_of(column)) is not None:
                    self._pins[found := _Pin(relative.oid, number)] = _label(relative.name, column)
                    if found not in visited:
                        visited.add(found)
                        unvisited.append(found)

    def passed(self, lsn: int) -> None:
        """Note that the broker has every change before `lsn`."""
        for pin in [pin for pin, dropped in self._dropped_by.items() if dropped < lsn]:
            del self._pins[pin], self._dropped_by[pin]
            self._last_called.pop(pin, None)

    def columns_of(self, event: Event) -> frozenset[str]:
        """Name the columns to leave out of an event that `prepare_for` has seen."""
        oid, where = table_oid(event), TableName(event.schema, event.table)
        names, table = [column.name for column in event.columns], self._catalog.tables.get(oid)
        key = {column.name for column in key_columns(event.columns)}
        wanted = {column for name in self._names_of.get(oid, ()) for column in self._wanted[name]}
        masked = set(wanted)
        aliases = wanted | {name for name in names if _label(where, name) in self._earlier_labels}
        for pin in (pin for pin in self._pins if pin.oid == oid):
            last_called = {self._last_called[pin]} if pin in self._last_called else set()
            found = locate(pin.number, names, table, aliases | last_called)
            if len(found) > 1:
                self._warn(
                    f"{where} has been altered or dropped since some changes were made. In those "
                    f"the masked column may be any of {', '.join(found)}, so all that are not in "
                    "the key are left out"
                )
                found = [name for name in found if name not in key] or found
            masked.update(found, last_called - {*names})
        if in_key := masked & key:
            raise _key_is_masked(where, min(in_key))
        return frozenset(masked)

    def _warn(self, message: str) -> None:
        if message not in self._warnings:
            self._warnings.add(message)
            _log.warning("%s", message)


def _present_label(pin: _Pin, catalog: Catalog) -> str | None:
    table = catalog.tables.get(pin.oid)
    if table is None or pin.number not in table.columns:
        return None
    return _label(table.name, table.columns[pin.number])


def _key_is_masked(table: TableName, column: str) -> InvalidConfigError:
    return InvalidConfigError(
        f"cannot mask the column {column!r} of {table}: it is part of the primary key or the "
        "replica identity, by which consumers know a row"
    )
