import dataclasses
import datetime as dt
import enum
import uuid
from decimal import Decimal

import psycopg
import pytest
from psycopg.adapt import Dumper, Loader
from psycopg.types.json import Jsonb, set_json_loads
from psycopg.types.numeric import FloatLoader, Int2
from psycopg.types.range import Range

import gpool


@pytest.fixture(params=[(64, 64), (0, 64), (0, 0)], ids=["named", "unnamed", "uncached"])
async def conn(dsn, request):
    named, unnamed = request.param
    options = {"statement_cache_capacity": named, "description_cache_capacity": unnamed}
    async with gpool.open_pool(dsn, **options) as pool, pool.acquire() as conn:
        yield conn


async def test_an_int_acts_as_its_literal(conn):
    for value in (1, -(2**31), 2**31 - 1, 2**31, 2**63 - 1, 2**63, -(10**30)):
        literal = await conn.fetchval(f"SELECT pg_typeof({value})::text")
        assert await conn.fetchrow("SELECT pg_typeof($1)::text, $1", value) == (literal, value)
    assert await conn.fetch("SELECT generate_series($1, $2)", 1, 2) == [(1,), (2,)]
    assert await conn.fetchval("SELECT pg_typeof($1)::text", Int2(1)) == "smallint"


async def test_a_str_fits_any_column_that_parses_it(conn):
    await conn.execute("CREATE TYPE mood AS ENUM ('ok'); CREATE TABLE t (u uuid, m mood, d date)")
    key = uuid.uuid4()
    row = await conn.fetchrow(
        "INSERT INTO t VALUES ($1, $2, $3) RETURNING *", str(key), "ok", "2020-01-02"
    )
    assert row == (key, "ok", dt.date(2020, 1, 2))


async def test_dicts_and_lists_are_json_where_json_is_expected(conn):
    await conn.execute("CREATE DOMAIN doc AS jsonb; CREATE TABLE t (a json, b jsonb, c doc)")
    for value in ([], {}, [1, "two", None, {"x": []}], {"k": [1]}, None, []):
        row = await conn.fetchrow("INSERT INTO t VALUES ($1, $2, $3) RETURNING *", *[value] * 3)
        assert row == (value, value, value)
    assert await conn.fetchval("SELECT $1", Jsonb([1])) == [1]


async def test_a_list_is_an_array_of_what_the_sql_expects(conn):
    key = uuid.uuid4()
    await conn.execute("CREATE TYPE mood AS ENUM ('ok', 'sad')")
    assert await conn.fetchval("SELECT 2::int2 = ANY($1)", [1, 2]) is True
    assert await conn.fetchval("SELECT 2 = ANY($1)", []) is False
    assert await conn.fetchval("SELECT $1::uuid = ANY($2)", key, [str(key), key]) is True
    assert await conn.fetchval("SELECT 'ok'::mood = ANY($1)", ["sad", "ok"]) is True
    assert await conn.fetchval("SELECT cardinality($1::box[])", ["(1,1),(0,0)"] * 2) == 2
    for cast, value in [
        ("float8[]", [1, 2.5, None]),
        ("int[]", [[1, 2], [3, 4]]),
        ("text[]", ["", "NULL", 'a"b\\', "{,}", None]),
        ("bytea[]", [b"\0\\"]),
        ("jsonb[]", [{"a": 1}]),
    ]:
        assert await conn.fetchval(f"SELECT $1::{cast}", value) == value


async def test_an_empty_list_is_not_stored_as_an_object_after_a_column_turns_json(conn):
    await conn.execute("CREATE TABLE t (v int[])")
    await conn.execute("INSERT INTO t VALUES ($1)", [])
    await conn.execute("TRUNCATE t; ALTER TABLE t ALTER v TYPE jsonb USING to_jsonb(v)")
    for _ in range(2):  # The first may fail on the remembered type, which is then forgotten.
        try:
            await conn.execute("INSERT INTO t VALUES ($1)", [])
        except psycopg.errors.DatatypeMismatch:
            continue
    assert await conn.fetch("SELECT DISTINCT v::text FROM t") == [("[]",)]


LITERALS = """
    true | 1::int2 | 1::int8 | 0.1::float8 | 0.1::real | 1.50 | 1e30 | 0.000 | 'é'::varchar
    'a'::char(3) | 'n'::name | '\\x00ff'::bytea | 'a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11'::uuid
    '0001-01-01'::date | '2020-01-02 03:04:05.678'::timestamp | '2020-06-01 01:00+02'::timestamptz
    '1 year 2 days'::interval | '{"a": 1.5}'::json | '[1]'::jsonb | ARRAY[0.1::real] | ROW(1, 'a')
    '(1,2)'::point | '1 & 2'::tsquery | '10.0.0.1/8'::inet | int4range(1, 3) | 'Infinity'::numeric
"""


