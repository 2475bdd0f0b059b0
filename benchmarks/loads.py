"""The works that measure loading existing rows, by one snapshot and in chunks."""

import time

import psycopg
import trio

from . import data, limits
from .measure import Figures, Job, percentiles, timing

CHUNKS, SNAPSHOT = "gpool, in chunks", "gpool, one snapshot"


def _prepare(job: Job) -> int:
    """Fill the table `loaded` unless an earlier run has, and return how many rows it has."""
    rows = 3 * job.rows
    with psycopg.connect(job.dsn, autocommit=True) as conn:
        while conn.execute("SELECT 1 FROM pg_replication_slots WHERE active").fetchone():
            time.sleep(0.01)
        conn.execute("SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots")
        if conn.execute("SELECT to_regclass('loaded')").fetchone() == (None,):
            conn.execute("CREATE TABLE loaded (LIKE items INCLUDING ALL)")
            conn.execute(f"INSERT INTO loaded {data.select(1, rows)}")
            conn.execute("CREATE TABLE live (LIKE items); ALTER TABLE live REPLICA IDENTITY FULL")
            conn.execute("CREATE PUBLICATION loaded FOR TABLE loaded, live")
            conn.execute("VACUUM ANALYZE loaded")
            conn.execute("CHECKPOINT")
    return rows


async def _load(job: Job, rows: int, figures: Figures, delays: list[float] | None) -> None:
    import gpool

    options = {"slot_name": "run", "publication_name": "loaded", "create_slot": True}
    async with gpool.open_subscriber(job.dsn, **options) as subscriber:
        async with subscriber.subscribe(incremental=job.side == CHUNKS) as stream:
            total, read, end = 0, gpool.cdc.Op.READ, gpool.cdc.Op.SNAPSHOT_END
            ended = None
            if delays is not None:
                await anext(stream)  # The writer has started.
            with timing(figures):
                stream.request_snapshot("loaded")
                async for batch in stream.batches():
                    for event in batch:
                        if event.op is read:
                            total += int(event.after["id"])
                        elif event.op is end:
                            ended = time.time()
                        elif delays is not None and event.commit_time is not None:
                            committed = event.commit_time.timestamp()
                            # Changes that queued behind the load count too.
                            if ended is not None and committed > ended:
                                stream.stop()
                            delays.append(time.time() - committed)
                    if ended is not None and delays is None:
                        break
    assert total == rows * (rows + 1) // 2


def rate(job: Job) -> Figures:
    figures: Figures = {"count": (rows := _prepare(job))}
    trio.run(_load, job, rows, figures, None)
    return figures


def delay(job: Job) -> Figures:
    """From a live change's commit to its handler, while another table is being loaded."""
    rows, delays = _prepare(job), list[float]()
    insert = f"INSERT INTO live {data.select(1, 1)}"
    with limits.start_pgbench(job.dsn, insert, "-R500", "-T600") as writer:
        try:
            trio.run(_load, job, rows, {"count": rows}, delays)
        finally:
            writer.terminate()
    return percentiles(delays)
