"""The most that the server, this machine and trio allow: clients in C, and bare loops."""

import math
import re
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import psycopg
import trio
from psycopg.pq.abc import PGconn

from gpool.cdc import Event
from gpool.postgres._pgoutput.sequencer import Sequencer
from gpool.testing._programs import find_programs

from . import data
from .measure import Figures, Job


def start_pgbench(dsn: str, script: str, *options: str) -> subprocess.Popen[str]:
    command = [find_programs() / "pgbench", "-n", "-Mprepared", "-f-", *options, dsn]
    with tempfile.TemporaryFile("w+") as file:
        file.write(f"{script};\n")
        file.seek(0)
        return subprocess.Popen(command, stdin=file, stdout=subprocess.PIPE, text=True)


def pgbench(job: Job, connections: int) -> Figures:
    script = f"\\set id random(1, {data.ITEMS})\n{data.POINT.replace('$1', ':id')}"
    with start_pgbench(job.dsn, script, f"-c{connections}", f"-T{math.ceil(job.seconds)}") as bench:
        found = re.search(r"tps = ([\d.]+)", bench.communicate()[0])
    assert found and bench.returncode == 0
    return {"rate": float(found[1])}


def pg_recvlogical(job: Job) -> Figures:
    with psycopg.connect(job.dsn) as conn:
        [(end,)] = conn.execute("SELECT pg_current_wal_flush_lsn()::text")
    options = f"-S run --start -f - -F 0 -E {end} -o proto_version=1 -o publication_names=changes"
    command = [find_programs() / "pg_recvlogical", "-d", job.dsn, *options.split()]
    with tempfile.TemporaryFile() as file:
        started = time.perf_counter()
        subprocess.run(command, stdout=file, check=True)
        rate = job.rows / (time.perf_counter() - started)
        file.seek(0)
        assert file.read().count(b"@example.com") == job.rows
    return {"rate": rate}


@contextmanager
def replication(dsn: str) -> Iterator[PGconn]:
    pgconn = psycopg.pq.PGconn.connect(f"{dsn}?replication=database".encode())
    try:
        options = b"(proto_version '1', publication_names 'changes')"
        started = pgconn.exec_(b"START_REPLICATION SLOT run LOGICAL 0/0 " + options)
        assert started.status == psycopg.pq.ExecStatus.COPY_BOTH
        yield pgconn
    finally:
        pgconn.finish()


async def commits(pgconn: PGconn, count: int, handle: Callable[[bytes], None]) -> None:
    """Hand over `count` Commit messages, decoding and confirming nothing."""
    while count:
        size, frame = pgconn.get_copy_data(1)
        assert size >= 0
        if not size:
            await trio.lowlevel.wait_readable(pgconn.socket)
            pgconn.consume_input()
        elif (payload := frame.tobytes()[25:]).startswith(b"C"):
            handle(payload)
            count -= 1


async def decoded_commits(pgconn: PGconn, count: int, handle: Callable[[Event], None]) -> None:
    """Hand over `count` events from gpool's decoder, recording and confirming nothing."""
    sequencer = Sequencer((0, 0))
    while count > 0:
        await trio.lowlevel.wait_readable(pgconn.socket)
        pgconn.consume_input()
        while (got := pgconn.get_copy_data(1))[0] > 0:
            sequencer.feed(got[1].tobytes())
        for event in sequencer.take_events():
            handle(event)
            count -= 1


async def commits_by_channel(pgconn: PGconn, count: int, handle: Callable[[bytes], None]) -> None:
    send, receive = trio.open_memory_channel[bytes](count)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(commits, pgconn, count, send.send_nowait)
        for _ in range(count):
            handle(await receive.receive())
