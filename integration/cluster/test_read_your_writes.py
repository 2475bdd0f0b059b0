import psycopg
import pytest
import trio

import gpool
from gpool.cdc import LSN, Position

from ..support.servers import run_sql
from ..support.waiting import until
from .helpers import (
    INSERT,
    SEES,
    WHERE,
    caught_up,
    follow,
    health,
    open_cluster,
    pause,
    port,
    resume,
    value,
)

NEVER = 600  # A wait this long fails the test by its timeout.


async def test_a_read_waits_for_replay_and_an_lsn_travels_as_text(servers):
    primary, a, b = servers
    await caught_up(*servers)
    await pause(a, b)
    async with (
        open_cluster(primary) as writer,
        open_cluster(*servers, user="app", max_wait=NEVER, max_lag=None) as reader,
    ):
        id = await writer.primary.fetchval(INSERT)
        lsn = await writer.current_lsn()
        assert not (await reader.replica().fetchrow(SEES, id))[0]

        async def read(after):
            assert await reader.replica(after).fetchrow(SEES, id) == (True, port(b))

        async with trio.open_nursery() as nursery:
            for after in (lsn, int(lsn), str(lsn), f" {lsn}\n".lower(), Position(lsn)):
                nursery.start_soon(read, after)
            nursery.start_soon(read, str(Position(lsn)))
            await until(lambda: all(member.lag for member in reader.members()[1:]))
            assert len(nursery.child_tasks) == 6
            resume(b)


async def test_a_read_falls_back_or_fails_when_no_replica_arrives(servers):
    primary, a, _ = servers
    await caught_up(*servers)
    await pause(a)
    async with open_cluster(primary, a, max_wait=0.05, fallback=False) as cluster:
        id = await cluster.primary.fetchval(INSERT)
        lsn = await cluster.current_lsn()
        assert await cluster.replica(lsn, fallback=True).fetchrow(SEES, id) == (True, port(primary))
        with pytest.raises(gpool.ConnectError, match=f"has reached {lsn}"):
            await cluster.replica(lsn).fetchrow(SEES, id)


async def test_an_lsn_from_the_future_holds_nobody_and_garbage_is_an_error(servers):
    async with open_cluster(*servers, max_wait=NEVER) as cluster:
        with trio.fail_after(20):
            for after in ("FFFFFFFF/FFFFFFFF", Position(2**64 - 1, 1)):
                assert await cluster.replica(after).fetchval(WHERE) == port(servers[0])
        for garbage in (
            "",
            "None",
            "0%2F16B3748",
            "0/1:2",
            "0/1; --",
            -1,
            2**64,
            1.5,
            True,
            b"0/1",
        ):
            with pytest.raises(gpool.InvalidConfigError, match="current_lsn"):
                cluster.replica(garbage)
        with pytest.raises(gpool.InvalidConfigError, match="write `await"):
            cluster.replica(cluster.current_lsn())


async def test_an_insert_lsn_behind_a_page_header_is_reached(servers):
    primary, a, _ = servers
    insert_lsn = "SELECT pg_current_wal_insert_lsn()::text"

    def fill_a_segment():
        value(primary, INSERT)
        value(primary, "SELECT pg_switch_wal()")
        return LSN(value(primary, insert_lsn)) % 2**24 == 40

    def fill_a_page():
        with psycopg.connect(primary.conninfo, autocommit=True) as conn:
            for size in range(20000):
                emit = "SELECT pg_logical_emit_message(true, '', repeat('x', %s))"
                conn.execute(emit, [size % 7 * 8])
                if LSN(conn.execute(insert_lsn).fetchone()[0]) % 8192 == 24:
                    return True

    async with open_cluster(primary, a, fallback=False, max_wait=10) as cluster:
        for fill in (fill_a_segment, fill_a_page):
            await until(fill)
            raw, lsn = LSN(value(primary, insert_lsn)), await cluster.current_lsn()
            assert lsn % 8192 == 0 or lsn > raw  # The server may have logged something of its own.
            for after in (raw, lsn):
                assert await cluster.replica(after).fetchval(WHERE) == port(a)


async def test_log_that_no_commit_has_flushed_is_reached(servers):
    primary, a, _ = servers
    async with open_cluster(primary, a, fallback=False, max_wait=3) as cluster:
        for _ in range(2):  # The server's own flush, every 15 s, can rescue only one.
            async with cluster.primary.transaction() as tx:
                await tx.execute(INSERT)
                assert await cluster.replica(await cluster.current_lsn()).fetchval(WHERE) == port(a)


async def test_an_asynchronous_commit_is_seen(servers):
    options = {"settings": {"synchronous_commit": "off"}, "fallback": False, "max_wait": 10}
    async with open_cluster(*servers, **options) as cluster:
        for _ in range(3):
            id = await cluster.primary.fetchval(INSERT)
            assert (await cluster.replica(await cluster.current_lsn()).fetchrow(SEES, id))[0]


