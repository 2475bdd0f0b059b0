"""The work that measures a MySQL pool. Each run has a new server, and no side uses TLS."""

from collections.abc import AsyncIterator, Awaitable
from contextlib import ExitStack, asynccontextmanager
from queue import SimpleQueue
from typing import Any

import trio

from . import data
from .measure import Figures, Job
from .pools import OnTrio, OnUvloop
from .statements import CONNECTIONS, crowd

IN_THREADS = "PyMySQL in trio threads"

SCHEMA = """
CREATE TABLE items (
    id int PRIMARY KEY, name text, email text, score double, active bool, created datetime(6))
"""
POINT = data.POINT.replace("$1", "%s")


def row(id: int) -> tuple[Any, ...]:
    *others, created = data.row(id)
    return *others, created.replace(tzinfo=None)


def address(port: int) -> dict[str, Any]:
    return {"host": "127.0.0.1", "port": port, "user": "root", "database": "bench"}


class Gpool(OnTrio):
    def open(self, port: int) -> Any:
        import gpool

        url = f"mysql://root@127.0.0.1:{port}/bench?ssl-mode=disabled"
        return gpool.open_pool(url, vendor="mysql", min_conns=CONNECTIONS, max_conns=CONNECTIONS)

    def point(self, id: int) -> Awaitable[Any]:
        return self.pool.fetchrow(POINT, id)


class InThreads(OnTrio):
    """The least that works: no health checks, and no way to cancel a statement."""

    @asynccontextmanager
    async def open(self, port: int) -> AsyncIterator[Any]:
        import pymysql

        self.limiter, idle = trio.CapacityLimiter(CONNECTIONS), SimpleQueue[Any]()
        with ExitStack() as stack:
            for _ in range(CONNECTIONS):
                conn = pymysql.connect(**address(port), autocommit=True, ssl_disabled=True)
                idle.put(stack.enter_context(conn))
            yield idle

    def point(self, id: int) -> Awaitable[Any]:
        return trio.to_thread.run_sync(self._point, id, limiter=self.limiter)

    def _point(self, id: int) -> Any:
        conn = self.pool.get()
        try:
            with conn.cursor() as cursor:
                cursor.execute(POINT, (id,))
                return cursor.fetchone()
        finally:
            self.pool.put(conn)


class Asyncmy(OnUvloop):
    def open(self, port: int) -> Any:
        import asyncmy

        size = {"minsize": CONNECTIONS, "maxsize": CONNECTIONS}
        return asyncmy.create_pool(**address(port), **size, autocommit=True)

    async def point(self, id: int) -> Any:
        async with self.pool.acquire() as conn, conn.cursor() as cursor:
            await cursor.execute(POINT, (id,))
            return await cursor.fetchone()


SIDES: dict[str, Any] = {"gpool": Gpool(), IN_THREADS: InThreads(), "asyncmy": Asyncmy()}


def point(job: Job, tasks: int) -> Figures:
    from integration.support.mysql import run_mysql

    side = SIDES[job.side]

    async def main() -> Figures:
        async with side.open(server.port) as side.pool:
            figures = await crowd(side, tasks, job.seconds, side.point, data.ITEMS)
            assert tuple(await side.point(1234)) == row(1234)
            return figures

    with run_mysql() as server:
        server.run("CREATE DATABASE bench")
        with server.connect("bench") as conn, conn.cursor() as cursor:
            cursor.execute(SCHEMA)
            rows = list(map(row, range(1, data.ITEMS + 1)))
            cursor.executemany("INSERT INTO items VALUES (%s, %s, %s, %s, %s, %s)", rows)
        figures: Figures = side.run(main)
        return figures
