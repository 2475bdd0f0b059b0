"""Checks of a table's *replica identity*: the columns that the server logs to name a changed row.

An identity can be bad in two ways. The server may refuse the application's updates and deletes
once the table is published. Or it may accept them, and send events whose keys or old rows are
wrong.
"""

from dataclasses import dataclass, field

from ...cdc import ReplicaIdentityError
from .._wire.link import Link
from .queries import query_tables, version_of

# One row for each published table, and for each partition that stores its rows. OFFSET 0 has
# each looked up by its OID. The planner would rather work through every relation in the database.
_IDENTITIES = """
SELECT root.oid, c.oid, c.oid::regclass::text, c.relkind = 'r', p.pubupdate OR p.pubdelete,
  c.relreplident = 'f', coalesce(a.key, ARRAY[]::text[]), a.generated, a.filled_in,
  c.relpersistence = 'u'
FROM pg_publication p
CROSS JOIN pg_get_publication_tables(p.pubname::text) t
CROSS JOIN LATERAL (SELECT * FROM pg_class WHERE oid = t.relid OFFSET 0) root
CROSS JOIN LATERAL (
  SELECT root.oid UNION SELECT relid FROM pg_partition_tree(root.oid) WHERE root.relkind = 'p'
) tree
CROSS JOIN LATERAL (
  SELECT * FROM pg_class WHERE oid = tree.oid AND (relkind = 'r' OR oid = root.oid) OFFSET 0
) c
CROSS JOIN LATERAL (
  SELECT array_agg(attname::text) FILTER (WHERE in_key) AS key,
    min(attname::text) FILTER (WHERE (in_key OR c.relreplident = 'f')
      AND attgenerated::text NOT IN ('', coalesce(to_jsonb(p) ->> 'pubgencols', ''))) AS generated,
    min(attname::text) FILTER (WHERE atthasmissing) AS filled_in
  FROM pg_attribute, LATERAL (SELECT EXISTS (
    SELECT FROM pg_index i WHERE i.indrelid = c.oid AND i.indisvalid AND i.indimmediate
      AND CASE c.relreplident WHEN 'd' THEN i.indisprimary WHEN 'i' THEN i.indisreplident END
      AND attnum = ANY ((i.indkey::int2[])[0:i.indnkeyatts - 1])) AS in_key) k
  WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped
) a
WHERE p.pubname = {} ORDER BY 3
"""

_INSERTS_ONLY = "or publish only what needs none, with publish=('insert', 'truncate')"


@dataclass(frozen=True)
class _Identity:
    root: int
    """The table that changes are reported under. It is `oid`, except for a partition."""
    oid: int
    name: str
    stores_rows: bool
    needed: bool
    """Whether updates or deletes are published."""
    full: bool
    key: list[str]
    generated: str | None
    """A generated column that is in the identity and is not sent."""
    filled_in: str | None
    """A column that was added with a default, which older rows do not store."""
    is_unlogged: bool


@dataclass
class Problems:
    """Sentences with remedies, each under the OID of the table that it is about."""

    failing_writes: dict[int, str] = field(default_factory=dict)
    wrong_events: dict[int, str] = field(default_factory=dict)
    doubts: dict[int, str] = field(default_factory=dict)
    """Faults that harm only some consumers, and are no reason to refuse the table."""

    def refuse_wrong_events(self) -> None:
        for problem in self.wrong_events.values():
            raise ReplicaIdentityError(problem)

    def refuse_new(self, earlier: "Problems") -> None:
        """Raise if a change to the publication has added a table that cannot be accepted."""
        known = earlier.failing_writes | earlier.wrong_events
        for oid, problem in (self.wrong_events | self.failing_writes).items():
            if oid not in known:
                raise ReplicaIdentityError(problem)


async def find_problems(link: Link, publication: str) -> Problems:
    rows = await query_tables(link, _IDENTITIES, publication)
    tables = {row[1]: _Identity(*row) for row in rows}
    problems, version = Problems(), version_of(link)
    for oid, table in tables.items():
        root = tables[table.root]
        if table.is_unlogged and table.stores_rows:
            problems.doubts[oid] = (
                f"the partition {table.name} is unlogged, so the server sends none of its "
                f"changes. Run ALTER TABLE {table.name} SET LOGGED, and see that its rows are "
                "loaded again"
            )
        elif table.needed and table.stores_rows and (problem := _failing_writes(table, version)):
            problems.failing_writes[oid] = problem
        elif problem := _partial_key(table):
            (problems.wrong_events if table.needed else problems.doubts)[oid] = problem
        elif table.needed and table is not root:
            if problem := _differs_from_root(table, root):
                problems.wrong_events[oid] = problem
            elif version < 15 and table.full and table.filled_in:
                problems.doubts[oid] = (
                    f"PostgreSQL 14 reports {table.filled_in!r} as NULL in the old rows of the "
                    f"partition {table.name} that are older than that column. Run VACUUM FULL "
                    f"{table.name}, which stores the default in them"
                )
    return problems


def _failing_writes(table: _Identity, version: int) -> str | None:
    if not (table.full or table.key):
        return (
            f"{table.name} has no replica identity, so publishing it makes its UPDATEs and "
            "DELETEs fail. Give it a primary key that is not deferrable, or run "
            f"ALTER TABLE {table.name} REPLICA IDENTITY FULL, {_INSERTS_ONLY}"
        )
    if table.generated and version >= 18:
        return (
            f"the replica identity of {table.name} holds the unpublished generated column "
            f"{table.generated!r}, so publishing it makes its UPDATEs and DELETEs fail. Use "
            "an identity without it, or a publication with publish_generated_columns = "
            f"stored, {_INSERTS_ONLY}"
        )
    return None


def _partial_key(table: _Identity) -> str | None:
    # Under FULL the other columns determine the generated one, so they still name the row.
    if table.generated and not table.full and table.oid == table.root:
        return (
            f"the replica identity of {table.name} holds the generated column "
            f"{table.generated!r}, which the server does not send, so an event's key would not "
            f"name one row. Use an identity without it, such as ALTER TABLE {table.name} "
            "REPLICA IDENTITY FULL"
        )
    return None


def _differs_from_root(leaf: _Identity, root: _Identity) -> str | None:
    """The server logs the partition's identity, and labels it with the root's key columns."""
    if root.full and not leaf.full:
        return (
            f"{root.name} has REPLICA IDENTITY FULL and its partition {leaf.name} does not, so its "
            f"old rows would hold false NULLs. Run ALTER TABLE {leaf.name} REPLICA IDENTITY FULL"
        )
    if leaf.full:
        return None  # The whole old row is sent, and it has any key that the root may have.
    if not root.key:
        return (
            f"{root.name} has no replica identity of its own, so the keys of its events would not "
            "name one row. Give it a primary key, or set REPLICA IDENTITY FULL on each "
            f"partition, {_INSERTS_ONLY}"
        )
    if not set(root.key) <= set(leaf.key):
        return (
            f"the replica identity of the partition {leaf.name} is {leaf.key} and that of "
            f"{root.name} is {root.key}, so updates and deletes would carry different keys. Give "
            f"both the same, or run ALTER TABLE {leaf.name} REPLICA IDENTITY FULL"
        )
    return None
