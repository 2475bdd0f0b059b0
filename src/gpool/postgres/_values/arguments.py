"""From Python arguments to what libpq sends.

Most arguments carry their own type. A *container*, which is a list or a dict, does not: its
form depends on the type that the SQL expects, so it is dumped once the server has said which.

Dumpers are the user's code, so Ctrl-C may interrupt the functions that call them. Nothing
has been sent at that point.
"""

from collections.abc import Iterator, Mapping
from datetime import date, datetime
from decimal import Decimal
from typing import Any, NamedTuple
from uuid import UUID

import psycopg
from psycopg import abc
from psycopg.abc import Transformer
from psycopg.adapt import PyFormat
from psycopg.pq import Format
from psycopg.types.json import Json
from trio.lowlevel import disable_ki_protection

from . import casts
from .converter import Converter

Values = list[abc.Buffer | None]
Types = tuple[int, ...]

_ARRAY_OF = {
    name: psycopg.postgres.types[name].array_oid for name in ("timestamp", "timestamptz", "float8")
}

# For the items of an array, the classes whose values each type holds exactly or else refuses.
_HOLDS: dict[str, set[type]] = {
    "int2": {int},
    "int4": {int},
    "int8": {int},
    "numeric": {int, Decimal},
    "float8": {float},
    "bool": {bool},
    "bytea": {bytes},
    "uuid": {UUID},
    "date": {date},
    "json": {dict},
    "jsonb": {dict},
}


class ExpectedType(NamedTuple):
    """A type, seen through any domains. For an array, `oid` and `name` are its items'."""

    oid: int
    name: str
    is_array: bool
    delimiter: str

    @property
    def is_json(self) -> bool:
        return not self.is_array and self.name in ("json", "jsonb")


@disable_ki_protection
def dump_container(
    converter: Converter, value: list[Any] | dict[Any, Any], expected: ExpectedType | None
) -> abc.Buffer | None:
    """Return `value` in the text form of the expected type."""
    if expected is None:  # It was dropped since it was described, as the server is about to say.
        return None
    transformer = converter.transformer()
    if isinstance(value, list) and not expected.is_json:
        if not expected.is_array:
            raise psycopg.ProgrammingError(
                f"a list was given where the SQL expects {expected.name}: write `= ANY($1)` "
                "rather than `IN ($1)`, or cast the parameter, as in `$1::int[]`"
            )
        return dump_array(transformer, _fit_items(converter, value, expected), expected.delimiter)
    if expected.name == "hstore" and not expected.is_array:
        return _dump_hstore(transformer, value, expected)
    wrapped = Json(value)
    return transformer.get_dumper(wrapped, PyFormat.TEXT).dump(wrapped)


@disable_ki_protection
def dump_array(transformer: Transformer, items: list[Any], delimiter: str) -> abc.Buffer | None:
    # Not specialised to the first item's type, so that [1, 2.5] fits float8[].
    dumper: Any = transformer.adapters.get_dumper(list, PyFormat.TEXT)(list, transformer)
    dumper.delimiter = delimiter.encode()
    dumped: abc.Buffer | None = dumper.dump(items)
    return dumped


def _fit_items(converter: Converter, items: list[Any], expected: ExpectedType) -> list[Any]:
    cast = casts.BY_TYPE.get(expected.name)
    if (cast is None and expected.name != "hstore") or {*map(type, items)} == {str}:
        return items

    def fit(item: Any) -> Any:
        if isinstance(item, list):
            return [*map(fit, item)]
        if cast is not None:
            return cast.apply(converter, item)
        if isinstance(item, dict):
            return str(_dump_hstore(converter.transformer(), item, expected) or b"", "utf-8")
        return item

    return [*map(fit, items)]


def _dump_hstore(transformer: Transformer, value: Any, expected: ExpectedType) -> abc.Buffer | None:
    try:
        dumper = transformer.adapters.get_dumper_by_oid(expected.oid, Format.TEXT)
    except psycopg.ProgrammingError:
        raise psycopg.ProgrammingError(
            "a dict was given where the SQL expects an hstore, which this connection has not "
            'been taught: call `await conn.register_type("hstore")` in after_connect'
        ) from None
    return dumper(dict, transformer).dump(value)


def loses_nothing(value: list[Any] | dict[Any, Any], expected: ExpectedType | None) -> bool:
    """Whether a container read as the expected type, and then cast to another, keeps its value."""
    if expected is None or not expected.is_array or expected.name in ("text", "varchar"):
        return True
    return {*map(type, value)} - {type(None)} <= _HOLDS.get(expected.name, set())


def comparison_type(items: list[Any], expected: ExpectedType) -> int | None:
    """Return the array type under which `x = ANY(items)` means `x = item` for each item.

    The server would read the items as x's type, but it compares a lone argument in the wider
    of the two types. `None` says that this makes no difference.
    """
    if expected.name in ("timestamp", "date"):
        moments = [item for item in _flatten(items) if isinstance(item, datetime)]
        if any(moment.utcoffset() is not None for moment in moments):
            return _ARRAY_OF["timestamptz"]
        if moments and expected.name == "date":
            return _ARRAY_OF["timestamp"]
    elif expected.name in ("float4", "numeric"):
        widened = (int, float, Decimal) if expected.name == "float4" else float
        given = [item for item in _flatten(items) if item is not None]
        if given and all(isinstance(item, widened) for item in given):
            return _ARRAY_OF["float8"]
    return None


def _flatten(items: list[Any]) -> Iterator[Any]:
    for item in items:
        yield from _flatten(item) if isinstance(item, list) else (item,)


def check_row(row: object) -> None:
    """A str or a dict has a length and items too, and would be taken apart silently."""
    if isinstance(row, str | bytes | Mapping) or not hasattr(row, "__getitem__"):
        raise TypeError(f"each row must be a tuple or list of values, not {type(row).__name__}")
