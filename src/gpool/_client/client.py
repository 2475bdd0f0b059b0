"""A pool's runner: each call borrows whichever connection is free."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Any, Generic, TypeVar

import trio
from trio.lowlevel import cancel_shielded_checkpoint, checkpoint_if_cancelled, enable_ki_protection

from .._pooling.config import Config
from .._pooling.connection_set import Connect
from .._pooling.lender import Lender, open_lender
from .lease import Lease, PooledLease, handle_error
from .observation import observe, observed
from .request import Request
from .session import S

T = TypeVar("T")


class Client(Generic[S]):
    """Single calls make no `Lease`: nobody else can reach their connection, so none is needed."""

    lends = True

    def __init__(self, lender: Lender[S]) -> None:
        self.lender = lender

    @enable_ki_protection
    async def run(self, request: Request) -> Any:
        lender, sql = self.lender, request.sql
        if type(sql) is not str or lender.instruments.installed:
            return await self._call(request.run_as, sql, (), catch_up=False)
        pooled = lender.take() or await lender.wait(request.send_early)
        try:
            if not pooled.conn.sent_early:
                await checkpoint_if_cancelled()  # The wait for the answer is the full checkpoint.
            pooled.last_statement = sql
            return await pooled.conn.run(request)
        except Exception as error:
            handle_error(lender, pooled, error)
            raise
        finally:
            lender.release(pooled, True)

    def call(self, operation: Callable[..., Awaitable[T]], sql: object, *args: Any) -> Awaitable[T]:
        return self._call(operation, sql, args, catch_up=True)

    @enable_ki_protection
    async def _call(
        self,
        operation: Callable[..., Awaitable[T]],
        sql: object,
        args: tuple[Any, ...],
        catch_up: bool,
    ) -> T:
        lender = self.lender
        pooled = lender.take() or await lender.wait()
        session = pooled.conn
        try:
            await checkpoint_if_cancelled()
            if catch_up:
                await session.catch_up()
            pooled.last_statement = text = sql if type(sql) is str else session.render(sql)
            if lender.instruments.installed:
                finish = observe(lender.instruments, session.backend_pid, text)
                return await observed(finish, operation, session, text, *args)
            return await operation(session, text, *args)
        except Exception as error:
            handle_error(lender, pooled, error)
            raise
        finally:
            lender.release(pooled, just_used=True)

    async def borrow(self) -> Lease[S]:
        lender = self.lender
        if not lender.connections.idle:  # The wait is a checkpoint, so this case needs no other.
            return PooledLease(lender, lender.take() or await lender.wait())
        lender.process.check()
        await checkpoint_if_cancelled()
        if pooled := lender.take():
            await cancel_shielded_checkpoint()
        return PooledLease(lender, pooled or await lender.wait())


@asynccontextmanager
@enable_ki_protection
async def open_client(connect: Connect[S], config: Config) -> AsyncIterator[Client[S]]:
    await trio.lowlevel.checkpoint()
    async with open_lender(connect, config) as lender:
        if not config.lazy:
            await lender.connections.fill()
        yield Client(lender)
