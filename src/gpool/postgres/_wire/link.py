"""One open libpq connection.

Invariants:

- One task drives a link at a time. Only `close`, `aclose` and `wake` may come from another.
- A wait can be cancelled without losing anything: what was read stays in libpq or in
  `_results`, so `collect` can be called again and `interrupt` can take over.
- Every failure of the link itself is a `psycopg.OperationalError`, except in `readable`.
"""

import math
import os
import socket
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial

import psycopg
import trio
from psycopg import pq
from psycopg.pq.abc import PGconn, PGresult
from trio.lowlevel import checkpoint, wait_readable, wait_writable

from ..._nursery import open_background
from .cancel import cancel_until
from .polling import close_socket, duplicate, wait_for_hang_up
from .undocumented import error_from_result

# As plain ints, because looking up an enum member shows in a profile.
BAD = int(pq.ConnStatus.BAD)
IDLE = int(pq.TransactionStatus.IDLE)
ACTIVE = int(pq.TransactionStatus.ACTIVE)
FATAL_ERROR = int(pq.ExecStatus.FATAL_ERROR)
PIPELINE_SYNC = int(pq.ExecStatus.PIPELINE_SYNC)
COPY_IN = int(pq.ExecStatus.COPY_IN)
COPY_OUT = int(pq.ExecStatus.COPY_OUT)
COPYING = frozenset({COPY_IN, COPY_OUT, int(pq.ExecStatus.COPY_BOTH)})

_CRASH = ("57P01", "57P02")

# An idle backend exits within milliseconds; a longer silence is a dead link.
_GOODBYE_TIMEOUT = 1.0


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
        self._sock: socket.socket | None = duplicate(pgconn.socket)
        self._fd = self._sock.fileno()
        self._owner = os.getpid()
        self._results: list[PGresult] = []
        self._sync_sent = False
        self._terminated = False
        self._heard = False
        self._luck = 0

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
        self.pgconn.consume_input()

    def readable(self) -> Awaitable[None]:
        """Wait for input and leave it unread. `close` and `wake` raise `ClosedResourceError`."""
        if self._sock is None:
            raise trio.ClosedResourceError
        return wait_readable(self._fd)  # noqa: ASYNC105 - spares each wake-up a frame

    def wake(self) -> None:
        """End a wait in `readable`, for less than a cancel scope around each one would cost."""
        if self._sock is not None:
            # To trio this is a close, and then a new socket with the same number.
            trio.lowlevel.notify_closing(self._fd)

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
                if self._sock is not None:
                    await wait_readable(self._fd)
            writing.cancel()

        async with open_background() as background:
            with trio.CancelScope() as writing, suppress(trio.ClosedResourceError):
                background.start_soon(watch_input)
                await wait_writable(self._fd)

    def sync(self) -> None:
        """End the pipeline, which commits whatever is outside an explicit transaction."""
        self.pgconn.pipeline_sync()
        self._sync_sent = True

    async def next_result(self) -> PGresult | None:
        """Return the next result, or `None` after a statement's last. May not checkpoint."""
        while self.pgconn.is_busy():
            await self.read()
        return self.pgconn.get_result()

    async def collect(self, look_first: bool = False) -> list[PGresult]:
        """Return all results, errors too, up to the end of what was sent or the start of a COPY.

        With `look_first` it takes what has come before it waits, and so may not checkpoint.
        """
        pgconn, results = self.pgconn, self._results
        try:
            if pgconn.flush():
                await self.flush()
            if look_first:
                pgconn.consume_input()
            elif self._luck > 0:
                # In a busy loop the answer is often here after one turn, which costs less than
                # a wait on the socket. Where it is not, this is tried only now and then.
                await checkpoint()
                pgconn.consume_input()
                self._luck = self._luck - 12 if pgconn.is_busy() else 24
            else:
                self._luck += 1
            while True:
                while pgconn.is_busy():
                    await self.read()
                if (result := pgconn.get_result()) is None:
                    if not self._sync_sent:
                        break
                    if pgconn.status == BAD:
                        raise psycopg.OperationalError("the connection is closed")
                elif (status := result.status) == PIPELINE_SYNC:
                    self._sync_sent = False
                    pgconn.exit_pipeline_mode()
                    break
                else:
                    results.append(result)
                    if status in COPYING:
                        break
        except psycopg.OperationalError:
            self.close()
            check(results)  # The server's last words say more than "connection closed".
            raise
        self._results = []
        return results

    async def execute(self, sql: bytes) -> list[PGresult]:
        """Run a script as a simple query, and raise its error if it has one."""
        self.pgconn.send_query(sql)
        return check(await self.collect())

    async def drain(self) -> None:
        """Discard the rest of what is under way, failing an unfinished COPY FROM."""
        pgconn = self.pgconn
        if pgconn.pipeline_status and not self._sync_sent:
            self.sync()
        while self.busy:
            if pgconn.pipeline_status:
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
        self._results = []

    async def interrupt(self) -> None:
        """Stop what is under way and leave the link idle. If this raises, close the link."""
        with trio.move_on_after(0.001):  # An answer that is all but here needs no cancel.
            await self.drain()
            return
        await cancel_until(self.pgconn.cancel_conn(), self.drain)

    async def aclose(self, timeout: float = math.inf) -> None:  # noqa: ASYNC109
        """Stop any statement, close, and wait until the backend is gone. Always closes."""
        sock = None
        try:
            with trio.move_on_after(timeout) as scope, suppress(psycopg.Error, OSError):
                if self.broken or self._sock is None:
                    return
                sock = duplicate(self._fd)
                if self.busy:
                    await cancel_until(self.pgconn.cancel_conn(), partial(self._hang_up, sock))
                else:
                    scope.deadline = min(scope.deadline, trio.current_time() + _GOODBYE_TIMEOUT)
                    await self._hang_up(sock)
        finally:
            self.close()
            if sock is not None:
                close_socket(sock)

    async def _hang_up(self, sock: socket.socket) -> None:
        self.close()
        with suppress(OSError):
            sock.shutdown(socket.SHUT_WR)  # libpq's own goodbye may not have fitted the buffer.
        await wait_for_hang_up(sock)

    def close(self) -> None:
        """Close at once. A running statement goes on until the server next writes to us."""
        # In a forked child, libpq's goodbye would end the parent's session.
        if self._sock is not None and os.getpid() == self._owner:
            close_socket(self._sock)
            self._sock = None
            self.pgconn.notice_handler = self.on_notice = None
            self.pgconn.finish()
