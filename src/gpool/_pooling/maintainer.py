"""The pool's one long-lived task: everything that is due to the passing of time."""

import math
from typing import Any, NoReturn

from .._errors import LeaseWarning
from .stock import Stock


async def maintain(stock: Stock[Any]) -> NoReturn:
    next_check = stock.now() + stock.config.health_check_period
    while True:
        now = stock.now()
        _reap(stock, now)
        _warn_of_leaks(stock, now)
        if now >= next_check:
            _ping_idle(stock, now)
            next_check = now + stock.config.health_check_period
        stock.balance()
        stock.alarm.set(next_check)
        await stock.alarm.wait()


def _reap(stock: Stock[Any], now: float) -> None:
    config = stock.config
    for slot in stock.idle[:]:
        surplus = len(stock.live) > config.min_conns
        if now >= slot.expires_at or (surplus and now >= slot.since + config.max_conn_idle_time):
            stock.retire(slot, "expired")
    # A connection that turns idle from here on cannot be due before the first of these.
    due = [now + config.max_conn_idle_time]
    due += [slot.since + config.max_conn_idle_time for slot in stock.idle]
    due += [slot.expires_at for slot in stock.live]
    stock.alarm.set(min((at for at in due if at > now), default=math.inf))


def _warn_of_leaks(stock: Stock[Any], now: float) -> None:
    for slot in list(stock.leases.slots):
        if now >= slot.leak_at:
            slot.leak_at = math.inf
            holder = slot.lease_info(now)
            message = (
                f"a connection of {stock.config.label} is held past leak_threshold by {holder}"
            )
            stock.instruments.warn(LeaseWarning(message))
        stock.alarm.set(slot.leak_at)


def _ping_idle(stock: Stock[Any], now: float) -> None:
    quiet = min(stock.config.ping_after_idle, stock.config.health_check_period)
    for slot in stock.idle[:]:
        if now - slot.checked_at >= quiet:
            stock.ping(slot)
