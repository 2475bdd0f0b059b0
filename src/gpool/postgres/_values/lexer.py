"""Splitting SQL into tokens, by the rules of the server's own scanner.

One of those rules depends on the session. With `standard_conforming_strings` off, a backslash
escapes the next character in every literal, as it always does in `E'...'`. The functions that
read SQL call that `escapes`. It makes no difference to SQL without a backslash.
"""

import re
import sys
from collections.abc import Iterator

from psycopg.abc import AdaptContext

Token = re.Match[str]

_LETTER = r"A-Za-z_\x80-\U0010ffff"  # To the server, whatever is not ASCII is a letter.
_LINE_COMMENT = r"--[^\n\r]*+"
# A literal goes on in the next one, under its own rules, if a line ends between the two.
_CONTINUES = rf"' (?:[ \t\f\v]|{_LINE_COMMENT})*+ [\n\r] (?:[ \t\f\v\n\r]|{_LINE_COMMENT})*+ '"
_ESCAPED = rf"' (?: [^'\\]++ | \\. | '' | {_CONTINUES} )*+ '?"
_PLAIN = r"'[^']*+'?"
_NUMERAL = r"(?: [0-9][0-9_]*+ (?:\.[0-9_]*+)? | \.[0-9][0-9_]*+ ) (?:[eE][-+]?[0-9]++)?"


def _scanner(literal: str) -> re.Pattern[str]:
    return re.compile(
        rf"""
          (?P<number> \$[0-9]++ )
        | (?P<dollar_quote> \$ (?:[{_LETTER}][{_LETTER}0-9]*+)? \$ )
        | (?P<name> \$[^\W\d]\w*+ )
        | (?P<comment> /\* )
        | (?P<ignored> {_LINE_COMMENT} | [eE]{_ESCAPED} | {literal} | {_NUMERAL} )
        | (?P<quoted> (?:[uU]&)? "(?:[^"]++|"")*+"? )
        | (?P<word> [{_LETTER}][{_LETTER}0-9$]*+ )
        | (?P<mark> [();.*] | :: )
        """,
        re.VERBOSE | re.DOTALL,
    )


_SCANNERS = {False: _scanner(_PLAIN), True: _scanner(_ESCAPED)}
_COMMENT_MARK = re.compile(r"/\*|\*/")
_UESCAPE = re.compile(r"\s*+uescape\s*+e?'(.)'", re.IGNORECASE)


def has_escapes(context: AdaptContext | None) -> bool:
    """Return `escapes` for a session, as the server last reported it."""
    if context is None or context.connection is None:
        return False
    return context.connection.pgconn.parameter_status(b"standard_conforming_strings") == b"off"


def tokens(sql: str, escapes: bool = False, last: int | None = None) -> Iterator[Token]:
    """Yield the tokens that start by `last`. Each one's `lastgroup` says what it is.

    They are a "word", a "quoted" name, the placeholders "number" and "name", and a "mark", which
    is one of `( ) ; . * ::`. Literals, numerals, comments and other operators are passed over.
    """
    search = _SCANNERS[escapes].search
    at, last = 0, len(sql) if last is None else last
    while at <= last and (token := search(sql, at)):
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


def placeholders(sql: str, escapes: bool) -> Iterator[Token]:
    """Yield each `$1`, whose `lastgroup` is "number", and each `$id`, whose is "name"."""
    found = tokens(sql, escapes, sql.rfind("$"))
    return (token for token in found if token.lastgroup in ("number", "name"))


def name_of(token: Token) -> str:
    """Return the name that a word or a quoted name stands for."""
    text = token[0]
    if token.lastgroup != "quoted":
        return text.lower()
    name = text.partition('"')[2][:-1].replace('""', '"')
    if text[0] == '"':
        return name
    chosen = _UESCAPE.match(token.string, token.end())
    code = re.escape(chosen[1] if chosen else "\\") + r"(\+[0-9a-fA-F]{6}|[0-9a-fA-F]{4})"
    return re.sub(code, lambda found: chr(min(int(found[1], 16), sys.maxunicode)), name)
