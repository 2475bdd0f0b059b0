"""The works that measure a pool's speed."""

import time
from collections.abc import Awaitable, Callable
from typing import Any

from . import data
from .measure import Figures, Job, percentiles, timing
from .pools import POOLS

CONNECTIONS = 10


def with_pool(job: Job, body: Callable[[Any], Awaitable[Figures]], size: int = CONNECTIONS) -> Any:
    side = POOLS[job.side]

    async def main() -> Figures:
        async with side.open(job.dsn, size) as side.pool:
            return await body(side)

    return side.run(main)


async def crowd(
    side: Any, tasks: int, seconds: float, call: Callable[[int], Awaitable[Any]], span: int
) -> Figures:
    """Have each task make one call after another, with ids up to `span`, and time them all."""
    clock, durations = time.perf_counter, list[float]()

    async def task(number: int) -> None:
        now, id = clock(), number % span
        while now < deadline or not durations:  # Starting the tasks may take all the time.
            started, id = now, (id + tasks) % span
            assert (await call(id + 1))[0] == id + 1
            durations.append((now := clock()) - started)

    deadline = clock() + seconds / 4  # Warming up.
    await side.gather(task, tasks)
    durations.clear()
    deadline, figures = clock() + seconds, Figures()
    with timing(figures):
        await side.gather(task, tasks)
        figures["count"] = len(durations)
    return figures | percentiles(durations)


def point(job: Job, tasks: int) -> Figures:
    async def body(side: Any) -> Figures:
        figures = await crowd(side, tasks, job.seconds, side.point, data.ITEMS)
        assert tuple(await side.point(1234)) == data.row(1234)
        return figures

    return with_pool(job, body)


def insert(job: Job, tasks: int, fsync: bool) -> Figures:
    async def body(side: Any) -> Figures:
        async def set_fsync(value: str) -> None:
            await side.pool.execute(f"ALTER SYSTEM SET fsync = {value}")
            await side.pool.execute("SELECT pg_reload_conf()")
            while await side.pool.fetchval("SHOW fsync") != value:
                await side.sleep(0.01)

        await set_fsync("on" if fsync else "off")
        figures = await crowd(side, tasks, job.seconds, side.insert, data.ITEMS)
        await set_fsync("off")
        assert (
            await side.pool.fetchval("SELECT count(*) FROM logged") > figures["rate"] * job.seconds
        )
        return figures

    return with_pool(job, body)


def thousand(job: Job) -> Figures:
    async def body(side: Any) -> Figures:
        async def call(first: int) -> Any:
            rows = await side.thousand(first)
            assert len(rows) == 1000
            return rows[0]

        figures = await crowd(side, CONNECTIONS, job.seconds, call, data.ITEMS - 1000)
        assert list(map(tuple, await side.thousand(1))) == list(map(data.row, range(1, 1001)))
        return figures

    return with_pool(job, body)


def transaction(job: Job, tasks: int) -> Figures:
    async def body(side: Any) -> Figures:
        calls = 0

        def call(id: int) -> Awaitable[Any]:
            nonlocal calls
            calls += 1
            return side.transact(id)

        # A multiple of the tasks, so that no two ever want one row.
        figures = await crowd(side, tasks, job.seconds, call, data.ITEMS // tasks * tasks)
        gained = "SELECT sum(u.score - i.score) FROM updated u JOIN items i USING (id)"
        assert round(await side.pool.fetchval(gained)) == calls
        return figures

    return with_pool(job, body)


def acquire(job: Job, tasks: int) -> Figures:
    async def body(side: Any) -> Figures:
        held = set()

        async def call(id: int) -> tuple[int]:
            async with side.acquire() as conn:
                assert conn not in held
                held.add(conn)
                await side.checkpoint()  # As any use would; otherwise asyncio's tasks never meet.
                held.remove(conn)
            return (id,)

        return await crowd(side, tasks, job.seconds, call, data.ITEMS)

    return with_pool(job, body)


def bulk(job: Job, method: str, size: int) -> Figures:
    async def body(side: Any) -> Figures:
        rows, send = (
            [data.row(id) for id in range(1, min(size, job.rows) + 1)],
            getattr(side, method),
        )
        await send(rows)
        assert list(map(tuple, await side.pool.fetch("TABLE sink ORDER BY id"))) == rows
        figures, deadline = {"count": 0.0}, time.perf_counter() + job.seconds
        with timing(figures):
            while time.perf_counter() < deadline:
                await send(rows)
                figures["count"] = count = figures["count"] + len(rows)
        assert await side.pool.fetchval("SELECT count(*) FROM sink") == count + len(rows)
        return figures

    return with_pool(job, body, size=1)


def statistics_under_load(job: Job, tasks: int) -> Figures:
    async def body(side: Any) -> Figures:
        durations = []

        def call(id: int) -> Awaitable[Any]:
            started = time.perf_counter()
            assert side.pool.statistics().total_connections == CONNECTIONS
            durations.append(time.perf_counter() - started)
            return side.point(id)

        await crowd(side, tasks, job.seconds, call, data.ITEMS)
        return percentiles(durations)

    return with_pool(job, body)
