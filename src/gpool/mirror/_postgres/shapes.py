"""Tables as the target really has them, which for an adopted one is not as the source does."""

import json
from dataclasses import dataclass
from typing import NamedTuple

from .._errors import MirrorError
from .._source import BASE_TYPE
from .._table import MARK, UNKNOWN_TYPE, Field, Table, ValueType
from .session import Session, quoted

_TABLE = f"""
SELECT c.oid::int8, relkind::text, coalesce(obj_description(c.oid, 'pg_class') = $2, false),
  (SELECT json_agg(json_build_array(attname, to_json(base), format_type(base.oid::oid, -1),
      format_type(base.oid::oid, base.modifier),
      coalesce((SELECT min(oprnamespace::regnamespace::text) FROM pg_operator WHERE oprname = '='
        AND (oprleft, oprright) = (base.oid::oid, base.oid::oid) AND NOT is_array), 'pg_catalog'),
      attgenerated <> '', attidentity = 'a', attnotnull AND NOT atthasdef AND attidentity = '',
      attinhcount > 0) ORDER BY attnum)::text
    FROM pg_attribute a, LATERAL ({BASE_TYPE}) base
    WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped),
  (SELECT json_agg(json_build_array(i.indexrelid::regclass::text, x.relname,
      ARRAY(SELECT attname FROM pg_attribute WHERE attrelid = c.oid AND CASE WHEN indexprs IS NULL
          THEN attnum = ANY ((indkey::int2[])[0:indnkeyatts - 1])
          ELSE attnum IN (SELECT refobjsubid FROM pg_depend WHERE objid = i.indexrelid
            AND classid = 'pg_class'::regclass AND refobjid = c.oid) END ORDER BY attnum),
      indexprs IS NULL, indisunique, indimmediate, indisprimary,
      NOT EXISTS (SELECT FROM pg_attribute
        WHERE attrelid = c.oid AND attnum = ANY (indkey) AND NOT attnotnull)))::text
    FROM pg_index i JOIN pg_class x ON x.oid = i.indexrelid JOIN pg_am ON pg_am.oid = x.relam
    WHERE indrelid = c.oid AND indisvalid AND indpred IS NULL AND amname = 'btree')
FROM pg_class c WHERE c.oid = to_regclass($1)
"""
_INTEGERS = ["int2", "int4", "int8"]


class TargetColumn(NamedTuple):
    type: ValueType
    cast: str
    """Its base type with no length, since a cast to one with a length cuts values short."""
    spelling: str
    """Its base type in full."""
    equals: str
    """Its type's own `=`, which need not be on the search path."""
    is_generated: bool
    is_always_identity: bool
    is_required: bool
    is_inherited: bool


class Index(NamedTuple):
    quoted: str
    name: str
    columns: list[str]
    """In the table's order. For an index on an expression, those that it uses."""
    is_plain: bool
    is_unique: bool
    is_immediate: bool
    is_primary: bool
    has_no_nulls: bool

    @property
    def is_own(self) -> bool:
        return self.name.startswith(("gpool_key_", "gpool_index_", "mirror_key_"))


@dataclass(frozen=True)
class Shape:
    table: Table
    oid: int
    is_partitioned: bool
    is_marked: bool
    columns: dict[str, TargetColumn]
    indexes: list[Index]

    @property
    def name(self) -> str:
        return quoted(self.table)

    @property
    def own_rows(self) -> str:
        """The table's name, without the tables that inherit from it. They have their own copies."""
        return self.name if self.is_partitioned else f"ONLY {self.name}"

    @property
    def primary_key(self) -> Index | None:
        return next((index for index in self.indexes if index.is_primary), None)

    @property
    def written(self) -> list[str]:
        """The source's columns, less any that this table computes for itself."""
        return [name for name in self.table.names if not self.columns[name].is_generated]

    @property
    def extra(self) -> list[str]:
        """The stored columns that the user has added."""
        others = (name for name in self.columns if name not in self.table.names)
        return [name for name in others if not self.columns[name].is_generated]

    def check(self) -> None:
        problems = [_misfit(field, self.columns.get(field.name)) for field in self.table.fields]
        problems += [
            f"its column {name!r} is NOT NULL with no default, and the source does not send it"
            for name in self.extra
            if self.columns[name].is_required
        ]
        if any(problems):
            raise MirrorError(
                f"the target's table {self.table} does not fit the source's: "
                f"{'; '.join(filter(None, problems))}. Alter it, or drop it for the mirror to "
                "create"
            )


async def read_shape(session: Session, table: Table) -> Shape | None:
    for oid, kind, is_marked, columns, indexes in await session.fetch(_TABLE, quoted(table), MARK):
        if kind not in "rp":
            raise MirrorError(f"{table} is in the target, and is no table: rename it, or drop it")
        found = {}
        for name, base, cast, spelling, schema, *flags in json.loads(columns or "[]"):
            value_type = ValueType(*base.values())
            brackets = "[]" * value_type.is_array
            equals = f"OPERATOR({schema}.=)"
            found[name] = TargetColumn(
                value_type, cast + brackets, spelling + brackets, equals, *flags
            )
        listed = [Index(*index) for index in json.loads(indexes or "[]")]
        return Shape(table, oid, kind == "p", is_marked, found, listed)
    return None


def _misfit(field: Field, column: TargetColumn | None) -> str | None:
    if column is None:
        return f"it has no column {field.name!r}"
    if _holds(column.type, field.type):
        return None
    return f"its column {field.name!r} is {column.spelling}, and not {field.type_name}"


def _holds(target: ValueType, source: ValueType) -> bool:
    """Say whether each value of the source's type is stored, and prints, just as it came."""
    is_text = target.is_built_in and target.name in ("text", "varchar")
    if source == UNKNOWN_TYPE or (is_text and target.modifier < 0 and not target.is_array):
        return True
    if (target.is_array, target.is_enum) != (source.is_array, source.is_enum):
        return False
    if target.is_built_in and source.is_built_in:
        if target.name in _INTEGERS and source.name in _INTEGERS:
            return _INTEGERS.index(target.name) >= _INTEGERS.index(source.name)
        if is_text and source.name in ("text", "varchar"):
            return target.modifier < 0 or target.modifier >= source.modifier > 0
    is_same = target.name == source.name and target.modifier in (-1, source.modifier)
    return is_same or target.is_enum  # The source's enum may have been renamed.
