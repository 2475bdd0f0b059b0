"""What a MySQL statement or script would do to its transaction and its connection. No I/O."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from ._sqltext import QUERIES, WRITES, Dialect, first_word, is_ending, pieces

_FLAGS = re.IGNORECASE | re.DOTALL | re.VERBOSE

_SETTINGS_FOR_ONE_STATEMENT = re.compile(r"\s*+SET\s++STATEMENT\b.*?\bFOR\b", _FLAGS)
# MariaDB runs blocks outside procedures too. These lead up to the first statement in one.
_OPENS_A_BLOCK = re.compile(
    r"""\s*+(?:
        \w++\s*+:(?!=) | BEGIN\b(?!\s*+(?:WORK\s*+)?$)(?:\s++NOT\s++ATOMIC\b)?
        | (?:IF|ELSEIF|CASE|WHEN)\b.*?\bTHEN\b | (?:WHILE|FOR)\b.*?\bDO\b | (?:ELSE|LOOP|REPEAT)\b
    )""",
    _FLAGS,
)
_COMMITS_FIRST = re.compile(
    r"""\s*+(
        ALTER | RENAME | TRUNCATE | GRANT | REVOKE | LOCK | START | STOP | CHANGE | FLUSH | BACKUP
        | OPTIMIZE | REPAIR | CHECK | (?:UN)?INSTALL | IMPORT | (?:CACHE|LOAD)\s++INDEX | BEGIN
        | RESET(?!\s++PERSIST\b) | SET\s++(?:PASSWORD|DEFAULT\s++ROLE)
        | ANALYZE(?=\s++(?:(?:LOCAL|NO_WRITE_TO_BINLOG)\s++)?TABLES?\b)
        | CREATE(?!\s++(?:OR\s++REPLACE\s++)?TEMPORARY\s++TABLE\b)
        | DROP(?!\s++(?:TEMPORARY|PREPARE)\b)
        | (?:COMMIT|ROLLBACK)(?:\s++WORK)?\s++AND\s++CHAIN
    )\b""",
    _FLAGS,
)
_IMMEDIATE = re.compile(r"\s*+EXECUTE\s++IMMEDIATE\s*+('[\s']*+)(?:USING\b|$)", _FLAGS)
_LITERAL = re.compile(r"""'((?:[^'\\]|\\.|'')*+)'|"((?:[^"\\]|\\.|"")*+)\"""", re.DOTALL)

# What a statement may leave on the connection, by the statement that takes it off again. A
# ROLLBACK forgets what SET TRANSACTION has asked for the next transaction.
_LEFT_BEHIND = {
    "ROLLBACK AND NO CHAIN NO RELEASE": re.compile(r"\s*+SET\b(?:\s++TRANSACTION\b|.*@@)", _FLAGS),
    "UNLOCK TABLES": re.compile(r"\s*+(?:LOCK|FLUSH)\b", _FLAGS),
    "UNLOCK INSTANCE": re.compile(r"\s*+LOCK\s++INSTANCE\b", _FLAGS),
    "BACKUP STAGE END": re.compile(r"\s*+BACKUP\s++STAGE\b", _FLAGS),
    "BACKUP UNLOCK": re.compile(r"\s*+BACKUP\s++LOCK\b", _FLAGS),
}
_AFTER_UNSEEN_SQL = frozenset(list(_LEFT_BEHIND)[:2])


class Effects(NamedTuple):
    words: tuple[str, ...]  # The first keyword of each statement.
    commits_first: str | None = None  # The keywords of a statement before which the server commits.
    ends: bool = False  # It has a COMMIT or a ROLLBACK.
    runs_others: bool = False  # It runs statements that cannot be seen here, as a CALL does.
    undo: frozenset[str] = frozenset()  # What to run before the connection is lent again.

    @property
    def is_plain(self) -> bool:
        """Whether it only reads and writes rows."""
        return bool(self.words) and all(word in QUERIES or word in WRITES for word in self.words)


UNKNOWN = Effects((), runs_others=True, undo=_AFTER_UNSEEN_SQL)


def read(sql: str, dialect: Dialect, *, autocommit: bool) -> Effects:
    if ";" not in sql and (plain := Effects((first_word(sql, dialect),))).is_plain:
        return plain
    words, commits_first, ends, runs_others = [], None, False, False
    undo: set[str] = set()
    for text, code, in_block in _statements(sql, dialect):
        words.append(word := first_word(code))
        found = _COMMITS_FIRST.match(code)
        commits_first = commits_first or (" ".join(found[1].upper().split()) if found else None)
        if word == "SET" and re.search(r"(?i)\bautocommit\W*=", text):
            if not autocommit:  # Turning it on again commits.
                commits_first = commits_first or "SET autocommit"
            autocommit = False
        if inner := _immediate_sql(text, code):
            effects = read(inner, dialect, autocommit=autocommit)
            commits_first = commits_first or effects.commits_first
            ends = ends or effects.ends
        ends = ends or is_ending(code)
        runs_others = runs_others or in_block or word in ("CALL", "EXECUTE")
        undo.update(cure for cure, cause in _LEFT_BEHIND.items() if cause.match(code))
    if runs_others:
        undo |= _AFTER_UNSEEN_SQL
    return Effects(tuple(words), commits_first, ends, runs_others, frozenset(undo))


def _statements(sql: str, dialect: Dialect) -> Iterator[tuple[str, str, bool]]:
    """Yield each statement's text and mask without what wraps it, and whether a block opens."""
    for piece in pieces(sql, dialect):
        at, in_block = 0, False
        while True:
            if found := _OPENS_A_BLOCK.match(piece.code, at):
                in_block = True
            elif not (found := _SETTINGS_FOR_ONE_STATEMENT.match(piece.code, at)):
                break
            at = found.end()
        yield sql[piece.start + at : piece.end], piece.code[at:], in_block


def _immediate_sql(text: str, code: str) -> str:
    """Return the SQL that an EXECUTE IMMEDIATE runs, if it is written out, or else `""`."""
    if not (found := _IMMEDIATE.match(code)):
        return ""
    literals = _LITERAL.finditer(text, found.start(1), found.end(1))
    return "".join(_unescape(each[1] or each[2] or "", each[0][0]) for each in literals)


def _unescape(literal: str, mark: str) -> str:
    blanks = {"n": "\n", "r": "\r", "t": "\t"}
    return re.sub(rf"(?s)\\(.)|{mark}({mark})", lambda m: m[2] or blanks.get(m[1], m[1]), literal)
