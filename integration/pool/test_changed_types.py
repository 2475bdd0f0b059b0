"""A remembered statement, once its names mean other types: by a migration, or by a search path."""

import datetime as dt
import uuid

import pytest

import gpool

PLANS = "SELECT coalesce(sum(generic_plans + custom_plans), 0) FROM pg_prepared_statements"
NOON = dt.datetime(2026, 1, 2, 12, 30)

# The column's old type, its new one, a value for the old, one for the new, and what that stores.
CHANGES = [
    ("int", "text", "1", "007", "007"),
    ("int", "text", "1", "one", "one"),
    ("int", "text", None, "007", "007"),
    ("date", "timestamp", "2026-01-01", "2026-01-02 12:30", NOON),
    ("real", "float8", "1", "0.123456789012", 0.123456789012),
    ("char(3)", "text", "a", "b  ", "b  "),
    ("jsonb", "text", "1", '{"b":1,"a":2}', '{"b":1,"a":2}'),
    ("int[]", "text[]", ["1"], ["007"], ["007"]),
    ("int[]", "text[]", [1], [["007"]], [["007"]]),
    ("date[]", "timestamp[]", [NOON.date()], [NOON], [NOON]),
    ("real[]", "float8[]", [1.0], [0.123456789012], [0.123456789012]),
]


async def write_every_way(pool, value):
    insert = "INSERT INTO r VALUES ($1)"
    await pool.execute(insert, value)
    await pool.execute(insert, value, prepare=False)
    await pool.multiplexed.execute(insert, value)
    await pool.executemany(insert, [(value,)])
    await pool.send_batch(gpool.Batch().queue(insert, value))
    await pool.fetch("WITH a AS (INSERT INTO r VALUES ($v)) SELECT 1", params={"v": value})
    async with pool.transaction() as tx:
        await tx.execute("INSERT INTO r VALUES (NULL)")
        await tx.execute("UPDATE r SET v = $1 WHERE v IS NULL", value)
    return 7


@pytest.mark.parametrize(("old", "new", "before", "after", "stored"), CHANGES)
async def test_a_write_follows_a_retyped_column(dsn, admin, old, new, before, after, stored):
    admin.execute(f"CREATE TABLE r (v {old})")
    async with gpool.open_pool(dsn, max_conns=1) as pool:
        await write_every_way(pool, before)
        admin.execute(f"TRUNCATE r; ALTER TABLE r ALTER v TYPE {new}")
        ways = await write_every_way(pool, after)
    assert admin.execute("TABLE r").fetchall() == [(stored,)] * ways


async def test_only_a_write_that_could_be_harmed_goes_unprepared(dsn, admin):
    admin.execute("CREATE TABLE r (id uuid, name varchar(9), doc jsonb, ns int[], tags text[])")
    id = uuid.uuid4()
    async with gpool.open_pool(dsn, max_conns=1) as pool:
        for sql, value, prepared in [
            ("INSERT INTO r (id) VALUES ($1)", str(id), False),
            ("INSERT INTO r (ns) VALUES ($1)", ["1"], False),
            ("INSERT INTO r (id) VALUES ($1)", None, True),
            ("INSERT INTO r (id) VALUES ($1)", id, True),
            ("INSERT INTO r (id) VALUES ($1::uuid)", str(id), True),
            ("INSERT INTO r (id) VALUES (CAST($1 AS uuid))", str(id), True),
            ("INSERT INTO r (name) VALUES ($1)", "a", True),
            ("INSERT INTO r (doc) VALUES ($1)", {"a": 1}, True),
            ("INSERT INTO r (ns) VALUES ($1)", [1, None], True),
            ("INSERT INTO r (tags) VALUES ($1)", ["a"], True),
            ("SELECT FROM r WHERE id = $1", str(id), True),
            ("WITH a AS (SELECT FROM r WHERE id = $1 FOR UPDATE) TABLE a", str(id), True),
        ]:
            before = await pool.fetchval(PLANS, prepare=False)
            for _ in range(2):
                await pool.execute(sql, value)
            assert await pool.fetchval(PLANS, prepare=False) - before == 2 * prepared, sql


