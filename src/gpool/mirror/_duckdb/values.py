"""SQL that turns PostgreSQL's text into DuckDB's values, and back. No I/O.

DuckDB's own casts round numbers, misread bytes, and may drop a " BC", all without an error. So
each conversion here is an *attempt*: an expression that gives exactly the value, or else NULL.
`exactly` then makes an error of a NULL that the source did not send.
"""

import re

from .._table import ValueType
from .types import TEXT, TIMESTAMPTZ, natural_item_type

MISFIT = "gpool: a value does not fit"

_DATED = ("DATE", "TIMESTAMP", TIMESTAMPTZ)
_SOURCE_NUMBERS = ("int2", "int4", "int8", "oid", "float4", "float8", "numeric")
_WHOLE_OR_DECIMAL = re.compile(r"U?(?:TINYINT|SMALLINT|INTEGER|BIGINT|HUGEINT)|DECIMAL\(\d+,\d+\)")
# Two values of one of these types are equal only if they are the same.
_TRUE_EQUALITY = ("BOOLEAN", "BLOB", "UUID", "TIME", *_DATED)
_ARRAY_ITEM = r'"(?:[^"\\]|\\.)*"|[^,]+'


def is_exact_number(type_: str) -> bool:
    return _WHOLE_OR_DECIMAL.fullmatch(type_) is not None


def exactly(text: str, source: ValueType, type_: str) -> str:
    if type_ == TEXT:
        return text
    failure = f"CASE WHEN {text} IS NOT NULL THEN error('{MISFIT}') END"
    return f"coalesce({attempt(text, source, type_)}, {failure})"


def attempt(text: str, source: ValueType, type_: str) -> str:
    if not source.is_array:
        return _attempt_item(text, source, type_)
    if not type_.endswith("[]"):
        return _attempt_item(text, source._replace(schema=""), type_)
    unquoted = r"regexp_replace(item[2:-2], '(?s)\\(.)', '\1', 'g')"
    items = (
        f"list_transform(regexp_extract_all({text}[2:-2], '(?s){_ARRAY_ITEM}'), lambda item: "
        f"""CASE WHEN item[1] = '"' THEN {unquoted} WHEN encode(item) <> 'NULL' THEN item END)"""
    )
    values = f"list_transform({items}, lambda item: {_attempt_item('item', source, type_[:-2])})"
    # A list has one dimension, and starts at 1. Other arrays start with "{{" or with their bounds.
    is_a_list = f"{text}[1] = '{{' AND {text}[2] <> '{{'"
    return f"CASE WHEN {is_a_list} AND list_count({values}) = list_count({items}) THEN {values} END"


def _attempt_item(text: str, source: ValueType, type_: str) -> str:
    natural = natural_item_type(source)
    if type_ in (TEXT, natural):
        return _parse(text, type_)
    is_a_number = is_exact_number(type_) or type_ in ("FLOAT", "DOUBLE")
    if is_a_number and source.is_built_in and source.name in _SOURCE_NUMBERS:
        value = f"TRY_CAST({text} AS {type_})"
        return f"CASE WHEN {_digits(f'{value}::VARCHAR')} = {_digits(text)} THEN {value} END"
    # For any other pair of types, the value must survive the way back.
    parsed = _parse(text, natural)
    value = f"TRY_CAST({parsed} AS {type_})"
    back = f"TRY_CAST({value} AS {natural})"
    return f"CASE WHEN encode({back}::VARCHAR) = encode({parsed}::VARCHAR) THEN {value} END"


def _digits(number: str) -> str:
    """The significant digits, which any rounding changes."""
    return rf"trim(regexp_replace({number}, 'e.*|\D', '', 'g'), '0')"


def _parse(text: str, type_: str) -> str:
    if type_ == TEXT:
        return text
    if type_ == "BLOB":
        return rf"CASE WHEN starts_with({text}, '\x') THEN unhex({text}[3:]) END"
    if type_ in _DATED:
        moved = rf"regexp_replace({text}, '^(\S+)(.*) BC$', '\1 (BC)\2')"
        text = f"CASE WHEN ends_with({text}, 'BC') THEN {moved} ELSE {text} END"
    elif type_ == "INTERVAL":
        text = f"replace({text}, '+', '')"
    return f"TRY_CAST({text} AS {type_})"


def printed(value: str, type_: str) -> str:
    """The value as PostgreSQL prints it, but for the spelling of some floats and intervals."""
    text = f"{value}::VARCHAR"
    if type_.endswith("[]"):
        item = printed("item", type_[:-2])
        escaped = rf"""'"' || regexp_replace({item}, '["\\]', '\\\0', 'g') || '"'"""
        is_awkward = rf"""regexp_matches({item}, '(?i)^$|^null$|[\s{{}},"\\]')"""
        each = f"coalesce(CASE WHEN {is_awkward} THEN {escaped} ELSE {item} END, 'NULL')"
        return f"'{{' || array_to_string(list_transform({value}, lambda item: {each}), ',') || '}}'"
    if type_ == "BOOLEAN":
        return f"({text})[1]"
    if type_ == "BLOB":
        return rf"'\x' || lower(hex({value}))"
    if type_ in _DATED:
        return rf"regexp_replace({text}, ' \(BC\)(.*)', '\1 BC')"
    if type_ == "INTERVAL":
        return f"replace({text}, 'month', 'mon')"
    if type_ in ("FLOAT", "DOUBLE"):
        plain = rf"regexp_replace({text}, '\.0$', '')"
        return f"replace(replace({plain}, 'inf', 'Infinity'), 'nan', 'NaN')"
    return text


def identity(value: str, type_: str) -> str:
    """An expression that is equal for two values only if they are the same.

    A collation can make 'a' equal to 'A'. Also -0.0 equals 0.0, and a month equals 30 days.
    """
    if is_exact_number(type_) or type_ in _TRUE_EQUALITY:
        return value
    return f"encode({value}::VARCHAR)"


def array_items(text: str) -> list[str]:
    """Return the items of an array of one dimension, without its NULLs."""
    items = re.findall(_ARRAY_ITEM, text[1:-1], re.DOTALL) if text[1:2] != "{" else []
    return [
        re.sub(r"(?s)\\(.)", r"\1", item[1:-1]) if item[0] == '"' else item
        for item in items
        if item != "NULL"
    ]
