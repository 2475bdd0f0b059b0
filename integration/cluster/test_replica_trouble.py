"""Replicas that are up, and yet cannot serve a read."""

import psycopg
import pytest
import trio

import gpool
from gpool.postgres._cluster import monitor, server

from ..support.proxy import run_proxy
from ..support.servers import run_sql, temporary_database
from ..support.waiting import until
from .helpers import WHERE, caught_up, health, in_thread, open_cluster, port

CONFLICT = "DO $$BEGIN IF pg_is_in_recovery() THEN RAISE serialization_failure; END IF; END$$"
SLEEPERS = "SELECT pid FROM pg_stat_activity WHERE wait_event = 'PgSleep'"


class Statements(gpool.Instrument):
    def __init__(self):
        self.ports = []

    def statement_started(self, record):
        self.ports.append(int(record.pool_name.rpartition(":")[2]))


@pytest.mark.parametrize("lazy", [False, True])
async def test_a_replica_whose_hook_fails_is_out_until_it_succeeds(servers, lazy):
    primary, a, _ = servers
    await caught_up(*servers)
    hook_sql = "CREATE TEMP TABLE scratch (id int)"

    async def after_connect(conn):
        await conn.execute(hook_sql)

    async def read():
        assert await cluster.replica().fetchval(WHERE) == port(primary)

    options = {"after_connect": after_connect, "lazy": lazy, "max_wait": 0.05}
    async with open_cluster(primary, a, **options) as cluster:
        assert lazy or health(cluster) == [True, False]
        async with trio.open_nursery() as nursery:
            for _ in range(10):
                nursery.start_soon(read)
        assert health(cluster) == [True, False]
        reason = "after_connect failed: ReadOnlySqlTransaction: cannot execute CREATE TABLE"
        assert reason in cluster.members()[1].problem
        with pytest.raises(gpool.ConnectError, match=reason):
            await cluster.replica(fallback=False).fetchval(WHERE)
        hook_sql = "SELECT 1"
        await until(lambda: all(health(cluster)))
        assert await cluster.replica().fetchval(WHERE) == port(a)


async def test_a_hook_that_fails_on_the_primary_too_is_raised_as_itself(servers):
    async def after_connect(conn):
        raise LookupError

    async with open_cluster(*servers, after_connect=after_connect) as cluster:
        for route in (cluster.primary, cluster.replica()):
            with pytest.raises(LookupError):
                await route.fetchval(WHERE)


async def test_a_setting_that_standbys_refuse_makes_reads_fall_back(servers):
    settings = {"default_transaction_isolation": "serializable"}
    async with open_cluster(*servers[:2], settings=settings) as cluster:
        assert await cluster.replica().fetchval(WHERE) == port(servers[0])
        assert "serializable" in cluster.members()[1].problem


@pytest.mark.parametrize(
    "settings",
    [
        {"extra_float_digits": 0},
        {"extra_float_digits": -15},
        {"DateStyle": "German", "IntervalStyle": "sql_standard", "TimeZone": "Asia/Kathmandu"},
        {"bytea_output": "escape", "standard_conforming_strings": "off", "search_path": ""},
    ],
    ids=str,
)
async def test_how_values_print_does_not_matter(servers, settings):
    async with open_cluster(*servers[:2], settings=settings, max_wait=20) as cluster:
        assert await cluster.primary.fetchval(WHERE) == port(servers[0])
        replica = cluster.replica(await cluster.current_lsn(), fallback=False)
        assert await replica.fetchval(WHERE) == port(servers[1])


async def test_reads_end_when_old_links_go_silent_though_new_ones_work(servers):
    primary, a, _ = servers
    await caught_up(*servers)

    async def hang(call):
        with pytest.raises(psycopg.OperationalError):
            await call(WHERE)

    with run_proxy(a.conninfo) as proxy:
        async with open_cluster(primary, proxy, min_conns=3) as cluster:
            replica = cluster.replica()
            await until(lambda: cluster.members()[1].statistics.idle_connections == 3)
            proxy.freeze()
            with trio.fail_after(20):
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(hang, replica.fetchval)
                    nursery.start_soon(hang, replica.multiplexed.fetchval)
                    # Meanwhile, the silent link that lay idle is given to nobody.
                    await until(lambda: cluster.members()[1].statistics.evicted_connections)
                    await until(lambda: all(health(cluster)))
                    assert await replica.fetchval(WHERE) == port(a)


