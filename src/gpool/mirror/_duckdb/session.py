"""One connection to DuckDB, and its transaction. All of this blocks, so it runs in a thread."""

import string
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import duckdb

from .._errors import Conflict, MirrorError
from .._table import Table

_LOWER_CASE = str.maketrans(string.ascii_uppercase, string.ascii_lowercase)


def quote(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def fold(name: str) -> str:
    """DuckDB takes two names for one if this makes them equal."""
    return name.translate(_LOWER_CASE)


def spare_name() -> str:
    return f"gpool_{uuid.uuid4().hex}"


class Stopped(Exception):
    """The run has ended, so its last call goes no further. Nobody is waiting for this error."""


class Session:
    def __init__(self, root: duckdb.DuckDBPyConnection, catalog: str) -> None:
        self.catalog = catalog
        self._connection = root.cursor()  # In DuckDB, a cursor is a further connection.
        self._in_transaction = self._stopping = False
        # Dates are read and printed as the source prints them, whatever this machine's locale.
        self._connection.execute(
            f"USE {quote(catalog)}; SET SESSION TimeZone = 'UTC'; SET SESSION Calendar = gregorian;"
            "SET SESSION enable_progress_bar = false"
        )

    def name(self, table: Table) -> str:
        """Without the catalog, a schema that has the file's name would be ambiguous."""
        return ".".join(map(quote, [self.catalog, table.schema, table.name]))

    def _execute(self, sql: str, args: tuple[object, ...]) -> duckdb.DuckDBPyConnection:
        if self._stopping:
            raise Stopped
        if not self._in_transaction:
            self._connection.begin()
            self._in_transaction = True
        return self._connection.execute(sql, args)

    def fetch(self, sql: str, *args: object) -> list[tuple[Any, ...]]:
        return self._execute(sql, args).fetchall()

    def execute(self, sql: str, *args: object) -> int:
        """Return the number of rows that the statement wrote."""
        rows = self.fetch(sql, *args)
        return int(rows[0][0]) if rows else 0

    def types_of(self, table: Table) -> dict[str, str]:
        """Return each column's type. This is far quicker than asking the catalog."""
        found = self._execute(f"FROM {self.name(table)} LIMIT 0", ()).description or ()
        return {name: str(kind) for name, kind, *_ in found}

    def commit(self) -> None:
        if self._in_transaction:
            self._in_transaction = False
            self._connection.commit()

    def rollback(self) -> None:
        if self._in_transaction:
            self._in_transaction = False
            self._connection.rollback()

    def stop(self) -> None:
        """Stop the running statement, and refuse any more. This may be called in any thread."""
        self._stopping = True
        with suppress(duckdb.ConnectionException):
            self._connection.interrupt()

    def close(self) -> None:
        self._connection.close()


@contextmanager
def explaining(what: str) -> Iterator[None]:
    """Turn DuckDB's refusal of `what` into an error with a remedy."""
    try:
        yield
    except duckdb.Error as error:
        told = str(error).partition("\n\nLINE ")[0].rstrip(". \n")
        is_conflict = "conflict" in told.lower() or "another transaction" in told
        if isinstance(error, duckdb.TransactionException) and is_conflict:
            raise Conflict(f"cannot {what} yet: {told}") from error
        if isinstance(error, duckdb.OutOfMemoryException) or "memory_limit" in told:
            remedy = "Give open_duckdb a connection with a higher memory_limit"
        elif isinstance(error, duckdb.IOException | duckdb.FatalException):
            remedy = "Check the room on its disk, open it again"
        elif isinstance(error, duckdb.ConnectionException):
            remedy = "Keep the connection open for as long as the target is"
        else:
            remedy = "Change or drop the object in the target that is in the way"
        raise MirrorError(f"cannot {what}: {told}. {remedy}, and run the mirror again") from error
