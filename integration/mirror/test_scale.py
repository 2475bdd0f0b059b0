"""Memory stays flat. GPOOL_TEST_ROWS sets the size; `pytest -s` prints the figures."""

import json
import os
import sys

import pytest
import trio

from .helpers import catch_up

ROWS = min(int(os.environ.get("GPOOL_TEST_ROWS", 100_000)), 5_000_000)
MIB = 2**20
# What a full buffer, a batch and the driver may hold. The rows themselves are 500 MiB at most.
ROOM = {"postgres": 100 * MIB, "duckdb": 600 * MIB}

pytestmark = [pytest.mark.slow, pytest.mark.timeout(180 + ROWS // 5_000)]

# In a process of its own, so that its peak memory is the mirror's alone.
MIRROR = """
import json, sys, time, trio, gpool

def peak():
    with open("/proc/self/status") as status:
        return int(status.read().split("VmHWM:")[1].split()[0]) * 1024

async def main(dsn, slot, kind, location):
    options = dict(slot_name=slot, publication_name="pub", schema_changes=True)
    async with (
        gpool.open_subscriber(dsn, **options) as subscriber,
        getattr(gpool.mirror, f"open_{kind}")(location) as target,
        trio.open_nursery() as nursery,
    ):
        before, start, figures = peak(), time.perf_counter(), {}
        mirror = await nursery.start(gpool.mirror.run, subscriber, target)
        for work in (mirror.caught_up, mirror.verify):
            found, seconds = await work(), round(time.perf_counter() - start)
            figures[work.__name__] = dict(found=found, seconds=seconds, growth=peak() - before)
            start = time.perf_counter()
        print(json.dumps(figures | dict(changes=mirror.statistics().changes)))
        nursery.cancel_scope.cancel()

trio.run(main, *sys.argv[1:])
"""


async def test_one_huge_transaction_and_its_verification(source, copy):
    await catch_up(source, copy)
    source.insert(1, ROWS, width=100)
    command = [sys.executable, "-c", MIRROR, source.dsn, source.slot, copy.kind, copy.location]
    figures = json.loads((await trio.run_process(command, capture_stdout=True)).stdout)
    print(copy.kind, figures)
    assert (figures["changes"], figures["verify"]["found"]) == (ROWS, [])
    assert copy.sql("SELECT count(*), sum(id) FROM public.items") == [(ROWS, sum(range(ROWS + 1)))]
    assert figures["verify"]["growth"] < ROOM[copy.kind]
