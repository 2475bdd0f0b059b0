"""Running one statement."""

from collections.abc import Sequence
from typing import Any

import psycopg
from psycopg.abc import Transformer
from psycopg.pq import ExecStatus
from psycopg.pq.abc import PGresult

from ..._rows import Result
from .._wire.link import COPYING, FATAL_ERROR, server_error
from . import binding, loading
from .cache import Statement
from .session import Session

SUCCEEDED = frozenset(
    map(int, (ExecStatus.TUPLES_OK, ExecStatus.COMMAND_OK, ExecStatus.EMPTY_QUERY))
)
_POOLER_HINT = (
    "Behind PgBouncer or another pooler in transaction mode, open the pool with "
    "statement_cache_capacity=0."
)


async def run_script(session: Session, sql: str) -> Result:
    result = await session.run_script(session.encode(sql))
    if result.status in COPYING:
        raise failure(session, None, result)
    return loading.summary(session.converter.transformer(), result, None)


def send_early(sql: str, args: Sequence[Any], session: Session) -> None:
    """Send a waiting caller's statement in the step that hands it the connection.

    The answer is usually there when the caller wakes, which saves it a second wait. All but a
    prepared statement with plain arguments is left to `run`, in the caller's own task.
    """
    try:
        if binding.SCALARS.issuperset(map(type, args)):
            transformer = session.converter.transformer()
            values, types, formats, _ = binding.dump(transformer, args)
            statement = session.statements.get((sql, types), True)
            if statement.planned_for is transformer and not statement.listens:
                session.pgconn.send_query_prepared(
                    statement.name, values, formats, statement.binary
                )
                session.sent_early = statement
    except Exception:  # Nothing was sent. `run` will meet the same error, and raise it.
        return


async def run(
    session: Session, sql: str, args: Sequence[Any], prepare: bool, load: loading.Load, into: Any
) -> Any:
    may_retry, link = True, session.link
    transformer: Any
    while True:
        if (statement := session.sent_early) is not None:
            session.sent_early, transformer = None, statement.planned_for
            result = (await link.collect(look_first=True))[-1]
        else:
            transformer = session.converter.transformer()
            values, types, formats, deferred = binding.dump(transformer, args)
            statement = session.statements.get((sql, types), prepare)
            unplanned = statement.planned_for is not transformer and statement.name
            if deferred or unplanned:  # An error in describing it must fail the transaction.
                await session.begin_if_owed()
            if deferred:
                await binding.understand(session, statement, deferred)
                binding.fill_in(session, statement, args, values, deferred)
            if unplanned:
                await _plan(session, statement, transformer)
            if statement.listens:
                session.listened = True
            if begins := session.begin_owed:
                session.begin_owed = False
                session.pgconn.enter_pipeline_mode()
                session.pgconn.send_query_params(b"BEGIN", None)
            binding.send(session, statement, values, formats, deferred)
            if begins:
                link.sync()
            results = await link.collect()
            result = results[0] if results[0].status == FATAL_ERROR else results[-1]
        if result.status in SUCCEEDED:
            return load(transformer, result, statement.column_names, into)
        error = failure(session, statement, result)
        if not (may_retry and _is_stale(statement, error)) or session.in_transaction:
            raise error
        may_retry = False


async def _plan(session: Session, statement: Statement, transformer: Transformer) -> None:
    await binding.understand(session, statement, ())
    statement.binary = loading.suits_binary(transformer.adapters, statement.column_types)
    statement.planned_for = transformer


def failure(session: Session, statement: Statement | None, result: PGresult) -> psycopg.Error:
    """Return the exception for a result, and forget whatever may have caused it."""
    if result.status in COPYING:
        return psycopg.ProgrammingError("for COPY, use copy_from, copy_in or copy_out")
    error = server_error(result)
    if statement is None:
        return error
    if _is_stale(statement, error):
        session.statements.clear_everywhere()
        if error.sqlstate == "26000":
            error.args = (f"{error}\n{_POOLER_HINT}",)
    elif error.sqlstate == "XX000":  # As when a described type has been dropped.
        session.statements.clear_everywhere()
    elif (error.sqlstate or "").startswith(("22", "42")):
        session.statements.forget(statement)  # Its inferred types may be those of an old schema.
    return error


def _is_stale(statement: Statement, error: psycopg.Error) -> bool:
    """Whether the server refused our prepared statement, and so ran none of it."""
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
        # With a context it came from inside a function, so something has run. An EXECUTE
        # of the user's own statement fails again, harmlessly.
        and error.diag.context is None
    )
