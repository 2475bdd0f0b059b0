"""Creating and altering tables. Each type is spelt by the target, and never by the source."""

import psycopg

from ...cdc import SchemaChange
from ...postgres._catalog.queries import quote_stored as quote
from .._errors import MirrorError
from .._source import Source
from .._table import MARK, Field, Table, ValueType
from .._tables import warn
from .enums import Enums
from .session import Session, listed, literal, own_name, quoted
from .shapes import Shape, read_shape

# The values of these name the source's own objects, or cannot be read back from their text.
_NOT_PORTABLE = (
    "reg",
    "aclitem",
    "pg_node",
    "pg_ndistinct",
    "pg_dependencies",
    "pg_mcv",
    "pg_brin",
)

# An extension may be in another schema here. A table's row type would tie two tables together.
_TYPE = """
SELECT format_type(y.oid, $4) FROM pg_type y JOIN pg_namespace n ON n.oid = typnamespace
WHERE typname = $3 AND typtype <> 'e'
  AND (typrelid = 0 OR (SELECT relkind FROM pg_class WHERE oid = typrelid) = 'c')
  AND (nspname IN ($1, $2) OR EXISTS (
    SELECT FROM pg_depend WHERE classid = 'pg_type'::regclass AND objid = y.oid AND deptype = 'e'))
ORDER BY nspname <> $1, nspname <> $2 LIMIT 1
"""
_USERS = """
SELECT string_agg(DISTINCT pg_describe_object(classid, objid, objsubid), ', ')
FROM pg_depend JOIN pg_attribute ON (attrelid, attnum) = (refobjid, refobjsubid)
WHERE refclassid = 'pg_class'::regclass AND refobjid = $1::regclass AND attname = $2
"""
_DEFERRABLE = """
SELECT string_agg(format('%s.%I', connamespace::regnamespace, conname), ', ')
FROM pg_constraint WHERE conrelid = $1::oid AND condeferrable
"""


