"""Advancing the target's sequences for a cutover. The stream does not carry them."""

from ...postgres import Pool
from .._source import Source
from .._table import Table
from .._tables import warn
from .session import quoted

_SOURCE = """
SELECT schemaname::text, sequencename::text, last_value,
  has_sequence_privilege(format('%I.%I', schemaname, sequencename), 'SELECT, USAGE')
FROM pg_catalog.pg_sequences WHERE schemaname !~ '^pg_'
"""
# Each sequence in the tables' schemas or in use by them, with the integer columns that it fills.
_TARGET = """
WITH tables AS (SELECT to_regclass(name)::oid AS oid FROM unnest($1::text[]) name),
uses(sequence, owner, number) AS (
  SELECT objid, refobjid, refobjsubid FROM pg_depend
  WHERE classid = 'pg_class'::regclass AND refclassid = classid AND deptype IN ('a', 'i')
  UNION SELECT refobjid, adrelid, adnum FROM pg_depend JOIN pg_attrdef d ON d.oid = objid
  WHERE classid = 'pg_attrdef'::regclass AND refclassid = 'pg_class'::regclass)
SELECT c.oid::regclass::text, nspname::text, relname::text, seqincrement > 0, ARRAY(
  SELECT format('(%I)::int8 FROM %s', attname, attrelid::regclass)
  FROM uses JOIN pg_attribute ON (attrelid, attnum) = (owner, number)
  JOIN pg_type y ON y.oid = atttypid
  WHERE sequence = c.oid AND owner IN (TABLE tables) AND typcategory = 'N')
FROM pg_sequence JOIN pg_class c ON c.oid = seqrelid JOIN pg_namespace n ON n.oid = relnamespace
WHERE nspname = ANY ($2::text[])
  OR c.oid IN (SELECT sequence FROM uses WHERE owner IN (TABLE tables))
"""


async def copy_sequences(pool: Pool, source: Source, tables: list[Table]) -> None:
    """Move each past its namesake at the source, and past the values in its columns; never back."""
    at_source = {
        (source.target_schema(schema), name): (last, is_readable)
        for schema, name, last, is_readable in await source.fetch(_SOURCE)
    }
    found = await pool.fetch(_TARGET, [*map(quoted, tables)], [table.schema for table in tables])
    for sequence, schema, name, rises, columns in found:
        last, is_readable = at_source.get((schema, name), (None, True))
        if not is_readable and not columns:
            warn(f"cannot read the source's sequence for {sequence}: GRANT SELECT on it")
        furthest = max if rises else min
        used = [last, *[await pool.fetchval(f"SELECT {furthest.__name__}{c}") for c in columns]]
        present = await pool.fetchval(f"SELECT last_value FROM {sequence}")
        values = [value for value in used if value is not None]
        if values and furthest(*values, present) in values:
            await pool.execute("SELECT setval($1::regclass, $2)", sequence, furthest(values))
