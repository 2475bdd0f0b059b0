"""One blocking connection, and what is known of its transaction. A vendor subclasses `Driver`.

Methods run in the connection's thread, one at a time, unless they say otherwise. The trio side
reads the public fields only between calls, and writes only `stopping`.

These databases can end a transaction by themselves, as after a deadlock, and would then run
the following statements one by one, each committed. So a transaction can be *failed*, as in
PostgreSQL: it counts as open, and refuses everything until it is rolled back.

They can also commit by themselves, as MySQL does before DDL. A vendor refuses what it can see
coming, in `_read_statement`. If our transaction is gone after a statement all the same, that
statement raises.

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

from .._api.errors import (
    CommitUnknownError,
    ConnectError,
    Error,
    TransactionAbortedError,
    TransactionClosedError,
)
from ._cursors import Answer, Arguments, Cursors
from ._reader import Reader, Values, column_names
from ._sqltext import ENDINGS, QUERIES, WRITES, first_word, is_whole_rollback, only_reads

T = TypeVar("T")

_serial_numbers = itertools.count(1)

ENDS_HALF_WAY = (
    "a COMMIT or ROLLBACK in this SQL would end the transaction half-way, so none of it was "
    "sent: call tx.commit() or tx.rollback(), or run it outside a transaction"
)
_ENDED = (
    "SQL that gpool could not see, such as a procedure's, has ended this transaction. Unless it "
    "was a ROLLBACK, the server has committed the work so far, and no rollback will undo that"
)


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
        if self._failure is not None and not self._ours and is_whole_rollback(sql, self.dialect):
            self.roll_back(None)  # The user's own SQL began it.
            return Answer("ROLLBACK", (), (), -1, None)
        word = self._read_statement(sql)
        if script:
            return self._guarded(word, self._run_script, word, sql)
        return self._guarded(word, self._execute, word, sql, args)

    def run_many(self, sql: str, rows: Sequence[Arguments]) -> Answer:
        word = self._read_statement(sql)
        return self._guarded(word, self._execute_many, word, sql, rows)

    def run_sync(self, fn: Callable[..., T], *args: object) -> T:
        return self._guarded("", fn, self.raw, *args)

    def _guarded(self, word: str, work: Callable[..., T], *args: Any) -> T:
        if self.live is not None:
            self._set_aside(self.live)
        self._check_usable()
        if self.stopping:
            raise Stopped
        must_stay_open = self._ours and self._open and word not in ENDINGS
        try:
            result = work(*args)
            if self.live is None:
                self._after_success(word)
        except BaseException as error:
            self._note_error(word, error)
            if must_stay_open and not self.in_transaction and not self.lost:
                raise TransactionClosedError(_ENDED) from error  # noqa: ASYNC104 - no trio here
            raise
        if must_stay_open and not self._open:
            raise TransactionClosedError(_ENDED)
        return result

    def _check_usable(self) -> None:
        if self.lost:
            raise self.lost_error()
        if self._failure is not None:
            raise TransactionAbortedError(f"this transaction cannot go on: {self._failure}")

    def _note_error(self, word: str, error: BaseException) -> None:
        was_open = self._open
        try:
            if self.live is not None:
                with suppress(Exception):
                    self._end_stream(self.live)
            self._after_error()
        except Exception:
            self.lost = True
        if was_open and not self._open and not self._might_commit(word, error):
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
            if not only_reads(word, sql):  # A write must be whole, however few rows are read.
                self._drain(reader)

        try:
            self._guarded(word := self._read_statement(sql), start)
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
        except BaseException as error:
            self._note_error("SELECT", error)
            raise

    def close_stream(self, reader: Reader) -> None:
        self._readers.discard(reader)
        reader.drop_file()
        if reader is self.live:
            reader.error = Stopped("these rows were given up")
            try:
                self._end_stream(reader)
                self._after_success("SELECT")
            except Exception as error:
                self._note_error("SELECT", error)

    def _set_aside(self, reader: Reader) -> None:
        try:
            self._drain(reader)
            self._after_success("SELECT")
        except Exception as error:
            reader.error = error
            self._note_error("SELECT", error)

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

    async def prepare(self) -> None:
        """Do what must come before `connect`. This runs on the trio side."""

    def shows_wrong_server(self, error: BaseException) -> bool:
        """Whether `error` proves that the pool should reconnect. From the trio side."""
        return False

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

    def _read_statement(self, sql: str) -> str:
        """Return the statement's first word, or raise if it must not be sent."""
        return first_word(sql, self.dialect)

    def _might_commit(self, word: str, error: BaseException) -> bool:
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
