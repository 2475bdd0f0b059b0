"""Values as JSON can hold them. Where JSON has no exact form, they become text that SQL reads."""

import math
from collections.abc import Mapping, Sequence
from datetime import date, time, timedelta
from decimal import Decimal
from typing import Any


def plain(value: Any) -> Any:
    """Return `value` as dicts, lists, text, finite numbers, bools and `None`."""
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, Mapping):
        return {str(key): plain(each) for key, each in value.items()}
    if isinstance(value, float):
        return value if math.isfinite(value) else str(Decimal(value))  # "NaN" or "Infinity".
    if isinstance(value, Decimal):
        return format(value, "f")
    if isinstance(value, date | time):
        return value.isoformat()
    if isinstance(value, timedelta):
        return _duration(value)
    if isinstance(value, bytes | bytearray | memoryview):
        return "\\x" + value.hex()
    if isinstance(value, Sequence):
        return [plain(each) for each in value]
    if hasattr(value, "lower_inc"):  # A range, whose class belongs to the driver.
        return _range(value)
    return str(value)


def _duration(value: timedelta) -> str:
    """Write ISO 8601, with the sign on each part as PostgreSQL does."""
    sign, size = "-" if value < timedelta() else "", abs(value)
    fraction = f".{size.microseconds:06}" if size.microseconds else ""
    return f"P{sign}{size.days}DT{sign}{size.seconds}{fraction}S"


def _range(value: Any) -> str:
    if value.isempty:
        return "empty"
    lower, upper = ("" if end is None else plain(end) for end in (value.lower, value.upper))
    return f"{value.bounds[0]}{lower},{upper}{value.bounds[1]}"
