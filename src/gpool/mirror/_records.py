"""What a mirror remembers in its target, in the same transactions as the rows. No I/O.

Targets keep these records for ever, so the format must stay readable. Each is a JSON object with a
`version`, under a text key:

- `mirror NAME` has the checkpoint. It is null until the first load has begun on a table.
- `table ["SCHEMA", "NAME"]` describes the target's table of that name, and says whose it is.
"""

import enum
import json
import uuid
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from ..postgres._sql.names import TableName
from ._errors import MirrorError
from ._table import OWN_SCHEMA, Field, Table, ValueType

VERSION = 1
MIRRORS, TABLES = "mirror ", "table "


class State(enum.StrEnum):
    LIVE = "live"
    LOADING = "loading"  # Its rows go to its staging table.
    DUE = "due"  # The stream is going to load it.
    STALE = "stale"  # The mirror must ask for its load.
    FORGOTTEN = "forgotten"  # The mirror has started over, and the stream has not named it since.


@dataclass(eq=False)
class Entry:
    """One of the source's tables, and its copy."""

    source: TableName
    oid: int
    """0 for an inherited table, until an event tells what the source's is like."""
    table: Table
    created: bool
    state: State
    loaded_rows: int = 0
    staging_name: str = field(default_factory=lambda: f"load_{uuid.uuid4().hex}")
    membership: int = 0
    """Without `schema_changes`, what `Source.memberships` gave for it before its last load."""
    is_checking: bool = False
    """Whether its load is for `verify`. This is not stored, so the next run takes it for a reload,
    which is always safe."""

    @property
    def staging(self) -> Table:
        return self.staging_for(self.table)

    def staging_for(self, table: Table) -> Table:
        fields = tuple(each._replace(in_primary_key=False) for each in table.fields)
        return Table(OWN_SCHEMA, self.staging_name, fields)


def mirror_name(slot: str, schema_map: Mapping[str, str]) -> str:
    """Two sources can have slots of one name, so a mirror is known by its map as well."""
    return f"{slot} {json.dumps(schema_map, sort_keys=True)}" if schema_map else slot


def table_key(table: Table) -> str:
    return TABLES + json.dumps([table.schema, table.name])


def parse(text: str) -> dict[str, Any]:
    try:
        found = json.loads(text)
    except ValueError:
        found = None
    if not isinstance(found, dict) or found.get("version") != VERSION:
        raise MirrorError(
            f"cannot read the record {text!r:.200} in the target's schema {OWN_SCHEMA}: it is "
            "damaged, or was written by a later version of gpool"
        )
    return found


class Records:
    """One mirror's records, and which of them have changed since the last commit."""

    def __init__(self, name: str, stored: Mapping[str, str]) -> None:
        self.name = name
        self.exist = MIRRORS + name in stored
        progress = parse(stored[MIRRORS + name]) if self.exist else {}
        self.checkpoint: str | None = progress.get("checkpoint")
        self.drifted: set[int] = set(progress.get("drifted", ()))
        """The OIDs of tables in which a run met drift. The events that met it are still to come."""
        tables = (parse(text) for key, text in stored.items() if key.startswith(TABLES))
        entries = (_read_entry(each) for each in tables if each["mirror"] == name)
        self._entries = {entry.source: entry for entry in entries}
        self._by_oid = {entry.oid: entry for entry in self if entry.state is not State.FORGOTTEN}
        self._changed: dict[str, Entry | None] = {}

    def __iter__(self) -> Iterator[Entry]:
        return iter(list(self._entries.values()))

    def named(self, source: TableName) -> Entry | None:
        return self._entries.get(source)

    def find(self, source: TableName, oid: int) -> Entry | None:
        """Look for a table by its OID if that is known, since its name may have changed hands."""
        named = self.named(source)
        if named is not None and (named.oid == oid or not oid):
            return named
        found = self._by_oid.get(oid)
        if oid and found and found.oid == oid and found.state is not State.FORGOTTEN:
            return found
        return named if named and (not named.oid or named.state is State.FORGOTTEN) else None

    def owner_of(self, table: Table, stored: Mapping[str, str]) -> str | None:
        """Say which mirror has a table of this name, given the records under its key."""
        if (key := table_key(table)) in self._changed:
            return self.name if self._changed[key] else None
        return parse(stored[key])["mirror"] if key in stored else None

    def put(self, entry: Entry) -> None:
        """Note that `entry` is new or has changed. Remove it first to change either name."""
        self._entries[entry.source] = self._changed[table_key(entry.table)] = entry
        if entry.state is not State.FORGOTTEN:  # Its OID may be from another server.
            self._by_oid[entry.oid] = entry

    def remove(self, entry: Entry) -> None:
        del self._entries[entry.source]
        if self._by_oid.get(entry.oid) is entry:
            del self._by_oid[entry.oid]
        self._changed[table_key(entry.table)] = None

    @property
    def changed(self) -> dict[str, Entry | None]:
        """The entries that the next commit will store or remove, under their tables' keys."""
        return dict(self._changed)

    def take_changes(self) -> dict[str, str | None]:
        """Return what the next commit must store."""
        changed, self._changed = self._changed, {}
        progress = {"checkpoint": self.checkpoint, "drifted": sorted(self.drifted)}
        fields = {key: entry and self._write_entry(entry) for key, entry in changed.items()}
        return {
            key: json.dumps({"version": VERSION} | each) if each else None
            for key, each in (fields | {MIRRORS + self.name: progress}).items()
        }

    def _write_entry(self, entry: Entry) -> dict[str, Any]:
        table = entry.table
        return {
            "mirror": self.name,
            "source": entry.source,
            "oid": entry.oid,
            "target": [table.schema, table.name],
            "fields": [each._asdict() | {"type": each.type._asdict()} for each in table.fields],
            "key_is_deferrable": table.key_is_deferrable,
            "created": entry.created,
            "state": entry.state,
            "loaded_rows": entry.loaded_rows,
            "staging": entry.staging_name,
            "membership": entry.membership,
        }


def _read_entry(found: dict[str, Any]) -> Entry:
    fields = tuple(
        Field(**each | {"type": ValueType(**each["type"]), "declared": tuple(each["declared"])})
        for each in found["fields"]
    )
    schema, name = found["target"]
    return Entry(
        TableName(*found["source"]),
        found["oid"],
        Table(schema, name, fields, found["key_is_deferrable"]),
        found["created"],
        State(found["state"]),
        found["loaded_rows"],
        found["staging"],
        found["membership"],
    )
