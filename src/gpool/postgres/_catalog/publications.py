"""Publications, which say whose changes the server sends.

A publication's *members* are the tables that it lists by name. It can *publish* others too,
through a partitioned table, a schema or `FOR ALL TABLES`. The functions that change a
publication run inside the caller's transaction, so an error undoes their work.
"""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from psycopg import errors

from ..._api.errors import InvalidConfigError
from ...cdc import PublicationMissingError, ServerConfigError
from .._sql import oneshot
from .._sql.names import TableName, quote
from .._wire.link import Link
from . import identity
from .queries import query, query_tables, quote_stored, require_version

OPERATIONS = ("insert", "update", "delete", "truncate")

_OPERATIONS = """
SELECT pubinsert, pubupdate, pubdelete, pubtruncate FROM pg_publication WHERE pubname = {}
"""

_PUBLISHED = """
SELECT c.oid, n.nspname, c.relname, pg_table_is_visible(c.oid)
FROM pg_publication p CROSS JOIN pg_get_publication_tables(p.pubname::text) t
JOIN pg_class c ON c.oid = t.relid JOIN pg_namespace n ON n.oid = c.relnamespace
WHERE p.pubname = {} AND n.nspname <> 'gpool_tracking'
"""

_SCHEMAS = """
SELECT n.nspname FROM pg_publication p, pg_namespace n
WHERE p.pubname = {} AND (p.puballtables
  OR (p.oid, n.oid) IN (SELECT pnpubid, pnnspid FROM pg_publication_namespace))
"""

_MEMBERS = """
SELECT c.oid, n.nspname, c.relname
FROM pg_publication p
JOIN pg_publication_rel r ON r.prpubid = p.oid
JOIN pg_class c ON c.oid = r.prrelid
JOIN pg_namespace n ON n.oid = c.relnamespace
WHERE p.pubname = $1
"""

# As in SQL, a name also covers the tables that inherit from it. Partitions are left out,
# because the server publishes them with their root.
_FAMILY = """
WITH RECURSIVE family(oid) AS (
  SELECT to_regclass($1)::oid
  UNION
  SELECT c.oid FROM family JOIN pg_inherits i ON i.inhparent = family.oid
  JOIN pg_class c ON c.oid = i.inhrelid AND NOT c.relispartition)
SELECT c.oid, n.nspname, c.relname
FROM family JOIN pg_class c USING (oid) JOIN pg_namespace n ON n.oid = c.relnamespace
"""

# For each name: its table, if there is one, and the tables that share rows with it. Those are
# its own partitions, and the partitioned tables that it is a part of.
_RELATIVES = """
SELECT oid, ARRAY(SELECT relid::oid FROM pg_partition_tree(oid)),
  ARRAY(SELECT relid::oid FROM pg_partition_ancestors(oid))
FROM unnest($1::text[]) WITH ORDINALITY AS listed(name, number),
  LATERAL (SELECT to_regclass(name)::oid) AS found(oid)
ORDER BY number
"""

Members = dict[int, TableName]

_PARTITIONED = """
SELECT c.oid, relnamespace, c.oid::regclass::text, relnamespace IN (
  SELECT pnnspid FROM pg_publication_namespace JOIN pg_publication p ON p.oid = pnpubid
  WHERE pubname = {})
FROM pg_partitioned_table, LATERAL (SELECT * FROM pg_class WHERE oid = partrelid OFFSET 0) c
"""


@dataclass(frozen=True)
class Published:
    """The tables that a publication reports changes under."""

    names: dict[TableName, int] = field(default_factory=dict)
    """Each table's OID, under its full name."""
    on_search_path: dict[str, TableName] = field(default_factory=dict)

    @classmethod
    def of(cls, rows: Collection[tuple[Any, ...]]) -> "Published":
        """Each row has an OID, a schema, a name, and whether that is on the search path."""
        visible = {table: TableName(schema, table) for _, schema, table, on_path in rows if on_path}
        return cls({TableName(schema, table): oid for oid, schema, table, _ in rows}, visible)

    def find(self, table: TableName) -> TableName | None:
        if table.schema is None:
            return self.on_search_path.get(table.name)
        return table if table in self.names else None


class Relatives(NamedTuple):
    oid: int | None
    partitions: list[int]
    ancestors: list[int]

    def any_in(self, oids: set[int]) -> bool:
        return not oids.isdisjoint([self.oid, *self.partitions, *self.ancestors])


class Partitioned(NamedTuple):
    oid: int
    schema_oid: int
    name: str
    is_in_published_schema: bool


async def partitioned_tables(link: Link, name: str) -> list[Partitioned]:
    """Return all that the database has, unless the server is too old to publish a schema."""
    rows = await query(link, _PARTITIONED, name) if link.pgconn.server_version >= 150000 else []
    return [Partitioned(*row) for row in rows]


async def published(link: Link, name: str) -> Published:
    return Published.of(await query_tables(link, _PUBLISHED, name))


async def relatives(link: Link, tables: Collection[TableName]) -> dict[TableName, Relatives]:
    rows = await oneshot.fetch(link, _RELATIVES, [_quoted(table) for table in tables])
    return {table: Relatives(*row) for table, row in zip(tables, rows, strict=True)}


async def exists(link: Link, name: str) -> bool:
    return await _operations(link, name) is not None


async def _operations(link: Link, name: str) -> tuple[str, ...] | None:
    for flags in await query(link, _OPERATIONS, name):
        return tuple(op for op, on in zip(OPERATIONS, flags, strict=True) if on)
    return None


