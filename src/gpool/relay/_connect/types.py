"""Each of PostgreSQL's types as one of Connect's, as Debezium's default settings have it.

Connect's `JsonConverter` does not check a value against its schema: it reads the string "NaN" as
the number 0. So every encoder here raises `Misfit` for a value that its type cannot hold.
"""

from datetime import date
from decimal import Decimal
from functools import partial
from json.encoder import encode_basestring as string
from typing import NamedTuple

from ...cdc import Column
from .. import _values
from .._values import DOLLARS, MOMENT, Encode, in_base64
from .schemas import STRING, Schema, array, logical, plain, required, struct


class Misfit(Exception):
    """The value does not fit the type that its column has in Connect."""


class Type(NamedTuple):
    schema: Schema
    encode: Encode
    placeholder: str | None = None
    """What stands for a large value that was not sent, if the type can hold such a thing."""


AS_TEXT = Type(STRING, string, string(_values.UNAVAILABLE))

_DECIMAL = "org.apache.kafka.connect.data.Decimal"
_VARIABLE_DECIMAL = struct(
    {"scale": required(plain("int32")), "value": required(plain("bytes"))},
    "io.debezium.data.VariableScaleDecimal",
    version=1,
)
_DOUBLE = required(plain("double"))
_POINT = struct(
    {"x": _DOUBLE, "y": _DOUBLE, "wkb": plain("bytes"), "srid": plain("int32")},
    "io.debezium.data.geometry.Point",
    version=1,
)
_JSON = logical("string", "io.debezium.data.Json")
# The types whose values are written just as they are without schemas. Any other is a string.
_SCHEMAS = {
    "bool": plain("boolean"),
    "int2": plain("int16"),
    "int4": plain("int32"),
    "int8": plain("int64"),
    "oid": plain("int64"),
    "float4": plain("float"),
    "float8": plain("double"),
    "bytea": plain("bytes"),
    "point": _POINT,
    "json": _JSON,
    "jsonb": _JSON,
    "hstore": _JSON,
    "uuid": logical("string", "io.debezium.data.Uuid"),
    "xml": logical("string", "io.debezium.data.Xml"),
    "tsvector": logical("string", "io.debezium.data.Tsvector"),
    "interval": logical("string", "io.debezium.time.Interval"),
    "timetz": logical("string", "io.debezium.time.ZonedTime"),
    "timestamptz": logical("string", "io.debezium.time.ZonedTimestamp"),
}
_UNIX_DAY = date(1970, 1, 1).toordinal()
_DAYS_IN_400_YEARS = 146_097


def connect_type(column: Column) -> Type:
    name, is_array, delimiter = _values.type_of(column)
    schema, encode = _scalar(name, column.type_modifier)
    is_free_form = schema["type"] == "string" or name == "bytea"
    holds_placeholder = is_free_form or (is_array and name in ("int4", "int8"))
    if is_array:
        schema, encode = array(schema), partial(_flat, _values.array_encoder(encode, delimiter))
    return Type(schema, encode, _values.placeholder(column) if holds_placeholder else None)


def _scalar(name: str, modifier: int) -> tuple[Schema, Encode]:
    in_milliseconds = 0 <= modifier <= 3
    unit = 1000 if in_milliseconds else 1
    match name:
        case "numeric" if modifier >= 0:
            # The modifier packs the precision and a signed scale of 11 bits, and adds 4.
            precision, scale = (modifier - 4) >> 16, (((modifier - 4) & 0x7FF) ^ 1024) - 1024
            parameters = {"scale": scale, "connect.decimal.precision": precision}
            return logical("bytes", _DECIMAL, **parameters), partial(_decimal, scale)
        case "numeric":
            return _VARIABLE_DECIMAL, _variable_decimal
        case "money":
            return logical("bytes", _DECIMAL, scale=2), _money
        case "date":
            return logical("int32", "io.debezium.time.Date"), _date
        case "time":
            kind, label = ("int32", "Time") if in_milliseconds else ("int64", "MicroTime")
            return logical(kind, f"io.debezium.time.{label}"), partial(_time, unit)
        case "timestamp":
            label = "Timestamp" if in_milliseconds else "MicroTimestamp"
            return logical("int64", f"io.debezium.time.{label}"), partial(_timestamp, unit)
        case "bit" if modifier > 1:
            return logical("bytes", "io.debezium.data.Bits", length=modifier), _values.packed_bits
        case "bit" if modifier < 1:  # A domain does not tell its length.
            return STRING, string
    encode = _values.scalar_encoder(name, modifier)
    if name in ("float4", "float8", "point"):
        encode = partial(_finite, encode)
    return plain("boolean") if name == "bit" else _SCHEMAS.get(name, STRING), encode


def _flat(encode: Encode, text: str) -> str:
    """Connect's arrays have one dimension, and no bounds of their own."""
    if text.startswith(("{{", "[")):
        raise Misfit
    return encode(text)


def _finite(encode: Encode, text: str) -> str:
    if "NaN" in text or "Infinity" in text:
        raise Misfit
    return encode(text)


def _digits(text: str) -> tuple[int, int]:
    """Return a number's digits as an integer, and how many of them follow the point."""
    if not text[-1].isdigit():
        raise Misfit
    whole, _, fraction = text.partition(".")
    return int(Decimal(whole + fraction)), len(fraction)  # `int` alone refuses very long text.


def _big_integer(number: int) -> str:
    size = (~number if number < 0 else number).bit_length() // 8 + 1
    return in_base64(number.to_bytes(size, "big", signed=True))


def _decimal(scale: int, text: str) -> str:
    digits, found = _digits(text)
    if found == scale:
        return _big_integer(digits)
    scaled, remainder = divmod(digits * 10 ** max(scale - found, 0), 10 ** max(found - scale, 0))
    if remainder:
        raise Misfit
    return _big_integer(scaled)


def _variable_decimal(text: str) -> str:
    digits, scale = _digits(text)
    return f'{{"scale":{scale},"value":{_big_integer(digits)}}}'


def _money(text: str) -> str:
    if not DOLLARS.fullmatch(text):
        raise Misfit
    return _decimal(2, text.replace("$", "").replace(",", ""))


def _since_1970(text: str) -> tuple[int, int]:
    """Return whole days, and the microseconds of the last day."""
    if not (found := MOMENT.fullmatch(text)):
        raise Misfit
    year, day, time, fraction, before_christ = found.groups()
    # Python has only the years 1 to 9999, but the calendar repeats after 400.
    cycles, rest = divmod(1 - int(year) if before_christ else int(year), 400)
    ordinal = date(rest + 400, int(day[1:3]), int(day[4:])).toordinal()
    days = ordinal + (cycles - 1) * _DAYS_IN_400_YEARS - _UNIX_DAY
    return days, _microseconds(time, fraction or "") if time else 0


def _microseconds(time: str, fraction: str) -> int:
    seconds = int(time[:2]) * 3600 + int(time[3:5]) * 60 + int(time[6:8])
    return seconds * 10**6 + int(fraction.ljust(6, "0"))


def _date(text: str) -> str:
    return str(_since_1970(text)[0])


def _time(unit: int, text: str) -> str:
    return str(_microseconds(text, text[9:]) // unit)


def _timestamp(unit: int, text: str) -> str:
    days, microseconds = _since_1970(text)
    if (count := (days * 86_400 * 10**6 + microseconds) // unit) >= 2**63:
        raise Misfit
    return str(count)
