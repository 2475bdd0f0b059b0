"""The vendor `"mysql"`, for MySQL and MariaDB.

The server's answers say whether a transaction is open. PyMySQL keeps that only from those with
no rows and no error, so after the others a ping asks again, where it could have changed.

SLEEP, BENCHMARK and GET_LOCK swallow a KILL QUERY, and the server goes on with whatever follows
them. Where further statements could commit, the whole connection is killed instead.
"""

import math
import re
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractAsyncContextManager, closing, contextmanager, suppress
from functools import partial
from typing import Any

from .._api import errors as _errors
from ._cursors import Answer
from ._driver import Driver, Modes, Stopped
from ._mysql_url import Target, parse
from ._options import MysqlOptions, ThreadConfig
from ._pool import Pool, open_threads
from ._pymysql import Link, open_socket, pymysql
from ._sqltext import GAP, QUERIES, WRITES, first_word

_COMMITS_FIRST = re.compile(
    rf"(?:{GAP}|\ufeff)*+(ALTER|RENAME|TRUNCATE|GRANT|REVOKE|LOCK|START|FLUSH|OPTIMIZE|REPAIR|CHECK"
    r"|(?:UN)?INSTALL|SET\s+PASSWORD|BEGIN(?!\s+NOT\s+ATOMIC)|ANALYZE(?=\s+(?:\w+\s+)?TABLES?\b)"
    r"|CREATE(?!\s+(?:OR\s+REPLACE\s+)?TEMPORARY)|DROP(?!\s+(?:TEMPORARY|PREPARE))"
    r"|(?:COMMIT|ROLLBACK)(?:\s+WORK)?\s+AND\s+CHAIN)\b",
    re.IGNORECASE | re.DOTALL,
)
_STATEMENT = re.compile(
    r"""(?:[^;'"`#/-]+|'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|`[^`]*`"""
    r"|/\*.*?\*/|(?:--\s|#)[^\n]*|[^;])++",
    re.DOTALL,
)
_RUNS_OTHERS = ("CALL", "EXECUTE")  # A compound statement has semicolons, so it counts as a script.
_WHICH_SERVER = "SELECT @@hostname, @@port, @@server_id"

_NO_SUCH_THREAD = 1094
_INCOMPLETE_ROLLBACK = 1196
_SERVER_GONE = 2006
# A commit that ends in one of these did not happen: a changed row, a lock timeout, a deadlock, a
# read-only server, and a conflict in group replication. Others can come after it is durable.
_COMMIT_REFUSALS = (1020, 1205, 1213, 1290, 3101)

_GOODBYE_TIMEOUT = 1.0
_UPTIME_ERROR = 2.0  # The server counts whole seconds, on a clock of its own.


class ConnectError(_errors.ConnectError, pymysql.OperationalError):
    pass


