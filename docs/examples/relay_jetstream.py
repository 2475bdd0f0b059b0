"""Relays a table into NATS JetStream, while a consumer that knows nothing of gpool reads along.

Usage: NATS_URL=nats://127.0.0.1:4222 python relay_jetstream.py

It needs the `nats` extra, starts a temporary PostgreSQL, and deletes its stream at the end.
"""

import asyncio
import json
import os
import secrets
import sys

import nats
import trio

import gpool
import gpool.relay
from gpool.testing import temporary_server

NAME = f"shop_{secrets.token_hex(4)}"


async def relay(dsn, url):
    options = {"slot_name": "shop", "publication_name": "shop", "tables": ["orders"]}
    async with gpool.open_subscriber(dsn, create_publication=True, **options) as subscriber:
        async with gpool.relay.open_jetstream(url, stream=NAME) as sink:
            await gpool.relay.run(subscriber, sink, topic_prefix=NAME)


async def print_records(url, start, count):
    """This would be another program, in any language. nats-py runs on asyncio."""
    async with await nats.connect(url) as client, asyncio.timeout(60):
        jetstream = client.jetstream()
        while NAME not in [each.config.name for each in await jetstream.streams_info()]:
            await asyncio.sleep(0.05)
        subscription = await jetstream.subscribe(f"{NAME}.public.orders", ordered_consumer=True)
        for number in range(start + count):
            message = await subscription.next_msg(timeout=None)
            value = json.loads(message.data or '{"op": "tombstone", "after": null}')
            if number >= start:
                print(value["op"], message.headers.get("Gpool-Key"), value["after"])


async def delete_stream(url):
    async with await nats.connect(url) as client:
        await client.jetstream().delete_stream(NAME)


async def main(dsn, url):
    async with gpool.open_pool(dsn) as pool, trio.open_nursery() as nursery:
        await pool.execute("""
            CREATE TABLE orders (id int PRIMARY KEY, total numeric);
            INSERT INTO orders VALUES (1, 9.50)
        """)
        nursery.start_soon(relay, dsn, url)
        await trio.to_thread.run_sync(asyncio.run, print_records(url, 0, 2))
        await pool.execute("INSERT INTO orders VALUES (2, 20.00)")
        await pool.execute("UPDATE orders SET total = 18.00 WHERE id = 2")
        await pool.execute("DELETE FROM orders WHERE id = 1")
        await trio.to_thread.run_sync(asyncio.run, print_records(url, 2, 4))
        nursery.cancel_scope.cancel()
    await trio.to_thread.run_sync(asyncio.run, delete_stream(url))


if __name__ == "__main__":
    url = os.environ.get("NATS_URL") or sys.exit(__doc__)
    with temporary_server() as server:
        trio.run(main, server.conninfo, url)
