"""Events that can leave the process: primary keys, type names and `to_dict`."""

import json

import psycopg
import pytest
from psycopg.conninfo import make_conninfo

from gpool.cdc import Op

from .helpers import is_load_end, take, take_until

KEYED = "CREATE TABLE t (code text NOT NULL UNIQUE, a int, b int, PRIMARY KEY (a, b) {})"
FULL = "ALTER TABLE t REPLICA IDENTITY FULL"
OLD, NEW = {"a": "1", "b": "2"}, {"a": "1", "b": "3"}


@pytest.mark.parametrize(
    ("ddl", "keys"),
    [
        (KEYED.format(""), [OLD, OLD, NEW]),
        (f"{KEYED.format('')}; {FULL}", [OLD, OLD, NEW]),
        (f"{KEYED.format('DEFERRABLE')}; {FULL}", [OLD, OLD, NEW]),
        (
            f"{KEYED.format('')}; ALTER TABLE t REPLICA IDENTITY USING INDEX t_code_key",
            [OLD, NEW, None],
        ),
        (f"CREATE TABLE t (code text, a int, b int); {FULL}", [None] * 3),
    ],
    ids=["default", "full", "deferrable", "index", "none"],
)
async def test_the_primary_key_under_each_identity(source, ddl, keys):
    insert = "INSERT INTO t VALUES ('x', 1, 2)"
    source.sql(f"{ddl}; {insert}")
    async with source.stream(tables=["t"], snapshot=True) as stream:
        load = await take_until(stream, is_load_end)
        source.sql(f"TRUNCATE t; {insert}; UPDATE t SET b = 3; DELETE FROM t")
        changes = await take(stream, 4)
    assert [event.primary_key for event in load] == [None, keys[0], None]
    assert [event.primary_key for event in changes] == [None, *keys]


async def test_the_primary_key_of_a_full_table_follows_changes_to_it(source):
    source.sql(f"CREATE TABLE t (a int, b int); {FULL}")
    async with source.stream(tables=["t"]) as stream:
        source.sql("ALTER TABLE t ADD PRIMARY KEY (b); INSERT INTO t VALUES (1, 2)")
        assert (await take(stream, 1))[0].primary_key == {"b": "2"}
    source.sql("INSERT INTO t VALUES (1, 3); ALTER TABLE t RENAME b TO c")
    async with source.stream(tables=["t"]) as stream:
        assert (await anext(stream)).primary_key == {"b": "3"}


@pytest.mark.postgres(15)
async def test_part_of_a_primary_key_is_not_passed_off_as_all_of_it(source):
    source.sql(KEYED.format(""))
    source.sql("CREATE PUBLICATION pub FOR TABLE t (code, a) WITH (publish = 'insert')")
    async with source.stream(create_publication=False) as stream:
        source.sql("INSERT INTO t VALUES ('x', 1, 2)")
        assert (await anext(stream)).primary_key is None


async def test_type_names_are_as_sql_declares_them(source):
    names = ["numeric(10,2)", "character varying(7)[]", 'public."Mood"[]', "public.positive"]
    source.sql("""CREATE TYPE "Mood" AS ENUM (); CREATE DOMAIN positive AS int""")
    async with source.stream() as stream:
        source.sql("".join(f"ALTER TABLE items ADD c{i} {name};" for i, name in enumerate(names)))
        source.sql("INSERT INTO items VALUES (1); ALTER TABLE items ALTER c0 TYPE numeric")
        [streamed] = await take(stream, 1)
        stream.request_snapshot("items")
        loaded = await anext(stream)
    assert [column.type_name for column in streamed.columns] == ["integer", "text", *names]
    assert [column.type_name for column in loaded.columns][2:] == ["numeric", *names[1:]]


async def test_a_failed_look_up_is_warned_of_and_stops_nothing(source, role):
    source.sql("CREATE PUBLICATION pub FOR TABLE items")
    async with source.stream(make_conninfo(source.dsn, user=role, password="secret")) as stream:
        source.sql(f"ALTER ROLE {role} NOLOGIN; ALTER TABLE items ADD at date")
        with pytest.warns(RuntimeWarning, match="cannot look up"):
            source.insert(1)
            event = await anext(stream)
    assert [column.type_name for column in event.columns] == ["integer", "text", ""]
    assert event.primary_key == {"id": "1"}


VALUES = [
    ("numeric", "12345678901234567890.00000000000000000010"),
    ("numeric", "0.000000001"),
    ("numeric", "NaN"),
    ("int8", "9223372036854775807"),
    ("float8", "0.30000000000000004"),
    ("float8", "-Infinity"),
    ("bytea", r"\x00ff"),
    ("timestamptz", "2024-02-03 04:05:06.000007+00"),
    ("date", "infinity"),
    ("timetz", "04:05:06+05:30"),
    ("interval", "3 days 00:00:01.000005"),
    ("interval", "-3 days -00:00:01.5"),
    ("uuid", "00000000-0000-0000-0000-000000000001"),
    ("inet", "10.0.0.1/8"),
    ("tstzrange", '["2024-02-03 04:05:06+00",)'),
    ("int4range", "empty"),
]


@pytest.mark.parametrize("typed", [False, True])
async def test_values_survive_json_and_absent_columns_stay_absent(source, typed):
    columns = "".join(
        f", ADD c{i} {kind} DEFAULT '{text}'" for i, (kind, text) in enumerate(VALUES)
    )
    source.sql(f"ALTER TABLE items ALTER name SET STORAGE EXTERNAL {columns}")
    source.insert(1, width=9000)
    async with source.stream(typed=typed) as stream:
        source.sql("UPDATE items SET id = 2")
        event = await anext(stream)
    sent = json.loads(json.dumps(event.to_dict(), allow_nan=False))
    assert (sent["op"], sent["checkpoint"]) == (Op.UPDATE, event.checkpoint)
    assert "name" not in sent["after"] and sent["primary_key"] == {"id": 1 if typed else "1"}
    with psycopg.connect(source.dsn, options="-c TimeZone=UTC") as conn:
        for i, (kind, text) in enumerate(VALUES):
            value = str(sent["after"][f"c{i}"])
            back = conn.execute(f"SELECT %s::{kind}::text", [value]).fetchone()
            assert back == (text,)
