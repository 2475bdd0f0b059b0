"""A transaction's options, and settings as users give them."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, get_args
from uuid import UUID

from ..._api.errors import InvalidConfigError
from ..._util import checks

Isolation = Literal["read committed", "repeatable read", "serializable"]
Settings = Mapping[str, str | int | float | bool | UUID]


@dataclass(frozen=True, slots=True)
class BeginOptions:
    modes: bytes = b""  # What follows BEGIN.
    settings: dict[str, str] = field(default_factory=dict)


def read_begin_options(
    isolation: object, read_only: object, deferrable: object, settings: object
) -> BeginOptions | None:
    """Return `None` for a plain BEGIN."""
    if isolation is read_only is deferrable is settings is None:
        return None
    modes = ""
    if isolation is not None:
        level = " ".join(str(isolation).lower().replace("_", " ").split())
        checks.reject_unknown([level], get_args(Isolation), "isolation")
        modes += f" ISOLATION LEVEL {level.upper()}"
    if read_only is not None:
        modes += " READ ONLY" if checks.flag("read_only", read_only) else " READ WRITE"
    if deferrable is not None:
        modes += " DEFERRABLE" if checks.flag("deferrable", deferrable) else " NOT DEFERRABLE"
    return BeginOptions(modes.encode(), {} if settings is None else check_settings(settings))


def check_settings(settings: object) -> dict[str, str]:
    if not isinstance(settings, Mapping):
        raise InvalidConfigError("settings must be a dict, such as {'statement_timeout': '5s'}")
    for name, value in settings.items():
        if not isinstance(name, str) or not re.fullmatch(r"\w[\w$.]*", name):
            raise InvalidConfigError(f"settings has {name!r}, which is not a setting's name")
        if not isinstance(value, str | int | float | UUID) or "\0" in str(value):
            raise InvalidConfigError(
                f"settings[{name!r}] must be a number, a UUID, or a str without NUL"
            )
        if name.lower() == "client_encoding" and str(value).upper() not in ("UTF8", "UTF-8"):
            raise InvalidConfigError("settings cannot change client_encoding: gpool speaks UTF8")
    return {name: str(value) for name, value in settings.items()}
