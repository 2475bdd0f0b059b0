"""One open libpq connection.

Invariants:

- One task drives a link at a time. Only the methods that close it may come from another.
  The exception is a `SharedSession`, which drives libpq itself and borrows only the waits.
- A wait can be cancelled without losing anything: what was read stays in libpq or in
  `_results`, so `collect` can be called again and `interrupt` can take over.
- The driving task only ever hangs up. The socket is left for the link's owner to close, whose
  `aclose` may be waiting on it to learn that the statement has stopped.
- Every failure of the link itself is a `psycopg.OperationalError`.
"""

import math
import socket
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

import psycopg
import trio
from psycopg import pq
from psycopg.abc import Buffer
from psycopg.pq.abc import PGcancelConn, PGconn, PGresult
from trio.lowlevel import checkpoint, wait_readable, wait_writable

from ..._api.errors import CommitUnknownError
from ..._util.fork import watch_for_fork
from ..._util.nursery import open_background
from .cancel import cancel_until, wait_for_backend_to_end
from .polling import close_socket, cut_off, duplicate
from .undocumented import error_from_result, memory_size

# As plain ints, because looking up an enum member shows in a profile.
BAD = int(pq.ConnStatus.BAD)
IDLE = int(pq.TransactionStatus.IDLE)
ACTIVE = int(pq.TransactionStatus.ACTIVE)
FAILED = int(pq.TransactionStatus.INERROR)
FATAL_ERROR = int(pq.ExecStatus.FATAL_ERROR)
PIPELINE_SYNC = int(pq.ExecStatus.PIPELINE_SYNC)
COPY_IN = int(pq.ExecStatus.COPY_IN)
COPY_OUT = int(pq.ExecStatus.COPY_OUT)
COPYING = frozenset({COPY_IN, COPY_OUT, int(pq.ExecStatus.COPY_BOTH)})

_CRASH = ("57P01", "57P02")

# libpq's buffers grow to fit the largest message, and never shrink.
HUGE = 32 * 2**20
# A result may be this much larger for each value without having had a huge row.
_BYTES_PER_SMALL_VALUE = 100


def server_error(result: PGresult) -> psycopg.Error:
    """Return psycopg's exception for a failed result."""
    if result.error_field(pq.DiagnosticField.SQLSTATE):
        return error_from_result(result)
    return psycopg.OperationalError(result.get_error_message())  # libpq made this one up.


def check(results: list[PGresult]) -> list[PGresult]:
    """Raise the first error among `results`, or return them."""
    for result in results:
        if result.status == FATAL_ERROR:
            raise server_error(result)
    return results


