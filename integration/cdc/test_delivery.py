"""No change is lost, wherever a consumer stops."""

import sys
import time
from itertools import pairwise

import psycopg
import pytest
import trio

from gpool.cdc import AlreadySubscribedError, Position, SubscriberClosedError

from ..support.waiting import until
from .helpers import has_id, ids, span, take, take_until


def write_awkward_history(source):
    """Return the ids in commit order, which is not the order of their rows in the log."""
    with psycopg.connect(source.dsn) as early, psycopg.connect(source.dsn) as late:
        late.execute("INSERT INTO items VALUES (3), (4)")
        early.execute("INSERT INTO items VALUES (1)")
        late.execute("SELECT pg_logical_emit_message(true, 'p', 'counted, not delivered')")
        late.execute("INSERT INTO items VALUES (5)")
        early.execute("INSERT INTO items VALUES (2)")
        early.commit()
        late.commit()
        with early.cursor().copy("COPY items (id) FROM STDIN") as copy:
            copy.write("6\n7\n8\n")
        early.commit()
    source.sql("INSERT INTO items VALUES (9, repeat('a', 90000)), (10, '')")
    source.insert(11)
    return span(1, 11)


def copy_slot(source, name):
    source.sql("SELECT pg_copy_logical_replication_slot(%s, %s)", source.slot, name)


async def test_a_resume_after_any_event_is_exact(source):
    await source.prepare()
    expected = write_awkward_history(source)
    async with source.stream(manual_ack=True) as stream:
        events = [await anext(stream) for _ in expected]
    assert ids(events) == expected
    assert all(a.position < b.position for a, b in pairwise(events))
    assert all(str(a.position) < str(b.position) for a, b in pairwise(events))
    assert ids(e for e in events if e.ends_transaction) == [2, 5, 8, 10, 11]
    assert [event.position.index for event in events[2:5]] == [1, 2, 0]
    for done, event in enumerate(events[:-1], 1):
        copy_slot(source, name := f"{source.slot}_copy")
        async with source.stream(slot_name=name, after=str(event.position)) as stream:
            rest = await take_until(stream, has_id(11))
        assert [(e.position, e.after) for e in rest] == [
            (e.position, e.after) for e in events[done:]
        ]
        source.sql("SELECT pg_drop_replication_slot(%s)", name)


async def test_a_resume_from_the_slot_repeats_at_most_a_transactions_start(source):
    await source.prepare()
    expected = write_awkward_history(source)
    first_of_transaction = [1, 1, 3, 3, 3, 6, 6, 6, 9, 9, 11]
    for undone in expected:
        async with source.stream() as stream:
            seen = []
            async for event in stream:
                seen += ids([event])
                if seen[-1] == undone:
                    break
        assert seen == span(first_of_transaction[max(0, undone - 2)], undone)


@pytest.mark.parametrize("form", [int, str])
async def test_start_lsn_may_repeat_part_of_a_transaction(source, form):
    await source.prepare()
    source.insert(1)
    source.insert(2, 4)
    async with source.stream(manual_ack=True) as stream:
        events = [await anext(stream) for _ in range(4)]
    async with source.stream(start_lsn=form(events[2].lsn)) as stream:
        assert ids(await take(stream, 3)) == [2, 3, 4]


async def test_a_position_behind_the_slot_starts_at_the_slot(source):
    async with source.stream() as stream:
        source.insert(1, 3)
        first, *_ = await take(stream, 3)
    source.insert(4)
    async with source.stream(after=first.position) as stream:
        assert ids(await take(stream, 1)) == [4]


@pytest.mark.parametrize("way_out", ["break", "raise", "cancel"])
async def test_leaving_confirms_what_is_done_and_no_more(source, way_out):
    with trio.CancelScope() as scope:
        try:
            async with source.stream(standby_interval=60) as stream:
                for number in (1, 2, 3):
                    source.insert(number)
                async for event in stream:
                    if ids([event]) == [2]:
                        if way_out == "break":
                            break
                        if way_out == "raise":
                            raise KeyError
                        scope.cancel()
                        await trio.lowlevel.checkpoint()
        except KeyError:
            assert way_out == "raise"
    assert source.slot_field("active") is False
    async with source.stream() as stream:
        assert ids(await take(stream, 2)) == [2, 3]


async def test_leaving_deep_in_a_large_transaction_still_confirms(source):
    async with source.stream(standby_interval=60) as stream:
        source.insert(1)
        source.insert(2, 30_000, width=500)
        first, _ = await take(stream, 2)
    assert source.confirmed() >= first.lsn
    assert source.slot_field("active") is False


async def test_leaving_with_a_dead_link_still_confirms(source, proxy):
    async with source.stream(proxy.dsn, standby_interval=60) as stream:
        source.insert(1)
        event = await anext(stream)
        proxy.cut()
        stream.ack(event)
    assert source.confirmed() >= event.lsn


CONSUMER = """
import os, sys, trio, gpool

async def main(dsn, slot, fatal):
    options = dict(slot_name=slot, publication_name="pub", standby_interval=0.002)
    async with gpool.open_subscriber(dsn, **options) as subscriber, subscriber.subscribe() as s:
        async for event in s:
            await trio.sleep(0.005)
            if event.after["id"] == fatal:
                os.kill(os.getpid(), 9)
            print(event.after["id"], flush=True)

trio.run(main, *sys.argv[1:])
"""


