"""What consumers find in either broker."""

import time

import pytest

from gpool.cdc import LSN

from . import samples
from .helpers import ITEMS, relaying, rows_of


def of_row(records, id):
    return [record for record in records if record.key == {"id": id}]


async def test_a_load_and_each_kind_of_change(source, broker):
    source.sql("INSERT INTO items VALUES (1, 'loaded')")
    async with relaying(source, broker):
        [(xid, lsn)] = source.sql(
            "INSERT INTO items VALUES (2, 'new') "
            "RETURNING pg_current_xact_id()::text::int, pg_current_wal_insert_lsn()::text"
        )
        source.sql("UPDATE items SET note = NULL WHERE id = 2")
        source.sql("UPDATE items SET id = 3 WHERE id = 2")
        source.sql("DELETE FROM items WHERE id = 1")
    records = await broker.records(ITEMS)

    def story(id):
        return [
            (r.op, *([r.value["before"], r.value["after"]] if r.value else []), r.headers)
            for r in of_row(records, id)
        ]

    assert story(1) == [
        ("r", None, {"id": 1, "note": "loaded"}, {}),
        ("d", {"id": 1}, None, {}),
        ("tombstone", {}),
    ]
    assert story(2) == [
        ("c", None, {"id": 2, "note": "new"}, {}),
        ("u", None, {"id": 2, "note": None}, {}),
        ("d", {"id": 2}, None, {"__debezium.newkey": {"id": 3}}),
        ("tombstone", {"__debezium.newkey": {"id": 3}}),
    ]
    assert story(3) == [("c", None, {"id": 3, "note": None}, {"__debezium.oldkey": {"id": 2}})]

    loaded, created = (of_row(records, id)[0].value for id in (1, 2))
    assert (loaded["source"]["snapshot"], loaded["source"]["lsn"]) == ("true", None)
    where = created["source"]
    assert where.items() >= {
        ("connector", "postgresql"),
        ("name", broker.prefix),
        ("db", source.slot),
        ("schema", "public"),
        ("table", "items"),
        ("snapshot", "false"),
        ("txId", xid),
    }
    assert where["lsn"] > LSN(lsn) and where["sequence"] == f'["{where["lsn"]}","0"]'
    assert time.time() - 600 < where["ts_ms"] / 1000 <= created["ts_ms"] / 1000 <= time.time()
    assert (where["ts_ns"], where["ts_ms"]) == (where["ts_us"] * 1000, where["ts_us"] // 1000)


async def test_truncates_and_new_loads_reach_every_partition(source, broker):
    source.insert(1, 40)
    async with relaying(source, broker):
        source.sql("TRUNCATE items")
        source.insert(41, 80)
    assert rows_of(await broker.records(ITEMS)).keys() == set(range(41, 81))

    source.sql("SELECT pg_drop_replication_slot(%s)", source.slot)
    source.sql("DELETE FROM items WHERE id < 70")
    async with relaying(source, broker):
        pass
    records = await broker.records(ITEMS)
    assert rows_of(records).keys() == set(range(70, 81))
    marks = [(r.partition, r.value["source"]["snapshot"]) for r in records if r.op == "t"]
    expected = [(p, flag) for p in range(broker.partitions) for flag in ("true", "false", "true")]
    assert sorted(marks, key=lambda mark: mark[0]) == expected


async def test_each_row_s_changes_stay_together_whatever_its_identity(source, broker):
    source.sql("""
        CREATE TABLE whole (note text, id int PRIMARY KEY);
        ALTER TABLE whole REPLICA IDENTITY FULL;
        CREATE TABLE indexed (id int PRIMARY KEY, note text NOT NULL UNIQUE);
        ALTER TABLE indexed REPLICA IDENTITY USING INDEX indexed_note_key;
        CREATE TABLE keyless (id int, note text);
        ALTER TABLE keyless REPLICA IDENTITY FULL
    """)
    note = 'é😀 "\\\r\nNats-Rollup: all'
    async with relaying(source, broker):
        for table in ("whole", "indexed", "keyless"):
            source.sql(f"INSERT INTO {table} (id, note) VALUES (1, %s)", note)
            source.sql(f"UPDATE {table} SET note = note; DELETE FROM {table}")
    for table, key in [("whole", {"id": 1}), ("indexed", {"note": note}), ("keyless", None)]:
        changes = [record for record in await broker.records(f"public.{table}") if record.op != "t"]
        assert [record.op for record in changes] == ["c", "u", "d", *["tombstone"] * bool(key)]
        assert all((r.key, r.partition) == (key, changes[0].partition) for r in changes)
        assert changes[2].value["before"] == ({"id": 1} if table != "indexed" else {}) | {
            "note": note
        }


async def test_messages_and_tables_of_any_name(source, broker):
    names = ["a.b", "a_b", "a b", "A_b", "a-b", "a--2Eb", "*", ">", "é" * 31, "é" * 30 + "e"]
    for name in names:
        source.sql(f'CREATE TABLE "{name}" (id int PRIMARY KEY); INSERT INTO "{name}" VALUES (1)')
    async with relaying(source, broker, subscriber={"messages": True}):
        source.sql("SELECT pg_logical_emit_message(true, 'mail', 'hi')")
    records = await broker.records()
    topics = {r.value["source"]["table"]: r.topic for r in records if r.op == "r"}
    assert topics.keys() == set(names) and len(set(topics.values())) == len(names)
    assert (topics["a-b"], topics["a.b"]) == ("public.a-b", "public.a--2Eb")
    [mail] = [record for record in records if record.key == {"prefix": "mail"}]
    assert (mail.topic, mail.op) == ("message", "m")
    assert mail.value["message"] == {"prefix": "mail", "content": "aGk="}


@pytest.mark.parametrize("typed", [False, True])
async def test_values_of_many_types(source, jetstream, typed):
    source.sql(f"{samples.TYPES}; {samples.TABLE}; {samples.LARGE_TABLE}")
    source.sql(samples.INSERT, 1, *samples.LITERALS)
    async with relaying(source, jetstream, subscriber={"typed": typed}):
        source.sql(samples.INSERT, 2, *samples.LITERALS)
        source.sql("INSERT INTO samples (id) VALUES (3)")
        source.sql(f"{samples.LARGE_INSERT}; UPDATE large SET small = 2")
    rows = rows_of(await jetstream.records("public.samples"))
    for number, (type, literal, expected) in enumerate(samples.SAMPLES):
        found = [repr(rows[id][f"c{number}"]) for id in (1, 2, 3)]
        assert found == [repr(expected), repr(expected), "None"], (type, literal)
    placeholders = {f"c{number}": value for number, (_, _, value) in enumerate(samples.LARGE)}
    assert rows_of(await jetstream.records("public.large")) == {
        1: {"id": 1, "small": 2} | placeholders
    }