class Definitions:
    def __init__(self, session: Session, source: Source, enums: Enums) -> None:
        self._session = session
        self._source = source
        self._enums = enums
        self._built_in: dict[ValueType, str | None] = {}

    async def _spell(self, table: Table, field: Field) -> str:
        wanted = field.type
        if wanted.is_enum:
            found = await self._enums.create(wanted)
        elif wanted in self._built_in:
            found = self._built_in[wanted]
        else:
            schema = (
                wanted.schema if wanted.is_built_in else self._source.target_schema(wanted.schema)
            )
            rows = await self._session.fetch(
                _TYPE, schema, wanted.schema, wanted.name, wanted.modifier
            )
            found = rows[0][0] if rows else None
            if wanted.is_built_in:
                found = None if wanted.name.startswith(_NOT_PORTABLE) else found
                self._built_in[wanted] = found
        if found is not None:
            return found + "[]" * wanted.is_array
        if not table.is_staging:
            remedy = "" if wanted.is_built_in else ". For that type, create it there beforehand"
            warn(
                f"the column {field.name!r} of {table} is text in the target, and not "
                f"{field.type_name or 'of a type that the source has dropped'}{remedy}"
            )
        return "text"

    async def create(self, table: Table) -> None:
        await self._session.ensure_schema(table.schema)
        parts = [f"{quote(field.name)} {await self._spell(table, field)}" for field in table.fields]
        parts += [_primary_key(table)] if table.primary_key else []
        await self._session.execute(
            f"CREATE TABLE {quoted(table)} ({', '.join(parts)}); "
            f"COMMENT ON TABLE {quoted(table)} IS {literal(MARK)}"
        )

    async def finish_checks(self, shape: Shape) -> None:
        """Run a table's deferred checks, since DDL refuses a table that has some waiting."""
        [(names,)] = await self._session.fetch(_DEFERRABLE, shape.oid)
        if names is not None:
            await self._session.execute(
                f"SET CONSTRAINTS {names} IMMEDIATE; SET CONSTRAINTS {names} DEFERRED"
            )

    async def alter(self, before: Shape, new: Table, change: SchemaChange) -> bool:
        """A step that is done already is left out: the user, or a parent table, may have done it.

        For the same reason, an inherited column is left to its parent's change.
        """
        old = before.table
        await self.finish_checks(before)
        if quoted(old) != quoted(new):
            await self._move(old, new)
        own = {name for name, column in before.columns.items() if not column.is_inherited}
        if change.retyped_columns or len(old.identity) != len(new.identity):
            for index in (await self._shape(new)).indexes:
                if index.is_own and not index.is_primary:  # It is made again when it is needed.
                    await self._session.execute(f"DROP INDEX {index.quoted}")
        await self._act(new, *(f"DROP {quote(n)}" for n in change.dropped_columns if n in own))
        # Names can swap, so each goes by a spare one.
        renames = [(a, own_name("name"), b) for a, b in change.renamed_columns.items() if a in own]
        await self._act(new, *(f"RENAME {quote(a)} TO {spare}" for a, spare, _ in renames))
        await self._act(new, *(f"RENAME {spare} TO {quote(b)}" for _, spare, b in renames))
        for field in new.fields:
            if field.name in change.added_columns:
                await self._add(new, field, change.fill.get(field.name))
        if await self._fits(before, new, change, blank=False):
            # A column that the target computed until now still has the values that it computed.
            computed = (name for name, column in before.columns.items() if column.is_generated)
            return set(change.added_columns).isdisjoint(computed)
        # The source's rows fit the new types and key, so these are stale. They are kept until the
        # load only for the sake of the user's own columns.
        if not (before.extra and await self._fits(before, new, change, blank=True)):
            if before.extra:
                warn(f"a migration of {new} loses the values of {listed(before.extra)} in the copy")
            await self._session.execute(f"DELETE FROM {(await self._shape(new)).own_rows}")
            await self._retype_and_rekey(before, new, change, blank=False)
        return False

    async def _fits(self, before: Shape, new: Table, change: SchemaChange, *, blank: bool) -> bool:
        try:
            async with self._session.savepoint():
                await self._retype_and_rekey(before, new, change, blank=blank)
        except (psycopg.DataError, psycopg.IntegrityError):
            return False
        return True

    async def _shape(self, table: Table) -> Shape:
        shape = await read_shape(self._session, table)
        assert shape is not None  # This transaction has found it, or has named it so.
        return shape

    async def _act(self, table: Table, *actions: str) -> None:
        for action in actions:
            await self._session.execute(f"ALTER TABLE {quoted(table)} {action}")

    async def _move(self, old: Table, new: Table) -> None:
        """The table goes by a spare name while it moves, since the new schema may use its own."""
        await self._session.ensure_schema(new.schema)
        spare = own_name("name")
        await self._act(old, f"RENAME TO {spare}")
        await self._act(Table(old.schema, spare, ()), f"SET SCHEMA {quote(new.schema)}")
        await self._act(Table(new.schema, spare, ()), f"RENAME TO {quote(new.name)}")

    async def _add(self, table: Table, field: Field, fill: str | None) -> None:
        name, shape = quote(field.name), await self._shape(table)
        if (column := shape.columns.get(field.name)) is None:
            spelling = await self._spell(table, field)
            if fill is None:
                return await self._act(table, f"ADD {name} {spelling}")
            if field.type.is_enum:
                schema = self._source.target_schema(field.type.schema)
                await self._enums.add(field.type, field.type._replace(schema=schema), [fill])
            # With a constant default, the server fills the column without rewriting the table.
            add = f"ADD {name} {spelling} DEFAULT {literal(fill)}"
            return await self._act(table, add, f"ALTER {name} DROP DEFAULT")
        if column.is_generated:  # The source has stopped computing it, and a load follows.
            return await self._act(table, f"ALTER {name} DROP EXPRESSION")
        differs = f"ROW({name})::text <> ROW($1::text::{column.cast})::text"
        has_own = f"SELECT FROM {shape.own_rows} WHERE {differs} AND num_nulls({name}) = 0 LIMIT 1"
        if not column.is_inherited and await self._session.fetch(has_own, fill):
            raise MirrorError(
                f"the source has added the column {field.name!r} to {table}, and the target's "
                "table has one of that name, with other values. Rename or drop that column, and "
                "run the mirror again"
            )
        update = f"UPDATE {shape.own_rows} SET {name} = $1::text::{column.cast} WHERE {differs}"
        await self._session.execute(update, fill)

    async def _retype_and_rekey(
        self, before: Shape, new: Table, change: SchemaChange, *, blank: bool
    ) -> None:
        """With `blank`, each column that is retyped becomes NULL."""
        shape, old_key = await self._shape(new), before.primary_key
        gone, renamed = change.dropped_columns, change.renamed_columns
        was = {  # The source's old key, by its new names. A dropped column matches none.
            renamed.get(name, name) if name not in gone else "" for name in before.table.primary_key
        }
        key, is_own = shape.primary_key, old_key is not None and old_key.is_own
        # The mirror keeps its own key like the source's. A user's goes only when the source's does.
        rekeys = was != set(new.primary_key) or is_own
        if key is not None:
            fits = not key.is_own or key.is_immediate != new.key_is_deferrable
            if rekeys := rekeys and not (fits and set(key.columns) == set(new.primary_key)):
                await self._act(new, f"DROP CONSTRAINT {quote(key.name)}")
        if rekeys and is_own:  # A key leaves its columns NOT NULL, which the source may not.
            loose = (name for name in was if name in new.names and name not in new.primary_key)
            await self._act(new, *(f"ALTER {quote(name)} DROP NOT NULL" for name in loose))
        for field in new.fields:
            column = shape.columns.get(field.name)
            if field.name in change.retyped_columns and column and not column.is_inherited:
                await self._retype(new, field, column.type, blank)
        if rekeys and new.primary_key:
            await self._act(new, f"ADD {_primary_key(new)}")

    async def _retype(self, table: Table, field: Field, present: ValueType, blank: bool) -> None:
        name, wanted, spelling = quote(field.name), field.type, await self._spell(table, field)
        same = "SELECT $1::regtype = $2::oid"
        [(is_same,)] = await self._session.fetch(same, spelling.removesuffix("[]"), present.oid)
        if present.is_array != spelling.endswith("[]"):
            is_same = False
        if is_same and (present.modifier == wanted.modifier or spelling == "text"):
            return
        # With no USING, a type that only widens needs no rewrite.
        is_near = is_same or (
            {present.name, wanted.name} <= {"text", "varchar"}
            and present.is_array == wanted.is_array
        )
        using = "" if is_near else f" USING {name}::text::{spelling}"
        using = " USING NULL" if blank else using
        [(users,)] = await self._session.fetch(_USERS, quoted(table), field.name)
        try:
            await self._act(table, f"ALTER {name} TYPE {spelling}{using}")
        except psycopg.ProgrammingError as error:
            if users:  # The server does not say whose expression it cannot carry over.
                error.add_note(f"the column is used by {users}")
            raise


def _primary_key(table: Table) -> str:
    deferrable = " DEFERRABLE" if table.key_is_deferrable else ""
    return f"CONSTRAINT {own_name('key')} PRIMARY KEY ({listed(table.primary_key)}){deferrable}"
