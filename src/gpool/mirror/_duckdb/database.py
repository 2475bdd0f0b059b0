"""Opening a DuckDB database, and taking turns in it. All of this blocks, so it runs in a thread."""

import hashlib
import os
import re
import threading
from pathlib import Path

import duckdb

from ... import ConnectError, InvalidConfigError
from ..._util.redaction import holds_password
from .._table import OWN_SCHEMA
from .session import Session, explaining, quote

_NOT_A_PATH = re.compile(r"""[\w+]{2,}:|(['"]).*\1$|.*(?:\0|\?\w+=)""")
_LOCKED = re.compile(r"Could not set lock|used by another process|already open in")

Location = str | os.PathLike[str] | duckdb.DuckDBPyConnection


class Locked(Exception):
    """Another process has the file open."""


def check_location(database: object) -> str | duckdb.DuckDBPyConnection:
    """DuckDB makes a new, empty database of almost any name, so a slip is no error to it."""
    if int(duckdb.__version__.partition(".")[0]) < 2:
        raise ImportError('open_duckdb needs DuckDB 2.0, which gpool\'s "duckdb" extra installs')
    if isinstance(database, duckdb.DuckDBPyConnection):
        return database
    if not isinstance(database, str | os.PathLike):
        raise InvalidConfigError(
            f"open_duckdb takes a path or a DuckDB connection, not {type(database).__name__}"
        )
    name = os.fsdecode(database).strip()
    if not name or name.startswith(":memory:"):
        raise InvalidConfigError(
            "nothing could read a copy in the mirror's own memory: give open_duckdb a path, or "
            "a connection from duckdb.connect()"
        )
    if _NOT_A_PATH.match(name) or holds_password(name):
        raise InvalidConfigError(
            "open_duckdb takes a plain path, with no quotes, scheme or parameters. For anything "
            "else, give it a connection from duckdb.connect()"
        )
    return str(Path(name).expanduser().absolute())


class Database:
    def __init__(self, location: str | duckdb.DuckDBPyConnection) -> None:
        self._location = location
        self._root: duckdb.DuckDBPyConnection | None = None
        self._catalog = ""
        self._lock = threading.Lock()  # Several runs may share this, each in its own thread.

    def open(self) -> duckdb.DuckDBPyConnection:
        with self._lock:
            if self._root is None:
                self._root = self._connect()
            return self._root

    def _connect(self) -> duckdb.DuckDBPyConnection:
        given = self._location
        try:
            connection = duckdb.connect(given) if isinstance(given, str) else given
            [(self._catalog, is_read_only)] = connection.execute(
                "SELECT database_name, readonly FROM duckdb_databases() "
                "WHERE database_name = current_database()"
            ).fetchall()
        except duckdb.Error as error:
            if _LOCKED.search(str(error)):
                raise Locked(str(error)) from error
            raise ConnectError(f"cannot open the DuckDB database: {error}") from error
        if is_read_only:
            raise InvalidConfigError("the connection given to open_duckdb is read-only")
        return connection if isinstance(given, str) else connection.cursor()

    def close(self) -> None:
        with self._lock:
            if self._root is not None:
                self._root.close()

    def begin_turn(self, name: str) -> Session | None:
        """Return a session, unless another run has this name.

        The file's lock keeps other processes out. Within this one, a run marks its turn by
        attaching an empty database, which every connection sees and which no crash can leave.
        """
        root = self.open()
        with self._lock, explaining(f"keep the mirror's records in the schema {OWN_SCHEMA}"):
            try:
                root.execute(f"ATTACH ':memory:' AS {self._turn(name)}")
            except duckdb.Error as error:
                if "already exists" in str(error):
                    return None
                raise
            try:
                schema = f"{quote(self._catalog)}.{OWN_SCHEMA}"
                root.execute(
                    f"CREATE SCHEMA IF NOT EXISTS {schema}; CREATE TABLE IF NOT EXISTS "
                    f"{schema}.records (key VARCHAR PRIMARY KEY, value VARCHAR NOT NULL)"
                )
                return Session(root, self._catalog)
            except BaseException:
                root.execute(f"DETACH {self._turn(name)}")
                raise

    def end_turn(self, name: str, session: Session) -> None:
        session.close()
        with self._lock:
            assert self._root is not None
            self._root.execute(f"DETACH {self._turn(name)}")

    def _turn(self, name: str) -> str:
        digest = hashlib.sha256(f"{self._catalog}\0{name}".encode()).hexdigest()
        return f"gpool_turn_{digest[:16]}"
