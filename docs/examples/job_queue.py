"""A job queue in a table. Workers claim jobs with SKIP LOCKED, and sleep until notified.

The table is the truth, and a notification only says "look again". A job stays locked while it
runs, so it goes back to the queue if its worker dies or is cancelled.
"""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

import trio

import gpool
from gpool.postgres import Pool, Transaction
from gpool.testing import temporary_server

SCHEMA = """
CREATE TABLE jobs (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    payload jsonb NOT NULL,
    error text
);
CREATE INDEX ON jobs (id) WHERE error IS NULL;
"""
CLAIM = (
    "SELECT id, payload FROM jobs WHERE error IS NULL ORDER BY id LIMIT 1 FOR UPDATE SKIP LOCKED"
)

# A job that a dead worker gave back sends no notification, so idle workers also look this often.
RECHECK = 30


@dataclass(frozen=True)
class Job:
    id: int
    payload: dict[str, Any]


Handler = Callable[[Transaction, Job], Awaitable[None]]


async def enqueue(db: gpool.Executor, payload: dict[str, Any]) -> None:
    """Add a job. In a transaction, both it and the notification wait for the commit."""
    await db.execute(
        "WITH job AS (INSERT INTO jobs (payload) VALUES ($1)) SELECT pg_notify('jobs', '')", payload
    )


async def run_one(pool: Pool, handle: Handler) -> bool:
    """Run the oldest free job, and say whether there was one."""
    async with pool.transaction() as tx:
        job = await tx.fetchrow(CLAIM, into=Job)
        if job is None:
            return False
        try:
            async with tx.transaction() as savepoint:  # Undoes a failed job, but keeps its lock.
                await handle(savepoint, job)
        except Exception as error:
            await tx.execute("UPDATE jobs SET error = $1 WHERE id = $2", repr(error), job.id)
        else:
            await tx.execute("DELETE FROM jobs WHERE id = $1", job.id)
    return True


async def serve(pool: Pool, handle: Handler, workers: int) -> None:
    """Run jobs until cancelled or cut off. It uses a connection a worker, and one to listen."""
    news = trio.Event()

    async def work() -> None:
        while True:
            since_looking = news  # Taken first, so that a job added during the look wakes us.
            if not await run_one(pool, handle):
                with trio.move_on_after(RECHECK):
                    await since_looking.wait()

    async with pool.notifications("jobs") as notifications, trio.open_nursery() as nursery:
        for _ in range(workers):
            nursery.start_soon(work)
        async for _ in notifications:  # A gap means "look again" too.
            news.set()
            news = trio.Event()


async def store_square(tx: Transaction, job: Job) -> None:
    """What this writes commits together with the job's removal, so it happens exactly once."""
    await tx.execute("INSERT INTO squares VALUES ($1::int * $1::int)", job.payload["n"])


async def main(dsn: str) -> None:
    async with gpool.open_pool(dsn, max_conns=6) as pool:
        await pool.execute(SCHEMA + "CREATE TABLE squares (square int)")
        async with trio.open_nursery() as nursery:
            nursery.start_soon(serve, pool, store_square, 4)
            for n in [*range(1, 21), "not a number"]:
                await enqueue(pool, {"n": n})
            while await pool.fetchval("SELECT count(*) FROM jobs WHERE error IS NULL"):
                await trio.sleep(0.05)
            nursery.cancel_scope.cancel()
        print("done:", await pool.fetchval("SELECT count(*) FROM squares"))
        for job_id, error in await pool.fetch("SELECT id, error FROM jobs"):
            print(f"job {job_id} failed: {error}")


if __name__ == "__main__":
    with temporary_server() as server:
        trio.run(main, server.conninfo)
