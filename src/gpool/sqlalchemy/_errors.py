"""What an error means to SQLAlchemy.

The server's errors are psycopg's, which SQLAlchemy wraps by itself. Of gpool's own, those with a
counterpart in SQLAlchemy become both, so handlers written for either keep working.
`CommitUnknownError` stays as it is: any `DBAPIError` would be taken for a failure, and retried.
"""

import psycopg
import trio
from sqlalchemy import exc
from sqlalchemy.engine import ExceptionContext

import gpool


class PoolTimeoutError(exc.TimeoutError, gpool.PoolTimeoutError):
    pass


class TransactionAbortedError(exc.PendingRollbackError, gpool.TransactionAbortedError):
    pass


class TransactionClosedError(exc.InvalidRequestError, gpool.TransactionClosedError):
    pass


_COUNTERPARTS: dict[type[BaseException], type[Exception]] = {
    gpool.TransactionAbortedError: TransactionAbortedError,
    gpool.TransactionClosedError: TransactionClosedError,
}
_LEASE_IS_GONE = (gpool.CommitUnknownError, gpool.ConnectionReleasedError, gpool.PoolClosedError)


def is_disconnect(error: psycopg.Error) -> bool:
    if severity := error.diag.severity_nonlocalized:
        return severity != "ERROR"
    return isinstance(error, psycopg.OperationalError)  # It came from libpq, not from the server.


def handle_error(context: ExceptionContext) -> Exception | None:
    """The engine's `handle_error` listener. It returns the error to raise instead, if any."""
    error = context.original_exception
    context.invalidate_pool_on_disconnect = False  # gpool checks the other connections.
    if isinstance(error, trio.Cancelled):
        # SQLAlchemy would close the connection. gpool stops the statement and keeps it.
        context.is_disconnect = False
    elif context.connection is not None and context.connection.closed:
        context.is_disconnect = False  # Another task has closed it, so nothing is left to do.
    elif isinstance(error, _LEASE_IS_GONE):
        context.is_disconnect = True
    counterpart = _COUNTERPARTS.get(type(error))
    return None if counterpart is None else counterpart(str(error))
