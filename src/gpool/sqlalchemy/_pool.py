"""What SQLAlchemy takes for its pool. It keeps nothing: each checkout borrows from gpool's."""

from typing import Any, Self

import psycopg
import trio
from sqlalchemy import event
from sqlalchemy.pool import PoolProxiedConnection

import gpool
from gpool.postgres import Pool, Replica
from gpool.postgres._wire.connect import ConnectError

from ._dbapi import Lease
from ._errors import PoolTimeoutError
from ._internals import CarefulPool, await_, checkout_options
from ._schema import SchemaVersion

# The execution option by which an engine borrows from a fresher `Replica` than its pool's own.
FRESHER = "_gpool_replica"


class LeasePool(CarefulPool):
    """Lends to one task at a time until a checkout has succeeded, and then to all.

    The first checkout asks the server about itself, under an asyncio lock that fails on trio as
    soon as a second task has to wait for it. The trio lock here keeps that second task away.
    """

    def __init__(self, source: Pool | Replica, **options: Any) -> None:
        super().__init__(self._borrow, **options)
        self.source = source
        self._schema = SchemaVersion()
        self._first_checkout: trio.Lock | None = trio.Lock()
        event.listen(self, "detach", _detach)

    def _borrow(self) -> Any:
        source = checkout_options.get({}).get(FRESHER, self.source)
        # The lease comes before the lock, so that all waiting for a connection is done in the
        # pool's queue, under its limits.
        try:
            lease = await_(source._runner.borrow())
        except gpool.PoolTimeoutError as error:
            raise PoolTimeoutError(str(error)) from error
        except gpool.ConnectError as error:
            if isinstance(error, psycopg.Error):
                raise
            # It came from a hook. SQLAlchemy wraps only its driver's errors.
            raise ConnectError(str(error)) from error
        if self._first_checkout is not None:
            try:
                await_(self._first_checkout.acquire())
            except BaseException:
                lease.release()
                raise
        return Lease(lease, self._schema)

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
        return repr(self.source)


def _detach(lease: Lease, record: object) -> None:
    lease.detach()
