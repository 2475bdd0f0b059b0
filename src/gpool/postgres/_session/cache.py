"""The statements that a connection remembers.

Under another search path the same SQL names other tables, so statements are kept apart by their
*path*: the values of `sqltext.PATH_SETTINGS`. While those are not known, the path is a new
`object()`, under which nothing that was kept before is found.
"""

import secrets
from collections import OrderedDict
from dataclasses import dataclass

from psycopg.abc import AdaptContext

from .._values import sqltext
from .._values.bound import Bound
from .._values.lexer import has_escapes
from .statement import Statement

# Of SQL, on each shelf. The server's plans take many times more.
_MOST_BYTES = 2 * 2**20


@dataclass(slots=True)
class Epoch:
    """Shared by a pool's connections. When one finds a statement stale, all start afresh."""

    number: int = 0

    def advance(self) -> None:
        self.number += 1


class _Shelf(OrderedDict[object, Statement]):
    """Statements of one kind, least recently used first."""

    __slots__ = ("capacity", "size")

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.size = 0

    def is_too_full(self) -> bool:
        """The newest statement stays whatever its size, because it is about to be prepared."""
        return len(self) > self.capacity or (self.size > _MOST_BYTES and len(self) > 1)


class StatementCache:
    def __init__(self, named: int, unnamed: int, epoch: Epoch, context: AdaptContext) -> None:
        self.prepares = named > 0
        self._named = _Shelf(named)
        self._unnamed = _Shelf(unnamed)
        self._to_close: list[bytes] = []
        self._session_path: object = None  # `None` until the user's SQL may have changed it.
        self._local_path: object = None  # What a transaction's `settings` lay over that.
        self._path: object = None  # Both together.
        self._epoch = epoch
        self._epoch_seen = epoch.number
        self._context = context

    def get(self, bound: Bound, prepare: bool) -> Statement:
        if self._epoch_seen != self._epoch.number:
            self.clear()
        shelf = self._named if prepare and self.prepares else self._unnamed
        key = (bound.sql, bound.types, self._path)
        if statement := shelf.get(key):
            shelf.move_to_end(key)
            return statement.safe_for(bound) if statement.guesses and statement.name else statement
        name = b""
        if shelf is self._named:
            if not sqltext.is_planned(bound.sql):
                return self.get(bound, prepare=False)
            # Random, so that behind a pooler no client can run another's statement by its name.
            name = b"gpool_" + secrets.token_hex(8).encode()
        shelf[key] = statement = Statement(bound, name, key, has_escapes(self._context))
        shelf.size += len(statement.text)
        while shelf.is_too_full():
            self._remove(shelf, next(iter(shelf)))
        return statement

    def forget(self, statement: Statement) -> None:
        """Drop a statement, or the one that it was copied from, under a name or without."""
        self._remove(self._named, statement.cache_key)
        self._remove(self._unnamed, statement.cache_key)

    def _remove(self, shelf: _Shelf, key: object) -> None:
        if statement := shelf.pop(key, None):
            shelf.size -= len(statement.text)
            if statement.name:
                self._to_close.append(statement.name)

    def take_names_to_close(self) -> list[bytes]:
        """Dropped statements are closed along with the next one that is prepared."""
        names, self._to_close = self._to_close, []
        return names

    @property
    def has_local_path(self) -> bool:
        return self._local_path is not None

    def set_session_path(self, path: object) -> None:
        self._set_paths(path, self._local_path)

    def enter_transaction(self, settings: dict[str, str], nested: bool) -> None:
        if path := [pair for pair in settings.items() if pair[0].lower() in sqltext.PATH_SETTINGS]:
            self._set_paths(self._session_path, object() if nested else tuple(path))

    def leave_transaction(self, nested: bool) -> None:
        if self._local_path is None:
            return
        if not nested:
            self._set_paths(self._session_path, None)
        elif type(self._local_path) is object:  # A savepoint set it, and it may have reverted.
            self._set_paths(self._session_path, object())

    def _set_paths(self, session: object, local: object) -> None:
        self._session_path, self._local_path = session, local
        self._path = session if local is None else (session, local)

    def clear(self) -> None:
        for shelf in (self._named, self._unnamed):
            for key in list(shelf):
                self._remove(shelf, key)
        self._epoch_seen = self._epoch.number

    def clear_everywhere(self) -> None:
        self._epoch.advance()
