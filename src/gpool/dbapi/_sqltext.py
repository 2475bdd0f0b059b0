"""Reading a statement's text, as far as is needed to know what it does to a transaction.

Everything here works on a *mask* of the SQL. That is a string of the same length, in which each
comment has become spaces, and each literal or quoted name has become apostrophes. So a semicolon
or a keyword in the mask is a real one, and its position holds for the SQL too.

Databases disagree on what a comment or a literal is, and a `Dialect` says how one of them reads.
An unclosed comment or literal runs to the end of the text, so no text is read twice.
"""

import re
from collections.abc import Callable, Iterator
from functools import cache
from typing import NamedTuple

QUERIES = frozenset({"SELECT", "WITH", "VALUES", "TABLE"})
WRITES = frozenset({"INSERT", "UPDATE", "DELETE", "REPLACE", "MERGE"})
ENDINGS = frozenset({"COMMIT", "END", "ROLLBACK"})

_PLAIN_START = re.compile(r"\s*+([A-Za-z]+)")
_FIRST_WORD = re.compile(r"[\s(;]*+([A-Za-z]*)")
_WHOLE_ROLLBACK = re.compile(r"\s*+ROLLBACK(?:\s++(?:WORK|TRANSACTION))?[\s;]*", re.IGNORECASE)
_RETURNING = re.compile(r"\bRETURNING\b", re.IGNORECASE)
_COMMENT_EDGE = re.compile(r"/\*|\*/")


class Dialect(NamedTuple):
    """Each match of `pattern` is in one of these groups.

    - `quoted`: a literal or a quoted name.
    - `comment`: a whole comment.
    - `nested`: the opening of a comment that may have others inside it.
    - `conditional`: the opening of a comment whose contents are SQL if `runs` says so.
    - `close`: what may be the end of such a comment.
    """

    pattern: re.Pattern[str]
    runs: Callable[[str], bool] = lambda opening: False


def _dialect(**groups: str) -> Dialect:
    return Dialect(re.compile("|".join(f"(?P<{k}>{v})" for k, v in groups.items()), re.DOTALL))


def _quoted(mark: str, *, backslashes: bool = False) -> str:
    if backslashes:
        return rf"{mark}(?:[^{mark}\\]++|\\.?|{mark}{mark})*+{mark}?"
    return f"{mark}[^{mark}]*+{mark}?"  # A doubled mark reads as two literals side by side.


_BLOCK_COMMENT = r"/\*.*?(?:\*/|\Z)"
_QUOTES = "|".join(map(_quoted, "'\""))

SQLITE = _dialect(
    quoted=rf"{_QUOTES}|{_quoted('`')}|\[[^\]]*+\]?",
    comment=rf"\ufeff|--[^\n]*+|{_BLOCK_COMMENT}",
)
POSTGRES = _dialect(
    # An E'' literal goes on if the next line starts with a quote.
    quoted=r"(?<![\w$])[Ee]'(?:[^'\\]++|\\.?|'(?:[ \t]*+\r?\n\s*+)?')*+'?"
    rf"|{_QUOTES}|(?<![\w$])(?P<tag>\$(?:[^\W\d]\w*+)?\$).*?(?:(?P=tag)|\Z)",
    comment=r"\ufeff|--[^\n\r]*+",
    nested=r"/\*",
)


@cache
def mysql(version: str, *, backslashes: bool = True, ansi_quotes: bool = False) -> Dialect:
    """`version` is the server's, such as "8.4.2". The options follow from its `sql_mode`."""
    major, minor, patch = [*map(int, re.findall(r"\d+", version.removeprefix("5.5.5-"))), 0, 0, 0][
        :3
    ]
    number, is_mariadb = major * 10000 + minor * 100 + patch, "mariadb" in version.lower()

    def runs(opening: str) -> bool:
        needs = int(opening.lstrip("/*M!") or 0)
        is_mysqls_own = is_mariadb and "M" not in opening and 50700 <= needs <= 99999
        return needs <= number and not is_mysqls_own

    single = _quoted("'", backslashes=backslashes)
    double = _quoted('"', backslashes=backslashes and not ansi_quotes)
    return _dialect(
        quoted=f"{single}|{double}|{_quoted('`')}",
        conditional=rf"/\*{'M?' if is_mariadb else ''}!(?:\d{{5,6}})?",
        # Two dashes start a comment only before a space or a control character: 1--1 is 2.
        comment=rf"\ufeff|(?:#|--(?![^\x00-\x20\x7f]))[^\n]*+|{_BLOCK_COMMENT}",
        close=r"\*/",
    )._replace(runs=runs)


def mask(sql: str, dialect: Dialect) -> str:
    parts, at, in_conditional = [], 0, False
    while found := dialect.pattern.search(sql, at):
        (start, end), kind = found.span(), found.lastgroup
        if kind == "close" and not in_conditional:  # As in SELECT */* all */ FROM t.
            start = end = start + 1
        elif kind == "close":
            in_conditional = False
        elif kind == "conditional" and dialect.runs(found[0]):
            in_conditional = True
        elif kind in ("conditional", "nested"):
            end = _end_of_nested_comment(sql, end)
        parts += [sql[at:start], ("'" if kind == "quoted" else " ") * (end - start)]
        at = end
    return "".join([*parts, sql[at:]])


def _end_of_nested_comment(sql: str, at: int) -> int:
    depth = 1
    for edge in _COMMENT_EDGE.finditer(sql, at):
        depth += 1 if edge[0] == "/*" else -1
        if not depth:
            return edge.end()
    return len(sql)


class Piece(NamedTuple):
    """What stands between two semicolons: a statement, or part of a block of them."""

    start: int
    code: str  # Its mask.

    @property
    def end(self) -> int:
        return self.start + len(self.code)


def pieces(sql: str, dialect: Dialect) -> Iterator[Piece]:
    """Yield each piece that has more than comments in it."""
    start = 0
    for code in mask(sql, dialect).split(";"):
        if code.strip():
            yield Piece(start, code)
        start += len(code) + 1


def first_word(sql: str, dialect: Dialect = SQLITE) -> str:
    """Return the statement's first keyword in capitals, or `""` if it has none."""
    found = _PLAIN_START.match(sql) or _FIRST_WORD.match(mask(sql, dialect))
    return found[1].upper() if found else ""


def has_returning(sql: str, dialect: Dialect) -> bool:
    return bool(_RETURNING.search(sql) and _RETURNING.search(mask(sql, dialect)))


def only_reads(word: str, sql: str) -> bool:
    """Whether a statement that gives rows can be left half-read. A WITH may lead to a write."""
    return word in QUERIES and not (word == "WITH" and _RETURNING.search(sql))


def is_whole_rollback(sql: str, dialect: Dialect) -> bool:
    return _WHOLE_ROLLBACK.fullmatch(mask(sql, dialect)) is not None


def is_ending(code: str) -> bool:
    """Whether a piece commits or rolls back a whole transaction, and not just a savepoint."""
    return bool(re.match(r"(?is)\s*+(?:COMMIT\b|ROLLBACK\b(?!.*\bTO\b))", code))
