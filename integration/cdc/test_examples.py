"""The example programs, run as their users would run them."""

import json
import os
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import trio

from ..support.waiting import until

EXAMPLES = Path(__file__).parents[2] / "docs" / "examples"


@asynccontextmanager
async def running(*command, **options):
    """Yield a process, and kill it if it outlasts the block."""
    process = await trio.lowlevel.open_process(command, **options)
    try:
        yield process
    finally:
        process.kill()
        with trio.CancelScope(shield=True):
            await process.wait()


async def while_alive(process, condition):
    await until(lambda: process.poll() is not None or condition(), timeout=60)
    assert process.poll() is None


async def terminate(process):
    process.terminate()
    with trio.fail_after(60):
        assert await process.wait() == 0


async def test_fan_out_keeps_each_rows_order_and_repeats_nothing_after_a_stop(source, tmp_path):
    await source.prepare(publication_name=source.slot)
    source.insert(1, 20)
    source.sql("TRUNCATE items")
    source.insert(1, 20)
    for version in range(5):
        source.sql("UPDATE items SET name = %s", str(version))
    source.sql("UPDATE items SET id = -id WHERE id < 4")
    source.sql("UPDATE items SET name = 'last'")
    source.sql("DELETE FROM items WHERE id > 15")
    total, log = 20 + 1 + 20 + 100 + 3 + 20 + 5, tmp_path / "log"
    command = [sys.executable, EXAMPLES / "fan_out.py", "--name", source.slot, "items"]
    environment = os.environ | {"DATABASE_URL": source.dsn}
    with log.open("a") as output:
        for enough in (total // 2, total + 1):
            async with running(*command, stdout=output, env=environment) as process:
                await while_alive(process, lambda n=enough: log.read_text().count("\n") >= n)
                await terminate(process)
            if enough < total:
                source.insert(100)
    rows, lines = {}, log.read_text().splitlines()
    for change in map(json.loads, lines):
        if change["op"] == "truncate":
            rows.clear()
        elif change["op"] != "insert":
            del rows[change["key"]["id"]]
        if change["after"]:
            rows[change["after"]["id"]] = change["after"]["name"]
    assert len(lines) == total + 1
    assert rows == dict(source.sql("SELECT id::text, name FROM items"))
