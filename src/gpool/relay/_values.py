"""From the server's text to the JSON that Debezium writes for each type.

The Debezium settings that this follows are in the manual. Values go from text to text, so no
digit is lost on the way. Where Debezium's form would lose something, or the text has a shape
that is not expected, the server's own text is passed on as a string.
"""

import base64
import json
import re
import struct
import uuid
from collections.abc import Callable
from functools import partial
from hashlib import md5
from json.encoder import encode_basestring as string

from psycopg.postgres import types as built_in

from ..cdc import Column

Encode = Callable[[str], str]

UNAVAILABLE = "__debezium_unavailable_value"

_NOT_NUMBERS = {"NaN": "NAN", "Infinity": "POSITIVE_INFINITY", "-Infinity": "NEGATIVE_INFINITY"}
DOLLARS = re.compile(r"-?\$[\d,]+\.\d\d")
MOMENT = re.compile(r"(\d+)(-\d\d-\d\d)(?: (\d\d:\d\d:\d\d)(?:\.(\d+))?)?(?:\+00)?( BC)?")
_INTERVAL = re.compile(
    r"(?:([-+]?\d+) years? ?)?(?:([-+]?\d+) mons? ?)?(?:([-+]?\d+) days? ?)?"
    r"(?:([-+]?)(\d+):(\d\d):(\d\d)(\.\d+)?)?"
)
_QUOTED = r'"((?:[^"\\]++|\\.)*+)"'
_PAIR = re.compile(rf"{_QUOTED}=>(?:NULL|{_QUOTED})(?:, |$)", re.DOTALL)
_ESCAPE = re.compile(r"\\(.)", re.DOTALL)


def encoder(column: Column) -> Encode:
    """Return the function that turns this column's text into JSON."""
    name, is_array, delimiter = type_of(column)
    encode = scalar_encoder(name, column.type_modifier)
    return array_encoder(encode, delimiter) if is_array else encode


def scalar_encoder(name: str, modifier: int) -> Encode:
    if name == "timestamptz":
        return partial(_moment, digits=modifier if modifier >= 0 else 6)
    return _ENCODERS.get(name, string)


def array_encoder(encode_element: Encode, delimiter: str) -> Encode:
    tokens = re.compile(rf"{_QUOTED}|([^{{}}{delimiter}]+)|{delimiter}", re.DOTALL)
    return partial(_array, tokens, encode_element)


def placeholder(column: Column) -> str:
    """Return the JSON that stands for a large value which an update left alone."""
    name, is_array, _ = type_of(column)
    raw = UNAVAILABLE.encode()
    if name == "bytea":
        one = in_base64(raw)
    elif name == "hstore":
        one = _hstore(f'"{UNAVAILABLE}"=>"{UNAVAILABLE}"')
    elif name == "uuid":
        one = f'"{uuid.UUID(bytes=md5(raw, usedforsecurity=False).digest(), version=3)}"'
    elif name in ("int4", "int8") and is_array:
        one = ",".join(map(str, raw))
    else:
        one = string(UNAVAILABLE)
    return f"[{one}]" if is_array else one


def type_of(column: Column) -> tuple[str, bool, str]:
    """Return the name of the type or of its elements, whether it is an array, and the delimiter."""
    oid = column.base_type_oid or column.type_oid
    if info := built_in.get(oid):
        return info.name, oid == info.array_oid, info.delimiter
    element = column.type_name.removesuffix("[]")
    name = element.partition("(")[0].rpartition(".")[2]
    delimiter = ":" if name in ("geometry", "geography") else ","  # As PostGIS declares them.
    return name if name == "hstore" else "", element != column.type_name, delimiter


def in_base64(data: bytes) -> str:
    return f'"{base64.b64encode(data).decode()}"'


def _float(text: str) -> str:
    if text in _NOT_NUMBERS:
        return f'"{text}"'
    return text if "." in text or "e" in text else text + ".0"


def _money(text: str) -> str:
    # In another locale a comma may be the decimal point, so only this form can be read.
    return string(text.replace("$", "").replace(",", "") if DOLLARS.fullmatch(text) else text)


