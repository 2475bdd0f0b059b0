"""Memory stays flat. GPOOL_TEST_ROWS sets the size; `pytest -s` prints the figures."""

import json
import os
import subprocess
import sys
from functools import partial

import pytest
import trio

from gpool.testing._programs import find_programs

from ..support.waiting import until

ROWS = int(os.environ.get("GPOOL_TEST_ROWS", 100_000))
MIB = 2**20

pytestmark = [pytest.mark.slow, pytest.mark.timeout(180 + ROWS // 10_000)]

# In a process of its own, so that its peak memory is the stream's alone.
CONSUMER = """
import json, resource, sys, time, trio, gpool

def peak():
    try:  # Linux's ru_maxrss starts at the parent's size, which would hide growth.
        with open("/proc/self/status") as status:
            return int(status.read().split("VmHWM:")[1].split()[0]) * 1024
    except FileNotFoundError:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss

async def main(dsn, slot, stall):
    async with gpool.open_subscriber(dsn, slot_name=slot, publication_name="pub") as subscriber:
        async with subscriber.subscribe(snapshot=True) as stream:
            before, rows, total = peak(), 0, 0
            while stream.statistics().buffered_events < int(stall):
                await trio.sleep(0.01)
            await trio.sleep(1 if int(stall) else 0)
            buffered, start = stream.statistics().buffered_events, time.perf_counter()
            async for transaction in stream.transactions():
                async for event in transaction:
                    if event.after:
                        rows, total = rows + 1, total + int(event.after["id"])
                stream.stop()
    rate = round(rows / (time.perf_counter() - start))
    growth = peak() - before
    print(json.dumps(dict(rows=rows, total=total, growth=growth, buffered=buffered, rate=rate)))

trio.run(main, *sys.argv[1:])
"""


async def consume(source, rows, stall_until=0):
    command = [sys.executable, "-c", CONSUMER, source.dsn, source.slot, str(stall_until)]
    figures = json.loads((await trio.run_process(command, capture_stdout=True)).stdout)
    print(figures)
    assert (figures["rows"], figures["total"]) == (rows, rows * (rows + 1) // 2)
    return figures


async def test_one_huge_transaction(source):
    await source.prepare()
    source.insert(1, ROWS, width=100)
    assert (await consume(source, ROWS))["growth"] < 8 * MIB


async def test_a_huge_load(source):
    source.sql("CREATE PUBLICATION pub FOR TABLE items")
    source.insert(1, ROWS, width=100)
    assert (await consume(source, ROWS))["growth"] < 8 * MIB


async def test_read_ahead_of_huge_rows_is_capped_in_bytes(source):
    await source.prepare()
    rows = 5 if ROWS < 1_000_000 else 20
    source.insert(1, rows, width=50_000_000)
    figures = await consume(source, rows, stall_until=2)
    assert figures["buffered"] == 2
    # Beside those two: one held back, two with the consumer, and copies while one is decoded.
    assert figures["growth"] < 10 * 50_000_000


# It keeps one byte for each row: 0 if it lacks the row, and otherwise the length of its name.
# Those bytes and the checkpoint are in one mapped file, which a kill leaves as it is. Changes from
# after the checkpoint come again, and setting a byte twice does no harm.
KILLED_LOADER = """
import json, mmap, os, sys, trio, gpool

def peak():
    with open("/proc/self/status") as status:
        return int(status.read().split("VmHWM:")[1].split()[0]) * 1024

async def main(dsn, slot, path, chunk, fatal):
    with open(path, "r+b") as file:
        copy = mmap.mmap(file.fileno(), 0)
    sum(copy[::4096])  # So that the file counts as memory from the start.
    after, reads = copy[-200:].strip(b"\\0 ").decode() or None, 0
    options = dict(slot_name=slot, publication_name="pub", chunk_size=int(chunk))
    async with gpool.open_subscriber(dsn, **options) as subscriber:
        async with subscriber.subscribe(after=after, snapshot=True, incremental=True) as stream:
            before = peak()
            async for event in stream:
                if (row := event.after) is not None:
                    if event.op == "read" or copy[int(row["id"])]:
                        copy[int(row["id"])] = len(row["name"])
                    reads += event.op == "read"
                if event.ends_transaction:
                    copy[-200:] = event.checkpoint.ljust(200).encode()
                if event.op == "snapshot_end":
                    os.write(1, b"loaded ")
                if reads == int(fatal) or event.op == "delete":
                    os.write(1, json.dumps([reads, peak() - before]).encode())
                    os.kill(os.getpid(), 9)

trio.run(main, *sys.argv[1:])
"""
WRITERS = "SELECT 1 FROM pg_stat_activity WHERE application_name = 'pgbench'"
WRITES = f"""
\\set id random(1, {ROWS})
\\set size random(50, 150)
UPDATE items SET name = repeat('y', :size) WHERE id = :id
"""


async def test_a_huge_load_in_chunks_under_pgbench_survives_ten_kills(source, tmp_path):
    source.sql("CREATE PUBLICATION pub FOR TABLE items")
    source.insert(0, ROWS, width=100)
    copy, script = tmp_path / "copy", tmp_path / "writes.sql"
    copy.write_bytes(bytes(ROWS + 201))
    script.write_text(WRITES)
    chunk = min(ROWS // 200, 10_000)
    loader = [sys.executable, "-c", KILLED_LOADER, source.dsn, source.slot, copy, str(chunk)]
    pgbench = [find_programs() / "pgbench", "-n", "-R500", "-T86400", f"-f{script}", source.dsn]
    figures = []
    async with trio.open_nursery() as nursery:
        writer = await nursery.start(partial(trio.run_process, pgbench, check=False))
        for _ in range(10):
            fatal = str(ROWS // 11)
            killed = await trio.run_process([*loader, fatal], capture_stdout=True, check=False)
            figures.append(json.loads(killed.stdout))
        last = await nursery.start(
            partial(trio.run_process, [*loader, "-1"], stdout=subprocess.PIPE, check=False)
        )
        assert await last.stdout.receive_some() == b"loaded "
        assert writer.poll() is None
        writer.terminate()
        await until(lambda: not source.sql(WRITERS))
        source.sql("DELETE FROM items WHERE id = 0")
        figures.append(json.loads(await last.stdout.receive_some()))
    lengths = "SELECT string_agg(set_byte('x', 0, length(name)), '' ORDER BY id) FROM items"
    assert copy.read_bytes()[1:-200] == source.value(lengths)
    twice, growth = sum(reads for reads, _ in figures) / ROWS - 1, max(g for _, g in figures)
    print({"read twice": f"{twice:.2%}", "growth": growth})
    assert twice < 0.05 and growth < 16 * MIB
