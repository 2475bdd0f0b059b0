"""Lost links, restarts and stalls: no gap, no repeat, and no harm to the server."""

import socket

import psycopg
import pytest
import trio
from psycopg.conninfo import conninfo_to_dict, make_conninfo
from trio.testing import wait_all_tasks_blocked

import gpool
from gpool.cdc import Op, PositionLostError, SlotInUseError

from ..support.servers import temporary_database
from ..support.waiting import until
from .helpers import Replica, Source, has_id, ids, is_load_end, span, take, take_until

in_thread = trio.to_thread.run_sync


@pytest.mark.parametrize("fault", ["terminate", "cut"])
async def test_a_link_lost_mid_transaction_is_replaced(source, proxy, fault):
    async with source.stream(proxy.dsn) as stream:
        source.insert(1, 6000, width=1900)  # More than the sockets can hold.
        events = await take(stream, 100)
        source.terminate_senders() if fault == "terminate" else proxy.cut()
        source.insert(6001)
        events += await take_until(stream, has_id(6001))
        assert stream.statistics().reconnects == 1
    assert ids(events) == span(1, 6001)
    assert [event.position.index for event in events] == [*span(1, 5999), 0, 0]


async def test_an_event_can_be_acked_across_a_reconnect(source):
    async with source.stream(manual_ack=True) as stream:
        source.insert(1)
        first = await anext(stream)
        source.terminate_senders()
        source.insert(2)
        assert ids(await take(stream, 1)) == [2]
        assert source.confirmed() < first.lsn
        stream.ack(first)
        await until(lambda: source.confirmed() > first.lsn)


async def test_a_restart_and_a_crash_repeat_nothing_though_the_slot_goes_back(new_server):
    server = new_server()
    source = Source(server.conninfo)
    async with source.stream() as stream:
        for number, mode in enumerate(["immediate", "fast"]):
            source.insert(number)
            [event] = await take(stream, 1)
            assert ids([event]) == [number]
            await until(lambda event=event: source.confirmed() >= event.lsn)
            await in_thread(server.stop, mode)
            server.start()
            if mode == "immediate":
                assert source.confirmed() < event.lsn
        source.insert(2)
        assert ids(await take(stream, 1)) == [2]


async def test_a_silent_link_is_replaced_and_an_idle_one_is_not(source, proxy):
    source.set("wal_sender_timeout = '1s'")
    async with source.stream(proxy.dsn, standby_interval=None) as stream:
        with trio.move_on_after(3):
            raise AssertionError(await anext(stream))
        assert stream.statistics().reconnects == 0
        proxy.freeze()
        source.insert(1)
        assert ids(await take(stream, 1)) == [1]
        assert stream.statistics().reconnects == 1


@pytest.mark.parametrize("fault", ["freeze", "cut"])
async def test_a_link_is_replaced_under_a_loop_that_waits_on_it(source, proxy, nursery, fault):
    source.set("wal_sender_timeout = '1s'")

    async def break_the_link():
        await wait_all_tasks_blocked()
        getattr(proxy, fault)()
        source.insert(1)

    async with source.stream(proxy.dsn) as stream:
        nursery.start_soon(break_the_link)
        assert ids(await take(stream, 1)) == [1]
        assert stream.statistics().reconnects == 1


@pytest.mark.parametrize("step", [b"pg_publication", b"pg_replication_slots", b"START_REPL"])
async def test_a_link_that_goes_silent_while_reconnecting_is_replaced(source, proxy, step):
    source.set("wal_sender_timeout = '500ms'")
    async with source.stream(proxy.dsn) as stream:
        proxy.freeze_on = step
        proxy.cut()
        source.insert(1)
        assert ids(await take(stream, 1)) == [1]
        assert proxy.freeze_on is None


async def test_a_reconnect_waits_for_a_free_sender(new_server):
    source, rival, attempts = Source(new_server(max_wal_senders=1).conninfo), [], []

    async def take_the_sender_first(params):
        attempts.append(params)
        if rival == [None]:
            await until(lambda: not source.sql("SELECT FROM pg_stat_replication"))
            rival[0] = psycopg.connect(source.dsn, replication="database")

    async with source.stream(before_connect=take_the_sender_first) as stream:
        attempts.clear()
        rival.append(None)
        source.terminate_senders()
        await until(lambda: len(attempts) >= 3)
        assert stream.statistics().reconnects == 0
        rival[0].close()
        source.insert(1)
        assert ids(await take(stream, 1)) == [1]


