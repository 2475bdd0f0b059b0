"""gpool's own statements: catalog look-ups and the like."""

from typing import Any

from psycopg.adapt import PyFormat, Transformer

from .._wire.link import Link
from .names import TableName

_OTHER_CASE = """
SELECT n.nspname, c.relname
FROM pg_catalog.pg_class c JOIN pg_catalog.pg_namespace n ON n.oid = c.relnamespace
WHERE c.relkind IN ('r', 'p', 'v', 'f') AND lower(c.relname) = lower($2)
  AND lower(n.nspname) = lower(coalesce($1, n.nspname))
ORDER BY pg_catalog.pg_table_is_visible(c.oid) DESC, 1, 2
"""


async def fetch(link: Link, sql: str, *args: object) -> list[tuple[Any, ...]]:
    """Run one unnamed statement, with stock adapters and untyped arguments.

    It travels under one Sync, so it is safe through PgBouncer. If cancelled, it leaves
    the link busy.
    """
    transformer = Transformer()
    values = transformer.dump_sequence(args, [PyFormat.TEXT] * len(args))
    result = await link.execute_with(sql.encode(), values)
    transformer.set_pgresult(result)
    return transformer.load_rows(0, result.ntuples, tuple)


async def suggest_table(link: Link, table: TableName) -> str:
    """Return a sentence naming a table that differs only in letter case or schema, or ""."""
    for row in await fetch(link, _OTHER_CASE, *table):
        return f"Names are taken exactly; did you mean {str(TableName(*row))!r}?"
    return ""
