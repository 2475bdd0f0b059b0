"""`cluster.primary` and `cluster.replica()`: the pool's calls, on a server chosen for each.

A route is a `Runner` that passes each call to the runner of one server's pool. A call moves to
another server only after `Redirected`, which is raised only in a pool's queue and never leaves
this file. So no statement is ever sent twice.
"""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from functools import partial
from typing import Any, TypeVar

import psycopg
from trio.lowlevel import enable_ki_protection

from ..._api.errors import InvalidConfigError
from ..._client import Lease, Request, Runner, TransactionBlock
from .._pool import Executor, Transaction
from .._pool.pool import Lending
from .._session.begin import BeginOptions, Isolation, Settings
from .._session.failures import was_stale
from .._session.session import PostgresSession
from .._wire.connect import ConnectError
from .router import Router
from .server import Redirected, Server, Unreachable

T = TypeVar("T")

_READ_ONLY = BeginOptions(b" READ ONLY")


class _Route(ABC):
    __slots__ = ("_router",)
    _router: Router

    lends = True

    @abstractmethod
    def _pick(self) -> Server | None:
        """Return a server, if one will do without a wait."""

    @abstractmethod
    async def _find(self) -> Server:
        """Wait for a server, or raise why there is none."""

    def _runner_for(self, server: Server) -> Runner[PostgresSession]:
        return server.runner

    @enable_ki_protection
    async def run(self, request: Request) -> Any:
        # This repeats the first round of `_send`, which saves a few percent of a point query.
        # A server that is picked without a wait is never a fallback, so it needs no guard.
        unreachable: list[Server] = []
        if server := self._pick():
            try:
                return await server.runner.run(request)
            except Redirected as reason:
                _note(server, reason, unreachable)
        return await self._send(lambda runner: runner.run(request), unreachable)

    def call(self, operation: Callable[..., Awaitable[T]], sql: object, *args: Any) -> Awaitable[T]:
        return self._send(lambda runner: runner.call(operation, sql, *args), [])

    def borrow(self) -> Awaitable[Lease[PostgresSession]]:
        return self._send(lambda runner: runner.borrow(), [])

    @enable_ki_protection
    async def _send(
        self, attempt: Callable[[Runner[PostgresSession]], Awaitable[T]], unreachable: list[Server]
    ) -> T:
        while True:
            # No other task runs between the choice and the pool's queue, so the choice holds.
            server = self._pick() or await self._find()
            try:
                return await attempt(self._runner_for(server))
            except Redirected as reason:
                _note(server, reason, unreachable)


def _note(server: Server, reason: Redirected, unreachable: list[Server]) -> None:
    """Take a server that cannot be reached out of use, or raise if the call has tried it before."""
    if isinstance(reason, Unreachable):
        failure = ConnectError(str(reason))
        if server in unreachable:
            raise failure from None
        unreachable.append(server)
        server.monitor.distrust(failure)


class _PrimaryRoute(_Route):
    __slots__ = ()

    def __init__(self, router: Router) -> None:
        self._router = router

    def _pick(self) -> Server | None:
        return self._router.topology.primary

    async def _find(self) -> Server:
        return await self._router.find_primary()


class _ReadRoute(_Route):
    """Leads to a replica or else to the primary, so its caller has to refuse writes."""

    __slots__ = ("after", "fallback", "target")

    def __init__(self, router: Router, after: object, target: int, fallback: bool) -> None:
        self._router = router
        self.after = after  # As the caller gave it.
        self.target = target
        self.fallback = fallback

    def _pick(self) -> Server | None:
        return self._router.pick_replica(self.target)

    async def _find(self) -> Server:
        streamed = ":" in str(self.after)  # Of all that `after` can be, only a position has one.
        return await self._router.find_reader(self.target, self.fallback, streamed)


class _GuardedReadRoute(_ReadRoute):
    """Refuses writes on the primary, as a standby does by itself."""

    __slots__ = ()

    def _runner_for(self, server: Server) -> Runner[PostgresSession]:
        is_primary = server is self._router.topology.primary
        return _ReadOnly(server.runner) if is_primary else server.runner

    def unguarded(self) -> _ReadRoute:
        return _ReadRoute(self._router, self.after, self.target, self.fallback)


class _ReadOnly:
    """Runs each call in a read-only transaction."""

    lends = True

    def __init__(self, runner: Runner[PostgresSession]) -> None:
        self._runner = runner

    async def run(self, request: Request) -> Any:
        try:
            return await self._in_transaction(lambda tx: tx.run(request))
        except psycopg.Error as error:
            if not was_stale(error):
                raise
        # A pool prepares a stale statement anew, unseen. Inside a transaction it could not.
        return await self._in_transaction(lambda tx: tx.run(request))

    def call(self, operation: Callable[..., Awaitable[T]], sql: object, *args: Any) -> Awaitable[T]:
        return self._in_transaction(lambda tx: tx.call(operation, sql, *args))

    async def _in_transaction(self, use: Callable[[Runner[PostgresSession]], Awaitable[T]]) -> T:
        async with TransactionBlock(self._runner, _READ_ONLY, lambda tx: tx) as tx:
            return await use(tx)

    @enable_ki_protection
    async def borrow(self) -> Lease[PostgresSession]:
        """Return a lease for a row stream. The pool rolls it back once it is released."""
        lease = await self._runner.borrow()
        try:
            await lease.step(partial(lease.session.begin, None, _READ_ONLY), dooms=False)
        except BaseException:
            lease.release()
            raise
        return lease


class Primary(Lending):
    """A pool's statement, bulk, lease and transaction calls, on whichever server is the primary.

    A connection that is on loan is closed if its server is deposed.
    """

    def __init__(self, router: Router) -> None:
        self._runner = _PrimaryRoute(router)


class Replica(Executor):
    """A pool's calls, for reading. Each goes to a replica that is fresh enough, or falls back."""

    __slots__ = ()
    _runner: _GuardedReadRoute

    def __init__(self, router: Router, after: object, target: int, fallback: bool) -> None:
        self._runner = _GuardedReadRoute(router, after, target, fallback)

    def transaction(
        self,
        *,
        isolation: Isolation | None = None,
        read_only: bool | None = None,
        deferrable: bool | None = None,
        settings: Settings | None = None,
    ) -> AbstractAsyncContextManager[Transaction, None]:
        """Begin a read-only transaction, which stays on one server."""
        if read_only is False:
            raise InvalidConfigError("replica() only reads: use cluster.primary.transaction()")
        return Executor(self._runner.unguarded()).transaction(
            isolation=isolation,
            read_only=True if read_only is None else read_only,
            deferrable=deferrable,
            settings=settings,
        )
