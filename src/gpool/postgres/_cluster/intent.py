"""What a statement would do that a READ ONLY transaction does not prevent. No I/O.

Routing never depends on this. It is read only once a read has fallen back to the primary.
"""

import enum
import re
from collections.abc import Iterator
from itertools import pairwise

from .._values import lexer

# Most statements have none of these words, and then they need no closer look.
_WORTH_READING = re.compile(
    r"\b(?:begin|start|commit|end|rollback|abort|prepare|listen|notify|pg_notify"
    r"|set|reset|declare|set_config)\b",
    re.IGNORECASE,
)


class Intent(enum.Flag):
    NOTHING = 0
    WRITES = enum.auto()
    """It does something that a standby refuses."""
    CHANGES_SESSION = enum.auto()
    """It does something that a standby allows, and that a rollback would undo."""
    BEGINS = enum.auto()
    ENDS = enum.auto()
    COMMITS = enum.auto()
    ONLY_ENDS = enum.auto()
    """The whole text is a plain COMMIT or ROLLBACK."""


def intent_of(sql: str, escapes: bool = False) -> Intent:
    intent = Intent.NOTHING
    if not _WORTH_READING.search(sql):
        return intent
    statements = list(_statements(sql, escapes))
    for words in statements:
        intent |= _of_command(words) | _of_calls(words)
    if Intent.ENDS in intent and len(statements) == 1 and {*words[1:]} <= {"work", "transaction"}:
        intent |= Intent.ONLY_ENDS
    return intent


def _statements(sql: str, escapes: bool) -> Iterator[list[str]]:
    words: list[str] = []
    for token in lexer.tokens(sql + "\n;", escapes):
        if token[0] != ";":
            words.append(token[0].lower().strip('"'))
        elif words:
            yield words
            words = []


def _of_command(words: list[str]) -> Intent:
    match words:
        case ["begin" | "start" | "set", *rest] if ("read", "write") in pairwise(rest):
            return Intent.WRITES
        case ["notify" | "listen", *_] | ["prepare", "transaction"]:
            return Intent.WRITES
        case ["begin" | "start", *_]:
            return Intent.BEGINS
        case ["commit" | "end", *_]:
            return Intent.ENDS | Intent.COMMITS
        case ["rollback" | "abort", *rest] if "to" not in rest:
            return Intent.ENDS
        case ["set", "local" | "transaction" | "constraints", *_]:
            return Intent.NOTHING
        case ["set" | "reset", *_]:
            return Intent.CHANGES_SESSION
        case ["declare", *rest] if ("with", "hold") in pairwise(rest):
            return Intent.CHANGES_SESSION
    return Intent.NOTHING


def _of_calls(words: list[str]) -> Intent:
    intent = Intent.NOTHING
    functions: list[str] = []  # What stands before each bracket that is still open.
    for before, word in pairwise(["", *words]):
        if word == "(":
            functions.append(before)
        elif word == ")" and functions:
            function = functions.pop()
            if function == "pg_notify":
                intent |= Intent.WRITES
            elif function == "set_config" and before != "true":  # Its last argument: is_local.
                intent |= Intent.CHANGES_SESSION
    return intent