async def test_a_stalled_consumer_keeps_its_link_and_its_memory(source):
    source.set("wal_sender_timeout = '1s'")
    async with source.stream(standby_interval=10, buffer=8) as stream:
        pid = source.slot_field("active_pid")
        source.insert(1, 6000, width=1900)
        await trio.sleep(3.2)
        assert source.slot_field("active_pid") == pid
        assert stream.statistics().buffered_events == 8
        assert ids(await take(stream, 6000)) == span(1, 6000)
        assert stream.statistics().reconnects == 0


async def test_no_consumer_holds_up_a_shutdown(new_server):
    server = new_server(wal_sender_timeout="10min")
    source = Source(server.conninfo)

    async def restart():
        await in_thread(server.stop, "fast")
        server.start()

    async with source.stream(manual_ack=True) as stream:
        source.insert(1)
        events = [await anext(stream)]
        await restart()  # With a consumer that reads and does not ack.
        source.insert(2, 10_000, width=1900)
        await until(lambda: stream.statistics().buffered_events >= 256)
        await restart()  # With one that does not read.
        events += await take(stream, 9999)
        assert ids(events) == span(1, 10_000)
    async with source.stream() as stream:
        assert ids(await take(stream, 1)) == [1]


@pytest.mark.parametrize("timeout", [0, 0.3])
async def test_a_long_outage_is_raised_after_the_events_already_read(source, proxy, timeout):
    async with source.stream(proxy.dsn, reconnect_timeout=timeout) as stream:
        source.insert(1, 3)
        await until(lambda: stream.statistics().buffered_events == 3)
        proxy.refuse = True
        proxy.cut()
        seen = []
        with pytest.raises(gpool.ConnectError, match="reconnect_timeout"):
            async for event in stream:
                seen.append(event)
        assert ids(seen) == [1, 2, 3]
        with pytest.raises(gpool.ConnectError):
            await anext(stream)


async def test_a_dead_host_is_reported_on_entering():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        dsn = f"host=127.0.0.1 port={listener.getsockname()[1]} password=hunter2"
        options = {"slot_name": "s", "publication_name": "p", "connect_timeout": 0.1}
        with pytest.raises(gpool.ConnectError, match="connect_timeout") as caught:
            async with gpool.open_subscriber(dsn, **options):
                pass
    assert "hunter2" not in str(caught.value)


async def test_a_reconnect_to_another_cluster_is_refused(source, new_server):
    other, moved = new_server(), False

    async def redirect(params):
        if moved:
            params.update(conninfo_to_dict(other.conninfo))

    async with source.stream(before_connect=redirect) as stream:
        moved = True
        source.terminate_senders()
        with pytest.raises(PositionLostError, match="another cluster"):
            await anext(stream)


async def test_a_slot_that_someone_else_moved_on_is_refused(source, proxy):
    async with source.stream(proxy.dsn) as stream:
        proxy.refuse = True
        proxy.cut()
        await until(lambda: not source.slot_field("active"))
        source.insert(1)
        source.sql("SELECT pg_replication_slot_advance(%s, pg_current_wal_lsn())", source.slot)
        proxy.refuse = False
        with pytest.raises(PositionLostError, match="moved on"):
            await anext(stream)


async def test_a_second_consumer_waits_and_then_takes_over(source):
    attempts = []

    async def count(params):
        attempts.append(params.get("replication"))

    async def second():
        async with source.stream(before_connect=count) as stream:
            assert ids(await take(stream, 1)) == [2]

    async with trio.open_nursery() as nursery, source.stream() as first:
        with pytest.raises(SlotInUseError) as caught:
            await source.prepare(reconnect_timeout=0.1)
        assert caught.value.pid == source.slot_field("active_pid")
        assert str(caught.value.pid) in str(caught.value)
        nursery.start_soon(second)
        source.insert(1)
        source.insert(2)
        await take(first, 1)
        await until(lambda: attempts.count("database") >= 2)


async def test_the_slot_follows_writes_that_it_does_not_publish(source, cluster):
    async with source.stream() as stream:
        source.sql("CREATE TABLE unpublished AS SELECT 1")
        end = source.wal_end()
        await until(lambda: source.confirmed() >= end)
        with temporary_database(cluster) as other:
            end = Source(other).wal_end()
            await until(lambda: source.confirmed() >= end)
        assert stream.position.lsn >= end
        assert stream.statistics().delivered_events == 0


