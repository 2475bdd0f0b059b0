"""Servers that die, freeze or are promoted."""

import time
from collections import Counter
from contextlib import suppress

import psycopg
import pytest
import trio

import gpool
from gpool.postgres._cluster import monitor, server

from ..support.proxy import run_proxy
from ..support.servers import run_sql
from ..support.waiting import until
from .helpers import (
    INSERT,
    SEES,
    WHERE,
    caught_up,
    follow,
    health,
    in_thread,
    open_cluster,
    pause,
    port,
    ports_read,
    resume,
    roles,
    value,
)


async def test_a_dead_replica_costs_no_call_and_returns(primary, new_standby):
    a, b = new_standby(primary), new_standby(primary)
    async with open_cluster(primary, a, b) as cluster:
        assert await ports_read(cluster.replica()) == {port(a), port(b)}
        a.stop("immediate")
        assert await ports_read(cluster.replica()) == {port(b)}
        assert health(cluster) == [True, False, True]
        a.start()
        await until(lambda: all(health(cluster)))
        assert await ports_read(cluster.replica()) == {port(a), port(b)}


async def test_a_frozen_replica_gives_up_its_callers_and_returns(servers, monkeypatch):
    monkeypatch.setattr(server, "_LAST_CHANCE", 0.2)
    primary, a, _ = servers
    await caught_up(*servers)
    outcomes = []

    async def read():
        try:
            outcomes.append(await cluster.replica().fetchval(WHERE))
        except psycopg.OperationalError:
            outcomes.append("lost")

    with run_proxy(a.conninfo) as proxy:
        async with open_cluster(primary, proxy, max_conns=1) as cluster:
            assert await ports_read(cluster.replica()) == {port(a)}
            proxy.freeze(new_links=True)
            with trio.fail_after(20):
                async with trio.open_nursery() as nursery:
                    for _ in range(3):
                        nursery.start_soon(read)
            # The two that were queued went elsewhere. The one that was sent is not sent again.
            assert Counter(outcomes) == {port(primary): 2, "lost": 1}
            assert "no answer" in cluster.members()[1].problem
            proxy.thaw()
            await until(lambda: all(health(cluster)))
            assert await ports_read(cluster.replica()) == {port(a)}


async def test_blocking_trio_makes_no_server_look_frozen(servers, monkeypatch):
    monkeypatch.setattr(monitor, "SILENCE", 0.8)
    with run_proxy(servers[0].conninfo) as proxy:
        async with open_cluster(proxy) as cluster:
            proxy.freeze()
            future = cluster.replica("FF/0", fallback=False)
            with trio.move_on_after(0.05):
                await future.fetchval(WHERE)  # Has a question sent, which the proxy holds.
            proxy.thaw()
            time.sleep(1)
            await cluster.replica("FF/0").fetchval(WHERE)
            assert proxy.accepted == 2  # The monitor's first link, and the pool's.


async def test_a_kept_reference_follows_a_promotion_and_never_goes_back(primary, new_standby):
    standby = new_standby(primary)
    async with open_cluster(primary, standby) as cluster:
        writer = cluster.primary
        await writer.execute(INSERT)
        primary.stop()
        with pytest.raises(gpool.ConnectError, match="no primary"):
            await writer.execute(INSERT)
        assert await cluster.replica().fetchrow(SEES, 1) == (True, port(standby))
        standby.promote()
        # Trio was blocked, so the cluster still takes this server for a replica.
        with pytest.raises(psycopg.errors.ReadOnlySqlTransaction):
            await cluster.replica().execute(INSERT)
        assert await writer.fetchval(f"{INSERT}, 1") > 1
        primary.start()
        await until(lambda: roles(cluster) == ["deposed", "primary"])
        async with open_cluster(primary, standby) as newcomer:
            assert await newcomer.primary.fetchval(WHERE) == port(standby)
        standby.stop()
        for route in (writer, cluster.replica()):
            with pytest.raises(gpool.ConnectError, match="timeline 1, but a promotion began 2"):
                await route.fetchval(WHERE)


async def test_a_deposed_primary_loses_its_transactions_and_its_queue(primary, new_standby):
    standby = new_standby(primary)
    async with open_cluster(primary, standby, max_conns=1) as cluster:
        async with trio.open_nursery() as nursery:
            with pytest.raises((psycopg.OperationalError, gpool.CommitUnknownError)):
                async with cluster.primary.transaction() as tx:
                    await tx.execute("INSERT INTO items VALUES (-1, 'open')")
                    queued = "INSERT INTO items VALUES (-2, 'queued')"
                    nursery.start_soon(cluster.primary.execute, queued)
                    await until(lambda: cluster.members()[0].statistics.waiting_acquires)
                    standby.promote()
                    await until(lambda: roles(cluster) == ["deposed", "primary"])
    assert run_sql(primary.conninfo, "SELECT note FROM items") == []
    assert run_sql(standby.conninfo, "SELECT note FROM items") == [("queued",)]


