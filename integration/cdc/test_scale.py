"""Memory stays flat. GPOOL_TEST_ROWS sets the size; `pytest -s` prints the figures."""

import json
import os
import sys

import pytest
import trio

ROWS = int(os.environ.get("GPOOL_TEST_ROWS", 100_000))
MIB = 2**20

pytestmark = pytest.mark.timeout(180 + ROWS // 10_000)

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
