"""Taking over a copy from the manual's first `mirror.py`, which had its own way to keep one.

That program stored its checkpoint in a table `mirror_progress`, under the slot's name, and put a
comment on each table that it created.
"""

from .._source import Source
from .._table import MARK, Field, Table
from .._target import Inheritance
from .session import Session, literal, quoted
from .shapes import read_shape

_MARKED = """
SELECT nspname::text, relname::text FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
WHERE relkind = 'r' AND obj_description(c.oid, 'pg_class') = 'copied by mirror.py'
"""


async def take_over(session: Session, source: Source) -> Inheritance | None:
    if not await session.fetch("SELECT WHERE to_regclass('mirror_progress') IS NOT NULL"):
        return None
    # The old program holds this lock while it runs. Without its row, it will not start again.
    await session.execute("SELECT pg_advisory_xact_lock(hashtext('mirror ' || $1))", source.slot)
    delete = "DELETE FROM mirror_progress WHERE name = $1 RETURNING checkpoint"
    if not (found := await session.fetch(delete, source.slot)):
        return None
    names = [(schema, name) for schema, name in await session.fetch(_MARKED)]
    if await session.fetch("SELECT FROM mirror_progress"):  # Other copies share this database.
        published = (await source.published()).names
        names = [name for name in names if name in published]
    else:
        await session.execute("DROP TABLE mirror_progress")
    tables = []
    for schema, name in names:
        if shape := await read_shape(session, Table(schema, name, ())):
            await session.execute(f"COMMENT ON TABLE {quoted(shape.table)} IS {literal(MARK)}")
            key = shape.primary_key.columns if shape.primary_key else []
            fields = (
                Field(name, column.type, (0, 0), column.spelling, name in key, name in key)
                for name, column in shape.columns.items()
            )
            tables.append(Table(schema, name, tuple(fields)))
    # It had a slot only once its first load was whole.
    return Inheritance(found[0][0] if await source.has_slot() else None, tables)
