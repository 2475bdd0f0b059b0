"""What every vendor does alike: statements, streams, transactions and the pool."""

import tracemalloc
from dataclasses import dataclass

import pytest
import trio

import gpool

from ..pool.helpers import at_rest, task_count
from ..support.waiting import until


@dataclass
class Item:
    name: str
    id: int


async def test_statements_and_rows(db):
    awkward = "é😀 '\"\\ %s ? $1; --"
    select = db.sql("SELECT id, name FROM items WHERE id >= ? ORDER BY id")
    async with db.open() as pool:
        assert (await pool.execute(db.insert, 1, awkward)).rowcount == 1
        assert (await pool.executemany(db.insert, iter([(2, None), [3, "c"]]))).rowcount == 2
        assert (await pool.executemany(db.insert, [])).rowcount == 0
        assert db.stored() == [1, 2, 3]
        updated = await pool.execute("UPDATE items SET name = name WHERE id > 1")
        assert (updated.rowcount, updated.status) == (2, "UPDATE 2")
        rows = await pool.fetch(select, 1)
        assert rows == [(1, awkward), (2, None), (3, "c")]
        assert isinstance(rows[0], gpool.Row) and rows[2]["name"] == "c"
        assert await pool.fetch(select, 3, into=dict) == [{"id": 3, "name": "c"}]
        assert await pool.fetchrow(select, 3, into=Item) == Item("c", 3)
        assert (await pool.fetchrow(select, 4), await pool.fetchval(select, 4)) == (None, None)
        assert await pool.fetchval("SELECT '100%'") == "100%"
        empty = await pool.execute(select, 4)
        assert isinstance(empty, gpool.Result)
        assert (empty.rowcount, empty.rows, empty.columns) == (0, [], ("id", "name"))
        with pytest.raises(db.errors.IntegrityError):
            await pool.execute(db.insert, 1, "again")
        script = "DELETE FROM items WHERE id = 1; -- a; b\n UPDATE items SET name = ';'; /* ; */"
        await pool.execute(script)
        assert await pool.fetch(select, 1) == [(2, ";"), (3, ";")]
        assert (await at_rest(pool)).opened_connections == 1


async def test_the_protocols(db):
    async with db.open() as pool, pool.acquire() as conn, conn.transaction() as tx:
        async with tx.query("SELECT 1") as rows:
            assert isinstance(rows, gpool.Rows)
        assert isinstance(pool, gpool.Pool) and isinstance(pool.statistics(), gpool.Occupancy)
        assert isinstance(conn, gpool.Connection) and isinstance(tx, gpool.Transaction)
        assert isinstance(pool, gpool.BulkCopier) == (db.vendor == "postgres")


def then_fail():
    yield from [(id, "") for id in range(10, 1300)]
    raise KeyError


async def test_executemany_is_all_or_none(db):
    duplicate = [(id, "") for id in [*range(10, 1300), 10]]
    async with db.open(max_conns=1) as pool:
        for rows, error in [(lambda: duplicate, db.errors.IntegrityError), (then_fail, KeyError)]:
            with pytest.raises(error):
                await pool.executemany(db.insert, rows())
            assert await pool.fetchval("SELECT count(*) FROM items") == 0
            with pytest.raises(gpool.TransactionAbortedError):
                async with pool.transaction() as tx:
                    with pytest.raises(error):
                        await tx.executemany(db.insert, rows())
            async with pool.transaction() as tx:
                with pytest.raises(error):
                    async with tx.transaction():
                        await tx.executemany(db.insert, rows())
                assert await tx.fetchval("SELECT count(*) FROM items") == 0
    assert db.stored() == []


async def test_a_stream_gives_every_row_and_can_be_left(db):
    async with db.open(max_conns=1) as pool, pool.acquire() as conn:
        async with conn.query(db.series(1000), into=dict) as rows:
            assert rows.columns == ("i",)
            with pytest.raises(trio.BusyResourceError):
                await conn.execute("SELECT 1")
            assert [row["i"] async for row in rows] == list(range(1, 1001))
            assert await conn.fetchval("SELECT 1") == 1
        async with conn.query("SELECT * FROM items") as rows:
            assert (rows.columns, [row async for row in rows]) == (("id", "name"), [])
        async with conn.query(db.series(1000)) as rows:
            assert await anext(rows) == (1,)
        with pytest.raises(gpool.RowsClosedError):
            await anext(rows)
        assert await conn.fetchval("SELECT 1") == 1


