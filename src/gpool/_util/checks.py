"""Checks for keyword options. Each returns the value in the form that the code wants."""

import difflib
import math
import operator
from collections.abc import Callable, Collection, Iterable
from typing import Any

import trio

from .._api.errors import InvalidConfigError
from .redaction import shown


def reject_unknown(given: Iterable[str], known: Collection[str], what: str = "option") -> None:
    for name in given:
        if name not in known:
            close = difflib.get_close_matches(str(name), known, n=1)
            fix = f"did you mean {close[0]!r}?" if close else f"choose from {', '.join(known)}"
            raise InvalidConfigError(f"unknown {what} {shown(name)}; {fix}")


def seconds(name: str, value: object, *, zero: bool = False) -> float:
    """Return a duration, with `None` as infinity."""
    if value is None:
        return math.inf
    in_range = operator.ge if zero else operator.gt
    if isinstance(value, int | float) and not isinstance(value, bool) and in_range(value, 0):
        return float(value)
    least = "0 or more" if zero else "more than 0"
    raise InvalidConfigError(
        f"{name} must be a number of seconds ({least}) or None to turn it off, not {shown(value)}"
    )


def count(name: str, value: object, *, least: int = 0) -> int:
    if isinstance(value, int) and not isinstance(value, bool) and value >= least:
        return value
    raise InvalidConfigError(f"{name} must be an int of {least} or more, not {shown(value)}")


def flag(name: str, value: object) -> bool:
    if isinstance(value, bool):
        return value
    raise InvalidConfigError(f"{name} must be True or False, not {shown(value)}")


def text(name: str, value: object) -> str:
    if isinstance(value, str) and value.strip() and "\0" not in value:
        return value
    raise InvalidConfigError(f"{name} must be a non-empty str without NUL, not {shown(value)}")


def hook(name: str, value: object) -> Callable[..., Any] | None:
    """Return the hook, wrapped so that a missing `async` is named when it shows."""
    if value is None:
        return None
    if not callable(value):
        raise InvalidConfigError(f"{name} must be an async function, not {type(value).__name__}")

    @trio.lowlevel.disable_ki_protection  # The hook is the user's code, and may block.
    async def call(argument: object) -> None:
        pending = value(argument)
        if not hasattr(pending, "__await__"):
            raise InvalidConfigError(f"{name} must be an async function: write `async def`")
        await pending

    return call
