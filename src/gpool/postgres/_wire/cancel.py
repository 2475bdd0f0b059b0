"""Stopping a statement on the server."""

from collections.abc import Awaitable, Callable

import psycopg
import trio
from psycopg.pq.abc import PGcancelConn

from .polling import handshake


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
