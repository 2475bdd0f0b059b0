"""The methods with which a program watches and steers a pool, whatever its vendor."""

from typing import Any

import trio
from trio.lowlevel import enable_ki_protection

from .._api.statistics import LeaseInfo, PoolStatistics
from .._pooling.lender import Lender


class PoolControls:
    _lender: Lender[Any]

    def _describe(self, class_name: str) -> str:
        config, connections = self._lender.config, self._lender.connections
        name = f" {config.name!r}" if config.name else ""
        size = f"{len(connections.live)} of {config.max_conns} connections"
        return f"<{class_name}{name}, {'closed' if connections.closed else size}>"

    def statistics(self) -> PoolStatistics:
        """Return a snapshot of the gauges and counters, in constant time."""
        return self._lender.statistics()

    def leases(self) -> list[LeaseInfo]:
        """Return who holds each lent connection, longest first."""
        return self._lender.leases.report(self._lender.now())

    @enable_ki_protection
    def resize(self, *, max_conns: int | None = None, min_conns: int | None = None) -> None:
        """Change the limits. Lent connections above the new cap close as they come back."""
        self._lender.resize(max_conns, min_conns)

    @enable_ki_protection
    def evict(self) -> None:
        """Replace all present connections: idle ones now, lent ones as they come back."""
        self._lender.check_open()
        self._lender.connections.evict()

    async def aclose(self) -> None:
        """Close the pool, as leaving its block does.

        Waiters get `PoolClosedError` at once. Leases get `close_timeout`, or nothing if this
        is cancelled; then their statements are cancelled and their connections closed.
        """
        await self._lender.shut_down()
        await trio.lowlevel.checkpoint()
