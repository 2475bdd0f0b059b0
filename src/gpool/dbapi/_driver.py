"""One blocking connection, and what is known of its transaction. A vendor subclasses `Driver`.

Methods run in the connection's thread, one at a time, unless they say otherwise. The trio side
reads the public fields only between calls, and writes only `stopping`.

These databases can end a transaction by themselves, as after a deadlock, and would then run
the following statements one by one, each committed. So a transaction can be *failed*, as in
PostgreSQL: it counts as open, and refuses everything until it is rolled back.

Invariants:

- After each call, whether it returned or raised, `in_transaction` and `lost` are up to date.
- At most one cursor is open: that of `live`. Before anything else runs, its remaining rows are
  set aside. MySQL has no other way, and SQLite's open cursor would see the later writes.
- Once `stopping` is set, no further statement of the present call starts.
"""

import ctypes
import itertools
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

import trio

from .._api.errors import CommitUnknownError, ConnectError, Error, TransactionAbortedError
from ._cursors import Answer, Arguments, Cursors
from ._reader import Reader, Values, column_names
from ._sqltext import QUERIES, WRITES, first_word, is_whole_rollback, only_reads

T = TypeVar("T")

_serial_numbers = itertools.count(1)


class ConnectionLostError(Error, trio.BrokenResourceError):
    """The connection was lost earlier, or the pool has closed it."""


class Stopped(Error):
    """A call gave up because `stopping` was set. Its caller has gone, and never sees this."""


class Modes(NamedTuple):
    isolation: str | None = None  # As SQL spells it.
    read_only: bool | None = None


