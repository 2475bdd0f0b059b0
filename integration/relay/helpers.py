from contextlib import asynccontextmanager
from functools import partial

import psycopg
import pytest
import trio

import gpool
import gpool.relay

from ..support.servers import run_sql
from ..support.waiting import until

ITEMS = "public.items"
_CONFIRMED = "SELECT FROM pg_replication_slots WHERE slot_name = %s AND confirmed_flush_lsn >= %s"


class Source:
    """A database with a table `items`, all of whose tables are published."""

    def __init__(self, dsn):
        self.dsn = dsn
        [(self.slot,)] = self.sql("SELECT current_database()")
        self.sql("CREATE TABLE items (id int PRIMARY KEY, note text)")
        self.sql("CREATE PUBLICATION pub FOR ALL TABLES")

    def sql(self, sql, *args):
        return run_sql(self.dsn, sql, *args)

    def insert(self, first, last):
        self.sql("INSERT INTO items SELECT generate_series(%s::int, %s)", first, last)

    def subscriber(self, **options):
        names = {"slot_name": self.slot, "publication_name": "pub", "standby_interval": 0.05}
        return gpool.open_subscriber(self.dsn, **names | options)

    def wal_end(self):
        return self.sql("SELECT pg_logical_emit_message(true, 'unheard', '')::text")[0][0]

    def has_confirmed(self, lsn):
        return bool(self.sql(_CONFIRMED, self.slot, lsn))

    async def caught_up(self):
        """Wait until the slot has passed all that is committed, so that the broker has it all."""
        end = self.wal_end()
        with psycopg.connect(self.dsn, autocommit=True) as conn:
            await until(lambda: conn.execute(_CONFIRMED, (self.slot, end)).fetchall(), 40)


async def relay(source, broker, sink=None, subscriber=None, **options):
    """This passes `task_status` on too, so it can be started."""
    async with source.subscriber(**subscriber or {}) as opened, broker.open(**sink or {}) as sink:
        await gpool.relay.run(opened, sink, topic_prefix=broker.prefix, **options)


@asynccontextmanager
async def relaying(source, broker, **options):
    """Run a relay beside the block, which it has caught up with at the start and at the end."""
    async with ungrouped_nursery() as nursery:
        nursery.start_soon(lambda: relay(source, broker, **options))
        await source.caught_up()
        yield
        await source.caught_up()


@asynccontextmanager
async def ungrouped_nursery():
    """A nursery that cancels its tasks at the end, and raises the first error as it is."""
    try:
        async with trio.open_nursery() as nursery:
            yield nursery
            nursery.cancel_scope.cancel()
    except ExceptionGroup as group:
        raise group.exceptions[0] from group.exceptions[0].__cause__


@asynccontextmanager
async def steering(source, broker, **options):
    """Like `relaying`, but yield the relay's handle, and catch up by that."""
    async with ungrouped_nursery() as nursery:
        handle = await nursery.start(partial(relay, source, broker, **options))
        await handle.caught_up()
        yield handle
        await handle.caught_up()


async def start(nursery, source, broker, **options):
    """Return a new relay's handle, and a scope that ends it."""
    scope = trio.CancelScope()

    async def run(task_status):
        with scope:
            await relay(source, broker, task_status=task_status, **options)

    return await nursery.start(run), scope


class Gated:
    """A broker whose sinks wait at a gate, before they start or before they store records."""

    def __init__(self, broker, step):
        self.prefix, self.gate, self.arrivals = broker.prefix, trio.Event(), 0
        self._broker, self._step = broker, step

    @asynccontextmanager
    async def open(self):
        async with self._broker.open() as sink:
            call = getattr(sink, self._step)

            async def gated(first, *rest):
                if first:
                    self.arrivals += 1
                    await self.gate.wait()
                return await call(first, *rest)

            setattr(sink, self._step, gated)
            yield sink


class Death(Exception):
    pass


class DyingSink:
    """Stores so many records, as a relay would that is killed in the middle of a batch."""

    def __init__(self, sink, records):
        self._sink, self._left = sink, records
        self.start, self.check_fence = sink.start, sink.check_fence

    async def write(self, records, progress):
        if len(records) >= self._left:
            await self._sink.write(records[: self._left], records[self._left - 1][1])
            raise Death
        self._left -= len(records)
        await self._sink.write(records, progress)


async def die_after(source, broker, records, run=None, **options):
    """`run` has options for the relay, and the others are the subscriber's."""
    run = {"topic_prefix": broker.prefix} | (run or {})
    async with source.subscriber(**options) as subscriber, broker.open() as sink:
        with pytest.raises(Death):
            await gpool.relay.run(subscriber, DyingSink(sink, records), **run)


def rows_of(records):
    """Do what the manual tells a consumer to, with one table's records."""
    partitions = {}
    for record in records:
        rows = partitions.setdefault(record.partition, {})
        if record.op == "t":
            rows.clear()
        elif record.op == "d":
            del rows[record.key["id"]]
        elif record.op in ("c", "r", "u"):
            assert (record.key["id"] in rows) == (record.op == "u"), f"{record} is out of place"
            rows[record.key["id"]] = record.value["after"]
    return {id: row for rows in partitions.values() for id, row in rows.items()}


def inserted(records):
    return [record.key["id"] for record in records if record.op == "c"]