async def test_with_heartbeats_the_slot_never_passes_what_is_done(source):
    async with source.stream(heartbeats=True) as stream:
        [first] = await take(stream, 1)
        assert (first.op, first.ends_transaction) == (Op.HEARTBEAT, True)
        source.sql("CREATE TABLE unpublished AS SELECT 1")
        second = await anext(stream)
        assert (second.op, second.after, second.key) == (Op.HEARTBEAT, None, None)
        assert source.confirmed() == first.lsn < second.lsn
        stream.ack(second)
        await until(lambda: source.confirmed() == second.lsn)
    with pytest.raises(PositionLostError, match="moved on"):
        await source.prepare(heartbeats=True, after=first.position)
    async with source.stream(heartbeats=True, after=second.position, standby_interval=60) as stream:
        source.insert(1)
        assert ids(await take(stream, 1)) == [1]


async def test_storing_heartbeats_in_the_same_cluster_does_not_feed_back(source):
    source.sql("CREATE TABLE progress (position text)")
    start = trio.current_time()
    async with source.stream(heartbeats=True) as stream:
        for _ in range(6):
            source.sql("INSERT INTO progress VALUES (%s)", str((await anext(stream)).position))
    assert trio.current_time() - start >= 5 * 0.1


@pytest.mark.parametrize("requested", [False, True])
async def test_a_stalled_load_holds_up_no_shutdown_and_starts_over(new_server, requested):
    server = new_server(wal_sender_timeout="10min")
    source, replica = Source(server.conninfo), Replica()
    source.insert(1, 10_000, width=1900)
    async with source.stream(snapshot=not requested) as stream:
        if requested:
            stream.request_snapshot("items")
        await until(lambda: stream.statistics().buffered_events >= 256)
        await in_thread(server.stop, "fast")
        server.start()
        source.sql("DELETE FROM items WHERE id > 10")
        replica.apply(await take_until(stream, is_load_end))
    replica.check(source)
    assert source.slots() == [source.slot]


async def test_a_reconnect_that_the_server_refuses_is_tried_again_with_the_hook(source, role):
    source.sql("CREATE PUBLICATION pub FOR TABLE items")
    attempts = []

    async def count(params):
        attempts.append(params)

    dsn = make_conninfo(source.dsn, user=role, password="secret")
    async with source.stream(dsn, before_connect=count) as stream:
        source.sql(f"ALTER ROLE {role} NOLOGIN")
        attempts.clear()
        source.terminate_senders()
        await until(lambda: len(attempts) >= 3)
        assert stream.statistics().reconnects == 0
        source.sql(f"ALTER ROLE {role} LOGIN")
        source.insert(1)
        assert ids(await take(stream, 1)) == [1]


async def test_every_link_has_tcp_keepalives_unless_the_user_says_otherwise(source):
    links = []

    async def note(params):
        links.append((params["keepalives_idle"], params["keepalives_count"]))

    dsn = make_conninfo(source.dsn, keepalives_count=9)
    async with source.stream(dsn, snapshot=True, before_connect=note) as stream:
        stream.request_snapshot("items")
        await take(stream, 4)
    assert len(links) >= 3 and set(links) == {("30", "9")}


@pytest.mark.parametrize("requested", [False, True])
async def test_a_load_whose_link_goes_silent_starts_over(source, proxy, requested):
    source.set("wal_sender_timeout = '500ms'")
    source.insert(1, 10_000, width=1900)
    replica = Replica()
    async with source.stream(proxy.dsn, snapshot=not requested) as stream:
        if requested:
            stream.request_snapshot("items")
        replica.apply(await take(stream, 2))
        proxy.freeze()
        source.sql("DELETE FROM items WHERE id > 10")
        replica.apply(await take_until(stream, is_load_end))
    replica.check(source)
    await until(lambda: source.slots() == [source.slot])


@pytest.mark.postgres(15)
async def test_a_load_that_is_silent_because_it_scans_is_left_alone(source):
    # A filter that is slow, and passes no row.
    slow = "md5(repeat(name, 2000000)) = ''"
    source.sql(f"CREATE PUBLICATION pub FOR TABLE items WHERE ({slow}) WITH (publish = 'insert')")
    source.insert(1, 60, width=10)
    source.set("wal_sender_timeout = '600ms'")  # Catalog queries must fit in it on a busy machine.
    async with source.stream(snapshot=True, patience=90) as stream:
        assert [event.op for event in await take(stream, 2)] == [Op.SNAPSHOT, Op.SNAPSHOT_END]
        assert stream.statistics().reconnects == 0
