"""Run each side of each work in a new process, in interleaved rounds, on one temporary server."""

import argparse
import json
import subprocess
import sys
from dataclasses import asdict

from psycopg.conninfo import conninfo_to_dict

from gpool.testing import temporary_server
from integration.support.pgbouncer import run_pgbouncer
from integration.support.servers import run_sql

from . import changes, data, report
from .measure import Job
from .statements import CONNECTIONS
from .works import WORKS

SETTINGS = {
    "max_connections": 250,
    "shared_buffers": "512MB",
    # Keeps checkpoints and vacuums from falling into one side's run.
    "max_wal_size": "8GB",
    "checkpoint_timeout": "1d",
    "autovacuum": "off",
}


def read_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("make bench ARGS=", description=__doc__)
    parser.add_argument("works", nargs="*", help=f"any of: {', '.join(WORKS)}")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--seconds", type=float, default=1, help="of each timed run")
    parser.add_argument("--rows", type=int, default=200_000, help="in a backlog of changes")
    parser.add_argument("--goals", action="store_true", help="only the sides that have a floor")
    parser.add_argument("--smoke", action="store_true", help="only see that everything runs")
    parser.add_argument("--publish", action="store_true", help="rewrite the published figures")
    arguments = parser.parse_args()
    if unknown := set(arguments.works).difference(WORKS):
        parser.error(f"no work {min(unknown)!r}; choose from {', '.join(WORKS)}")
    if arguments.publish and (arguments.works or arguments.goals or arguments.smoke):
        parser.error("--publish needs a whole run")
    if arguments.smoke:
        arguments.rounds, arguments.seconds, arguments.rows = 1, 0.2, 1000
    return arguments


def as_url(conninfo: str) -> str:
    return "postgresql://{user}@{host}:{port}/{dbname}".format(**conninfo_to_dict(conninfo))


def measure(name: str, direct: str, bounced: str, arguments: argparse.Namespace) -> report.Rounds:
    work, rows = WORKS[name], -(-arguments.rows // 100) * 100
    judged = {side for goal in work.goals for side in (goal.side, goal.peer)}
    sides = [side for side in work.sides if not arguments.goals or side in judged]
    rounds: report.Rounds = {side: [] for side in sides}
    if work.backlog:
        changes.write_backlog(direct, rows, work.backlog)
    for number in range(arguments.rounds):
        print(f"{work.title}: round {number + 1}", file=sys.stderr)
        for side in reversed(sides) if number % 2 else sides:
            if not work.backlog:
                run_sql(direct, data.RESET)
                run_sql(direct, "CHECKPOINT")
            job = Job(side, bounced if "PgBouncer" in side else direct, arguments.seconds, rows)
            command = [sys.executable, "-m", "benchmarks.worker", name, json.dumps(asdict(job))]
            rounds[side].append(json.loads(subprocess.check_output(command)))
    run_sql(direct, "SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots")
    return rounds


def main() -> None:
    arguments = read_arguments()
    with (
        temporary_server(**SETTINGS) as server,
        run_pgbouncer(server.conninfo, CONNECTIONS) as bouncer,
    ):
        run_sql(server.conninfo, data.SCHEMA)
        [(version,)] = run_sql(server.conninfo, "SHOW server_version")
        urls = as_url(server.conninfo), as_url(bouncer)
        results = {name: measure(name, *urls, arguments) for name in arguments.works or WORKS}
    results = {name: rounds for name, rounds in results.items() if rounds}
    print(report.tables(results))
    if arguments.publish:
        report.publish(results, version.split()[0], arguments.rounds, arguments.seconds)


if __name__ == "__main__":
    main()
