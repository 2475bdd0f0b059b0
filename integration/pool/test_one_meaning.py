"""A value means the same on every path, in and out, under any of the session's styles."""

import datetime as dt
import uuid
from decimal import Decimal

import psycopg
import pytest
from psycopg.types.range import Range

import gpool

from ..support.servers import temporary_database

TOKYO_NOON = dt.datetime(2026, 3, 1, 12, tzinfo=dt.timezone(dt.timedelta(hours=9)))
TOKYO_DAWN = TOKYO_NOON.replace(hour=5, microsecond=500_000)  # The day before, in UTC.

STORED = [
    *[(kind, TOKYO_DAWN) for kind in ("timestamp", "date", "time", "timetz", "text")],
    ("timestamptz", TOKYO_NOON.replace(tzinfo=None)),
    ("tsrange", Range(TOKYO_DAWN.replace(tzinfo=None), None)),
    ("numeric", 0.1 + 0.2),
    *[
        ("text", v)
        for v in (True, 1.0, 1e15, 1e-5, float("inf"), Decimal("1E+3"), uuid.UUID(int=7))
    ],
]


@pytest.mark.parametrize("zone", ["UTC", "America/St_Johns"])
async def test_every_way_to_store_a_value_stores_what_a_lone_argument_does(dsn, zone):
    async with gpool.open_pool(dsn, settings={"TimeZone": zone}) as pool:
        for kind, value in STORED:
            await pool.execute(f"DROP TABLE IF EXISTS t; CREATE TABLE t (v {kind})")
            pool.evict()
            await pool.execute("INSERT INTO t VALUES ($1)", value)
            [wanted] = await pool.fetch("SELECT v::text FROM t")
            await pool.executemany("INSERT INTO t VALUES ($1)", [(value,)])
            await pool.execute(f"INSERT INTO t SELECT unnest($1::{kind}[])", [value])
            await pool.copy_from("t", ["v"], [(value,)])
            await pool.copy_from("t", ["v"], [(value,)] * 600)  # Enough for the binary format.
            assert await pool.fetch("SELECT DISTINCT v::text FROM t") == [wanted], (kind, value)


async def test_an_array_column_gets_the_same_items_by_copy(pool):
    await pool.execute("CREATE TABLE t (v timestamp[]); SET TimeZone = 'UTC'")
    await pool.execute("INSERT INTO t VALUES (ARRAY[$1])", TOKYO_NOON)
    await pool.execute("INSERT INTO t VALUES ($1)", [TOKYO_NOON])
    await pool.copy_from("t", ["v"], [([TOKYO_NOON],)])
    assert await pool.fetch("SELECT DISTINCT v FROM t") == [([dt.datetime(2026, 3, 1, 3)],)]


@pytest.mark.parametrize("prepare", [True, False])
async def test_any_finds_what_equals_does(dsn, prepare):
    async with gpool.open_pool(dsn, settings={"TimeZone": "UTC"}) as pool:
        for column, value, found in [
            ("timestamp '2026-03-01 03:00'", TOKYO_NOON, True),
            ("timestamp '2026-03-01 12:00'", TOKYO_NOON, False),
            ("date '2026-03-01'", TOKYO_NOON, False),
            ("date '2026-03-01'", TOKYO_NOON.replace(hour=9), True),
            ("date '2026-03-01'", dt.datetime(2026, 3, 1, 1), False),
            ("0.1::float4", 0.1, False),
            ("0.3::numeric", 0.1 + 0.2, False),
        ]:
            sql = f"SELECT {column} = $1, {column} = ANY($2)"
            assert await pool.fetchrow(sql, value, [value], prepare=prepare) == (found, found), sql


async def by_every_path(pool, select):
    """Return the first row of `select`, as each call gives it."""
    rows = [await pool.fetchrow(select), await pool.fetchrow(select, prepare=False)]
    rows.append((await pool.execute(select)).rows[0])
    rows.append((await pool.executemany(select, [()])).rows[0])
    rows.append((await pool.send_batch(gpool.Batch().queue(select)))[0].rows[0])
    async with pool.query(select) as streamed:
        rows.append(await anext(streamed))
    async with pool.transaction() as tx, tx.query(select) as streamed:
        rows.append(await anext(streamed))
    return rows


VARIED = """
SELECT 0.1::float8 + 0.2, 0.1::float4, ARRAY[1 / 3::float8], date '2026-02-03',
    timestamp '2026-02-03 04:05:06.7', timestamptz '2026-10-25 00:30Z',
    timestamptz '2026-10-25 01:30Z', ARRAY[timestamptz '2026-02-03 04:05Z'], interval '0',
    interval '1 year 2 mons -3 days 04:05:06.7', interval '-1 day -00:00:00.5', interval '-14 mons'
"""


