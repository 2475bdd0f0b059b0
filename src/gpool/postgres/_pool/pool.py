"""The pool, as the program sees it."""

import random
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import partial
from typing import Any, TypeVar, TypeVarTuple

import psycopg
import trio
from trio.lowlevel import cancel_shielded_checkpoint, checkpoint_if_cancelled, enable_ki_protection

from ... import _options
from ..._misuse import AsyncWithOnly
from ..._notification import Notification, NotificationGap
from ..._pooling.core import Core, open_core
from ..._statistics import LeaseInfo, PoolStatistics
from . import diagnosis, sqltext
from .begin import PLAIN, Begin, Isolation
from .connection import Connection
from .driver import PostgresDriver
from .executor import Executor
from .loading import Load
from .notifications import Notifications
from .observation import observed
from .options import PostgresConfig, Settings
from .session import Session
from .sqltext import Query
from .statements import run, send_early
from .transaction import Transaction, TransactionBlock

T = TypeVar("T")
Args = TypeVarTuple("Args")

_WORTH_RETRYING = ("40001", "40P01")  # A serialization failure, a deadlock.


class Pool(Executor):
    """A pool of PostgreSQL connections, from `gpool.open_pool`. Any task of the run may use it."""

    def __init__(self, core: Core[Session]) -> None:
        self._core = core

    def __repr__(self) -> str:
        config, stock = self._core.config, self._core.stock
        name = f" {config.name!r}" if config.name else ""
        state = "closed" if stock.closed else f"{len(stock.live)} of {config.max_conns} connections"
        return f"<gpool.postgres.Pool{name}, {state}>"

    def acquire(self) -> AbstractAsyncContextManager[Connection, None]:
        """Borrow a connection for the length of an `async with` block.

        First come, first served, but tasks that hold a lease go first. Leaving the block
        never waits: the pool does any clean-up.
        """
        return _Lease(self._core)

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
        """Return `await fn(tx, *args)`, run again after a serialization failure or a deadlock."""
        begin = Begin.of(isolation, read_only, deferrable, settings)
        left, pause = _options.count("attempts", attempts, least=1), 0.01
        while True:
            try:
                async with self._transaction(begin) as tx:
                    return await fn(tx, *args)
            except psycopg.Error as error:
                left -= 1
                if not left or error.sqlstate not in _WORTH_RETRYING:
                    raise
            await trio.sleep(random.uniform(0, pause))
            pause = min(pause * 2, 1)

    def notifications(
        self, *channels: str
    ) -> AbstractAsyncContextManager[AsyncIterator[Notification | NotificationGap], None]:
        """Hold one connection that listens on `channels`, from entering the block to leaving it.

        After a lost link or an overflow it listens again, and yields one `NotificationGap`.
        Cancelling a wait loses nothing.
        """
        return Notifications(self._core, channels)

    def statistics(self) -> PoolStatistics:
        """Return a snapshot of the gauges and counters, in constant time."""
        return self._core.statistics()

    def leases(self) -> list[LeaseInfo]:
        """Return who holds each lent connection, longest first."""
        return self._core.leases.report(self._core.now())

    @enable_ki_protection
    def resize(self, *, max_conns: int | None = None, min_conns: int | None = None) -> None:
        """Change the limits. Lent connections above the new cap close as they come back."""
        self._core.resize(max_conns, min_conns)

    @enable_ki_protection
    def evict(self) -> None:
        """Replace all present connections: idle ones now, lent ones as they come back."""
        self._core.check_open()
        self._core.stock.evict()

    async def aclose(self) -> None:
        """Close the pool, as leaving its block does.

        Waiters get `PoolClosedError` at once. Leases get `close_timeout`, or nothing if this
        is cancelled; then their statements are cancelled and their connections closed.
        """
        await self._core.shut_down()
        await trio.lowlevel.checkpoint()

    @enable_ki_protection
    async def _call(self, operation: Callable[..., Awaitable[T]], sql: Query, *args: Any) -> T:
        core = self._core
        slot = core.take() or await core.wait()
        try:
            await checkpoint_if_cancelled()  # The wait for the reply is the full checkpoint.
            if type(sql) is not str:
                sql = sqltext.render(sql, slot.conn.converter)
            slot.last_statement = sql
            if core.instruments.installed:
                return await observed(core, slot, operation, sql, args)
            return await operation(slot.conn, sql, *args)
        except psycopg.Error as error:
            diagnosis.explain(core, slot, error)
            raise
        finally:
            core.release(slot, just_used=True)

    @enable_ki_protection
    async def _run(
        self, sql: Query, args: Sequence[object], prepare: bool, load: Load, into: Any
    ) -> Any:
        """`_call` for the commonest case, which is worth a path of its own."""
        core = self._core
        if type(sql) is not str or not prepare or core.instruments.installed:
            return await self._call(run, sql, args, prepare, load, into)
        slot = core.take() or await core.wait(partial(send_early, sql, args))
        try:
            if slot.conn.sent_early is None:
                await checkpoint_if_cancelled()
            slot.last_statement = sql
            return await run(slot.conn, sql, args, prepare, load, into)
        except psycopg.Error as error:
            diagnosis.explain(core, slot, error)
            raise
        finally:
            core.release(slot, True)

    async def _borrow(self) -> tuple[Connection, bool]:
        core = self._core
        return Connection(core, core.take() or await core.wait()), True

    def _transaction(self, begin: Begin) -> AbstractAsyncContextManager[Transaction, None]:
        return _PlainTransaction(self, begin) if begin is PLAIN else TransactionBlock(self, begin)


async def _lease(core: Core[Session]) -> Connection:
    if not core.stock.idle:  # The wait is the checkpoint, so the common case needs no other.
        return Connection(core, core.take() or await core.wait())
    core.check_process()
    await checkpoint_if_cancelled()
    if slot := core.take():
        await cancel_shielded_checkpoint()
    return Connection(core, slot or await core.wait())


class _Lease(AsyncWithOnly):
    __slots__ = ("_conn", "_core")
    _usage = "pool.acquire() as conn"

    def __init__(self, core: Core[Session]) -> None:
        self._core = core

    @enable_ki_protection
    async def __aenter__(self) -> Connection:
        self._conn = conn = await _lease(self._core)
        return conn

    @enable_ki_protection
    async def __aexit__(self, kind: object, error: object, traceback: object) -> None:
        self._conn.release()


class _PlainTransaction(TransactionBlock):
    """A BEGIN without options cannot be refused, so it can travel with the first statement."""

    __slots__ = ()
    _executor: Pool

    @enable_ki_protection
    async def __aenter__(self) -> Transaction:
        conn = await _lease(self._executor._core)
        self._must_release = conn._session.begin_owed = True
        self._tx = tx = Transaction(conn, None)
        conn._transactions.append(tx)
        return tx


def open_pool(conninfo: str, **options: Any) -> AbstractAsyncContextManager[Pool]:
    return _open_pool(PostgresConfig(conninfo, options))


@asynccontextmanager
@enable_ki_protection
async def _open_pool(config: PostgresConfig) -> AsyncIterator[Pool]:
    await trio.lowlevel.checkpoint()
    driver = PostgresDriver(config)
    async with open_core(driver, config) as driver.core:
        if not config.lazy:
            await driver.core.fill()
        yield Pool(driver.core)
