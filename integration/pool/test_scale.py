"""Memory stays flat from a tenth of GPOOL_TEST_ROWS to all of it. `make scale` sets it high."""

import os
import subprocess
import sys

import pytest

ROWS = int(os.environ.get("GPOOL_TEST_ROWS", 100_000))

# A process of its own, since peak memory only ever rises.
PROGRAM = """
import gpool, sys, trio
dsn, call, size = sys.argv[1], sys.argv[2], int(sys.argv[3])
text = "x" * 200

async def move(pool, n):
    select = f"SELECT generate_series(1, {n}), '{text}'"
    rows, seen = ((i, text) for i in range(n)), 0
    if call == "query":
        async with pool.query(select) as rows:
            async for _ in rows: seen += 1
    elif call == "cursor":
        async with pool.transaction() as tx, tx.query(select) as rows:
            async for _ in rows: seen += 1
    elif call == "copy_out":
        async with pool.copy_out(f"COPY ({select}) TO STDOUT") as chunks:
            async for chunk in chunks: seen += chunk.count(b"\\n")
    elif call == "copy_from":
        seen = await pool.copy_from("sink", ["id", "name"], rows)
    elif call == "copy_in":
        lines = (b"%d\\t%s\\n" % (i, t.encode()) for i, t in rows)
        seen = await pool.copy_in("COPY sink FROM STDIN", lines)
    else:
        seen = (await pool.executemany("INSERT INTO sink VALUES ($1, $2)", rows)).rowcount
    assert seen == n
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith("VmHWM"))

async def main():
    turns = 0
    async def bystander():
        nonlocal turns
        while True:
            await trio.sleep(0.001)
            turns += 1
    async with gpool.open_pool(dsn) as pool, trio.open_nursery() as nursery:
        small = await move(pool, size // 10)
        nursery.start_soon(bystander)
        print(small, await move(pool, size), turns)
        nursery.cancel_scope.cancel()

trio.run(main)
"""


@pytest.mark.timeout(180 + ROWS / 5000)
@pytest.mark.parametrize("throttled", [False, True], ids=["direct", "throttled"])
@pytest.mark.parametrize(
    "call", ["query", "cursor", "copy_out", "copy_from", "copy_in", "executemany"]
)
@pytest.mark.slow
def test_memory_is_flat_and_other_tasks_run(dsn, admin, proxy, call, throttled):
    admin.execute("CREATE UNLOGGED TABLE sink (id int, name text)")
    proxy.rate = 40_000_000
    size = min(ROWS, 1_000_000) if throttled else ROWS
    command = [sys.executable, "-c", PROGRAM, proxy.dsn if throttled else dsn, call, str(size)]
    small, large, turns = map(int, subprocess.check_output(command).split())
    print(f"{call}: peak {small} kB at {size // 10} rows, {large} kB at {size}")
    assert large - small < 6000  # kB; holding the data would take 18,000 at the least.
    assert turns >= 3
