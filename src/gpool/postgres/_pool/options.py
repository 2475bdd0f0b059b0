"""The options of a PostgreSQL pool."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from ..._api.errors import InvalidConfigError
from ..._pooling.config import Config, CoreOptions
from ..._util import checks
from .._session.begin import Settings, check_settings
from .._session.session import SessionConfig
from .._wire import conninfo as conninfos
from .._wire.connect import Connector
from .connection import Connection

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
    after_connect: Callable[[Connection], Awaitable[object]] | None


class PoolOptions(UnnamedPoolOptions, total=False):
    name: str | None


class PostgresConfig(Config):
    def __init__(self, conninfo: str, options: Mapping[str, Any]) -> None:
        _reject_unknown(options)
        super().__init__(options)
        reset = options.get("reset_query")
        named, unnamed = "statement_cache_capacity", "description_cache_capacity"
        self.session = SessionConfig(
            settings=check_settings(options.get("settings", {})),
            reset_query=None if reset is None else checks.text("reset_query", reset),
            cleanup_timeout=self.cleanup_timeout,
            statement_cache_capacity=checks.count(named, options.get(named, 0 if reset else 64)),
            description_cache_capacity=checks.count(unnamed, options.get(unnamed, 64)),
        )
        self.after_connect = checks.hook("after_connect", options.get("after_connect"))
        timeout = None
        if "connect_timeout" in options:
            timeout = checks.seconds("connect_timeout", options["connect_timeout"])
        self.connector = Connector(
            conninfos.parse(conninfo),
            timeout,
            checks.hook("before_connect", options.get("before_connect")),
            self.session.settings,
        )


def _reject_unknown(options: Mapping[str, Any]) -> None:
    for name in options:
        if name in _RENAMED:
            raise InvalidConfigError(f"unknown option {name!r}; did you mean {_RENAMED[name]!r}?")
        if name in ("host", "port", "user", "password", "database", "dbname", "sslmode"):
            raise InvalidConfigError(
                f"unknown option {name!r}; it belongs in the connection string"
            )
    checks.reject_unknown(options, PoolOptions.__annotations__)
