"""The options of a PostgreSQL pool."""

import re
from collections.abc import Awaitable, Callable, Mapping
from typing import TYPE_CHECKING, Any

from ... import _options
from ..._errors import InvalidConfigError
from ..._pooling.config import Config, CoreOptions
from .._wire import conninfo as conninfos
from .._wire.connect import Connector

if TYPE_CHECKING:
    from .connection import Connection

Settings = Mapping[str, str | int | float | bool]

# What people bring from asyncpg and psycopg_pool.
_RENAMED = {
    "max_size": "max_conns",
    "min_size": "min_conns",
    "timeout": "acquire_timeout",
    "init": "after_connect",
    "configure": "after_connect",
    "server_settings": "settings",
    "dsn": "conninfo",
}


class UnnamedPoolOptions(CoreOptions, total=False):
    connect_timeout: float | None
    reset_query: str | None
    statement_cache_capacity: int
    description_cache_capacity: int
    settings: Settings
    before_connect: Callable[[dict[str, str]], Awaitable[object]] | None
    after_connect: "Callable[[Connection], Awaitable[object]] | None"


class PoolOptions(UnnamedPoolOptions, total=False):
    name: str | None


class PostgresConfig(Config):
    def __init__(self, conninfo: str, options: Mapping[str, Any]) -> None:
        _reject_unknown(options)
        super().__init__(options)
        reset = options.get("reset_query")
        self.reset_query = None if reset is None else _options.text("reset_query", reset).encode()
        named, unnamed = "statement_cache_capacity", "description_cache_capacity"
        self.statement_cache_capacity = _options.count(
            named, options.get(named, 0 if reset else 64)
        )
        self.description_cache_capacity = _options.count(unnamed, options.get(unnamed, 64))
        self.after_connect = _options.hook("after_connect", options.get("after_connect"))
        timeout = None
        if "connect_timeout" in options:
            timeout = _options.seconds("connect_timeout", options["connect_timeout"])
        self.connector = Connector(
            conninfos.parse(conninfo),
            timeout,
            _options.hook("before_connect", options.get("before_connect")),
            check_settings(options.get("settings", {})),
        )


def _reject_unknown(options: Mapping[str, Any]) -> None:
    for name in options:
        if name in _RENAMED:
            raise InvalidConfigError(f"unknown option {name!r}; did you mean {_RENAMED[name]!r}?")
        if name in ("host", "port", "user", "password", "database", "dbname", "sslmode"):
            raise InvalidConfigError(
                f"unknown option {name!r}; it belongs in the connection string"
            )
    _options.reject_unknown(options, PoolOptions.__annotations__)


def check_settings(settings: object) -> dict[str, str]:
    if not isinstance(settings, Mapping):
        raise InvalidConfigError("settings must be a dict, such as {'statement_timeout': '5s'}")
    for name, value in settings.items():
        if not isinstance(name, str) or not re.fullmatch(r"\w[\w$.]*", name):
            raise InvalidConfigError(f"settings has {name!r}, which is not a setting's name")
        if not isinstance(value, str | int | float) or "\0" in str(value):
            raise InvalidConfigError(f"settings[{name!r}] must be a number, or a str without NUL")
        if name.lower() == "client_encoding" and str(value).upper() not in ("UTF8", "UTF-8"):
            raise InvalidConfigError("settings cannot change client_encoding: gpool speaks UTF8")
    return {name: str(value) for name, value in settings.items()}
