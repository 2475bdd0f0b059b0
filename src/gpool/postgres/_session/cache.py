"""What a connection remembers of its statements.

A *named* statement is prepared on the server, and stays there. An *unnamed* one is parsed anew
for each run, so all that is worth keeping is the types that it expects of its arguments.
"""

import copy
import secrets
from collections import OrderedDict
from dataclasses import dataclass

from psycopg.abc import Transformer
from psycopg.pq.abc import PGresult

from .._values import results, sqltext
from .._values.arguments import Types

_FIND_TABLES = ("search_path", "role", "session_authorization")  # The last two through "$user".


class Statement:
    """SQL with one set of argument types."""

    __slots__ = (
        "binary",
        "cache_key",
        "column_names",
        "column_types",
        "effects",
        "name",
        "parameter_types",
        "ready_for",
        "sql",
        "text",
        "types",
    )

    def __init__(self, sql: str, types: Types, name: bytes, cache_key: object) -> None:
        self.sql = sql
        self.text = sqltext.encode(sql)
        sqltext.check_arguments(sql, len(types))
        self.types = types  # As we declare them. 0 leaves one to the server.
        self.effects = sqltext.effects_of(sql)
        self.name = name  # Empty if it is unnamed.
        self.cache_key = cache_key
        self.parameter_types: Types | None = None  # As the server has described them.
        self.column_types: Types = ()
        # Kept only if it is named. Others change shape after DDL without an error.
        self.column_names: tuple[str, ...] | None = None
        self.binary = 0  # The format to ask for, which was chosen for the adapters below.
        self.ready_for: Transformer | None = None

    def described(self, description: PGresult) -> None:
        self.parameter_types = tuple(map(description.param_type, range(description.nparams)))
        self.column_types = results.column_types(description)
        if self.name:
            self.column_names = results.column_names(description)

    def choose_format(self, binary: bool, transformer: Transformer) -> None:
        self.binary, self.ready_for = binary, transformer

    def unnamed_copy(self, types: Types) -> "Statement":
        """Return a statement for one run, which declares these types. It is not cached."""
        other = copy.copy(self)
        other.types, other.name, other.column_names = types, b"", None
        other.binary, other.ready_for = 0, None
        return other


@dataclass(slots=True)
class Epoch:
    """Shared by a pool's connections. When one finds a statement stale, all start afresh."""

    number: int = 0

    def advance(self) -> None:
        self.number += 1


class StatementCache:
    def __init__(self, named: int, unnamed: int, epoch: Epoch) -> None:
        self._to_close: list[bytes] = []
        # Under another search path the same SQL names other columns, and infers other types.
        self._namespace: object = None
        self._named_capacity = named
        self._unnamed_capacity = unnamed
        self._named: OrderedDict[object, Statement] = OrderedDict()
        self._unnamed: OrderedDict[object, Statement] = OrderedDict()
        self._epoch = epoch
        self._epoch_seen = epoch.number

    def get(self, sql: str, types: Types, prepare: bool) -> Statement:
        if self._epoch_seen != self._epoch.number:
            self.clear()
        if named := prepare and self._named_capacity > 0:
            entries, capacity = self._named, self._named_capacity
        else:
            entries, capacity = self._unnamed, self._unnamed_capacity
        key = (sql, types) if self._namespace is None else (sql, types, self._namespace)
        if statement := entries.get(key):
            entries.move_to_end(key)
            return statement
        if named and not sqltext.is_planned(sql):
            return self.get(sql, types, prepare=False)
        # Random, so that behind a pooler no client can run another's statement by its name.
        name = b"gpool_" + secrets.token_hex(8).encode() if named else b""
        entries[key] = statement = Statement(sql, types, name, key)
        if len(entries) > capacity:
            self._remove(entries, next(iter(entries)))
        return statement

    def forget(self, statement: Statement) -> None:
        """Drop a statement, or the one that it was copied from, under a name or without."""
        self._remove(self._named, statement.cache_key)
        self._remove(self._unnamed, statement.cache_key)

    def _remove(self, entries: OrderedDict[object, Statement], key: object) -> None:
        if (statement := entries.pop(key, None)) and statement.name:
            self._to_close.append(statement.name)

    def take_names_to_close(self) -> list[bytes]:
        """Dropped statements are closed along with the next one that is prepared."""
        names, self._to_close = self._to_close, []
        return names

    def enter_transaction(self, settings: dict[str, str], nested: bool) -> None:
        path = [(name, value) for name, value in settings.items() if name.lower() in _FIND_TABLES]
        if path:
            self._namespace = object() if nested else tuple(path)

    def leave_transaction(self, nested: bool) -> None:
        if not nested:
            self._namespace = None
        elif type(self._namespace) is object:  # A savepoint set the path, and it may have reverted.
            self._namespace = object()

    def clear(self) -> None:
        self._to_close += [statement.name for statement in self._named.values()]
        self._named.clear()
        self._unnamed.clear()
        self._epoch_seen = self._epoch.number

    def clear_everywhere(self) -> None:
        self._epoch.advance()
