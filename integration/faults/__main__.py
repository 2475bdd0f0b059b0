"""Usage: python -m integration.faults SEED|random SECONDS

The seed fixes each task's choices and the order of faults. Timing is the machine's own.
"""

import random
import sys
import tempfile
from pathlib import Path

import trio

import gpool
from gpool.testing import temporary_server

from ..support.proxy import run_proxy
from ..support.servers import run_sql
from . import checks, consumer, workload
from .nemesis import CAP, Consumer, Nemesis
from .record import Record

TELLERS = 300
SETTINGS = {
    "fsync": "on",
    "synchronous_commit": "on",
    "wal_sender_timeout": "2s",
    "deadlock_timeout": "50ms",
    "log_min_messages": "fatal",
}
POOL_OPTIONS = {
    "max_conns": CAP,
    "min_conns": 2,
    "max_conn_lifetime": 20,
    "ping_after_idle": 0.5,
    "health_check_period": 1,
    "connect_timeout": 2,
    "cleanup_timeout": 2,
    "acquire_timeout": 3,
    # On a slow machine a longer queue never drains: short deadlines all pass in it, not in a
    # statement, and the wait outlasts acquire_timeout though the pool is well.
    "max_waiting": 30,
}


async def work(server, proxy, consumers, seed, seconds, record):
    async with gpool.open_engine() as engine, trio.open_nursery() as watchers:
        for name, dsn in [("direct", server.conninfo), ("proxied", proxy.dsn)]:
            await engine.open_pool(name, dsn, settings={"application_name": name}, **POOL_OPTIONS)
        await watchers.start(workload.count_aloud, engine.pool("proxied"), record)
        watchers.start_soon(checks.watch_caps, server.conninfo, engine, record)
        async with trio.open_nursery() as nursery:
            stopping = trio.Event()
            nursery.start_soon(checks.watch_memory, seconds, record)
            for number in range(TELLERS):
                teller = workload.Teller(engine, random.Random(f"{seed} {number}"), record)
                nursery.start_soon(teller.run, stopping)
            nemesis = Nemesis(server, proxy, engine, consumers, random.Random(seed), record)
            await nemesis.run(trio.current_time() + seconds)
            stopping.set()
        watchers.cancel_scope.cancel()


async def run(server, proxy, sink, folder, seed, seconds, record):
    source = server.conninfo
    at_start = checks.resources(source)
    consumers = {
        "mirror": Consumer("mirror", proxy.dsn, sink),
        "acker": Consumer("acker", proxy.dsn, str(folder / "acked")),
    }
    async with trio.open_nursery() as nursery:
        for each in consumers.values():
            await nursery.start(each.run, random.Random(seed), record)
        await work(server, proxy, consumers, seed, seconds, record)
        await checks.wait_for_consumers(source, record)
        nursery.cancel_scope.cancel()
    await checks.expect_resources(source, at_start, record)


def main(seed, seconds):
    seed = random.randrange(10**6) if seed == "random" else int(seed)
    print(f"seed {seed}, {seconds} s", flush=True)
    with (
        temporary_server(**SETTINGS) as server,
        temporary_server() as sink,
        run_proxy(server.conninfo) as proxy,
        tempfile.TemporaryDirectory(prefix="gpool-") as path,
    ):
        run_sql(server.conninfo, workload.SCHEMA)
        run_sql(server.conninfo, "SELECT pg_create_logical_replication_slot('acker', 'pgoutput')")
        run_sql(sink.conninfo, consumer.SINK_SCHEMA)
        folder = Path(path)
        with (folder / "outcomes").open("w") as outcomes:
            record = Record(outcomes)
            trio.run(run, server, proxy, sink.conninfo, folder, seed, float(seconds), record)
        checks.check_data(server.conninfo, sink.conninfo, folder, record)
    for counts in (record.operations, record.faults):
        print(", ".join(f"{count} {name}" for name, count in counts.most_common()))
    print(
        f"seed {seed}: {record.operations.total()} operations, {record.faults.total()} faults, "
        f"{record.violations} violations"
    )
    return 1 if record.violations else 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]) if len(sys.argv) == 3 else __doc__)
