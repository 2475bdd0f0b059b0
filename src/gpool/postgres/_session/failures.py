"""Turning a failed result into an exception that says what to do."""

from weakref import WeakSet

import psycopg
from psycopg.pq import ExecStatus
from psycopg.pq.abc import PGresult

from .._wire.link import COPYING, server_error
from .cache import StatementCache
from .statement import Statement

SUCCEEDED = frozenset(
    map(int, (ExecStatus.TUPLES_OK, ExecStatus.COMMAND_OK, ExecStatus.EMPTY_QUERY))
)

_POOLER_HINT = (
    "Behind PgBouncer or another pooler in transaction mode, open the pool with "
    "statement_cache_capacity=0."
)
_CAST_HINT = (
    "None, a str, a list and a dict take their type from the SQL. Put a cast on the parameter "
    "where it first appears, as in `$1::int IS NULL OR id = $1`."
)

_stale: WeakSet[psycopg.Error] = WeakSet()


def was_stale(error: psycopg.Error) -> bool:
    """Whether the server refused an out-of-date statement of ours, and so ran none of it."""
    return error in _stale


def failure(cache: StatementCache, statement: Statement | None, result: PGresult) -> psycopg.Error:
    """Return the exception for a result, and forget whatever may have caused it."""
    if result.status in COPYING:
        return psycopg.ProgrammingError("for COPY, use copy_from, copy_in or copy_out")
    error = server_error(result)
    if statement is None:
        return error
    if _is_stale(statement, error):
        _stale.add(error)
        cache.clear_everywhere()
        if error.sqlstate == "26000":
            error.args = (f"{error}\n{_POOLER_HINT}",)
    elif error.sqlstate == "XX000":  # As when a described type has been dropped.
        cache.clear_everywhere()
    elif (error.sqlstate or "").startswith(("22", "42")):
        cache.forget(statement)  # Its inferred types may be those of an old schema.
        if error.sqlstate in ("42P08", "42P18") and 0 in statement.types:
            error.args = (f"{error}\n{_CAST_HINT}",)
    return error


def _is_stale(statement: Statement, error: psycopg.Error) -> bool:
    if error.sqlstate == "XX000":  # A parameter's type is gone, and binding comes before running.
        oid = (error.diag.message_primary or "").rpartition(" ")[2]
        return oid in map(str, statement.parameter_types or ())
    if not statement.name:
        return False
    if error.sqlstate == "26000":
        return statement.name.decode() in (error.diag.message_primary or "")
    return (
        error.sqlstate == "0A000"
        and error.diag.source_function == "RevalidateCachedQuery"
        and error.diag.context is None  # With one, it came from a function that had begun to run.
    )