async def test_every_run_gives_the_values_that_psycopg_gives(conn, admin):
    for literal in LITERALS.strip().replace("\n", "|").split("|"):
        [expected] = admin.execute(f"SELECT {literal}").fetchone()
        for _ in range(3):
            [value] = await conn.fetchrow(f"SELECT {literal}")
            assert (value, type(value), str(value)) == (expected, type(expected), str(expected))
            assert await conn.fetchval(f"SELECT {literal}") == expected


async def test_values_round_trip(conn):
    moment = dt.datetime(2020, 1, 2, 3, 4, 5, 6, dt.UTC)
    values = (True, 0.1, Decimal("1.10"), b"\0", "é😀", moment, moment.date(), dt.timedelta(1, 2))
    assert await conn.fetchrow("SELECT $1, $2, $3, $4, $5, $6, $7, $8", *values) == values


async def test_a_new_loader_applies_to_statements_already_cached(conn):
    query = "SELECT 1.5, '{}'::jsonb"
    assert await conn.fetchrow(query) == (Decimal("1.5"), {})
    conn.adapters.register_loader("numeric", FloatLoader)
    set_json_loads(bytes, conn)
    row = await conn.fetchrow(query)
    assert (type(row[0]), row[1]) == (float, b"{}")


async def test_loaders_follow_the_sessions_settings(conn):
    query = "SELECT '2020-01-02 00:00Z'::timestamptz, '2020-01-02'::date"
    await conn.fetchrow(query)
    await conn.execute("SET TimeZone = 'Asia/Tokyo'")
    assert (await conn.fetchrow(query))[0].utcoffset() == dt.timedelta(hours=9)
    await conn.execute("SET DateStyle = 'SQL, DMY'")
    assert await conn.fetchval("SELECT '2020-01-02'::date") == dt.date(2020, 1, 2)


async def test_adapters_belong_to_one_connection(pool):
    async with pool.acquire() as first, pool.acquire() as second:
        first.adapters.register_loader("numeric", FloatLoader)
        assert type(await first.fetchval("SELECT 1.5")) is float
        assert type(await second.fetchval("SELECT 1.5")) is Decimal


class Mood(enum.Enum):
    HAPPY = "happy"
    happy = "other"  # Its name must lose to HAPPY's value.
    sad = 2


@dataclasses.dataclass
class Pair:
    n: int
    s: str


async def test_register_type_for_enums(conn):
    await conn.execute("""CREATE TYPE "My.Mood" AS ENUM ('happy', 'sad')""")
    await conn.register_type('"My.Mood"')
    assert await conn.fetchval("""SELECT '{sad}'::"My.Mood"[]""") == ["sad"]
    await conn.register_type('public."My.Mood"', Mood)
    both = [Mood.HAPPY, Mood.sad]
    row = await conn.fetchrow('SELECT $1, $1::text, $2::"My.Mood"[]', Mood.HAPPY, both)
    assert row == (Mood.HAPPY, "happy", both)


async def test_register_type_for_composites_ranges_and_hstore(conn):
    await conn.execute("""
        CREATE TYPE pair AS (n int, s text); CREATE TYPE span AS RANGE (subtype = float8);
        CREATE EXTENSION hstore
    """)
    await conn.register_type("pair")
    assert (await conn.fetchval("SELECT (1, 'a')::pair")).s == "a"
    await conn.register_type("pair", Pair)
    assert await conn.fetchval("SELECT $1", Pair(1, 'a,"b')) == Pair(1, 'a,"b')
    await conn.register_type("span")
    assert await conn.fetchval("SELECT span(1, 2.5)") == Range(1.0, 2.5)
    await conn.register_type("span_multirange")
    assert list(await conn.fetchval("SELECT span_multirange(span(1, 2))")) == [Range(1.0, 2.0)]
    await conn.register_type("hstore")
    value = {"a": "1", "b": None}
    assert await conn.fetchrow("SELECT $1::hstore, $2::jsonb", value, value) == (value, value)


async def test_register_type_gives_enough_for_an_extensions_own_adapters(conn):
    await conn.execute("CREATE EXTENSION cube")
    info = await conn.register_type("cube")

    class CubeLoader(Loader):
        def load(self, data):
            return complex(*map(float, bytes(data).strip(b"()").split(b",")))

    class CubeDumper(Dumper):
        oid = info.oid

        def dump(self, value):
            return f"({value.real}, {value.imag})".encode()

    conn.adapters.register_loader(info.oid, CubeLoader)
    conn.adapters.register_dumper(complex, CubeDumper)
    assert await conn.fetchrow("SELECT $1, ARRAY[$1]", 1 + 2j) == (1 + 2j, [1 + 2j])
    with pytest.raises(psycopg.errors.UndefinedObject, match="Cube"):
        await conn.register_type("Cube")
