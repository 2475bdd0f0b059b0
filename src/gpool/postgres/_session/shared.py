"""One session, with the statements of many callers in flight on it.

Each caller hands libpq its statement and a Sync, and then sleeps. The server answers in order,
so the answer that arrives always belongs to the oldest call. Two tasks serve the callers: the
*writer* sends all that they have queued in one system call, and the *reader* wakes each as its
answer is complete. A caller who is alone does without both, and reads for itself.

Invariants:

- `_calls` has one entry for each Sync that is still to be answered, oldest first. A caller who
  is cancelled leaves its entry there, so that its answer is dropped and not given to the next.
- A call is answered only at its Sync, because its commit can fail after its rows have come.
- Only one task waits to read: the caller who is alone, or else the reader.
- After `stop`, nothing here touches the connection. It may have a new holder in the same tick.
"""

from collections import deque
from collections.abc import Awaitable, Callable

import psycopg
import trio
from outcome import Error, Value
from psycopg.pq.abc import PGresult
from trio.lowlevel import Abort, Task, reschedule, wait_task_rescheduled

from ..._api.errors import CommitUnknownError
from ..._util.nursery import Background
from .._values.bound import Bound
from .._wire.link import BAD, FATAL_ERROR, PIPELINE_SYNC, server_error
from .._wire.undocumented import sync_without_flush
from .failures import SUCCEEDED, failure
from .request import PostgresRequest
from .session import PostgresSession
from .statement import Statement

# A session takes no more calls while it is past any of these.
MOST_CALLS = 512
MOST_BYTES = 2**20
SLOW = 0.005  # Seconds since its oldest call was sent.

# While callers are still queueing more, the server can start on this many.
_CALLS_PER_WRITE = 32


class Call:
    """A statement that has been handed to libpq."""

    __slots__ = ("outcome", "sent_at", "size", "sleeper", "statement")

    def __init__(self, statement: Statement, sent_at: float) -> None:
        self.statement = statement
        self.sent_at = sent_at
        self.size = 0
        self.sleeper: Task | None = None
        self.outcome: Value[PGresult] | Error | None = None

    def abandon(self, _: object) -> Abort:
        self.sleeper = None
        return Abort.SUCCEEDED


