"""The other ways to give arguments, named parameters and template strings, in terms of `$1`."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from operator import itemgetter
from typing import Any

import psycopg
from psycopg.abc import AdaptContext
from psycopg.sql import SQL, Composable, Composed, Identifier, Literal

from ..._util.memo import Memo
from . import lexer

if sys.version_info >= (3, 14):
    from string.templatelib import Template
else:

    class Template:
        """Stands in for the type of `t"..."`, which came with Python 3.14."""

        def __iter__(self) -> Iterator[Any]:
            raise TypeError("template strings need Python 3.14")


Query = str | Composable | Template
Params = Mapping[str, object]
# A tuple for `$1`, or a mapping for `$name`.
Arguments = tuple[object, ...] | Params

# SQL with numbers for its names, those names, and the function that picks their values.
_Numbered = tuple[str, tuple[str, ...], Callable[[Params], Any]]
_numbered: Memo[_Numbered] = Memo()  # SQL without a backslash, which all sessions read alike.
_numbered_by_escapes: dict[bool, Memo[_Numbered]] = {False: Memo(), True: Memo()}


def combine(sql: object, args: tuple[object, ...], params: object) -> tuple[Any, Arguments]:
    """Return a call's SQL and arguments, whichever way they were given."""
    if isinstance(sql, Template):
        if args or params is not None:
            raise psycopg.ProgrammingError("a template string holds its values: pass no others")
        return _expand(sql)
    if params is None:
        return sql, args
    if args:
        raise psycopg.ProgrammingError("pass arguments by position or as params, not both")
    if type(params) is not dict and not isinstance(params, Mapping):
        raise TypeError(f"params must be a dict of names and values, not {type(params).__name__}")
    return sql, params


def by_position(sql: str, params: Params, context: AdaptContext) -> tuple[str, Sequence[object]]:
    """Return `sql` with `$1` for each `$name`, and the arguments in that order."""
    numbered, names, pick = _numbered.get(sql) or _number_once(sql, context)
    # A defaultdict or a Counter would make up a value for a misspelt name.
    if type(params) is dict or all(name in params for name in names):
        try:
            return numbered, (pick(params),) if len(names) == 1 else pick(params)
        except KeyError:
            pass
    missing = ", ".join(f"${name}" for name in names if name not in params)
    given = ", ".join(map(repr, params)) or "nothing"
    raise psycopg.ProgrammingError(f"no value for {missing}: params has {given:.200}")


def _number_once(sql: str, context: AdaptContext) -> _Numbered:
    escapes = lexer.has_escapes(context)
    memo = _numbered_by_escapes[escapes] if "\\" in sql else _numbered
    return memo.get(sql) or memo.keep(sql, _number(sql, escapes))


def _number(sql: str, escapes: bool) -> _Numbered:
    numbers: dict[str, int] = {}

    def number(placeholder: str) -> str:
        if placeholder[1].isdigit():
            raise psycopg.ProgrammingError(
                f"the statement has {placeholder}, but its arguments are named: write every "
                "placeholder as $name, or pass them all by position"
            )
        return f"${numbers.setdefault(placeholder[1:], len(numbers) + 1)}"

    numbered = replace(sql, number, escapes)
    return numbered, tuple(numbers), itemgetter(*numbers) if numbers else lambda params: ()


def replace(sql: str, substitute: Callable[[str], str], escapes: bool) -> str:
    """Return `sql` with each placeholder, such as "$1" or "$id", passed through `substitute`."""
    parts: list[str] = []
    at = 0
    for token in lexer.placeholders(sql, escapes):
        parts += sql[at : token.start()], substitute(token[0])
        at = token.end()
    return "".join(parts) + sql[at:]


def _expand(template: Template) -> tuple[str | Composed, tuple[object, ...]]:
    values: list[object] = []
    parts = list(_parts(template, values))
    text = "".join(part if isinstance(part, str) else " " for part in parts)
    if "\\" not in text and all(isinstance(part, str) for part in parts):
        _check_bound(text, len(values), escapes=False)
        return text, tuple(values)
    return _Expanded(parts, text, len(values)), tuple(values)


class _Expanded(Composed):
    """A template that only a session can turn into text, or can tell where its literals end."""

    def __init__(self, parts: list[str | Composable], text: str, count: int) -> None:
        super().__init__([SQL(part) if isinstance(part, str) else part for part in parts])
        self._text, self._count = text, count

    def as_string(self, context: AdaptContext | None = None) -> str:
        _check_bound(self._text, self._count, lexer.has_escapes(context))
        return super().as_string(context)


def _check_bound(text: str, count: int, escapes: bool) -> None:
    """A value between quotes would not be bound, and the statement would run without it."""
    if [t[0] for t in lexer.placeholders(text, escapes)] != [f"${n + 1}" for n in range(count)]:
        raise psycopg.ProgrammingError(
            "each {value} of a template string must stand by itself, outside quotes and "
            "comments, and the text must have no placeholders of its own"
        )


def _parts(template: Template, values: list[object]) -> Iterator[str | Composable]:
    """Yield text and `psycopg.sql` objects, and add what is to be bound to `values`."""
    for item in template:
        if isinstance(item, str):
            yield item
            continue
        value, spec = item.value, item.format_spec
        if item.conversion:
            raise TypeError(f"{{{item.expression}!{item.conversion}}}: SQL takes no conversions")
        if spec == "q" and isinstance(value, Template):
            yield from _parts(value, values)
        elif (spec, type(value)) in (("i", Identifier), ("l", Literal)) or (
            spec == "q" and isinstance(value, SQL | Composed)
        ):
            yield value
        elif isinstance(value, Template | Composable) or spec not in ("", "s", "b", "t", "l", "i"):
            raise psycopg.ProgrammingError(
                f"cannot format {{{item.expression}:{spec}}}: leave a value bare, or write :i for "
                "a name, :l for a literal, or :q for a template or an SQL object"
            )
        elif spec in ("i", "l"):
            yield Identifier(value) if spec == "i" else Literal(value)
        else:
            values.append(value)
            yield f"${len(values)}"