class MysqlDriver(Driver):
    connect_error = ConnectError

    def __init__(self, target: Target, connect_timeout: float) -> None:
        super().__init__()
        self._target = target
        self._timeout = None if connect_timeout == math.inf else connect_timeout
        self._server: object = None
        self._connected_at = math.inf
        self._running = ""  # The present statement, unless our own transaction can undo it.
        # Duplicates of PyMySQL's sockets, which it may close at any time. Shutting one down
        # wakes a thread that is blocked on the original.
        self._sockets: list[socket.socket] = []
        self._sockets_lock = threading.Lock()
        self._severed = False

    # Connecting and closing.

    def connect(self) -> None:
        try:
            self.raw = self._open_link(use_database=True)
            self.backend_pid = self.raw.thread_id()
            self._server = _which_server(self.raw)
            self._connected_at = time.monotonic()
        except Exception as error:  # PyMySQL can raise anything at a server of another kind.
            reason = error.args[-1] if isinstance(error, pymysql.Error) else error
            raise ConnectError(f"cannot connect to {self._target.label}: {reason}") from error

    def _open_link(self, use_database: bool) -> Link:
        with open_socket(self._target, self._timeout) as sock:
            with self._sockets_lock:
                if self._severed:
                    raise Stopped
                self._sockets.append(sock.dup())
            link = Link(self._target, use_database=use_database)
            link.connect(sock.dup())
        return link

    def is_alive(self) -> bool:
        """The server sends nothing to an idle connection, unless it is closing it."""
        try:
            self._sockets[0].recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT)
        except BlockingIOError:
            return not self.lost
        except OSError:
            pass
        return False

    def ping(self) -> None:
        self.raw.ping(reconnect=False)

    def is_clean(self) -> bool:
        return super().is_clean() and self.raw.get_autocommit()

    def clean(self) -> None:
        super().clean()
        if not self.raw.get_autocommit():  # Left off, it would lose the next holder's writes.
            self._roll_back()
            self.raw.autocommit(True)

    def sever(self) -> None:
        with self._sockets_lock:
            self._severed = True
            for sock in self._sockets:
                with suppress(OSError):
                    sock.shutdown(socket.SHUT_RDWR)

    def disown(self) -> None:
        """A child's descriptors would keep the connection, and its locks, if the parent died."""
        super().disown()
        for sock in self._sockets:
            sock.close()
        if self.raw is not None:
            self.raw.drop_socket()

    def _close(self) -> None:
        try:
            if self.raw is not None:
                self.raw.forget_results()
                self.raw.close()
                with suppress(OSError):  # The server counts the connection until it hangs up.
                    self._sockets[0].settimeout(_GOODBYE_TIMEOUT)
                    while self.live is None and self._sockets[0].recv(65536):
                        pass
        finally:
            self._close_sockets(keep=0)

    def _close_sockets(self, keep: int) -> None:
        with self._sockets_lock:
            while len(self._sockets) > keep:
                self._sockets.pop().close()

    def _stop(self) -> None:
        try:
            with closing(self._open_link(use_database=False)) as link, link.cursor() as cursor:
                self._check_same_server(link)
                if _could_commit_after_kill(self._running):
                    self.lost = True
                    cursor.execute("KILL CONNECTION %s", (self.backend_pid,))
                else:
                    cursor.execute("KILL QUERY %s", (self.backend_pid,))
        except pymysql.Error as error:
            if error.args[0] != _NO_SUCH_THREAD:
                raise
        finally:
            self._close_sockets(keep=1)

    def _check_same_server(self, link: Link) -> None:
        """Anywhere else, this connection's id would be somebody else's."""
        age = time.monotonic() - self._connected_at
        if _which_server(link) != self._server:
            raise pymysql.OperationalError("KILL QUERY would have reached another server")
        if _uptime(link) + _UPTIME_ERROR < age:
            raise pymysql.OperationalError("KILL QUERY would have reached a restarted server")

    def lost_error(self) -> Exception:
        return pymysql.OperationalError(_SERVER_GONE, "the connection has been lost")

    # Statements.

    def _read_statement(self, sql: str, script: bool) -> str:
        if not self._ours:
            self._running = sql
        else:
            for statement in _STATEMENT.findall(sql) if script else [sql]:
                if found := _COMMITS_FIRST.match(statement):
                    raise pymysql.ProgrammingError(
                        f"{found[1].upper()} would end this transaction half-way, as MySQL commits "
                        "before such a statement, so it was not sent: run it outside a transaction"
                    )
        return first_word(sql)

    def _run_script(self, sql: str) -> Answer:
        if len(words := _first_words(sql)) < 2:
            return super()._run_script(sql)
        with self._scripts_allowed(), self.raw.cursor() as cursor:
            cursor.execute(sql)
            answers = [self._answer(words[-1], sql, cursor)]
            while cursor.nextset():
                answers[1:] = [self._answer(words[-1], sql, cursor)]
        return answers[-1]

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

    def _after_success(self, word: str) -> None:
        self._running = ""
        plain = word in QUERIES or word in WRITES
        if (self._open and not plain and not self.raw.status_is_fresh) or (
            not self._open and not self.raw.get_autocommit()
        ):
            self.ping()
        self._open = self.raw.in_transaction

    def _after_error(self) -> None:
        self._running = ""
        self.raw.forget_results()
        self.ping()
        self._open = self.raw.in_transaction

    # Transactions.

    def _begin(self, modes: Modes) -> None:
        if modes.isolation is not None:
            self._command(f"SET TRANSACTION ISOLATION LEVEL {modes.isolation}")
        access = {None: "", True: " READ ONLY", False: " READ WRITE"}[modes.read_only]
        self._command(f"START TRANSACTION{access}")

    def _commit(self) -> None:
        self._command("COMMIT AND NO CHAIN NO RELEASE")  # Whatever `completion_type` says.

    def _leaves_commit_unknown(self, error: Exception) -> bool:
        return not error.args or error.args[0] not in _COMMIT_REFUSALS

    def _roll_back(self) -> None:
        self._command("ROLLBACK AND NO CHAIN NO RELEASE")
        self._after_rollback()

    def _after_rollback(self) -> None:
        if self.raw.had_warnings and _INCOMPLETE_ROLLBACK in [
            row[1] for row in self._command("SHOW WARNINGS").rows
        ]:
            self.warning = (
                "a rollback could not undo changes to a table that has no transactions, such as a "
                "MyISAM one. This warning will not be repeated"
            )


def _first_words(sql: str) -> list[str]:
    statements = _STATEMENT.findall(sql) if ";" in sql else [sql]
    return [word for word in map(first_word, statements) if word]


def _could_commit_after_kill(sql: str) -> bool:
    word, *others = _first_words(sql) or [""]
    return bool(others) or word in _RUNS_OTHERS


def _uptime(link: Link) -> float:
    with link.cursor() as cursor:
        cursor.execute("SHOW GLOBAL STATUS LIKE 'Uptime'")
        return float(row[1]) if (row := cursor.fetchone()) else math.inf


def _which_server(link: Link) -> object:
    with link.cursor() as cursor:
        cursor.execute(_WHICH_SERVER)
        return cursor.fetchone()


def open_pool(conninfo: object, **options: Any) -> AbstractAsyncContextManager[Pool]:
    config = ThreadConfig(options, MysqlOptions.__annotations__)
    return open_threads(partial(MysqlDriver, parse(conninfo), config.connect_timeout), config)