class SharedSession:
    def __init__(
        self, session: PostgresSession, background: Background, on_answers: Callable[[], None]
    ) -> None:
        # A session's settings can change only with an answer, so this is not looked up per call.
        self.transformer = session.converter.transformer()
        self._session = session
        self._statements = session.statements
        self._link = session.link
        self._pgconn = session.pgconn
        self._background = background
        self._on_answers = on_answers
        self._calls: deque[Call] = deque()
        self._bytes = 0
        self._unwritten = 0
        self._write_blocked = False
        self._result: PGresult | None = None  # The oldest call's, or the error of its commit.
        self._reads = 0  # Since a call was last answered.
        self._alone: trio.CancelScope | None = None  # Around a caller who reads for itself.
        self._tasks: tuple[trio.CancelScope, ...] = ()
        self._more_to_write = trio.lowlevel.ParkingLot()
        self._stopped = False

    def room(self, now: float) -> int:
        """Return how many more calls it should be given."""
        calls = self._calls
        if self._stopped or self._bytes >= MOST_BYTES or (calls and now - calls[0].sent_at > SLOW):
            return 0
        return MOST_CALLS - len(calls)

    def look(self) -> None:
        """Send what is queued and take what has come, without waiting for the two tasks' turn."""
        if self._tasks and not self._stopped:
            try:
                self._read()
            except psycopg.OperationalError as error:
                self._fail_all(error)

    def send(self, request: PostgresRequest, now: float) -> Call | None:
        """Send a statement, or return `None` if it has to run in the ordinary way.

        The caller must go on to `wait_for` the call before it waits for anything else.
        """
        if self._stopped or self._bytes >= MOST_BYTES or not self._session.may_share:
            return None
        try:
            bound = Bound(self.transformer, request.sql, request.args)
            statement = self._statements.find_ready(self.transformer, bound, request.prepare)
        except Exception:  # The ordinary way will meet the same error, and raise it.
            return None
        if statement is None:
            return None
        self._calls.append(call := Call(statement, now))
        try:
            if not self._tasks:
                self._pgconn.enter_pipeline_mode()
            call.size = self._statements.send(statement, bound)
            sync_without_flush(self._pgconn)
            self._bytes += call.size
            self._unwritten += 1
            if self._write_blocked:
                self._take_answers()  # As in the writer, since libpq may just have tried to send.
            elif not self._tasks:
                if len(self._calls) > 1 or self._pgconn.flush():
                    self._start_tasks()
                self._unwritten = 0
            elif self._unwritten == 1:
                self._more_to_write.unpark()
            elif not self._unwritten % _CALLS_PER_WRITE:
                # This flushes too. It reads, or in a long tick answered calls would look slow.
                self._read()
        except psycopg.OperationalError as error:
            self._fail_all(error)
        except Exception:  # psycopg refused a dumper's output, before libpq saw any of it.
            self._calls.pop()
            if not self._calls and not self._tasks:
                self._pgconn.exit_pipeline_mode()
            return None
        return call

    def wait_for(self, call: Call, task: Task) -> Awaitable[PGresult]:
        """Return a call's result once it has committed, or raise its error."""
        if call.outcome is None and self._tasks:
            call.sleeper = task
            return wait_task_rescheduled(call.abandon)  # noqa: ASYNC105 - the caller awaits it
        return self._read_alone(call, task)

    def stop(self) -> None:
        """Call this when no caller is left. Whatever is in flight is then the pool's to cancel."""
        for task in self._tasks:
            task.cancel()
        if self._stopped:
            self._link.hang_up()  # Not before now, since making rows needs its settings.
        elif self._calls:
            self._link.abandon_pipeline(len(self._calls))
        elif not self._link.broken:
            self._pgconn.exit_pipeline_mode()
        self._stopped = True

    async def _read_alone(self, call: Call, task: Task) -> PGresult:
        """Starting the two tasks would cost about as much as the whole statement."""
        with trio.CancelScope() as self._alone:
            try:
                while call.outcome is None:
                    await self._link.wait_until_ready()
                    if not self._stopped:
                        self._read()
            except psycopg.OperationalError as error:
                self._fail_all(error)
        if call.outcome is None:  # Another caller has come, and has started the reader.
            return await self.wait_for(call, task)
        return call.outcome.unwrap()

    def _start_tasks(self) -> None:
        if self._alone is not None:
            self._alone.cancel()
        start = self._background.start_soon
        self._tasks = (
            start(self._keep_reading, name="gpool multiplexed reader"),
            start(self._keep_writing, name="gpool multiplexed writer"),
        )

    async def _keep_reading(self) -> None:
        try:
            while not self._stopped:
                await self._link.wait_until_ready()
                if not self._stopped:
                    self._read()
        except psycopg.OperationalError as error:
            self._fail_all(error)

    async def _keep_writing(self) -> None:
        try:
            while not self._stopped:
                self._write_blocked = bool(self._pgconn.flush())
                # When its socket is full libpq reads too, and the reader would not hear of that.
                self._take_answers()
                if self._write_blocked:
                    await self._link.wait_until_ready(to_write=True)
                else:
                    self._unwritten = 0
                    await self._more_to_write.park()
        except psycopg.OperationalError as error:
            self._fail_all(error)

    def _read(self) -> None:
        self._reads += 1
        self._pgconn.consume_input()
        self._take_answers()

    def _take_answers(self) -> None:
        pgconn, calls, depth = self._pgconn, self._calls, len(self._calls)
        while not pgconn.is_busy() and calls:
            if (result := pgconn.get_result()) is None:
                if pgconn.status == BAD:
                    raise psycopg.OperationalError("the connection is closed")
            elif (status := result.status) == PIPELINE_SYNC:
                call, result, self._result = calls.popleft(), self._result, None
                self._bytes -= call.size
                if (
                    result is not None
                    and result.status in SUCCEEDED
                    and not self._link.unreplicated
                ):
                    call.outcome = Value(result)
                else:
                    call.outcome = Error(self._error_of(call, result))
                if call.sleeper is not None:
                    reschedule(call.sleeper, call.outcome)
            elif self._result is None or status == FATAL_ERROR != self._result.status:
                self._result = result
                if self._reads > 1:  # One read is never larger than the buffer was.
                    self._link.weigh(result)
                    self._reads = 1
                if status in SUCCEEDED:
                    pgconn.get_result()  # The `None` that ends it, which needs no further input.
        if len(calls) < depth:
            self._reads = 0
            self.transformer = self._session.converter.transformer()
            self._on_answers()

    def _error_of(self, call: Call, result: PGresult | None) -> Exception:
        try:
            self._link.check_replicated()
        except CommitUnknownError as error:
            return error
        if result is None:
            return psycopg.OperationalError("the server gave no result for the statement")
        return failure(self._session.cache, call.statement, result)

    def _fail_all(self, cause: Exception) -> None:
        """The link is lost. Nobody knows which of these ran, so none may be sent again."""
        if self._stopped:
            return
        self._stopped = True
        if self._alone is not None:
            self._alone.cancel()
        error = cause
        if self._result is not None and self._result.status == FATAL_ERROR:
            error = server_error(self._result)  # Its last words say more than "connection closed".
        while self._calls:
            lost = psycopg.OperationalError(
                f"the connection was lost, and the statement may or may not have run: {error}"
            )
            lost.__cause__ = error
            call = self._calls.popleft()
            call.outcome = Error(lost)
            if call.sleeper is not None:
                reschedule(call.sleeper, call.outcome)
