"""Opening a link: libpq's own loop over hosts, but with trio's resolver and timeouts."""

import math
import random
import socket
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import TypeVar

import psycopg
import trio
from psycopg import pq
from psycopg.conninfo import make_conninfo

from ..._api import errors as _errors
from . import conninfo, settings
from .conninfo import Params
from .link import Link
from .polling import handshake

T = TypeVar("T")

DEFAULT_TIMEOUT = 10.0
_POOLER_HINT = (
    "This is PgBouncer, which passes on neither server settings nor replication. Give settings "
    "to a transaction or with ALTER ROLE ... SET, and connect a subscriber directly."
)


class ConnectError(_errors.ConnectError, psycopg.OperationalError):
    """A `gpool.ConnectError` that code written for psycopg catches too."""


class _Refused(Exception):
    """One attempt failed; the next may not."""


@dataclass(frozen=True)
class Connector:
    """Where and how to connect."""

    params: Params = field(repr=False)
    # For each address. None defers to the connection string, and then to the default.
    timeout: float | None = None
    before_connect: Callable[[Params], Awaitable[None]] | None = None
    settings: Mapping[str, str] = field(default_factory=dict, repr=False)
    # For parameters that neither the string, the service file nor the environment gives.
    defaults: Mapping[str, str] = field(default_factory=dict)

    async def connect(self, set_up: Callable[[Link], Awaitable[T]]) -> T:
        """Return `set_up(link)` for the first address that works, within its timeout.

        An error from a hook or from `set_up` is raised as itself. No link is left open
        by a failure or a cancellation.
        """
        params = conninfo.expand(self.params, self.defaults)
        params = settings.with_settings(params, {"client_encoding": "UTF8", **self.settings})
        timeout = self._timeout(params)
        reasons = []
        for host in conninfo.each_host(params):
            addresses: list[Params] | None = None
            while addresses != []:
                attempt = host
                try:
                    with trio.move_on_after(timeout):
                        if addresses is None:  # The first address's time includes finding it.
                            addresses = await self._find(host)
                        attempt = addresses.pop(0)
                        return await _open(attempt, self.settings, set_up)
                    reason = f"no answer within connect_timeout ({timeout:g} s)"
                except _Refused as refusal:
                    reason = str(refusal)
                reasons.append(f"{_label(attempt)}: {reason}")
                addresses = addresses or []
        if any("unsupported startup parameter" in reason for reason in reasons):
            reasons[-1] += f"\n{_POOLER_HINT}"
        raise ConnectError("cannot connect to PostgreSQL\n- " + "\n- ".join(reasons))

    def _timeout(self, params: Params) -> float:
        if self.timeout is not None:
            return self.timeout
        try:
            timeout = float(params.get("connect_timeout", DEFAULT_TIMEOUT))
        except ValueError:
            raise _errors.InvalidConfigError("connect_timeout must be a number") from None
        return timeout if timeout > 0 else math.inf

    async def _find(self, params: Params) -> list[Params]:
        if self.before_connect is not None:
            await self.before_connect(params)
        host = params.get("host", "")
        if params.get("hostaddr") or not host or host.startswith(("/", "@")):
            return [params]
        try:
            found = await trio.socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError) as error:
            raise _Refused(f"cannot resolve the name: {error}") from None
        addresses = list(dict.fromkeys(str(address[0]) for *_, address in found))
        if params.get("load_balance_hosts") == "random":
            random.shuffle(addresses)
        # `host` stays, for TLS and the password file.
        return [params | {"hostaddr": address} for address in addresses]


async def _open(
    params: Params, wanted: Mapping[str, str], set_up: Callable[[Link], Awaitable[T]]
) -> T:
    pgconn = pq.PGconn.connect_start(make_conninfo("", **params).encode())
    try:
        if not await handshake(pgconn, pgconn.connect_poll):
            raise _Refused(" ".join(pgconn.get_error_message().split()))
        link = Link(pgconn)
    except OSError as error:  # Out of descriptors, most likely.
        pgconn.finish()
        raise _Refused(str(error)) from error
    except BaseException:
        pgconn.finish()
        raise
    try:
        settings.check_encoding(pgconn, params)
        if script := settings.reassertion(pgconn, wanted):
            await link.execute(script)
        return await set_up(link)
    except BaseException:
        # Stops a hook's statement, so that the server never counts two backends for one place.
        with trio.CancelScope(shield=True):
            await link.aclose(timeout=1)
        raise


def _label(params: Params) -> str:
    host, address = params.get("host"), params.get("hostaddr")
    where = f"{host} ({address})" if host and address and host != address else host or address
    return f"{where or 'the local socket'}, port {params.get('port') or 5432}"
