"""Tables as DuckDB really has them, which for an adopted one is not as the source does.

A staging table differs from its copy in three ways. Its columns have a prefix, so that none can
hide DuckDB's `rowid`. Its enums are text. And its comment names the copy that it is for.
"""

import json
from dataclasses import dataclass

from .._errors import MirrorError
from .._table import MARK, UNKNOWN_TYPE, Field, Table
from .session import Session, fold, quote
from .types import TEXT, TypeChoices, is_enum, natural_type

PLACEHOLDER = "gpool_no_columns"
"""DuckDB has no table without columns, so the copy of one has this, and it is always NULL."""

_STAGED = "c_"
_INTEGERS = ["SMALLINT", "INTEGER", "BIGINT", "HUGEINT"]
_HERE = (
    "database_name = $1 AND encode(schema_name) = encode($2) AND encode(table_name) = encode($3)"
)


def column_name(table: Table, field_name: str) -> str:
    return _STAGED + field_name if table.is_staging else field_name


def without_enum(type_: str) -> str:
    return TEXT + "[]" * type_.endswith("[]") if is_enum(type_) else type_


def comment_for_staging(table: Table) -> str:
    return json.dumps([table.schema, table.name])


@dataclass(frozen=True)
class Shape:
    table: Table
    name: str
    """Quoted, and in full."""
    comment: str | None
    definition: str
    types: dict[str, str]
    """Of each column, by its name in DuckDB."""
    generated: frozenset[str]
    required: frozenset[str]

    @property
    def is_marked(self) -> bool:
        return self.comment == MARK

    @property
    def copy(self) -> Table:
        """The table that readers see: this one, or the one that it is staged for."""
        if not self.table.is_staging:
            return self.table
        schema, name = json.loads(self.comment or "")
        return Table(schema, name, self.table.fields)

    def column(self, field_name: str) -> str:
        return quote(column_name(self.table, field_name))

    def type_of(self, field_name: str) -> str:
        return self.types[column_name(self.table, field_name)]

    @property
    def written(self) -> list[str]:
        """The source's columns, less any that this table computes for itself."""
        return [name for name in self.table.names if name not in self.generated]

    @property
    def extra(self) -> list[str]:
        """The stored columns that the user has added."""
        known = {PLACEHOLDER, *self.generated, *self.table.names}
        return [] if self.table.is_staging else [name for name in self.types if name not in known]

    @property
    def enums(self) -> list[Field]:
        """The fields whose columns follow the labels of an enum at the source."""
        fields = self.table.fields
        return [each for each in fields if each.type.is_enum and is_enum(self.type_of(each.name))]

    def check(self, choices: TypeChoices | None = None) -> None:
        """Raise unless rows can be written. With `choices`, the types must also suit."""
        problems = [self._misfit(field, choices) for field in self.table.fields]
        problems += [
            f"its column {name!r} is NOT NULL with no default, and the source does not send it"
            for name in self.extra
            if name in self.required
        ]
        if any(problems):
            raise MirrorError(
                f"the target's table {self.table} does not fit the source's: "
                f"{'; '.join(filter(None, problems))}. Alter it, or drop it for the mirror to "
                "create"
            )

    def _misfit(self, field: Field, choices: TypeChoices | None) -> str | None:
        if (found := self.types.get(column_name(self.table, field.name))) is None:
            return f"it has no column {field.name!r}"
        if choices is None:
            return None
        if asked := choices.asked_for(self.table, field):
            fits = found == asked
        else:
            fits = field.type == UNKNOWN_TYPE or _holds(found, field)
        wanted = asked or natural_type(field.type)
        return None if fits else f"its column {field.name!r} is {found}, and not {wanted}"


def _holds(found: str, field: Field) -> bool:
    natural = natural_type(field.type)
    if found in _INTEGERS and natural in _INTEGERS:
        return _INTEGERS.index(found) >= _INTEGERS.index(natural)
    return found in (TEXT, natural) or (field.type.is_enum and without_enum(found) == natural)


def read_shape(session: Session, table: Table) -> Shape | None:
    """Return `None` unless a table has just this name. One that differs by case is another."""
    place = session.catalog, table.schema, table.name
    for comment, sql in session.fetch(
        f"SELECT comment, sql FROM duckdb_tables WHERE {_HERE}", *place
    ):
        columns = session.fetch(
            "SELECT column_name, is_generated, NOT is_nullable AND column_default IS NULL "
            f"FROM duckdb_columns WHERE {_HERE}",
            *place,
        )
        generated = frozenset(name for name, is_generated, _ in columns if is_generated)
        required = frozenset(name for name, _, is_required in columns if is_required)
        types = session.types_of(table)
        return Shape(table, session.name(table), comment, sql, types, generated, required)
    return None


def read_indexes(session: Session, table: Table) -> list[tuple[str, bool, str]]:
    """Return the name, the uniqueness and the SQL of each index that the user has made."""
    sql = f"SELECT index_name, is_unique, sql FROM duckdb_indexes WHERE {_HERE}"
    return session.fetch(sql, session.catalog, table.schema, table.name)


def read_column_comments(session: Session, table: Table) -> dict[str, str]:
    sql = f"SELECT column_name, comment FROM duckdb_columns WHERE {_HERE} AND comment IS NOT NULL"
    return dict(session.fetch(sql, session.catalog, table.schema, table.name))


def refuse_namesakes(what: str, names: list[str], remedy: str) -> None:
    seen: dict[str, str] = {}
    for name in names:
        if (other := seen.setdefault(fold(name), name)) != name:
            raise MirrorError(
                f"DuckDB ignores case, so it cannot have both {other!r} and {name!r} as {what}. "
                f"{remedy}"
            )
