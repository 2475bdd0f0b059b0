"""Values are the same from any database, and the same from a load as from a change."""

import psycopg
import pytest
from psycopg.conninfo import make_conninfo

from ..support.servers import temporary_database
from .helpers import Source, take

BUILT_IN = {
    "bool": "true",
    "int8": "9007199254740993",
    "numeric(6, 2)": "1.50",
    "float8": "0.30000000000000004",
    "real": "1.1",
    "bytea": r"\x00ff5c",
    "text": "tab\t line\n back\\ \\N \r\b\f\v é",
    "char(3)": "a",
    "date": "2024-02-03",
    "time": "04:05:06.7",
    "timestamp": "2024-02-03 04:05:06",
    "timestamptz": "2024-02-03 04:05:06+02",
    "interval": "1 day 02:03:04",
    "uuid": "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11",
    "jsonb": '{"a": [1, null]}',
    "inet": "10.0.0.1",
    "int4range": "[1,5)",
    "int[]": "{{1,2},{3,NULL}}",
    "text[]": '{"a b",NULL,"\\\\"}',
    "timestamptz[]": '{"2024-02-03 04:05:06+02"}',
    "point": "(1,2)",
    "positive": "7",
    "small": "3",
    "numbers": "{1,2}",
    "label": "x",
    "mood": "glad",
    "mood[]": "{glad}",
}
TYPES = """
CREATE DOMAIN positive AS int CHECK (VALUE > 0); CREATE DOMAIN small AS positive;
CREATE DOMAIN numbers AS int[]; CREATE DOMAIN label AS varchar; CREATE TYPE mood AS ENUM ('glad')
"""


async def read_both_ways(source, values, dsn=None, **options):
    columns = ", ".join(f"c{i} {name}" for i, name in enumerate(values))
    source.sql(f"CREATE TABLE t ({columns})")
    source.sql(f"INSERT INTO t VALUES ({', '.join(['%s'] * len(values))})", *values.values())
    options |= {"tables": ["t"], "publish": "insert", "snapshot": True}
    async with source.stream(dsn, **options) as stream:
        source.sql("INSERT INTO t SELECT * FROM t")
        _, loaded, _, inserted = await take(stream, 4)
    assert (loaded.after, loaded.columns) == (inserted.after, inserted.columns)
    return list(loaded.after.values())


async def test_typed_values_are_those_that_a_query_returns(source):
    source.sql(TYPES)
    values = await read_both_ways(source, BUILT_IN, typed=True)
    expected = source.sql("SELECT * FROM t")[0]
    assert [(type(v), v) for v in values] == [(type(v), v) for v in expected]


async def test_what_python_cannot_hold_stays_text(source):
    odd = {
        "timestamptz": "infinity",
        "date": "0044-03-15 BC",
        "time": "24:00:00",
        "timestamp[]": "{infinity}",
        "jsonb": "9" * 5000,  # More digits than `int` will read.
        "int": None,
    }
    assert await read_both_ways(source, odd, typed=True) == list(odd.values())


async def test_formats_are_pinned_whatever_the_database_and_the_user_say(cluster):
    pinned = {
        "text": "é\t\\N",
        "date": "2024-02-03",
        "timestamptz": "2024-02-03 04:05:06+00",
        "interval": "1 day 02:03:04",
        "float8": "0.30000000000000004",
        "bytea": r"\x00ff",
    }
    with temporary_database(cluster, "ENCODING LATIN1 LOCALE 'C' TEMPLATE template0") as dsn:
        source = Source(dsn)
        for setting in ("DateStyle = German", "extra_float_digits = -3", "bytea_output = escape"):
            source.set(setting)
        own = make_conninfo(dsn, options="-c TimeZone=Asia/Tokyo -c IntervalStyle=iso_8601")
        assert await read_both_ways(source, pinned, own) == list(pinned.values())


@pytest.mark.parametrize("typed", [False, True])
async def test_bad_bytes_in_a_sql_ascii_database_block_nothing(cluster, typed):
    with temporary_database(cluster, "ENCODING SQL_ASCII LOCALE 'C' TEMPLATE template0") as dsn:
        source = Source(dsn)
        with psycopg.connect(dsn, autocommit=True) as conn:
            conn.execute(b"INSERT INTO items VALUES (1, 'a\xff')")
            async with source.stream(snapshot=True, typed=typed) as stream:
                conn.execute(b"INSERT INTO items VALUES (2, 'a\xff'), (3, '\xc3\xa9')")
                names = [event.after["name"] for event in await take(stream, 5) if event.after]
    assert [name.encode(errors="surrogateescape") for name in names[:2]] == [b"a\xff"] * 2
    assert names[2] == "é"
