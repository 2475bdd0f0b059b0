"""A database with one published table, and ways to read its stream."""

import random
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager

import psycopg
import trio

import gpool
from gpool.cdc import LSN, Op

from ..support.servers import run_sql

PATIENCE = 25


class Source:
    """Has `items(id, name)`. Its slot and publication are made by the first `stream()`."""

    def __init__(self, dsn):
        self.dsn = dsn
        self.slot = f"s_{uuid.uuid4().hex[:12]}"
        self.sql("CREATE TABLE items (id int PRIMARY KEY, name text)")

    def sql(self, sql, *args):
        return run_sql(self.dsn, sql, *args)

    def value(self, sql, *args):
        rows = self.sql(sql, *args)
        return rows[0][0] if rows else None

    def insert(self, first, last=None, width=1):
        """Add a range of ids in one transaction."""
        self.sql(
            "INSERT INTO items SELECT g, repeat('x', %s) FROM generate_series(%s::int, %s::int) g",
            *(width, first, last or first),
        )

    def slot_field(self, field):
        return self.value(
            f"SELECT {field} FROM pg_replication_slots WHERE slot_name = %s", self.slot
        )

    def confirmed(self):
        return LSN(self.slot_field("confirmed_flush_lsn::text"))

    def wal_end(self):
        return LSN(self.value("SELECT pg_current_wal_flush_lsn()::text"))

    def slots(self):
        sql = "SELECT slot_name FROM pg_replication_slots WHERE database = current_database()"
        return [name for (name,) in self.sql(sql)]

    def terminate_senders(self):
        self.sql(
            "SELECT pg_terminate_backend(active_pid) FROM pg_replication_slots "
            "WHERE database = current_database()"
        )

    def set(self, setting):
        """Set something for this database's later sessions."""
        self.sql(f"ALTER DATABASE {self.value('SELECT current_database()')} SET {setting}")

    def subscriber(self, dsn=None, **options):
        defaults = {
            "slot_name": self.slot,
            "publication_name": "pub",
            "tables": ["items"] if options.get("create_publication", True) else [],
            "create_slot": True,
            "create_publication": True,
            "standby_interval": 0.1,
        }
        return gpool.open_subscriber(dsn or self.dsn, **defaults | options)

    @asynccontextmanager
    async def stream(self, dsn=None, **options):
        keys = ("after", "snapshot", "manual_ack", "heartbeats", "incremental")
        request = {key: options.pop(key) for key in keys if key in options}
        with trio.fail_after(options.pop("patience", PATIENCE)):
            async with (
                self.subscriber(dsn, **options) as subscriber,
                subscriber.subscribe(**request) as stream,
            ):
                yield stream

    async def prepare(self, **options):
        async with self.stream(**options):
            pass


async def take(stream, count):
    """Return the next events, all done."""
    events = []
    async for event in stream:
        events.append(event)
        stream.ack(event)
        if len(events) == count:
            return events
    raise AssertionError(f"the stream ended after {len(events)} of {count} events")


async def take_until(stream, is_last):
    events = []
    async for event in stream:
        events.append(event)
        stream.ack(event)
        if is_last(event):
            return events
    raise AssertionError("the stream ended")


def is_load_end(event):
    return event.op is Op.SNAPSHOT_END


def has_id(number):
    return lambda event: event.table == "items" and (event.after or {}).get("id") == str(number)


def ids(events):
    return [int(event.after["id"]) for event in events if event.after]


def span(first, last):
    return list(range(first, last + 1))


class Replica:
    """Applies events strictly: a gap or an overlap fails an assertion."""

    def __init__(self):
        self.tables = {}

    def apply(self, events):
        for event in events:
            if event.op in (Op.SNAPSHOT, Op.TRUNCATE):
                self.tables[event.table] = {}
            elif event.key is not None and event.table in self.tables:
                rows = self.tables[event.table]
                old = {} if event.op in (Op.READ, Op.INSERT) else rows.pop(event.key["id"])
                if event.after is not None:
                    new = old | event.after
                    assert new["id"] not in rows
                    rows[new["id"]] = new

    def check(self, source, table="items"):
        rows = source.sql(f"SELECT id::text, name FROM {table}")
        assert self.tables[table] == {id: {"id": id, "name": name} for id, name in rows}


@contextmanager
def writing(source, tables=("items",)):
    """Change rows from two threads. Yields a function that stops them, then inserts id -1."""
    stopping = threading.Event()

    def write(parity):
        rng = random.Random(parity)
        with psycopg.connect(source.dsn) as conn:
            while not stopping.wait(0.002):
                for table in tables:
                    a, b, c = (rng.randrange(parity, 1500, 2) for _ in range(3))
                    conn.execute(f"INSERT INTO {table} VALUES (%s) ON CONFLICT DO NOTHING", [a])
                    conn.execute(f"UPDATE {table} SET name = %s WHERE id = %s", [str(a), b])
                    conn.execute(f"DELETE FROM {table} WHERE id = %s", [c])
                conn.commit()

    def stop():
        if not stopping.is_set():
            stopping.set()
            for writer in writers:
                writer.result()
            source.insert(-1)

    with ThreadPoolExecutor() as threads:
        writers = [threads.submit(write, parity) for parity in (0, 1)]
        try:
            yield stop
        finally:
            stopping.set()
