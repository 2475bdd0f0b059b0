"""What schema tracking adds to DDL: each command, in a database with the triggers and one without.

Usage: python -m benchmarks.ddl [--partitions N] [--rounds N] [--smoke]

Both databases are on one server, and take turns. Each has a table with many partitions, which one
publication sends through its root and another by its leaves. The run fails if a command that has
a goal costs more than three times what it does without the triggers, plus 150 ms.
"""

import argparse
import sys
import time
from contextlib import ExitStack
from statistics import median
from typing import NamedTuple

import psycopg

from gpool.postgres import schema_tracking_sql
from gpool.testing import temporary_server
from integration.support.servers import temporary_database

SCHEMA = """
CREATE TABLE big (id int PRIMARY KEY, a text, b timestamptz) PARTITION BY LIST (id);
CREATE TABLE spare (LIKE big INCLUDING ALL);
CREATE TABLE small (LIKE big INCLUDING ALL);
CREATE TABLE other (LIKE big INCLUDING ALL);
CREATE PUBLICATION roots FOR TABLE big, small WITH (publish_via_partition_root);
CREATE PUBLICATION leaves FOR TABLE big;
CREATE PUBLICATION unrelated
"""


class Command(NamedTuple):
    title: str
    sql: str
    has_goal: bool = True


# A round runs these in order, and leaves the database as it found it.
COMMANDS = [
    Command("Attach a partition", "ALTER TABLE big ATTACH PARTITION spare FOR VALUES IN (-1)"),
    Command("Detach it", "ALTER TABLE big DETACH PARTITION spare"),
    Command("Create a partition", "CREATE TABLE fresh PARTITION OF big FOR VALUES IN (-2)"),
    Command("Drop it", "DROP TABLE fresh"),
    Command("Add to an unrelated publication", "ALTER PUBLICATION unrelated ADD TABLE other"),
    Command("Change its options", "ALTER PUBLICATION unrelated SET (publish = 'insert')"),
    Command("Take from it", "ALTER PUBLICATION unrelated DROP TABLE other"),
    Command("Add a column to a plain table", "ALTER TABLE small ADD n int"),
    Command("Drop that column", "ALTER TABLE small DROP n"),
    Command("Create and drop a temporary table", "CREATE TEMP TABLE t (n int); DROP TABLE t"),
    # Each leaf is a published table that changes, and needs a message of its own.
    Command("Add a column to every partition", "ALTER TABLE big ADD n int", has_goal=False),
    Command("Drop it from every partition", "ALTER TABLE big DROP n", has_goal=False),
]


def milliseconds(conn: psycopg.Connection, sql: str) -> float:
    started = time.perf_counter()
    conn.execute(sql.encode())
    return (time.perf_counter() - started) * 1000


def measure(partitions: int, rounds: int) -> dict[Command, tuple[float, float]]:
    """Return each command's median without the triggers, and with them."""
    with ExitStack() as stack:
        server = stack.enter_context(
            temporary_server(max_locks_per_transaction=1024, autovacuum="off")
        )
        sides = []
        for _ in range(2):
            dsn = stack.enter_context(temporary_database(server.conninfo))
            sides.append(conn := stack.enter_context(psycopg.connect(dsn, autocommit=True)))
            conn.execute(SCHEMA)
            leaf = "CREATE TABLE p{0} PARTITION OF big FOR VALUES IN ({0});"
            conn.execute("".join(map(leaf.format, range(partitions))).encode())
            conn.execute("VACUUM ANALYZE")
        sides[1].execute(schema_tracking_sql().encode())
        times: dict[Command, tuple[list[float], list[float]]] = {c: ([], []) for c in COMMANDS}
        for number in range(rounds + 1):
            for command in COMMANDS:
                for side in (0, 1) if number % 2 else (1, 0):
                    taken = milliseconds(sides[side], command.sql)
                    if number:  # The first round fills the server's caches.
                        times[command][side].append(taken)
    return {command: (median(bare), median(ours)) for command, (bare, ours) in times.items()}


def main() -> None:
    parser = argparse.ArgumentParser("make bench-ddl ARGS=", description=__doc__)
    parser.add_argument("--partitions", type=int, default=2000)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--smoke", action="store_true", help="only see that everything runs")
    options = parser.parse_args()
    figures = measure(*((5, 1) if options.smoke else (options.partitions, options.rounds)))
    print("| Command | Without, ms | With, ms | Goal, ms |\n|---|---:|---:|---:|")
    missed = []
    for command, (bare, ours) in figures.items():
        limit = 3 * bare + 150
        goal = f"under {limit:.0f}" if command.has_goal else ""
        print(f"| {command.title} | {bare:.1f} | {ours:.1f} | {goal} |")
        if command.has_goal and ours >= limit:
            missed.append(command.title)
    if missed and not options.smoke:
        sys.exit(f"over the goal: {', '.join(missed)}")


if __name__ == "__main__":
    main()
