"""Column values: from the server's bytes to text, and with `typed=True` on to objects."""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any

import psycopg
from psycopg import pq
from psycopg.abc import Buffer
from psycopg.adapt import Transformer

from ...cdc._event import Values

# A database can hold bytes that are no character in its encoding. This keeps them.
ERRORS = "surrogateescape"

# These encodings leave some bytes undefined. The server stores such a byte and then refuses to
# convert it, which would block a slot for good. So their text is sent as stored and decoded here.
CODECS = {
    "SQL_ASCII": "utf-8",
    "LATIN3": "iso8859-3",
    **{f"ISO_8859_{number}": f"iso8859-{number}" for number in (6, 7, 8)},
    **{f"WIN{number}": f"cp{number}" for number in (874, *range(1250, 1259))},
}

Convert = Callable[[Values], None]

_FIRST_CUSTOM_OID = 10_000
_TEXT_OIDS = {18, 19, 25, 1042, 1043}
_ESCAPE = re.compile(r"\\(.)")
_ESCAPES = {"b": "\b", "f": "\f", "n": "\n", "r": "\r", "t": "\t", "v": "\v"}
_ESCAPING = {ord(char): "\\" + letter for letter, char in (_ESCAPES | {"\\": "\\"}).items()}


def converter(columns: Iterable[tuple[str, int]]) -> Convert:
    """Return a function that loads a row's text in place, given each column's base type."""
    # With no connection psycopg assumes UTF-8, UTC and ISO dates, which is what links pin.
    transformer = Transformer()
    loaders = [
        (name, transformer.get_loader(oid, pq.Format.TEXT).load)
        for name, oid in columns
        if oid < _FIRST_CUSTOM_OID and oid not in _TEXT_OIDS
    ]
    return partial(_convert, loaders)


def recoding(codec: str, then: Convert | None) -> Convert | None:
    """Return a function that corrects a row that was read as UTF-8, and passes it to `then`.

    Reading as UTF-8 loses no byte, and correcting afterwards costs other databases nothing.
    """

    def recode(row: Values) -> None:
        for name, text in row.items():
            if text is not None and not text.isascii():
                row[name] = text.encode("utf-8", ERRORS).decode(codec, ERRORS)
        if then is not None:
            then(row)

    return then if codec == "utf-8" else recode


def _convert(loaders: Iterable[tuple[str, Callable[[Buffer], Any]]], row: Values) -> None:
    for name, load in loaders:
        if (text := row.get(name)) is not None:
            try:  # noqa: SIM105 - `suppress` would double the cost of a value.
                row[name] = load(text.encode())
            except Exception:  # Loaders raise all kinds.
                pass  # Python cannot hold it, as with `infinity`, so it stays text.


def builtin_oid(name: str) -> int | None:
    """Return the OID of the `pg_catalog` type with this internal name, if psycopg knows it."""
    with suppress(KeyError):
        element = name.removeprefix("_")
        # psycopg knows the one-byte type by its name in SQL, which has quotes.
        info = psycopg.postgres.types['"char"' if element == "char" else element]
        return info.array_oid if name.startswith("_") else info.oid
    return None


def split_copy_line(line: Buffer) -> list[str] | list[str | None]:
    """Return the fields of one row of `COPY ... TO` in text format."""
    text = str(line[:-1], "utf-8", ERRORS)
    fields = text.split("\t")
    if "\\" not in text:
        return fields
    return [None if field == r"\N" else _ESCAPE.sub(_unescape, field) for field in fields]


def copy_field(value: str | None) -> bytes:
    """Return a value as `COPY ... TO` writes it."""
    return rb"\N" if value is None else value.translate(_ESCAPING).encode("utf-8", ERRORS)


def _unescape(found: re.Match[str]) -> str:
    return _ESCAPES.get(found[1], found[1])
