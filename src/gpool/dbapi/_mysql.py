"""The vendor `"mysql"`, for MySQL and MariaDB: its statements and transactions.

The server's answers say whether a transaction is open. PyMySQL keeps that only from those with
no rows and no error, so after the others a ping asks again, where it could have changed.

They do not say whether it is still the same transaction, and a procedure can end one and begin
the next. So around such a statement we compare the server's counts of BEGIN, COMMIT and ROLLBACK.
Asking for those resets what ROW_COUNT() and SHOW WARNINGS report. If the statement has left them
something to report, we therefore ask later: before the next statement that does not read them.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager, contextmanager, suppress
from functools import partial
from typing import Any

from .._util import checks
from . import _mysql_sql, _sqltext
from ._cursors import Answer, Arguments
from ._driver import ENDS_HALF_WAY, Modes, T
from ._mysql_link import Hook, LinkDriver
from ._mysql_sql import UNKNOWN, Effects
from ._mysql_url import Target, parse
from ._mysql_values import Values
from ._options import MysqlOptions, ThreadConfig
from ._pool import Pool, open_threads
from ._pymysql import pymysql
from ._sqltext import ENDINGS, QUERIES, WRITES

_ROLLBACK = "ROLLBACK AND NO CHAIN NO RELEASE"  # Whatever `completion_type` says.
_COUNTS = "SHOW SESSION STATUS WHERE Variable_name IN ('Com_begin', 'Com_commit', 'Com_rollback')"
_READS_DIAGNOSTICS = re.compile(
    r"(?i)\b(?:ROW_COUNT|FOUND_ROWS|WARNINGS|ERRORS|DIAGNOSTICS|WARNING_COUNT|ERROR_COUNT)\b"
)
# PyMySQL joins the rows of an INSERT into one statement, but fails on a placeholder outside them.
_PLACEHOLDER = r"\s*+%(?:\([^)]++\))?s\s*+"
_ONE_ROW_OF_PLACEHOLDERS = re.compile(
    rf"(?:[^%]|%%)*?\({_PLACEHOLDER}(?:,{_PLACEHOLDER})*+\)(?:[^%]|%%)*+"
)

_INCOMPLETE_ROLLBACK = 1196
_DEADLOCK = 1213
_PREVENTED_BY_AN_OPTION, _READ_ONLY_MODE = 1290, 1836
# A commit that ends in one of these did not happen: a changed row, a lock timeout, a deadlock, a
# read-only server, and a conflict in group replication. Others can come after it is durable.
_COMMIT_REFUSALS = (1020, 1205, 1213, 1290, 3101)


class MysqlDriver(LinkDriver):
    _values: Values  # Set by `connect`.

    def __init__(self, target: Target, connect_timeout: float, before_connect: Hook | None) -> None:
        super().__init__(target, connect_timeout, before_connect)
        self._effects = UNKNOWN  # Of the present statement.
        self._undo: set[str] = set()
        self._counts: object = None  # From before a statement that has yet to be checked.
        self._left_diagnostics = False
        self._ended_unseen = False

    def connect(self) -> None:
        super().connect()
        self.dialect = _sqltext.mysql(self.raw.get_server_info())
        self._values = Values(self._command, self.raw.encoders)

    def is_clean(self) -> bool:
        return super().is_clean() and self.raw.get_autocommit() and not self._undo

    def clean(self) -> None:
        super().clean()
        if not self.raw.get_autocommit():  # Left off, it would lose the next holder's writes.
            self._roll_back()
            self.raw.autocommit(True)
        while self._undo and not self.lost:
            try:
                self._command(self._undo.pop())
            except pymysql.Error:  # There may have been nothing to undo.
                self.ping()

    def shows_wrong_server(self, error: BaseException) -> bool:
        """The message is translated, but the name of the option in it is not."""
        return _code(error) == _READ_ONLY_MODE or (
            _code(error) == _PREVENTED_BY_AN_OPTION and bool(re.search("read.only", str(error)))
        )

    # Reading a statement.

    def _read_statement(self, sql: str) -> str:
        if self._counts is not None and not _READS_DIAGNOSTICS.search(sql):
            self._guarded("", self._look_for_unseen_end)
        effects = self._effects_of(sql)
        if self._ours:
            _check_stays_inside(effects)
            if (effects.runs_others or effects.ends) and self._counts is None:
                self._counts = self._ask(_COUNTS)
        else:
            self._could_commit_after_kill = effects.runs_others or len(effects.words) > 1
        self._expect(effects)
        return effects.words[-1] if len(effects.words) == 1 or effects.is_plain else ""

    def _effects_of(self, sql: str) -> Effects:
        """Where a literal with a backslash in it ends depends on the session's `sql_mode`."""

        def read(backslashes: bool, ansi_quotes: bool = False) -> Effects:
            version = self.raw.get_server_info()
            dialect = _sqltext.mysql(version, backslashes=backslashes, ansi_quotes=ansi_quotes)
            return _mysql_sql.read(sql, dialect, autocommit=self.raw.get_autocommit())

        if "\\" not in sql:
            return _mysql_sql.read(sql, self.dialect, autocommit=self.raw.get_autocommit())
        readings = [read(True), read(True, ansi_quotes=True), read(False)]
        if not self.raw.backslashes_escape:
            effects = readings[2]
        elif readings[0] != readings[1] and "ANSI_QUOTES" in self._ask("SELECT @@sql_mode")[0][0]:
            effects = readings[1]
        else:
            effects = readings[0]
        if self._ours and "SET" in effects.words[:-1] and "sql_mode" in sql.lower():
            for reading in readings:  # The script changes how the rest of it is read.
                _check_stays_inside(reading)
        return effects

    def _ask(self, sql: str) -> Sequence[Sequence[Any]]:
        self._effects = Effects(("SELECT",))
        return self._guarded("SELECT", self._command, sql).rows

    def _expect(self, effects: Effects) -> None:
        self._effects, self._ended_unseen = effects, False
        if not effects.is_plain:
            self._undo |= effects.undo
            self._values.forget_zone()

    def run_sync(self, fn: Callable[..., T], *args: object) -> T:
        self._expect(UNKNOWN)
        return super().run_sync(fn, *args)

    # Running it.

    def _send(self, cursor: Any, sql: str, args: Arguments | None) -> None:
        super()._send(cursor, sql, None if args is None else self._values.arguments(args))
        self._left_diagnostics = bool(cursor.description or cursor.rowcount or cursor.warning_count)

    def _send_many(self, cursor: Any, sql: str, rows: Sequence[Arguments]) -> None:
        cursor.executemany(sql, [self._values.arguments(row) for row in rows])

    def _driver_can_repeat(self, word: str, sql: str) -> bool:
        can_join = word in ("INSERT", "REPLACE") and _ONE_ROW_OF_PLACEHOLDERS.fullmatch(sql)
        return bool(can_join) and super()._driver_can_repeat(word, sql)

    def _run_script(self, word: str, sql: str) -> Answer:
        if len(words := self._effects.words) < 2:
            return super()._run_script(word, sql)
        find_key = self._expect_key(sql) if words[-1] in ("INSERT", "REPLACE") else None
        with self._scripts_allowed(), self.raw.cursor() as cursor:
            self._send(cursor, sql, None)
            while True:
                answer = self._answer(words[-1], cursor, find_key)
                self._open = self._open or self.raw.in_transaction  # In case the next one fails.
                if not cursor.nextset():
                    return answer

    @contextmanager
    def _scripts_allowed(self) -> Iterator[None]:
        """Only for this call. Elsewhere a second statement is a mistake, or an injection."""
        self.raw.allow_scripts(True)
        try:
            yield
        finally:
            try:
                self.raw.forget_results()
                self.raw.allow_scripts(False)
            except pymysql.Error:
                self.lost = True

    def _further_results(self, cursor: Any) -> Exception | None:
        while cursor.nextset():
            if cursor.description:
                return pymysql.NotSupportedError(
                    "the statement ran, but it gave more than one set of rows: read them "
                    "with a cursor of the driver's own, in conn.run_sync"
                )
        return None

    def _streaming_cursor(self) -> Any:
        return self.raw.cursor(pymysql.cursors.SSCursor)

    def _close_cursor(self, cursor: Any) -> None:
        """This reads any further results, as of a CALL, and so raises their errors."""
        try:
            if self.raw.open:
                cursor.close()
        finally:
            self.raw.forget_results()
            cursor.connection = None

    # Finding out what it did.

    def _after_success(self, word: str) -> None:
        self._could_commit_after_kill = False
        plain = word in QUERIES or word in WRITES
        if (self._open and not plain and not self.raw.status_is_fresh) or (
            not self._open and not self.raw.get_autocommit()
        ):
            self.ping()
        self._open = self.raw.in_transaction
        if not plain and not (self._open and (self._left_diagnostics or self.stopping)):
            self._look_for_unseen_end()

    def _after_error(self) -> None:
        self._could_commit_after_kill = False
        self.raw.forget_results()
        self.ping()
        self._open = self.raw.in_transaction
        if not self.stopping:  # The KILL might hit our question.
            self._look_for_unseen_end()

    def _look_for_unseen_end(self) -> None:
        """If our transaction has been ended, roll back any other that has taken its place."""
        if self._counts is not None:
            self._ended_unseen = self._command(_COUNTS).rows != self._counts
            self._command(_ROLLBACK if self._ended_unseen else "DO 0")  # ROW_COUNT() is 0 again.
            self._counts, self._open = None, self.raw.in_transaction

    def _might_commit(self, word: str, error: BaseException) -> bool:
        effects = self._effects
        if self._ended_unseen:
            return True
        if word in QUERIES or word in WRITES:
            return False
        if effects.ends or (effects.commits_first and len(effects.words) == 1):
            return True
        return bool(effects.runs_others or effects.commits_first) and _code(error) != _DEADLOCK

    # Transactions.

    def _begin(self, modes: Modes) -> None:
        if modes.isolation is not None:
            self._command(f"SET TRANSACTION ISOLATION LEVEL {modes.isolation}")
        access = {None: "", True: " READ ONLY", False: " READ WRITE"}[modes.read_only]
        self._command(f"START TRANSACTION{access}")

    def commit(self, savepoint: str | None) -> None:
        if self._counts is not None:
            self._guarded("", self._look_for_unseen_end)
        super().commit(savepoint)

    def _commit(self) -> None:
        self._command("COMMIT AND NO CHAIN NO RELEASE")

    def _leaves_commit_unknown(self, error: Exception) -> bool:
        return _code(error) not in _COMMIT_REFUSALS

    def roll_back(self, savepoint: str | None) -> None:
        if self._counts is not None and self.live is None and not self.lost:
            with suppress(pymysql.Error):  # If the connection is lost, the rollback finds that.
                self._look_for_unseen_end()
                if self._ended_unseen:
                    self.warning = (
                        "a rollback came too late: a procedure or dynamic SQL had already ended "
                        "the transaction, and the server may have committed its work. "
                        "This warning will not be repeated"
                    )
        super().roll_back(savepoint)

    def _roll_back(self) -> None:
        self._counts = None
        self._command(_ROLLBACK)
        self._after_rollback()

    def _after_rollback(self) -> None:
        if self.raw.had_warnings and _INCOMPLETE_ROLLBACK in [
            row[1] for row in self._command("SHOW WARNINGS").rows
        ]:
            self.warning = (
                "a rollback could not undo changes to a table that has no transactions, such as a "
                "MyISAM one. This warning will not be repeated"
            )


def _check_stays_inside(effects: Effects) -> None:
    if effects.commits_first:
        raise pymysql.ProgrammingError(
            f"{effects.commits_first} would end this transaction half-way, as MySQL commits "
            "before such a statement, so it was not sent: run it outside a transaction"
        )
    if effects.ends and (len(effects.words) > 1 or effects.words[0] not in ENDINGS):
        raise pymysql.ProgrammingError(ENDS_HALF_WAY)


def _code(error: BaseException) -> object:
    return error.args[0] if isinstance(error, pymysql.Error) and error.args else None


def open_pool(conninfo: object, **options: Any) -> AbstractAsyncContextManager[Pool]:
    config = ThreadConfig(options, MysqlOptions.__annotations__)
    hook = checks.hook("before_connect", options.get("before_connect"))
    return open_threads(partial(MysqlDriver, parse(conninfo), config.connect_timeout, hook), config)
