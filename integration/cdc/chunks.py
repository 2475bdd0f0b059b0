"""A strict consumer of incremental streams, and writers that do what makes a load hard."""

import random
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import psycopg
import trio
from psycopg.errors import DeadlockDetected, SerializationFailure

from gpool.cdc import Op

from .helpers import is_load_end, take_until

FIRST = {"snapshot": True, "incremental": True}

# `big` is stored out of line, so an update that leaves it alone does not send it.
BUSY = """
CREATE TABLE busy (id int PRIMARY KEY, n int, big text);
ALTER TABLE busy ALTER big SET STORAGE EXTERNAL;
INSERT INTO busy SELECT g, 0, CASE WHEN g % 2 = 0 THEN repeat(md5(g::text), 80) END
FROM generate_series(1, 300) g
"""


class Copy:
    """Follows the manual's rules. An event that breaks one of its promises fails an assertion."""

    def __init__(self, *, is_exact=True):
        """Without `is_exact`, changes may come twice."""
        self.tables, self.keys, self.loading = {}, {}, set()
        self.counts = Counter()
        self.checkpoint = None
        self.is_exact = is_exact
        self.is_incremental = True

    def apply(self, event):
        name, op = event.table, event.op
        self.counts[op, name] += 1
        if op is Op.SNAPSHOT:
            self.tables[name], self.keys[name] = {}, event.load_key
            self.loading.add(name)
        elif op is Op.LOADED:
            assert name in self.loading or not self.is_exact
            self.loading.discard(name)
        elif op is Op.SNAPSHOT_END:
            assert not (self.loading and self.is_incremental)
            self.loading.clear()
        elif op is Op.TRUNCATE and name in self.tables:
            self.tables[name].clear()
        elif event.key is not None and name in self.tables:
            self._change(event, self.tables[name], self.keys[name] or list(event.key))
        self.checkpoint = event.checkpoint

    def _change(self, event, rows, key):
        is_loading = event.table in self.loading
        if self.is_exact:
            assert event.load_key == (self.keys[event.table] if is_loading else ())
        old = {}
        if event.op in (Op.UPDATE, Op.DELETE):
            old = rows.pop(tuple(event.key[name] for name in key), None)
            if old is None:
                assert is_loading or not self.is_exact, f"{event} names a row that is missing"
                return
        if event.after is not None:
            new = old | event.after
            earlier = rows.get(at := tuple(new[name] for name in key))
            if event.op is Op.READ:
                assert len(new) == len(event.columns)
                is_stale = earlier is not None and not earlier.items() <= new.items()
                assert not (is_stale and self.is_exact), f"{event} is not the row as it is here"
            rows[at] = new

    async def follow(self, stream, is_last=is_load_end):
        return await take_until(stream, lambda event: self.apply(event) or is_last(event))

    async def catch_up(self, stream):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self.follow, stream, lambda event: False)
            await stream.caught_up()
            nursery.cancel_scope.cancel()

    def check(self, source, table, where="true"):
        """Compare by text, as the stream has it."""
        with psycopg.connect(source.dsn, client_encoding="UTF8") as conn:
            with conn.cursor().copy(f"COPY (SELECT * FROM {table} WHERE {where}) TO STDOUT") as out:
                expected = Counter(out.rows())
        assert table not in self.loading
        assert Counter(tuple(row.values()) for row in self.tables[table].values()) == expected


def is_read(table, key=None):
    def is_so(event):
        return (event.op, event.table) == (Op.READ, table) and key in (None, event.after["id"])

    return is_so


def a_change(rng, table):
    a, b = rng.randrange(1, 400), rng.randrange(1, 400)
    return rng.choice(
        [
            f"UPDATE {table} SET n = n + 1 WHERE id BETWEEN {a} AND {a + 5}",
            f"UPDATE {table} SET id = {b} WHERE id = {a}",
            f"UPDATE {table} SET id = {b} WHERE id = {a}",
            f"DELETE FROM {table} WHERE id = {a}",
            f"INSERT INTO {table} VALUES ({a}, 0, repeat(md5('{b}'), 80))",
            rf"INSERT INTO {table} VALUES ({a}, 0, E'\t\\N\n')",
        ]
    )


@contextmanager
def churning(source, table="busy"):
    """Change rows and their keys from two threads, for the length of the block."""
    stopping = threading.Event()

    def write(seed):
        rng = random.Random(seed)
        with psycopg.connect(source.dsn, autocommit=True) as conn:
            while not stopping.wait(0.002):
                with suppress(psycopg.IntegrityError, DeadlockDetected, SerializationFailure):
                    conn.execute("; ".join(a_change(rng, table) for _ in range(2)))

    with ThreadPoolExecutor() as threads:
        writers = [threads.submit(write, seed) for seed in (0, 1)]
        try:
            yield
        finally:
            stopping.set()
    for writer in writers:
        writer.result()
