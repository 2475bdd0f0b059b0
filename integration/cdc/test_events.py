"""What an event holds."""

import random
import re
from datetime import UTC, datetime

import psycopg
import pytest

from gpool.cdc import Column, Op

from .helpers import has_id, ids, take, take_until

LARGE = "(SELECT string_agg(md5(g::text), '') FROM generate_series(1, 70) g)"


def rows(events):
    return [(event.op, event.key, event.before, event.after) for event in events]


async def test_insert_update_and_delete(source):
    async with source.stream() as stream:
        xid = source.value("INSERT INTO items VALUES (1, 'é') RETURNING xmin::text::int8")
        source.sql("UPDATE items SET name = NULL; UPDATE items SET id = 2; DELETE FROM items")
        events = await take(stream, 4)
    assert rows(events) == [
        (Op.INSERT, {"id": "1"}, None, {"id": "1", "name": "é"}),
        (Op.UPDATE, {"id": "1"}, None, {"id": "1", "name": None}),
        (Op.UPDATE, {"id": "1"}, {"id": "1"}, {"id": "2", "name": None}),
        (Op.DELETE, {"id": "2"}, {"id": "2"}, None),
    ]
    first = events[0]
    assert (first.schema, first.table, first.xid) == ("public", "items", xid)
    assert first.columns == (Column("id", 23, -1, True), Column("name", 25, -1, False))
    assert abs((datetime.now(UTC) - first.commit_time).total_seconds()) < 600


async def test_a_truncate_comes_once_for_each_table(source):
    source.sql("CREATE TABLE parts (id int PRIMARY KEY REFERENCES items)")
    async with source.stream(tables=["items", "parts"]) as stream:
        source.sql("TRUNCATE items CASCADE")
        events = await take(stream, 2)
    assert [(e.op, e.table, e.ends_transaction) for e in events] == [
        (Op.TRUNCATE, "items", False),
        (Op.TRUNCATE, "parts", True),
    ]
    assert {e.truncated_with for e in events} == {(("public", "items"), ("public", "parts"))}


async def test_an_unchanged_toast_value_is_absent_unless_the_old_row_has_it(source):
    source.sql("ALTER TABLE items ALTER name SET STORAGE EXTERNAL, ADD n int")
    async with source.stream() as stream:
        source.sql(f"INSERT INTO items VALUES (1, {LARGE}); UPDATE items SET n = 1")
        source.sql("UPDATE items SET id = 2")
        source.sql("ALTER TABLE items REPLICA IDENTITY FULL; UPDATE items SET n = NULL")
        insert, update, rekey, full = await take(stream, 4)
    large = insert.after["name"]
    assert update.after == {"id": "1", "n": "1"}
    assert (rekey.before, rekey.after) == ({"id": "1"}, {"id": "2", "n": "1"})
    assert full.key == full.before == {"id": "2", "name": large, "n": "1"}
    assert list(full.after.items()) == [("id", "2"), ("name", large), ("n", None)]


async def test_an_unchanged_key_stored_out_of_line_is_no_key_change(source):
    source.sql("CREATE TABLE t (k text PRIMARY KEY, n int)")
    source.sql("ALTER TABLE t ALTER k SET STORAGE EXTERNAL")
    async with source.stream(tables=["t"]) as stream:
        source.sql(f"INSERT INTO t VALUES ({LARGE}); UPDATE t SET n = 1")
        insert, update = await take(stream, 2)
    assert rows([update]) == [(Op.UPDATE, insert.key, None, insert.key | {"n": "1"})]


async def test_columns_change_mid_stream(source):
    await source.prepare()
    for statement in [
        "INSERT INTO items VALUES (1, 'a')",
        "ALTER TABLE items ADD n int; INSERT INTO items VALUES (2, 'b', 5)",
        "ALTER TABLE items DROP name; INSERT INTO items VALUES (3, 6)",
        "ALTER TABLE items RENAME n TO m; INSERT INTO items VALUES (4, 7)",
        "ALTER TABLE items ALTER m TYPE text; INSERT INTO items VALUES (5, 8)",
        "ALTER TABLE items RENAME TO things; INSERT INTO things VALUES (6, 9)",
    ]:
        source.sql(statement)
    async with source.stream(typed=True, create_publication=False) as stream:
        assert [(event.table, event.after) for event in await take(stream, 6)] == [
            ("items", {"id": 1, "name": "a"}),
            ("items", {"id": 2, "name": "b", "n": 5}),
            ("items", {"id": 3, "n": 6}),
            ("items", {"id": 4, "m": 7}),
            ("items", {"id": 5, "m": "8"}),
            ("things", {"id": 6, "m": "9"}),
        ]


