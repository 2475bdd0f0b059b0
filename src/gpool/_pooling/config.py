"""The options that every vendor's pool shares."""

import math
import os
from collections.abc import Iterable, Mapping
from typing import Any, TypedDict

from .._api.errors import InvalidConfigError
from .._api.instrument import Instrument
from .._util import checks
from .._util.observers import check_instruments


class CoreOptions(TypedDict, total=False):
    max_conns: int
    min_conns: int
    max_conn_lifetime: float | None
    max_conn_idle_time: float | None
    health_check_period: float | None
    ping_after_idle: float | None
    reset_query_timeout: float | None
    cleanup_timeout: float | None
    acquire_timeout: float | None
    max_waiting: int | None
    leak_threshold: float | None
    close_timeout: float | None
    lazy: bool
    instruments: Iterable[Instrument]


class Config:
    """Checked options. A limit that is turned off is infinity."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        def seconds(name: str, default: float | None, zero: bool = False) -> float:
            return checks.seconds(name, options.get(name, default), zero=zero)

        least = checks.count("min_conns", options.get("min_conns", 0))
        usual = min(max(os.cpu_count() or 1, 4), 20)
        self.resize(options.get("max_conns", max(usual, least)), least)
        self.max_conn_lifetime = seconds("max_conn_lifetime", 3600)
        self.max_conn_idle_time = seconds("max_conn_idle_time", 1800)
        self.health_check_period = seconds("health_check_period", 60)
        self.ping_after_idle = seconds("ping_after_idle", 5, zero=True)
        self.reset_query_timeout = seconds("reset_query_timeout", 5)
        self.cleanup_timeout = seconds("cleanup_timeout", 5)
        self.acquire_timeout = seconds("acquire_timeout", None, zero=True)
        self.leak_threshold = seconds("leak_threshold", None)
        self.close_timeout = seconds("close_timeout", 5, zero=True)
        waiting, name = options.get("max_waiting"), options.get("name")
        self.max_waiting = math.inf if waiting is None else checks.count("max_waiting", waiting)
        self.lazy = checks.flag("lazy", options.get("lazy", False))
        self.name = None if name is None else checks.text("name", name)
        self.label = "the pool" if name is None else f"pool {name!r}"
        self.instruments = check_instruments(options.get("instruments", ()))

    def resize(self, max_conns: object, min_conns: object) -> None:
        most = checks.count("max_conns", max_conns, least=1)
        least = checks.count("min_conns", min_conns)
        if least > most:
            raise InvalidConfigError(f"min_conns ({least}) must not exceed max_conns ({most})")
        self.max_conns, self.min_conns = most, least
