"""What routing costs: a point query through a cluster, against the same on a plain pool.

Usage: python -m benchmarks.replicas [--rounds N] [--seconds S] [--smoke]

Both sides run in one process against the same caught-up standbys, in short turns, so that
a change in the machine's speed hits them alike. The cluster's monitors run all the while.
"""

import argparse
import itertools
import time
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, ExitStack
from statistics import median, quantiles
from typing import Any

import trio

import gpool
from gpool.cdc import LSN
from gpool.testing import temporary_server
from integration.support.servers import run_sql

ROWS = 10_000
SCHEMA = f"""
CREATE TABLE users (id int PRIMARY KEY, name text);
INSERT INTO users SELECT n, 'user ' || n FROM generate_series(0, {ROWS - 1}) n
"""
POINT = "SELECT * FROM users WHERE id = $1"

Call = Callable[[int], Awaitable[Any]]


async def seconds_per_call(call: Call, tasks: int, seconds: float) -> float:
    if tasks > 1:
        seconds *= 5  # Long enough for each task to come round several times.
    ids, started = itertools.count(), time.perf_counter()

    async def task() -> None:
        while True:
            id = next(ids) % ROWS
            assert (await call(id))[0] == id
            if time.perf_counter() > started + seconds:
                return

    async with trio.open_nursery() as nursery:
        for _ in range(tasks):
            nursery.start_soon(task)
    return (time.perf_counter() - started) / next(ids)


async def compare(title: str, plain: Call, routed: Call, tasks: int, options: Any) -> None:
    times: dict[Call, list[float]] = {plain: [], routed: []}
    for number in range(options.rounds + 1):
        for call in (plain, routed) if number % 2 else (routed, plain):
            taken = await seconds_per_call(call, tasks, options.seconds)
            if number:  # The first round warms up.
                times[call].append(taken)
    costs = [ours / theirs - 1 for ours, theirs in zip(times[routed], times[plain], strict=True)]
    low, middle, high = quantiles(costs)
    cells = [title, str(tasks), f"{median(times[plain]) * 1e6:.0f}", f"{middle:+.1%}"]
    print("|", " | ".join(cells), f"| {low:+.1%} to {high:+.1%} |")


async def measure(primary: str, standbys: list[str], options: Any) -> None:
    async with AsyncExitStack() as stack:
        opened = stack.enter_async_context
        cluster = await opened(
            gpool.open_cluster([primary, *standbys], max_conns=10, fallback=False)
        )
        pools = [await opened(gpool.open_pool(each, max_conns=10)) for each in standbys]
        own = await opened(gpool.open_pool(primary, max_conns=10))
        lsn = await cluster.current_lsn()
        cookie, where = str(lsn), f", {len(standbys)} replica{'s' * (len(standbys) > 1)}"

        def plain(id: int) -> Any:
            return pools[id % len(pools)].fetchrow(POINT, id)

        cases: dict[str, tuple[Call, Call]] = {
            f"`replica()`{where}": (plain, lambda id: cluster.replica().fetchrow(POINT, id)),
            f"`replica(cookie)`{where}": (
                plain,
                lambda id: cluster.replica(cookie).fetchrow(POINT, id),
            ),
        }
        if len(standbys) == 1:
            cookies = itertools.cycle([str(LSN(lsn - back)) for back in range(ROWS)])
            cases[f"The same, a new cookie each time{where}"] = (
                plain,
                lambda id: cluster.replica(next(cookies)).fetchrow(POINT, id),
            )
            cases["`primary`"] = (
                lambda id: own.fetchrow(POINT, id),
                lambda id: cluster.primary.fetchrow(POINT, id),
            )
            cases[f"`replica().multiplexed`{where}"] = (
                lambda id: pools[0].multiplexed.fetchrow(POINT, id),
                lambda id: cluster.replica().multiplexed.fetchrow(POINT, id),
            )
        for (title, sides), tasks in itertools.product(cases.items(), (1, 64)):
            await compare(title, *sides, tasks, options)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=120)
    parser.add_argument("--seconds", type=float, default=0.006, help="of each turn")
    parser.add_argument("--smoke", action="store_const", const=3, dest="rounds", help="3 rounds")
    options = parser.parse_args()
    with ExitStack() as stack:
        primary = stack.enter_context(temporary_server(autovacuum="off"))
        run_sql(primary.conninfo, SCHEMA)
        standbys = [stack.enter_context(primary.standby()).conninfo for _ in range(2)]
        print("| Call | Tasks | On plain pools, µs | Routing adds | Middle half of the rounds |")
        print("|---|---|---|---|---|")
        for count in (1, 2):
            trio.run(measure, primary.conninfo, standbys[:count], options)


if __name__ == "__main__":
    main()
