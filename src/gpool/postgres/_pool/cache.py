"""What a connection remembers of its statements."""

import secrets
from collections import OrderedDict
from dataclasses import dataclass

from psycopg.abc import Transformer

from . import sqltext

Key = tuple[str, tuple[int, ...]]

_FIND_TABLES = ("search_path", "role", "session_authorization")  # The last two through "$user".


class Statement:
    """SQL with one set of argument types."""

    __slots__ = (
        "binary",
        "column_names",
        "column_types",
        "key",
        "listens",
        "name",
        "parameter_types",
        "place",
        "planned_for",
        "text",
    )

    def __init__(self, key: Key, name: bytes, place: object) -> None:
        sql, types = self.key = key
        self.place = place  # Its key in the cache.
        self.text = sqltext.encode(sql)
        sqltext.check_arguments(sql, len(types))
        self.listens = sqltext.may_listen(sql)
        self.name = name  # Empty if it is parsed anew for each run.
        self.parameter_types: tuple[int, ...] | None = None  # Once the server has described it.
        # The rest is for named statements only. Others change shape after DDL without an error.
        self.column_names: tuple[str, ...] | None = None
        self.column_types: tuple[int, ...] = ()
        self.binary = 0
        self.planned_for: Transformer | None = None


@dataclass(slots=True)
class Epoch:
    """Shared by a pool's connections. When one finds a statement stale, all start afresh."""

    number: int = 0


class StatementCache:
    def __init__(self, named: int, unnamed: int, epoch: Epoch) -> None:
        self.to_close: list[bytes] = []  # Closed along with the next one that is prepared.
        # Under another search path the same SQL names other columns, and infers other types.
        self.namespace: object = None
        self._named_capacity = named
        self._unnamed_capacity = unnamed
        self._named: OrderedDict[object, Statement] = OrderedDict()
        self._unnamed: OrderedDict[object, Statement] = OrderedDict()
        self._epoch = epoch
        self._epoch_seen = epoch.number

    def get(self, key: Key, prepare: bool) -> Statement:
        if self._epoch_seen != self._epoch.number:
            self.clear()
        if named := prepare and self._named_capacity > 0:
            entries, capacity = self._named, self._named_capacity
        else:
            entries, capacity = self._unnamed, self._unnamed_capacity
        place = key if self.namespace is None else (key, self.namespace)
        if statement := entries.get(place):
            entries.move_to_end(place)
            return statement
        # Random, so that behind a pooler no client can run another's statement by its name.
        name = b"gpool_" + secrets.token_hex(8).encode() if named else b""
        entries[place] = statement = Statement(key, name, place)
        if len(entries) > capacity:
            self.forget(next(iter(entries.values())))
        return statement

    def enter_transaction(self, settings: dict[str, str], nested: bool) -> None:
        path = [(name, value) for name, value in settings.items() if name.lower() in _FIND_TABLES]
        if path:
            self.namespace = object() if nested else tuple(path)

    def leave_transaction(self, nested: bool) -> None:
        if not nested:
            self.namespace = None
        elif type(self.namespace) is object:  # A savepoint set the path, and it may have reverted.
            self.namespace = object()

    def forget(self, statement: Statement) -> None:
        entries = self._named if statement.name else self._unnamed
        if entries.pop(statement.place, None) and statement.name:
            self.to_close.append(statement.name)

    def clear(self) -> None:
        self.to_close += [statement.name for statement in self._named.values()]
        self._named.clear()
        self._unnamed.clear()
        self._epoch_seen = self._epoch.number

    def clear_everywhere(self) -> None:
        self._epoch.number += 1
