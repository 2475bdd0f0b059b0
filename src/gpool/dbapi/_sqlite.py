"""The vendor `"sqlite"`, on the standard library's driver.

`interrupt()` does not end SQLite's own wait for a lock. So SQLite waits only for a moment at a
time, and the loop here does the rest, where it can give up.
"""

import sqlite3
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractAsyncContextManager, ExitStack, asynccontextmanager, closing
from functools import partial
from typing import Any, TypeVar

from trio.lowlevel import enable_ki_protection

from .._api import errors as _errors
from .._util import checks
from ._cursors import Answer, Arguments, KeyFinder
from ._driver import ENDS_HALF_WAY, Driver, Modes, Stopped
from ._options import SqliteOptions, ThreadConfig
from ._pool import Pool, open_threads
from ._sqlite_location import Location, locate
from ._sqlite_sql import expect_rowid, statements
from ._sqltext import SQLITE, WRITES, first_word, is_ending, mask

T = TypeVar("T")

_MOMENT = 0.02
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

    def _send_many(self, cursor: Any, sql: str, rows: Sequence[Arguments]) -> None:
        self._when_unlocked(cursor.executemany, sql, rows)  # Only the first row can wait.

    def run(self, sql: str, args: Arguments | None, script: bool) -> Answer:
        """A script runs piece by piece. The driver's `executescript` would commit first."""
        if not script:
            return super().run(sql, args, False)
        parts = list(statements(sql))
        ends = len(parts) > 1 and any(map(_is_ending, parts))
        if ends and self._ours:
            raise sqlite3.ProgrammingError(ENDS_HALF_WAY)
        answer, had_failed = Answer("", (), (), -1, None), self._failure is not None
        try:
            for statement in parts:
                answer = super().run(statement, None, False)
        except Exception:
            if ends and not self._open and not had_failed:
                self._ended()  # The script meant to end the transaction, and the error has.
            raise
        return answer

    def _answer(self, word: str, cursor: Any, find_key: KeyFinder | None) -> Answer:
        answer = super()._answer(word, cursor, find_key)
        # The driver counts a write only if its keyword comes first.
        if answer.rowcount < 0 and not answer.columns and (word == "WITH" or word in WRITES):
            return answer._replace(rowcount=self._command("SELECT changes()").rows[0][0])
        return answer

    def _expect_key(self, sql: str) -> KeyFinder:
        return expect_rowid(self._command, sql)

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

    def _might_commit(self, word: str, error: BaseException) -> bool:
        return word in ("COMMIT", "END", "RELEASE")

    def _leaves_commit_unknown(self, error: Exception) -> bool:
        return _code(error) & 0xFF == sqlite3.SQLITE_IOERR


def _code(error: Exception) -> int:
    return getattr(error, "sqlite_errorcode", 0)


def _is_ending(statement: str) -> bool:
    return first_word(statement) == "END" or is_ending(mask(statement, SQLITE))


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
