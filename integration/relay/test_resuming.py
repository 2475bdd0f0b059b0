"""Starting, stopping and being replaced, on either broker."""

import os
import threading

import pytest
import trio

from gpool.cdc import PositionLostError
from gpool.relay import FencedError, RecordTooLargeError, _run

from ..support.waiting import until
from .brokers import JetStream, Kafka
from .helpers import ITEMS, die_after, inserted, relay, relaying, rows_of
from .own_sink import OwnSink


async def test_a_relay_that_dies_after_each_record_repeats_none(source, broker):
    async with relaying(source, broker):
        source.insert(1, 2)
    source.sql("UPDATE items SET id = 3 WHERE id = 1; DELETE FROM items WHERE id = 2")
    source.sql("DELETE FROM items")
    for _ in range(7):
        await die_after(source, broker, 1)
    async with relaying(source, broker):
        pass
    records = await broker.records(ITEMS)
    for id in (1, 2, 3):
        assert [r.op for r in records if r.key == {"id": id}] == ["c", "d", "tombstone"]


async def test_a_load_that_is_cut_short_starts_over(source, broker):
    source.insert(1, 20)
    await die_after(source, broker, 11)
    assert len(rows_of(await broker.records(ITEMS))) == 10
    source.sql("DELETE FROM items WHERE id <= 15")
    async with relaying(source, broker):
        pass
    assert rows_of(await broker.records(ITEMS)).keys() == {16, 17, 18, 19, 20}


async def test_a_slot_that_appears_during_a_second_load_is_not_trusted(source, broker):
    source.insert(1, 20)
    async with relaying(source, broker):
        pass
    # A relay that was frozen at the end of its load makes the slot just as late as this.
    source.sql("SELECT pg_copy_logical_replication_slot(%s, %s)", source.slot, source.slot + "_")
    source.sql("SELECT pg_drop_replication_slot(%s)", source.slot)
    await die_after(source, broker, 11)
    source.sql("SELECT pg_copy_logical_replication_slot(%s, %s)", source.slot + "_", source.slot)
    with pytest.raises(PositionLostError, match="no checkpoint"), trio.fail_after(20):
        await relay(source, broker)


async def test_without_a_load_it_starts_at_a_new_slot(source, broker):
    source.insert(1, 2)
    async with relaying(source, broker, snapshot=False, subscriber={"create_slot": True}):
        source.insert(3, 3)
    assert [(record.op, record.key) for record in await broker.records()] == [("c", {"id": 3})]


async def test_a_slot_without_a_checkpoint_is_taken_only_when_asked(source, broker):
    async with source.subscriber() as subscriber:
        await subscriber.create_slot(source.slot)
    source.insert(1, 2)
    for snapshot in (True, False):
        with pytest.raises(PositionLostError, match="from_slot=True"):
            await relay(source, broker, snapshot=snapshot)
    async with relaying(source, broker, from_slot=True):
        pass
    assert sorted(inserted(await broker.records())) == [1, 2]


async def test_a_slot_that_has_passed_the_checkpoint_is_an_error(source, broker):
    async with relaying(source, broker):
        pass
    source.insert(1, 2)
    source.sql("SELECT pg_replication_slot_advance(%s, pg_current_wal_lsn())", source.slot)
    with pytest.raises(PositionLostError, match="has moved on"):
        await relay(source, broker, from_slot=True)


async def test_an_idle_relay_lets_the_slot_advance_and_leaves_no_thread(source, broker):
    async with relaying(source, broker):
        await source.caught_up()  # This writes to the log, but to no table.
    assert {record.op for record in await broker.records()} == {"t"}
    assert "gpool relay" not in [thread.name for thread in threading.enumerate()]


async def test_a_second_relay_replaces_the_first(source, broker, monkeypatch):
    if isinstance(broker, Kafka) and "GPOOL_TEST_KAFKA" not in os.environ:
        pytest.skip("the mock fences nobody: set GPOOL_TEST_KAFKA to a real broker")
    monkeypatch.setattr(_run, "_IDLE_PERIOD", 0.2)

    async def first():
        with pytest.raises(FencedError, match="another relay has taken over"):
            await relay(source, broker)

    async with trio.open_nursery() as nursery:
        nursery.start_soon(first)
        await source.caught_up()
        source.insert(1, 20_000)
        await broker.until(inserted)
        async with relaying(source, broker):
            await until(lambda: not nursery.child_tasks)
            source.insert(20_001, 20_010)
    assert sorted(inserted(await broker.records())) == list(range(1, 20_011))


async def test_a_record_that_is_too_large_is_named_and_not_skipped(source, broker):
    async with relaying(source, broker):
        pass
    source.sql("INSERT INTO items VALUES (7, repeat('x', 1100000))")
    after = source.wal_end()
    source.insert(8, 8)
    for _ in range(2):
        with pytest.raises(RecordTooLargeError, match=r'public\.items with key \{"id":7\}.*Raise'):
            await relay(source, broker)
    assert not source.has_confirmed(after) and not inserted(await broker.records())

    if isinstance(broker, JetStream):
        broker.server.stop()
        broker.server.config = "max_payload: 2MB"
        broker.server.start()
        options = {}
    elif isinstance(broker, OwnSink):
        options = {"max_size": 2_000_000}
    else:  # A real broker has a limit of its own, which applies after compression.
        options = {"message.max.bytes": 2_000_000, "compression.type": "gzip"}
    async with relaying(source, broker, sink=options):
        pass
    assert sorted(inserted(await broker.records())) == [7, 8]
