"""The published tables as a load reads them: with the rows and columns that the stream has."""

from collections.abc import Collection
from dataclasses import dataclass

from ...cdc import Column
from ...cdc._event import Subject
from .._sql.names import TableName
from .._wire.link import Link
from .queries import query, quote_stored, version_of

# Row filters and column lists are read as JSON, because 14 has no such columns.
_TABLES = """
SELECT c.oid, n.nspname, c.relname, c.relkind = 'p', to_jsonb(t) ->> 'rowfilter',
  (SELECT json_agg(json_build_array(a.attnum, a.attname, a.atttypid::int8, a.atttypmod,
      c.relreplident = 'f' OR EXISTS (
        SELECT FROM pg_index i WHERE i.indrelid = c.oid AND i.indimmediate
          AND CASE c.relreplident WHEN 'd' THEN i.indisprimary WHEN 'i' THEN i.indisreplident END
          AND a.attnum = ANY ((i.indkey::int2[])[0:i.indnkeyatts - 1]))) ORDER BY a.attnum)
    FROM pg_attribute a WHERE a.attrelid = c.oid AND a.attnum > 0 AND NOT a.attisdropped
      AND (a.attgenerated = '' OR {}::bool)
      AND coalesce(to_jsonb(t) -> 'attnames' ? a.attname::text, true)),
  ARRAY(SELECT s.oid FROM pg_class s WHERE s.relkind = 'r'
      AND s.oid = ANY (c.oid || ARRAY(SELECT relid::oid FROM pg_partition_tree(c.oid)))
      AND s.relfilenode = pg_relation_filenode(s.oid) ORDER BY 1)
FROM pg_publication_tables t
JOIN pg_namespace n ON n.nspname = t.schemaname
JOIN pg_class c ON (c.relnamespace, c.relname) = (n.oid, t.tablename)
WHERE t.pubname = {} ORDER BY 2, 3
"""

# Casts to and from `regclass` use the live catalog, as the parser does, and not the snapshot.
# A session hears of others' DDL only when it takes a new lock, so the query first takes one.
_LIVE_NAME = "SELECT pg_relation_size('pg_catalog.pg_am'); SELECT {}::oid::regclass::text"


@dataclass(frozen=True)
class PublishedTable:
    name: TableName
    subject: Subject
    column_numbers: tuple[int, ...]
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
    tables = []
    # Before 18 the stream never has generated columns, whatever the view lists.
    rows = await query(link, _TABLES, str(version_of(link) >= 18), publication)
    for oid, schema, table, partitioned, row_filter, described, leaves in rows:
        name = TableName(schema, table)
        if only is None or oid in only:
            numbers = tuple(column[0] for column in described or ())
            columns = tuple(Column(*column[1:]) for column in described or ())
            subject = Subject(schema, table, columns, oid=oid)
            tables.append(
                PublishedTable(
                    name, subject, numbers, partitioned, row_filter or "true", (*leaves,)
                )
            )
    return tables


async def live_name(link: Link, oid: int) -> str | None:
    """Return what SQL must call a table at this moment, or `None` if it has been dropped."""
    [(name,)] = await query(link, _LIVE_NAME, str(oid))
    return None if name.isdigit() else str(name)
