"""A large `copy_from` goes in binary as far as it can. Nothing but its speed may show that."""

import datetime as dt
import math
import uuid
from decimal import Decimal

import psycopg
import pytest
import trio
from psycopg.adapt import Dumper

import gpool

from ..support.waiting import until
from .helpers import backends, count

NOW = dt.datetime(2026, 1, 2, 3, 4, 5, 678, dt.timezone(dt.timedelta(hours=-3)))
VALUES = [
    *[None, True, 0, -1, 2**15, 2**31, -(2**31) - 1, 2**53 + 1, 2**63, 10**400],
    *[0.1, -0.0, 5e-324, math.inf, math.nan, Decimal("1.2350"), Decimal("1E+5"), Decimal("NaN")],
    *["", "7", "yes", "é\t\\.\n", "too long", "a\0b", "\ud800", b"\0\xff", uuid.UUID(int=7)],
    *[NOW, NOW.replace(tzinfo=None), NOW.date(), dt.date.min, dt.datetime.max, [1], object()],
]
TYPES = [
    *["int2", "int4", "int8", "float8", "numeric", "numeric(6, 2)", "bool", "text", "varchar(3)"],
    *["bytea", "uuid", "date", "timestamp(2)", "timestamptz", "positive"],
]


@pytest.mark.parametrize("kind", TYPES)
async def test_each_value_fares_the_same_in_either_format(pool, kind):
    await pool.execute(
        f"CREATE DOMAIN positive AS int8 CHECK (VALUE > 0); CREATE TABLE t (v {kind})"
    )

    async def stored(rows, length=1):
        try:
            assert await pool.copy_from("t", ["v"], rows) == length
        except (psycopg.Error, UnicodeError):
            return "refused"
        return set(await pool.fetch("DELETE FROM t RETURNING v::text"))

    for value in VALUES:
        as_text = await stored([(value,)])  # As any short list goes.
        assert await stored(iter([(value,)])) == as_text, value
        assert await stored([(value,)] * 500, 500) == as_text, value


@pytest.mark.parametrize("bad", [("a",), ("a", "b", "c"), (), "ab", {"a": 1, "b": 2}])
async def test_a_misshapen_row_deep_in_a_list_is_refused(pool, admin, bad):
    admin.execute("CREATE TABLE t (a text, b text)")
    with pytest.raises((psycopg.DataError, TypeError), match="in row 601"):
        await pool.copy_from("t", ["a", "b"], [*[("a", "b")] * 600, bad, ("a", "b")])
    assert count(admin, "t") == 0


async def test_binary_is_used_until_a_row_does_not_fit(pool, admin):
    admin.execute("CREATE TABLE t (id int8, name text, serial serial)")
    rows = [(n, None if n % 3 else "x") for n in range(30_000)]
    mixed = [*rows[:20_000], ("20000", None), *rows[20_001:]]
    assert await pool.copy_from("t", ["id", "name"], mixed) == 30_000
    assert await pool.fetch("SELECT id, name FROM t ORDER BY serial") == rows
    by_command = "SELECT count(*) FROM t GROUP BY cmin::text ORDER BY min(serial)"
    assert await pool.fetch(by_command) == [(20_000,), (10_000,)]


@pytest.mark.parametrize(
    ("bad", "message"),
    [(("x",), "(?s)column id.*in row 901;"), ((object(),), "in row 901, column 'id'")],
)
async def test_a_bad_row_after_the_switch_undoes_both_parts(pool, admin, bad, message):
    admin.execute("CREATE TABLE t (id int8)")
    rows = [*[(1,)] * 800, *[("1",)] * 100, bad]
    with pytest.raises(psycopg.Error, match=message):
        await pool.copy_from("t", ["id"], rows)
    assert count(admin, "t") == 0


async def test_a_row_may_refer_to_a_later_one_of_another_shape(pool, admin):
    admin.execute("CREATE TABLE t (id int8 PRIMARY KEY, parent int8 REFERENCES t)")
    assert await pool.copy_from("t", ["id", "parent"], iter([(1, 2), ("2", None)])) == 2


async def test_a_column_retyped_as_the_load_waits_is_not_misread(pool, admin):
    admin.execute("CREATE TABLE t (v int8)")
    async with trio.open_nursery() as nursery, pool.transaction() as tx:
        await tx.execute("ALTER TABLE t ALTER v TYPE float8")
        nursery.start_soon(pool.copy_from, "t", ["v"], iter([(7,)]))
        await until(lambda: backends(admin, "wait_event = 'relation'"))
    assert await pool.fetch("TABLE t") == [(7.0,)]


async def test_the_programs_own_dumper_is_heeded(pool):
    class Shouting(Dumper):
        def dump(self, text):
            return text.upper().encode()

    async with pool.acquire() as conn:
        await conn.execute("CREATE TEMP TABLE line (v text)")
        conn.adapters.register_dumper(str, Shouting)
        await conn.copy_from("line", ["v"], iter([("a",)]))
        assert await conn.fetchval("TABLE line") == "A"


async def test_both_parts_pass_through_pgbouncer(pgbouncer, admin):
    admin.execute("CREATE TABLE t (id int8)")
    async with gpool.open_pool(pgbouncer, statement_cache_capacity=0) as pool:
        async with trio.open_nursery() as nursery:
            for _ in range(20):
                nursery.start_soon(pool.copy_from, "t", ["id"], [(1,)] * 9000 + [("2",)] * 1000)
    assert admin.execute("SELECT count(*), sum(id) FROM t").fetchone() == (200_000, 220_000)


async def test_settings_that_pgbouncer_refuses_are_explained(pgbouncer):
    with pytest.raises(gpool.ConnectError, match="ALTER ROLE"):
        async with gpool.open_pool(pgbouncer, settings={"statement_timeout": "5s"}):
            pass
