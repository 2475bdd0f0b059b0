"""Handle changes in concurrent workers, keeping each row's changes in order.

    DATABASE_URL=postgresql:///shop python fan_out.py --workers 8 users orders

With `manual_ack`, an event is done only when its worker says so. The slot stays behind the
oldest unfinished event, so a crash repeats work and loses none. SIGTERM or Ctrl-C finishes
the transaction in hand and exits.

The slot keeps WAL on the server until you drop it:

    SELECT pg_drop_replication_slot('fan_out'); DROP PUBLICATION fan_out;
"""

import argparse
import json
import os
import random
import signal
from collections.abc import AsyncIterator

import trio

import gpool
from gpool.cdc import Event, EventStream, Op

# A `trio.Event` asks a worker to say when it has finished all that came before.
Job = Event | trio.Event


async def handle(event: Event) -> None:
    """Stands for slow work, such as a request to a search index. It must bear repeats."""
    await trio.sleep(random.uniform(0, 0.01))
    fields = {"op": event.op, "table": event.table, "key": event.key, "after": event.after}
    print(json.dumps(fields), flush=True)


async def work(stream: EventStream, jobs: trio.MemoryReceiveChannel[Job]) -> None:
    async for job in jobs:
        if isinstance(job, trio.Event):
            job.set()
        else:
            await handle(job)
            stream.ack(job)


def concerns_one_key(event: Event) -> bool:
    """A truncate concerns every key, and an update that changes a key concerns two."""
    key, row = event.key or {}, event.after or {}
    return event.op is not Op.TRUNCATE and all(row.get(k, v) == v for k, v in key.items())


async def fan_out(stream: EventStream, workers: int) -> None:
    # Bounded, so that slow workers hold the stream back instead of filling memory.
    channels = [trio.open_memory_channel[Job](16) for _ in range(workers)]
    lanes = [send for send, _ in channels]
    async with trio.open_nursery() as nursery:
        for _, jobs in channels:
            nursery.start_soon(work, stream, jobs)
        async for event in stream:
            if concerns_one_key(event):
                row = (event.schema, event.table, *(event.key or {}).values())
                await lanes[hash(row) % workers].send(event)
                continue
            for lane in lanes:
                await lane.send(drained := trio.Event())
                await drained.wait()
            await handle(event)
            stream.ack(event)
        for lane in lanes:
            lane.close()


async def stop_on_signal(signals: AsyncIterator[int], stream: EventStream) -> None:
    await anext(signals)
    stream.stop()


async def main(args: argparse.Namespace) -> None:
    async with (
        gpool.open_subscriber(
            args.source,
            slot_name=args.name,
            publication_name=args.name,
            tables=args.tables,
            create_slot=True,
            create_publication=True,
        ) as subscriber,
        subscriber.subscribe(manual_ack=True) as stream,
    ):
        with trio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(stop_on_signal, signals, stream)
                await fan_out(stream, args.workers)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Handle changes in concurrent workers.")
    parser.add_argument("--source", default=os.environ.get("DATABASE_URL", ""))
    parser.add_argument("--name", default="fan_out", help="of the slot and the publication")
    parser.add_argument("--workers", type=int, default=8)
    parser.add_argument("tables", nargs="+")
    trio.run(main, parser.parse_args())
