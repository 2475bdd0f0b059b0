"""gpool's own errors. What the server rejects is raised as the driver's classes."""

import trio


class Error(Exception):
    """The base of every error that gpool defines."""


class InvalidConfigError(Error, ValueError):
    """An option, a connection string or a name is malformed. Nothing was sent."""


class ConnectError(Error):
    """No connection could be made. The message gives each attempt's reason.

    From PostgreSQL it is also a `psycopg.OperationalError`.
    """


class PoolClosedError(Error, trio.ClosedResourceError):
    """The pool is closed."""


class ConnectionReleasedError(Error, trio.ClosedResourceError):
    """The connection has gone back to its pool."""


class TransactionClosedError(Error, trio.ClosedResourceError):
    """The transaction has been committed or rolled back."""


class RowsClosedError(Error, trio.ClosedResourceError):
    """The block that streamed these results has ended."""


class PoolTimeoutError(Error, TimeoutError):
    """No connection came within `acquire_timeout`."""


class TooManyWaitersError(Error):
    """`max_waiting` callers are waiting already."""


class PoolDeadlockError(Error):
    """Every connection is held by a task that is waiting for another one."""


class TransactionAbortedError(Error):
    """An earlier failure or cancellation doomed the transaction. None of it is committed."""


class CommitUnknownError(Error):
    """A commit was sent and no answer came, so it may or may not have taken effect."""


class NotRegisteredError(Error, KeyError):
    """The engine has no member of that name."""

    # KeyError would print the message's repr.
    __str__ = Exception.__str__


class VendorNotRegisteredError(Error, LookupError):
    """No vendor of that name has registered itself."""


class LeaseWarning(UserWarning):
    """A connection has been held for longer than `leak_threshold`."""
