"""The vendor `"sqlite"`, on the standard library's driver.

`interrupt()` does not end SQLite's own wait for a lock. So SQLite waits only for a moment at a
time, and the loop here does the rest, where it can give up.
"""

import re
import sqlite3
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager, ExitStack, asynccontextmanager, closing
from functools import partial
from typing import Any, TypeVar

from trio.lowlevel import enable_ki_protection

from .._api import errors as _errors
from .._util import checks
from ._cursors import Answer, Arguments
from ._driver import Driver, Modes, Stopped
from ._options import SqliteOptions, ThreadConfig
from ._pool import Pool, open_threads
from ._sqlite_location import Location, locate
from ._sqltext import first_word

T = TypeVar("T")

_MOMENT = 0.02
_UPSERT = re.compile(r"\bDO\s+UPDATE\b", re.IGNORECASE)
_LOCKED = (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_BUSY_RECOVERY, sqlite3.SQLITE_LOCKED_SHAREDCACHE)


class ConnectError(_errors.ConnectError, sqlite3.OperationalError):
    pass


class SqliteDriver(Driver):
    connect_error = ConnectError

    def __init__(self, location: Location, busy_timeout: float, detect_types: int) -> None:
        super().__init__()
        self._location = location
        self._busy_timeout = busy_timeout
        self._detect_types = detect_types
        self._made_read_only = False

    def connect(self) -> None:
        try:
            self.raw = sqlite3.connect(
                self._location.uri,
                uri=True,
                timeout=min(_MOMENT, self._busy_timeout),
                detect_types=self._detect_types,
                isolation_level=None,  # The driver is to begin no transaction by itself.
            )
            self.raw.execute("PRAGMA schema_version").close()  # This reads the file's header.
        except sqlite3.Error as error:
            if _code(error) not in _LOCKED:
                raise ConnectError(f"cannot open {self._location.label}: {error}") from error

    def ping(self) -> None:
        pass  # There is no link that could have broken.

    def _stop(self) -> None:
        self.raw.interrupt()

    def _when_unlocked(self, attempt: Callable[..., T], *args: Any, commits: bool = False) -> T:
        """Repeat `attempt` while another connection has the lock. A refused one has no effect."""
        deadline, was_open = time.monotonic() + self._busy_timeout, self.raw.in_transaction
        while True:
            started = time.monotonic()
            try:
                return attempt(*args)
            except sqlite3.OperationalError as error:
                if _code(error) not in _LOCKED or self.raw.in_transaction != was_open:
                    raise
                waited = time.monotonic() - started > _MOMENT / 2
                # SQLite does not wait if a reader wants to write, for that would be a deadlock.
                if was_open and not (waited or commits or self._ours):
                    raise
                if time.monotonic() >= deadline:
                    error.add_note(
                        f"Another connection held the lock for busy_timeout "
                        f"({self._busy_timeout:g} s). It may be a transaction or a query() of this "
                        "same task: use that transaction, or let the rows end first."
                    )
                    raise
            if not waited:
                time.sleep(_MOMENT / 4)
            if self.stopping:
                raise Stopped

    def _execute(self, word: str, sql: str, args: Arguments | None) -> Answer:
        commits = word in ("COMMIT", "END")
        return self._when_unlocked(super()._execute, word, sql, args, commits=commits)

    def _execute_many(self, sql: str, rows: Sequence[Arguments]) -> int:
        return self._when_unlocked(super()._execute_many, sql, rows)  # Only the first row can wait.

    def _run_script(self, sql: str) -> Answer:
        """The driver's own `executescript` would commit the open transaction first."""
        answer = Answer("", (), (), -1, None)
        for statement in _statements(sql):
            if self.stopping:
                raise Stopped
            answer = self._execute(first_word(statement), statement, None)
        return answer

    def _answer(self, word: str, sql: str, cursor: Any) -> Answer:
        answer = super()._answer(word, sql, cursor)
        if word == "WITH" and not answer.columns:  # The driver does not see that this is a write.
            return answer._replace(rowcount=self._command("SELECT changes()").rows[0][0])
        return answer

    def _lastrowid(self, sql: str, cursor: Any) -> Any:
        # If an upsert updates, the driver gives the key of some earlier statement's row.
        return None if _UPSERT.search(sql) else cursor.lastrowid

    def _begin(self, modes: Modes) -> None:
        """Take the write lock now: a transaction that has read cannot wait for it later."""
        if not modes.read_only:
            self._command("BEGIN IMMEDIATE")
            return
        if not self._command("PRAGMA query_only").rows[0][0]:
            self._made_read_only = True
            self._command("PRAGMA query_only = ON")
        self._command("BEGIN")

    def _commit(self) -> None:
        self._execute("COMMIT", "COMMIT", None)

    def _roll_back(self) -> None:
        self.raw.rollback()

    def _ended(self) -> None:
        super()._ended()
        if self._made_read_only:
            self._command("PRAGMA query_only = OFF")
            self._made_read_only = False

    def _after_success(self, word: str) -> None:
        self._open = self.raw.in_transaction

    def _after_error(self) -> None:
        self._open = self.raw.in_transaction

    def _might_commit(self, word: str) -> bool:
        return word in ("", "COMMIT", "END", "RELEASE")

    def _leaves_commit_unknown(self, error: Exception) -> bool:
        return _code(error) & 0xFF == sqlite3.SQLITE_IOERR


def _code(error: Exception) -> int:
    return getattr(error, "sqlite_errorcode", 0)


def _statements(script: str) -> Iterator[str]:
    start = 0
    for semicolon in re.finditer(";", script):
        if sqlite3.complete_statement(statement := script[start : semicolon.end()]):
            start = semicolon.end()
            if not _is_blank(statement):
                yield statement
    if not _is_blank(script[start:]):
        yield script[start:]


def _is_blank(sql: str) -> bool:
    return re.fullmatch(r"(?:[\s;]|--[^\n]*|/\*.*?\*/)*+", sql, re.DOTALL) is not None


def open_pool(conninfo: object, **options: Any) -> AbstractAsyncContextManager[Pool]:
    if "timeout" in options:
        raise _errors.InvalidConfigError("unknown option 'timeout'; did you mean 'busy_timeout'?")
    config = ThreadConfig(options, SqliteOptions.__annotations__)
    busy_timeout = checks.seconds("busy_timeout", options.get("busy_timeout", 5), zero=True)
    detect_types = checks.count("detect_types", options.get("detect_types", 0))
    location = locate(conninfo)
    return _open(location, partial(SqliteDriver, location, busy_timeout, detect_types), config)


@asynccontextmanager
@enable_ki_protection
async def _open(
    location: Location, new_driver: Callable[[], Driver], config: ThreadConfig
) -> AsyncIterator[Pool]:
    with ExitStack() as stack:
        if location.in_memory:  # This keeps the data while the pool replaces its connections.
            stack.enter_context(closing(sqlite3.connect(location.uri, uri=True)))
        async with open_threads(new_driver, config) as pool:
            yield pool
