"""Usage: python -m integration.relay.faults SEED|random SECONDS

Each kind of fault strikes at least once, however few the seconds. The seed fixes their order, and
timing is the machine's own.
"""

import json
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, suppress
from pathlib import Path

import nats

from gpool.testing import temporary_server

from ...support.nats import run_nats, with_jetstream
from ...support.servers import run_sql
from . import workload
from .relay import FENCED

PATIENCE = 120
# The faults of one round strike together.
ROUNDS = [("relay",), ("leader",), ("postgres",), ("freeze",)]
MIXED_ROUNDS = [("leader", "relay"), ("postgres", "relay"), ("leader", "postgres")]
_CONFIRMED = (
    "SELECT FROM pg_replication_slots WHERE slot_name = 'bank' AND confirmed_flush_lsn >= %s"
)


class Violation(Exception):
    pass


class Run:
    def __init__(self, stack, seed, seconds):
        self._stack, self._rng, self._seconds = stack, random.Random(seed), seconds
        self._folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="gpool-")))
        self._servers = {server.name: server for server in stack.enter_context(run_nats(3))}
        self._urls = [server.url for server in self._servers.values()]
        self._postgres = stack.enter_context(temporary_server(fsync="on", wal_sender_timeout="3s"))
        self._dsn = self._postgres.conninfo
        self._consumers = []
        self.faults = Counter()

    def _own(self, process):
        self._stack.enter_context(process)
        self._stack.callback(process.kill)
        return process

    def _spawn(self, module, *args, **options):
        command = [sys.executable, "-m", f"{__package__}.{module}", *args, ",".join(self._urls)]
        return self._own(subprocess.Popen(command, stdin=subprocess.PIPE, **options))

    def _start_relay(self):
        self._relay = self._spawn("relay", self._dsn)

    def _start_consumer(self):
        self._consumers.append(self._spawn("consumer", stdout=subprocess.PIPE))

    def _start_pgbench(self):
        arguments = self._rng.randrange(10**6), self._seconds + 10 * PATIENCE
        self._pgbench = self._own(workload.start_pgbench(self._dsn, self._folder, *arguments))

    def _until(self, condition, what):
        deadline = time.monotonic() + PATIENCE
        while not (value := condition()):
            if self._relay.poll() is not None:
                raise Violation(f"the relay stopped by itself, with status {self._relay.poll()}")
            if time.monotonic() > deadline:
                raise Violation(f"waited {PATIENCE} s for {what}")
            time.sleep(0.15)  # Each look is a new connection, which takes CPU from the relay.
        return value

    def _stream(self, condition, what):
        def describe():
            with suppress(nats.errors.Error, TimeoutError):
                info = with_jetstream(self._urls, lambda js: js.stream_info("bank"), timeout=1)
                return info.cluster.leader and condition(info) and info

        return self._until(describe, what)

    def _catch_up(self, prefix="mark"):
        emit = "SELECT pg_logical_emit_message(true, %s, '')::text"
        [(lsn,)] = run_sql(self._dsn, emit, prefix)
        self._until(lambda: run_sql(self._dsn, _CONFIRMED, lsn), "the relay to catch up")

    def _strike_while_busy(self):
        """Return as a large batch is being stored, which is when a fault can do most harm."""
        start = self._stream(bool, "a leader").state.last_seq + self._rng.randrange(20, 400)
        run_sql(self._dsn, workload.BURST)
        return self._stream(lambda info: info.state.last_seq > start, "the burst")

    def _expect_whole_replicas(self):
        """A replica that has fallen out of step still calls itself current, so ask each."""
        servers = self._servers.values()
        end = max(server.last_sequence() for server in servers)
        self._until(lambda: all(s.last_sequence() >= end for s in servers), "every replica")

    def _round(self, faults):
        leader = self._servers[self._strike_while_busy().cluster.leader]
        old = self._relay
        if old.poll() is not None or self._pgbench.poll() is not None:
            log = (self._folder / "pgbench.log").read_text()
            raise Violation(f"the relay or pgbench stopped by itself. pgbench said:\n{log[-1000:]}")
        if "leader" in faults:
            leader.kill()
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
        self._catch_up()  # On two servers, if the leader was killed.
        if "leader" in faults:
            leader.start()
        if "freeze" in faults:
            old.send_signal(signal.SIGCONT)
            self._until(lambda: old.poll() is not None, "the replaced relay to stop")
            if old.returncode != FENCED:
                raise Violation("the replaced relay stopped with something other than FencedError")
        self.faults.update(faults)
        self._expect_whole_replicas()

    def strike(self):
        workload.create_tables(self._dsn)
        self._start_pgbench()
        self._start_relay()
        self._stream(lambda info: info.state.last_seq > 100, "the load to begin")
        self._relay.kill()
        self.faults["relay"] += 1
        self._start_relay()
        self._start_consumer()
        self._catch_up()
        deadline = time.monotonic() + self._seconds
        for faults in self._rng.sample(ROUNDS, len(ROUNDS)):
            self._round(faults)
        self._start_consumer()
        while time.monotonic() < deadline:
            self._round(self._rng.choice(ROUNDS + MIXED_ROUNDS))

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
        return counts


def main(seed, seconds):
    seed = random.randrange(10**6) if seed == "random" else int(seed)
    print(f"seed {seed}, {seconds} s", flush=True)
    with ExitStack() as stack:
        run = Run(stack, seed, int(seconds))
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
    sys.exit(main(*sys.argv[1:]) if len(sys.argv) == 3 else __doc__)
