"""The published tables as a load reads them: with the rows and columns that the stream has."""

from collections.abc import Collection
from dataclasses import dataclass

from ..._errors import InvalidConfigError
from ...cdc import Column
from ...cdc._event import Subject
from .._sql.names import TableName, quote
from .._wire.link import Link
from .queries import query, version_of

# Row filters and column lists are read as JSON, because 14 has no such columns.
_TABLES = """
SELECT c.oid, n.nspname, c.relname, c.relkind = 'p', to_jsonb(t) ->> 'rowfilter',
  (SELECT json_agg(json_build_array(a.attname, a.atttypid::int8, a.atttypmod,
      c.relreplident = 'f' OR EXISTS (
        SELECT FROM pg_index i WHERE i.indrelid = c.oid AND i.indimmediate
          AND CASE c.relreplident WHEN 'd' THEN i.indisprimary WHEN 'i' THEN i.indisreplident END
          AND a.attnum = ANY ((i.indkey::int2[])[0:i.indnkeyatts - 1]))) ORDER BY a.attnum)
    FROM pg_attribute a WHERE a.attrelid = c.oid AND a.attnum > 0 AND NOT a.attisdropped
      AND (a.attgenerated = '' OR {}::bool)
      AND coalesce(to_jsonb(t) -> 'attnames' ? a.attname::text, true)),
  ARRAY(SELECT s.oid FROM pg_class s WHERE s.relkind = 'r'
      AND s.oid = ANY (c.oid || ARRAY(SELECT relid::oid FROM pg_partition_tree(c.oid)))
      AND s.relfilenode = pg_relation_filenode(s.oid) ORDER BY 1),
  to_regclass(format('%I.%I', n.nspname, c.relname))::oid
FROM pg_publication_tables t
JOIN pg_namespace n ON n.nspname = t.schemaname
JOIN pg_class c ON (c.relnamespace, c.relname) = (n.oid, t.tablename)
WHERE t.pubname = {} ORDER BY 2, 3
"""


@dataclass(frozen=True)
class PublishedTable:
    subject: Subject
    source: str
    """The table as `FROM` and `LOCK` name it."""
    row_filter: str
    storage: tuple[object, ...]
    """Differs once the table is replaced, rewritten or truncated, or its partitions change."""

    @property
    def select(self) -> str:
        names = ", ".join(quote(column.name) for column in self.subject.columns)
        return f"SELECT {names} FROM {self.source} WHERE {self.row_filter}"


async def describe(
    link: Link, publication: str, only: Collection[TableName]
) -> dict[TableName, PublishedTable]:
    """Return the tables in `only`, or all of them if it is empty, in order of name."""
    tables = {}
    # Before 18 the stream never has generated columns, whatever the view lists.
    rows = await query(link, _TABLES, str(version_of(link) >= 18), publication)
    for oid, schema, table, partitioned, condition, columns, leaves, named in rows:
        name = TableName(schema, table)
        if not only or name in only:
            subject = Subject(schema, table, tuple(Column(*column) for column in columns or ()))
            source = name.quoted if partitioned else f"ONLY {name.quoted}"
            tables[name] = PublishedTable(
                subject, source, condition or "true", (oid, named, leaves)
            )
    for name in only:
        if name not in tables:
            raise InvalidConfigError(f"cannot load {name}: it is no longer in the publication")
    return tables
