"""From libpq's results to Python values."""

from collections.abc import Callable
from typing import Any

import psycopg
from psycopg.abc import Transformer
from psycopg.adapt import AdaptersMap
from psycopg.pq import Format
from psycopg.pq.abc import PGresult

from ..._rows import Result, Row, row_maker

Names = tuple[str, ...] | None  # None if they must be read from the result.
Load = Callable[[Transformer, PGresult, Names, Any], Any]

_RAN = "The statement ran, and this error does not undo it: only its result could not be loaded."

# Types whose stock loaders, named here, give equal values from text and from binary.
_SAME_IN_BINARY = {
    psycopg.postgres.types[name].oid: (f"{text}Loader", f"{binary}BinaryLoader")
    for name, text, binary in [
        ("bool", "Bool", "Bool"),
        ("int2", "Int", "Int2"),
        ("int4", "Int", "Int4"),
        ("int8", "Int", "Int8"),
        ("float8", "Float", "Float8"),
        ("numeric", "Numeric", "Numeric"),
        ("text", "Text", "Text"),
        ("varchar", "Text", "Text"),
        ("bpchar", "Text", "Text"),
        ("name", "Text", "Text"),
        ("bytea", "Bytea", "Bytea"),
        ("uuid", "UUID", "UUID"),
        ("date", "Date", "Date"),
        ("timestamp", "Timestamp", "Timestamp"),
        ("timestamptz", "Timestamptz", "Timestamptz"),
        ("json", "Json", "Json"),
        ("jsonb", "Jsonb", "Jsonb"),
    ]
}


def suits_binary(adapters: AdaptersMap, oids: tuple[int, ...]) -> bool:
    """One format serves all columns, so every one of them must be safe in binary."""
    return all(
        _SAME_IN_BINARY.get(oid) == tuple(_stock_name(adapters, oid, format) for format in Format)
        for oid in oids
    )


def _stock_name(adapters: AdaptersMap, oid: int, format: Format) -> str | None:
    loader = adapters.get_loader(oid, format)
    return loader.__name__ if loader and loader.__module__.startswith("psycopg") else None


def column_names(result: PGresult) -> tuple[str, ...]:
    return tuple([(name or b"").decode() for name in map(result.fname, range(result.nfields))])


def all_rows(transformer: Transformer, result: PGresult, names: Names, into: Any) -> list[Any]:
    if not (count := result.ntuples):
        return []
    transformer.set_pgresult(result)  # Picks loaders by this result's own types.
    try:
        return transformer.load_rows(0, count, row_maker(into, names or column_names(result)))
    except Exception as error:
        error.add_note(_RAN)
        raise
    finally:
        transformer.set_pgresult(None)


def first_row(transformer: Transformer, result: PGresult, names: Names, into: Any) -> Any:
    if not result.ntuples:
        return None
    transformer.set_pgresult(result)
    try:
        return transformer.load_row(0, row_maker(into, names or column_names(result)))
    except Exception as error:
        error.add_note(_RAN)
        raise
    finally:
        transformer.set_pgresult(None)


def first_value(transformer: Transformer, result: PGresult, names: Names, into: Any) -> Any:
    if not result.ntuples or not result.nfields or (data := result.get_value(0, 0)) is None:
        return None
    format = Format.BINARY if result.binary_tuples else Format.TEXT
    try:
        return transformer.get_loader(result.ftype(0), format).load(data)
    except Exception as error:
        error.add_note(_RAN)
        raise


def summary(transformer: Transformer, result: PGresult, names: Names, into: Any = Row) -> Result:
    names = names or column_names(result)
    rows = all_rows(transformer, result, names, into)
    return Result(result.command_tuples or 0, (result.command_status or b"").decode(), rows, names)
