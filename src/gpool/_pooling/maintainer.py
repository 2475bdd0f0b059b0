"""The pool's one long-lived task: everything that is due to the passing of time."""

import math
from typing import Any, NoReturn

from .._api.errors import LeaseWarning
from .connection_set import ConnectionSet


async def maintain(connections: ConnectionSet[Any]) -> NoReturn:
    next_check = connections.now() + connections.config.health_check_period
    while True:
        now = connections.now()
        _expire(connections, now)
        _warn_of_leaks(connections, now)
        if now >= next_check:
            _ping_idle(connections, now)
            next_check = now + connections.config.health_check_period
        connections.balance()
        connections.alarm.set(next_check)
        await connections.alarm.wait()


def _expire(connections: ConnectionSet[Any], now: float) -> None:
    config = connections.config
    for pooled in connections.idle[:]:
        surplus = len(connections.live) > config.min_conns
        if now >= pooled.expires_at or (
            surplus and now >= pooled.since + config.max_conn_idle_time
        ):
            connections.retire(pooled, "expired")
    # A connection that turns idle from here on cannot be due before the first of these.
    due = [now + config.max_conn_idle_time]
    due += [pooled.since + config.max_conn_idle_time for pooled in connections.idle]
    due += [pooled.expires_at for pooled in connections.live]
    connections.alarm.set(min((at for at in due if at > now), default=math.inf))


def _warn_of_leaks(connections: ConnectionSet[Any], now: float) -> None:
    for holder in connections.leases.newly_overdue(now):
        message = f"a connection of {connections.config.label} is held past leak_threshold by"
        connections.instruments.warn(LeaseWarning(f"{message} {holder}"))


def _ping_idle(connections: ConnectionSet[Any], now: float) -> None:
    quiet = min(connections.config.ping_after_idle, connections.config.health_check_period)
    for pooled in connections.idle[:]:
        if now - pooled.checked_at >= quiet:
            connections.ping(pooled)
