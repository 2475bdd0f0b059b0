"""A process that loads one table again and again, and may be killed at any moment.

After each load it has the server write the table's checksum into the log. When that comes out of
the stream, the copy must have the same one. It writes a dot for each chunk, and a letter for each
load that passes.
"""

import hashlib
import os
import pickle
import random
import sys
from pathlib import Path

import psycopg
import trio

import gpool
from gpool.cdc import Op
from gpool.postgres._loading import chunk_loader
from gpool.postgres._loading.chunk_reader import write_watermark

from ...cdc.chunks import Copy
from ...support.servers import run_sql
from .bugs import BUGS

WRITE_CHECKSUM = """
LOCK busy IN SHARE MODE;
SELECT pg_logical_emit_message(true, 'checksum', md5(coalesce(
  string_agg(concat(id, ' ', n, ' ', big), ',' ORDER BY id), ''))) FROM busy
"""


def checksum(rows):
    ordered = sorted(rows.values(), key=lambda row: int(row["id"]))
    text = ",".join(f"{row['id']} {row['n']} {row['big'] or ''}" for row in ordered)
    return hashlib.md5(text.encode()).hexdigest().encode()


def store(copy, path):
    path.with_suffix(".new").write_bytes(pickle.dumps(copy))
    os.replace(path.with_suffix(".new"), path)


async def write_watermark_late(*args):
    """Widen the time between a read and its watermark, as a slow network would."""
    await trio.sleep(random.uniform(0, 0.03))
    return await write_watermark(*args)


async def run_until_it_works(dsn, sql):
    while True:
        try:
            return await trio.to_thread.run_sync(run_sql, dsn, sql)
        except psycopg.OperationalError:
            await trio.sleep(0.05)


async def follow(stream, copy, path, dsn, rng):
    if not copy.loading:
        copy.tables.clear()
        stream.request_snapshot("busy")
    async for events in stream.batches(max_size=rng.choice([7, 100])):
        for event in events:
            copy.apply(event)
            if event.op is Op.READ and event.ends_transaction:
                os.write(1, b".")
            elif event.op is Op.SNAPSHOT_END:
                await run_until_it_works(dsn, WRITE_CHECKSUM)
            elif event.prefix == "checksum" and "busy" in copy.tables and not copy.loading:
                assert checksum(copy.tables.pop("busy")) == event.content, "the copy differs"
                os.write(1, b"c" if copy.is_incremental else b"s")
                store(copy, path)
                if rng.random() < 0.5 and not stream.statistics().waiting_tables:
                    # A write that is open across this is never streamed.
                    await run_until_it_works(dsn, "ALTER PUBLICATION pub SET TABLE other")
                    await trio.sleep(0.1)
                    await run_until_it_works(dsn, "ALTER PUBLICATION pub SET TABLE other, busy")
                stream.request_snapshot("busy")
        store(copy, path)


async def main(seed, kind, dsn, direct, path, bug):
    rng, path = random.Random(seed), Path(path)
    chunk_loader.write_watermark = write_watermark_late
    if bug:
        setattr(*BUGS[bug])
    copy = pickle.loads(path.read_bytes()) if path.exists() else Copy()
    copy.is_incremental = kind == "in chunks"
    await run_until_it_works(direct, "ALTER PUBLICATION pub SET TABLE other, busy")
    options = {"slot_name": "loads", "publication_name": "pub", "messages": True}
    options |= {"chunk_size": 20, "standby_interval": 0.2}
    request = {"after": copy.checkpoint, "incremental": copy.is_incremental}
    has_started = False
    try:
        async with gpool.open_subscriber(dsn, **options) as subscriber:
            async with subscriber.subscribe(**request) as stream:
                has_started = True
                await follow(stream, copy, path, direct, rng)
    except psycopg.OperationalError:
        if has_started:  # Only a failure to start is excused: gpool must mend the rest.
            raise


if __name__ == "__main__":
    trio.run(main, *sys.argv[1:])
