"""A mirror beside a native subscription, into the same second server.

Usage: python -m benchmarks.mirror [load] [backlog] [--rows N] [--transactions N] [--rounds N]

Each side takes its turn in each round, with a new database in the target. A load is timed from
the side's start until its table is whole, and a backlog until its last row can be read. Both
servers have `fsync` on. The subscription keeps its default of committing asynchronously.
DuckDB's copy is a new file, and its own reading of a CSV file of the same rows is timed beside it.
"""

import argparse
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from statistics import median
from typing import Any

import duckdb
import psycopg
import trio
from psycopg.sql import Literal

import gpool
from gpool.testing import temporary_server
from integration.support.servers import run_sql, temporary_database

from . import data

SETTINGS = {
    "fsync": "on",
    "synchronous_commit": "on",
    "autovacuum": "off",
    "max_wal_size": "8GB",
    "wal_retrieve_retry_interval": "10ms",  # Otherwise a subscription's worker starts late.
}
TABLE = """
CREATE TABLE people (
    id int PRIMARY KEY, name text, email text, score float8, active bool, created timestamptz)
"""
# Each transaction updates two rows that no other touches, so folding them saves the mirror nothing.
BACKLOG = f"""
DO $$ BEGIN FOR n IN 1..{{0}} LOOP
    SET LOCAL synchronous_commit = off;
    UPDATE people SET score = score + 1 WHERE id = n * 7919::int8 % {{1}} + 1;
    UPDATE people SET score = score + 1 WHERE id = (n + {{0}}) * 7919::int8 % {{1}} + 1;
    INSERT INTO people {data.select("{1} + n", "{1} + n")};
    COMMIT;
END LOOP; END $$
"""
TOTALS = "SELECT count(*), round(sum(score::numeric(18, 6))) FROM public.people"

Side = Callable[[], float]


@dataclass(frozen=True)
class Work:
    source: str
    target: str
    rows: int
    transactions: int
    """In the backlog. With none, it is the load that is timed."""

    @contextmanager
    def new_source(self) -> Iterator[str]:
        with temporary_database(self.source, "TEMPLATE seed") as dsn:
            yield dsn

    def write_backlog(self, dsn: str) -> None:
        run_sql(dsn, BACKLOG.format(self.transactions, self.rows))
        run_sql(dsn, "SELECT pg_logical_emit_message(true, 'flush', '')")

    def rate(self, seconds: float) -> float:
        return (self.transactions or self.rows) / seconds


def wait_for(conn: psycopg.Connection[Any], sql: str) -> None:
    while not conn.execute(sql).rowcount:
        time.sleep(0.005)


def native(work: Work) -> float:
    with work.new_source() as source, temporary_database(work.target) as target:
        with psycopg.connect(target, autocommit=True) as conn:
            conn.execute(TABLE)
            started, link = time.perf_counter(), Literal(source).as_string()
            conn.execute(f"CREATE SUBSCRIPTION copy CONNECTION {link} PUBLICATION copy")
            wait_for(conn, "SELECT FROM pg_subscription_rel WHERE srsubstate IN ('f', 's', 'r')")
            seconds = time.perf_counter() - started
            if work.transactions:
                wait_for(conn, "SELECT FROM pg_subscription_rel WHERE srsubstate IN ('s', 'r')")
                conn.execute("ALTER SUBSCRIPTION copy DISABLE")
                while run_sql(source, "SELECT FROM pg_replication_slots WHERE active"):
                    time.sleep(0.01)
                work.write_backlog(source)
                started = time.perf_counter()
                conn.execute("ALTER SUBSCRIPTION copy ENABLE")
                wait_for(conn, f"SELECT FROM people WHERE id = {work.rows + work.transactions}")
                seconds = time.perf_counter() - started
            assert conn.execute(TOTALS).fetchall() == run_sql(source, TOTALS)
            conn.execute("DROP SUBSCRIPTION copy")
    return work.rate(seconds)


async def catch_up(source: str, open_target: Callable[[], Any]) -> float:
    async with (
        gpool.open_subscriber(source, slot_name="copy", publication_name="copy") as subscriber,
        open_target() as target,
        trio.open_nursery() as nursery,
    ):
        started = time.perf_counter()
        mirror = await nursery.start(gpool.mirror.run, subscriber, target)
        await mirror.caught_up()
        seconds = time.perf_counter() - started
        nursery.cancel_scope.cancel()
    return seconds