async def test_a_read_survives_a_silence_that_ends(servers, monkeypatch):
    monkeypatch.setattr(monitor, "SILENCE", 0.4)
    monkeypatch.setattr(server, "_LAST_CHANCE", 1.5)
    primary, a, _ = servers
    await caught_up(*servers)
    with run_proxy(a.conninfo) as proxy:
        async with open_cluster(primary, proxy, max_lag=None) as cluster:
            async with cluster.replica(fallback=False).transaction() as tx:
                proxy.freeze(new_links=True)
                await until(lambda: not health(cluster)[1])
                proxy.thaw()
                await tx.execute("SELECT pg_sleep(1.7)")


async def test_a_read_that_replay_cancels_is_repeated(primary, new_standby):
    standby = new_standby(primary, max_standby_streaming_delay=0)
    # It sleeps, with a lock on the table, until the conflicting transaction has been replayed.
    slow = """
        SELECT count(*), pg_sleep(CASE WHEN count(*) < $1 THEN 600 ELSE 0 END), inet_server_port()
        FROM items
    """

    async def conflict():
        await until(lambda: run_sql(standby.conninfo, SLEEPERS))
        await in_thread(run_sql, primary.conninfo, "LOCK items; INSERT INTO items DEFAULT VALUES")

    async def in_a_batch(sql, count):
        return (await replica.send_batch(gpool.Batch().queue(sql, count)))[0].rows[0]

    async def in_a_script(sql, count):
        return (await replica.execute(sql.replace("$1", str(count)))).rows[0]

    async def in_a_transaction(sql, count):
        return await replica.run_transaction(lambda tx: tx.fetchrow(sql, count))

    async with open_cluster(primary, standby, fallback=False) as cluster:
        replica = cluster.replica()
        ways = [replica.fetchrow, replica.multiplexed.fetchrow]
        for count, way in enumerate([*ways, in_a_batch, in_a_script, in_a_transaction], 1):
            async with trio.open_nursery() as nursery:
                nursery.start_soon(conflict)
                assert await way(slow, count) == (count, "", port(standby))
        async with trio.open_nursery() as nursery:
            nursery.start_soon(conflict)
            with pytest.raises(psycopg.errors.SerializationFailure, match="with recovery"):
                async with replica.transaction() as tx:
                    await tx.fetchrow(slow, 100)


async def test_a_read_that_keeps_conflicting_falls_back_or_fails(servers):
    primary, a, _ = servers
    await caught_up(*servers)
    async with open_cluster(primary, a, instruments=[seen := Statements()]) as cluster:
        await cluster.replica().execute(CONFLICT)
        assert seen.ports == [port(a)] * 4 + [port(primary)]
        with pytest.raises(psycopg.errors.SerializationFailure):
            await cluster.replica(fallback=False).execute(CONFLICT)
        assert seen.ports[5:] == [port(a)] * 4
        # Neither a statement on the primary nor one whose rows are used up is ever repeated.
        del seen.ports[:]
        always = "DO $$BEGIN RAISE serialization_failure; END$$"
        with pytest.raises(psycopg.errors.SerializationFailure):
            await cluster.primary.fetch(always)
        with pytest.raises(psycopg.errors.SerializationFailure):
            await cluster.replica().executemany(always, iter([()]))
        assert seen.ports == [port(primary), port(a)]


# No Aurora is at hand, so these make a real standby answer as its readers are reported to.
REPLAY_POSITION = "CREATE OR REPLACE FUNCTION pg_catalog.pg_last_wal_replay_lsn() RETURNS pg_lsn"
LIKE_AURORA = {
    "version": "CREATE FUNCTION aurora_version() RETURNS text RETURN '15.4.0'",
    "null": f"{REPLAY_POSITION} RETURN NULL::pg_lsn",
    "error": f"""
        CREATE FUNCTION refuse() RETURNS pg_lsn LANGUAGE plpgsql AS $$BEGIN
            RAISE feature_not_supported USING MESSAGE = 'currently not supported for Aurora';
        END$$;
        {REPLAY_POSITION} RETURN refuse()
    """,
}


@pytest.mark.parametrize("sign", LIKE_AURORA)
async def test_aurora_is_refused_by_name(servers, sign):
    primary, a, _ = servers
    with temporary_database(primary.conninfo) as dsn:
        run_sql(dsn, LIKE_AURORA[sign])
        await caught_up(*servers)
        dsns = [dsn, psycopg.conninfo.make_conninfo(dsn, port=port(a))]
        with pytest.raises(gpool.InvalidConfigError, match=r"Aurora.*one pool for the writer"):
            async with gpool.open_cluster(dsns):
                pass
        async with gpool.open_cluster(dsns, lazy=True, max_wait=0) as cluster:
            with pytest.raises(gpool.ConnectError, match="Aurora"):
                await cluster.replica(fallback=False).fetchval(WHERE)
