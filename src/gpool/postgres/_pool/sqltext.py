"""What gpool reads from SQL before sending it. It never rewrites any."""

import re
from functools import lru_cache

import psycopg
from psycopg import abc
from psycopg.sql import Composable, Composed, Identifier

from .._sql.names import check_name

Query = str | Composable

# In place of SQL: a further step of a statement that has been reported already.
CONTINUED = Composed([])

_MAX_PARAMETERS = 65535
_LISTEN = re.compile(r"\blisten\b", re.IGNORECASE)
_PLAIN_INSERT = re.compile(
    r"""\s*+ INSERT \s++ INTO \s++ [\w."]++ \s*+ (?:\( [\w\s",]++ \))? \s*+
    VALUES \s*+ \( [\s$\d,]++ \) \s*+ (?: (?:ON\s++CONFLICT|RETURNING) [^$]*+ | ;? \s*+ )""",
    re.VERBOSE | re.IGNORECASE,
)
_COMMENT_MARK = re.compile(r"/\*|\*/")
_TOKEN = re.compile(
    r"""
      \$(?P<number>\d+)
    | (?P<dollar_quote>\$(?:[^\W\d]\w*+)?\$)
    | (?P<comment>/\*)
    | --[^\n\r]*+
    | [eE]'(?:[^'\\]++|\\.|'')*+'?
    | '[^']*+'?
    | "[^"]*+"?
    | [^\W\d][\w$]*+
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


def may_listen(sql: str) -> bool:
    """Errs towards yes, which costs only an UNLISTEN. A DO block has no LISTEN tag to go by."""
    return _LISTEN.search(sql) is not None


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
    if count == (expected := _highest_parameter(sql)):
        return
    message = f"the statement takes {expected} argument(s), but {count} were given"
    if not expected and (found := re.search(r"%s|%\(\w+\)s|\?|(?<!:):[a-z]\w*", sql)):
        message += f": gpool uses $1, $2, ... as placeholders, not {found[0]}"
    elif count == 1 < expected:
        message += ": pass them one by one, not in a tuple or list"
    raise psycopg.ProgrammingError(message)


def _highest_parameter(sql: str) -> int:
    highest = at = 0
    last = sql.rfind("$")
    while at <= last and (token := _TOKEN.search(sql, at)):
        at = token.end()
        if token.lastgroup == "number":
            highest = max(highest, int(token["number"][:9]))
        elif token.lastgroup == "dollar_quote":
            end = sql.find(token[0], at)
            at = len(sql) if end < 0 else end + len(token[0])
        elif token.lastgroup == "comment":
            at = _end_of_comment(sql, at)
    return highest


def _end_of_comment(sql: str, at: int) -> int:
    depth = 1
    for mark in _COMMENT_MARK.finditer(sql, at):
        depth += 1 if mark[0] == "/*" else -1
        if not depth:
            return mark.end()
    return len(sql)