async def test_partitions_report_as_their_root(source):
    source.sql("""
        CREATE TABLE t (id int PRIMARY KEY, name text) PARTITION BY RANGE (id);
        CREATE TABLE low PARTITION OF t FOR VALUES FROM (0) TO (10);
        CREATE TABLE high (name text, id int NOT NULL);
        ALTER TABLE t ATTACH PARTITION high DEFAULT""")
    async with source.stream(tables=["t"]) as stream:
        source.sql("INSERT INTO low VALUES (1, 'a'); UPDATE t SET id = 11")
        source.sql("TRUNCATE low")  # The server does not report this one.
        source.sql("DELETE FROM t; TRUNCATE t")
        events = await take(stream, 5)
    assert [(event.table, event.op, event.after) for event in events] == [
        ("t", Op.INSERT, {"id": "1", "name": "a"}),
        ("t", Op.DELETE, None),
        ("t", Op.INSERT, {"id": "11", "name": "a"}),
        ("t", Op.DELETE, None),
        ("t", Op.TRUNCATE, None),
    ]


@pytest.mark.postgres(15)
async def test_row_filters_and_column_lists(source):
    source.sql("ALTER TABLE items ALTER name SET STORAGE EXTERNAL, ADD secret text")
    source.sql("CREATE PUBLICATION pub FOR TABLE items (id, name) WHERE (id > 10)")
    async with source.stream() as stream:
        source.sql(f"INSERT INTO items VALUES (1, {LARGE}, 's'), (11, 'a', 's')")
        source.sql("UPDATE items SET id = 12 WHERE id = 1; UPDATE items SET id = 2 WHERE id = 11")
        assert rows(await take(stream, 3)) == [
            (Op.INSERT, {"id": "11"}, None, {"id": "11", "name": "a"}),
            (Op.INSERT, {"id": "12"}, None, {"id": "12"}),  # An update that entered the filter.
            (Op.DELETE, {"id": "11"}, {"id": "11"}, None),
        ]


async def test_a_change_with_an_origin_is_delivered(source):
    async with source.stream() as stream:
        source.sql("SELECT pg_replication_origin_create(%s)", source.slot)
        with psycopg.connect(source.dsn, autocommit=True) as conn:
            conn.execute("SELECT pg_replication_origin_session_setup(%s)", [source.slot])
            conn.execute("INSERT INTO items VALUES (1)")
            conn.execute("SELECT pg_replication_origin_session_reset()")
            conn.execute("SELECT pg_replication_origin_drop(%s)", [source.slot])
        assert ids(await take(stream, 1)) == [1]


async def test_a_rolled_back_transaction_that_spilled_leaves_no_trace(source):
    source.set("logical_decoding_work_mem = '64kB'")
    await source.prepare()
    many = "INSERT INTO items SELECT g, 'x' FROM generate_series(10, 3000) g"
    source.sql(f"BEGIN; SAVEPOINT s; {many}; RELEASE s; ROLLBACK")
    source.sql(f"BEGIN; INSERT INTO items VALUES (1); SAVEPOINT s; {many}; ROLLBACK TO s; COMMIT")
    source.insert(2)
    async with source.stream() as stream:
        assert ids(await take(stream, 2)) == [1, 2]


