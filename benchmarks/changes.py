"""The works that measure a change stream. A backlog is read from a copy of one slot."""

import struct
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any

import psycopg
import trio

from . import data, limits
from .measure import Figures, Job, percentiles, timing

_POSTGRES_EPOCH = 946_684_800


def write_backlog(dsn: str, rows: int, per_transaction: int) -> None:
    """Leave `rows` changes in the slot `backlog`, and the same rows in the table."""
    with psycopg.connect(dsn, autocommit=True) as conn:
        conn.execute("SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots")
        conn.execute("TRUNCATE changes")
        conn.execute("SELECT pg_create_logical_replication_slot('backlog', 'pgoutput')")
        insert = f"INSERT INTO changes {data.select('low', f'low + {per_transaction} - 1')}"
        loop = f"FOR low IN 1..{rows} BY {per_transaction} LOOP {insert}; COMMIT; END LOOP"
        conn.execute(f"DO $$ BEGIN {loop}; END $$")
        conn.execute("VACUUM ANALYZE changes")
        conn.execute("CHECKPOINT")


@contextmanager
def _slot(dsn: str, creation: str) -> Iterator[None]:
    with psycopg.connect(dsn, autocommit=True) as conn:
        conn.execute(creation)
        yield
        while conn.execute("SELECT 1 FROM pg_replication_slots WHERE slot_name = 'run'").fetchone():
            with suppress(psycopg.errors.ObjectInUse):  # Its sender is still on the way out.
                conn.execute("SELECT pg_drop_replication_slot('run')")


def _subscribe(
    dsn: str, handle: Callable[[Any], Any], typed: bool, snapshot: bool, buffer: int = 256
) -> None:
    import gpool

    async def main() -> None:
        options = {"slot_name": "run", "publication_name": "changes", "typed": typed}
        async with gpool.open_subscriber(dsn, buffer=buffer, **options) as subscriber:
            async with subscriber.subscribe(snapshot=snapshot) as stream:
                await handle(stream)

    trio.run(main)


@contextmanager
def _psycopg2_stream(dsn: str) -> Iterator[Any]:
    import psycopg2.extras

    factory = psycopg2.extras.LogicalReplicationConnection
    with closing(psycopg2.connect(dsn, connection_factory=factory)) as conn:
        cursor = conn.cursor()
        options = {"proto_version": "1", "publication_names": "changes"}
        cursor.start_replication("run", options=options)
        yield cursor


def _consume(cursor: Any, on_message: Callable[[Any], None]) -> None:
    from psycopg2.extras import StopReplication

    with suppress(StopReplication):
        cursor.consume_stream(on_message)


def _read_with_gpool(job: Job, figures: Figures) -> None:
    wanted = job.rows * (job.rows + 1) // 2

    async def by_batch(stream: Any) -> None:
        total = 0
        with timing(figures):
            async for batch in stream.batches():
                for event in batch:
                    if (after := event.after) is not None:
                        total += int(after["id"])
                if total >= wanted:
                    break
        assert total == wanted

    async def one_by_one(stream: Any) -> None:
        total = 0
        with timing(figures):
            async for event in stream:
                if (total := total + int(event.after["id"])) >= wanted:
                    break
        assert total == wanted

    handle = one_by_one if "one at a time" in job.side else by_batch
    buffer = 2000 if "buffer=2000" in job.side else 256
    _subscribe(job.dsn, handle, "typed" in job.side, "loading" in job.side, buffer)


def _read_with_pypgoutput(job: Job, figures: Figures) -> None:
    from psycopg2.extras import StopReplication
    from pypgoutput import decoders

    names, total, wanted = list[str](), 0, job.rows * (job.rows + 1) // 2

    def on_message(message: Any) -> None:
        nonlocal total
        kind = (payload := message.payload)[:1]
        if kind == b"I":
            values = decoders.Insert(payload).new_tuple.column_data
            total += int({n: v.col_data for n, v in zip(names, values, strict=True)}["id"])
        elif kind == b"B":
            decoders.Begin(payload)
        elif kind == b"R":
            names[:] = [column.name for column in decoders.Relation(payload).columns]
        elif kind == b"C":
            message.cursor.send_feedback(flush_lsn=decoders.Commit(payload).lsn)
            if total >= wanted:
                raise StopReplication

    with _psycopg2_stream(job.dsn) as cursor, timing(figures):
        _consume(cursor, on_message)
    assert total == wanted


def backlog(job: Job) -> Figures:
    figures: Figures = {"count": job.rows}
    copy = (
        "" if "loading" in job.side else "SELECT pg_copy_logical_replication_slot('backlog', 'run')"
    )
    with _slot(job.dsn, copy):
        if job.side == "pg_recvlogical":
            return limits.pg_recvlogical(job)
        (_read_with_gpool if job.side.startswith("gpool") else _read_with_pypgoutput)(job, figures)
    return figures


def latency(job: Job, commits_per_second: int) -> Figures:
    """From the commit time that the server records to the handler, on the one clock."""
    delays, count = list[float](), int(commits_per_second * job.seconds * 2.5)
    insert = f"INSERT INTO changes {data.select(1, 1)}"

    def writer() -> subprocess.Popen[str]:
        return limits.start_pgbench(job.dsn, insert, f"-R{commits_per_second}", f"-t{count}")

    async def handle(stream: Any) -> None:
        with writer():
            async for event in stream:
                delays.append(time.time() - event.commit_time.timestamp())
                if len(delays) == count:
                    break

    def on_event(event: Any) -> None:
        delays.append(time.time() - event.commit_time.timestamp())

    def on_commit(payload: bytes) -> None:
        [committed] = struct.unpack_from("!q", payload, 18)
        delays.append(time.time() - _POSTGRES_EPOCH - committed / 1e6)

    def on_message(message: Any) -> None:
        from psycopg2.extras import StopReplication

        if message.payload[:1] == b"C":
            on_commit(message.payload)
            message.cursor.send_feedback(flush_lsn=message.data_start)
            if len(delays) == count:
                raise StopReplication

    with _slot(job.dsn, "SELECT pg_create_logical_replication_slot('run', 'pgoutput')"):
        if job.side == "gpool":
            _subscribe(job.dsn, handle, typed=False, snapshot=False)
        elif job.side == "decoded trio":
            with limits.replication(job.dsn) as pgconn, writer():
                trio.run(limits.decoded_commits, pgconn, count, on_event)
        elif "trio" in job.side:
            read = limits.commits_by_channel if "channel" in job.side else limits.commits
            with limits.replication(job.dsn) as pgconn, writer():
                trio.run(read, pgconn, count, on_commit)
        else:
            with _psycopg2_stream(job.dsn) as cursor, writer():
                _consume(cursor, on_message)
    assert len(delays) == count
    return percentiles(delays[count // 5 :])  # The first fifth is warming up.
