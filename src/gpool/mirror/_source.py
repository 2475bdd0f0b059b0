"""What a mirror asks its source, beside the stream.

The catalog knows only the present, and a stream may be far behind. So no answer from here decides
which rows the copy has.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from ..cdc import Column
from ..postgres._catalog.publications import Published
from ..postgres._replication.consumers import (
    config_of,
    fetch_from_source,
    has_slot,
    published_tables,
    settings_of,
)
from ._table import UNKNOWN_TYPE, Field, ValueType

if TYPE_CHECKING:
    from ..postgres import Subscriber

# Goes down from the type `a.atttypid` through domains and arrays. An array of a domain over an
# array has no base type with the same text, so the way down stops at the second array.
BASE_TYPE = """
WITH RECURSIVE under(depth, oid, modifier, is_array) AS (
  SELECT 0, a.atttypid, a.atttypmod, false
  UNION ALL
  SELECT depth + 1, CASE typtype WHEN 'd' THEN typbasetype ELSE typelem END,
    CASE typtype WHEN 'd' THEN typtypmod ELSE modifier END, is_array OR typtype <> 'd'
  FROM under JOIN pg_catalog.pg_type y USING (oid)
  WHERE CASE typtype WHEN 'd' THEN NOT (is_array AND typcategory = 'A')
    ELSE y.oid = (SELECT typarray FROM pg_catalog.pg_type e WHERE e.oid = y.typelem) END)
SELECT nspname::text, typname::text, y.oid::int8, modifier, is_array, typtype = 'e' AS is_enum
FROM under JOIN pg_catalog.pg_type y USING (oid)
JOIN pg_catalog.pg_namespace n ON n.oid = typnamespace ORDER BY depth DESC LIMIT 1
"""
_TYPES = f"""
SELECT a.atttypid::int8, a.atttypmod, base.*
FROM unnest($1::oid[], $2::int[]) a(atttypid, atttypmod), LATERAL ({BASE_TYPE}) base
"""
_LISTED = """
SELECT prrelid::int8, r.oid::int8 FROM pg_catalog.pg_publication_rel r
JOIN pg_catalog.pg_publication p ON p.oid = prpubid WHERE pubname = $1
"""
_IMMEDIATE_KEY = """
SELECT attname::text FROM pg_catalog.pg_constraint
JOIN pg_catalog.pg_attribute ON attrelid = conrelid AND attnum = ANY (conkey)
WHERE conrelid = $1::oid AND contype = 'p' AND NOT condeferrable
"""
_GENERATED = """
SELECT attrelid::int8, attname::text FROM pg_catalog.pg_attribute
WHERE attrelid = ANY ($1::oid[]) AND attgenerated <> '' AND NOT attisdropped ORDER BY attnum
"""


class Source:
    def __init__(self, subscriber: Subscriber, schema_map: Mapping[str, str]) -> None:
        self.slot, self.has_schema_changes = settings_of(subscriber)
        self._subscriber = subscriber
        self._schema_map = schema_map
        self._types: dict[tuple[int, int], ValueType] = {}

    def target_schema(self, schema: str) -> str:
        """Return the name that one of the source's schemas has in the target."""
        return self._schema_map.get(schema, schema)

    async def fetch(self, sql: str, *args: object) -> list[tuple[Any, ...]]:
        """Run a query on a new connection to the source."""
        return await fetch_from_source(self._subscriber, sql, *args)

    async def has_slot(self) -> bool:
        return await has_slot(self._subscriber)

    async def published(self) -> Published:
        return await published_tables(self._subscriber)

    async def memberships(self) -> dict[int, int]:
        """For each published table's OID, a number that changes if it leaves and comes back."""
        oids = (await self.published()).names.values()
        listed = dict(await self.fetch(_LISTED, config_of(self._subscriber).publication))
        return {oid: listed.get(oid, 0) for oid in oids}

    async def learn_of(self, names: Iterable[tuple[str, str]]) -> None:  # noqa: ASYNC910
        """Have the subscriber read its tables again, unless it knows all of these."""
        if not all(map(self._subscriber.is_tracking, names)):
            await self.published()

    async def fields(self, columns: tuple[Column, ...]) -> tuple[Field, ...]:
        declared = [(column.type_oid, column.type_modifier) for column in columns]
        if unknown := set(declared) - self._types.keys():
            rows = await self.fetch(_TYPES, *map(list, zip(*unknown, strict=True)))
            self._types |= dict.fromkeys(unknown, UNKNOWN_TYPE)
            self._types |= {(oid, modifier): ValueType(*base) for oid, modifier, *base in rows}
        return tuple(
            Field(c.name, self._types[each], each, c.type_name, c.is_key, c.in_primary_key)
            for c, each in zip(columns, declared, strict=True)
        )

    async def immediate_key(self, oid: int) -> set[str]:
        """Return the columns of a table's primary key, unless that is deferrable."""
        return {name for (name,) in await self.fetch(_IMMEDIATE_KEY, oid)}

    async def generated_columns(self, oids: Iterable[int]) -> list[tuple[int, str]]:
        return [(oid, name) for oid, name in await self.fetch(_GENERATED, list(oids))]
