"""Usage: python -m integration.faults SEED|random SECONDS

The seed fixes each task's choices and the order of faults. Timing is the machine's own.
"""

import json
import random
import sys
import tempfile
from functools import partial
from pathlib import Path

import trio

import gpool
from gpool.testing import temporary_server

from ..support.proxy import run_proxy
from ..support.servers import run_sql
from . import checks, consumer, workload
from .failovers import Failovers
from .migrations import SCHEMA, Migrations
from .nemesis import CAP, Consumer, Nemesis
from .record import Record
from .site import Site

TELLERS = 300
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


async def work(site, proxy, consumers, failovers, migrations, compare, seed, seconds, record):
    async with gpool.open_engine() as engine, trio.open_nursery() as watchers:
        routes = [("direct", site.conninfo, site.find_primary), ("proxied", proxy.dsn, None)]
        for name, dsn, hook in routes:
            await engine.open_pool(
                name,
                f"{dsn} target_session_attrs=read-write",
                settings={"application_name": name},
                before_connect=hook,
                **POOL_OPTIONS,
            )
        await watchers.start(workload.count_aloud, engine.pool("proxied"), record)
        watchers.start_soon(checks.watch_caps, site, engine, record)
        async with trio.open_nursery() as nursery:
            stopping = trio.Event()
            nursery.start_soon(checks.watch_memory, seconds, record)
            for number in range(TELLERS):
                teller = workload.Teller(engine, random.Random(f"{seed} {number}"), record)
                nursery.start_soon(teller.run, stopping)
            nursery.start_soon(migrations.run, stopping)
            rng = random.Random(seed)
            nemesis = Nemesis(site, proxy, engine, consumers, failovers, compare, rng, record)
            await nemesis.run(trio.current_time() + seconds)
            stopping.set()
        watchers.cancel_scope.cancel()


async def run(site, proxy, sink, folder, seed, seconds, record):
    at_start = checks.resources(site.conninfo)
    shared = proxy.dsn, str(int(site.can_fail_over)), str(folder / "alarms")
    consumers = {
        "mirror": Consumer("mirror", *shared, sink),
        "copier": Consumer("copier", *shared, json.dumps([sink, str(folder)])),
        "acker": Consumer("acker", *shared, str(folder / "acked")),
    }
    migrations = Migrations(site, seed, record)
    compare = partial(migrations.while_paused, checks.compare_copies, site, sink, folder, record)
    failovers = Failovers(site, proxy, consumers, migrations, sink, folder, record)
    async with trio.open_nursery() as nursery:
        for each in consumers.values():
            await nursery.start(each.run, random.Random(seed), record)
        await work(site, proxy, consumers, failovers, migrations, compare, seed, seconds, record)
        await compare()
        await checks.wait_for_consumers(site, record, 12)
        nursery.cancel_scope.cancel()
    failovers.expect_no_alarm()
    await checks.expect_resources(site.conninfo, at_start, record)


def main(seed, seconds):
    seed = random.randrange(10**6) if seed == "random" else int(seed)
    print(f"seed {seed}, {seconds} s", flush=True)
    with (
        tempfile.TemporaryDirectory(prefix="gpool-") as path,
        Site(Path(path, "lost")) as site,
        temporary_server() as sink,
        run_proxy(site.conninfo) as proxy,
    ):
        if not site.can_fail_over:
            print("no failovers: they need PostgreSQL 17", flush=True)
        run_sql(site.conninfo, workload.SCHEMA)
        run_sql(site.conninfo, SCHEMA)
        arguments = "'acker', 'pgoutput'" + ", failover => true" * site.can_fail_over
        run_sql(site.conninfo, f"SELECT pg_create_logical_replication_slot({arguments})")
        run_sql(sink.conninfo, consumer.SINK_SCHEMA)
        folder = Path(path)
        with (folder / "outcomes").open("w") as outcomes:
            record = Record(outcomes)
            trio.run(run, site, proxy, sink.conninfo, folder, seed, float(seconds), record)
        checks.check_data(site.conninfo, sink.conninfo, folder, record)
    for counts in filter(
        None, (record.operations, record.migrations, record.faults, record.losses)
    ):
        print(", ".join(f"{count} {name}" for name, count in counts.most_common()))
    print(
        f"seed {seed}: {record.operations.total()} operations, {record.faults.total()} faults, "
        f"{record.violations} violations"
    )
    return 1 if record.violations else 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]) if len(sys.argv) == 3 else __doc__)
