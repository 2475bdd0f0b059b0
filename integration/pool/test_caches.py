import gc
import tracemalloc

import psycopg
import pytest
import trio

import gpool

PREPARED = "SELECT count(*) FROM pg_prepared_statements"
MODES = {
    "cache on": {},
    "cache off": {"statement_cache_capacity": 0},
    "discard all": {"reset_query": "DISCARD ALL"},
    "discard all, cache on": {"reset_query": "DISCARD ALL", "statement_cache_capacity": 8},
}


async def test_the_cache_keeps_its_capacity_on_the_server(dsn):
    async with gpool.open_pool(dsn, max_conns=1, statement_cache_capacity=3) as pool:
        for n in range(10):
            assert await pool.fetchval(f"SELECT {n}") == n
        assert await pool.fetchval(PREPARED, prepare=False) == 3


@pytest.mark.slow
async def test_long_statements_fill_no_cache(dsn):
    def held():
        gc.collect()
        return tracemalloc.get_traced_memory()[0] / 2**20

    async def run_all(x, padding):
        await x.fetchval(f"SELECT $a /* {padding} */", params={"a": 1})
        await x.fetchval(f"SELECT 1 = ANY($1) /* {padding} */", [1], prepare=False)

    tracemalloc.start()
    try:
        async with gpool.open_pool(dsn, max_conns=1) as pool:
            await run_all(pool, "")
            before = held()
            for number in range(40):  # 20 MB in all.
                await run_all(pool.multiplexed, padding := f"{number} " + "x" * 250_000)
                await pool.executemany(f"SELECT $1 /* {padding} */", [(1,), (None,)])
            assert held() - before < 12
            assert await pool.fetchval(PREPARED, prepare=False) < 10
        assert held() - before < 5
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("mode", ["cache off", "discard all"])
async def test_without_the_cache_no_path_names_a_statement(dsn, items, mode):
    async with gpool.open_pool(dsn, **MODES[mode]) as pool, pool.transaction() as tx:
        await tx.fetch("SELECT 1 = ANY($1)", [1])
        await tx.executemany("INSERT INTO items VALUES ($1)", [(1,), (2,)])
        await tx.send_batch(gpool.Batch().queue("SELECT $1::int[]", [1]))
        async with tx.query("SELECT 1"):
            assert await tx.fetchval(PREPARED) == 0


@pytest.mark.parametrize("mode", MODES)
async def test_a_migration_goes_unseen_outside_a_transaction(dsn, admin, items, mode):
    admin.execute("INSERT INTO items VALUES (1, '5')")
    query = "SELECT * FROM items WHERE id = $1"
    async with gpool.open_pool(dsn, max_conns=1, **MODES[mode]) as pool:
        for change, expected in [
            ("ADD extra int DEFAULT 2", {"id": 1, "name": "5", "extra": 2}),
            ("ALTER name TYPE int USING name::int", {"id": 1, "name": 5, "extra": 2}),
            ("RENAME extra TO more", {"id": 1, "name": 5, "more": 2}),
            ("DROP name", {"id": 1, "more": 2}),
        ]:
            await pool.fetchrow(query, 1)
            admin.execute(f"ALTER TABLE items {change}")
            assert dict(await pool.fetchrow(query, 1)) == expected


async def test_in_a_transaction_a_stale_statement_fails_once_for_the_whole_pool(pool, admin, items):
    async with pool.acquire() as first, pool.acquire() as second:
        for conn in (first, second):
            await conn.fetch("SELECT * FROM items")
        admin.execute("ALTER TABLE items ADD extra int")
        with pytest.raises(psycopg.errors.FeatureNotSupported):
            async with first.transaction() as tx:
                await tx.fetch("SELECT * FROM items")
        for conn in (second, first):
            async with conn.transaction() as tx:
                assert await tx.fetch("SELECT * FROM items") == []


@pytest.mark.parametrize(
    "how", ["DISCARD ALL", "DEALLOCATE ALL", "DO $$BEGIN DEALLOCATE ALL; END$$"]
)
async def test_dropped_statements_are_prepared_again(pool, how):
    async with pool.acquire() as conn:
        for call in (conn.execute, conn.fetch):
            assert await conn.fetchval("SELECT $1", 1) == 1
            await call(how)
            assert await conn.fetchval("SELECT $1", 1) == 1


async def test_a_statement_that_ran_is_not_sent_again(pool, admin):
    admin.execute("""
        CREATE SEQUENCE runs;
        CREATE FUNCTION fail() RETURNS void LANGUAGE plpgsql
            AS $$BEGIN PERFORM nextval('runs'); EXECUTE 'EXECUTE missing'; END$$
    """)
    with pytest.raises(psycopg.errors.InvalidSqlStatementName):
        await pool.fetch("SELECT fail()")
    assert await pool.fetchval("SELECT last_value FROM runs") == 1


async def test_types_inferred_for_an_old_schema_are_forgotten_on_error(dsn, admin):
    admin.execute("CREATE TABLE t (v int)")
    async with gpool.open_pool(dsn, max_conns=1) as pool:
        await pool.execute("SELECT count(*) FROM t WHERE v = $1", "1")
        admin.execute("ALTER TABLE t ALTER v TYPE text")
        with pytest.raises(psycopg.DataError):
            await pool.execute("SELECT count(*) FROM t WHERE v = $1", "one")
        assert (await pool.execute("SELECT count(*) FROM t WHERE v = $1", "one")).rowcount == 1


