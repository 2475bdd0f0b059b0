"""What gpool reads from SQL before sending it."""

import re
from collections.abc import Iterator
from functools import lru_cache

import psycopg
from psycopg import abc
from psycopg.sql import Composable, Composed, Identifier

from .._sql.names import check_name

# What a statement may do to its session, as bits. `effects_of` finds them.
LISTENS, SETS_FLOAT_DIGITS, RESETS = 1, 2, 4

_MAX_PARAMETERS = 65535
_EFFECT_WORDS = {
    LISTENS: re.compile(r"\blisten\b"),
    SETS_FLOAT_DIGITS: re.compile("extra_float_digits"),
    RESETS: re.compile(r"reset\b|discard\b|set\s+(?:\w+\s+)?(?:time\s*zone|datestyle|geqo)"),
}
_PLANNED = frozenset({"select", "insert", "update", "delete", "merge", "with", "values", "table"})
_COMPARED = re.compile(r"\b(?:ANY|ALL|SOME)[\s(]++\$(\d++)[\s)]*\)(?!\s*::)", re.IGNORECASE)
_PLAIN_INSERT = re.compile(
    r"""\s*+ INSERT \s++ INTO \s++ [\w."]++ \s*+ (?:\( [\w\s",]++ \))? \s*+
    VALUES \s*+ \( [\s$\d,]++ \) \s*+ (?: (?:ON\s++CONFLICT|RETURNING) [^$]*+ | ;? \s*+ )""",
    re.VERBOSE | re.IGNORECASE,
)
_COMMENT_MARK = re.compile(r"/\*|\*/")
_TOKEN = re.compile(
    r"""
      (?P<number>\$\d+)
    | (?P<dollar_quote>\$(?:[^\W\d]\w*+)?\$)
    | (?P<name>\$[^\W\d]\w*+)
    | (?P<comment>/\*)
    | (?P<ignored>--[^\n\r]*+ | [eE]'(?:[^'\\]++|\\.|'')*+'? | '[^']*+'?)
    | (?P<quoted>"[^"]*+"?)
    | (?P<word>[^\W\d][\w$]*+)
    | (?P<mark>[();])
    """,
    re.VERBOSE | re.DOTALL,
)


def render(sql: object, context: abc.AdaptContext) -> str:
    if isinstance(sql, str):
        return sql
    if not isinstance(sql, Composable):
        raise TypeError(f"sql must be a str or a psycopg.sql object, not {type(sql).__name__}")
    _check_identifiers(sql)
    return sql.as_string(context)


def _check_identifiers(sql: Composable) -> None:
    if isinstance(sql, Composed):
        for part in sql:
            _check_identifiers(part)
    elif isinstance(sql, Identifier):
        for name in re.findall(r'"((?:[^"]|"")*+)"', sql.as_string()):
            check_name(name.replace('""', '"'))


def encode(sql: str) -> bytes:
    if "\0" in sql:
        raise psycopg.ProgrammingError("the SQL contains a NUL, at which libpq would cut it short")
    return sql.encode()


def effects_of(sql: str) -> int:
    """Errs towards yes, which costs a round trip. A DO block has no command tag to go by."""
    lowered = sql.lower()
    return sum(effect for effect, words in _EFFECT_WORDS.items() if words.search(lowered))


def first_word(sql: str) -> str:
    return next((token[0].lower() for token in tokens(sql) if token.lastgroup == "word"), "")


def is_planned(sql: str) -> bool:
    """Whether the server checks this statement's columns again each time that it is run.

    It does not for commands such as FETCH, EXECUTE and CALL, so those must not stay prepared.
    """
    return first_word(sql) in _PLANNED


def is_one_query(sql: str) -> bool:
    """Whether a script is a single statement that `is_planned`."""
    return is_planned(sql) and all(token[0] != ";" for token in tokens(sql.rstrip("; \t\r\n")))


def first_bracketed(sql: str) -> str:
    """Return what is inside the first pair of brackets, or nothing."""
    opened = []
    for token in tokens(sql):
        if token[0] == "(":
            opened.append(token.end())
        elif token[0] == ")" and opened and (start := opened.pop()) and not opened:
            return sql[start : token.start()]
    return ""


@lru_cache(maxsize=64)
def compared_parameters(sql: str) -> frozenset[int]:
    """Return the positions of the arguments that stand alone in `ANY(...)` or `ALL(...)`."""
    real = {token.start() + 1 for token in placeholders(sql)}
    return frozenset(int(m[1]) - 1 for m in _COMPARED.finditer(sql) if m.start(1) in real)


@lru_cache(maxsize=16)
def is_plain_insert(sql: str) -> bool:
    """Whether each placeholder is, by itself, the value of a column. Errs towards no."""
    return _PLAIN_INSERT.fullmatch(sql) is not None


def check_arguments(sql: str, count: int) -> None:
    """The server would accept surplus arguments, and call `%s` a syntax error."""
    if count > _MAX_PARAMETERS:
        raise psycopg.ProgrammingError(
            f"{count} arguments, but PostgreSQL takes at most {_MAX_PARAMETERS} parameters: "
            "pass a list to `= ANY($1)` or `unnest`, or use executemany or copy_from"
        )
    if count == (expected := highest_parameter(sql)):
        return
    message = f"the statement takes {expected} argument(s), but {count} were given"
    if names := [token[0] for token in placeholders(sql) if token.lastgroup == "name"]:
        message += f": give named arguments as params={{{names[0][1:]!r}: ...}}"
    elif not expected and (found := re.search(r"%s|%\(\w+\)s|\?|(?<!:):[a-z]\w*", sql)):
        message += f": gpool uses $1, $2, ... as placeholders, not {found[0]}"
    elif count == 1 < expected:
        message += ": pass them one by one, not in a tuple or list"
    raise psycopg.ProgrammingError(message)


def highest_parameter(sql: str) -> int:
    numbers = (int(token[0][1:10]) for token in placeholders(sql) if token.lastgroup == "number")
    return max(numbers, default=0)


def placeholders(sql: str) -> Iterator[re.Match[str]]:
    """Yield each `$1`, whose `lastgroup` is "number", and each `$id`, whose is "name"."""
    return (t for t in tokens(sql, sql.rfind("$")) if t.lastgroup in ("number", "name"))


def tokens(sql: str, last: int | None = None) -> Iterator[re.Match[str]]:
    """Yield the words, quoted names, placeholders, brackets and semicolons that start by `last`.

    Whatever is inside a literal, a dollar quote or a comment is passed over.
    """
    at, last = 0, len(sql) if last is None else last
    while at <= last and (token := _TOKEN.search(sql, at)):
        at = token.end()
        if token.lastgroup == "dollar_quote":
            end = sql.find(token[0], at)
            at = len(sql) if end < 0 else end + len(token[0])
        elif token.lastgroup == "comment":
            at = _end_of_comment(sql, at)
        elif token.lastgroup != "ignored":
            yield token


def _end_of_comment(sql: str, at: int) -> int:
    depth = 1
    for mark in _COMMENT_MARK.finditer(sql, at):
        depth += 1 if mark[0] == "/*" else -1
        if not depth:
            return mark.end()
    return len(sql)