async def test_after_a_kill_the_next_run_has_all_that_was_not_done(source):
    await source.prepare()
    for first in range(1, 31, 3):
        source.insert(first, first + 2)
    done = set()
    for fatal in (8, 18):
        command = [sys.executable, "-c", CONSUMER, source.dsn, source.slot, str(fatal)]
        run = await trio.run_process(command, capture_stdout=True, check=False)
        done |= set(map(int, run.stdout.split()))
        assert (run.returncode, done) == (-9, set(range(1, fatal)))
    async with source.stream() as stream:
        rest = ids(await take_until(stream, has_id(30)))
    assert 1 < rest[0] <= 18
    assert rest == span(rest[0], 30)


async def test_the_slot_stops_before_the_one_event_that_is_never_acked(source):
    events = {}

    async def work(stream):
        async for event in stream:
            [number] = ids([event])
            assert events.setdefault(number, event) is event
            await trio.sleep(number * 7 % 10 / 1000)
            if number != 41:
                stream.ack(event)
            if len(events) == 100:
                stream.stop()

    async with source.stream(manual_ack=True) as stream:
        for first in range(1, 101, 5):
            source.insert(first, first + 4)
        async with trio.open_nursery() as nursery:
            for _ in range(20):
                nursery.start_soon(work, stream)
        assert events[40].position <= stream.position < events[41].position
        await until(lambda: source.confirmed() >= events[40].lsn)
    async with source.stream() as stream:
        assert ids(await take(stream, 60)) == span(41, 100)


async def test_batches_and_transactions_are_done_when_the_outer_loop_comes_back(source):
    async with source.stream(buffer=4) as stream:
        source.insert(1, 10)
        source.insert(11, 20)
        async for batch in stream.batches(max_size=10, max_wait=None):
            if ids(batch) == span(11, 20):
                break
    async with source.stream(buffer=4) as stream:
        source.insert(21, 30)
        seen = []
        async for transaction in stream.transactions():
            seen.append(ids([event async for event in transaction]))
            if len(seen) == 2:
                break
        assert seen == [span(11, 20), span(21, 30)]
    async with source.stream() as stream:
        assert ids(await take(stream, 10)) == span(21, 30)


async def test_stop_ends_the_loop_at_a_boundary_with_all_of_it_confirmed(source):
    async with source.stream() as stream:
        source.insert(1, 3)
        source.insert(4)
        seen = []
        async for event in stream:
            seen.append(event)
            stream.stop()
    assert ids(seen) == [1, 2, 3]
    async with source.stream() as stream:
        assert ids(await take(stream, 1)) == [4]


async def test_statistics_show_the_backlog(source):
    async with source.stream(buffer=10) as stream:
        source.insert(1, 50)
        await until(lambda: stream.statistics().buffered_events == 10)
        assert stream.statistics().lag > 0
        last = (await take(stream, 50))[-1]
        await until(lambda: stream.statistics().confirmed_lsn >= last.lsn)
        now = stream.statistics()
    assert (now.buffered_events, now.delivered_events, now.reconnects, now.lag) == (0, 50, 0, 0)
    assert now.received_lsn >= now.confirmed_lsn


async def test_reading_ahead_goes_on_while_the_loop_is_in_its_body(source):
    async with source.stream() as stream:
        source.insert(1)
        async for _ in stream:
            source.insert(2, 6)
            await until(lambda: stream.statistics().buffered_events == 5)
            break
        assert ids(await take(stream, 6)) == span(1, 6)


async def test_a_flood_that_holds_no_event_leaves_other_tasks_their_turns(source):
    async with source.stream() as stream:
        source.sql(
            "SELECT count(pg_logical_emit_message(false, 'unwanted', repeat('x', 2000))) "
            "FROM generate_series(1, 5000)"
        )
        source.insert(1)
        turns = [stream.statistics().received_lsn]
        while not stream.statistics().buffered_events:
            time.sleep(0.005)  # Blocks trio, so that the server keeps the socket full.
            await trio.lowlevel.checkpoint()
            turns.append(stream.statistics().received_lsn)
    read = [after - before for before, after in pairwise(turns)]
    assert sum(read) > 10**7 and sorted(read)[-3] < 10**6


async def test_one_stream_at_a_time_and_none_after_closing(source):
    async with source.subscriber() as subscriber:
        async with subscriber.subscribe(after=Position(0, 0)) as stream:
            with pytest.raises(AlreadySubscribedError):
                async with subscriber.subscribe():
                    pass
            await stream.aclose()
            await stream.aclose()
            with pytest.raises(SubscriberClosedError):
                await anext(stream)
        async with subscriber.subscribe() as stream, trio.open_nursery() as nursery:
            nursery.start_soon(subscriber.aclose)
            with pytest.raises(trio.ClosedResourceError):
                await anext(stream)
    await subscriber.aclose()
    assert source.slot_field("active") is False
    with pytest.raises(SubscriberClosedError):
        subscriber.subscribe()
    with pytest.raises(SubscriberClosedError):
        await subscriber.add_tables("items")


async def test_cancelling_a_subscribe_that_waits_for_a_writer_leaves_no_slot(source):
    waiting = "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND "
    waiting += "wait_event = 'transactionid'"
    with psycopg.connect(source.dsn) as writer:
        async with source.subscriber() as subscriber, trio.open_nursery() as nursery:
            writer.execute("INSERT INTO items VALUES (1)")

            async def subscribe():
                async with subscriber.subscribe():
                    raise AssertionError("the slot did not wait for the open transaction")

            nursery.start_soon(subscribe)
            await until(lambda: source.value(waiting))
            nursery.cancel_scope.cancel()
        await until(lambda: not source.slots())