async def test_a_position_inside_a_transaction_waits_for_its_commit(primary, new_standby, servers):
    names = {"slot_name": "slot", "publication_name": "pub", "create_slot": True}
    run_sql(primary.conninfo, "CREATE PUBLICATION pub FOR TABLE items")
    standby = new_standby(primary)
    # From here on it replays everything up to a commit record, and stops just before that.
    run_sql(standby.conninfo, "ALTER SYSTEM SET recovery_min_apply_delay = '1h'")
    run_sql(standby.conninfo, "SELECT pg_reload_conf()")
    async with (
        gpool.open_subscriber(primary.conninfo, **names) as subscriber,
        subscriber.subscribe() as stream,
        open_cluster(primary, standby, max_lag=None, max_wait=0.05) as cluster,
    ):
        await cluster.primary.execute("INSERT INTO items (id) VALUES (1), (2)")
        event = await anext(stream)
        assert event.position.index == 1
        await until(lambda: value(standby, "SELECT pg_last_wal_replay_lsn() >= %s", str(event.lsn)))
        assert await cluster.replica(event.lsn, fallback=False).fetchrow(SEES, 1) == (
            False,
            port(standby),
        )
        assert await cluster.replica(event.position).fetchrow(SEES, 1) == (True, port(primary))
        for stored in (event.checkpoint, f" {event.checkpoint:200}\n"):
            assert await cluster.replica(stored).fetchrow(SEES, 1) == (True, port(primary))
        with pytest.raises(gpool.InvalidConfigError, match="cut short"):
            cluster.replica(event.checkpoint[:-1])
    async with open_cluster(*servers) as stranger:
        with pytest.raises(gpool.InvalidConfigError, match="another cluster"):
            stranger.replica(event.checkpoint)


async def test_a_streamed_commit_that_the_primary_hides_is_not_read_there(primary):
    names = {"slot_name": "slot", "publication_name": "pub", "create_slot": True}
    run_sql(primary.conninfo, "CREATE PUBLICATION pub FOR TABLE items")
    run_sql(primary.conninfo, "ALTER SYSTEM SET synchronous_standby_names = 'absent'")
    primary.stop()
    primary.start()
    async with (
        gpool.open_subscriber(primary.conninfo, **names) as subscriber,
        subscriber.subscribe() as stream,
        open_cluster(primary, max_wait=0.05) as cluster,
        trio.open_nursery() as nursery,
    ):
        nursery.start_soon(cluster.primary.execute, INSERT)
        event = await anext(stream)
        assert await cluster.primary.fetchrow(SEES, event.after["id"]) == (False, port(primary))
        for after in (event.position, str(event.position), event.checkpoint):
            with pytest.raises(gpool.ConnectError, match="synchronous standby"):
                await cluster.replica(after).fetchval(WHERE)
        assert await cluster.replica(await cluster.current_lsn()).fetchval(WHERE) == port(primary)
        nursery.cancel_scope.cancel()


async def test_a_replica_that_has_lost_its_upstream_is_not_believed(primary, new_standby):
    standby = new_standby(primary)
    async with open_cluster(primary, standby, max_lag=0.3, max_wait=0.05) as cluster:
        follow(standby, None)
        await until(lambda: not run_sql(standby.conninfo, "SELECT FROM pg_stat_wal_receiver"))
        id = await cluster.primary.fetchval(INSERT)
        replica = cluster.replica(await cluster.current_lsn())
        assert await replica.fetchrow(SEES, id) == (True, port(primary))
        await until(lambda: health(cluster) == [True, False])
        follow(standby, primary)
        await until(lambda: health(cluster) == [True, True])
        assert await replica.fetchrow(SEES, id) == (True, port(standby))


async def test_a_replica_that_restarts_further_back_is_not_believed(primary, new_standby):
    standby = new_standby(primary)
    async with open_cluster(primary, standby, max_lag=None, max_wait=0.05) as cluster:
        id = await cluster.primary.fetchval(INSERT)
        replica = cluster.replica(await cluster.current_lsn())
        await caught_up(primary, standby)
        while await replica.fetchrow(SEES, id) != (True, port(standby)):
            pass
        # All of this blocks trio, so the next call is routed by a report from before the crash.
        run_sql(standby.conninfo, "ALTER SYSTEM SET recovery_min_apply_delay = '1h'")
        standby.stop("immediate")
        standby.start()
        assert value(standby, "SELECT count(*) FROM items") == 0
        assert await replica.fetchrow(SEES, id) == (True, port(primary))


@pytest.mark.parametrize("fallback", [False, True], ids=["no fallback", "no primary"])
async def test_no_wait_still_takes_one_fresh_look(servers, fallback):
    primary, a, _ = servers
    listed = [a] if fallback else [primary, a]
    async with open_cluster(*listed, max_wait=0, fallback=fallback) as cluster:
        for _ in range(10):
            id = value(primary, INSERT)
            lsn = value(primary, "SELECT pg_current_wal_flush_lsn()::text")
            await caught_up(primary, a)
            assert await cluster.replica(lsn).fetchrow(SEES, id) == (True, port(a))


async def test_every_way_to_read_is_as_fresh_as_asked(servers):
    primary, a, _ = servers
    await caught_up(*servers)
    async with open_cluster(primary, a, max_wait=0.02, max_lag=None) as cluster:
        before = await cluster.current_lsn()
        await caught_up(*servers)
        await pause(a)
        id = await cluster.primary.fetchval(INSERT)
        lsn, stale = await cluster.current_lsn(), cluster.replica(before)
        assert await stale.after(None).multiplexed.fetchrow(SEES, id) == (False, port(a))
        for replica in (cluster.replica(lsn), stale.after(str(lsn)), stale.after(lsn).after(1)):
            assert await replica.multiplexed.fetchrow(SEES, id) == (True, port(primary))
            async with replica.acquire() as conn:
                assert await conn.fetchrow(SEES, id) == (True, port(primary))
        with pytest.raises(gpool.ConnectError, match="fallback is off"):
            await cluster.replica(fallback=False).after(lsn).multiplexed.fetchrow(SEES, id)