@pytest.mark.parametrize("db", ["postgres", "sqlite", "mysql"], indirect=True)
async def test_an_endless_stream_takes_constant_memory_and_can_be_left(db):
    async def read(executor, count):
        async with executor.query(db.endless) as rows:
            for _ in range(count):
                await anext(rows)

    async with db.open(max_conns=1) as pool:
        await read(pool, 1)
        tracemalloc.start()
        await read(pool, 5000)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < (
            1_000_000 if db.vendor == "mysql" else 150_000
        )  # All would take 3 times that.
        async with pool.transaction() as tx:
            await tx.execute(db.insert, 1, "")
            await read(tx, 1)
            with pytest.raises(KeyError):
                async with tx.transaction(), tx.query(db.endless):
                    raise KeyError
        async with pool.transaction() as tx, tx.query(db.endless):
            await tx.commit()
        assert db.stored() == [1] and (await at_rest(pool)).opened_connections == 1


async def test_statements_run_between_a_streams_rows_and_do_not_change_them(db):
    async with db.open() as pool:
        await pool.executemany(db.insert, [(id, "") for id in range(700)])
        async with pool.transaction() as tx, tx.query("SELECT id FROM items ORDER BY id") as rows:
            seen = []
            async for (id,) in rows:
                seen.append(id)
                if id % 300 == 0:
                    await tx.execute(db.insert, id + 1000, "")
                    async with tx.query(db.series(2)) as inner:
                        assert [row async for row in inner] == [(1,), (2,)]
    assert seen == list(range(700)) and db.stored()[700:] == [1000, 1300, 1600]


async def test_transactions_and_savepoints(db):
    async with db.open(max_conns=1) as pool:
        async with pool.transaction() as tx:
            async with tx.transaction() as savepoint:
                await savepoint.execute(db.insert, 1, "")
            with pytest.raises(db.errors.IntegrityError):
                async with tx.transaction() as savepoint:
                    async with savepoint.transaction() as inner:
                        await inner.execute(db.insert, 2, "")
                    await savepoint.execute(db.insert, 1, "")
            await tx.execute(db.insert, 3, "")
            assert db.stored() == []
        with pytest.raises(gpool.TransactionClosedError):
            await tx.execute("SELECT 1")
        with pytest.raises(KeyError):
            async with pool.transaction() as tx:
                await tx.execute(db.insert, 4, "")
                raise KeyError
        async with pool.transaction() as tx:
            await tx.execute(db.insert, 5, "")
            await tx.rollback()
        with pytest.raises(gpool.ConnectionReleasedError):
            async with pool.acquire() as conn, conn.transaction() as tx:
                await tx.execute(db.insert, 6, "")
                conn.release()
        await pool.execute(db.insert, 7, "")
    assert db.stored() == [1, 3, 7]


async def test_a_swallowed_error_never_makes_a_commit_a_silent_rollback(db):
    async def work():
        async with db.open() as pool, pool.transaction() as tx:
            await tx.execute(db.insert, 1, "")
            with pytest.raises(db.errors.IntegrityError):
                await tx.execute(db.insert, 1, "")

    if db.vendor in ("sqlite", "mysql"):  # They undo only the statement.
        await work()
        assert db.stored() == [1]
    else:
        with pytest.raises(gpool.TransactionAbortedError):
            await work()
        assert db.stored() == []


@pytest.mark.parametrize("db", ["postgres", "sqlite", "mysql"], indirect=True)
async def test_transactions_in_the_sql_are_followed(db):
    async with db.open(max_conns=1) as pool:
        async with pool.acquire() as conn:
            await conn.execute("BEGIN")
            await conn.execute(db.insert, 1, "")
        with pytest.raises(gpool.TransactionClosedError):
            async with pool.transaction() as tx:
                await tx.execute(db.insert, 2, "")
                await tx.execute("ROLLBACK")
                await tx.execute(db.insert, 3, "")
        with pytest.raises(db.errors.DatabaseError, match=r"(?i)read.?only"):
            async with pool.transaction(read_only=True) as tx:
                await tx.execute(db.insert, 4, "")
        await pool.execute(db.insert, 5, "")
    assert db.stored() == [5]


