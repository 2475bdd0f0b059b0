"""The three consumers. Each is a process, which the run kills at any moment."""

import os
import random
import sys
from functools import partial

import psycopg
import trio

import gpool
from gpool.cdc import Op, PositionLostError, SlotInUseError

from .copies import copier

SINK_SCHEMA = """
CREATE TABLE accounts (id int PRIMARY KEY, balance bigint);
CREATE TABLE entries (id bigint, transfer bigint, account int, amount int);
CREATE INDEX ON entries (id);
CREATE TABLE progress AS SELECT NULL::text AS checkpoint
"""
ENTRY = ["id", "transfer", "account", "amount"]
SET_BALANCE = "INSERT INTO accounts VALUES ($1, $2) ON CONFLICT (id) DO UPDATE SET balance = $2"


class Source:
    def __init__(self, slot, dsn, failover, alarms):
        self.slot, self.dsn, self.failover, self.alarms = slot, dsn, failover == "1", alarms

    def subscriber(self, slot=None, publication="bank", **options):
        names = {"slot_name": slot or self.slot, "publication_name": publication}
        options |= {"standby_interval": 0.2, "connect_timeout": 2, "failover": self.failover}
        return gpool.open_subscriber(self.dsn, **names, **options)

    def raise_alarm(self, slot, error):
        with open(self.alarms, "a") as file:
            file.write(f"{slot} got {error!r}\n")

    async def follow(self, handle, **request):
        """Run `handle(stream)` until the position is lost, and tell the run about that.

        Only a failure to start is retried: gpool must mend the rest.
        """
        started = False
        while True:
            try:
                async with self.subscriber() as subscriber:
                    async with subscriber.subscribe(**request) as stream:
                        started = True
                        await handle(stream)
            except PositionLostError as error:
                return self.raise_alarm(self.slot, error)
            except psycopg.OperationalError:
                if started:
                    raise
                await trio.sleep(0.1)

    async def drop_slot(self):
        while True:
            try:
                async with self.subscriber() as subscriber:
                    return await subscriber.drop_slot(self.slot)
            except (psycopg.OperationalError, SlotInUseError):
                await trio.sleep(0.1)


async def mirror(source, sink_dsn):
    """Exactly once: the checkpoint is stored in the transaction that applies its events."""
    async with gpool.open_pool(sink_dsn, max_conns=1) as sink:
        while True:
            # The lock waits out a commit that a killed predecessor had already sent.
            after = await sink.fetchval("SELECT checkpoint FROM progress FOR UPDATE")
            handle = partial(apply_batches, sink)
            await source.follow(handle, after=after, snapshot=True, heartbeats=True)
            await source.drop_slot()  # With no slot, the next start loads.


async def apply_batches(sink, stream):
    async for events in stream.batches(max_size=random.randint(50, 500), max_wait=0.05):
        batch = gpool.Batch().queue("UPDATE progress SET checkpoint = $1", events[-1].checkpoint)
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
                os.write(file, f"{event.after['id']}\t{event.after['transfer']}\n".encode())
            stream.ack(event)

    async def share(stream):
        try:
            async with trio.open_nursery() as nursery:
                for _ in range(30):
                    nursery.start_soon(work, stream)
        except* PositionLostError as group:
            raise group.exceptions[0] from None

    while True:  # After a lossy failover the slot is still behind all that was not done.
        await source.follow(share, manual_ack=True)


async def main(kind, seed, dsn, failover, alarms, target):
    random.seed(seed)
    source = Source(kind, dsn, failover, alarms)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(
            {"mirror": mirror, "copier": copier, "acker": acker}[kind], source, target
        )
        await trio.lowlevel.wait_readable(sys.stdin)  # Closed if the run itself is killed.
        nursery.cancel_scope.cancel()


if __name__ == "__main__":
    trio.run(main, *sys.argv[1:])