class Driver(Cursors, ABC):
    connect_error: type[ConnectError] = ConnectError

    def __init__(self) -> None:
        self.backend_pid = next(_serial_numbers)
        self.stopping = False
        self.lost = False
        self.live: Reader | None = None
        self.warning: str | None = None  # For the pool to pass on.
        self._open = False  # The database has a transaction open.
        self._ours = False  # `begin` opened one, and it has had no `commit` or `roll_back`.
        self._failure: str | None = None
        self._savepoints: list[str] = []
        self._readers: set[Reader] = set()
        self._closing = threading.Lock()

    @property
    def in_transaction(self) -> bool:
        return self._open or self._failure is not None

    # Statements.

    def run(self, sql: str, args: Arguments | None, script: bool) -> Answer:
        if self._failure is not None and not self._ours and is_whole_rollback(sql):
            self.roll_back(None)  # The user's own SQL began it.
            return Answer("ROLLBACK", (), (), -1, None)
        word = self._read_statement(sql, script)
        if script:
            return self._guarded("" if ";" in sql.rstrip("; \n") else word, self._run_script, sql)
        return self._guarded(word, self._execute, word, sql, args)

    def run_many(self, sql: str, rows: Sequence[Arguments]) -> int:
        return self._guarded(self._read_statement(sql, False), self._execute_many, sql, rows)

    def run_sync(self, fn: Callable[..., T], *args: object) -> T:
        return self._guarded("", fn, self.raw, *args)

    def _guarded(self, word: str, work: Callable[..., T], *args: Any) -> T:
        if self.live is not None:
            self._set_aside(self.live)
        self._check_usable()
        if self.stopping:
            raise Stopped
        try:
            result = work(*args)
            if self.live is None:
                self._after_success(word)
            return result
        except BaseException:
            self._note_error(word)
            raise

    def _check_usable(self) -> None:
        if self.lost:
            raise self.lost_error()
        if self._failure is not None:
            raise TransactionAbortedError(f"this transaction cannot go on: {self._failure}")

    def _note_error(self, word: str) -> None:
        was_open = self._open
        try:
            if self.live is not None:
                with suppress(Exception):
                    self._end_stream(self.live)
            self._after_error()
        except Exception:
            self.lost = True
        if was_open and not self._open and not self._might_commit(word):
            self._failure = "the database rolled all of it back when a statement failed or stopped"

    # Streams.

    def open_stream(self, reader: Reader, sql: str, args: Arguments | None) -> Sequence[Values]:
        def start() -> None:
            self._readers.add(reader)
            reader.cursor, self.live = self._streaming_cursor(), reader
            self._when_unlocked(attempt)

        def attempt() -> None:
            reader.start_over()
            self._send(reader.cursor, sql, args)
            reader.columns = column_names(reader.cursor)
            if not only_reads(
                word, sql
            ):  # A write must be whole, however few of its rows are read.
                self._drain(reader)

        try:
            self._guarded(word := self._read_statement(sql, False), start)
            return self.read(reader)
        except Exception:
            self.close_stream(reader)
            raise

    def read(self, reader: Reader) -> Sequence[Values]:
        """Return the stream's next rows, or none at its end."""
        if reader is not self.live:
            return reader.take_back()
        try:
            if not (rows := reader.fetch()):
                self._end_stream(reader)
                self._after_success("SELECT")
            return rows
        except BaseException:
            self._note_error("SELECT")
            raise

    def close_stream(self, reader: Reader) -> None:
        self._readers.discard(reader)
        reader.drop_file()
        if reader is self.live:
            reader.error = Stopped("these rows were given up")
            try:
                self._end_stream(reader)
                self._after_success("SELECT")
            except Exception:
                self._note_error("SELECT")

    def _set_aside(self, reader: Reader) -> None:
        try:
            self._drain(reader)
            self._after_success("SELECT")
        except Exception as error:
            reader.error = error
            self._note_error("SELECT")

    def _drain(self, reader: Reader) -> None:
        while rows := reader.fetch():
            reader.set_aside(rows)
            if self.stopping:
                break
        # In MySQL a query that is stopped can end early, as if it had no more rows.
        if self.stopping:
            raise Stopped("these rows were cut short, when another statement was cancelled")
        reader.error = self._further_results(reader.cursor)
        self._end_stream(reader)

    def _end_stream(self, reader: Reader) -> None:
        cursor, reader.cursor, self.live = reader.cursor, None, None
        self._close_cursor(cursor)

    # Transactions.

    def begin(self, savepoint: str | None, modes: Modes) -> None:
        if savepoint is None:
            self._guarded("", self._begin, modes)
            self._ours = True
        else:
            self._guarded("", self._command, f"SAVEPOINT {savepoint}")
            self._savepoints.append(savepoint)

    def commit(self, savepoint: str | None) -> None:
        self._check_usable()
        if savepoint is not None:
            self._guarded("", self._command, f"RELEASE SAVEPOINT {savepoint}")
            del self._savepoints[self._savepoints.index(savepoint) :]
            return
        self._commit_truly()
        self._ended()

    def _commit_truly(self) -> None:
        try:
            self._commit()
        except Exception as error:
            self._after_failed_commit(error)
            raise

    def _after_failed_commit(self, error: Exception) -> None:
        """If the connection still answers, the error was the database's verdict."""
        try:
            self._roll_back()
            self.ping()
            self._open = False
        except Exception:
            self.lost = True
        if self.lost or self._leaves_commit_unknown(error):
            raise CommitUnknownError(
                f"the commit may or may not have taken effect: {error}"
            ) from error

    def roll_back(self, savepoint: str | None) -> None:
        """If this raises, the connection is lost, since its state is no longer known."""
        if self.live is not None:
            self.close_stream(self.live)
        if self.lost:
            return
        try:
            if savepoint is None:
                if self._open:
                    self._roll_back()
                self._ended()
            elif self._open and savepoint in self._savepoints:
                self._command(f"ROLLBACK TO SAVEPOINT {savepoint}")
                self._after_rollback()
                self._command(f"RELEASE SAVEPOINT {savepoint}")
                del self._savepoints[self._savepoints.index(savepoint) :]
                self._failure = None
        except Exception:
            self.lost = True
            raise

    def fail(self, reason: str) -> None:
        if self._open:
            self._failure = self._failure or reason

    def _ended(self) -> None:
        self._open = self._ours = False
        self._failure = None
        self._savepoints.clear()

    # The connection's life.

    def is_clean(self) -> bool:
        """Whether `clean` has nothing to do. This is called from the trio side."""
        return not (self.in_transaction or self._ours or self._readers or self.lost)

    def clean(self) -> None:
        for reader in list(self._readers):
            self.close_stream(reader)
        self.roll_back(None)

    def is_alive(self) -> bool:
        """Say, without waiting, whether an idle connection stands. From the trio side."""
        return not self.lost

    def stop(self) -> None:
        """Stop the running statement, if there is one. This is called in a third thread.

        Once it has returned, nothing that it did may reach a later statement.
        """
        with self._closing:
            if self.raw is not None:
                self._stop()

    def sever(self) -> None:
        """Make a blocked call return, if that can be done at once. From the trio side."""

    def disown(self) -> None:
        """Leave the connection to the parent process. This is called in a forked child.

        It must never be finalised there, not even at exit. SQLite would roll the parent's
        transaction back, and other drivers would say goodbye on the parent's socket.
        """
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))

    def close(self) -> None:
        for reader in self._readers:
            reader.drop_file()
        with self._closing:
            try:
                self._close()
            finally:
                self.raw = None

    # What a vendor provides.

    @abstractmethod
    def connect(self) -> None:
        """Set `raw`."""

    @abstractmethod
    def ping(self) -> None: ...

    @abstractmethod
    def _stop(self) -> None: ...

    @abstractmethod
    def _begin(self, modes: Modes) -> None: ...

    @abstractmethod
    def _commit(self) -> None: ...

    @abstractmethod
    def _roll_back(self) -> None:
        """Roll back the whole transaction. There may be none."""

    @abstractmethod
    def _after_success(self, word: str) -> None:
        """Bring `_open` up to date. `word` is the statement's first, or empty if unknown."""

    @abstractmethod
    def _after_error(self) -> None:
        """Bring `_open` up to date, or raise if the connection is lost."""

    def _read_statement(self, sql: str, script: bool) -> str:
        """Return the statement's first word, or raise if it must not be sent."""
        return first_word(sql)

    def _might_commit(self, word: str) -> bool:
        """Whether a statement that failed may have committed first, as a CALL may."""
        return word not in QUERIES and word not in WRITES

    def _when_unlocked(self, attempt: Callable[[], T]) -> T:
        """Call `attempt`, and again for as long as it is refused a lock without any effect."""
        return attempt()

    def _after_rollback(self) -> None:
        """Set `warning` if a rollback has left something done."""

    def _leaves_commit_unknown(self, error: Exception) -> bool:
        return False

    def lost_error(self) -> Exception:
        return ConnectionLostError("the connection has been lost")

    def _close(self) -> None:
        if self.raw is not None:
            self.raw.close()
