"""What is measured, on which sides, and what is required of it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from . import changes, limits, loads, memory, mysql, orm, statements
from .distance import far_away
from .measure import Figures, Job

MULTIPLEXED, NAMED = "gpool, multiplexed", "gpool, named parameters"
TUNED, PYPGOUTPUT = "tuned asyncpg", "psycopg2 + pypgoutput"
BATCHES, SINGLY = "gpool, batches()", "gpool, one at a time"
LARGE_BUFFER = "gpool, batches() with buffer=2000"


class Goal(NamedTuple):
    """Bounds on the ratio of `side` to `peer`: from below for a rate, else from above.

    One without bounds is a cost or a limit, which is published and not judged.
    """

    peer: str
    floor: float | None = None
    aim: float | None = None
    side: str = "gpool"


@dataclass(frozen=True)
class Work:
    title: str
    run: Callable[[Job], Figures]
    sides: list[str]
    goals: tuple[Goal, ...] = ()
    figure: str = "rate"  # The one that ratios are taken of.
    backlog: int = 0  # Rows in each transaction of the changes that are written first.
    writes: bool = False  # Then its tables are made afresh before each run.

    @property
    def compared(self) -> list[str]:
        """The sides that appear in a ratio. The others are there for context."""
        named = {side for goal in self.goals for side in (goal.side, goal.peer)}
        return [side for side in self.sides if side in named]


def _point(job: Job, tasks: int) -> Figures:
    if job.side == "pgbench":
        return limits.pgbench(job, min(tasks, statements.CONNECTIONS))
    return statements.point(job, tasks)


def _distant(job: Job) -> Figures:
    with far_away(job.dsn, 0.002) as url:
        return statements.point(replace(job, dsn=url), tasks=500)


def _long_queue(job: Job) -> Figures:
    tasks = int(job.side.split()[1].replace(",", ""))
    # Long enough for the starting and ending of the tasks not to count.
    return statements.acquire(replace(job, side="gpool", seconds=job.seconds * 3), tasks)


WORKS = {
    "point": Work(
        "Point query, 64 tasks on 10 connections",
        partial(_point, tasks=64),
        [
            *[MULTIPLEXED, TUNED, "gpool", NAMED, "psycopg_pool", "asyncpg", "SQLAlchemy"],
            *["psycopg in trio threads", "a bare pipeline"],
            *["gpool through PgBouncer", "gpool with reset_query", "pgbench"],
        ],
        (
            Goal(TUNED, 3.5, 5, MULTIPLEXED),
            Goal(TUNED, 1.3, 2),
            Goal("psycopg_pool", 2, 4),
            Goal("gpool", 0.95, 1, NAMED),
        ),
    ),
    "crowd": Work(
        "Point query, 5,000 tasks",
        partial(_point, tasks=5000),
        [MULTIPLEXED, TUNED, "gpool"],
        (Goal(TUNED, 3, 5, MULTIPLEXED), Goal(TUNED, 1.3, 2)),
    ),
    "distant": Work(
        "Point query, 500 tasks, 2 ms away",
        _distant,
        [MULTIPLEXED, TUNED],
        (Goal(TUNED, 4, 8, MULTIPLEXED),),
    ),
    "alone": Work(
        "Point query, one task",
        partial(_point, tasks=1),
        [MULTIPLEXED, "gpool", TUNED, "pgbench"],
        (Goal("gpool", 0.8, 1, MULTIPLEXED), Goal(TUNED, 0.9, 1.2)),
    ),
    "insert": Work(
        "Single-row insert, 64 tasks, fsync off",
        partial(statements.insert, tasks=64, fsync=False),
        [MULTIPLEXED, TUNED, "gpool"],
        writes=True,
    ),
    "durable": Work(
        "Single-row insert, 64 tasks, fsync on",
        partial(statements.insert, tasks=64, fsync=True),
        [MULTIPLEXED, TUNED, "gpool"],
        writes=True,
    ),
    "text": Work(
        "Insert with a str for a timestamp, 64 tasks",
        partial(statements.insert, tasks=64, fsync=False),
        [f"{way}, {cast}" for way in ("gpool", MULTIPLEXED) for cast in ("no cast", "with a cast")],
        tuple(
            Goal(f"{way}, with a cast", side=f"{way}, no cast") for way in ("gpool", MULTIPLEXED)
        ),
        writes=True,
    ),
    "fetch": Work(
        "1,000-row fetch, 10 tasks", statements.thousand, ["gpool", TUNED], (Goal(TUNED, 1, 1.5),)
    ),
    "transaction": Work(
        "Short transaction, 64 tasks",
        partial(statements.transaction, tasks=64),
        ["gpool", TUNED],
        (Goal(TUNED, 1.2, 2),),
        writes=True,
    ),
    "acquire": Work(
        "Acquire and release, 64 tasks",
        partial(statements.acquire, tasks=64),
        ["gpool", "psycopg_pool", TUNED],
        (Goal("psycopg_pool", 1.5, 2),),
    ),
    "queue": Work(
        "Acquire and release, long queues",
        _long_queue,
        ["gpool, 5,000 waiters", "gpool, 50,000 waiters"],
    ),
    "executemany": Work(
        "executemany, rows",
        partial(statements.bulk, method="insert_many", size=10_000),
        ["gpool", "asyncpg"],
        (Goal("asyncpg", 0.9, 1.2),),
        writes=True,
    ),
    "copy": Work(
        "copy_from, rows",
        partial(statements.bulk, method="copy", size=100_000),
        ["gpool", "asyncpg"],
        (Goal("asyncpg", 1.3, 2),),
        writes=True,
    ),
    "orm": Work(
        "SQLAlchemy ORM get by key, 64 tasks",
        partial(orm.get_by_key, tasks=64),
        [orm.ON_GPOOL, orm.ON_ASYNCPG],
        (Goal(orm.ON_ASYNCPG, 1, 1.3),),
    ),
    "core": Work(
        "SQLAlchemy Core select, 64 tasks",
        partial(orm.core_select, tasks=64),
        [orm.ON_GPOOL, orm.ON_ASYNCPG],
        (Goal(orm.ON_ASYNCPG, 1, 1.3),),
    ),
    "mysql": Work(
        "MySQL point query, 64 tasks on 10 connections",
        partial(mysql.point, tasks=64),
        list(mysql.SIDES),
        (Goal(mysql.IN_THREADS, 0.9, 1), Goal("asyncmy")),
    ),
    "statistics": Work(
        "One statistics() call, 5,000 tasks",
        partial(statements.statistics_under_load, tasks=5000),
        ["gpool"],
        figure="p50",
    ),
    "connection": Work(
        "Memory per connection, 200 open",
        partial(memory.per_connection, count=200),
        ["gpool", "asyncpg", "asyncpg, ssl=False"],
        (Goal("asyncpg", 1, 0.7),),
        figure="bytes",
    ),
    "waiter": Work(
        "Memory per waiting caller",
        partial(memory.per_waiter, count=10_000),
        ["gpool", "asyncpg"],
        figure="bytes",
    ),
    "statement": Work(
        "Memory per cached statement",
        partial(memory.per_statement, connections=50, statements=60),
        ["gpool", "asyncpg"],
        figure="bytes",
    ),
    "changes": Work(
        "Changes, 100-row transactions",
        changes.backlog,
        [
            BATCHES,
            SINGLY,
            LARGE_BUFFER,
            "gpool, typed batches",
            "gpool, loading",
            PYPGOUTPUT,
            "pg_recvlogical",
        ],
        (
            Goal(PYPGOUTPUT, 2.5, 5, BATCHES),
            Goal(PYPGOUTPUT, 1.3, 2, SINGLY),
            Goal(BATCHES, 1, 1, LARGE_BUFFER),
        ),
        backlog=100,
    ),
    "small": Work(
        "Changes, one-row transactions",
        changes.backlog,
        [BATCHES, SINGLY, PYPGOUTPUT, "pg_recvlogical"],
        (Goal(SINGLY, 1, 1.5, BATCHES),),
        backlog=1,
    ),
    "latency": Work(
        "Commit to handler, p50 at 1,000 commits/s",
        partial(changes.latency, commits_per_second=1000),
        [
            *["gpool", "undecoded psycopg2", "undecoded trio", "decoded trio"],
            "undecoded trio, by a channel",
        ],
        (Goal("undecoded trio, by a channel", 1.5, 1.1),),
        figure="p50",
    ),
    "load": Work(
        "Loading a table of six columns",
        loads.rate,
        [loads.CHUNKS, loads.SNAPSHOT],
        (Goal(loads.SNAPSHOT, 0.6, 0.9, loads.CHUNKS),),
    ),
    "live": Work(
        "Commit to handler during a load, p99 at 500 commits/s",
        loads.delay,
        [loads.CHUNKS, loads.SNAPSHOT],
        (Goal(loads.SNAPSHOT, side=loads.CHUNKS),),
        figure="p99",
    ),
}

# The works and sides whose first goal the README repeats.
HEADLINES = [
    ("point", MULTIPLEXED),
    ("crowd", MULTIPLEXED),
    ("distant", MULTIPLEXED),
    ("point", "gpool"),
    ("transaction", "gpool"),
    ("copy", "gpool"),
    ("orm", "gpool"),
    ("changes", BATCHES),
]
