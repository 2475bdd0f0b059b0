"""What SQLAlchemy takes for its pool. It keeps nothing: each checkout borrows from gpool's."""

from typing import Any, Self

import trio
from sqlalchemy import event
from sqlalchemy.pool import NullPool, PoolProxiedConnection
from sqlalchemy.util import await_

import gpool
from gpool.postgres import Pool

from ._dbapi import Lease
from ._errors import PoolTimeoutError
from ._schema import SchemaVersion


class LeasePool(NullPool):
    """Lends to one task at a time until a checkout has succeeded, and then to all.

    The first checkout asks the server about itself, under an asyncio lock that fails on trio as
    soon as a second task has to wait for it. The trio lock here keeps that second task away.
    """

    def __init__(self, pool: Pool, **options: Any) -> None:
        super().__init__(self._borrow, **options)
        self._pool = pool
        self._schema = SchemaVersion()
        self._first_checkout: trio.Lock | None = trio.Lock()
        event.listen(self, "detach", _detach)

    def _borrow(self) -> Any:
        # The lease comes before the lock, so that all waiting for a connection is done in the
        # pool's queue, under its limits.
        try:
            conn = await_(self._pool.acquire().__aenter__())
        except gpool.PoolTimeoutError as error:
            raise PoolTimeoutError(str(error)) from error
        if self._first_checkout is not None:
            try:
                await_(self._first_checkout.acquire())
            except BaseException:
                conn.release()
                raise
        return Lease(conn, self._schema)

    def connect(self) -> PoolProxiedConnection:
        if (lock := self._first_checkout) is None:
            return super().connect()
        try:
            checkout = super().connect()
            self._first_checkout = None
            return checkout
        finally:
            if lock.statistics().owner is trio.lowlevel.current_task():
                lock.release()

    def recreate(self) -> Self:
        """`engine.dispose()` asks for an empty pool, and this one always is."""
        return self

    def status(self) -> str:
        return repr(self._pool)


def _detach(lease: Lease, record: object) -> None:
    lease.detach()
