"""From libpq's results to Python values.

Loaders and `into` classes are the user's code, so Ctrl-C may interrupt the functions that call
them. By then the result has been read, and the connection is unharmed.
"""

from collections.abc import Callable, Iterable
from typing import Any

import psycopg
from psycopg.abc import Transformer
from psycopg.adapt import AdaptersMap
from psycopg.pq import Format
from psycopg.pq.abc import PGresult
from trio.lowlevel import disable_ki_protection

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


# These are no faster in binary, but are equal there too, should a float column call for it.
_ALSO_SAME = {
    psycopg.postgres.types[name].oid: (f"{text}Loader", f"{binary}BinaryLoader")
    for name, text, binary in [
        ("float4", "Float", "Float4"),  # Given the loader in `styles`.
        ("interval", "Interval", "Interval"),
        ("time", "Time", "Time"),
        ("oid", "Int", "Oid"),
    ]
}
_ELEMENT_OF = {psycopg.postgres.types[oid].array_oid: oid for oid in _SAME_IN_BINARY | _ALSO_SAME}
_FLOATS = {psycopg.postgres.types[name].oid for name in ("float4", "float8")}


def suits_binary(adapters: AdaptersMap, oids: Iterable[int], *, for_floats: bool = False) -> bool:
    """One format serves all columns, so every one of them must be safe in binary.

    With `for_floats`, more types will do, but only for the sake of a float among them.
    """
    safe = _SAME_IN_BINARY
    if for_floats:
        safe, oids = safe | _ALSO_SAME, [_ELEMENT_OF.get(oid, oid) for oid in oids]
        if _FLOATS.isdisjoint(oids):
            return False
    return all(
        safe.get(oid) == tuple(_stock_name(adapters, oid, format) for format in Format)
        for oid in oids
    )


def _stock_name(adapters: AdaptersMap, oid: int, format: Format) -> str | None:
    loader = adapters.get_loader(oid, format)
    return loader.__name__ if loader and loader.__module__.startswith("psycopg") else None


def column_names(result: PGresult) -> tuple[str, ...]:
    return tuple([(name or b"").decode() for name in map(result.fname, range(result.nfields))])


def column_types(result: PGresult) -> tuple[int, ...]:
    return tuple(map(result.ftype, range(result.nfields)))


@disable_ki_protection
def all_rows(
    transformer: Transformer,
    result: PGresult,
    names: Names,
    into: Any,
    start: int = 0,
    stop: int | None = None,
) -> list[Any]:
    if not (stop := stop or result.ntuples):
        return []
    transformer.set_pgresult(result)  # Picks loaders by this result's own types.
    try:
        return transformer.load_rows(start, stop, row_maker(into, names or column_names(result)))
    except Exception as error:
        error.add_note(_RAN)
        raise
    finally:
        transformer.set_pgresult(None)


@disable_ki_protection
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


@disable_ki_protection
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
    if names is None:
        names = column_names(result)
    rows = all_rows(transformer, result, names, into) if result.ntuples else []
    return summary_of(result, names, rows)


def summary_of(result: PGresult, names: tuple[str, ...], rows: list[Row]) -> Result:
    return Result(result.command_tuples or 0, (result.command_status or b"").decode(), rows, names)
