"""Keeps a schema true to its payload, whatever a transform does to that.

A transform sees the payload alone. Only the schema says that a string is a decimal, or that a
number is a date. So each value of such a *logical type* is given to the transform as a subclass
of its Python type that remembers its schema, and has that wherever the transform puts it. Any
other value keeps the type of its field if it fits that, and is otherwise described by what it is.
"""

from typing import Any

from .schemas import STRING, Schema, array, plain, struct


class _Remembering:
    schema: Schema


class _Str(_Remembering, str):
    pass


class _Int(_Remembering, int):
    pass


class _Dict(_Remembering, dict[str, Any]):
    pass


_REMEMBERING: dict[type, Any] = {str: _Str, int: _Int, dict: _Dict}
_BITS = {"int16": 16, "int32": 32, "int64": 64}


def unwrap(record: dict[str, Any]) -> tuple[Any, Schema]:
    """Return the payload of a key or a value, and its schema."""
    return _remember(record["payload"], record["schema"]), record["schema"]


def wrap(payload: Any, was: Schema | None) -> dict[str, Any]:
    """Give a payload a schema, which stays as close as it can to the one that it had."""
    if was is not None and isinstance(payload, dict) and "op" not in payload:
        was = _fields(was).get("after", was)  # The row has been taken out of its envelope.
    return {"schema": _describe(payload, was), "payload": payload}


def _fields(schema: Schema | None) -> dict[str, Schema]:
    listed = schema.get("fields", ()) if schema else ()
    return {each["field"]: {k: v for k, v in each.items() if k != "field"} for each in listed}


def _is_logical(schema: Schema) -> bool:
    if schema["type"] == "struct":
        return str(schema.get("name")).startswith("io.debezium.data.")
    return "name" in schema or schema["type"] == "bytes"


def _remember(value: Any, schema: Schema) -> Any:
    if value is None:
        return None
    if _is_logical(schema):
        value = _REMEMBERING[type(value)](value)
        value.schema = {key: each for key, each in schema.items() if key != "field"}
    elif schema["type"] == "array":
        return [_remember(each, schema["items"]) for each in value]
    elif schema["type"] == "struct":
        for field in schema["fields"]:
            if (name := field["field"]) in value:
                value[name] = _remember(value[name], field)
    return value


def _describe(value: Any, was: Schema | None) -> Schema:
    if value is None:
        return (was or STRING) | {"optional": True}
    if isinstance(value, _Remembering):
        return value.schema
    if was is not None and _is_logical(was):
        was = None  # A transform has made this value, so it is not in the logical type's form.
    if isinstance(value, dict):
        return _describe_object(value, was)
    if isinstance(value, list | tuple):
        return array(_describe_items(value, was and was.get("items")))
    return was if was is not None and _fits(value, was["type"]) else _describe_scalar(value)


def _describe_object(value: dict[Any, Any], was: Schema | None) -> Schema:
    if was and was["type"] == "map" and all(isinstance(each, str) for each in value.values()):
        return was
    if not all(isinstance(name, str) for name in value):
        raise TypeError("with connect_schemas, the keys of a dict must be strings")
    known = _fields(was)
    names = [name for name in known | value if name in value]  # Those it had keep their order.
    schema = struct({name: _describe(value[name], known.get(name)) for name in names})
    return was | {"fields": schema["fields"]} if was and was["type"] == "struct" else schema


def _describe_items(values: list[Any] | tuple[Any, ...], was: Schema | None) -> Schema:
    found = [_describe(each, was) for each in values if each is not None]
    if {each["type"] for each in found} == {"int64", "double"}:
        return plain("double")
    if any(each != found[0] for each in found):
        raise TypeError("with connect_schemas, all the items of a list must have one type")
    return (found[0] if found else was or STRING) | {"optional": True}


def _fits(value: object, kind: str) -> bool:
    if isinstance(value, bool):
        return kind == "boolean"
    if isinstance(value, int):
        return kind in _BITS and (~value if value < 0 else value).bit_length() < _BITS[kind]
    if isinstance(value, float):
        return kind in ("float", "double")
    return isinstance(value, str) and kind == "string"


def _describe_scalar(value: object) -> Schema:
    for kind in ("boolean", "int64", "double", "string"):
        if _fits(value, kind):
            return plain(kind)
    if isinstance(value, int):
        raise ValueError("with connect_schemas, an int must fit in 64 bits")
    raise TypeError(f"a record must be data that JSON can hold, not a {type(value).__name__}")