def _bits(text: str) -> str:
    if len(text) <= 1:
        return {"0": "false", "1": "true", "": '""'}[text]
    return packed_bits(text)


def packed_bits(text: str) -> str:
    return in_base64(int(text, 2).to_bytes((len(text) + 7) // 8, "little"))


def _moment(text: str, digits: int = 0) -> str:
    """Write a date or a timestamp as ISO 8601, with at least `digits` after the point."""
    if len(text) == 29 and text[19] == "." and text[26:] == "+00":  # The commonest, for speed.
        return f'"{text[:10]}T{text[11:26]}Z"'
    if not (found := MOMENT.fullmatch(text)):
        return string(text)
    year, day, time, fraction, before_christ = found.groups()
    if before_christ:  # ISO 8601 has a year 0, which is 1 BC.
        year = f"-{int(year) - 1:04}" if int(year) > 1 else "0000"
    elif len(year) > 4:
        year = "+" + year
    if time is None:
        return f'"{year}{day}Z"'
    fraction = (fraction or "").ljust(digits, "0")
    return f'"{year}{day}T{time}{"." if fraction else ""}{fraction}Z"'


def _time_with_zone(text: str) -> str:
    if text[-3] in "+-":  # The offset is in whole hours.
        return f'"{text[:-3]}Z"' if text.endswith("00") else f'"{text}:00"'
    return string(text)


def _interval(text: str) -> str:
    if not (found := _INTERVAL.fullmatch(text)):
        return string(text)
    years, months, days = (int(part or 0) for part in found.groups()[:3])
    sign = "-" if found[4] == "-" else ""
    hours, minutes = (int(sign + (part or "0")) for part in found.groups()[4:6])
    seconds = f"{int(found[7] or 0)}{found[8] or ''}"
    seconds = seconds if seconds == "0" else sign + seconds
    return f'"P{years}Y{months}M{days}DT{hours}H{minutes}M{seconds}S"'


def _point(text: str) -> str:
    x, y = text[1:-1].split(",")
    binary = struct.pack("<BIdd", 1, 1, float(x), float(y))  # "Well-known binary" for a point.
    return f'{{"x":{_float(x)},"y":{_float(y)},"wkb":{in_base64(binary)},"srid":null}}'


def _hstore(text: str) -> str:
    pairs, at = {}, 0
    while at < len(text):
        if not (found := _PAIR.match(text, at)):
            return string(text)  # This is some other type of the same name.
        pairs[_unescape(found[1])] = found[2] and _unescape(found[2])
        at = found.end()
    return string(json.dumps(pairs, ensure_ascii=False, separators=(",", ":")))


def _array(tokens: re.Pattern[str], encode: Encode, text: str) -> str:
    if not text.startswith("{"):  # It has bounds of its own, which a list would lose.
        return string(text)
    parts, at = [], 0
    for found in tokens.finditer(text):
        parts.append(_brackets(text[at : found.start()]))
        quoted, bare = found.groups()
        if quoted is not None:
            parts.append(encode(_unescape(quoted)))
        elif bare is not None:
            parts.append("null" if bare == "NULL" else encode(bare))
        else:
            parts.append(",")
        at = found.end()
    return "".join(parts) + _brackets(text[at:])


def _brackets(braces: str) -> str:
    return braces.replace("{", "[").replace("}", "]")


def _unescape(text: str) -> str:
    return _ESCAPE.sub(r"\1", text) if "\\" in text else text


_ENCODERS: dict[str, Encode] = {
    "bool": {"t": "true", "f": "false"}.__getitem__,
    **dict.fromkeys(("int2", "int4", "int8", "oid"), str),
    **dict.fromkeys(("float4", "float8"), _float),
    "numeric": lambda text: f'"{_NOT_NUMBERS.get(text, text)}"',
    "money": _money,
    "bytea": lambda text: in_base64(bytes.fromhex(text[2:])),
    "bit": _bits,
    "date": _moment,
    "timestamp": _moment,
    "time": lambda text: f'"{text}Z"',
    "timetz": _time_with_zone,
    "interval": _interval,
    "point": _point,
    "hstore": _hstore,
}
