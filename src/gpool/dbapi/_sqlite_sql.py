"""What gpool reads in SQLite's statements, and asks SQLite about them."""

import itertools
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any

from ._cursors import Answer
from ._sqltext import SQLITE, mask, pieces

_TRIGGER = re.compile(
    r"\s*+(?:EXPLAIN\s++(?:QUERY\s++PLAN\s++)?)?CREATE\s++(?:TEMP(?:ORARY)?\s++)?TRIGGER\b", re.I
)
_UPSERT = re.compile(r"\bDO\s++UPDATE\b", re.IGNORECASE)
_TARGET = re.compile(r"\bINTO\b\s*+((?:'++|[^\s'.(]++)(?:\s*+\.\s*+(?:'++|[^\s'.(]++))?)", re.I)

_question_numbers = itertools.count()


def is_sqlite(raw: object) -> bool:
    return "sqlite3" in sys.modules and isinstance(raw, sys.modules["sqlite3"].Connection)


def statements(script: str) -> Iterator[str]:
    """Split a script. A trigger has semicolons of its own, and ends at an END that follows one."""
    if ";" not in script and script.lstrip()[:1].isalpha():
        yield script
        return
    trigger_start = None
    for piece in pieces(script, SQLITE):
        if trigger_start is not None:
            if piece.code.strip().upper() == "END":
                yield script[trigger_start : piece.end]
                trigger_start = None
        elif _TRIGGER.match(piece.code):
            trigger_start = piece.start
        else:
            yield script[piece.start : piece.end]
    if trigger_start is not None:
        yield script[trigger_start:]  # SQLite says what is wrong with it.


def expect_rowid(command: Callable[[str], Answer], sql: str) -> Callable[[Any], int | None]:
    """Before an insert, return a function that gives its rowid from the cursor afterwards.

    The driver reports the connection's latest rowid, even if this statement has made none. A
    number that has changed is surely this statement's. One that has not may still be, since two
    tables can give the same number to their rows.
    """
    before = command("SELECT last_insert_rowid()").rows[0][0]

    def rowid(cursor: Any) -> int | None:
        is_new = cursor.lastrowid != before or _always_makes_a_rowid(command, sql)
        return cursor.lastrowid if is_new else None

    return rowid


def _always_makes_a_rowid(command: Callable[[str], Answer], sql: str) -> bool:
    code = mask(sql, SQLITE)
    if _UPSERT.search(code) or not (target := _TARGET.search(code)):
        return False
    # EXPLAIN takes no lock, so it cannot fail after the insert has committed. Nor does it notice
    # a changed schema, so the number keeps the driver from reusing an old answer.
    table = sql[target.start(1) : target.end(1)]
    try:
        command(f"EXPLAIN SELECT _rowid_, {next(_question_numbers)} FROM {table}")
    except sys.modules["sqlite3"].OperationalError:
        return False
    return True
