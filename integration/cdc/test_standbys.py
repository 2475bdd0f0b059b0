"""Failover, and decoding on a standby."""

from contextlib import suppress

import psycopg
import pytest
import trio
from psycopg.conninfo import conninfo_to_dict, make_conninfo

from gpool.cdc import PositionLostError, ServerConfigError, SlotLostError

from ..support.servers import make_standby, run_sql
from ..support.waiting import until
from .helpers import Source, ids, take


@pytest.fixture
def pair(new_server):
    primary = new_server(hot_standby_feedback="on", wal_receiver_status_interval=1)
    source = Source(primary.conninfo)
    source.sql("CREATE PUBLICATION pub FOR TABLE items")
    return source, primary, make_standby(new_server(), primary, "--create-slot", "--slot=standby")


def whichever_is_primary(*servers):
    ports = ",".join(conninfo_to_dict(server.conninfo)["port"] for server in servers)
    hosts = {"host": "127.0.0.1,127.0.0.1", "port": ports, "target_session_attrs": "primary"}
    return make_conninfo(servers[0].conninfo, **hosts)


async def promote(source, primary, standby):
    await trio.to_thread.run_sync(primary.stop, "immediate")
    run_sql(standby.conninfo, "SELECT pg_promote()")
    source.dsn = standby.conninfo


async def replayed(source, standby):
    end = str(source.wal_end())
    caught_up = "SELECT pg_last_wal_replay_lsn() >= %s"
    await until(lambda: run_sql(standby.conninfo, caught_up, end)[0][0])


@pytest.mark.postgres(17)
async def test_a_synced_failover_slot_survives_and_an_ordinary_one_does_not(pair):
    source, primary, standby = pair
    source.sql("ALTER SYSTEM SET synchronized_standby_slots = 'standby'")
    source.sql("SELECT pg_reload_conf()")
    dsn = whichever_is_primary(primary, standby)

    def synced():
        source.sql("SELECT pg_log_standby_snapshot()")
        with suppress(psycopg.OperationalError):
            run_sql(standby.conninfo, "SELECT pg_sync_replication_slots()")
        return run_sql(standby.conninfo, "SELECT 1 FROM pg_replication_slots WHERE NOT temporary")

    async with source.stream(dsn, failover=True, snapshot=True) as stream:
        await take(stream, 2)
        await until(lambda: source.slot_field("failover"))
        async with source.stream(dsn, slot_name="ordinary", heartbeats=True) as ordinary:
            await until(synced)
            source.insert(1)
            assert ids(await take(stream, 1)) == [1]
            source.insert(2)
            await replayed(source, standby)
            await promote(source, primary, standby)
            source.insert(3)
            assert ids(await take(stream, 2)) == [2, 3]
            with pytest.raises(SlotLostError):
                async for _ in ordinary:
                    pass


async def test_a_promoted_standby_that_missed_changes_is_refused(pair):
    source, primary, standby = pair
    moved = False

    async def redirect(params):
        if moved:
            params.update(conninfo_to_dict(standby.conninfo))

    async with source.stream(before_connect=redirect) as stream:
        await replayed(source, standby)
        run_sql(standby.conninfo, "SELECT pg_promote()")
        source.insert(1)
        await take(stream, 1)
        run_sql(standby.conninfo, "CREATE TABLE longer_log AS SELECT generate_series(1, 50000)")
        moved = True
        primary.stop("immediate")
        with pytest.raises(PositionLostError, match="history parted"):
            await anext(stream)


async def test_decoding_on_a_standby_needs_16(pair, server_version):
    source, primary, standby = pair
    options = {"control_conninfo": primary.conninfo}
    if server_version < 16:
        with pytest.raises(ServerConfigError, match="16"):
            await source.prepare(dsn=standby.conninfo, **options)
        return

    async def nudge():  # A slot on a standby waits for one of these.
        while True:
            source.sql("SELECT pg_log_standby_snapshot()")
            await trio.sleep(0.05)

    source.insert(1)
    await replayed(source, standby)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(nudge)
        async with source.subscriber(standby.conninfo, **options) as subscriber:
            async with subscriber.subscribe(snapshot=True) as stream:
                source.insert(2)
                assert ids(await take(stream, 4)) == [1, 2]
            assert (await subscriber.slot_status()).wal_status == "reserved"
        nursery.cancel_scope.cancel()
    assert source.sql("SELECT 1 FROM pg_replication_slots WHERE slot_type = 'logical'") == []
