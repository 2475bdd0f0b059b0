"""Nothing that goes through `replica()` is committed, on a standby or on the primary."""

import itertools

import psycopg
import pytest
import trio
from psycopg.errors import ReadOnlySqlTransaction

import gpool

from ..pool.test_cancellation import CancelAtCheckpoint
from ..support.pgbouncer import run_pgbouncer
from ..support.servers import run_sql
from .helpers import INSERT, caught_up, open_cluster, value

TRACES = "SELECT (SELECT count(*) FROM items), (SELECT count(*) FROM pg_largeobject_metadata)"


@pytest.fixture
def witness(servers):
    """Fails the test if it has left a row, a large object or a notification on the primary."""
    with psycopg.connect(servers[0].conninfo, autocommit=True) as conn:
        heard = []
        conn.add_notify_handler(lambda notification: heard.append(notification.payload))
        conn.execute("LISTEN c")
        before = conn.execute(TRACES).fetchone()
        yield
        conn.execute("NOTIFY c, 'last'")  # They come in order, so none can be behind this one.
        assert (conn.execute(TRACES).fetchone(), heard) == (before, ["last"])


async def in_a_transaction(db, sql):
    async with db.transaction() as tx:
        await tx.execute(sql)


async def in_a_savepoint(db, sql):
    async with db.transaction() as tx, tx.transaction():
        await tx.execute(sql)


async def in_a_raw_transaction(conn, sql):
    await conn.execute("BEGIN")
    try:
        await conn.execute(sql)
    finally:
        await conn.execute("COMMIT")


WAYS = [
    lambda db, sql: db.execute(sql),
    lambda db, sql: db.fetch(sql),
    lambda db, sql: db.executemany(sql, [()]),
    lambda db, sql: db.send_batch(gpool.Batch().queue("SELECT 1").queue(sql)),
    lambda db, sql: db.execute(f"SET app.a = 1; {sql}"),
    in_a_transaction,
    in_a_savepoint,
]


@pytest.mark.parametrize("count", [1, 2], ids=["fallback", "replica"])
@pytest.mark.parametrize(
    "sql", [INSERT, "NOTIFY c", "SELECT pg_notify('c', '')", "SELECT lo_create(0)"]
)
async def test_a_write_is_an_error_in_every_way(servers, witness, count, sql):
    await caught_up(*servers)
    # Before PostgreSQL 16, a standby stops lo_create only when it asks for an OID.
    is_late = count == 2 and "lo_create" in sql
    refused = pytest.raises(psycopg.DatabaseError if is_late else ReadOnlySqlTransaction)
    async with open_cluster(*servers[:count], max_conns=1) as cluster:
        replica = cluster.replica()
        for way in WAYS:
            with refused:
                await way(replica, sql)
        async with replica.acquire() as conn:
            for way in [*WAYS, in_a_raw_transaction]:
                with refused:
                    await way(conn, sql)
                assert await conn.fetchval("SELECT 1") == 1
        if not sql.startswith("NOTIFY"):
            with refused:
                await replica.multiplexed.execute(sql)
        assert await cluster.primary.fetchval("SHOW transaction_read_only") == "off"


async def test_what_cannot_be_seen_is_rolled_back(servers, witness):
    function = "CREATE FUNCTION ring() RETURNS void LANGUAGE plpgsql AS 'BEGIN NOTIFY c; END'"
    run_sql(servers[0].conninfo, function)
    async with open_cluster(servers[0]) as cluster, cluster.replica().acquire() as conn:
        for db in (cluster.replica(), conn):
            for way in WAYS[:4] + WAYS[5:]:
                await way(db, "SELECT ring()")
            async with db.query("SELECT ring()") as rows:
                assert len([row async for row in rows]) == 1
        await cluster.replica().execute("SET app.a = 1; SELECT ring()")
        await in_a_raw_transaction(conn, "SELECT ring()")
        await conn.execute("SELECT set_config('app.tenant', '1', true), ring()")


async def test_sql_that_would_leave_the_read_only_transaction_is_refused(servers, witness):
    async with open_cluster(servers[0]) as cluster, cluster.replica().acquire() as conn:
        for db in (cluster.replica(), conn):
            for escape in ("COMMIT", "ROLLBACK", "BEGIN READ WRITE", "SET TRANSACTION READ WRITE"):
                with pytest.raises(ReadOnlySqlTransaction):
                    await db.execute(f"{escape}; {INSERT}")
                with pytest.raises(ReadOnlySqlTransaction):
                    await db.send_batch(gpool.Batch().queue(escape).queue(INSERT))
            with pytest.raises(ReadOnlySqlTransaction, match="wrote"):
                await db.execute(f"SET transaction_read_only = off; {INSERT}")
        with pytest.raises(ReadOnlySqlTransaction):
            async with conn.transaction(read_only=False):
                pass
        with pytest.raises(ReadOnlySqlTransaction):
            await conn.listen("c")


async def test_no_cancellation_commits_or_leaves_a_transaction_open(servers, witness):
    async def work(conn):
        await conn.execute("SET app.a = 1")
        async with conn.query("SELECT 1") as rows:
            await anext(rows)
        await in_a_savepoint(conn, "SELECT 1")
        with pytest.raises(ReadOnlySqlTransaction):
            await conn.fetch("SELECT lo_create(0)")

    async with open_cluster(servers[0], max_conns=1) as cluster:
        for step in itertools.count(1):
            async with cluster.replica().acquire() as conn:
                with trio.CancelScope() as scope:
                    trio.lowlevel.add_instrument(instrument := CancelAtCheckpoint(scope, step))
                    try:
                        await work(conn)
                    finally:
                        trio.lowlevel.remove_instrument(instrument)
                if step % 2:  # Otherwise the lease ends straight after the cancellation.
                    with pytest.raises(ReadOnlySqlTransaction):
                        await conn.execute(INSERT)
                    assert await conn.fetchval("SELECT 1") == 1
            assert await cluster.primary.fetchval("SHOW transaction_read_only") == "off"
            if not scope.cancel_called:
                break
    assert step > 10


async def test_a_fallback_through_pgbouncer_leaves_its_backend_writable(servers):
    with run_pgbouncer(servers[0].conninfo) as dsn:
        async with gpool.open_cluster(dsn, statement_cache_capacity=0) as cluster:
            async with cluster.replica().acquire() as conn:
                with pytest.raises(ReadOnlySqlTransaction):
                    await conn.execute(INSERT)
                assert await conn.fetchval("SELECT 1") == 1
                assert await cluster.primary.fetchval(INSERT) == value(
                    servers[0], "SELECT max(id) FROM items"
                )
