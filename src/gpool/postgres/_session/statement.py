"""What a connection knows about one statement.

A *named* statement is prepared on the server, and stays there. An *unnamed* one is parsed anew
for each run, so all that is worth keeping is the types that it expects of its arguments.

A `str`, a list or a dict has no type of its own, so the server infers one from the SQL. A named
statement keeps that type for good. If a column then changes from `int` to `text`, the server goes
on reading '007' as an `int`, and casts that to '7' with no error. We call such a parameter of a
write a *guess*, and whenever its value could be harmed, we let the server infer its type afresh.
"""

import copy

import psycopg
from psycopg.abc import Transformer
from psycopg.pq.abc import PGresult

from .._values import results, sqltext
from .._values.arguments import Types
from .._values.bound import Bound

# These keep any text just as it was given, so a wrong guess of one of them loses nothing.
_VERBATIM = frozenset(psycopg.postgres.types[name].oid for name in ("text", "varchar", "json"))


class Statement:
    """SQL with one set of argument types."""

    __slots__ = (
        "_compared",
        "_escapes",
        "_unnamed",
        "binary",
        "cache_key",
        "column_names",
        "column_types",
        "effects",
        "guesses",
        "name",
        "parameter_types",
        "ready_for",
        "sql",
        "text",
        "types",
    )

    def __init__(self, bound: Bound, name: bytes, cache_key: object, escapes: bool) -> None:
        self.sql = sql = bound.sql
        self.text = sqltext.encode(sql)
        sqltext.check_arguments(sql, len(bound.types), escapes)
        self.types = bound.types  # As we declare them. 0 leaves one to the server.
        self.effects = sqltext.effects_of(sql)
        self.name = name  # Empty if it is unnamed.
        self.cache_key = cache_key
        self.parameter_types: Types | None = None  # As the server has described them.
        self.guesses: tuple[int, ...] = ()  # The positions of those that are guesses.
        self.column_types: Types = ()
        # Kept only if it is named. Others change shape after DDL without an error.
        self.column_names: tuple[str, ...] | None = None
        self.binary = 0  # The format to ask for, which was chosen for the adapters below.
        self.ready_for: Transformer | None = None
        self._escapes = escapes
        self._compared: frozenset[int] | None = None
        self._unnamed: Statement | None = None

    def described(self, description: PGresult) -> None:
        self.parameter_types = tuple(map(description.param_type, range(description.nparams)))
        self.column_types = results.column_types(description)
        if self.name:
            self.column_names = results.column_names(description)
        pairs = enumerate(zip(self.types, self.parameter_types, strict=False))
        inferred = [at for at, (ours, theirs) in pairs if not ours and theirs not in _VERBATIM]
        if inferred and sqltext.may_write(self.sql, self._escapes):
            uncast = sqltext.uncast_parameters(self.sql, self._escapes)
            self.guesses = tuple(at for at in inferred if at in uncast)

    def choose_format(self, binary: bool, transformer: Transformer) -> None:
        self.binary, self.ready_for = binary, transformer

    def is_compared(self, position: int) -> bool:
        """Whether this argument stands alone in `ANY(...)` or `ALL(...)`."""
        if self._compared is None:
            self._compared = sqltext.compared_parameters(self.sql, self._escapes)
        return position in self._compared

    def safe_for(self, bound: Bound) -> "Statement":
        """Return this statement, or its unnamed form if a guess could harm one of the values.

        No guess harms a NULL. Lists and dicts are still NULLs here, and are judged later.
        """
        for at in self.guesses:
            if bound.values[at] is not None:
                return self.unnamed(self.types)
        return self

    def unnamed(self, types: Types) -> "Statement":
        """Return this statement without a name, declaring these types."""
        if self._unnamed is None or self._unnamed.types != types:
            self._unnamed = self.unnamed_copy(types)
        return self._unnamed

    def unnamed_copy(self, types: Types) -> "Statement":
        """Like `unnamed`, but the caller may change the result, since nobody else will get it."""
        other: Statement = copy.copy(self)
        other.types, other.name, other.column_names = types, b"", None
        other.binary, other.ready_for, other._unnamed = 0, None, None
        return other
