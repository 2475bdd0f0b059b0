"""A statement with its arguments, in the form that libpq takes. Every call is bound here."""

from collections.abc import Mapping, Sequence
from typing import Any

import psycopg
from psycopg.abc import Transformer
from psycopg.adapt import PyFormat
from trio.lowlevel import disable_ki_protection

from . import placeholders
from .arguments import Types, Values
from .converter import SCALARS

_AUTO = [PyFormat.AUTO] * 256


class Bound:
    """Making one sends nothing, so Ctrl-C may interrupt the user's dumpers.

    `args` is a sequence for `$1`, or a mapping for `$name`.
    """

    __slots__ = ("args", "containers", "formats", "sql", "types", "values")

    sql: str
    """With numbers for placeholders, even if the caller used names."""
    args: Sequence[Any]
    """The Python objects, in the order of those numbers."""
    values: Values
    """What is sent for each."""
    types: Types
    """The type of each value, or 0 to leave it to the server."""
    formats: Any
    """Whether each value is text or binary."""
    containers: Sequence[int]
    """Where the lists and dicts are. Their values are NULL until `Statements` fills them in."""

    @disable_ki_protection
    def __init__(self, transformer: Transformer, sql: str, args: Any) -> None:
        if type(args) is not tuple and (type(args) is dict or isinstance(args, Mapping)):
            sql, args = placeholders.by_position(sql, args, transformer)
        self.sql, self.args, self.containers = sql, args, ()
        for arg in args:
            if type(arg) not in SCALARS:
                self.containers, args = _set_containers_aside(args)
                break
        auto = _AUTO if len(args) <= 256 else [PyFormat.AUTO] * len(args)
        try:
            self.values = transformer.dump_sequence(args, auto)  # type: ignore[assignment]
        except psycopg.ProgrammingError as error:  # It names a placeholder that gpool lacks.
            error.args = (str(error).partition(" using placeholder")[0],)
            error.add_note(
                "Convert the value, or register a dumper on conn.adapters in after_connect."
            )
            raise
        self.types, self.formats = transformer.types or (), transformer.formats


def _set_containers_aside(args: Sequence[Any]) -> tuple[list[int], list[Any]]:
    positions = [at for at, arg in enumerate(args) if isinstance(arg, list | dict)]
    return positions, [None if isinstance(arg, list | dict) else arg for arg in args]
