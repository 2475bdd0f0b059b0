"""The schemas that do not depend on a table, under the names that Debezium gives them."""

from collections.abc import Mapping
from typing import Any

Schema = dict[str, Any]


def plain(kind: str, *, optional: bool = True) -> Schema:
    return {"type": kind, "optional": optional}


def logical(kind: str, name: str, **parameters: object) -> Schema:
    """Describe a type that is stored as `kind`, and which consumers know by its name."""
    schema = plain(kind) | {"name": name, "version": 1}
    if parameters:
        schema["parameters"] = {key: str(value) for key, value in parameters.items()}
    return schema


def array(items: Schema) -> Schema:
    return {"type": "array", "items": items, "optional": True}


def struct(
    fields: Mapping[str, Schema], name: str = "", *, optional: bool = True, version: int = 0
) -> Schema:
    listed = [schema | {"field": field} for field, schema in fields.items()]
    schema = {"type": "struct", "fields": listed, "optional": optional}
    return schema | ({"name": name} if name else {}) | ({"version": version} if version else {})


def required(schema: Schema) -> Schema:
    return schema | {"optional": False}


STRING, _LONG = plain("string"), plain("int64")
_TEXT = required(STRING)

_SOURCE = {
    "version": _TEXT,
    "connector": _TEXT,
    "name": _TEXT,
    "ts_ms": required(_LONG),
    "snapshot": STRING,
    "db": _TEXT,
    "sequence": STRING,
    "ts_us": _LONG,
    "ts_ns": _LONG,
    "schema": _TEXT,
    "table": _TEXT,
    "txId": _LONG,
    "lsn": _LONG,
    "xmin": _LONG,
}
_BLOCK = {"id": _TEXT, "total_order": required(_LONG), "data_collection_order": required(_LONG)}
_POSTGRESQL = "io.debezium.connector.postgresql"
_IN_EVERY_VALUE = {
    "source": struct(_SOURCE, f"{_POSTGRESQL}.Source", optional=False, version=1),
    "transaction": struct(_BLOCK, "event.block", version=1),
    "op": _TEXT,
    "ts_ms": _LONG,
    "ts_us": _LONG,
    "ts_ns": _LONG,
}

_MESSAGE = struct(
    {"prefix": STRING, "content": plain("bytes")}, f"{_POSTGRESQL}.Message", optional=False
)
MESSAGE_KEY = struct({"prefix": STRING}, f"{_POSTGRESQL}.MessageKey", optional=False, version=1)
MESSAGE_VALUE = struct(
    _IN_EVERY_VALUE | {"message": _MESSAGE},
    f"{_POSTGRESQL}.MessageValue",
    optional=False,
    version=1,
)


def key(topic: str, columns: Mapping[str, Schema]) -> Schema:
    fields = {name: required(schema) for name, schema in columns.items()}
    return struct(fields, f"{topic}.Key", optional=False)


def envelope(topic: str, columns: Mapping[str, Schema]) -> Schema:
    """Debezium's transforms know a change by the end of this name."""
    row = struct(columns, f"{topic}.Value")
    fields = {"before": row, "after": row} | _IN_EVERY_VALUE
    return struct(fields, f"{topic}.Envelope", optional=False, version=2)


def schema_change(topic: str, filled: Mapping[str, Schema] | None) -> Schema:
    """This is not called an envelope, since Debezium's transforms would take it for a row."""
    change = {
        "previous": struct({"schema": _TEXT, "table": _TEXT}),
        "dropped": plain("boolean"),
        "dropped_columns": array(_TEXT),
        "renamed_columns": {"type": "map", "keys": _TEXT, "values": _TEXT, "optional": True},
        "added_columns": array(_TEXT),
        "retyped_columns": array(_TEXT),
    }
    if filled is not None:
        change["fill"] = struct(filled)
    column = struct({"name": _TEXT, "type": _TEXT, "in_key": plain("boolean")})
    fields = _IN_EVERY_VALUE | {"change": struct(change), "columns": array(column)}
    return struct(fields, f"{topic}.SchemaChange", optional=False, version=1)
