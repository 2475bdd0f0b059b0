"""How a mirror describes a table to its target. No I/O."""

from dataclasses import dataclass
from typing import NamedTuple

from ..postgres._sql.names import TableName

OWN_SCHEMA = "gpool_mirror"
"""The schema in the target that has the mirror's records and its staging tables."""

MARK = "Made by gpool.mirror"
"""The comment on each table that a mirror creates. It drops no table without it."""


class ValueType(NamedTuple):
    """A column's type at the source, seen through any domains. For an array, that of its items."""

    schema: str
    """`pg_catalog` for a built-in type. Empty if the type was dropped before it was looked up."""
    name: str
    """As `pg_type` has it, such as `int4` or `bpchar`."""
    oid: int
    modifier: int = -1
    is_array: bool = False
    is_enum: bool = False

    @property
    def is_built_in(self) -> bool:
        return self.schema == "pg_catalog"


UNKNOWN_TYPE = ValueType("", "", 0)


class Field(NamedTuple):
    """A column that the source sends."""

    name: str
    type: ValueType
    declared: tuple[int, int]
    """The OID and the modifier of its type, as events give them."""
    type_name: str
    """Its type as the source spells it. This is for messages, and never for SQL."""
    is_key: bool
    in_primary_key: bool


@dataclass(frozen=True)
class Table:
    """A table in the target: either the copy that readers see, or a staging table."""

    schema: str
    name: str
    fields: tuple[Field, ...]
    key_is_deferrable: bool = False
    """Whether rows may share a primary key in the middle of a source transaction."""

    def __str__(self) -> str:
        return str(TableName(self.schema, self.name))

    @property
    def is_staging(self) -> bool:
        return self.schema == OWN_SCHEMA

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(field.name for field in self.fields)

    @property
    def primary_key(self) -> tuple[str, ...]:
        return tuple(field.name for field in self.fields if field.in_primary_key)

    @property
    def identity(self) -> tuple[str, ...]:
        """The columns by which a change names its row, or `()` if it takes the whole row."""
        key = tuple(field.name for field in self.fields if field.is_key)
        return key if len(key) < len(self.fields) else ()
