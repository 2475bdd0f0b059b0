"""Each pool at its best. A side imports its library itself, so its process holds no other."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any

import outcome
import trio
import uvloop

from . import data

Rows = list[tuple[Any, ...]]
Task = Callable[[int], Awaitable[None]]


class OnTrio:
    run = staticmethod(trio.run)
    sleep = staticmethod(trio.sleep)
    checkpoint = staticmethod(trio.lowlevel.checkpoint)
    pool: Any

    async def gather(self, task: Task, count: int) -> None:
        async with trio.open_nursery() as nursery:
            for number in range(count):
                nursery.start_soon(task, number)


class OnUvloop:
    sleep = staticmethod(asyncio.sleep)
    pool: Any

    def run(self, main: Callable[[], Any]) -> Any:
        return uvloop.run(main())

    def checkpoint(self) -> Awaitable[None]:
        return asyncio.sleep(0)

    async def gather(self, task: Task, count: int) -> None:
        await asyncio.gather(*map(task, range(count)))


class AlikeCalls:
    """What gpool and asyncpg spell the same."""

    pool: Any

    def point(self, id: int) -> Awaitable[Any]:
        return self.pool.fetchrow(data.POINT, id)

    def thousand(self, first: int) -> Awaitable[Any]:
        return self.pool.fetch(data.RANGE, first)

    def insert(self, id: int) -> Awaitable[Any]:
        return self.pool.fetchrow(data.INSERT_ONE, id)

    def insert_many(self, rows: Rows) -> Awaitable[Any]:
        return self.pool.executemany(data.INSERT, rows)

    def acquire(self) -> AbstractAsyncContextManager[Any]:
        return self.pool.acquire()


class Gpool(AlikeCalls, OnTrio):
    def __init__(self, **options: Any) -> None:
        self.options = options

    def open(self, dsn: str, size: int) -> AbstractAsyncContextManager[Any]:
        import gpool

        return gpool.open_pool(dsn, min_conns=size, max_conns=size, **self.options)

    async def transact(self, id: int) -> Any:
        async with self.pool.transaction() as tx:
            row = await tx.fetchrow(data.READ, id)
            await tx.execute(data.UPDATE, row[3] + 1, id)
        return row

    def copy(self, rows: Rows) -> Awaitable[Any]:
        return self.pool.copy_from("sink", data.COLUMNS, rows)


class Multiplexed(Gpool):
    def point(self, id: int) -> Awaitable[Any]:
        return self.pool.multiplexed.fetchrow(data.POINT, id)

    def insert(self, id: int) -> Awaitable[Any]:
        return self.pool.multiplexed.fetchrow(data.INSERT_ONE, id)


class BarePipeline(OnTrio):
    """The least that sharing a connection takes: libpq, psycopg's adapters, and one wait a call.

    It handles no error, cancellation or slow statement, and knows a single statement.
    """

    @asynccontextmanager
    async def open(self, dsn: str, size: int) -> AsyncIterator[Any]:
        import psycopg
        from psycopg.adapt import Transformer

        from gpool.postgres._wire.undocumented import sync_without_flush

        with psycopg.connect(dsn) as conn:
            self.pgconn, self.transformer, self.sync = (
                conn.pgconn,
                Transformer(conn),
                sync_without_flush,
            )
            self.pgconn.prepare(b"point", data.POINT.encode())
            self.pgconn.enter_pipeline_mode()
            self.sleepers: deque[trio.lowlevel.Task] = deque()
            self.sent = 0
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._read)
                yield None
                nursery.cancel_scope.cancel()
            self.pgconn.exit_pipeline_mode()

    async def point(self, id: int) -> Any:
        self.pgconn.send_query_prepared(b"point", [b"%d" % id], None, 1)
        self.sync(self.pgconn)
        self.sleepers.append(trio.lowlevel.current_task())
        self.sent += 1
        if len(self.sleepers) == 1 or not self.sent % 16:
            self.pgconn.flush()
        result = await trio.lowlevel.wait_task_rescheduled(lambda _: trio.lowlevel.Abort.FAILED)
        self.transformer.set_pgresult(result)
        return self.transformer.load_row(0, tuple)

    async def _read(self) -> None:
        pgconn, rows = self.pgconn, None
        while True:
            await trio.lowlevel.wait_readable(pgconn.socket)
            pgconn.consume_input()  # This flushes too.
            while self.sleepers and not pgconn.is_busy():
                if (result := pgconn.get_result()) is None:
                    continue
                if result.ntuples:
                    rows = result
                else:
                    trio.lowlevel.reschedule(self.sleepers.popleft(), outcome.Value(rows))


class Named(Gpool):
    def point(self, id: int) -> Awaitable[Any]:
        return self.pool.fetchrow(data.NAMED_POINT, params={"id": id})


class WritesText(Gpool):
    """Gives a str for a timestamp. Without a cast, that keeps a write from being prepared."""

    def __init__(self, cast: bool, multiplexed: bool) -> None:
        super().__init__()
        self.sql = data.INSERT_TEXT.replace("$2", "$2::timestamptz" if cast else "$2")
        self.multiplexed = multiplexed

    def insert(self, id: int) -> Awaitable[Any]:
        runner = self.pool.multiplexed if self.multiplexed else self.pool
        return runner.fetchrow(self.sql, id, "2026-01-01 12:00+00")


class Asyncpg(AlikeCalls, OnUvloop):
    def __init__(self, tuned: bool, **options: Any) -> None:
        self.tuned, self.options = tuned, options

    def open(self, dsn: str, size: int) -> AbstractAsyncContextManager[Any]:
        import asyncpg

        class WithoutReset(asyncpg.Connection):
            def get_reset_query(self) -> str:
                return ""

        kind = WithoutReset if self.tuned else asyncpg.Connection
        return asyncpg.create_pool(
            dsn, min_size=size, max_size=size, connection_class=kind, **self.options
        )

    async def transact(self, id: int) -> Any:
        async with self.pool.acquire() as conn, conn.transaction():
            row = await conn.fetchrow(data.READ, id)
            await conn.execute(data.UPDATE, row[3] + 1, id)
        return row

    def copy(self, rows: Rows) -> Awaitable[Any]:
        return self.pool.copy_records_to_table("sink", columns=data.COLUMNS, records=rows)


_PERCENT_POINT = data.POINT.replace("$1", "%s")


class PsycopgPool(OnUvloop):
    @asynccontextmanager
    async def open(self, dsn: str, size: int) -> AsyncIterator[Any]:
        from psycopg_pool import AsyncConnectionPool

        options = {"autocommit": True}
        async with AsyncConnectionPool(dsn, min_size=size, kwargs=options, open=False) as pool:
            await pool.wait()
            yield pool

    async def point(self, id: int) -> Any:
        async with self.pool.connection() as conn:
            cursor = await conn.execute(_PERCENT_POINT, (id,), prepare=True, binary=True)
            return await cursor.fetchone()

    def acquire(self) -> AbstractAsyncContextManager[Any]:
        return self.pool.connection()


class PsycopgInThreads(OnTrio):
    @asynccontextmanager
    async def open(self, dsn: str, size: int) -> AsyncIterator[Any]:
        from psycopg_pool import ConnectionPool

        self.limiter = trio.CapacityLimiter(size)
        with ConnectionPool(dsn, min_size=size, kwargs={"autocommit": True}, open=False) as pool:
            pool.wait()
            yield pool

    def point(self, id: int) -> Awaitable[Any]:
        return trio.to_thread.run_sync(self._point, id, limiter=self.limiter)

    def _point(self, id: int) -> Any:
        with self.pool.connection() as conn:
            return conn.execute(_PERCENT_POINT, (id,), prepare=True, binary=True).fetchone()


class SqlAlchemy(OnUvloop):
    @asynccontextmanager
    async def open(self, dsn: str, size: int) -> AsyncIterator[Any]:
        from sqlalchemy.ext.asyncio import create_async_engine

        url = dsn.replace("postgresql:", "postgresql+asyncpg:")
        engine = create_async_engine(
            url, pool_size=size, max_overflow=0, isolation_level="AUTOCOMMIT"
        )
        yield engine
        await engine.dispose()

    async def point(self, id: int) -> Any:
        async with self.pool.connect() as conn:
            return (await conn.exec_driver_sql(data.POINT, (id,))).one()


POOLS: dict[str, Any] = {
    "gpool": Gpool(),
    "gpool, multiplexed": Multiplexed(),
    "a bare pipeline": BarePipeline(),
    "gpool, named parameters": Named(),
    "gpool, no cast": WritesText(cast=False, multiplexed=False),
    "gpool, with a cast": WritesText(cast=True, multiplexed=False),
    "gpool, multiplexed, no cast": WritesText(cast=False, multiplexed=True),
    "gpool, multiplexed, with a cast": WritesText(cast=True, multiplexed=True),
    "gpool with reset_query": Gpool(reset_query="DISCARD ALL"),
    "gpool through PgBouncer": Gpool(statement_cache_capacity=0),
    "tuned asyncpg": Asyncpg(tuned=True),
    "asyncpg": Asyncpg(tuned=False),
    "asyncpg, ssl=False": Asyncpg(tuned=False, ssl=False),
    "psycopg_pool": PsycopgPool(),
    "psycopg in trio threads": PsycopgInThreads(),
    "SQLAlchemy": SqlAlchemy(),
}
