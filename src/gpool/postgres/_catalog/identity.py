"""Checks of a table's *replica identity*: the columns that the server logs to name a changed row.

A bad one makes the application's writes fail once the table is published, or makes events wrong.
"""

from ...cdc import ReplicaIdentityError
from .._sql import oneshot
from .._wire.link import Link
from .queries import query, version_of

# Rows are stored, and so checked, in the leaves of a partitioned table.
_UNUSABLE = """
SELECT c.oid::regclass::text, c.relreplident = 'f' OR i.indexrelid IS NOT NULL, (
  SELECT min(a.attname::text) FROM pg_attribute a
  WHERE a.attrelid = c.oid AND NOT a.attisdropped
    AND a.attgenerated::text NOT IN ('', coalesce(to_jsonb(p) ->> 'pubgencols', ''))
    AND (c.relreplident = 'f' OR a.attnum = ANY ((i.indkey::int2[])[0:i.indnkeyatts - 1])))
FROM pg_publication p, pg_class c
LEFT JOIN pg_index i ON i.indrelid = c.oid AND i.indisvalid AND i.indimmediate
  AND CASE c.relreplident WHEN 'd' THEN i.indisprimary WHEN 'i' THEN i.indisreplident END
WHERE p.pubname = $1 AND (p.pubupdate OR p.pubdelete) AND c.relkind = 'r' AND c.oid IN (
  SELECT coalesce(tree.relid, t)
  FROM unnest($2::oid[]) t LEFT JOIN pg_partition_tree(t) tree ON true)
ORDER BY 1
"""

_FULL_OVER_PARTIAL = """
SELECT root.oid::regclass::text, leaf.oid::regclass::text
FROM pg_publication p
JOIN pg_publication_tables t USING (pubname)
JOIN pg_namespace n ON n.nspname = t.schemaname
JOIN pg_class root ON (root.relnamespace, root.relname) = (n.oid, t.tablename)
CROSS JOIN pg_partition_tree(root.oid) tree
JOIN pg_class leaf ON leaf.oid = tree.relid AND leaf.relkind = 'r'
WHERE p.pubname = {} AND (p.pubupdate OR p.pubdelete)
  AND root.relreplident = 'f' AND leaf.relreplident <> 'f'
"""

_INSERTS_ONLY = "or publish only what needs none, with publish=('insert', 'truncate')"


async def check_writable(link: Link, publication: str, oids: list[int]) -> None:
    """Raise if publishing these tables makes the server refuse their updates and deletes."""
    for table, has_identity, generated in await oneshot.fetch(link, _UNUSABLE, publication, oids):
        if not has_identity:
            raise ReplicaIdentityError(
                f"{table} has no replica identity, so publishing it would make its UPDATEs and "
                "DELETEs fail. Give it a primary key that is not deferrable, or run "
                f"ALTER TABLE {table} REPLICA IDENTITY FULL, {_INSERTS_ONLY}"
            )
        if generated and version_of(link) >= 18:
            raise ReplicaIdentityError(
                f"the replica identity of {table} holds the unpublished generated column "
                f"{generated!r}, so publishing it would make its UPDATEs and DELETEs fail. Use "
                "an identity without it, or a publication with publish_generated_columns = "
                f"stored, {_INSERTS_ONLY}"
            )


async def check_old_rows(link: Link, publication: str) -> None:
    """Raise if the server would pass off columns that it never logged as NULLs."""
    for root, leaf in await query(link, _FULL_OVER_PARTIAL, publication):
        raise ReplicaIdentityError(
            f"{root} has REPLICA IDENTITY FULL and its partition {leaf} does not, so its old "
            f"rows would hold false NULLs. Run ALTER TABLE {leaf} REPLICA IDENTITY FULL"
        )
