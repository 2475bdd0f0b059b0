"""The options of the three vendors. Type checkers read them from here, so it loads no driver."""

from collections.abc import Awaitable, Callable, Collection, Mapping
from typing import Any, Required

from .._api.errors import InvalidConfigError
from .._pooling.config import Config, CoreOptions
from .._util import checks
from ._executor import Connection


class UnnamedOptions(CoreOptions, total=False):
    connect_timeout: float | None
    reset_query: str | None
    after_connect: Callable[[Connection], Awaitable[object]] | None


class UnnamedMysqlOptions(UnnamedOptions, total=False):
    before_connect: Callable[[dict[str, str]], Awaitable[object]] | None


class UnnamedSqliteOptions(UnnamedOptions, total=False):
    busy_timeout: float | None
    detect_types: int


class UnnamedDbapiOptions(UnnamedOptions, total=False):
    connect: Required[Callable[[], Any]]
    interrupt: Callable[[Any], object] | None


class MysqlOptions(UnnamedMysqlOptions, total=False):
    name: str | None


class SqliteOptions(UnnamedSqliteOptions, total=False):
    name: str | None


class DbapiOptions(UnnamedDbapiOptions, total=False):
    name: str | None


class ThreadConfig(Config):
    def __init__(self, options: Mapping[str, Any], known: Collection[str]) -> None:
        if "settings" in options:
            raise InvalidConfigError("settings is PostgreSQL's: run your SQL in after_connect")
        checks.reject_unknown(options, known)
        super().__init__(options)
        reset = options.get("reset_query")
        self.reset_query = None if reset is None else checks.text("reset_query", reset)
        self.after_connect = checks.hook("after_connect", options.get("after_connect"))
        self.connect_timeout = checks.seconds("connect_timeout", options.get("connect_timeout", 10))
