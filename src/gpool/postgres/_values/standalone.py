"""Which statements may run on a session that other callers are using too.

This reads the SQL, which does not show what happens inside a function, a trigger or a view.
For those, `_session/leftovers.py` asks the server.
"""

from collections.abc import Iterator
from typing import NamedTuple

import psycopg

from ..._util.memo import Memo
from . import lexer, sqltext

# A function of one argument can also be called like a field: `(1).pg_advisory_lock`.
_TAKE_ONE_ARGUMENT = frozenset(
    {
        "pg_advisory_lock",
        "pg_advisory_lock_shared",
        "pg_try_advisory_lock",
        "pg_try_advisory_lock_shared",
        "pg_advisory_unlock",
        "pg_advisory_unlock_shared",
        "setseed",
    }
)
_CHANGE_THE_SESSION = _TAKE_ONE_ARGUMENT | {"set_config", "pg_advisory_unlock_all"}

ADVICE = (
    "because its callers share a session. Use the ordinary call, such as pool.execute(...), or a "
    "connection from pool.acquire()"
)

_problems: dict[bool, Memo[str]] = {False: Memo(), True: Memo()}


class _Item(NamedTuple):
    """A token, which is syntax, or a name, or a word that may be either."""

    syntax: str = ""
    name: str = ""


def check_stands_alone(sql: str, escapes: bool) -> None:
    if (problem := _problems[escapes].get(sql)) is None:
        problem = _problems[escapes].keep(sql, _problem(sql, escapes))
    if problem:
        raise psycopg.ProgrammingError(f"pool.multiplexed cannot run {problem}, {ADVICE}")


def _problem(sql: str, escapes: bool) -> str:
    if not sqltext.is_planned(sql):
        return "anything but SELECT, INSERT, UPDATE, DELETE, MERGE, WITH, VALUES and TABLE"
    # For each open bracket, whether a SELECT has begun in it. An INSERT's or a MERGE's INTO comes
    # before any, since the queries of a WITH have brackets of their own.
    selects = [False]
    in_target, last = False, _Item()  # The target is the table that follows UPDATE.
    for item in _items(sql, escapes):
        if last.syntax == ";" != item.syntax:
            return "several statements in one call"
        if item.syntax == "(" and last.name in _CHANGE_THE_SESSION:
            return f"{last.name}()"
        if last.syntax == "." and item.name in _TAKE_ONE_ARGUMENT:
            return f"{item.name}()"
        if item.syntax == "into" and selects[-1]:
            return "SELECT INTO"
        in_target = last.syntax == "update" or (
            in_target and (item.syntax == "." or last.syntax in (".", "(", "only"))
        )
        if in_target and item.name == "pg_settings":
            return "UPDATE pg_settings, which is a SET"
        if item.syntax == "select":
            selects[-1] = True
        elif item.syntax == "(":
            selects.append(False)
        elif item.syntax == ")" and len(selects) > 1:
            selects.pop()
        last = item
    return ""


def _items(sql: str, escapes: bool) -> Iterator[_Item]:
    item = _Item()
    for token in lexer.tokens(sql, escapes):
        if token.lastgroup not in ("word", "quoted"):
            item = _Item(syntax=token[0])
        elif token.lastgroup == "quoted" or item.syntax in (".", "as"):
            item = _Item(name=lexer.name_of(token))  # After a dot or AS, even a keyword is a name.
        elif (word := lexer.name_of(token)) == "uescape" and not item.syntax:
            continue  # It belongs to the quoted name before it.
        else:
            item = _Item(word, word)
        yield item
