"""For a driver that gpool may never have met: how it reads SQL, and what it can tell of itself."""

import re
from typing import Any

from ._sqlite_sql import is_sqlite
from ._sqltext import POSTGRES, SQLITE, Dialect, is_ending, mysql, pieces

_FLAGS = re.IGNORECASE | re.DOTALL | re.VERBOSE

_BEGINS = r"""BEGIN\s*+(?:
    $ | (?:TRAN|TRANSACTION|WORK|DEFERRED|IMMEDIATE|EXCLUSIVE|DISTRIBUTED|ISOLATION|READ)\b
    | (?:NOT\s++)?DEFERRABLE\b
)"""
_CONTROLS = re.compile(
    rf"\s*+(?:{_BEGINS}|(?:(?:START|PREPARE)\s++TRANSACTION|END|ABORT|XA\s++(?:START|BEGIN))\b)",
    _FLAGS,
)
_DEFINES_CODE = re.compile(
    r"""\s*+(?:CREATE|ALTER)\b(?:(?!\b(?:TABLE|VIEW|INDEX)\b)[^(]){0,200}?
    \b(?:PROC|PROCEDURE|FUNCTION|TRIGGER|EVENT|PACKAGE)\b""",
    _FLAGS,
)
# A BEGIN that is followed by anything else opens a block of procedural code.
_OPENS_A_BLOCK = re.compile(
    rf"\s*+(?!{_BEGINS})(?:(?:\w++\s*+:\s*+)?BEGIN|IF|WHILE|FOR|LOOP|REPEAT|CASE)\b", _FLAGS
)
_NESTING = re.compile(
    rf"\b(?:(?P<end>END\b(?:\s++(?:IF|LOOP|WHILE|REPEAT|FOR|CASE)\b)?)|(?!{_BEGINS})BEGIN\b|CASE\b)",
    _FLAGS,
)
_CLOSES_WHAT_WAS_NOT_COUNTED = re.compile(r"\s*+END\s++(?:IF|LOOP|WHILE|REPEAT|FOR)\b", _FLAGS)


def known_dialect(raw: Any) -> Dialect | None:
    packages = {kind.__module__.partition(".")[0].lstrip("_") for kind in type(raw).__mro__}
    if is_sqlite(raw):
        return SQLITE
    if packages & {"psycopg", "psycopg2", "pg8000", "duckdb"}:
        return POSTGRES
    if packages & {"pymysql", "MySQLdb", "mysql", "mariadb"}:
        return mysql("99.0.0")
    return None


def controls_transaction(sql: str, dialect: Dialect | None, *, in_ours: bool) -> bool:
    """Whether any statement of the SQL begins or ends a transaction.

    The body of a procedure or trigger that is being defined does not run, so it does not count.
    A block that does run may have a transaction of its own, unless it is inside ours.
    """
    depth, defining = 0, False
    for _, code in pieces(sql, dialect or POSTGRES):  # PostgreSQL reads nearest to the standard.
        if dialect is None and _DEFINES_CODE.match(code):
            break  # In SQL Server and Oracle, all the rest is its body.
        if depth or _OPENS_A_BLOCK.match(code) or _DEFINES_CODE.match(code):
            defining = defining if depth else _DEFINES_CODE.match(code) is not None
            if in_ours and not defining and is_ending(code):
                return True
            depth = max(depth + _change_in_depth(code), 0)
        elif _CLOSES_WHAT_WAS_NOT_COUNTED.match(code):
            continue
        elif is_ending(code) or _CONTROLS.match(code):
            return True
    return False


def _change_in_depth(code: str) -> int:
    return sum(
        -1 if word["end"] else 1
        for word in _NESTING.finditer(code)
        if not _CLOSES_WHAT_WAS_NOT_COUNTED.match(word[0])
    )


def has_transaction(raw: Any) -> bool | None:
    """Ask the driver whether its database has a transaction open. `None` if it cannot say."""
    for name in ("in_transaction", "transaction_in_progress"):  # sqlite3, MySQL's own, oracledb.
        if isinstance(answer := getattr(raw, name, None), bool):
            return answer
    if isinstance(status := getattr(getattr(raw, "info", None), "transaction_status", None), int):
        return status != 0  # psycopg, for which 0 is idle.
    if isinstance(flags := getattr(raw, "server_status", None), int):
        return bool(flags & 1)  # PyMySQL.
    return None
