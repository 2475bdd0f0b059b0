"""Where calls go while every server is up."""

import itertools

import psycopg
import pytest
import trio

import gpool

from ..pool.test_cancellation import CancelAtCheckpoint
from ..support.pgbouncer import run_pgbouncer
from ..support.servers import run_sql
from ..support.waiting import until
from .helpers import (
    INSERT,
    WHERE,
    caught_up,
    health,
    open_cluster,
    pause,
    port,
    ports_read,
    resume,
    value,
)


async def read_in_every_way(route):
    """Return the ports that answered."""
    found = [await route.fetchval(WHERE), (await route.fetchrow(WHERE))[0]]
    found += [(await route.fetch(WHERE, into=tuple))[0][0]]
    found += [(await route.send_batch(gpool.Batch().queue(WHERE)))[0].rows[0][0]]
    async with route.query(WHERE) as rows:
        found += [row[0] async for row in rows]
    async with route.copy_out(f"COPY ({WHERE}) TO STDOUT") as chunks:
        found += [int(chunk) async for chunk in chunks]
    for options in ({}, {"isolation": "repeatable read", "read_only": True}):
        async with route.transaction(**options) as tx:
            found += [await tx.fetchval(WHERE)]
    assert len(found) == 8
    return set(found)


async def in_a_transaction(route):
    async with route.transaction() as tx:
        await tx.execute(INSERT)


WRITES = [
    lambda route: route.fetchval(INSERT),
    lambda route: route.execute(f"SELECT 1; {INSERT}"),
    lambda route: route.executemany("INSERT INTO items (note) VALUES ($1)", [("a",)]),
    lambda route: route.copy_from("items", ["note"], [("a",)]),
    lambda route: route.copy_in("COPY items (note) FROM STDIN", [b"a\n"]),
    lambda route: route.send_batch(gpool.Batch().queue(INSERT)),
    in_a_transaction,
]


async def test_the_primary_has_the_pool_s_calls(servers):
    before = value(servers[0], "SELECT count(*) FROM items")
    async with open_cluster(*reversed(servers)) as cluster:
        assert await read_in_every_way(cluster.primary) == {port(servers[0])}
        for write in WRITES:
            await write(cluster.primary)
        async with cluster.primary.acquire() as conn:
            await conn.execute(INSERT)
        await cluster.primary.run_transaction(lambda tx: tx.execute(INSERT))
        with pytest.raises(TypeError, match="async with"):
            await cluster.primary.acquire()
    assert value(servers[0], "SELECT count(*) FROM items") == before + len(WRITES) + 2


@pytest.mark.parametrize("count", [1, 2], ids=["fallback", "replica"])
async def test_a_replica_reads_and_refuses_writes_wherever_it_lands(servers, count):
    await caught_up(*servers)
    async with open_cluster(*servers[:count], max_conns=1) as cluster:
        assert await read_in_every_way(cluster.replica()) == {port(servers[count - 1])}
        for write in WRITES:
            with pytest.raises(psycopg.errors.ReadOnlySqlTransaction):
                await write(cluster.replica())
        with pytest.raises(psycopg.errors.ReadOnlySqlTransaction):
            async with cluster.replica().copy_out(f"COPY ({INSERT}) TO STDOUT") as chunks:
                await anext(chunks)
        with pytest.raises(gpool.InvalidConfigError, match="only reads"):
            async with cluster.replica().transaction(read_only=False):
                pass
        await cluster.primary.execute(INSERT)  # The one connection has not stayed read-only.


async def test_a_read_that_falls_back_survives_a_migration(servers):
    async with open_cluster(servers[0], max_conns=1) as cluster:
        await cluster.primary.execute("CREATE TABLE migrated AS SELECT 1 AS a")
        for _ in range(5):  # Has it prepared.
            assert await cluster.replica().fetchrow("TABLE migrated") == (1,)
        run_sql(servers[0].conninfo, "ALTER TABLE migrated ADD b int DEFAULT 2")
        assert await cluster.replica().fetchrow("TABLE migrated") == (1, 2)


