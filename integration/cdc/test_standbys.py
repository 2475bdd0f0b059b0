"""Failover, and decoding on a standby."""

from contextlib import asynccontextmanager, suppress

import psycopg
import pytest
import trio
from psycopg.conninfo import conninfo_to_dict, make_conninfo

from gpool.cdc import PositionLostError, ServerConfigError, SlotLostError

from ..support.servers import run_sql
from ..support.waiting import until
from .helpers import Source, has_id, ids, span, take, take_until


@pytest.fixture
def pair(new_server, new_standby):
    primary = new_server()
    source = Source(primary.conninfo)
    source.sql("CREATE PUBLICATION pub FOR TABLE items")
    return source, primary, new_standby(primary, primary_slot_name="standby")


def whichever_is_primary(*servers):
    ports = ",".join(conninfo_to_dict(server.conninfo)["port"] for server in servers)
    hosts = {"host": "127.0.0.1,127.0.0.1", "port": ports, "target_session_attrs": "primary"}
    return make_conninfo(servers[0].conninfo, **hosts)


async def promote(source, primary, standby):
    await trio.to_thread.run_sync(primary.stop, "immediate")
    await trio.to_thread.run_sync(standby.promote)
    source.dsn = standby.conninfo


async def replayed(source, standby):
    end = str(source.wal_end())
    caught_up = "SELECT pg_last_wal_replay_lsn() >= %s"
    await until(lambda: run_sql(standby.conninfo, caught_up, end)[0][0])


async def synced(source, standby):
    def is_synced():
        source.sql("SELECT pg_log_standby_snapshot()")
        with suppress(psycopg.OperationalError):
            run_sql(standby.conninfo, "SELECT pg_sync_replication_slots()")
        return run_sql(standby.conninfo, "SELECT 1 FROM pg_replication_slots WHERE NOT temporary")

    await until(is_synced)


@asynccontextmanager
async def nudging(source):
    """Keep writing the record that a new slot on a standby waits for."""

    async def nudge():
        while True:
            source.sql("SELECT pg_log_standby_snapshot()")
            await trio.sleep(0.05)

    async with trio.open_nursery() as nursery:
        nursery.start_soon(nudge)
        yield
        nursery.cancel_scope.cancel()


@pytest.mark.postgres(17)
async def test_a_synced_failover_slot_survives_and_an_ordinary_one_does_not(pair):
    source, primary, standby = pair
    source.sql("ALTER SYSTEM SET synchronized_standby_slots = 'standby'")
    source.sql("SELECT pg_reload_conf()")
    dsn = whichever_is_primary(primary, standby)

    async with source.stream(dsn, failover=True, snapshot=True) as stream:
        await take(stream, 2)
        await until(lambda: source.slot_field("failover"))
        async with source.stream(dsn, slot_name="ordinary", heartbeats=True) as ordinary:
            await synced(source, standby)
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

    source.insert(1)
    await replayed(source, standby)
    async with nudging(source):
        async with source.subscriber(standby.conninfo, **options) as subscriber:
            async with subscriber.subscribe(snapshot=True) as stream:
                source.insert(2)
                assert ids(await take(stream, 4)) == [1, 2]
            assert (await subscriber.slot_status()).wal_status == "reserved"
    assert source.sql("SELECT 1 FROM pg_replication_slots WHERE slot_type = 'logical'") == []


@pytest.mark.postgres(17)
@pytest.mark.parametrize("lossy", [False, True])
async def test_a_checkpoint_crosses_a_promotion_only_if_nothing_was_lost(pair, lossy):
    source, primary, standby = pair
    async with source.stream(failover=True) as stream:
        await synced(source, standby)
        if lossy:
            await trio.to_thread.run_sync(standby.stop)
        source.insert(1, 100)
        stored = (await take(stream, 48))[-1].checkpoint
    if not lossy:
        await replayed(source, standby)
    primary.stop("immediate")
    standby.start()
    await promote(source, primary, standby)
    for number in span(101, 110):  # The new log grows past the stored position.
        source.insert(number, width=1900)
    source.sql("CREATE TABLE longer_log AS SELECT generate_series(1, 5000)")
    if lossy:
        with pytest.raises(PositionLostError, match="history parted"):
            await source.prepare(after=stored, heartbeats=True)
        source.sql("SELECT pg_drop_replication_slot(%s)", source.slot)
        async with source.stream(after=stored, snapshot=True) as stream:
            assert ids(await take(stream, 12)) == span(101, 110)
        return
    async with source.stream(after=stored, heartbeats=True) as stream:
        events = await take_until(stream, has_id(105))
    async with source.stream(after=events[-1].checkpoint) as stream:
        events += await take(stream, 5)
    assert ids(events) == span(49, 110)


