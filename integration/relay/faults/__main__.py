"""Usage: python -m integration.relay.faults SEED|random SECONDS nats|kafka

Each kind of fault strikes at least once, however few the seconds. The seed fixes their order, and
timing is the machine's own.
"""

import itertools
import json
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from gpool.testing import temporary_server

from ...support.servers import run_sql
from . import workload
from .relay import FENCED
from .targets import TARGETS

PATIENCE = 120
_CONFIRMED = (
    "SELECT FROM pg_replication_slots WHERE slot_name = 'bank' AND confirmed_flush_lsn >= %s"
)


class Violation(Exception):
    pass


class Run:
    def __init__(self, stack, seed, seconds, broker):
        self._stack, self._rng, self._seconds = stack, random.Random(seed), seconds
        self._folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="gpool-")))
        self._target = TARGETS[broker](stack, self._until)
        self._postgres = stack.enter_context(temporary_server(fsync="on", wal_sender_timeout="3s"))
        self._dsn = self._postgres.conninfo
        self._consumers = []
        self.faults = Counter()

    def _own(self, process):
        self._stack.enter_context(process)
        self._stack.callback(process.kill)
        return process

    def _spawn(self, module, *args, **options):
        command = [sys.executable, "-m", f"{__package__}.{module}", *args, self._target.address]
        return self._own(subprocess.Popen(command, stdin=subprocess.PIPE, **options))

    def _start_relay(self):
        self._relay = self._spawn("relay", self._dsn)

    def _start_consumer(self):
        self._consumers.append(self._spawn(self._target.consumer, stdout=subprocess.PIPE))

    def _start_pgbench(self):
        arguments = self._rng.randrange(10**6), self._seconds + 10 * PATIENCE
        self._pgbench = self._own(workload.start_pgbench(self._dsn, self._folder, *arguments))

    def _until(self, condition, what, pause=0.15):
        deadline = time.monotonic() + PATIENCE
        while not (value := condition()):
            if self._relay.poll() is not None:
                raise Violation(f"the relay stopped by itself, with status {self._relay.poll()}")
            if time.monotonic() > deadline:
                raise Violation(f"waited {PATIENCE} s for {what}")
            time.sleep(pause)  # Most looks are a new connection, which takes CPU from the relay.
        return value

    def _catch_up(self, prefix="mark"):
        emit = "SELECT pg_logical_emit_message(true, %s, '')::text"
        [(lsn,)] = run_sql(self._dsn, emit, prefix)
        self._until(lambda: run_sql(self._dsn, _CONFIRMED, lsn), "the relay to catch up")

    def _round(self, faults):
        """The faults strike together, as a large batch is on its way and they can do most harm."""
        servers = [each for role, each in self._target.servers_by_role().items() if role in faults]
        burst = partial(run_sql, self._dsn, workload.BURST)
        self._target.overhear(burst, self._rng.randrange(20, 400))
        old = self._relay
        if old.poll() is not None or self._pgbench.poll() is not None:
            log = (self._folder / "pgbench.log").read_text()
            raise Violation(f"the relay or pgbench stopped by itself. pgbench said:\n{log[-1000:]}")
        for server in servers:
            server.kill()
        if "relay" in faults:
            old.kill()
        if "freeze" in faults:
            old.send_signal(signal.SIGSTOP)
        if "postgres" in faults:
            self._postgres.stop("immediate")
            self._pgbench.kill()
            self._postgres.start()
            self._start_pgbench()
        if "relay" in faults or "freeze" in faults:
            self._start_relay()
        self._catch_up()  # On two servers, if one was killed.
        for server in servers:
            server.start()
        if "freeze" in faults:
            old.send_signal(signal.SIGCONT)
            self._until(lambda: old.poll() is not None, "the replaced relay to stop")
            if old.returncode != FENCED:
                raise Violation("the replaced relay stopped with something other than FencedError")
        self.faults.update(faults)
        self._target.wait_until_whole()

    def strike(self):
        workload.create_tables(self._dsn)
        self._start_pgbench()
        self._start_relay()
        self._target.wait_for_the_load()
        self._relay.kill()
        self.faults["relay"] += 1
        self._start_relay()
        self._start_consumer()
        self._catch_up()
        deadline = time.monotonic() + self._seconds
        roles = self._target.roles
        alone = [(fault,) for fault in ("relay", "postgres", "freeze", *roles)]
        mixed = [("postgres", "relay"), *itertools.product(roles, ("relay", "postgres"))]
        for faults in self._rng.sample(alone, len(alone)):
            self._round(faults)
        self._start_consumer()
        while time.monotonic() < deadline:
            self._round(self._rng.choice(alone + mixed))

    def check(self):
        self._pgbench.kill()
        busy = "SELECT FROM pg_stat_activity WHERE application_name = 'pgbench'"
        self._until(lambda: not run_sql(self._dsn, busy), "pgbench's sessions to end")
        self._start_consumer()
        self._catch_up("end")
        expected = workload.checksums(self._dsn)
        for consumer in self._consumers:
            self._until(lambda c=consumer: c.poll() is not None, "a consumer to reach the end")
            if consumer.returncode:
                raise Violation("a consumer failed")
            found, counts, violations = json.load(consumer.stdout)
            if violations or found != expected:
                raise Violation("\n".join([*violations, f"source {expected}", f"copy   {found}"]))
        for table, checksum in expected.items():
            print(f"{table}: {checksum}, in the source and in {len(self._consumers)} consumers")
        print(self._target.summary())
        return counts


def main(seed, seconds, broker):
    seed = random.randrange(10**6) if seed == "random" else int(seed)
    print(f"seed {seed}, {seconds} s, into {broker}", flush=True)
    with ExitStack() as stack:
        run = Run(stack, seed, int(seconds), broker)
        try:
            run.strike()
            counts = run.check()
        except Violation as violation:
            return f"seed {seed}: VIOLATION after {dict(run.faults)}: {violation}"
    changes, loads = sum(counts.get(op, 0) for op in "cudt"), counts["load"]
    print(", ".join(f"{count} {name}" for name, count in run.faults.most_common()))
    print(
        f"seed {seed}: {changes} changes, {loads} table loads, {run.faults.total()} faults, passed"
    )
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]) if len(sys.argv) == 4 else __doc__)