@pytest.mark.parametrize(
    "settings",
    [
        *[{"DateStyle": style} for style in ("SQL, DMY", "SQL, MDY", "German", "Postgres, DMY")],
        *[{"IntervalStyle": style} for style in ("iso_8601", "sql_standard", "postgres_verbose")],
        {"extra_float_digits": 0},
    ],
    ids=str,
)
async def test_results_are_equal_under_any_style_which_is_left_as_it_is(dsn, admin, settings):
    def comparable(row):  # Python finds a repeated hour unequal to anything in another zone.
        return [v.astimezone(dt.UTC) if getattr(v, "tzinfo", None) else v for v in row]

    wanted = comparable(admin.execute(VARIED).fetchone())
    [(name, value)] = settings.items()
    async with gpool.open_pool(dsn, settings=settings | {"TimeZone": "Europe/Oslo"}) as pool:
        for row in await by_every_path(pool, VARIED):
            assert comparable(row) == wanted
        assert (await pool.fetchval(f"SHOW {name}")).startswith(str(value))


async def test_rounded_floats_are_noticed_when_sql_sets_them_and_when_that_ends(dsn):
    select = "SELECT 0.1::float8 + 0.2, point(1, 2)"  # A point can be read only as text.
    async with gpool.open_pool(dsn, max_conns=1) as pool:
        await pool.execute("SET extra_float_digits = 0")
        assert set(await by_every_path(pool, "SELECT 0.1::float8 + 0.2")) == {(0.1 + 0.2,)}
        with pytest.raises(psycopg.DataError, match="extra_float_digits"):
            await pool.fetchrow(select)
        await pool.execute("RESET ALL")
        async with pool.transaction(settings={"extra_float_digits": 0}) as tx:
            with pytest.raises(psycopg.DataError, match="extra_float_digits"):
                await tx.fetchrow(select)
        assert await pool.fetchrow(select) == (0.1 + 0.2, "(1,2)")


@pytest.mark.parametrize("command", ["FETCH ALL FROM c", "/* SELECT */ EXECUTE p"])
async def test_a_command_whose_columns_change_is_described_afresh(pool, command):
    async with pool.transaction() as tx:
        for select in ("1 AS a, 2 AS b", "2 AS b, 1 AS a", "'1'::money AS a, 'x' AS c"):
            await tx.execute(f"DECLARE c CURSOR FOR SELECT {select}; PREPARE p AS SELECT {select}")
            wanted = await tx.fetch(f"SELECT {select}", into=dict, prepare=False)
            assert await tx.fetch(command, into=dict) == wanted
            await tx.execute("CLOSE c; DO $$BEGIN DEALLOCATE p; END$$")  # Unseen by the cache.


async def test_a_registered_domain_loads_as_its_base_in_arrays_and_fields(pool):
    await pool.execute("""
        CREATE DOMAIN year AS int; CREATE DOMAIN leap AS year; CREATE TYPE film AS (made year)
    """)
    async with pool.acquire() as conn:
        for name in ("year", "leap", "film"):
            await conn.register_type(name)
        row = await conn.fetchrow("SELECT '{2012}'::year[], '{2012}'::leap[], ROW(2012)::film")
    assert row == ([2012], [2012], (2012,))


@pytest.mark.parametrize("reset", ["SELECT 1", "RESET ALL", "DISCARD ALL", "SET TIME ZONE DEFAULT"])
async def test_settings_beat_the_environment(dsn, monkeypatch, reset):
    monkeypatch.setenv("PGTZ", "Asia/Kolkata")
    monkeypatch.setenv("PGDATESTYLE", "German")
    async with gpool.open_pool(dsn, settings={"timezone": "UTC", "DateStyle": "ISO, MDY"}) as pool:
        await pool.execute(reset)
        shown = "SELECT current_setting('TimeZone'), current_setting('DateStyle')"
        assert await pool.fetchrow(shown) == ("UTC", "ISO, MDY")


async def test_a_setting_that_the_database_would_misread_is_refused(cluster, dsn):
    settings = {"search_path": '"café",public'}
    async with gpool.open_pool(dsn, settings=settings) as pool:
        assert await pool.fetchval("SHOW search_path") == settings["search_path"]
    with temporary_database(cluster, "ENCODING WIN1252 LOCALE 'C' TEMPLATE template0") as narrow:
        with pytest.raises(gpool.Error, match=r"WIN1252.*ASCII"):
            async with gpool.open_pool(narrow, settings=settings):
                pass


async def test_two_common_slips_get_advice(pool):
    with pytest.raises(psycopg.ProgrammingError, match=r"\$1::int IS NULL"):
        await pool.fetch("SELECT FROM pg_class WHERE $1 IS NULL OR relpages = $1", None)
    await pool.execute("CREATE EXTENSION hstore")
    with pytest.raises(psycopg.ProgrammingError, match=r'register_type\("hstore"\)'):
        await pool.fetchval("SELECT $1::hstore", {"a": "b"})
