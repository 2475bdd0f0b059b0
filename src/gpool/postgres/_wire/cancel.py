"""Stopping a statement on the server."""

import socket
from collections.abc import Awaitable, Callable
from contextlib import suppress

import psycopg
import trio
from psycopg.pq.abc import PGcancelConn

from ..._util.backoff import Backoff
from .polling import discard_input, handshake

# An idle backend exits within milliseconds; a longer silence is a dead link.
_GOODBYE_TIMEOUT = 1.0


async def cancel_until(request: PGcancelConn, ended: Callable[[], Awaitable[object]]) -> None:
    """Send `request` again and again until `ended()` returns. The caller sets the deadline.

    A request names a backend, not a statement, and one that overtakes its statement is
    ignored. Each is seen through to its end, so on return none can hit a later statement.
    After an exception one still can: the connection must not be used again.
    """
    patience = 0.05
    try:
        while True:
            request.start()
            if not await handshake(request, request.poll):
                raise psycopg.OperationalError(f"cannot cancel: {request.get_error_message()}")
            with trio.move_on_after(patience):
                await ended()
                return
            patience *= 2
            request.reset()
    except OSError as error:  # Out of file descriptors, most likely.
        raise psycopg.OperationalError(f"cannot cancel: {error}") from error
    finally:
        request.reset()  # Closes its socket, and lets the caller try again.


async def wait_for_backend_to_end(
    sock: socket.socket, request: PGcancelConn | None, in_pipeline: bool
) -> None:
    """Wait for a backend that has been told goodbye. `request` stops what it is still running."""
    ended = False

    async def progress() -> None:
        nonlocal ended
        while not (ended := await discard_input(sock)):
            if in_pipeline:  # A request stops one statement, so the next needs another at once.
                return

    if request is None:
        with trio.move_on_after(_GOODBYE_TIMEOUT):
            while not ended:
                await progress()
        return
    backoff = Backoff(0.05, 1)
    while not ended:
        with suppress(psycopg.OperationalError):
            await cancel_until(request, progress)
            continue
        # No request gets through, so the statement runs on. It may yet end by itself.
        with trio.move_on_after(backoff.next_pause()):
            await progress()