class Link:
    def __init__(self, pgconn: PGconn) -> None:
        pgconn.nonblocking = 1
        pgconn.notice_handler = self._notice
        self.pgconn = pgconn
        self.backend_pid = pgconn.backend_pid
        # Given a result that is valid only during the call.
        self.on_notice: Callable[[PGresult], None] | None = None
        self.bloated = False  # A huge message has passed, and libpq keeps the memory for it.
        self._sock = duplicate(pgconn.socket)
        self._hung_up = False
        self._last_cancel: PGcancelConn | None = None  # For a statement that outlived `hang_up`.
        self._in_pipeline = False  # As of `hang_up`.
        self._fd = self._sock.fileno()
        self._results: list[PGresult] = []
        self._syncs = 0  # Sent, and not answered yet.
        self._terminated = False
        self._heard = False
        self._poll_credit = 0
        self._reads = 0  # Since the last result was weighed.
        self._interruptible = True
        self.unreplicated = False  # `check_replicated` will raise.
        watch_for_fork(self)

    def note_fork(self) -> None:
        """A child has copies of its parent's tasks, and none may read or write for the parent.

        libpq's own state is left alone, since another thread may have been changing it.
        """
        self._terminated, self._last_cancel = True, None
        with suppress(OSError):
            cut_off(self._sock.fileno())
        with suppress(OSError, psycopg.OperationalError):
            cut_off(self.pgconn.socket)

    @property
    def broken(self) -> bool:
        return self._terminated or self.pgconn.status == BAD

    @property
    def busy(self) -> bool:
        """Whether something was sent and its end has not been read."""
        pgconn = self.pgconn
        return pgconn.transaction_status == ACTIVE or (
            pgconn.pipeline_status != 0 and pgconn.status != BAD
        )

    def _notice(self, result: PGresult) -> None:
        # The server's farewell to an idle session: an error or, in a crash, only a warning.
        notice = psycopg.errors.Diagnostic(result)
        if notice.severity_nonlocalized in ("FATAL", "PANIC") or notice.sqlstate in _CRASH:
            self._terminated = True
        elif notice.source_function == "SyncRepWaitForLSN":
            self.unreplicated = True
        self._heard = True
        if self.on_notice is not None:
            self.on_notice(result)

    def poll_idle(self) -> bool:
        """Take what came while idle, without waiting, and say if the link still stands."""
        self._heard = True
        while self._heard:  # The end of the stream may be right behind a notice.
            self._heard = False
            try:
                self.pgconn.consume_input()
            except psycopg.OperationalError:
                return False
            self.pgconn.is_busy()  # Parses what was read.
        return not self._terminated

    async def read(self) -> None:
        """Wait for more input and hand it to libpq."""
        if self.pgconn.status == BAD:
            raise psycopg.OperationalError("the connection is closed")
        try:
            await wait_readable(self._fd)
        except trio.ClosedResourceError:
            raise psycopg.OperationalError("the connection is closed") from None
        self._reads += 1
        self.pgconn.consume_input()

    async def wait_until_ready(self, *, to_write: bool = False) -> None:
        """Wait for the socket, and leave libpq alone: the link may have a new user by then."""
        if self.pgconn.status == BAD:
            raise psycopg.OperationalError("the connection is closed")
        try:
            await (wait_writable if to_write else wait_readable)(self._fd)
        except trio.ClosedResourceError:
            raise psycopg.OperationalError("the connection is closed") from None

    def note_size(self, size: int) -> None:
        """Record that a message of this many bytes went through libpq's buffers."""
        if size > HUGE:
            self.bloated = True

    def weigh(self, result: PGresult) -> None:
        """Record the size of a result, less what any number of small rows would explain."""
        self._reads = 0
        small = result.ntuples * result.nfields * _BYTES_PER_SMALL_VALUE
        self.note_size(memory_size(result) - small)

    def check_replicated(self) -> None:
        """A cancel ends a commit's wait for its standbys with a warning, and then with success."""
        if self.unreplicated:
            self.unreplicated = False
            raise CommitUnknownError(
                "the commit took effect on this server, but a cancel ended its wait for a "
                "synchronous standby, so it may not survive a failover"
            )

    async def flush(self, on_input: Callable[[], object] | None = None) -> None:
        """Send all that libpq holds. Reads meanwhile, or both ends could block on writing."""
        while self.pgconn.flush():
            await self._wait_either_way()
            self.pgconn.consume_input()
            if on_input is not None:
                on_input()

    async def _wait_either_way(self) -> None:
        async def watch_input() -> None:
            with suppress(trio.ClosedResourceError):
                if not self._hung_up:
                    await wait_readable(self._fd)
            writing.cancel()

        async with open_background() as background:
            with trio.CancelScope() as writing, suppress(trio.ClosedResourceError):
                background.start_soon(watch_input)
                await wait_writable(self._fd)

    def sync(self) -> None:
        """End the pipeline, which commits whatever is outside an explicit transaction."""
        self.pgconn.pipeline_sync()
        self._syncs += 1

    def abandon_pipeline(self, syncs: int) -> None:
        """Leave to `interrupt` this many statements, each of which has its own Sync."""
        self._syncs += syncs

    async def next_result(self) -> PGresult | None:
        """Return the next result, or `None` after a statement's last. May not checkpoint."""
        while self.pgconn.is_busy():
            await self.read()
        result = self.pgconn.get_result()
        if result is not None and self._reads > 1:
            self.weigh(result)
        return result

    async def collect(self, look_first: bool = False) -> list[PGresult]:
        """Return all results, errors too, up to the end of what was sent or the start of a COPY.

        With `look_first` it takes what has come before it waits, and so may not checkpoint.
        """
        pgconn, results = self.pgconn, self._results
        self._reads = 1
        try:
            if pgconn.flush():
                await self.flush()
            if look_first:
                pgconn.consume_input()
            elif self._poll_credit > 0:
                # In a busy loop the answer is often here after one turn, which costs less than
                # a wait on the socket. Where it is not, this is tried only now and then.
                await checkpoint()
                pgconn.consume_input()
                self._poll_credit = self._poll_credit - 12 if pgconn.is_busy() else 24
            else:
                self._poll_credit += 1
                self._reads = 0
            while True:
                while pgconn.is_busy():
                    await self.read()
                if (result := pgconn.get_result()) is None:
                    if not self._syncs:
                        break
                    if pgconn.status == BAD:
                        raise psycopg.OperationalError("the connection is closed")
                elif (status := result.status) == PIPELINE_SYNC:
                    self._syncs -= 1
                    if not self._syncs:
                        pgconn.exit_pipeline_mode()
                    break
                else:
                    results.append(result)
                    if self._reads > 1:  # The first read is never larger than the buffer was.
                        self.weigh(result)
                    if status in COPYING:
                        break
        except psycopg.OperationalError:
            self.hang_up()
            check(results)  # The server's last words say more than "connection closed".
            raise
        self._results = []
        if self.unreplicated:
            self.check_replicated()
        return results

    async def collect_whole(self) -> list[PGresult]:
        """Like `collect`, but if this is cancelled, `interrupt` lets the command finish.

        It is for quick commands such as SAVEPOINT, whose cancelling would fail a transaction.
        """
        self._interruptible = False
        results = await self.collect()
        self._interruptible = True
        return results

    async def execute_with(self, sql: bytes, values: Sequence[Buffer | None]) -> PGresult:
        """Run one unnamed statement with untyped text values, and raise its error if it has one."""
        self.pgconn.send_query_params(sql, values)
        return check(await self.collect())[0]

    async def execute(self, sql: bytes) -> list[PGresult]:
        """Run a script as a simple query, and raise its error if it has one."""
        self.pgconn.send_query(sql)
        return check(await self.collect())

    async def drain(self, syncs_to_leave: int = 0) -> None:
        """Discard the rest of what is under way, failing an unfinished COPY FROM."""
        pgconn = self.pgconn
        if pgconn.pipeline_status and not self._syncs:
            self.sync()
        while self._syncs > syncs_to_leave if syncs_to_leave else self.busy:
            if pgconn.pipeline_status:
                status = None
                with suppress(CommitUnknownError):  # Whoever might care has left.
                    results = await self.collect()
                    status = results[-1].status if results else None
            else:
                # One at a time, since an abandoned query may have millions of rows to come.
                await self.flush()
                status = result.status if (result := await self.next_result()) else None
            if status == COPY_IN:
                pgconn.put_copy_end(b"abandoned by the client")
            elif status in COPYING:
                while (size := pgconn.get_copy_data(1)[0]) >= 0:
                    if not size:
                        await self.read()
        self._results, self.unreplicated, self._interruptible = [], False, True

    async def interrupt(self) -> None:
        """Stop what is under way and leave the link idle. If this raises, close the link."""
        while self.busy:
            # An answer that is all but here needs no cancel.
            with trio.move_on_after(0.001 if self._interruptible else math.inf):
                await self.drain()
                return
            if self.broken:
                raise psycopg.OperationalError("the connection is closed")
            # A cancel stops one statement, and the server then goes on from the next Sync.
            drain_one = partial(self.drain, max(self._syncs - 1, 0))
            await cancel_until(self.pgconn.cancel_conn(), drain_one)

    def hang_up(self) -> None:
        """Make every further use fail, but keep the socket, on which `aclose` can still wait."""
        if self._hung_up:
            return
        self._hung_up = True
        if self.broken:
            close_socket(self._sock)
        else:
            self._last_cancel = self.pgconn.cancel_conn() if self.busy else None
            self._in_pipeline = bool(self.pgconn.pipeline_status)
            trio.lowlevel.notify_closing(self._sock)
        self.pgconn.notice_handler = self.on_notice = None
        self.pgconn.finish()

    async def aclose(self, timeout: float = math.inf) -> None:  # noqa: ASYNC109
        """Stop any statement, close, and wait until the backend is gone. Always closes."""
        try:
            self.hang_up()
            with trio.move_on_after(timeout), suppress(OSError, trio.ClosedResourceError):
                if self._sock.fileno() >= 0:
                    self._sock.shutdown(socket.SHUT_WR)  # libpq's goodbye may not have been sent.
                    await wait_for_backend_to_end(self._sock, self._last_cancel, self._in_pipeline)
        finally:
            self.close()

    def close(self) -> None:
        """Close at once. A running statement goes on until the server next writes to us."""
        self.hang_up()
        close_socket(self._sock)
        self._last_cancel = None
