"""The little that is read from a statement's text."""

import re

# MySQL runs what is inside `/*! ... */`, so only the opening of such a comment is skipped.
GAP = r"(?:\s|/\*M?!\d*|/\*.*?\*/|(?:--|#)[^\n]*)"

_FIRST_WORD = re.compile(rf"(?:{GAP}|[(;\ufeff])*+([A-Za-z]*)", re.DOTALL)
_WHOLE_ROLLBACK = re.compile(rf"{GAP}*+ROLLBACK(\s+(WORK|TRANSACTION))?[\s;]*", re.I | re.DOTALL)

QUERIES = frozenset({"SELECT", "WITH", "VALUES", "TABLE"})
WRITES = frozenset({"INSERT", "UPDATE", "DELETE", "REPLACE", "MERGE"})


def first_word(sql: str) -> str:
    """Return the statement's first keyword in capitals, or `""` if it has none."""
    match = _FIRST_WORD.match(sql)
    return match[1].upper() if match else ""


def is_whole_rollback(sql: str) -> bool:
    return _WHOLE_ROLLBACK.fullmatch(sql) is not None