def time_mirror(work: Work, open_target: Callable[[], Any], read: Callable[[str], Any]) -> float:
    with work.new_source() as source:
        seconds = trio.run(catch_up, source, open_target)
        if work.transactions:
            work.write_backlog(source)
            seconds = trio.run(catch_up, source, open_target)
        assert read(TOTALS) == run_sql(source, TOTALS)
    return work.rate(seconds)


def into_postgres(work: Work) -> float:
    with temporary_database(work.target) as target:
        opening = partial(gpool.mirror.open_postgres, target)
        return time_mirror(work, opening, partial(run_sql, target))


@contextmanager
def new_duckdb() -> Iterator[tuple[duckdb.DuckDBPyConnection, str]]:
    with tempfile.TemporaryDirectory() as folder, duckdb.connect(f"{folder}/copy.duckdb") as conn:
        yield conn, folder


def into_duckdb(work: Work) -> float:
    with new_duckdb() as (conn, _):
        opening = partial(gpool.mirror.open_duckdb, conn)
        return time_mirror(work, opening, lambda sql: conn.execute(sql).fetchall())


def duckdb_from_csv(work: Work) -> float:
    seed = psycopg.conninfo.make_conninfo(work.source, dbname="seed")
    with new_duckdb() as (conn, folder):
        with psycopg.connect(seed) as source, open(f"{folder}/people.csv", "wb") as file:
            with source.cursor().copy("COPY people TO STDOUT (FORMAT csv)") as rows:
                file.writelines(rows)
        conn.execute(f"CREATE SCHEMA public; USE public; {TABLE.replace(' PRIMARY KEY', '')}")
        started = time.perf_counter()
        conn.execute("COPY people FROM ? (FORMAT csv, HEADER false)", [file.name])
        seconds = time.perf_counter() - started
        assert conn.execute(TOTALS).fetchall() == run_sql(seed, TOTALS)
    return work.rate(seconds)


def compare(unit: str, sides: dict[str, Side], rounds: int) -> None:
    """Print each side's rate, and its ratio to the first side's."""
    rates: dict[str, list[float]] = {name: [] for name in sides}
    for number in range(rounds):
        for name in reversed(sides) if number % 2 else sides:
            rates[name].append(sides[name]())
    print(f"\n| Side | {unit} a second | Over the first | Range |\n|---|---|---|---|")
    first = next(iter(rates.values()))
    for name, own in rates.items():
        ratios = [a / b for a, b in zip(own, first, strict=True)]
        cells = f"{median(ratios):.2f} | {min(ratios):.2f} to {max(ratios):.2f}"
        print(f"| {name} | {median(own):,.0f} | {'|' if own is first else cells} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("works", nargs="*", default=["load", "backlog"])
    parser.add_argument("--rows", type=int, default=1_000_000, help="in the load")
    parser.add_argument("--transactions", type=int, default=40_000, help="in the backlog")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--smoke", action="store_true", help="only see that each side works")
    options = parser.parse_args()
    if not {*options.works} <= {"load", "backlog"}:
        parser.error("the works are load and backlog")
    if options.smoke:
        options.rows, options.transactions, options.rounds = 2000, 200, 1
    with ExitStack() as stack:
        source, target = (stack.enter_context(temporary_server(**SETTINGS)).conninfo for _ in "st")
        for name in options.works:
            is_load = name == "load"
            rows = options.rows if is_load else options.transactions * 5 // 2
            work = Work(source, target, rows, 0 if is_load else options.transactions)
            seed(work)
            sides: dict[str, Side] = {
                "`CREATE SUBSCRIPTION`": partial(native, work),
                "A mirror into PostgreSQL": partial(into_postgres, work),
                "A mirror into DuckDB": partial(into_duckdb, work),
            }
            if is_load:
                sides["DuckDB alone, from a CSV file"] = partial(duckdb_from_csv, work)
            compare("Rows" if is_load else "Transactions", sides, options.rounds)


def seed(work: Work) -> None:
    """Make the database that each turn's source is a copy of."""
    run_sql(work.source, "DROP DATABASE IF EXISTS seed")
    run_sql(work.source, "CREATE DATABASE seed")
    dsn = psycopg.conninfo.make_conninfo(work.source, dbname="seed")
    run_sql(dsn, f"{TABLE}; INSERT INTO people {data.select(1, work.rows)}")
    run_sql(dsn, "CREATE PUBLICATION copy FOR TABLE people")
    run_sql(dsn, "VACUUM (FREEZE, ANALYZE) people")


if __name__ == "__main__":
    main()
