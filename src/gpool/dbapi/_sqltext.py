"""The little that is read from a statement's text."""

import re

# MySQL runs what is inside `/*! ... */`, so only the opening of such a comment is skipped.
GAP = r"(?:\s|/\*M?!\d*|/\*.*?\*/|(?:--|#)[^\n]*)"

_FIRST_WORD = re.compile(rf"(?:{GAP}|[(;\ufeff])*+([A-Za-z]*)", re.DOTALL)
_WHOLE_ROLLBACK = re.compile(rf"{GAP}*+ROLLBACK(\s+(WORK|TRANSACTION))?[\s;]*", re.I | re.DOTALL)
_RETURNING = re.compile(r"\bRETURNING\b", re.IGNORECASE)

QUERIES = frozenset({"SELECT", "WITH", "VALUES", "TABLE"})
WRITES = frozenset({"INSERT", "UPDATE", "DELETE", "REPLACE", "MERGE"})


def first_word(sql: str) -> str:
    """Return the statement's first keyword in capitals, or `""` if it has none."""
    match = _FIRST_WORD.match(sql)
    return match[1].upper() if match else ""


def only_reads(word: str, sql: str) -> bool:
    """Whether a statement that gives rows can be left half-read. A WITH may lead to a write."""
    return word in QUERIES and not (word == "WITH" and _RETURNING.search(sql))


def is_whole_rollback(sql: str) -> bool:
    return _WHOLE_ROLLBACK.fullmatch(sql) is not None
