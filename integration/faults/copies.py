"""Mirrors of the migrated tables, into PostgreSQL and DuckDB, and how the run judges them.

Both run in the copier's process. No other can open DuckDB's file, so the run leaves a request in
its folder, and that process does the comparing, with psycopg and DuckDB's own driver.
"""

import json
import random
from functools import partial
from pathlib import Path

import psycopg
import trio

import gpool
from gpool.cdc import PositionLostError, SlotInUseError

from ..mirror.copies import PostgresCopy, published_contents
from ..mirror.duckdb_copy import DuckdbCopy
from .site import COPY_SLOTS, in_thread

_PATIENCE = 90


async def copier(source, place):
    """`place` is a JSON list: the sink's connection string, and the run's folder."""
    sink, folder = json.loads(place)
    request, answer = Path(folder, "request"), Path(folder, "answer")
    copies = [PostgresCopy(sink), DuckdbCopy(f"{folder}/copy.duckdb")]
    mirrors = {}
    async with trio.open_nursery() as nursery:
        for slot, copy in zip(COPY_SLOTS, copies, strict=True):
            nursery.start_soon(_keep, source, slot, copy, mirrors)
        while True:
            await trio.sleep(0.05)
            if request.exists() and len(mirrors) == len(copies):
                conninfo, found = request.read_text(), []
                async with trio.open_nursery() as judges:
                    for copy, mirror in mirrors.items():
                        judges.start_soon(_judge, mirror, copy, conninfo, found)
                request.write_text(json.dumps(found))
                request.rename(answer)


async def _keep(source, slot, copy, mirrors):
    """Only a failure to start is retried: the mirror must mend the rest, or say that it cannot."""
    is_lost = False
    async with copy.open() as target:
        while True:
            try:
                options = {"schema_changes": True, "chunk_size": random.choice([3, 50, 10_000])}
                async with source.subscriber(slot, "moving", **options) as subscriber:
                    if is_lost:
                        await gpool.mirror.start_over(subscriber, target)
                    is_lost = await _run(
                        source, slot, subscriber, target, partial(mirrors.__setitem__, copy)
                    )
                    del mirrors[copy]
            except (psycopg.OperationalError, SlotInUseError):
                await trio.sleep(0.1)


async def _run(source, slot, subscriber, target, on_start):
    """Return once the position is lost. Any other error comes in a group, and ends the process."""
    try:
        async with trio.open_nursery() as nursery:
            on_start(await nursery.start(gpool.mirror.run, subscriber, target))
    except* PositionLostError as group:
        source.raise_alarm(slot, group.exceptions[0])
    return True


async def _judge(mirror, copy, conninfo, problems):
    """Note what is wrong with the copy, or with what `verify` says of it.

    An equal copy would let a `verify` that finds nothing pass, so one row is then deleted from it.
    """
    await mirror.caught_up()
    wanted = await in_thread(published_contents, conninfo, "moving")

    async def compare():
        held = await in_thread(copy.contents)
        held = {name: rows for name, rows in held.items() if name[0] != "public"}  # The bank's.
        different = {name for name in {*wanted, *held} if wanted.get(name) != held.get(name)}
        verdict = {(each.schema, each.table) for each in await mirror.verify()}
        if verdict != different:
            problems.append(f"in {copy.kind} {different} differ, but verify() named {verdict}")
        return held, different

    held, different = await compare()
    problems += [f"{n} is {wanted.get(n)}, and in {copy.kind} {held.get(n)}" for n in different]
    if (filled := [name for name, (_, rows) in wanted.items() if rows]) and random.random() < 0.3:
        table, place = ".".join(random.choice(filled)), {"postgres": "ctid", "duckdb": "rowid"}
        one = f"{place[copy.kind]} = (SELECT min({place[copy.kind]}) FROM {table})"
        await in_thread(copy.sql, f"DELETE FROM {table} WHERE {one}")
        if not (await compare())[1]:
            problems.append(f"a row was deleted from {table} in {copy.kind}, and none is missed")
        mirror.reload(table)
        await mirror.caught_up()


async def judge_copies(site, folder, record):
    """Return whether the mirrors caught up, which their slots cannot tell during a load."""
    (folder / "draft").write_text(site.conninfo)
    (folder / "draft").rename(folder / "request")
    with trio.move_on_after(_PATIENCE):
        while not (folder / "answer").exists():
            if record.consumer_crashed:
                return False
            await trio.sleep(0.05)
        for problem in json.loads((folder / "answer").read_text()):
            record.violation(problem)
        (folder / "answer").unlink()
        return True
    record.violation("the mirrors did not catch up and verify themselves")
    return False
