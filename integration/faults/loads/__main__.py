"""Usage: python -m integration.faults.loads SEED|random SECONDS [planted]

With `planted`, it makes one run for each bug in `bugs.py`, and fails unless it catches them all.
"""

import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psycopg
import trio

from gpool.testing import temporary_server

from ...cdc.chunks import BUSY, a_change
from ...support.proxy import run_proxy
from ...support.servers import run_sql
from .bugs import BUGS

SCHEMA = f"""
{BUSY}; CREATE TABLE seed AS TABLE busy; CREATE TABLE other (id int PRIMARY KEY);
CREATE PUBLICATION pub FOR TABLE other, busy
"""
# A commit that asks to be synchronous waits until it is cancelled, streamed and not yet visible.
SETTINGS = {"synchronous_standby_names": "absent", "synchronous_commit": "local"}
RELEASE = """
SELECT pg_cancel_backend(pid) FROM pg_stat_activity
WHERE wait_event = 'SyncRep' AND query_start < now() - interval '0.1 s'
"""
TERMINATE = """
SELECT pg_terminate_backend(pid) FROM pg_stat_activity
WHERE application_name = 'gpool' ORDER BY random() LIMIT 1
"""
LONGEST_LOAD = 60  # Seconds. After that, it has been forgotten or will never end.
CHUNKS, SNAPSHOT = "in chunks", "by one snapshot"


def small(rng):
    return f"{a_change(rng, 'busy')}; {a_change(rng, 'busy')}"


def slow(rng):
    every_tenth = f"UPDATE busy SET n = n + 1 WHERE id % 10 = {rng.randrange(10)}"
    return rng.choice(
        [
            *[f"INSERT INTO busy VALUES ({-rng.randrange(10**6)}, 0); SELECT pg_sleep(0.4)"] * 2,
            *[f"SET LOCAL synchronous_commit = on; {every_tenth}"] * 4,
            "ALTER TABLE busy ALTER n TYPE int USING n + 0; SELECT pg_sleep(0.03)",
            "TRUNCATE busy; INSERT INTO busy SELECT * FROM seed WHERE random() < 0.9",
        ]
    )


async def keep_running(dsn, make_sql, pause):
    while True:
        with suppress(psycopg.OperationalError):
            with await trio.to_thread.run_sync(
                lambda: psycopg.connect(dsn, autocommit=True)
            ) as conn:
                while True:
                    with suppress(psycopg.IntegrityError):
                        await trio.to_thread.run_sync(conn.execute, make_sql())
                    await trio.sleep(pause)
        await trio.sleep(0.05)


class Run:
    def __init__(self, server, proxy, folder, rng, bug):
        self.server, self.proxy, self.rng = server, proxy, rng
        self.arguments = proxy.dsn, server.conninfo, str(Path(folder, "copy")), bug
        self.kinds = [CHUNKS] if bug else [CHUNKS, CHUNKS, CHUNKS, SNAPSHOT]
        self.loads, self.faults, self.violation = Counter(), Counter(), None
        self.last_load = trio.current_time()

    async def until(self, deadline):
        dsn, rng = self.server.conninfo, self.rng
        async with trio.open_nursery() as nursery:
            nursery.start_soon(keep_running, dsn, lambda: small(rng), 0.003)
            nursery.start_soon(keep_running, dsn, lambda: slow(rng), 0.05)
            nursery.start_soon(keep_running, f"{dsn} application_name=x", lambda: RELEASE, 0.05)
            while self.violation is None and (kinds := self.kinds_to_run(deadline)):
                await self.one_life(kind := rng.choice(kinds))
                if trio.current_time() > self.last_load + LONGEST_LOAD:
                    self.violation = f"no load {kind} ends"
            await trio.to_thread.run_sync(self.server.stop, "immediate")  # That frees the writers.
            nursery.cancel_scope.cancel()

    def kinds_to_run(self, deadline):
        """After the deadline the run goes on, until it has checked a load of each kind."""
        if trio.current_time() < deadline:
            return self.kinds
        return [kind for kind in self.kinds if not self.loads[kind]]

    async def one_life(self, kind):
        """Start a consumer, let some faults hit it, and kill it."""
        command = [sys.executable, "-m", f"{__package__}.consumer", str(self.rng.random()), kind]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        process = await trio.lowlevel.open_process([*command, *self.arguments], **pipes)
        async with process.stdout, process.stderr:
            try:
                for _ in range(self.rng.randrange(2, 8)):
                    if not await self.let_it_work(process):
                        break
                    await self.fault()
                await self.let_it_work(process)
            finally:
                process.kill()
            self.faults["kill"] += 1
            if await process.wait() > 0:
                self.violation = b"".join([part async for part in process.stderr]).decode()

    async def let_it_work(self, process):
        """Wait for some progress, so that a slow machine gets as far. Say if it is still alive."""
        with trio.move_on_after(5):
            for _ in range(self.rng.randrange(1, 30)):
                if not (letter := await process.stdout.receive_some(1)):
                    await process.wait()
                    return False
                if letter != b".":
                    self.loads[CHUNKS if letter == b"c" else SNAPSHOT] += 1
                    self.last_load = trio.current_time()
        return True

    async def fault(self):
        kind = self.rng.choices(["cut", "terminate", "crash"], [10, 10, 1])[0]
        self.faults[kind] += 1
        if kind == "cut":
            self.proxy.cut()
        elif kind == "terminate":
            await trio.to_thread.run_sync(run_sql, self.server.conninfo, TERMINATE)
        else:
            await trio.to_thread.run_sync(self.server.stop, "immediate")
            await trio.to_thread.run_sync(self.server.start)


def run(seed, seconds, bug=""):
    async def main():
        run = Run(server, proxy, folder, random.Random(seed), bug)
        await run.until(trio.current_time() + seconds)
        return run

    with tempfile.TemporaryDirectory(prefix="gpool-") as folder:
        with temporary_server(**SETTINGS) as server, run_proxy(server.conninfo) as proxy:
            run_sql(server.conninfo, SCHEMA)
            run_sql(
                server.conninfo, "SELECT pg_create_logical_replication_slot('loads', 'pgoutput')"
            )
            return trio.run(main)


def main(seed, seconds, planted=None):
    seed = random.randrange(10**6) if seed == "random" else int(seed)
    if planted is None:
        found = run(seed, float(seconds))
        print(f"seed {seed}: loads checked {dict(found.loads)}, faults {dict(found.faults)}")
        return found.violation or 0
    missed = 0
    for bug in BUGS if planted == "planted" else [planted]:
        started, found = time.monotonic(), run(seed, float(seconds), bug)
        if found.violation is not None and "AssertionError" in found.violation:
            print(f"{bug}: caught after {time.monotonic() - started:.0f} s", flush=True)
        else:
            print(
                f"{bug}: MISSED in {found.loads.total()} loads", found.violation or "", flush=True
            )
            missed += 1
    return missed


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]) if len(sys.argv) in (3, 4) else __doc__)
