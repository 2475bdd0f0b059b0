"""Which of DuckDB's types a column gets. No I/O."""

import re
from collections.abc import Mapping
from typing import Any

import duckdb

from ... import InvalidConfigError
from .._table import Field, Table, ValueType
from .._tables import warn
from .session import literal

Types = Mapping[Any, str]

TEXT = "VARCHAR"
TIMESTAMPTZ = "TIMESTAMP WITH TIME ZONE"

_BUILT_IN = {
    "bool": "BOOLEAN",
    "int2": "SMALLINT",
    "int4": "INTEGER",
    "int8": "BIGINT",
    "oid": "UINTEGER",
    "float4": "FLOAT",
    "float8": "DOUBLE",
    "bytea": "BLOB",
    "uuid": "UUID",
    "date": "DATE",
    "time": "TIME",
    "timetz": "TIME WITH TIME ZONE",
    "timestamp": "TIMESTAMP",
    "timestamptz": TIMESTAMPTZ,
    "interval": "INTERVAL",
    "json": "JSON",
    "jsonb": "JSON",
}
# Nothing is amiss if one of these is text.
_TEXTS = {"text", "varchar", "bpchar", "char", "name", "xml", "citext", "numeric"}
_MOST_DIGITS = 38
_PART = r'\s*+(?:"((?:[^"]|"")++)"\s*+|([^".]++))'
_FORM = 'types={"public.orders.total": "DECIMAL(18,2)", "numeric": "DOUBLE"}'


def natural_item_type(kind: ValueType) -> str:
    """Return the type that loses nothing of such a value or, for an array, of one of its items."""
    if not kind.is_built_in:
        return TEXT
    if kind.name == "numeric" and kind.modifier >= 0:
        precision, scale = divmod(kind.modifier - 4, 2**16)
        scale = (scale ^ 1024) - 1024  # It has 11 bits, and may be negative.
        digits = max(precision - min(scale, 0), scale)
        return f"DECIMAL({digits},{max(scale, 0)})" if digits <= _MOST_DIGITS else TEXT
    if kind.name == "bit" and kind.modifier > 0:  # DuckDB has no empty string of bits.
        return "BIT"
    return _BUILT_IN.get(kind.name, TEXT)


def natural_type(kind: ValueType) -> str:
    # Some types, such as box, do not put commas between the items of an array.
    has_commas = kind.name != "box" and (kind.is_built_in or kind.is_enum or kind.name in _TEXTS)
    return natural_item_type(kind) + "[]" * (kind.is_array and has_commas)


def is_enum(type_: str) -> bool:
    return type_.startswith("ENUM(")


def labels_of(type_: str) -> list[str]:
    return [label.replace("''", "'") for label in re.findall(r"'((?:[^']|'')*+)'", type_)]


def enum_of(labels: list[str], *, is_list: bool) -> str:
    return f"ENUM({', '.join(map(literal, dict.fromkeys(labels)))})" + "[]" * is_list


class TypeChoices:
    """What the program has asked for with `types=`."""

    def __init__(self, types: Types | None) -> None:
        if not isinstance(types, Mapping | None):
            raise InvalidConfigError(f"types must be a mapping, as in {_FORM}, not {types!r:.80}")
        given = {}
        if types:
            with duckdb.connect(config={"autoinstall_known_extensions": False}) as parser:
                given = {_read_key(key): _read_type(parser, key, types[key]) for key in types}
        self._by_column = {key: type_ for key, type_ in given.items() if len(key) > 1}
        self._by_type = {_spelling(".".join(key)): type_ for key, type_ in given.items()}

    def asked_for(self, table: Table, field: Field) -> str | None:
        kind = field.type
        for key in [(table.schema, table.name, field.name), (table.name, field.name)]:
            if key in self._by_column:
                return self._by_column[key]
        if found := self._by_type.get(spelling := _spelling(field.type_name)):
            return found
        found = self._by_type.get(spelling.removesuffix("[]"))
        if not found and kind.modifier < 0:
            found = self._by_type.get(_spelling(kind.name))
        return found + "[]" if found and natural_type(kind).endswith("[]") else found

    def choose(self, table: Table, field: Field, labels: list[str]) -> str:
        """Return the type for a new column. `labels` are its enum's, if it has one."""
        if asked := self.asked_for(table, field):
            return asked
        kind = field.type
        if kind.is_enum and labels:
            return enum_of(labels, is_list=kind.is_array)
        if natural_item_type(kind) == TEXT and kind.name not in _TEXTS:
            warn(
                f"the column {field.name!r} of {table} is text in the target, and not "
                f"{field.type_name or 'of a type that the source has dropped'}. To accept that, "
                f"give open_duckdb {types_option(table, field.name, natural_type(kind))}"
            )
        return natural_type(kind)

    def warn_of_slips(self, table: Table) -> None:
        for *place, name in self._by_column:
            if place in ([table.name], [table.schema, table.name]) and name not in table.names:
                warn(f"types= names the column {name!r} of {table}, which the source does not send")
        for name in self._by_type.keys() & set(table.names) - _BUILT_IN.keys() - _TEXTS:
            if not any(name in (each.type.name, each.type_name) for each in table.fields):
                warn(f"types= takes {name!r} for a type. For the column, write {table}.{name}")


def types_option(table: Table, column: str, type_: str) -> str:
    """Return the argument that gives a column this type, for a message."""
    parts = (table.schema, table.name, column)
    is_plain = not any(re.search(r'[".]|^\s|\s$', part) for part in parts)
    return f"types={{{'.'.join(parts) if is_plain else parts!r}: {type_!r}}}"


def _spelling(type_name: str) -> str:
    return re.sub(r'[\s"]', "", type_name.lower()).replace("decimal", "numeric")


def _read_key(key: object) -> tuple[str, ...]:
    if isinstance(key, tuple) and len(key) in (2, 3) and all(isinstance(p, str) for p in key):
        return key
    if not isinstance(key, str) or not re.fullmatch(rf"{_PART}(?:\.{_PART}){{0,2}}", key):
        raise InvalidConfigError(f"cannot read {key!r:.80} as a column or a type: write {_FORM}")
    return tuple(bare.rstrip() or part.replace('""', '"') for part, bare in re.findall(_PART, key))


def _read_type(parser: duckdb.DuckDBPyConnection, key: object, type_: object) -> str:
    """Return DuckDB's own spelling, so that only a type can ever be put into SQL."""
    if not isinstance(type_, str | duckdb.sqltypes.DuckDBPyType):
        raise InvalidConfigError(f"types[{key!r}] must be a type's name, as in {_FORM}")
    try:
        return str(parser.sqltype(str(type_)))
    except duckdb.Error:
        raise InvalidConfigError(
            f"types[{key!r}] is {type_!r}, which is no type of DuckDB's"
        ) from None
