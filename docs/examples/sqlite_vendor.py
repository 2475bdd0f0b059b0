"""A vendor written against gpool's public interfaces, over the standard library's sqlite3.

Importing this module registers it. Run it to see it in an engine. It has one connection,
and none of the optional capabilities. Placeholders are SQLite's: `?`.
"""

import inspect
import sqlite3
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass
from typing import Any, Self

import trio

import gpool


def row_maker(into: Any, names: tuple[str, ...]) -> Callable[[Sequence[Any]], Any]:
    if into is gpool.Row:
        return gpool.Row.maker(names)
    if into is tuple:
        return tuple
    wanted = names if into is dict else inspect.signature(into).parameters
    return lambda row: into(**{k: v for k, v in zip(names, row, strict=True) if k in wanted})


class Rows:
    def __init__(self, cursor: sqlite3.Cursor, into: Any) -> None:
        self.columns = tuple(column[0] for column in cursor.description or ())
        self._cursor = cursor
        self._make = row_maker(into, self.columns)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        if (row := await trio.to_thread.run_sync(self._cursor.fetchone)) is None:
            raise StopAsyncIteration
        return self._make(row)

    async def aclose(self) -> None:
        self._cursor.close()


class Executor(ABC):
    """The statement methods, for anything that can lend a database."""

    @abstractmethod
    def lend(self) -> AbstractAsyncContextManager[sqlite3.Connection, None]: ...

    @asynccontextmanager
    async def query(self, sql: str, /, *args: object, into: Any = gpool.Row) -> AsyncIterator[Rows]:
        async with self.lend() as db:
            cursor = await trio.to_thread.run_sync(db.execute, sql, args)
            try:
                yield Rows(cursor, into)
            finally:
                cursor.close()

    async def execute(self, sql: str, /, *args: object) -> gpool.Result:
        async with self.query(sql, *args) as rows:
            found = [row async for row in rows]
            return gpool.Result(max(rows._cursor.rowcount, len(found)), sql.split()[0], found)

    async def executemany(self, sql: str, rows: Iterable[Sequence[object]], /) -> gpool.Result:
        async with self.transaction() as tx, tx.lend() as db:
            cursor = await trio.to_thread.run_sync(db.executemany, sql, rows)
            return gpool.Result(cursor.rowcount, sql.split()[0], [])

    async def fetch(self, sql: str, /, *args: object, into: Any = gpool.Row) -> list[Any]:
        async with self.query(sql, *args, into=into) as rows:
            return [row async for row in rows]

    async def fetchrow(self, sql: str, /, *args: object, into: Any = gpool.Row) -> Any:
        async with self.query(sql, *args, into=into) as rows:
            return await anext(rows, None)

    async def fetchval(self, sql: str, /, *args: object) -> Any:
        row = await self.fetchrow(sql, *args)
        return row[0] if row else None

    @asynccontextmanager
    async def transaction(self) -> AsyncIterator["Transaction"]:
        async with self.lend() as db:
            tx = Transaction(db)
            try:
                yield tx
                if tx.db is not None:
                    await tx.commit()
            finally:
                if tx.db is not None:
                    await tx.rollback()


class Borrower(Executor):
    closed_error: type[Exception]

    def __init__(self, db: sqlite3.Connection) -> None:
        self.db: sqlite3.Connection | None = db

    @asynccontextmanager
    async def lend(self) -> AsyncIterator[sqlite3.Connection]:
        if self.db is None:
            raise self.closed_error("its block has ended")
        yield self.db


class Transaction(Borrower):
    closed_error = gpool.TransactionClosedError

    def __init__(self, db: sqlite3.Connection) -> None:
        super().__init__(db)
        db.execute("SAVEPOINT tx")  # The outermost one is a transaction.

    async def commit(self) -> None:
        await self.execute("RELEASE tx")
        self.db = None

    async def rollback(self) -> None:
        with trio.CancelScope(shield=True):
            await self.execute("ROLLBACK TO tx")
            await self.commit()


class Connection(Borrower):
    closed_error = gpool.ConnectionReleasedError

    def __init__(self, db: sqlite3.Connection, turn: trio.Semaphore) -> None:
        super().__init__(db)
        self._turn = turn

    def release(self) -> None:
        if self.db is not None:
            self.db.rollback()
            self.db = None
            self._turn.release()


@dataclass
class Statistics:
    total_connections: int = 1
    idle_connections: int = 1
    active_connections: int = 0
    max_connections: int = 1
    waiting_acquires: int = 0
    acquire_count: int = 0
    acquire_duration: float = 0
    empty_acquire_count: int = 0
    canceled_acquire_count: int = 0


class Pool(Executor):
    def __init__(self, db: sqlite3.Connection) -> None:
        self._db: sqlite3.Connection | None = db
        self._turn = trio.Semaphore(1)
        self._counts = Statistics()

    @asynccontextmanager
    async def acquire(self) -> AsyncIterator[Connection]:
        started, must_wait = trio.current_time(), self._turn.value == 0
        try:
            await self._turn.acquire()
        except trio.Cancelled:
            self._counts.canceled_acquire_count += 1
            raise
        if self._db is None:
            self._turn.release()
            raise gpool.PoolClosedError("the pool is closed")
        self._counts.acquire_count += 1
        self._counts.empty_acquire_count += must_wait
        self._counts.acquire_duration += must_wait * (trio.current_time() - started)
        conn = Connection(self._db, self._turn)
        try:
            yield conn
        finally:
            conn.release()

    @asynccontextmanager
    async def lend(self) -> AsyncIterator[sqlite3.Connection]:
        async with self.acquire() as conn, conn.lend() as db:
            yield db

    def statistics(self) -> Statistics:
        total, active = int(self._db is not None), 1 - self._turn.value
        waiting = self._turn.statistics().tasks_waiting
        now = Statistics(**vars(self._counts))
        now.total_connections, now.waiting_acquires = total, waiting
        now.active_connections, now.idle_connections = active, total - active
        return now

    async def aclose(self) -> None:
        with trio.move_on_after(5) as grace:
            grace.shield = True
            await self._turn.acquire()
            self._turn.release()
        if self._db is not None:
            self._db.close()
            self._db = None


@asynccontextmanager
async def open_pool(conninfo: str, *, timeout: float = 5) -> AsyncIterator[gpool.Pool]:
    raw = sqlite3.connect(conninfo, timeout=timeout, isolation_level=None, check_same_thread=False)
    pool = Pool(raw)
    try:
        yield pool
    finally:
        await pool.aclose()


gpool.register_pool("sqlite", open_pool)


async def main() -> None:
    async with gpool.open_engine() as engine:
        cache = await engine.open_pool("cache", ":memory:", vendor="sqlite")
        await cache.execute("CREATE TABLE words (word text)")
        await cache.executemany("INSERT INTO words VALUES (?)", [("trio",), ("pool",)])
        print(await cache.fetch("SELECT word FROM words"))
        print("can COPY:", isinstance(cache, gpool.BulkCopier))


if __name__ == "__main__":
    trio.run(main)
