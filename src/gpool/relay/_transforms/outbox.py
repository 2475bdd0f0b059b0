"""Debezium's outbox routing: each row that is inserted into one table is an event to publish."""

import logging

from ... import InvalidConfigError
from ...cdc import Event
from ...cdc._event import table_oid
from ...postgres._sql.names import Table, TableName
from .._format import to_json
from .._source import Source
from .._topics import outbox_topic
from .record import NeedsTheSource, Record, Transform

_COLUMNS = ("id", "aggregatetype", "aggregateid", "payload")

_log = logging.getLogger("gpool.relay")


def outbox(table: Table) -> Transform:
    """Return a transform that sends this table's new rows to `PREFIX.outbox.event.TYPE`.

    `TYPE` is the row's `aggregatetype`. The key is its `aggregateid`, the value its `payload`,
    and the header `id` its `id`. The table's other records are dropped.
    """
    return Outbox(TableName.parse(table))


class Outbox(NeedsTheSource):
    def __init__(self, table: TableName) -> None:
        self._table = table

    def __repr__(self) -> str:
        return f"outbox({str(self._table)!r})"

    async def router(self, source: Source, prefix: str) -> "Router":
        table = await source.published_table(self._table, repr(self))
        if missing := [name for name in _COLUMNS if table.number_of(name) is None]:
            raise InvalidConfigError(
                f"{self!r}: the table lacks {', '.join(missing)}. "
                f"An outbox needs the columns {', '.join(_COLUMNS)}"
            )
        return Router(table.oid, table.name, prefix)


class Router:
    def __init__(self, oid: int, name: TableName, prefix: str) -> None:
        self._oid = oid
        self._name = name
        self._prefix = prefix
        self._has_warned = False

    def route(self, record: Record, event: Event) -> Record | None:
        # The OID follows the table through a rename, and the name finds one that replaces it.
        if table_oid(event) != self._oid and (event.schema, event.table) != self._name:
            return record
        if record.op == "u" or "__debezium.oldkey" in record.headers:
            if not self._has_warned:
                _log.warning("rows of the outbox %s are updated, which sends nothing", self._name)
            self._has_warned = True
            return None
        if record.op not in ("c", "r"):
            return None
        row = record.value["after"]
        if missing := [name for name in _COLUMNS if name not in row]:
            raise InvalidConfigError(f"a row of the outbox {self._name} lacks {', '.join(missing)}")
        if row["aggregatetype"] in (None, ""):
            raise InvalidConfigError(
                f"a row of the outbox {self._name} has no aggregatetype, and so no topic. "
                "Put a transform before outbox() that gives it one, or drops it"
            )
        return record.replace(
            topic=outbox_topic(self._prefix, _text(row["aggregatetype"])),
            key=row["aggregateid"],
            value=row["payload"],
            headers=record.headers | {"id": _text(row["id"])},
        )


def _text(value: object) -> str:
    return value if isinstance(value, str) else to_json(value)