async def test_messages_are_opt_in_and_do_not_move_positions(source):
    await source.prepare()
    source.sql("SELECT pg_logical_emit_message(false, 'lone', '\\x00ff'::bytea)")
    source.sql("SELECT pg_logical_emit_message(true, 'in', 'a'); INSERT INTO items VALUES (1), (2)")
    async with source.stream(manual_ack=True, messages=True) as stream:
        lone, inside, *changes = [await anext(stream) for _ in range(4)]
    assert (lone.op, lone.prefix, lone.content) == (Op.MESSAGE, "lone", b"\0\xff")
    assert (lone.xid, lone.ends_transaction) == (None, True)
    assert (inside.content, inside.xid, inside.ends_transaction) == (b"a", changes[0].xid, False)
    async with source.stream(manual_ack=True) as stream:
        assert [(await anext(stream)).position for _ in changes] == [e.position for e in changes]
    async with source.stream(messages=True, after=lone.position) as stream:
        assert (await anext(stream)).position == inside.position


async def test_names_may_hold_anything(source):
    source.sql('CREATE SCHEMA "a.b"; CREATE TABLE "a.b"."It\'s ""{}""\\" ("x y" int PRIMARY KEY)')
    table = ("a.b", 'It\'s "{}"\\')
    options = {"publication_name": "My, 'pub' \"{0}\"\\", "tables": [table]}
    source.sql('INSERT INTO "a.b"."It\'s ""{}""\\" VALUES (1)')
    async with source.stream(snapshot=True, **options) as stream:
        source.sql('INSERT INTO "a.b"."It\'s ""{}""\\" VALUES (2)')
        _, read, _, insert = await take(stream, 4)
    assert [((e.schema, e.table), e.after) for e in (read, insert)] == [
        (table, {"x y": "1"}),
        (table, {"x y": "2"}),
    ]


def read_test_decoding(line):
    """Turn `table public.items: UPDATE: old-key: id[integer]:1 new-tuple: ...` into rows."""
    _, op, rest = line.split(": ", 2)
    parts = [{}]
    pattern = r"new-tuple:|(\w+)\[\w+\]:(?:'((?:[^']|'')*)'|(\S+))"
    for found in re.finditer(pattern, rest):
        if found[1] is None:
            parts.append({})
        elif found[3] != "unchanged-toast-datum":
            text = found[3] or found[2].replace("''", "'")
            parts[-1][found[1]] = None if found[3] == "null" else text
    if op == "TRUNCATE":
        return Op.TRUNCATE, None, None
    if op == "DELETE":
        return Op.DELETE, parts[0], None
    return Op[op], parts[0] if len(parts) == 2 else None, parts[-1]


async def test_a_random_workload_agrees_with_test_decoding(source):
    source.sql("ALTER TABLE items ALTER name SET STORAGE EXTERNAL, ADD n int")
    await source.prepare()
    oracle, rng = f"{source.slot}_oracle", random.Random(5)
    source.sql("SELECT pg_create_logical_replication_slot(%s, 'test_decoding')", oracle)
    statements = {
        "INSERT INTO items VALUES (%(a)s, %(text)s, %(b)s) ON CONFLICT DO NOTHING": 30,
        "UPDATE items SET name = %(text)s WHERE id BETWEEN %(a)s AND %(b)s": 8,
        "UPDATE items SET n = %(b)s WHERE id < %(a)s": 8,
        "UPDATE items SET id = id + 1000 * nextval('moves') WHERE id = %(a)s": 15,
        "DELETE FROM items WHERE id = %(a)s": 15,
        "TRUNCATE items": 1,
    }
    source.sql("CREATE SEQUENCE moves")
    with psycopg.connect(source.dsn) as conn:
        for statement in rng.choices(list(statements), list(statements.values()), k=400):
            text = "".join(rng.choices("a 'é\\\n\t:😀", k=rng.choice([0, 3, 20, 3000])))
            values = {"a": rng.randrange(20), "b": rng.randrange(20)}
            conn.execute(statement, values | {"text": rng.choice([text, text, None])})
            rng.choice([conn.commit, conn.commit, conn.rollback, *[lambda: None] * 4])()
    source.insert(-1)
    changes = "SELECT xid::text::int8, data FROM pg_logical_slot_get_changes(%s, NULL, NULL)"
    expected = [
        (xid, *read_test_decoding(line))
        for xid, line in source.sql(changes, oracle)
        if line.startswith("table")
    ]
    async with source.stream() as stream:
        events = await take_until(stream, has_id(-1))
    assert [(e.xid, e.op, e.before, e.after) for e in events] == expected
    assert len({event.op for event in events}) == 4
