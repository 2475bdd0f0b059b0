"""What the server's casts would do, for values that reach it as bare text.

An argument on its own carries its type, and the server casts it to fit its column. An item of
a list, or a field of a COPY, is parsed as the column's type instead. That can give another
value: `timestamp` ignores an offset where the cast from `timestamptz` applies it. So such
values are converted here first, and mean the same on every path.
"""

import math
from collections.abc import Callable
from datetime import datetime, time
from decimal import Decimal
from typing import Any, NamedTuple
from uuid import UUID

from psycopg.types.range import Range

from .converter import Converter


class Cast(NamedTuple):
    classes: tuple[type, ...]  # Values of other classes need nothing.
    function: Callable[[Converter, Any], Any]

    def apply(self, converter: Converter, value: Any) -> Any:
        if isinstance(value, self.classes) and converter.dumps_as_stock(type(value)):
            return self.function(converter, value)
        return value


def _in_session_zone(converter: Converter, value: Any) -> Any:
    if isinstance(value, datetime) and value.utcoffset() is not None:
        return value.astimezone(converter.zone())
    return value


def _range_in_session_zone(converter: Converter, value: Range[Any]) -> Range[Any]:
    if value.isempty:
        return value
    lower, upper = (_in_session_zone(converter, bound) for bound in (value.lower, value.upper))
    return Range(lower, upper, value.bounds)


def _as_numeric(converter: Converter, value: float) -> Decimal:
    return Decimal(f"{value:.15g}")  # The cast keeps only the digits that a float8 is sure of.


def _as_text(converter: Converter, value: Any) -> str:
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, float):
        return _float_as_text(value)
    if isinstance(value, Decimal):
        return f"{value:f}"
    if isinstance(value, datetime | time):
        return _time_as_text(_in_session_zone(converter, value))
    return str(value)


def _float_as_text(value: float) -> str:
    if not math.isfinite(value):
        return str(Decimal(value))
    shortest = Decimal(float.__repr__(value)).normalize()
    if -4 <= shortest.adjusted() < 15:
        return f"{shortest:f}"
    digits, _, exponent = f"{shortest:e}".partition("e")
    return f"{digits}e{int(exponent):+03d}"


def _time_as_text(value: datetime | time) -> str:
    local = str(value.replace(tzinfo=None))
    offset = str(value).removeprefix(local).removesuffix(":00")
    return (local.rstrip("0") if value.microsecond else local) + offset


BY_TYPE = {
    name: Cast(classes, function)
    for names, classes, function in [
        ("timestamp date time timetz", (datetime,), _in_session_zone),
        ("tsrange", (Range,), _range_in_session_zone),
        ("numeric", (float,), _as_numeric),
        ("text varchar bpchar name citext", (bool, float, Decimal, UUID, datetime, time), _as_text),
    ]
    for name in names.split()
}
