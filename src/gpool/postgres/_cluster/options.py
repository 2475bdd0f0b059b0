"""The options of a cluster, and its list of servers."""

import difflib
import re
from collections.abc import Iterable, Mapping
from typing import Any

from psycopg.conninfo import make_conninfo

from ..._api.errors import InvalidConfigError
from ..._util import checks
from .._pool import PoolOptions, UnnamedPoolOptions
from .._pool.options import PostgresConfig
from .._wire import conninfo as conninfos
from .._wire.conninfo import Params

_SEVERAL_URLS = re.compile(r"://.*[,;\s]postgres(ql)?(\+\w+)?://", re.DOTALL)
_ADDRESS = ("host", "hostaddr", "port")


class UnnamedClusterOptions(UnnamedPoolOptions, total=False):
    max_lag: float | None
    max_wait: float
    fallback: bool


class ClusterOptions(UnnamedClusterOptions, total=False):
    name: str | None


_OWN = ClusterOptions.__annotations__.keys() - PoolOptions.__annotations__.keys()


class Address:
    """Where one server is."""

    def __init__(self, params: Params) -> None:
        self.host = params.get("host") or params.get("hostaddr") or ""
        port = params.get("port", "").strip() or "5432"
        if not port.isdecimal():
            raise InvalidConfigError("the port is not a number")
        self.port = int(port)

    def __str__(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host or "the local socket"
        return f"{host}:{self.port}"


class ClusterConfig:
    """Checked options, with a pool's configuration for each server."""

    def __init__(self, conninfo: object, options: Mapping[str, Any]) -> None:
        shared = {name: value for name, value in options.items() if name not in _OWN}
        # A pool has its own advice for wrong names, but it has never heard of the cluster's.
        slips = [name for name in shared if difflib.get_close_matches(name, _OWN, cutoff=0.7)]
        checks.reject_unknown(slips, ClusterOptions.__annotations__)
        if isinstance(shared.get("instruments"), Iterable):
            shared["instruments"] = list(shared["instruments"])  # Every pool will read it.
        self.pool = checked = PostgresConfig("", shared)  # As given, and for no one server.
        self.lazy = checked.lazy
        self.label = "the cluster" if checked.name is None else f"cluster {checked.name!r}"
        self.max_lag = checks.seconds("max_lag", options.get("max_lag", 5), zero=True)
        self.fallback = checks.flag("fallback", options.get("fallback", True))
        self._max_wait = _max_wait(options["max_wait"]) if "max_wait" in options else None
        # Lag is known to within one period, so the period has to be well below the limit.
        self.period = min(max(self.max_lag / 4, 0.05), 0.5)
        self.servers: list[tuple[Address, PostgresConfig]] = []
        for params in _each_server(conninfo):
            address = Address(params)
            name = f"{checked.name} {address}" if checked.name else str(address)
            own = {"name": name, "lazy": True}
            self.servers.append((address, PostgresConfig(make_conninfo(**params), shared | own)))

    def max_wait(self, fallback: bool) -> float:
        """Return how long a read waits for a replica: longer if the alternative is an error."""
        if self._max_wait is not None:
            return self._max_wait
        return 0.5 if fallback else 2.0


def _max_wait(value: object) -> float:
    if isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value < 1e9:
        return float(value)
    raise InvalidConfigError(
        f"max_wait must be a finite number of seconds (0 or more), not {value!r}: "
        "an LSN that no replica ever reaches must not hold a caller for ever"
    )


def _each_server(conninfo: object) -> list[Params]:
    """Return the parameters of each server that the strings name, in their order, once each."""
    if isinstance(conninfo, str | bytes | Mapping) or not isinstance(conninfo, Iterable):
        conninfo = [conninfo]
    found: dict[tuple[str | None, ...], Params] = {}
    for text in conninfo:
        if isinstance(text, str) and _SEVERAL_URLS.search(text):
            raise InvalidConfigError("conninfo holds several URLs: pass a list of them instead")
        given = conninfos.parse(text)
        # The hosts may come from the environment or from a service file.
        merged = conninfos.expand(given, {})
        hosts = {key: merged[key] for key in _ADDRESS if key in merged}
        for host in conninfos.each_host(hosts):
            # Whatever role the string asks for, the cluster wants each server as it is.
            params = given | host | {"target_session_attrs": "any"}
            key = *map(host.get, _ADDRESS), merged.get("dbname")
            found.setdefault(key, params)
    if not found:
        raise InvalidConfigError("a cluster needs at least one connection string")
    return list(found.values())
