"""What gpool reads from SQL before sending it. `lexer` explains the argument `escapes`."""

import re

import psycopg
from psycopg import abc
from psycopg.sql import Composable, Composed, Identifier

from ..._util.memo import Memo
from .._sql.names import check_name
from .lexer import placeholders, tokens

# What a statement may do to its session, as bits. `effects_of` finds them.
LISTENS, SETS_FLOAT_DIGITS, RESETS, SETS_PATH, ENDS_TRANSACTION = 1, 2, 4, 8, 16

# The settings that decide what the text of a statement means, which together are its *path*.
# The two roles do so through "$user" in the search path.
PATH_SETTINGS = ("search_path", "role", "session_authorization", "standard_conforming_strings")

_MAX_PARAMETERS = 65535
_EFFECT_WORDS = {
    LISTENS: re.compile(r"\blisten\b"),
    SETS_FLOAT_DIGITS: re.compile("extra_float_digits"),
    RESETS: re.compile(r"reset\b|discard\b|set\s+(?:\w+\s+)?(?:time\s*zone|datestyle|geqo)"),
    # Of the calls of set_config, only one that spells out some other setting is harmless.
    SETS_PATH: re.compile(
        r"search_path|standard_conforming_strings"
        r"|set_config(?!\s*\(\s*'(?!role'|session_)[\w.]+'\s*,)"
    ),
}
# These count only outside a query, since an UPDATE may well SET a column called role.
_SETS = re.compile(r"\b(?:set|reset|discard)\b")
_PATH_WORDS = re.compile(r"\b(?:role|schema|all)\b|authorization")
_ENDINGS = re.compile(r"\b(?:commit|end|rollback|abort|prepare)\b")

_WRITES = frozenset({"insert", "update", "delete", "merge"})
_PLANNED = _WRITES | {"select", "with", "values", "table"}
_COMPARED = re.compile(r"\b(?:ANY|ALL|SOME)[\s(]++\$(\d++)[\s)]*\)(?!\s*::)", re.IGNORECASE)
_CAST_FOLLOWS = re.compile(r"\s*+::")
_AS_FOLLOWS = re.compile(r"\s++AS\b", re.IGNORECASE)
_PLAIN_INSERT = re.compile(
    r"""\s*+ INSERT \s++ INTO \s++ [\w."]++ \s*+ (?:\( [\w\s",]++ \))? \s*+
    VALUES \s*+ \( [\s$\d,]++ \) \s*+ (?: (?:ON\s++CONFLICT|RETURNING) [^$]*+ | ;? \s*+ )""",
    re.VERBOSE | re.IGNORECASE,
)

_plain_inserts: Memo[bool] = Memo()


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
    effects = sum(effect for effect, words in _EFFECT_WORDS.items() if words.search(lowered))
    if ";" in sql.rstrip("; \t\r\n") or not is_planned(sql):
        if _SETS.search(lowered) and _PATH_WORDS.search(lowered):
            effects |= SETS_PATH
        if _ENDINGS.search(lowered):
            effects |= ENDS_TRANSACTION
    return effects


def first_word(sql: str) -> str:
    return next((token[0].lower() for token in tokens(sql) if token.lastgroup == "word"), "")


def is_planned(sql: str) -> bool:
    """Whether the server checks this statement's columns again each time that it is run.

    It does not for commands such as FETCH, EXECUTE and CALL, so those must not stay prepared.
    """
    return first_word(sql) in _PLANNED


def is_one_query(sql: str, escapes: bool) -> bool:
    """Whether a script is a single statement that `is_planned`."""
    found = tokens(sql.rstrip("; \t\r\n"), escapes)
    return is_planned(sql) and all(token[0] != ";" for token in found)


def may_write(sql: str, escapes: bool) -> bool:
    """Whether this is anything but a plain query. What its functions do cannot be seen."""
    if (first := first_word(sql)) != "with":
        return first not in ("select", "values", "table")
    last = ""
    for token in tokens(sql, escapes):
        if (word := token[0].lower()) in _WRITES and last not in ("for", "key"):  # Row locks.
            return True
        last = word
    return False


def first_bracketed(sql: str, escapes: bool) -> str:
    """Return what is inside the first pair of brackets, or nothing."""
    opened = []
    for token in tokens(sql, escapes):
        if token[0] == "(":
            opened.append(token.end())
        elif token[0] == ")" and opened and (start := opened.pop()) and not opened:
            return sql[start : token.start()]
    return ""


def compared_parameters(sql: str, escapes: bool) -> frozenset[int]:
    """Return the positions of the arguments that stand alone in `ANY(...)` or `ALL(...)`."""
    real = {token.start() + 1 for token in placeholders(sql, escapes)}
    return frozenset(int(m[1]) - 1 for m in _COMPARED.finditer(sql) if m.start(1) in real)


def uncast_parameters(sql: str, escapes: bool) -> set[int]:
    """Return the positions of the arguments that appear anywhere without a cast on them."""
    uncast, before = set(), ("", "")
    for token in tokens(sql, escapes, sql.rfind("$")):
        if token.lastgroup == "number":
            cast = _AS_FOLLOWS if before == ("cast", "(") else _CAST_FOLLOWS
            if not cast.match(sql, token.end()):
                uncast.add(int(token[0][1:10]) - 1)
        before = before[1], token[0].lower()
    return uncast


def is_plain_insert(sql: str) -> bool:
    """Whether each placeholder is, by itself, the value of a column. Errs towards no."""
    if (known := _plain_inserts.get(sql)) is None:
        known = _plain_inserts.keep(sql, _PLAIN_INSERT.fullmatch(sql) is not None)
    return known


def check_arguments(sql: str, count: int, escapes: bool) -> None:
    """The server would accept surplus arguments, and call `%s` a syntax error."""
    if count > _MAX_PARAMETERS:
        raise psycopg.ProgrammingError(
            f"{count} arguments, but PostgreSQL takes at most {_MAX_PARAMETERS} parameters: "
            "pass a list to `= ANY($1)` or `unnest`, or use executemany or copy_from"
        )
    if count == (expected := highest_parameter(sql, escapes)):
        return
    message = f"the statement takes {expected} argument(s), but {count} were given"
    if names := [token[0] for token in placeholders(sql, escapes) if token.lastgroup == "name"]:
        message += f": give named arguments as params={{{names[0][1:]!r}: ...}}"
    elif not expected and (found := re.search(r"%s|%\(\w+\)s|\?|(?<!:):[a-z]\w*", sql)):
        message += f": gpool uses $1, $2, ... as placeholders, not {found[0]}"
    elif count == 1 < expected:
        message += ": pass them one by one, not in a tuple or list"
    raise psycopg.ProgrammingError(message)


def highest_parameter(sql: str, escapes: bool) -> int:
    found = placeholders(sql, escapes)
    return max((int(token[0][1:10]) for token in found if token.lastgroup == "number"), default=0)
