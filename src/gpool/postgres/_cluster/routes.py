"""The runners behind `cluster.primary` and `cluster.replica()`: they choose a server for each call.

A route passes each call to the runner of one server's pool. A call moves on to another server
in only two cases, and in neither has it had any effect:

- It was `Redirected`, which is raised only in a pool's queue and never leaves this file.
- It was a single read, and a standby cancelled it because it stood in the way of replay.
"""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import psycopg
from trio.lowlevel import enable_ki_protection

from ..._client import Lease
from ..._util.backoff import Backoff
from .._session import pipeline
from .._session.session import PostgresSession
from .._values.standalone import check_stands_alone
from .._wire.connect import ConnectError
from .fallback import borrow_to_read
from .router import Router
from .server import Redirected, Server, Unreachable

T = TypeVar("T")
A = TypeVar("A")

# A conflict with recovery is reported as a serialization failure or as a deadlock.
_CONFLICTS = ("40001", "40P01")
_TRIES_ON_REPLICAS = 4
# The other operations use up an iterator that the caller gave them.
_REPEATABLE = (PostgresSession.run_script, pipeline.send_batch)


class _Setbacks:
    """What has gone wrong for one call so far."""

    def __init__(self, repeatable: bool) -> None:
        self.conflicts = 0
        self.conflict: psycopg.Error | None = None  # The last setback, if it was one.
        self.backoff = Backoff(0.01, 0.1)
        self._repeatable = repeatable
        self._unreachable: list[Server] = []

    def allow_another_try(self, server: Server, error: psycopg.Error) -> bool:
        self.conflict = None
        if isinstance(error, Unreachable):
            failure = ConnectError(str(error))
            if server in self._unreachable:
                raise failure from None
            self._unreachable.append(server)
            server.monitor.distrust(failure)
        if isinstance(error, Redirected):
            return True
        if self._repeatable and server.last and server.last.standby and _is_conflict(error):
            self.conflict = error
            self.conflicts += 1
        return self.conflict is not None


def _is_conflict(error: psycopg.Error) -> bool:
    # A conflict may end the session, which multiplexed callers see as a loss with that cause.
    cause = error.__cause__ if error.sqlstate is None else error
    return isinstance(cause, psycopg.Error) and cause.sqlstate in _CONFLICTS


class Route(ABC):
    """With `multiplexed`, its `run` leads to a server's multiplexer, and not to its pool."""

    __slots__ = ("_multiplexed", "router")
    router: Router
    _multiplexed: bool

    lends = True
    only_reads: bool

    @abstractmethod
    def _pick(self) -> Server | None:
        """Return a server, if one will do without a wait. It is never a fallback."""

    @abstractmethod
    async def _find(self) -> Server:
        """Wait for a server, or raise why there is none."""

    def _stand_in(self) -> Server | None:
        """Return a server for a read that the replicas keep cancelling."""
        return None

    @enable_ki_protection
    async def run(self, request: Any) -> Any:
        # This repeats the first round of `send`, which saves a few percent of a point query.
        setbacks = None
        if server := self._pick():
            try:
                if self._multiplexed:
                    return await server.multiplexer.run(request)
                return await server.client.run(request)
            except psycopg.OperationalError as error:
                setbacks = _Setbacks(self.only_reads)
                if not setbacks.allow_another_try(server, error):
                    raise
        return await self.send(self._run_on, request, self.only_reads, setbacks)

    def call(self, operation: Callable[..., Awaitable[T]], sql: object, *args: Any) -> Awaitable[T]:
        repeatable = self.only_reads and operation in _REPEATABLE
        return self.send(self._call_on, (operation, sql, *args), repeatable)

    def borrow(self) -> Awaitable[Lease[PostgresSession]]:
        return self.send(self._borrow_on, None)

    @enable_ki_protection
    async def send(
        self,
        attempt: Callable[[Server, A], Awaitable[T]],
        argument: A,
        repeatable: bool = False,
        setbacks: _Setbacks | None = None,
    ) -> T:
        """Return `attempt(server, argument)`, on the first server that sees it through."""
        while True:
            # No other task runs between the choice and the pool's queue, so the choice holds.
            if setbacks is None or setbacks.conflict is None:
                server = self._pick() or await self._find()
            elif setbacks.conflicts < _TRIES_ON_REPLICAS:
                await setbacks.backoff.sleep()
                server = self._pick() or await self._find()
            elif (stand_in := self._stand_in()) is not None:
                server = stand_in
            else:
                raise setbacks.conflict
            try:
                return await attempt(server, argument)
            except psycopg.OperationalError as error:
                setbacks = setbacks or _Setbacks(repeatable)
                if not setbacks.allow_another_try(server, error):
                    raise

    def _run_on(self, server: Server, request: Any) -> Awaitable[Any]:
        if self.only_reads and server is self.router.topology.primary:
            return self._fall_back(server, lambda lease: self._run_alone(lease, request))
        return (server.multiplexer if self._multiplexed else server.client).run(request)

    def _call_on(self, server: Server, args: tuple[Any, ...]) -> Awaitable[Any]:
        if self.only_reads and server is self.router.topology.primary:
            return self._fall_back(server, lambda lease: lease.call(*args))
        return server.client.call(*args)

    def _borrow_on(self, server: Server, _: None) -> Awaitable[Lease[PostgresSession]]:
        if self.only_reads and server is self.router.topology.primary:
            return borrow_to_read(server.lender, keeps_settings=True)
        return server.client.borrow()

    @enable_ki_protection
    async def _fall_back(
        self, primary: Server, use: Callable[[Lease[PostgresSession]], Awaitable[T]]
    ) -> T:
        lease = await borrow_to_read(primary.lender, keeps_settings=False)
        try:
            return await use(lease)
        finally:
            lease.release()

    def _run_alone(self, lease: Lease[PostgresSession], request: Any) -> Awaitable[Any]:
        if self._multiplexed:  # It shares nothing here, but must take only what it would elsewhere.
            check_stands_alone(lease.session.render(request.sql), lease.session.escapes)
        return lease.run(request)


class PrimaryRoute(Route):
    __slots__ = ()
    only_reads = False

    def __init__(self, router: Router, multiplexed: bool = False) -> None:
        self.router = router
        self._multiplexed = multiplexed

    def _pick(self) -> Server | None:
        return self.router.topology.primary

    async def _find(self) -> Server:
        return await self.router.find_primary()


class ReadRoute(Route):
    """Leads to a replica that has replayed up to `target`, or else perhaps to the primary."""

    __slots__ = ("fallback", "streamed", "target")
    only_reads = True

    def __init__(
        self, router: Router, target: int, streamed: bool, fallback: bool, multiplexed: bool = False
    ) -> None:
        self.router = router
        self.target = target
        self.streamed = streamed  # The target is a change stream's position.
        self.fallback = fallback
        self._multiplexed = multiplexed

    def _pick(self) -> Server | None:
        return self.router.pick_replica(self.target)

    async def _find(self) -> Server:
        return await self.router.find_reader(self.target, self.fallback, self.streamed)

    def _stand_in(self) -> Server | None:
        # A replica has shown the target, and yet a second synchronous standby may not have.
        return self.router.stand_in(self.streamed) if self.fallback else None