async def require(link: Link, name: str) -> None:
    if not await exists(link, name):
        others = [row[0] for row in await query(link, "SELECT pubname FROM pg_publication")]
        raise PublicationMissingError(
            f"this database has no publication {name!r} (it has {sorted(others) or 'none'}): "
            "correct publication_name, or pass create_publication=True and tables"
        )


def missing_in_the_past(name: str) -> PublicationMissingError:
    return PublicationMissingError(
        f"the publication {name!r} did not exist when the slot's next change was made: it was "
        "dropped, or is younger than the slot. Make sure that it exists, then drop the slot and "
        "load again with snapshot=True"
    )


async def create(
    link: Link,
    name: str,
    tables: Iterable[TableName],
    publish: tuple[str, ...] | None,
    schemas: Collection[str] = (),
) -> None:
    existing, wanted = await _operations(link, name), ", ".join(publish or OPERATIONS)
    if existing is None:
        options = f"publish = '{wanted}', publish_via_partition_root = true"
        await query(link, f"CREATE PUBLICATION {quote(name)} WITH ({options})")
    elif publish not in (None, existing):
        raise ServerConfigError(
            f"the publication {name!r} exists and publishes {existing}, not {publish}. Leave out "
            f"publish, or run ALTER PUBLICATION {quote(name)} SET (publish = '{wanted}')"
        )
    await _add_schemas(link, name, schemas)
    await add(link, name, tables)


async def lacks_schemas(link: Link, name: str, schemas: Collection[str]) -> list[str]:
    if not schemas:
        return []
    require_version(link, 15, "publishing whole schemas")
    covered = {schema for (schema,) in await query(link, _SCHEMAS, name)}
    return [schema for schema in schemas if schema not in covered]


async def _add_schemas(link: Link, name: str, schemas: Collection[str]) -> None:
    if listed := ", ".join(map(quote, await lacks_schemas(link, name, schemas))):
        earlier = await identity.find_problems(link, name)
        try:
            await query(link, f"ALTER PUBLICATION {quote(name)} ADD TABLES IN SCHEMA {listed}")
        except errors.InsufficientPrivilege as error:
            raise ServerConfigError(
                "only a superuser can publish a whole schema. Have one run CREATE PUBLICATION "
                f"{quote(name)} FOR TABLES IN SCHEMA {listed} WITH (publish_via_partition_root), "
                "or list the tables instead"
            ) from error
        (await identity.find_problems(link, name)).refuse_new(earlier)


async def drop(link: Link, name: str) -> None:
    await query(link, f"DROP PUBLICATION IF EXISTS {quote(name)}")


async def add(link: Link, name: str, tables: Iterable[TableName]) -> None:
    await require(link, name)
    members, covered = await _members(link, name), (await published(link, name)).names
    wanted = await _resolve(link, tables)
    new = {oid: t for oid, t in wanted.items() if oid not in members and t not in covered}
    if new:
        earlier = await identity.find_problems(link, name)
        await _alter(link, name, "ADD", new.values())
        (await identity.find_problems(link, name)).refuse_new(earlier)


async def remove(link: Link, name: str, tables: Iterable[TableName]) -> None:
    await require(link, name)
    unwanted, members = await _resolve(link, tables), await _members(link, name)
    related = await relatives(link, unwanted.values())
    going = unwanted.keys() | {oid for each in related.values() for oid in each.partitions}
    await _alter(link, name, "DROP", [t for oid, t in members.items() if oid in going])
    remaining = set((await published(link, name)).names.values())
    _check_gone(name, [table for table, each in related.items() if each.any_in(remaining)])


async def sync(link: Link, name: str, tables: Iterable[TableName]) -> None:
    # This drops and adds, since SET TABLE would wipe the row filters of the tables that stay.
    await require(link, name)
    wanted, members = await _resolve(link, tables), await _members(link, name)
    await _alter(link, name, "DROP", [t for oid, t in members.items() if oid not in wanted])
    await add(link, name, wanted.values())
    related = await relatives(link, wanted.values())
    covered = wanted.keys() | {oid for each in related.values() for oid in each.partitions}
    now = await published(link, name)
    _check_gone(name, [table for table, oid in now.names.items() if oid not in covered])


def _check_gone(name: str, remaining: list[TableName]) -> None:
    if remaining:
        raise InvalidConfigError(
            f"cannot remove {min(map(str, remaining))} alone: the publication {name!r} covers it "
            "through its partitioned table, its schema or FOR ALL TABLES"
        )


async def _alter(link: Link, name: str, verb: str, tables: Iterable[TableName]) -> None:
    if listed := ", ".join(f"ONLY {_quoted(table)}" for table in tables):
        await query(link, f"ALTER PUBLICATION {quote(name)} {verb} TABLE {listed}")


def _quoted(table: TableName) -> str:
    return ".".join(quote_stored(part) for part in table if part is not None)


async def _members(link: Link, name: str) -> Members:
    return {oid: TableName(*rest) for oid, *rest in await oneshot.fetch(link, _MEMBERS, name)}


async def _resolve(link: Link, tables: Iterable[TableName]) -> Members:
    found: Members = {}
    for table in tables:
        if not (rows := await oneshot.fetch(link, _FAMILY, _quoted(table))):
            hint = await oneshot.suggest_table(link, table)
            raise errors.UndefinedTable(f"there is no table {str(table)!r}. {hint}".strip())
        found |= {oid: TableName(*rest) for oid, *rest in rows}
    return found
