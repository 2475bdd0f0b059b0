"""Finding generated columns that the server leaves out of a stream without saying so."""

from .._catalog.queries import query_tables
from .._wire.link import Link

# Rows are read as JSON where their columns differ between server versions. A table with a column
# list is left out, because whoever wrote the list has chosen its columns.
_UNSENT = """
SELECT t.relid::regclass::text, array_agg(a.attname::text ORDER BY a.attnum)
FROM pg_publication p CROSS JOIN pg_get_publication_tables(p.pubname::text) t
JOIN pg_attribute a ON a.attrelid = t.relid AND a.attgenerated <> '' AND NOT a.attisdropped
WHERE p.pubname = {} AND a.attgenerated::text IS DISTINCT FROM to_jsonb(p) ->> 'pubgencols'
  AND NOT EXISTS (
    SELECT FROM pg_publication_rel r
    WHERE (r.prpubid, r.prrelid) = (p.oid, t.relid) AND to_jsonb(r) ->> 'prattrs' IS NOT NULL)
GROUP BY 1 ORDER BY 1
"""


async def unsent_columns(link: Link, publication: str) -> list[str]:
    """Return a sentence about each published table that has some."""
    return [
        f"the server does not send generated columns, so the events of {table} lack "
        f"{', '.join(map(repr, columns))}. Compute them where the rows arrive. From PostgreSQL 18, "
        "a publication with publish_generated_columns = stored sends those that are stored"
        for table, columns in await query_tables(link, _UNSENT, publication)
    ]