async def test_every_call_works_through_pgbouncer(pgbouncer, items):
    async def work(n):
        ids = list(range(n * 10, n * 10 + 6))
        assert await pool.fetchval("SELECT $1::int[]", ids) == ids
        await pool.executemany(
            "INSERT INTO items SELECT unnest($1::int[])", [([ids[0]],), ([ids[1]],)]
        )
        await pool.copy_from("items", ["id"], [(ids[2],)])
        await pool.copy_in("COPY items (id) FROM STDIN", [b"%d\n" % ids[3]])
        batch = gpool.Batch().queue("INSERT INTO items VALUES ($1)", ids[4])
        await pool.send_batch(batch.queue(f"SELECT {n}, $1::jsonb", [n]))
        mine = "SELECT id FROM items WHERE id = ANY($1) ORDER BY id"
        async with pool.transaction(settings={"lock_timeout": "9s"}) as tx:
            async with tx.transaction() as savepoint:
                await savepoint.execute("INSERT INTO items VALUES ($1)", ids[5])
            async with tx.query(mine, ids) as rows:
                assert [id async for (id,) in rows] == ids
        async with pool.query(mine, ids) as rows:
            assert [id async for (id,) in rows] == ids
        async with pool.copy_out(f"COPY (SELECT {n}) TO STDOUT") as chunks:
            assert [chunk async for chunk in chunks] == [b"%d\n" % n]

    options = {"statement_cache_capacity": 0, "settings": {"application_name": "shop"}}
    async with gpool.open_pool(pgbouncer, max_conns=8, ping_after_idle=0, **options) as pool:
        async with trio.open_nursery() as nursery:
            for n in range(40):
                nursery.start_soon(work, n)
        assert pool.statistics().unhealthy_connections == 0


async def test_leaving_early_through_pgbouncer(pgbouncer, admin, items):
    def failing():
        yield from ((n,) for n in range(20_000))
        raise KeyError

    async with gpool.open_pool(pgbouncer, max_conns=1, statement_cache_capacity=0) as pool:
        with trio.move_on_after(0.05):
            await pool.execute("SELECT pg_sleep(600)")
        async with pool.query("SELECT generate_series(1, 1e10::int8)") as rows:
            await anext(rows)
        with pytest.raises(KeyError):
            await pool.executemany("INSERT INTO items VALUES ($1)", failing())
        with pytest.raises(KeyError):
            await pool.copy_from("items", ["id"], failing())
        assert await pool.fetchval("SELECT count(*) FROM items") == 0


async def test_with_the_cache_on_the_error_names_the_option(pgbouncer):
    async with gpool.open_pool(pgbouncer) as pool:
        async with pool.transaction() as one, pool.transaction() as other:
            for tx in (one, other):  # PgBouncer now has two backends, and takes them in turn.
                await tx.execute("SELECT 1")
        with pytest.raises(psycopg.errors.InvalidSqlStatementName) as caught:
            for _ in range(20):
                await pool.fetchval("SELECT $1", 1)
        assert "statement_cache_capacity=0" in str(caught.value)


@pytest.mark.parametrize("mode", MODES)
async def test_each_search_path_has_statements_of_its_own(dsn, admin, mode):
    for schema, kind in [("public", "text"), ("a", "int"), ("b", "text")]:
        admin.execute(f"CREATE SCHEMA IF NOT EXISTS {schema}")
        admin.execute(f"CREATE TABLE {schema}.t (v {kind}, tags text[])")

    def store(x):
        return x.fetchval("INSERT INTO t VALUES ($1, $2) RETURNING v", "007", ["x"])

    async with gpool.open_pool(dsn, max_conns=1, **MODES[mode]) as pool:
        for schema, expected in [("a", 7), ("b", "007"), ("a", 7)]:
            async with pool.transaction(settings={"search_path": schema}) as tx:
                assert await store(tx) == expected
            assert await store(pool) == "007"
        async with pool.transaction() as tx:
            async with tx.transaction(settings={"search_path": "a"}) as savepoint:
                assert await store(savepoint) == 7
                await savepoint.rollback()
            assert await store(tx) == "007"


@pytest.mark.parametrize("mode", MODES)
async def test_a_type_that_is_made_again_is_described_again(dsn, admin, mode):
    async with gpool.open_pool(dsn, max_conns=1, **MODES[mode]) as pool:
        for _ in range(2):
            admin.execute("DROP TABLE IF EXISTS t; DROP TYPE IF EXISTS mood")
            admin.execute("CREATE TYPE mood AS ENUM ('ok'); CREATE TABLE t (m mood, ms mood[])")
            assert (await pool.execute("INSERT INTO t VALUES ($1, $2)", "ok", ["ok"])).rowcount == 1


async def test_a_leases_encoding_is_not_passed_on(dsn):
    async with gpool.open_pool(dsn, max_conns=1) as pool:
        async with pool.acquire() as conn:
            await conn.execute("SET client_encoding = 'LATIN1'")
            assert await conn.fetchval("SELECT $1::text", "é") == "é"
        assert await pool.fetchrow("SELECT chr(233), length($1)", "Ã©") == ("é", 2)
