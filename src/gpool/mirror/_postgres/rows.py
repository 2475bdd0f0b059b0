"""Writing rows: sets of changes, and loads."""

from collections.abc import Awaitable, Callable, Iterable
from contextlib import nullcontext
from functools import partial

from psycopg import errors

from ...postgres._catalog.queries import quote_stored as quote
from ...postgres._pgoutput.values import split_copy_line
from .._changes import Changes, Row
from .._table import OWN_SCHEMA
from .._target import SAMPLE_SIZE, Drift, Mismatch
from . import statements
from .definitions import Definitions
from .enums import Enums
from .session import Session, listed, own_name
from .shapes import Index, Shape, read_shape

_HASHABLE = {
    *("bool", "bpchar", "bytea", "date", "float4", "float8", "inet", "int2", "int4", "int8"),
    *("interval", "numeric", "text", "time", "timestamp", "timestamptz", "uuid", "varchar"),
}
_MOST_HASHED = 16

# Each row counts for the source or against it. What is left under a key is wrong in the copy.
_COMPARE = f"""
WITH uneven AS (
  SELECT key, sum(side) AS n FROM (
    SELECT {{key}} AS key, {{hash}} AS hash, 1 AS side FROM {{staging}} t
    UNION ALL SELECT {{key}}, {{hash}}, -1 FROM {{table}} t) both_sides
  GROUP BY key, hash HAVING sum(side) <> 0),
keys AS (
  SELECT key, sum(greatest(n, 0)) AS lacking, sum(greatest(-n, 0)) AS surplus
  FROM uneven GROUP BY key),
found AS (
  SELECT kind, n, key FROM keys, LATERAL (VALUES ('changed', least(lacking, surplus)),
    ('missing', lacking - surplus), ('extra', surplus - lacking)) kinds(kind, n) WHERE n > 0)
SELECT kind, sum(n)::int8, (
  SELECT json_agg(key) FROM (
    SELECT key FROM found WHERE kind = totals.kind ORDER BY key LIMIT {SAMPLE_SIZE}) some_keys)
FROM found totals GROUP BY kind
"""


