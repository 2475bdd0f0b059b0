"""The two consumers. Each is a process, which the run kills at any moment."""

import os
import random
import sys
from functools import partial

import psycopg
import trio

import gpool
from gpool.cdc import Op

SINK_SCHEMA = """
CREATE TABLE accounts (id int PRIMARY KEY, balance bigint);
CREATE TABLE entries (id bigint, transfer bigint, account int, amount int);
CREATE INDEX ON entries (id);
CREATE TABLE progress AS SELECT NULL::text AS position
"""
ENTRY = ["id", "transfer", "account", "amount"]
SET_BALANCE = "INSERT INTO accounts VALUES ($1, $2) ON CONFLICT (id) DO UPDATE SET balance = $2"


async def follow(source, slot, handle, **request):
    """Run `handle(stream)`. Only a failure to start is retried: gpool must mend the rest."""
    started, options = False, {"standby_interval": 0.2, "connect_timeout": 2}
    while True:
        try:
            async with (
                gpool.open_subscriber(
                    source, slot_name=slot, publication_name="bank", **options
                ) as subscriber,
                subscriber.subscribe(**request) as stream,
            ):
                started = True
                await handle(stream)
        except psycopg.OperationalError:
            if started:
                raise
            await trio.sleep(0.1)


async def mirror(source, sink_dsn):
    """Exactly once: the position is stored in the transaction that applies its events."""
    async with gpool.open_pool(sink_dsn, max_conns=1) as sink:
        # The lock waits out a commit that a killed predecessor had already sent.
        after = await sink.fetchval("SELECT position FROM progress FOR UPDATE")
        handle = partial(apply_batches, sink)
        await follow(source, "mirror", handle, after=after, snapshot=True, heartbeats=True)


async def apply_batches(sink, stream):
    async for events in stream.batches(max_size=random.randint(50, 500), max_wait=0.05):
        batch = gpool.Batch().queue("UPDATE progress SET position = $1", str(events[-1].position))
        for event in events:
            if event.op is Op.SNAPSHOT:
                batch.queue(f"DELETE FROM {event.table}")
            elif event.table == "accounts":
                batch.queue(SET_BALANCE, event.after["id"], event.after["balance"])
            elif event.table == "entries":
                batch.queue(
                    "INSERT INTO entries VALUES ($1, $2, $3, $4)", *map(event.after.get, ENTRY)
                )
        await sink.send_batch(batch)


async def acker(source, path):
    """At least once: each event is written down, and then acked, in no order."""
    file = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT)

    async def work(stream):
        async for event in stream:
            if event.table == "entries":
                # Stragglers, so that a kill always finds events that are read and not done.
                await trio.sleep(1 if random.random() < 0.02 else random.uniform(0, 0.005))
                os.write(file, f"{event.after['id']}\n".encode())
            stream.ack(event)

    async def share(stream):
        async with trio.open_nursery() as nursery:
            for _ in range(30):
                nursery.start_soon(work, stream)

    await follow(source, "acker", share, manual_ack=True)


async def main(kind, seed, *args):
    random.seed(seed)
    async with trio.open_nursery() as nursery:
        nursery.start_soon({"mirror": mirror, "acker": acker}[kind], *args)
        await trio.lowlevel.wait_readable(sys.stdin)  # Closed if the run itself is killed.
        nursery.cancel_scope.cancel()


if __name__ == "__main__":
    trio.run(main, *sys.argv[1:])
