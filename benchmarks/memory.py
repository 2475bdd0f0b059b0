"""The works that measure resident memory."""

from contextlib import AsyncExitStack
from typing import Any

from . import data
from .measure import Figures, Job, resident_bytes
from .statements import with_pool


async def _hold_all(pool: Any, count: int, stack: AsyncExitStack) -> list[Any]:
    conns = [await stack.enter_async_context(pool.acquire()) for _ in range(count)]
    for conn in conns:
        assert tuple(await conn.fetchrow(data.POINT, 1)) == data.row(1)
    return conns


def per_connection(job: Job, count: int) -> Figures:
    """Each has run a statement. A first, small pool pays for imports and one-off set-up."""

    async def body(side: Any) -> Figures:
        await side.point(1)
        before = resident_bytes()
        async with side.open(job.dsn, count) as pool:
            async with AsyncExitStack() as stack:
                await _hold_all(pool, count, stack)
            return {"bytes": (resident_bytes() - before) / count}

    return with_pool(job, body, size=1)


def per_waiter(job: Job, count: int) -> Figures:
    """The task and its call are counted too."""

    async def body(side: Any) -> Figures:
        figures, waiting = Figures(), 0

        async def task(number: int) -> None:
            nonlocal waiting
            waiting += 1
            if waiting < count:
                assert (await side.point(1))[0] == 1
            else:
                figures["bytes"] = (resident_bytes() - before) / count
                await stack.aclose()

        async with AsyncExitStack() as stack:
            await _hold_all(side.pool, 1, stack)
            before = resident_bytes()
            await side.gather(task, count)
        return figures

    return with_pool(job, body, size=1)


def per_statement(job: Job, connections: int, statements: int) -> Figures:
    async def body(side: Any) -> Figures:
        texts = [f"{data.POINT} AND {number} >= 0" for number in range(statements)]
        async with AsyncExitStack() as stack:
            conns = await _hold_all(side.pool, connections, stack)
            before = resident_bytes()
            for conn in conns:
                for sql in texts:
                    assert (await conn.fetchrow(sql, 1))[0] == 1
            return {"bytes": (resident_bytes() - before) / connections / statements}

    return with_pool(job, body, size=connections)
