"""The methods with which a program watches and steers a pool, whatever its vendor."""

from typing import Protocol

import trio
from trio.lowlevel import enable_ki_protection

from .._api.statistics import LeaseInfo, PoolStatistics


class Controls(Protocol):
    """What those methods act on: a `Lender`, or something that stands for one of several."""

    def describe(self, class_name: str) -> str: ...
    def statistics(self) -> PoolStatistics: ...
    def report_leases(self) -> list[LeaseInfo]: ...
    def resize(self, max_conns: int | None, min_conns: int | None) -> None: ...
    def evict(self) -> None: ...
    async def shut_down(self) -> None: ...


class PoolControls:
    _lender: Controls

    def _describe(self, class_name: str) -> str:
        return self._lender.describe(class_name)

    def statistics(self) -> PoolStatistics:
        """Return a snapshot of the gauges and counters, in constant time."""
        return self._lender.statistics()

    def leases(self) -> list[LeaseInfo]:
        """Return who holds each lent connection, longest first."""
        return self._lender.report_leases()

    @enable_ki_protection
    def resize(self, *, max_conns: int | None = None, min_conns: int | None = None) -> None:
        """Change the limits. Lent connections above the new cap close as they come back."""
        self._lender.resize(max_conns, min_conns)

    @enable_ki_protection
    def evict(self) -> None:
        """Replace all present connections: idle ones now, lent ones as they come back."""
        self._lender.evict()

    async def aclose(self) -> None:
        """Close the pool, as leaving its block does.

        Waiters get `PoolClosedError` at once. Leases get `close_timeout`, or nothing if this
        is cancelled; then their statements are cancelled and their connections closed.
        """
        await self._lender.shut_down()
        await trio.lowlevel.checkpoint()