async def test_a_transaction_whose_commit_the_new_primary_lacks_is_not_finished(pair):
    source, primary, standby = pair
    moved = False

    async def redirect(params):
        if moved:
            params.update(conninfo_to_dict(standby.conninfo))

    async with source.stream(before_connect=redirect) as stream:
        await replayed(source, standby)
        run_sql(standby.conninfo, "SELECT pg_wal_replay_pause()")
        source.insert(1, 6000, width=1900)  # More than the sockets can hold.
        [first] = await take(stream, 1)
        for setting in [f"lsn = '{first.lsn}'", "inclusive = off", "action = promote"]:
            run_sql(standby.conninfo, f"ALTER SYSTEM SET recovery_target_{setting}")
        standby.stop("immediate")
        standby.start()
        await until(lambda: not run_sql(standby.conninfo, "SELECT pg_is_in_recovery()")[0][0])
        assert run_sql(standby.conninfo, "SELECT count(*) FROM items") == [(0,)]
        moved = True
        primary.stop("immediate")
        with pytest.raises(PositionLostError, match="history parted"):
            await take_until(stream, lambda event: event.ends_transaction)


@pytest.mark.postgres(17)
async def test_a_synced_slot_that_is_reached_before_its_promotion_is_waited_for(pair):
    source, primary, standby = pair
    attempts = []

    async def redirect(params):
        if attempts:
            params.update(conninfo_to_dict(standby.conninfo))
            attempts.append(params.get("replication"))

    source.sql("ALTER SYSTEM SET synchronized_standby_slots = 'standby'")
    source.sql("SELECT pg_reload_conf()")
    async with source.stream(failover=True, before_connect=redirect) as stream:
        await synced(source, standby)
        attempts.append(None)
        primary.stop("immediate")
        await until(lambda: attempts.count("database") >= 3)
        await promote(source, primary, standby)
        source.insert(1)
        assert ids(await take(stream, 1)) == [1]


@pytest.mark.postgres(16)
async def test_a_stream_on_a_standby_carries_on_through_its_promotion(pair):
    source, primary, standby = pair
    await replayed(source, standby)
    async with nudging(source):
        await source.prepare(dsn=standby.conninfo)
    async with source.stream(standby.conninfo) as stream:
        await promote(source, primary, standby)
        source.insert(1)
        [first] = await take(stream, 1)
        source.terminate_senders()
        source.insert(2, 3)
        [second] = await take(stream, 1)
    assert ids([first, second]) == [1, 2]
    await trio.to_thread.run_sync(standby.stop)
    standby.start()
    async with source.stream(after=second.checkpoint) as stream:
        assert ids(await take(stream, 1)) == [3]


@pytest.mark.postgres(16)
async def test_a_stream_waits_for_a_crashed_standby_to_replay_what_it_had(pair):
    source, _, standby = pair
    attempts = []

    async def count(params):
        attempts.append(params.get("replication"))

    def delay_replay(setting):
        run_sql(standby.conninfo, f"ALTER SYSTEM SET recovery_min_apply_delay = '{setting}'")

    await replayed(source, standby)
    async with nudging(source):
        await source.prepare(dsn=standby.conninfo)
    async with source.stream(standby.conninfo, before_connect=count) as stream:
        source.insert(1)
        source.insert(2)
        assert ids(await take(stream, 2)) == [1, 2]
        delay_replay("1h")  # This takes effect at the next start.
        standby.stop("immediate")
        standby.start()
        assert run_sql(standby.conninfo, "SELECT count(*) FROM items") == [(0,)]
        attempts.clear()
        await until(lambda: attempts.count("database") >= 3)
        delay_replay("0")
        run_sql(standby.conninfo, "SELECT pg_reload_conf()")
        source.insert(3)
        assert ids(await take(stream, 1)) == [3]
