"""The dialect: SQLAlchemy's own for psycopg, whose values gpool shares, on a `Lease`."""

from functools import partial
from typing import Any, NoReturn

import psycopg
from psycopg.adapt import AdaptersMap
from psycopg.pq import Format
from psycopg.types.json import set_json_loads
from psycopg.types.string import TextLoader
from sqlalchemy import exc
from sqlalchemy.dialects.postgresql.base import PGDialect, PGExecutionContext
from sqlalchemy.dialects.postgresql.psycopg import PGDialect_psycopg
from sqlalchemy.sql.expression import (
    ReleaseSavepointClause,
    RollbackToSavepointClause,
    SavepointClause,
)

from . import _errors
from ._dbapi import Cursor, Lease, StreamingCursor
from ._types import COLSPECS

_SAVEPOINT_CLAUSES = (SavepointClause, ReleaseSavepointClause, RollbackToSavepointClause)
_REPLACEABLE_LOADERS = [
    (psycopg.postgres.types[name].oid, format)
    for name in ("json", "jsonb", "inet", "cidr")
    for format in Format
]


class _ExecutionContext(PGExecutionContext):
    def create_server_side_cursor(self) -> Any:
        lease: Any = self._dbapi_connection.dbapi_connection
        return StreamingCursor(lease)


class GpoolDialect(PGDialect_psycopg):
    driver = "gpool"
    is_async = True
    has_terminate = True
    supports_statement_cache = True
    supports_native_json_serialization = False
    _native_inet_types = None  # The first releases of 2.0 lack this option.
    execution_ctx_cls = _ExecutionContext  # type: ignore[assignment]
    colspecs = {**PGDialect_psycopg.colspecs, **COLSPECS}  # noqa: RUF012

    def __init__(self, **options: Any) -> None:
        options.update(paramstyle="numeric_dollar", use_native_hstore=False)
        super().__init__(**options)  # type: ignore[no-untyped-call]

    @classmethod
    def import_dbapi(cls) -> Any:
        return psycopg  # For its error classes, which gpool raises.

    @classmethod
    def get_async_dialect_cls(cls, url: object) -> type["GpoolDialect"]:
        return cls

    def connect(self, *args: object, **options: object) -> NoReturn:
        raise exc.ArgumentError("make this engine with gpool.sqlalchemy.create_async_engine(pool)")

    def on_connect(self) -> Any:
        if self._json_deserializer or self._native_inet_types is False:
            return self._replace_loaders
        return None

    def _replace_loaders(self, lease: Lease) -> None:
        """Apply the engine's options for this lease only, since others share the connection."""
        adapters = lease.conn.adapters
        before = [(oid, adapters.get_loader(oid, format)) for oid, format in _REPLACEABLE_LOADERS]
        lease.on_close = partial(_restore_loaders, adapters, before)
        if self._json_deserializer:
            set_json_loads(self._json_deserializer, lease.conn)  # type: ignore[arg-type]
        if self._native_inet_types is False:
            adapters.register_loader("inet", TextLoader)
            adapters.register_loader("cidr", TextLoader)

    def get_driver_connection(self, connection: Any) -> Any:
        return connection.conn

    def do_terminate(self, dbapi_connection: Any) -> None:
        dbapi_connection.terminate()

    def is_disconnect(self, e: Exception, connection: object, cursor: object) -> bool:
        return isinstance(e, psycopg.Error) and _errors.is_disconnect(e)

    def do_execute(self, cursor: Any, statement: str, parameters: Any, context: Any = None) -> None:
        clause = context and context.invoked_statement
        if not (isinstance(clause, _SAVEPOINT_CLAUSES) and _run_savepoint(cursor, clause)):
            cursor.execute(statement, parameters)

    def do_execute_no_params(self, cursor: Any, statement: str, context: Any = None) -> None:
        self.do_execute(cursor, statement, (), context)

    def get_isolation_level(self, dbapi_connection: Any) -> Any:
        was_in_transaction = dbapi_connection.transactions.any_open
        try:
            return PGDialect.get_isolation_level(self, dbapi_connection)  # type: ignore[no-untyped-call]
        finally:
            if not was_in_transaction:
                dbapi_connection.rollback()

    def set_isolation_level(self, dbapi_connection: Any, level: str) -> None:
        transactions = dbapi_connection.transactions
        transactions.check_not_open("isolation_level")
        transactions.autocommit = level == "AUTOCOMMIT"
        transactions.isolation = None if level == "AUTOCOMMIT" else level

    def reset_isolation_level(self, dbapi_conn: Any) -> None:
        dbapi_conn.rollback()  # An error here would keep the lease from being returned.
        super().reset_isolation_level(dbapi_conn)  # type: ignore[no-untyped-call,unused-ignore]

    def set_readonly(self, connection: Any, value: bool) -> None:
        if value:  # It is set to false at a checkin, which must not fail.
            connection.transactions.check_not_open("postgresql_readonly")
        connection.transactions.read_only = value

    def get_readonly(self, connection: Any) -> Any:
        return connection.transactions.read_only

    def set_deferrable(self, connection: Any, value: bool) -> None:
        if value:
            connection.transactions.check_not_open("postgresql_deferrable")
        connection.transactions.deferrable = value

    def get_deferrable(self, connection: Any) -> Any:
        return connection.transactions.deferrable

    def do_begin_twophase(self, connection: object, xid: object) -> NoReturn:
        raise psycopg.NotSupportedError("gpool does not do two-phase commit")

    def do_recover_twophase(self, connection: object) -> NoReturn:
        self.do_begin_twophase(connection, None)


def _run_savepoint(cursor: Cursor, clause: Any) -> bool:
    """Make a savepoint one of gpool's, so that a cancellation inside it fails no more than it.

    Return false for a mistake, which is then sent as it is for the server to explain.
    """
    lease, name = cursor.connection, clause.ident
    if lease.autocommit:
        return False
    if isinstance(clause, SavepointClause):
        lease.savepoint(name)
    elif not lease.transactions.has_savepoint(name):
        return False
    elif isinstance(clause, ReleaseSavepointClause):
        lease.commit(name)
    else:
        lease.rollback(name)
    return True


def _restore_loaders(adapters: AdaptersMap, loaders: list[tuple[int, Any]]) -> None:
    for oid, loader in loaders:
        adapters.register_loader(oid, loader)
