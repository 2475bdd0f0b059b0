"""PostgreSQL's own clients, written in C: the most that the server and this machine allow."""

import math
import re
import subprocess
import tempfile
import time

import psycopg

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
