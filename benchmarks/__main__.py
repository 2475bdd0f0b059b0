"""Run each side of each work in a new process, in interleaved rounds, on one temporary server."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

from psycopg.conninfo import conninfo_to_dict

from gpool.testing import temporary_server
from integration.support.pgbouncer import run_pgbouncer
from integration.support.servers import run_sql

from . import changes, data, report
from .measure import Figures, Job
from .statements import CONNECTIONS
from .works import WORKS, Work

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
    parser.add_argument("--side", action="append", help="only this side; may be repeated")
    parser.add_argument("--goals", action="store_true", help="only the sides that are in a ratio")
    parser.add_argument("--against", metavar="COMMIT", help="compare gpool with its former self")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=0.8, help="of each timed run")
    parser.add_argument("--rows", type=int, default=100_000, help="in a backlog of changes")
    parser.add_argument("--smoke", action="store_true", help="only see that everything runs")
    parser.add_argument(
        "--keep", metavar="FILE", type=Path, help="add to the works that earlier runs kept here"
    )
    parser.add_argument("--publish", action="store_true", help="rewrite the published figures")
    arguments = parser.parse_args()
    arguments.works = arguments.works or list(WORKS)
    if unknown := set(arguments.works).difference(WORKS):
        parser.error(f"no work {min(unknown)!r}; choose from {', '.join(WORKS)}")
    sides = {side for name in arguments.works for side in WORKS[name].sides}
    if unknown := set(arguments.side or ()).difference(sides):
        parser.error(f"no side {min(unknown)!r}; choose from {sorted(sides)}")
    in_part = arguments.side or arguments.goals or arguments.against or arguments.smoke
    if in_part and (arguments.publish or arguments.keep):
        parser.error("--publish and --keep need every side of each work, at full length")
    if arguments.publish and (missing := WORKS.keys() - arguments.works - kept(arguments).keys()):
        parser.error(f"--publish needs these too, from this run or --keep: {' '.join(missing)}")
    if arguments.publish and not report.python_is_optimised():
        parser.error("--publish needs an optimised Python, as users have: set BENCH_PYTHON")
    if arguments.smoke:
        arguments.rounds, arguments.seconds, arguments.rows = 1, 0.2, 1000
    return arguments


def _lengths(arguments: argparse.Namespace) -> dict[str, float]:
    return {name: getattr(arguments, name) for name in ("rounds", "seconds", "rows")}


def kept(arguments: argparse.Namespace) -> report.Results:
    if not (arguments.keep and arguments.keep.exists()):
        return {}
    earlier = json.loads(arguments.keep.read_text())
    if earlier["lengths"] != _lengths(arguments):  # The published method names only one of each.
        sys.exit(f"{arguments.keep} was measured with {earlier['lengths']}: use the same")
    return earlier["works"]


@contextmanager
def source_at(commit: str | None) -> Iterator[str | None]:
    """Yield a folder from which gpool imports as it was at `commit`."""
    if commit is None:
        yield None
        return
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.check_output(["git", "archive", commit, "src"])
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        yield f"{folder}/src"


def choose_sides(work: Work, arguments: argparse.Namespace) -> list[str]:
    sides = work.compared if arguments.goals else work.sides
    if arguments.against:
        sides = [side for side in sides if side.startswith("gpool")]
    return [side for side in sides if not arguments.side or side in arguments.side]


def as_url(conninfo: str) -> str:
    return "postgresql://{user}@{host}:{port}/{dbname}".format(**conninfo_to_dict(conninfo))


def run_side(name: str, job: Job, source: str | None) -> Figures:
    command = [sys.executable, "-m", "benchmarks.worker", name, json.dumps(asdict(job))]
    environment = os.environ | ({"PYTHONPATH": source} if source else {})
    return json.loads(subprocess.check_output(command, env=environment))


def measure(
    name: str, direct: str, bounced: str, former: str | None, arguments: argparse.Namespace
) -> report.Rounds:
    work, rows = WORKS[name], -(-arguments.rows // 100) * 100
    sides = choose_sides(work, arguments)
    repeated = sides if arguments.side or former else work.compared
    sources = {"": None} | ({f" at {arguments.against}": former} if former else {})
    rounds: report.Rounds = {side + suffix: [] for side in sides for suffix in sources}
    if work.backlog and sides:
        changes.write_backlog(direct, rows, work.backlog)
    for number in range(1 if work.figure == "bytes" else arguments.rounds):
        runs = [(side, at) for side in sides for at in sources if side in repeated or not number]
        if runs:
            print(f"{work.title}: round {number + 1}", file=sys.stderr)
        for side, suffix in reversed(runs) if number % 2 else runs:
            if work.writes:
                run_sql(direct, data.RESET)
                run_sql(direct, "CHECKPOINT")
            job = Job(side, bounced if "PgBouncer" in side else direct, arguments.seconds, rows)
            rounds[side + suffix].append(run_side(name, job, sources[suffix]))
    run_sql(direct, "SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots")
    return rounds


def main() -> None:
    arguments = read_arguments()
    results = kept(arguments)
    with (
        source_at(arguments.against) as former,
        temporary_server(**SETTINGS) as server,
        run_pgbouncer(server.conninfo, CONNECTIONS) as bouncer,
    ):
        run_sql(server.conninfo, data.SCHEMA)
        [(version,)] = run_sql(server.conninfo, "SHOW server_version")
        urls = as_url(server.conninfo), as_url(bouncer)
        for name in arguments.works:
            results[name] = measure(name, *urls, former, arguments)
            if arguments.keep:
                arguments.keep.write_text(
                    json.dumps({"lengths": _lengths(arguments), "works": results})
                )
    results = {name: results[name] for name in WORKS if results.get(name)}
    print(report.comparison(results, arguments.against) if former else report.tables(results))
    if arguments.publish:
        report.publish(results, version.split()[0], arguments.rounds, arguments.seconds)


if __name__ == "__main__":
    main()