async def test_a_frozen_primary_lets_its_callers_go_once_it_is_replaced(primary, new_standby):
    standby = new_standby(primary)
    with run_proxy(primary.conninfo) as proxy:
        async with open_cluster(proxy, standby) as cluster, trio.open_nursery() as nursery:
            await cluster.primary.execute(INSERT)
            await caught_up(primary, standby)
            proxy.freeze(new_links=True)
            nursery.start_soon(in_thread, standby.promote)
            with trio.fail_after(20), pytest.raises(psycopg.OperationalError):
                await cluster.primary.execute("INSERT INTO items VALUES (-1, 'sent once')")
            assert await cluster.primary.fetchrow(SEES, -1) == (False, port(standby))


async def test_an_lsn_from_a_newer_primary_is_not_read_on_the_old_one(primary, new_standby):
    standby = new_standby(primary)
    async with open_cluster(primary, standby, max_wait=10) as cluster:
        standby.promote()
        id = value(standby, "INSERT INTO items (note) VALUES (repeat('x', 1000)) RETURNING id")
        lsn = value(standby, "SELECT pg_current_wal_insert_lsn()::text")
        assert await cluster.replica(lsn).fetchrow(SEES, id) == (True, port(standby))


async def test_nor_is_it_read_on_a_replica_that_had_come_further(primary, new_standby):
    ahead, behind = new_standby(primary), new_standby(primary)
    follow(behind, None)
    await until(lambda: not run_sql(behind.conninfo, "SELECT FROM pg_stat_wal_receiver"))
    run_sql(primary.conninfo, "INSERT INTO items SELECT generate_series(100, 10000)")
    await caught_up(primary, ahead)
    primary.stop("immediate")
    async with open_cluster(primary, ahead, behind, max_wait=10) as cluster:
        old = cluster.replica(value(ahead, "SELECT pg_last_wal_replay_lsn()::text"))
        assert await old.fetchrow(SEES, 100) == (True, port(ahead))
        # This blocks trio, so the cluster has heard nothing of it when the read begins.
        behind.promote()
        id = value(behind, INSERT)
        lsn = value(behind, "SELECT pg_current_wal_insert_lsn()::text")
        assert value(ahead, "SELECT pg_last_wal_replay_lsn() > %s", lsn)
        assert await cluster.replica(lsn).fetchrow(SEES, id) == (True, port(behind))


async def test_a_tie_is_an_error_until_one_gives_way(primary, new_standby):
    a, b = new_standby(primary), new_standby(primary)
    primary.stop()
    async with open_cluster(a, b) as cluster:
        a.promote()
        b.promote()
        await until(lambda: roles(cluster) == ["primary", "primary"])
        for route in (cluster.primary, cluster.replica()):
            with pytest.raises(gpool.ConnectError, match="each claim to be the primary"):
                await route.fetchval(WHERE)
        a.stop()
        assert await cluster.primary.fetchval(WHERE) == port(b)


@pytest.mark.parametrize("user", ["postgres", "app"])
async def test_a_replica_on_the_old_timeline_is_out_until_it_follows(primary, new_standby, user):
    a, b = new_standby(primary), new_standby(primary)
    async with open_cluster(primary, a, b, user=user) as cluster:
        primary.stop()
        a.promote()
        id = await cluster.primary.fetchval(INSERT)
        assert health(cluster) == [False, True, False]
        assert await cluster.replica().fetchrow(SEES, id) == (True, port(a))
        follow(b, a)
        if user == "app":
            assert "pg_read_all_stats" in cluster.members()[2].problem
            run_sql(a.conninfo, "GRANT pg_read_all_stats TO app")
        await until(lambda: health(cluster) == [False, True, True])
        assert await cluster.replica(await cluster.current_lsn(), fallback=False).fetchrow(
            SEES, id
        ) == (True, port(b))


async def test_a_replica_of_an_unlisted_primary_is_not_read(primary, new_standby):
    unlisted = new_standby(primary)
    follower = new_standby(unlisted)
    # This role cannot see the follower's new timeline, only that it has run ahead.
    async with open_cluster(primary, follower, user="app", max_lag=0.4) as cluster:
        unlisted.promote()
        run_sql(unlisted.conninfo, "INSERT INTO items SELECT generate_series(100, 1000)")
        await until(lambda: "never wrote" in (cluster.members()[1].problem or ""))
        id = await cluster.primary.fetchval(INSERT)
        replica = cluster.replica(await cluster.current_lsn())
        assert await replica.fetchrow(SEES, id) == (True, port(primary))


