"""Published tables, worked out from the catalog alone.

From PostgreSQL 16, the server's own list of a publication's tables opens every one of them. It
therefore waits for any that is locked, and takes time in proportion to their number. A load in
chunks can afford neither, so these queries apply the server's rules themselves.
"""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from .._wire.link import Link
from . import tables
from .keys import KEY, TableKey
from .publications import Published
from .queries import array, literal, query, quote_stored, version_of
from .tables import PublishedTable

_IN_SCHEMAS = """
EXISTS (SELECT FROM pg_publication_namespace WHERE (pnpubid, pnnspid) = (p.oid, above.namespace))"""

# A partition is published if any table above it is. Changes are sent under the name of the
# highest such table with `publish_via_partition_root`, and otherwise under the partition's own.
_PUBLISHED = """
FROM pg_publication p CROSS JOIN pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace {joins}
WHERE p.pubname = {name} AND c.relkind IN ('r', 'p') AND c.relpersistence = 'p'
  AND c.oid >= 16384 AND n.nspname <> 'gpool_tracking' AND (
  WITH RECURSIVE above(oid, namespace, is_partition, depth) AS (
    SELECT c.oid, c.relnamespace, c.relispartition, 0
    UNION ALL SELECT u.oid, u.relnamespace, u.relispartition, depth + 1
    FROM above JOIN pg_inherits ON inhrelid = above.oid JOIN pg_class u ON u.oid = inhparent
    WHERE is_partition)
  SELECT CASE WHEN p.pubviaroot THEN max(depth) = 0 ELSE count(*) > 0 AND c.relkind = 'r' END
  FROM above WHERE p.puballtables OR {in_schemas}
    OR EXISTS (SELECT FROM pg_publication_rel WHERE (prpubid, prrelid) = (p.oid, above.oid)))
"""

_LIST = "SELECT c.oid, n.nspname, c.relname, pg_table_is_visible(c.oid)"

# The table's row filter and columns, under the names that `pg_publication_tables` gives them.
# Publishing its schema as well overrides its own filter.
_TERMS = """
SELECT pg_get_expr(r.prqual, c.oid) AS rowfilter,
  regexp_replace(r.prqual::text, ':location -?[0-9]+', '', 'g') AS filter_tree,
  ARRAY(SELECT attname FROM pg_attribute
  WHERE attrelid = c.oid AND coalesce(attnum = ANY (r.prattrs),
    attgenerated = '' OR attgenerated::text = to_jsonb(p) ->> 'pubgencols')
  ) AS attnames
FROM (SELECT) one LEFT JOIN pg_publication_rel r ON (r.prpubid, r.prrelid) = (p.oid, c.oid)
  AND NOT EXISTS (
    SELECT FROM pg_publication_namespace WHERE (pnpubid, pnnspid) = (p.oid, c.relnamespace))
"""
_TERMS_OF_14 = "SELECT ''::text AS filter_tree"

# The table's partitions, and its entry in the publication, which is new each time it is added.
_MEMBERSHIP = """(
WITH RECURSIVE tree(oid) AS (
  SELECT c.oid UNION ALL SELECT inhrelid FROM tree JOIN pg_inherits ON inhparent = tree.oid
  WHERE c.relkind = 'p')
SELECT md5(concat(array_agg(oid ORDER BY oid),
  (SELECT oid FROM pg_publication_rel WHERE (prpubid, prrelid) = (p.oid, c.oid)))) FROM tree)"""


@dataclass(frozen=True)
class Description:
    table: PublishedTable
    key: TableKey | None
    """`None` if the table cannot be read in chunks."""
    layout: str

    @property
    def quoted_name(self) -> str:
        subject = self.table.subject
        return f"{quote_stored(subject.schema)}.{quote_stored(subject.table)}"


def _published(link: Link, publication: str, joins: str = "") -> str:
    in_schemas = _IN_SCHEMAS if version_of(link) >= 15 else "false"
    return _PUBLISHED.format(name=literal(link, publication), in_schemas=in_schemas, joins=joins)


async def published(link: Link, publication: str) -> Published:
    """Return the tables in order of name."""
    return Published.of(await query(link, f"{_LIST} {_published(link, publication)} ORDER BY 2, 3"))


def _fields_and_source(link: Link, publication: str) -> tuple[str, str]:
    joins = f"CROSS JOIN LATERAL ({_TERMS if version_of(link) >= 15 else _TERMS_OF_14}) t"
    return tables.FIELDS.format(version_of(link) >= 18), _published(link, publication, joins)


async def describe(
    link: Link, publication: str, only: Collection[int] | None
) -> list[PublishedTable]:
    """Like `tables.describe`, but with no `storage`."""
    fields, source = _fields_and_source(link, publication)
    which = "true" if only is None else f"c.oid = ANY ('{array(only)}'::oid[])"
    rows = await query(link, f"SELECT {fields} {source} AND {which} ORDER BY 2, 3")
    return [tables.table_in(row, storage=()) for row in rows]


def describing(link: Link, publication: str, *, with_membership: bool) -> str:
    """Return a statement that describes the table whose OID is `$1`, for `description_in`.

    `with_membership` makes the layout change whenever rows may have come or gone without events.
    """
    fields, source = _fields_and_source(link, publication)
    # A load must hear of every change, or it could not keep a chunk up to date.
    hears_all = "p.pubinsert AND p.pubupdate AND p.pubdelete AND p.pubtruncate"
    membership = _MEMBERSHIP if with_membership else "''"
    return (
        f"SELECT {fields}, CASE WHEN {hears_all} THEN {KEY} END, t.filter_tree, {membership} "
        f"{source} AND c.oid = $1"
    )


def description_in(rows: list[tuple[Any, ...]]) -> Description | None:
    """Return `None` if the table is not published."""
    for *fields, described_key, filter_tree, membership in rows:
        table = tables.table_in(fields, storage=())
        key = described_key and TableKey.of(described_key)
        if not key or not {each.number for each in key.columns} <= set(table.column_numbers):
            return Description(table, None, "")
        return Description(table, key, key.layout(f"{filter_tree or ''} {membership}"))
    return None
