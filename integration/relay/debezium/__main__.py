"""Usage: python -m integration.relay.debezium

Puts the same changes through Debezium and the relay, and prints each difference. It fails if they
are not just those that `differences.txt` lists, and the manual describes.
"""

import difflib
import json
import sys
from collections import defaultdict
from pathlib import Path

import trio

import gpool
import gpool.relay
from gpool.testing import temporary_server

from ...support.servers import run_sql
from .. import samples
from .engine import run_debezium, version

KNOWN = Path(__file__).with_name("differences.txt")
SETUP = f"""
{samples.TYPES}; {samples.TABLE}; {samples.LARGE_TABLE};
CREATE TABLE items (id int PRIMARY KEY, note text, amount int NOT NULL, fallback int DEFAULT 5);
CREATE TABLE whole (note text, id int PRIMARY KEY);
CREATE TABLE indexed (id int PRIMARY KEY, note text NOT NULL UNIQUE);
CREATE TABLE keyless (id int, note text);
CREATE TABLE paired (note text, id int, PRIMARY KEY (note, id));
CREATE TABLE reversed (note text, id int, PRIMARY KEY (id, note));
CREATE TABLE "odd name" (id int PRIMARY KEY);
ALTER TABLE whole REPLICA IDENTITY FULL;
ALTER TABLE keyless REPLICA IDENTITY FULL;
ALTER TABLE indexed REPLICA IDENTITY USING INDEX indexed_note_key;
INSERT INTO items VALUES (1, 'loaded', 1);
CREATE PUBLICATION pub FOR ALL TABLES
"""
CHANGES = [
    (samples.INSERT, 2, *samples.LITERALS),
    ("INSERT INTO samples (id) VALUES (3)",),
    (f"{samples.LARGE_INSERT}; UPDATE large SET small = 2",),
    ("INSERT INTO items VALUES (2, 'new', 2, NULL); UPDATE items SET note = NULL WHERE id = 2",),
    ("UPDATE items SET id = 3 WHERE id = 2; DELETE FROM items WHERE id = 1",),
    ("TRUNCATE items",),
    *(
        (f"INSERT INTO {t} (id, note) VALUES (1, 'a'); UPDATE {t} SET id = id; DELETE FROM {t}",)
        for t in ("whole", "indexed", "keyless", "reversed")
    ),
    ("INSERT INTO paired VALUES (%s, 1)", 'é😀 "\\u00e9\x1f\n/'),
    ('INSERT INTO "odd name" VALUES (1)',),
    ("SELECT pg_logical_emit_message(true, 'end', 'hi')",),
]
# These differ between any two runs, so only their types are compared.
_CLOCKS = {"ts_ms", "ts_us", "ts_ns"}
_ABSENT = object()


def make_changes(dsn):
    for change in CHANGES:
        run_sql(dsn, *change)


class Collector:
    """A sink that keeps the records as text, so that keys can be compared byte for byte."""

    def __init__(self):
        self.records = []

    async def start(self, topic_prefix):
        return None

    async def check_fence(self):
        pass

    async def write(self, records, progress):
        for (topic, key, value, _, headers, _), _ in records:
            headers = {name: json.loads(text) for name, text in headers}
            self.records.append((topic, (key or b"null").decode(), value or "null", headers))


def read_debezium(read_line, until):
    records = []
    while not (records and until(*records[-1])):
        topic, key, value, *headers = read_line().split("\t")
        headers = {name: json.loads(text) for name, text in (h.split("=", 1) for h in headers)}
        records.append((topic, key, value, headers))
    return records


def is_end(topic, *_):
    return topic == "shop.message"