@pytest.mark.parametrize("db", ["sqlite", "mysql", "dbapi"], indirect=True)
@pytest.mark.parametrize("ending", ["COMMIT", "/* ; */ rollback -- TO", "COMMIT; BEGIN"])
async def test_a_script_that_would_end_the_transaction_is_refused_whole(db, ending):
    async with db.open() as pool, pool.transaction() as tx:
        await tx.execute("INSERT INTO items VALUES (1, '; COMMIT'); -- ; COMMIT")
        with pytest.raises((gpool.Error, db.errors.ProgrammingError), match=r"commit\(\)|outside"):
            await tx.execute(f"INSERT INTO items VALUES (2, ''); {ending}")
        assert await tx.fetch("SELECT id FROM items") == [(1,)]
        await tx.rollback()
    assert db.stored() == []


async def test_executemany_collects_the_rows_of_returning(db):
    if db.vendor == "mysql" and "MariaDB" not in db.ask("SELECT version()")[0][0]:
        sql = db.sql("SELECT ? + 0 AS id, ? AS name")  # MySQL has no RETURNING.
    else:
        sql = f"{db.insert} RETURNING id, name"
    rows = [(n, "x") for n in range(1001)]
    async with db.open() as pool:
        result = await pool.executemany(sql, rows)
    assert (result.rowcount, result.rows, result.rows[0]["name"]) == (1001, rows, "x")


async def test_many_writers_share_a_small_pool(db):
    async def add_one():
        async with pool.transaction() as tx:
            await tx.fetch("SELECT * FROM items")
            await tx.execute("UPDATE items SET id = id + 1")

    tasks = task_count()
    async with db.open(max_conns=4) as pool:
        await pool.execute(db.insert, 0, "")
        async with trio.open_nursery() as nursery:
            for _ in range(100):
                nursery.start_soon(add_one)
        stats = await at_rest(pool)
        assert stats.opened_connections <= 4 and stats.acquire_count == 101
    assert db.stored() == [100] and task_count() == tasks


async def test_the_pools_limits_and_reports(db):
    async def time_out():
        with pytest.raises(gpool.PoolTimeoutError, match="SELECT 7"):
            await pool.execute("SELECT 1")

    async with db.open(max_conns=1, acquire_timeout=0.05, name="small") as pool:
        async with pool.acquire() as conn:
            await conn.execute("SELECT 7")
            with pytest.raises(gpool.PoolDeadlockError, match=r"(?s)'small'.*SELECT 7"):
                await pool.execute("SELECT 1")
            async with trio.open_nursery() as nursery:
                nursery.start_soon(time_out)
            assert [lease.last_statement for lease in pool.leases()] == ["SELECT 7"]
        pool.evict()
        pool.resize(max_conns=2, min_conns=2)
        await until(lambda: pool.statistics().idle_connections == 2)
    with pytest.raises(gpool.PoolClosedError):
        await pool.execute("SELECT 1")


async def test_hooks_and_instruments(db):
    class Recorder(gpool.Instrument):
        def statement_finished(self, record):
            seen.append(record.sql)

        def transaction_finished(self, record):
            seen.append(record.outcome)

    async def set_up(conn):
        await conn.execute("CREATE TEMPORARY TABLE mine (n int)")

    seen, options = [], {"reset_query": "DELETE FROM mine", "ping_after_idle": 0, "max_conns": 1}
    async with db.open(after_connect=set_up, instruments=[Recorder()], **options) as pool:
        async with pool.transaction() as tx:
            await tx.execute("INSERT INTO mine VALUES (1)")
        await at_rest(pool)
        assert await pool.fetch("SELECT * FROM mine") == []
    assert seen[-3:] == ["INSERT INTO mine VALUES (1)", "committed", "SELECT * FROM mine"]


async def test_in_an_engine_beside_postgres(db, cluster):
    async with gpool.open_engine() as engine:
        await engine.open_pool("main", cluster)
        other = await engine.open_pool("other", **db.arguments())
        assert [await engine.pool(name).fetchval("SELECT 1") for name in engine.pools()] == [1, 1]
        assert "'other'" in repr(other)
    assert "closed" in repr(other)
