"""The pool, as the program sees it."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import partial
from typing import Any, Protocol, TypeVar, TypeVarTuple

import psycopg
from trio.lowlevel import enable_ki_protection

from ..._api.instrument import Notice
from ..._api.notification import Notification, NotificationGap
from ..._client import LeaseBlock, Runner, SetUpLease, open_client
from ..._client.controls import Controls, PoolControls
from ..._pooling.instruments import Instruments
from ..._util import checks
from ..._util.backoff import Backoff
from .._session.begin import Isolation, Settings
from .._session.failures import was_stale
from .._session.session import PostgresSession
from .._wire.connect import ConnectError
from .connection import Connection
from .executor import Executor, Transaction
from .fetching import RunsStatements
from .multiplexed import Multiplexed
from .multiplexer import Multiplexer
from .notifications import Notifications, Supplier
from .options import PostgresConfig

T = TypeVar("T")
Args = TypeVarTuple("Args")

_WORTH_RETRYING = ("40001", "40P01")  # A serialization failure, a deadlock.


class Lending(Executor):
    """The calls of anything whose runner makes new leases."""

    __slots__ = ()

    def acquire(self) -> AbstractAsyncContextManager[Connection, None]:
        """Borrow a connection for the length of an `async with` block.

        First come, first served, but tasks that hold a lease go first. Leaving the block
        never waits: the pool does any clean-up.
        """
        return LeaseBlock(self._runner, Connection)

    async def run_transaction(
        self,
        fn: Callable[[Transaction, *Args], Awaitable[T]],
        /,
        *args: *Args,
        attempts: int = 5,
        isolation: Isolation | None = None,
        read_only: bool | None = None,
        deferrable: bool | None = None,
        settings: Settings | None = None,
    ) -> T:
        """Return `await fn(tx, *args)`, starting over if the server asks for that.

        It does after a serialization failure, a deadlock, or a migration that has made a
        prepared statement stale.
        """
        block = self.transaction(
            isolation=isolation, read_only=read_only, deferrable=deferrable, settings=settings
        )
        left, backoff = checks.count("attempts", attempts, least=1), Backoff(0.01, 1)
        while True:
            try:
                async with block as tx:
                    return await fn(tx, *args)
            except psycopg.Error as error:
                left -= 1
                if not left or not (error.sqlstate in _WORTH_RETRYING or was_stale(error)):
                    raise
            await backoff.sleep()


class _Lender(Controls, Supplier, Protocol):
    """A pool's `Lender`, or what stands for that of a cluster's present primary."""


class Pool(Lending, PoolControls):
    """A pool of PostgreSQL connections, from `gpool.open_pool`. Any task of the run may use it."""

    _lender: _Lender

    def __init__(
        self, runner: Runner[PostgresSession], multiplexer: RunsStatements, lender: _Lender
    ) -> None:
        super().__init__(runner)
        self._lender = lender
        self._multiplexed = Multiplexed(multiplexer)

    @property
    def multiplexed(self) -> Multiplexed:
        """The faster calls for short statements that stand alone, which share connections."""
        return self._multiplexed

    def __repr__(self) -> str:
        return self._describe("gpool.postgres.Pool")

    def notifications(
        self, *channels: str
    ) -> AbstractAsyncContextManager[AsyncIterator[Notification | NotificationGap], None]:
        """Hold one connection that listens on `channels`, from entering the block to leaving it.

        After a lost link or an overflow it listens again, and yields one `NotificationGap`.
        Cancelling a wait loses nothing.
        """
        return Notifications(self._lender, channels)


def open_pool(conninfo: str, **options: Any) -> AbstractAsyncContextManager[Pool]:
    return _open_pool(PostgresConfig(conninfo, options))


@asynccontextmanager
@enable_ki_protection
async def _open_pool(config: PostgresConfig) -> AsyncIterator[Pool]:
    async with open_client(partial(_connect, config), config) as client:
        yield Pool(client, Multiplexer(client), client.lender)


async def _connect(config: PostgresConfig, instruments: Instruments) -> PostgresSession:
    return await config.connector.connect(
        lambda link: set_up(PostgresSession(link, config.session), config, instruments)
    )


async def set_up(
    session: PostgresSession, config: PostgresConfig, instruments: Instruments
) -> PostgresSession:
    """Make a new session ready to join a pool."""
    if instruments.installed:
        session.on_notice(
            partial(instruments.report, "notice", Notice, backend_pid=session.backend_pid)
        )
    if config.after_connect is not None:
        lease = SetUpLease(session, instruments)
        try:
            await config.after_connect(Connection(lease))
        finally:
            lease.release()
        if session.lost:
            raise ConnectError("the connection was lost or discarded during after_connect")
        await session.recover()
        await session.clean()
    return session
