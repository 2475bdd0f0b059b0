"""Relays a table into Kafka, while a consumer that knows nothing of gpool reads along.

Usage: [KAFKA_SERVERS=host:9092] python relay_kafka.py

It needs the `kafka` extra, and starts a temporary PostgreSQL. Without KAFKA_SERVERS it uses the
mock broker that comes with the client. A real one is left with two topics, named `shop_...`.
"""

import json
import os
import secrets
import time

import trio
from confluent_kafka import OFFSET_BEGINNING, Consumer, Producer, TopicPartition

import gpool
import gpool.relay
from gpool.testing import temporary_server

NAME = f"shop_{secrets.token_hex(4)}"
TOPIC = f"{NAME}.public.orders"


async def relay(dsn, config):
    options = {"slot_name": "shop", "publication_name": "shop", "tables": ["orders"]}
    async with gpool.open_subscriber(dsn, create_publication=True, **options) as subscriber:
        async with gpool.relay.open_kafka(config) as sink:
            await gpool.relay.run(subscriber, sink, topic_prefix=NAME)


def assign_all(consumer):
    while not (topic := consumer.list_topics(timeout=10).topics.get(TOPIC)) or topic.error:
        trio.from_thread.check_cancelled()
        time.sleep(0.05)
    consumer.assign([TopicPartition(TOPIC, each, OFFSET_BEGINNING) for each in topic.partitions])


def print_records(consumer, count):
    """This would be another program, in any language. It passes over the marks of the load."""
    while count:
        trio.from_thread.check_cancelled()
        if (message := consumer.poll(0.1)) is not None and message.key() is not None:
            value = json.loads(message.value() or '{"op": "tombstone", "after": null}')
            print(value["op"], message.key().decode(), value["after"])
            count -= 1


async def main(dsn, servers):
    config = {"bootstrap.servers": servers}
    # Any other level would show the records of transactions that a dead relay left unfinished.
    reading = {"group.id": NAME, "isolation.level": "read_committed", "enable.auto.commit": False}
    consumer = Consumer(config | reading)
    async with gpool.open_pool(dsn) as pool, trio.open_nursery() as nursery:
        await pool.execute("""
            CREATE TABLE orders (id int PRIMARY KEY, total numeric);
            INSERT INTO orders VALUES (1, 9.50)
        """)
        nursery.start_soon(relay, dsn, config)
        await trio.to_thread.run_sync(assign_all, consumer)
        await trio.to_thread.run_sync(print_records, consumer, 1)
        await pool.execute("INSERT INTO orders VALUES (2, 20.00)")
        await pool.execute("UPDATE orders SET total = 18.00 WHERE id = 2")
        await pool.execute("DELETE FROM orders WHERE id = 1")
        await trio.to_thread.run_sync(print_records, consumer, 4)
        nursery.cancel_scope.cancel()
    consumer.close()


if __name__ == "__main__":
    if not (servers := os.environ.get("KAFKA_SERVERS")):
        mock = Producer({"test.mock.num.brokers": 1, "log_level": 3})
        [broker] = mock.list_topics(timeout=10).brokers.values()
        servers = f"{broker.host}:{broker.port}"
    with temporary_server() as server:
        trio.run(main, server.conninfo, servers)
