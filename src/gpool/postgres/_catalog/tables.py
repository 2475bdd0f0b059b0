"""The published tables as a load reads them: with the rows and columns that the stream has."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from ...cdc import Column
from ...cdc._event import Subject
from .._pgoutput.facts import Type
from .._sql.names import TableName
from .._wire.link import Link
from .queries import array, query, query_tables, quote_stored, version_of

# A type's name has its schema unless it is built in, whatever the session's search path.
_TYPE_NAME = """
SELECT CASE WHEN typnamespace <> 'pg_catalog'::regnamespace AND pg_type_is_visible(y.oid)
  THEN typnamespace::regnamespace || '.' ELSE '' END || format_type(y.oid, a.atttypmod)
FROM pg_type y WHERE y.oid = a.atttypid
"""

_TYPE_NAMES = f"""
SELECT a.atttypid, a.atttypmod, coalesce(({_TYPE_NAME}), '')
FROM unnest({{}}::oid[], {{}}::int[]) a(atttypid, atttypmod)
"""

# A domain may stand on another. Built-in types have OIDs below 10,000.
_BASE_TYPE = """
WITH RECURSIVE under(oid) AS (
  SELECT typbasetype FROM pg_type WHERE oid = a.atttypid
  UNION ALL SELECT typbasetype FROM pg_type JOIN under USING (oid))
SELECT coalesce(max(oid::int8), 0) FROM under WHERE oid < 10000
"""

# Row filters and column lists are read as JSON, because 14 has no such columns.
FIELDS = f"""
c.oid, n.nspname, c.relname, c.relkind = 'p', to_jsonb(t) ->> 'rowfilter',
  (SELECT json_agg(json_build_array(a.attnum, a.attname, a.atttypid::int8, a.atttypmod,
      c.relreplident = 'f' OR EXISTS (
        SELECT FROM pg_index i WHERE i.indrelid = c.oid AND i.indimmediate
          AND CASE c.relreplident WHEN 'd' THEN i.indisprimary WHEN 'i' THEN i.indisreplident END
          AND a.attnum = ANY ((i.indkey::int2[])[0:i.indnkeyatts - 1])),
      ({_TYPE_NAME}), ({_BASE_TYPE})) ORDER BY a.attnum)
    FROM pg_attribute a WHERE a.attrelid = c.oid AND a.attnum > 0 AND NOT a.attisdropped
      AND (a.attgenerated = '' OR {{}}::bool)
      AND coalesce(to_jsonb(t) -> 'attnames' ? a.attname::text, true)),
  (SELECT conkey FROM pg_constraint WHERE conrelid = c.oid AND contype = 'p')"""

_TABLES = f"""
SELECT {FIELDS},
  ARRAY(SELECT s.oid FROM pg_class s WHERE s.relkind = 'r'
      AND s.oid = ANY (c.oid || ARRAY(SELECT relid::oid FROM pg_partition_tree(c.oid)))
      AND s.relfilenode = pg_relation_filenode(s.oid) ORDER BY 1)
FROM pg_publication_tables t
JOIN pg_namespace n ON n.nspname = t.schemaname
JOIN pg_class c ON (c.relnamespace, c.relname) = (n.oid, t.tablename)
WHERE t.pubname = {{}} AND n.nspname <> 'gpool_tracking'
  AND (c.oid IN (SELECT unnest({{}}::oid[])) OR {{}}::bool) ORDER BY 2, 3
"""

# Casts to and from `regclass` use the live catalog, as the parser does, and not the snapshot.
# A session hears of others' DDL only when it takes a new lock, so the query first takes one.
_LIVE_NAME = "SELECT pg_relation_size('pg_catalog.pg_am'); SELECT {}::oid::regclass::text"


@dataclass(frozen=True)
class PublishedTable:
    name: TableName
    subject: Subject
    column_numbers: tuple[int, ...]
    key_is_partial: bool
    """Whether part of the primary key is not published."""
    partitioned: bool
    row_filter: str
    storage: tuple[int, ...]
    """Differs once the table is rewritten or truncated, or its partitions change."""

    @property
    def oid(self) -> int:
        return self.subject.oid

    def select(self, live_name: str) -> str:
        """Return a query for the published columns of every row."""
        columns = ", ".join(quote_stored(column.name) for column in self.subject.columns)
        return f"SELECT {columns} FROM {'' if self.partitioned else 'ONLY '}{live_name}"


async def describe(
    link: Link, publication: str, only: Collection[int] | None
) -> list[PublishedTable]:
    """Return the published tables in order of name: those whose OIDs are in `only`, or all."""
    if only is not None and not only:
        return []
    # Before 18 the stream never has generated columns, whatever the view lists.
    generated = str(version_of(link) >= 18)
    rows = await query_tables(
        link, _TABLES, generated, publication, array(only or ()), str(only is None)
    )
    return [table_in(fields, tuple(leaves)) for *fields, leaves in rows]


def table_in(fields: Sequence[Any], storage: tuple[int, ...]) -> PublishedTable:
    """Read a row of `FIELDS`."""
    oid, schema, table, partitioned, row_filter, described, key = fields
    found = {number: rest for number, *rest in described or ()}
    partial = not found.keys() >= set(key or ())
    in_key = () if partial else key or ()
    columns = tuple(
        Column(name, type_oid, modifier, is_key, type_name, number in in_key, base)
        for number, (name, type_oid, modifier, is_key, type_name, base) in found.items()
    )
    return PublishedTable(
        name=TableName(schema, table),
        subject=Subject(schema, table, columns, oid=oid),
        column_numbers=tuple(found),
        key_is_partial=partial,
        partitioned=partitioned,
        row_filter=row_filter or "true",
        storage=storage,
    )


async def type_names(link: Link, types: Collection[Type]) -> list[tuple[Type, str]]:
    oids, modifiers = array(each[0] for each in types), array(each[1] for each in types)
    rows = await query(link, _TYPE_NAMES, oids, modifiers)
    return [((oid, modifier), name) for oid, modifier, name in rows]


async def live_name(link: Link, oid: int) -> str | None:
    """Return what SQL must call a table at this moment, or `None` if it has been dropped."""
    [(name,)] = await query(link, _LIVE_NAME, str(oid))
    return None if name.isdigit() else str(name)