@pytest.fixture
def tenants(admin):
    for schema in ("public", "a"):
        admin.execute(f"""
            CREATE SCHEMA IF NOT EXISTS {schema};
            CREATE TYPE {schema}.mood AS ENUM ('{schema}');
            CREATE TABLE {schema}.t (m {schema}.mood, ms {schema}.mood[])
        """)


async def check_tenant(x, schema):
    """In a transaction, where a stale statement could not be retried unseen."""
    for sql, value in [("m) VALUES ($1", schema), ("ms) VALUES ($1", [schema])]:
        async with x.transaction() as tx:
            row = await tx.fetchrow(f"INSERT INTO t ({sql}) RETURNING *", value)
            assert row in [(schema, None), (None, f"{{{schema}}}")]
            assert await tx.fetchval("SELECT m FROM t WHERE m = $1", schema) == schema


@pytest.mark.parametrize("capacity", [0, 64])
@pytest.mark.parametrize(
    ("enter", "leave"),
    [
        ("SET search_path = a", "RESET search_path"),
        ("SET /* */ SCHEMA 'a'", "RESET ALL"),
        ("SELECT set_config('search' || '_path', 'a', false)", "SET search_path TO DEFAULT"),
        ("BEGIN; SET LOCAL search_path = a", "COMMIT"),
        ("BEGIN; SAVEPOINT s; SET search_path = a", "ROLLBACK TO s"),
    ],
)
async def test_a_search_path_set_by_sql_is_followed(dsn, tenants, capacity, enter, leave):
    options = {"max_conns": 1, "statement_cache_capacity": capacity}
    async with gpool.open_pool(dsn, **options) as pool, pool.acquire() as conn:
        for _ in range(2):
            await check_tenant(conn, "public")
            await conn.execute(enter)
            await check_tenant(conn, "a")
            await conn.execute(leave)


async def test_a_search_path_ends_with_its_transaction_or_savepoint(dsn, tenants):
    async with gpool.open_pool(dsn, max_conns=1) as pool:
        for _ in range(2):
            async with pool.transaction() as tx:
                await check_tenant(tx, "public")
                async with tx.transaction() as savepoint:
                    await savepoint.execute("SET LOCAL search_path = a")
                    await check_tenant(savepoint, "a")
                    await savepoint.rollback()
                await check_tenant(tx, "public")
                await tx.execute("SELECT set_config($1, $2, true)", "search_path", "a")
                await check_tenant(tx, "a")
            async with pool.transaction(settings={"search_path": "a"}) as tx:
                await check_tenant(tx, "a")
        prepared = await pool.fetch("SELECT name FROM pg_prepared_statements", prepare=False)
        async with pool.transaction() as tx:
            await tx.execute("SET LOCAL search_path = a")
            await tx.execute("SET TRANSACTION ISOLATION LEVEL SERIALIZABLE")  # Before any query.
            await check_tenant(tx, "a")
        await check_tenant(pool, "public")
        assert (
            await pool.fetch("SELECT name FROM pg_prepared_statements", prepare=False) == prepared
        )


async def test_a_role_brings_its_own_schema(dsn, admin, tenants):
    role = f"r{uuid.uuid4().hex}"
    admin.execute(f"""
        CREATE ROLE {role} SUPERUSER;
        ALTER TYPE a.mood RENAME VALUE 'a' TO '{role}'; ALTER SCHEMA a RENAME TO {role}
    """)
    try:
        async with gpool.open_pool(dsn, max_conns=1) as pool:
            await check_tenant(pool, "public")
            await pool.execute(f"SET ROLE {role}")
            await check_tenant(pool, role)
            await pool.execute("RESET ROLE")
            await check_tenant(pool, "public")
    finally:
        admin.execute(f"DROP ROLE {role}")