async def test_a_connect_error_from_the_caller_s_own_code_repeats_nothing(servers):
    rows_taken = 0

    async def rows():
        nonlocal rows_taken
        rows_taken += 1
        yield [await cluster.replica(fallback=False).fetchval("SELECT 'a'")]

    async with open_cluster(servers[0], max_wait=0) as cluster:
        with pytest.raises(gpool.ConnectError, match="fallback is off"):
            await cluster.primary.copy_from("items", ["note"], rows())
        assert (rows_taken, health(cluster)) == (1, [True])


async def test_a_full_server_is_an_error_and_not_a_hang(servers):
    run_sql(servers[0].conninfo, "CREATE ROLE limited LOGIN CONNECTION LIMIT 1")
    async with open_cluster(servers[0], user="limited") as cluster:  # The monitor takes the one.
        with pytest.raises(gpool.ConnectError, match="too many connections"):
            await cluster.primary.execute("SELECT 1")


async def test_a_busy_replica_is_passed_over(servers):
    await caught_up(*servers)
    async with open_cluster(*servers) as cluster, cluster.replica().transaction() as tx:
        idle = {port(each) for each in servers[1:]} - {await tx.fetchval(WHERE)}
        assert await ports_read(cluster.replica()) == idle


async def test_lag_takes_a_replica_out_and_idleness_does_not(servers):
    primary, a, b = servers
    await caught_up(*servers)
    async with open_cluster(*servers, max_lag=0.3, max_wait=0.05) as cluster:
        await pause(a)
        await cluster.primary.execute(INSERT)
        await until(lambda: (cluster.members()[1].lag or 0) > 0.6)
        # By now the other's last replayed commit is older than max_lag too.
        await until(lambda: cluster.members()[2].lag == 0)
        assert health(cluster) == [True, False, True]
        assert "max_lag" in cluster.members()[1].problem
        assert await ports_read(cluster.replica()) == {port(b)}

        await pause(b)
        await cluster.primary.execute(INSERT)
        await until(lambda: health(cluster) == [True, False, False])
        assert await ports_read(cluster.replica()) == {port(primary)}
        with pytest.raises(gpool.ConnectError, match=r"(?s)fallback is off.*lags by"):
            await cluster.replica(fallback=False).fetchval(WHERE)

        resume(a)
        await until(lambda: health(cluster) == [True, True, False])
        assert await ports_read(cluster.replica()) == {port(a)}


async def test_lag_from_before_the_opening_counts(servers):
    primary, a, _ = servers
    await caught_up(*servers)
    await pause(a)
    value(primary, INSERT)
    age = "SELECT now() - pg_last_xact_replay_timestamp() > '0.3 s'"
    await until(lambda: value(a, age))
    for max_lag, healthy in [(0.2, False), (3600, True), (None, True)]:
        async with open_cluster(a, primary, max_lag=max_lag) as cluster:
            assert health(cluster) == [healthy, True]


async def test_each_server_may_be_behind_pgbouncer(servers):
    primary, a, _ = servers
    with run_pgbouncer(primary.conninfo) as first, run_pgbouncer(a.conninfo) as second:
        async with gpool.open_cluster([first, second], fallback=False) as cluster:
            id = await cluster.primary.fetchval(INSERT)
            replica = cluster.replica(await cluster.current_lsn())
            assert await replica.fetchrow("SELECT max(id), pg_is_in_recovery() FROM items") == (
                id,
                True,
            )


@pytest.mark.parametrize("count", [1, 2], ids=["fallback", "replica"])
async def test_no_cancellation_keeps_a_connection(servers, count):
    def lent():
        return sum(member.statistics.active_connections for member in cluster.members())

    async with open_cluster(*servers[:count], max_conns=1) as cluster:
        for step in itertools.count(1):
            with trio.CancelScope() as scope:
                trio.lowlevel.add_instrument(instrument := CancelAtCheckpoint(scope, step))
                try:
                    await read_in_every_way(cluster.replica(await cluster.current_lsn()))
                finally:
                    trio.lowlevel.remove_instrument(instrument)
            assert lent() == 0
            await cluster.primary.execute(INSERT)
            if not scope.cancel_called:
                break
    assert step > 20