class Rows:
    def __init__(self, session: Session, enums: Enums, definitions: Definitions) -> None:
        self._session = session
        self._enums = enums
        self._definitions = definitions

    async def write(self, shape: Shape, changes: Changes) -> None:
        key = shape.primary_key
        if changes.by_whole_row and key and key.is_immediate and {*key.columns} <= {*changes.key}:
            changes = changes.paired(tuple(key.columns))
        if shape.table.is_staging:
            await self._key_staging(shape, changes.key)
        elif not changes.by_whole_row and (changes.deleted or changes.updated):
            await self._index_key(shape, changes.key)
        elif changes.deleted:
            await self._index_rows(shape)
        try:
            await self._with_labels(shape, partial(_rows_of, changes), self._write, shape, changes)
        except errors.UniqueViolation as error:
            names = {index.name for index in shape.indexes if _is_key(shape, index)}
            if error.diag.constraint_name in names:
                raise Drift(shape.table, "it has a row with the key of a new one") from error
            raise

    async def _write(self, shape: Shape, changes: Changes) -> None:
        if changes.by_whole_row and changes.deleted:
            index = _row_index(shape)
            probe, is_hashed = (index.columns, not index.is_plain) if index else ([], False)
            delete = partial(statements.delete_whole_rows, probe=probe, is_hashed=is_hashed)
            async with nullcontext() if index else self._session.scanning():
                await self._run(shape, "delete", delete(shape, changes.key, changes.deleted))
        elif changes.deleted:
            await self._run(shape, "delete", statements.delete(shape, changes.key, changes.deleted))
        if changes.updated:
            update, rest = statements.update, (changes.key, changes.updated)
            try:
                async with self._session.savepoint():
                    await self._run(shape, "update", update(shape, *rest, by_moving=False))
            except (errors.UniqueViolation, errors.ExclusionViolation):
                # Read afresh, since a column that the user has added must move with its row.
                fresh = await read_shape(self._session, shape.table) or shape
                await self._run(shape, "update", update(fresh, *rest, by_moving=True))
        if changes.inserted:
            await self._run(shape, "insert", statements.insert(shape, changes.inserted))

    async def _run(self, shape: Shape, verb: str, statement: statements.Statement) -> None:
        done = (await self._session.execute(statement.sql, *statement.args)).rowcount
        if done != statement.rows and not shape.table.is_staging:
            raise Drift(shape.table, f"of {statement.rows} rows to {verb}, it has {done}")

    async def _with_labels(
        self,
        shape: Shape,
        rows: Callable[[], Iterable[Row]],
        write: Callable[..., Awaitable[None]],
        *args: object,
    ) -> None:
        """Call `write`. If an enum lacks a label, add those that `rows` have and call it again."""
        if fields := [f for f in shape.table.fields if shape.columns[f.name].type.is_enum]:
            try:
                async with self._session.savepoint():
                    return await write(*args)
            except errors.InvalidTextRepresentation:
                found = list(rows())
            for field in fields:
                values = (row.get(field.name) for row in found)
                await self._enums.add(field.type, shape.columns[field.name].type, values)
        await write(*args)

    # An index is made only when a change first needs it, so a load never has to keep it up.

    async def _add_index(self, shape: Shape, columns: list[str], what: str) -> None:
        name, is_plain, is_unique = own_name("index"), what != "hash", what == "unique"
        items = listed(columns) if is_plain else statements.hash_of([*map(quote, columns)])
        await self._definitions.finish_checks(shape)
        await self._session.execute(
            f"CREATE {'UNIQUE ' * is_unique}INDEX {name} ON {shape.name} ({items})"
        )
        quoted = f"{quote(shape.table.schema)}.{name}"
        shape.indexes.append(Index(quoted, name, columns, is_plain, is_unique, True, False, False))

    async def _index_key(self, shape: Shape, key: tuple[str, ...]) -> None:
        for index in shape.indexes:
            is_within = index.is_plain and set(index.columns) <= set(key)
            if is_within and (index.is_unique or len(index.columns) == len(key)):
                return
        await self._add_index(shape, list(key), "plain")

    async def _index_rows(self, shape: Shape) -> None:
        types = {name: shape.columns[name].type for name in shape.written}
        hashable = [n for n, t in types.items() if t.is_built_in and t.name in _HASHABLE]
        if hashable and _row_index(shape) is None:
            in_order = [name for name in shape.columns if name in hashable]
            await self._add_index(shape, in_order[:_MOST_HASHED], "hash")

    async def _key_staging(self, staging: Shape, key: tuple[str, ...]) -> None:
        if not staging.indexes:
            try:
                async with self._session.savepoint():
                    return await self._add_index(staging, list(key), "unique")
            except errors.UniqueViolation:
                pass
            # A row has been read twice. No change came between, so either copy will do.
            await self._session.execute(
                f"DELETE FROM {staging.name} WHERE ctid IN (SELECT ctid FROM (SELECT ctid, "
                f"row_number() OVER (PARTITION BY {listed(key)}) AS n FROM {staging.name}) "
                "numbered WHERE n > 1)"
            )
            await self._add_index(staging, list(key), "unique")

    async def load(self, staging: Shape, key: tuple[str, ...], text: bytes) -> None:
        names = staging.table.names
        columns = f"({listed(names)})" if names else ""

        def rows() -> list[Row]:
            lines = (line + b"\n" for line in text.split(b"\n")[:-1])
            return [dict(zip(names, split_copy_line(line), strict=True)) for line in lines]

        sql = f"COPY {staging.name} {columns} FROM STDIN"
        copy = partial(self._with_labels, staging, rows, self._session.copy_in, sql, text)
        if not staging.indexes:
            return await copy()
        try:
            async with self._session.savepoint():
                await copy()
        except errors.UniqueViolation:  # A live change has brought some of these rows already.
            await self.write(staging, Changes.replacing(key, rows()))

    async def change_over(self, shape: Shape, staging: Shape, key: tuple[str, ...]) -> None:
        if key and shape.primary_key and shape.primary_key.is_immediate and not staging.indexes:
            try:  # The table's own key shows if a row was read twice, which is rare.
                async with self._session.savepoint():
                    return await self._replace_rows(shape, staging, key)
            except errors.UniqueViolation:
                pass
        if key:
            await self._key_staging(staging, key)
        await self._replace_rows(shape, staging, key)

    async def _replace_rows(self, shape: Shape, staging: Shape, key: tuple[str, ...]) -> None:
        """Readers with older snapshots would see an empty table after a TRUNCATE, and half of one
        if the staging table took the table's place. Only rows written here and now are safe."""
        execute, names, extra = self._session.execute, shape.written, shape.extra
        select = f"SELECT {listed(names, 's.')}"
        key = key or shape.table.identity or shape.table.primary_key
        if not (key and extra):
            await execute(f"DELETE FROM {shape.own_rows}")
            await execute(f"{statements.insert_into(shape, names)} {select} FROM {staging.name} s")
            return
        # The user's own columns keep their values, in each row whose key is still there.
        kept = f"{OWN_SCHEMA}.{own_name('kept')}"
        same = " AND ".join(f"s.{quote(n)} {shape.columns[n].equals} k.{quote(n)}" for n in key)
        script = f"""
            CREATE TABLE {kept} AS SELECT DISTINCT ON ({listed(key)}) {listed([*key, *extra])}
            FROM {shape.own_rows}; DELETE FROM {shape.own_rows};
            {statements.insert_into(shape, names + extra)} {select}, {listed(extra, "k.")}
            FROM {staging.name} s JOIN {kept} k ON {same};
            {statements.insert_into(shape, names)} {select}
            FROM {staging.name} s WHERE NOT EXISTS (SELECT FROM {kept} k WHERE {same});
            DROP TABLE {kept}"""
        async with self._session.scanning():
            await execute(script)

    async def compare(self, shape: Shape, staging: Shape, key: tuple[str, ...]) -> list[Mismatch]:
        texts = (
            f"CASE num_nulls(t.{name}) WHEN 0 THEN format('%s', t.{name}) END"
            for name in map(quote, key)
        )
        sql = _COMPARE.format(
            key=f'ARRAY[{", ".join(texts)}]::text[] COLLATE "C"',
            hash=f"hashtextextended(ROW({listed(shape.table.names, 't.')})::text, 0)",
            staging=staging.name,
            table=shape.own_rows,
        )
        return [Mismatch(*row) for row in await self._session.fetch(sql)]


def _is_key(shape: Shape, index: Index) -> bool:
    return set(index.columns) in (set(shape.table.primary_key), set(shape.table.identity))


def _row_index(shape: Shape) -> Index | None:
    """Return an index that finds a row from all of its values, and few others with it."""
    for index in shape.indexes:
        serves = index.is_unique and index.has_no_nulls if index.is_plain else index.is_own
        if serves and set(index.columns) <= set(shape.written):
            return index
    return None


def _rows_of(changes: Changes) -> Iterable[Row]:
    for key in [*changes.deleted, *(old for old, _ in changes.updated)]:
        yield dict(zip(changes.key, key, strict=True))
    yield from (row for _, row in changes.updated)
    yield from changes.inserted
