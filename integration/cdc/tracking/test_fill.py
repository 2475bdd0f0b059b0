"""Under `incremental=True`, a constant default comes with its `SCHEMA`, and needs no load."""

import json

import pytest
import trio

from gpool.cdc import Op

from ...support.servers import temporary_database
from ..chunks import Copy
from ..helpers import Source, is_load_end, take_until
from .helpers import summary, unseen

OPTIONS = {"snapshot": True, "incremental": True, "schema_changes": True}
TYPES = """
CREATE TYPE mood AS ENUM ('sad'); CREATE TYPE pair AS (a float8, b timestamptz);
CREATE DOMAIN count AS int; CREATE DOMAIN tally AS count;
CREATE DOMAIN plus AS int CHECK (VALUE > 0);
CREATE SEQUENCE numbers;
CREATE FUNCTION fickle() RETURNS int8 STABLE LANGUAGE plpgsql
  AS 'BEGIN RETURN nextval(''numbers''); END';
CREATE TABLE parts (id int PRIMARY KEY) PARTITION BY LIST (id);
CREATE TABLE one PARTITION OF parts FOR VALUES IN (1); CREATE TABLE rest PARTITION OF parts DEFAULT;
INSERT INTO parts VALUES (1), (2)
"""
ODD_SETTINGS = """
SET DateStyle = 'German'; SET IntervalStyle = 'iso_8601'; SET extra_float_digits = -9;
SET bytea_output = 'escape'; SET TimeZone = 'Asia/Tokyo'
"""
CONSTANTS = [
    "bool DEFAULT false",
    "text DEFAULT ''",
    r"""text DEFAULT E'é "\t\\N'""",
    "char(4) DEFAULT 'a'",
    "numeric(6,2) DEFAULT 1.5",
    "float8 DEFAULT pi()",
    r"bytea DEFAULT '\x00ff'",
    "timestamptz DEFAULT now()",
    "date DEFAULT 'infinity'",
    "interval DEFAULT '1 day 2 hours'",
    "int[] DEFAULT '{{1,NULL},{2,3}}'",
    "text[] DEFAULT '{}'",
    "box DEFAULT '(1,1),(0,0)'",
    """jsonb DEFAULT '{"a": [1]}'""",
    "jsonb DEFAULT 'null'",
    "mood DEFAULT 'sad'",
    "pair DEFAULT ROW(pi(), now())",
    "tally DEFAULT 42",
]


async def after(source, stream, sql):
    """Run `sql`, and return all that comes of it."""
    source.sql(sql)
    events = []

    async def collect():
        await take_until(stream, events.append)

    async with trio.open_nursery() as nursery:
        nursery.start_soon(collect)
        await stream.caught_up()
        nursery.cancel_scope.cancel()
    return events


@pytest.mark.parametrize("typed", [False, True])
@pytest.mark.parametrize("table", ["items", "parts"])
async def test_each_value_is_as_the_stream_has_it(source, table, typed):
    source.sql(TYPES)
    source.insert(1)
    added = ", ".join(f"ADD c{number} {each}" for number, each in enumerate(CONSTANTS))
    async with source.stream(tables=[table], typed=typed, **OPTIONS) as stream:
        await take_until(stream, is_load_end)
        sql = f"ALTER TABLE {table} {added}, ADD plain int; UPDATE {table} SET id = 1 WHERE id = 1"
        change, update = await after(source, stream, f"{ODD_SETTINGS}; {sql}")
    names = [f"c{number}" for number in range(len(CONSTANTS))]
    assert change.change.added_columns == (*names, "plain")
    assert repr(change.change.fill) == repr({name: update.after[name] for name in names})
    assert change.change.fill[names[-1]] == (42 if typed else "42")
    assert change.columns[-2].base_type_oid == update.columns[-2].base_type_oid == 23
    in_json = json.loads(json.dumps(change.to_dict()))["change"]["fill"]
    assert in_json == {name: update.to_dict()["after"][name] for name in names}


async def test_a_value_that_is_in_doubt_is_loaded(source):
    source.sql(TYPES)
    doubtful = [
        "ALTER TABLE parts ADD a float8 DEFAULT random()",
        "ALTER TABLE parts ADD b int8 DEFAULT fickle()",
        "ALTER TABLE parts ADD c regclass[] DEFAULT '{parts}'",
        "ALTER TABLE parts ADD d money DEFAULT 1",
        "ALTER TABLE parts ADD e plus DEFAULT 1",
        "ALTER TABLE parts ADD f int DEFAULT 1, ALTER a TYPE text",
        unseen("ALTER TABLE parts ADD g int DEFAULT 1"),
        f"{unseen('ALTER TABLE parts ADD h int DEFAULT 1')} ALTER TABLE parts ADD i int DEFAULT 1",
    ]
    copy = Copy()
    async with source.stream(tables=["parts"], patience=60, **OPTIONS) as stream:
        await copy.follow(stream)
        for ddl in doubtful:
            events = await after(source, stream, ddl)
            assert summary(events) == ["schema parts", "snapshot parts"], ddl
            assert [event.change.fill for event in events if event.change] == [{}], ddl
            for event in events:
                copy.apply(event)
            copy.check(source, "parts")


@pytest.mark.postgres(15)
async def test_a_column_that_is_newly_listed_is_loaded(source):
    source.sql("CREATE PUBLICATION pub FOR TABLE items (id)")
    source.insert(1)
    async with source.stream(create_publication=False, **OPTIONS) as stream:
        await take_until(stream, is_load_end)
        assert await after(source, stream, "ALTER TABLE items ADD n int DEFAULT 7") == []
        events = await after(source, stream, "ALTER PUBLICATION pub SET TABLE items (id, n)")
    assert summary(events) == ["schema items", "snapshot items"]
    assert events[0].change.fill == {}


async def test_without_the_option_the_table_is_loaded(source):
    async with source.stream(schema_changes=True) as stream:
        events = await after(source, stream, "ALTER TABLE items ADD n int DEFAULT 7")
    assert summary(events) == ["schema items", "snapshot items"]
    assert events[0].change.fill == {}


@pytest.mark.parametrize(
    ("encoding", "text"), [("LATIN1", "é"), ("WIN1252", "é"), ("SQL_ASCII", "\udce9")]
)
async def test_other_encodings(cluster, encoding, text):
    with temporary_database(cluster, f"ENCODING {encoding} TEMPLATE template0") as dsn:
        source = Source(f"{dsn} client_encoding=UTF8")
        source.sql('ALTER TABLE items RENAME TO "née"; INSERT INTO "née" VALUES (1)')
        async with source.stream(tables=['"née"'], **OPTIONS) as stream:
            await take_until(stream, is_load_end)
            default = rf"convert_from('\xe9', '{encoding}')"
            events = await after(source, stream, f'ALTER TABLE "née" ADD é text DEFAULT {default}')
    if encoding == "SQL_ASCII":  # No message can hold that byte, and the DDL must not fail for it.
        assert [event.after["é"] for event in events if event.op is Op.READ] == [text]
    else:
        assert [event.change.fill for event in events] == [{"é": text}]