async def both(dsn):
    settings = {"topic.prefix": "shop", "slot.name": "theirs", "publication.name": "pub"}
    options = {"slot_name": "ours", "publication_name": "pub", "messages": True}
    sink, loaded = Collector(), "SELECT FROM pg_replication_slots WHERE slot_name = 'ours'"
    with run_debezium(dsn, "print", settings) as read_line:
        theirs = read_debezium(read_line, lambda _, __, value, ___: '"snapshot":"last"' in value)
        async with gpool.open_subscriber(dsn, **options) as source, trio.open_nursery() as nursery:
            nursery.start_soon(lambda: gpool.relay.run(source, sink, topic_prefix="shop"))
            while not run_sql(dsn, loaded):
                await trio.sleep(0.05)
            make_changes(dsn)
            while not is_end(*sink.records[-1]):
                await trio.sleep(0.05)
            nursery.cancel_scope.cancel()
        return theirs + read_debezium(read_line, is_end), sink.records


def by_table(records):
    """Name each record after its table, its kind, and how many of that kind came before."""
    named, counts, table = {}, defaultdict(int), ""
    for topic, key, text, headers in records:
        value = json.loads(text)
        kind = value["op"] if value else "tombstone"
        if value:
            table = value["source"]["table"] or "message"
            if (kind, value["source"]["snapshot"]) == ("t", "true"):
                kind = "load mark"
        counts[table, kind] += 1
        fields = {"topic": topic, "key": key, "headers": headers, "value": value}
        named[table, kind, counts[table, kind]] = fields
    return named


def compare(theirs, ours, path=()):
    if isinstance(theirs, dict) and isinstance(ours, dict):
        for name in theirs | ours:
            yield from compare(theirs.get(name, _ABSENT), ours.get(name, _ABSENT), (*path, name))
    elif repr(theirs) != repr(ours):
        yield path, theirs, ours


def show(value):
    return "absent" if value is _ABSENT else json.dumps(value, ensure_ascii=False)


def show_type(value):
    return show(value) if value is _ABSENT or value is None else f"some {type(value).__name__}"


def differences(theirs, ours):
    for name in theirs | ours:
        table, kind, _ = name
        if name not in theirs or name not in ours:
            where = "" if kind == "load mark" else f" of {table}"
            yield f"{kind}{where}: only from {'Debezium' if name in theirs else 'gpool'}"
            continue
        for path, *values in compare(theirs[name], ours[name]):
            field, shown = ".".join(path).removeprefix("value."), [*map(show, values)]
            where = f"{table} {kind}"
            if path[-1] in _CLOCKS and path[-2] != "source" and {*map(type, values)} == {int}:
                continue
            if "source" in path or path[0] == "headers":
                where = {"r": "a load's", "m": "a message's"}.get(kind, "a change's")
                if path[-1] != "snapshot":
                    shown = [*map(show_type, values)]
            elif path[-1] in _CLOCKS:
                shown = [*map(show_type, values)]
            elif table in ("samples", "large") and path[-1][1:].isdecimal():
                listed = samples.SAMPLES if table == "samples" else samples.LARGE
                field = "{} {}".format(*listed[int(path[-1][1:])])
            yield f"{where} {field}: Debezium {shown[0]}, gpool {shown[1]}"


def main():
    with temporary_server() as server:
        run_sql(server.conninfo, SETUP)
        run_sql(server.conninfo, samples.INSERT, 1, *samples.LITERALS)
        theirs, ours = map(by_table, trio.run(both, server.conninfo))
    found = sorted(set(differences(theirs, ours)))
    for table in {name[0] for name in ours}:
        orders = [
            [n for n in a if n[0] == table and n in b] for a, b in [(theirs, ours), (ours, theirs)]
        ]
        if orders[0] != orders[1]:
            found.append(f"{table}: the records come in another order")
    print(*found, sep="\n")
    print(f"Debezium {version()}: {len(theirs)} records, {len(samples.SAMPLES)} sample values")
    if news := [*difflib.unified_diff(KNOWN.read_text().splitlines(), found, lineterm="", n=0)]:
        sys.exit("\n".join([f"These are not the differences in {KNOWN.name}:", *news[2:]]))


if __name__ == "__main__":
    main()
