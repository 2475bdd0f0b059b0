"""A consumer's process, for NATS. It rebuilds the tables from the stream, with nats-py alone,
and prints what it found once it has read the message `end`."""

import asyncio
import json
import os
import sys
from collections import Counter, defaultdict
from contextlib import suppress

import nats
from nats.js.api import ConsumerConfig

from .workload import TABLES, checksum


class Copy:
    """The tables. Any record that does not fit what came before it is a violation."""

    def __init__(self):
        self.tables = defaultdict(dict)
        self.counts = Counter()
        self.violations = []
        self.has_ended = False
        self._last = (0, 0, False)
        self._deleted = None

    def apply(self, number, key, value):
        def expect(condition, otherwise):
            if not condition:
                self.violations.append(f"message {number} {otherwise}: {key} {value}")

        deleted, self._deleted = self._deleted, None
        expect(deleted == (key if value is None else None), "parts a delete from its tombstone")
        if value is None:
            return
        op, source = value["op"], value["source"]
        self.counts["load" if (op, source["snapshot"]) == ("t", "true") else op] += 1
        if source["snapshot"] == "false":
            # A key change is a delete and then a create, at one position.
            place = (*map(int, json.loads(source["sequence"])), op == "c")
            expect(place > self._last, "is repeated or out of order")
            self._last = place
        rows = self.tables[source["table"]]
        if op == "m":
            self.has_ended = value["message"]["prefix"] == "end"
        elif op == "t":
            rows.clear()
        else:
            old = rows.pop(key, None)
            expect((old is not None) == (op in "ud"), "does not fit the row")
            expect((value["before"] or {}).items() <= (old or {}).items(), "follows a gap")
            if op == "d":
                self._deleted = key
            else:
                rows[key or number] = value["after"]


async def follow(jetstream):
    """Yield each message once. A fault may take the server's consumer away, so make new ones."""
    wanted = 1
    while True:
        config = ConsumerConfig(
            deliver_policy="by_start_sequence",
            opt_start_seq=wanted,
            ack_policy="none",
            mem_storage=True,
        )
        with suppress(nats.errors.Error, TimeoutError):
            subscription = await jetstream.pull_subscribe("", stream="bank", config=config)
            try:
                while batch := await subscription.fetch(500, timeout=1):
                    for message in batch:
                        if message.metadata.sequence.stream != wanted:
                            raise TimeoutError  # Some were lost on the way here.
                        yield wanted, message
                        wanted += 1
            finally:
                await subscription.unsubscribe()
        await asyncio.sleep(0.1)


async def main(urls):
    async def ignore(error):
        pass

    asyncio.get_running_loop().add_reader(sys.stdin, os._exit, 1)  # If the run itself is killed.
    options = {"error_cb": ignore, "reconnect_time_wait": 0.1, "max_reconnect_attempts": -1}
    client, copy = await nats.connect(urls.split(","), **options), Copy()
    async for number, message in follow(client.jetstream(timeout=1)):
        if message.subject != "bank.heartbeat":
            copy.apply(number, message.headers.get("Gpool-Key"), json.loads(message.data or "null"))
        if copy.has_ended:
            break
    checksums = {table: checksum(copy.tables[table].values()) for table in TABLES}
    print(json.dumps([checksums, copy.counts, copy.violations[:10]]))
    await client.close()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