@pytest.mark.slow
async def test_under_load_no_read_is_stale_and_no_write_goes_astray(primary, new_standby):
    a, b = new_standby(primary), new_standby(primary)
    reads, notes, deposed = Counter(), iter(range(10**9)), False

    async def work():
        write = "INSERT INTO items (note) VALUES ($1) RETURNING inet_server_port()"
        read = "SELECT count(*), inet_server_port() FROM items WHERE note = $1"
        while True:
            with suppress(psycopg.OperationalError):
                written_on = await cluster.primary.fetchval(write, note := str(next(notes)))
                now_deposed = roles(cluster)[0] == "deposed"
                assert not (now_deposed and written_on == port(primary))
                replica = cluster.replica(await cluster.current_lsn())
                count, read_on = await replica.fetchrow(read, note)
                lost = written_on == port(primary) and deposed
                assert count == 1 or (count == 0 and lost)
                reads[read_on] += 1

    async def reads_go_to(server):
        reads.clear()
        await until(lambda: reads[port(server)] > 50)

    with run_proxy(b.conninfo) as proxy:
        cluster_block = open_cluster(primary, a, proxy, max_conns=3, max_lag=1, max_wait=0.1)
        async with cluster_block as cluster, trio.open_nursery() as nursery:
            for _ in range(12):
                nursery.start_soon(work)
            await reads_go_to(a)
            await pause(a)
            await reads_go_to(b)
            proxy.cut()
            await in_thread(b.stop, "immediate")
            await reads_go_to(primary)
            resume(a)
            await in_thread(b.start)
            await reads_go_to(b)
            proxy.freeze(new_links=True)
            await reads_go_to(a)
            await until(lambda: not health(cluster)[2])
            proxy.thaw()
            await reads_go_to(b)
            # The old primary stays up, and so does a replica that goes on following it.
            deposed = True
            await in_thread(a.promote)
            await until(lambda: roles(cluster)[:2] == ["deposed", "primary"])
            await reads_go_to(a)
            await reads_go_to(a)
            assert set(reads) == {port(a)}
            nursery.cancel_scope.cancel()


async def test_all_that_a_pool_has_follows_a_promotion(primary, new_standby):
    standby = new_standby(primary)
    async with open_cluster(primary, standby, max_conns=5) as cluster:
        pool, shared, reads = cluster.primary, cluster.primary.multiplexed, cluster.replica()
        pool.resize(max_conns=3)
        assert [member.statistics.max_connections for member in cluster.members()] == [3, 5]
        assert await shared.fetchval(WHERE) == port(primary)
        async with pool.notifications("jobs") as notifications, reads.acquire() as reader:
            standby.promote()  # The old primary stays up, and would go on delivering nothing.
            assert await anext(notifications) == gpool.NotificationGap()
            run_sql(standby.conninfo, "NOTIFY jobs, 'new'")
            assert (await anext(notifications)).payload == "new"
            with pytest.raises(psycopg.errors.ReadOnlySqlTransaction):
                await reader.execute(INSERT)
            reader.release()
            assert [lease.last_statement for lease in pool.leases()] == ['LISTEN "jobs"']
        assert await shared.fetchval(f"{INSERT} * 0 + inet_server_port()") == port(standby)
        assert await reads.multiplexed.fetchval(WHERE) == port(standby)
        assert [member.statistics.max_connections for member in cluster.members()] == [5, 3]
        assert pool.statistics() == cluster.members()[1].statistics


async def test_a_resize_waits_for_a_primary(primary, new_standby):
    standby = new_standby(primary)
    async with open_cluster(standby, max_conns=5) as cluster:
        pool = cluster.primary
        pool.resize(max_conns=2, min_conns=2)
        assert (pool.statistics().max_connections, pool.statistics().acquire_count) == (2, 0)
        assert pool.leases() == [] and "not found yet" in repr(pool)
        standby.promote()
        await until(lambda: pool.statistics().idle_connections == 2)


@pytest.mark.parametrize("noticed", [True, False])
async def test_a_replica_that_returns_alone_is_read_at_once(primary, new_standby, noticed):
    standby = new_standby(primary)
    async with open_cluster(primary, standby) as cluster:
        id = await cluster.primary.fetchval(INSERT)
        lsn = await cluster.current_lsn()
        primary.stop()
        for after in (None, lsn):
            standby.stop()
            if noticed:
                await until(lambda: not any(health(cluster)))
            standby.start()  # This blocks trio, so no monitor has seen it.
            assert await cluster.replica(after).fetchrow(SEES, id) == (True, port(standby))
