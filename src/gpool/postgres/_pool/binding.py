"""From SQL and Python arguments to what libpq sends."""

import datetime
import decimal
import uuid
from collections.abc import Sequence
from typing import Any

import psycopg
from psycopg import abc
from psycopg.abc import Transformer
from psycopg.adapt import PyFormat

from .._wire.link import check
from . import containers
from .cache import Statement
from .loading import column_names
from .session import Session

Values = list[abc.Buffer | None]

_AUTO = [PyFormat.AUTO] * 256
SCALARS = frozenset(
    {int, str, float, bool, bytes, type(None), decimal.Decimal, uuid.UUID}
    | {datetime.datetime, datetime.date}
)


def dump(
    transformer: Transformer, args: Sequence[Any]
) -> tuple[Values, tuple[int, ...], Any, Sequence[int]]:
    """Return values, types, formats, and the positions left for `fill_in`, which are untyped."""
    deferred: Sequence[int] = ()
    if not SCALARS.issuperset(map(type, args)):
        deferred = [at for at, arg in enumerate(args) if isinstance(arg, list | dict)]
        args = [None if isinstance(arg, list | dict) else arg for arg in args]
    auto = _AUTO if len(args) <= 256 else [PyFormat.AUTO] * len(args)
    try:
        values = transformer.dump_sequence(args, auto)
    except psycopg.ProgrammingError as error:  # It names a placeholder that gpool does not have.
        error.args = (str(error).partition(" using placeholder")[0],)
        error.add_note("Convert the value, or register a dumper on conn.adapters in after_connect.")
        raise
    return values, transformer.types, transformer.formats, deferred  # type: ignore[return-value]


def is_understood(session: Session, statement: Statement, deferred: Sequence[int]) -> bool:
    types = statement.parameter_types
    return types is not None and all(types[at] in session.expectations for at in deferred)


async def understand(session: Session, statement: Statement, deferred: Sequence[int]) -> None:
    """Prepare a named statement, and learn the types that `fill_in` will need."""
    types = statement.parameter_types
    if types is None:
        types = await _describe(session, statement)
    await containers.learn(session, (types[at] for at in deferred))


def fill_in(
    session: Session,
    statement: Statement,
    args: Sequence[Any],
    values: Values,
    deferred: Sequence[int],
) -> None:
    transformer, types = session.converter.transformer(), statement.parameter_types or ()
    for at in deferred:
        values[at] = containers.dump(transformer, args[at], session.expectations.get(types[at]))


async def _describe(session: Session, statement: Statement) -> tuple[int, ...]:
    pgconn, cache = session.pgconn, session.statements
    try:
        pgconn.enter_pipeline_mode()  # One round trip, and one Sync for a pooler's sake.
        while cache.to_close:
            pgconn.send_close_prepared(cache.to_close.pop())
        pgconn.send_prepare(statement.name, statement.text, statement.key[1])
        pgconn.send_describe_prepared(statement.name)
        session.link.sync()
        description = check(await session.link.collect())[-1]
    except BaseException:
        cache.forget(statement)  # It may or may not exist now, so its name is spent.
        raise
    if statement.name:
        statement.column_names = column_names(description)
        statement.column_types = tuple(map(description.ftype, range(description.nfields)))
    statement.parameter_types = tuple(map(description.param_type, range(description.nparams)))
    return statement.parameter_types


async def send_unnamed(session: Session, sql: str, args: Sequence[Any]) -> Statement:
    """Send a statement for text results, and leave them to be read."""
    values, types, formats, deferred = dump(session.converter.transformer(), args)
    statement = session.statements.get((sql, types), prepare=False)
    if deferred:
        await understand(session, statement, deferred)
        fill_in(session, statement, args, values, deferred)
    session.listened |= statement.listens
    send(session, statement, values, formats, deferred)
    return statement


def send(
    session: Session, statement: Statement, values: Values, formats: Any, deferred: Sequence[int]
) -> None:
    if statement.name:
        session.pgconn.send_query_prepared(statement.name, values, formats, statement.binary)
    else:
        types = declared_types(statement, deferred)
        session.pgconn.send_query_params(statement.text, values, types, formats)


def declared_types(statement: Statement, deferred: Sequence[int]) -> Sequence[int]:
    """A list or dict names the type that it was made for, so a changed column gives an error."""
    types = list(statement.key[1])
    if described := statement.parameter_types:
        for at in deferred:
            types[at] = described[at]
    return types
