"""The vendor `"dbapi"`: any driver that follows PEP 249.

The standard says little about a connection's state, so this assumes the worst. Any error fails
the transaction, because some databases would turn its COMMIT into a rollback without a word.
"""

import inspect
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from functools import partial
from typing import Any

from .._api.errors import ConnectError, Error, InvalidConfigError
from ._cursors import KeyFinder
from ._driver import Driver, Modes, Stopped
from ._generic_sql import controls_transaction, has_transaction, known_dialect
from ._options import DbapiOptions, ThreadConfig
from ._pool import Pool, open_threads
from ._sqlite_sql import expect_rowid, is_sqlite
from ._sqltext import POSTGRES, QUERIES, WRITES, Dialect, first_word

_CANNOT_FOLLOW = (
    "this vendor cannot follow a transaction that the SQL begins or ends: "
    "use transaction(), commit() and rollback()"
)


class GenericDriver(Driver):
    def __init__(
        self, connect: Callable[[], Any], interrupt: Callable[[Any], object] | None
    ) -> None:
        super().__init__()
        self._connect = connect
        self._interrupt = interrupt
        self._is_own_cursor = False
        self._autocommits = False
        self._can_select = True
        self._known_dialect: Dialect | None = None
        self._seen_open = False  # The driver itself has said that our transaction is open.

    def connect(self) -> None:
        try:
            raw = self._connect()
        except (TypeError, NameError, AttributeError, ImportError):
            raise  # A mistake in the function, which trying again will not mend.
        except Exception as error:
            raise ConnectError(f"cannot connect: {type(error).__name__}: {error}") from error
        if not all(hasattr(raw, name) for name in ("cursor", "commit", "close")):
            raise InvalidConfigError(
                f"connect must return a DB-API connection, not {type(raw).__name__}"
            )
        self.raw, self._known_dialect = raw, known_dialect(raw)
        self.dialect = self._known_dialect or POSTGRES
        # DuckDB's cursors are further connections, each with a transaction of its own.
        cursor = raw.cursor()
        self._is_own_cursor = type(cursor) is type(raw)
        if cursor is not raw:
            cursor.close()
        self._read_mode()
        self._after_success("")  # This keeps whatever `connect` has set up.
        try:
            self.ping()
        except Exception:  # Some databases have no SELECT without FROM.
            self._can_select = False
            self._roll_back()

    def _read_mode(self) -> None:
        """A connection in autocommit ignores `rollback()`, so it is sent BEGIN and the rest."""
        raw = self.raw
        mode = raw.get_autocommit() if hasattr(raw, "get_autocommit") else None
        self._autocommits = (
            self._is_own_cursor
            or mode is True
            or getattr(raw, "autocommit", None) in (True, 1)
            or (is_sqlite(raw) and raw.isolation_level is None and not raw.in_transaction)
        )

    def ping(self) -> None:
        if self._can_select:
            self._command("SELECT 1")
        if not self._autocommits:
            self.raw.rollback()

    def _stop(self) -> None:
        if self._interrupt is not None:
            self._interrupt(self.raw)

    def _read_statement(self, sql: str) -> str:
        word = first_word(sql, self.dialect)
        is_plain = ";" not in sql and (word in QUERIES or word in WRITES)
        if not is_plain and controls_transaction(sql, self._known_dialect, in_ours=self._open):
            raise Error(_CANNOT_FOLLOW)
        return word

    def _expect_key(self, sql: str) -> KeyFinder:
        return expect_rowid(self._command, sql) if is_sqlite(self.raw) else super()._expect_key(sql)

    def _cursor(self) -> Any:
        return self.raw if self._is_own_cursor else self.raw.cursor()

    def _close_cursor(self, cursor: Any) -> None:
        if not self._is_own_cursor:
            cursor.close()

    def _begin(self, modes: Modes) -> None:
        if modes != Modes():
            raise InvalidConfigError(
                "DB-API has no isolation or read_only: set them in the function given as connect"
            )
        self._read_mode()
        # sqlite3 begins a transaction by itself only before a write.
        if self._autocommits or (is_sqlite(self.raw) and not self.raw.in_transaction):
            self._command("BEGIN")
        self._open, self._seen_open = True, False

    def _commit(self) -> None:
        if self._autocommits:
            self._command("COMMIT")
        else:
            self.raw.commit()

    def _roll_back(self) -> None:
        if not self._autocommits:
            self.raw.rollback()
        elif self._open or has_transaction(self.raw):
            try:
                self._command("ROLLBACK")
            except Exception:
                # The database may have ended it already. If so, a new one can begin.
                self._command("BEGIN")
                self._command("ROLLBACK")

    def _after_success(self, word: str) -> None:
        if self._open:
            # Some drivers begin only at the first write, so "none" counts only after an "open".
            is_open = has_transaction(self.raw)
            self._open = bool(is_open) or not self._seen_open
            self._seen_open = bool(is_open)
            return
        self._read_mode()  # The SQL, or `run_sync`, may have changed it.
        if not self._autocommits:
            if self.stopping:
                raise Stopped
            self._commit_truly()
        elif has_transaction(self.raw):
            raise Error(f"the SQL left a transaction open, which was rolled back: {_CANNOT_FOLLOW}")

    def _after_error(self) -> None:
        if self._open:
            self.fail("a statement in it failed. To go on after an error, use a savepoint")
        else:
            self._roll_back()
            self.ping()


def open_pool(conninfo: str = "", **options: Any) -> AbstractAsyncContextManager[Pool]:
    config = ThreadConfig(options, DbapiOptions.__annotations__)
    connect, interrupt = options.get("connect"), options.get("interrupt")
    if conninfo or connect is None:
        raise InvalidConfigError(
            'vendor="dbapi" takes no connection string, but a function that connects: '
            "connect=lambda: driver.connect(...)"
        )
    for name, fn in [("connect", connect), ("interrupt", interrupt)]:
        is_connection = hasattr(fn, "cursor") and not isinstance(fn, type)
        if fn is not None and (
            not callable(fn) or is_connection or inspect.iscoroutinefunction(fn)
        ):
            raise InvalidConfigError(
                f"{name} must be a plain function, which is called in a thread, "
                f"not {'an async one' if inspect.iscoroutinefunction(fn) else type(fn).__name__}"
            )
    return open_threads(partial(GenericDriver, connect, interrupt), config)
