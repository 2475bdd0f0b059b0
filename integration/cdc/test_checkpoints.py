"""Checkpoints resume at the very next event, and only where they came from."""

import pickle

import pytest

from gpool.cdc import CheckpointStream, Op, PositionLostError

from ..support.servers import temporary_database
from ..support.waiting import until
from .helpers import Replica, Source, ids, is_load_end, span, take, take_until


async def test_every_checkpoint_resumes_at_the_next_event(source):
    await source.prepare()
    source.insert(1, 3)
    source.insert(4)
    stored = None
    for number in span(1, 4):
        async with source.stream(after=stored) as stream:
            assert isinstance(stream, CheckpointStream)
            event = await anext(stream)
            assert ids([event]) == [number]
            assert stored in (None, stream.checkpoint)
            stored = pickle.loads(pickle.dumps(event)).checkpoint
            assert stored == event.checkpoint and stored.isascii() and len(stored) <= 200


async def test_the_streams_checkpoint_waits_for_the_oldest_undone_event(source):
    async with source.stream(manual_ack=True) as stream:
        source.insert(1, 3)
        first, _, third = [await anext(stream) for _ in range(3)]
        stream.ack(first)
        stream.ack(third)
        assert stream.checkpoint == first.checkpoint


async def test_a_checkpoint_from_elsewhere_is_refused(source, cluster, new_server):
    async with source.stream() as stream:
        source.insert(1)
        stored = (await anext(stream)).checkpoint
    with temporary_database(cluster) as database:
        for place, other in [
            ("another slot", source),
            ("another database", Source(database)),
            ("another cluster", Source(new_server().conninfo)),
        ]:
            name = f"{other.slot}_2"
            await other.prepare(slot_name=name)
            with pytest.raises(PositionLostError, match=place):
                await other.prepare(slot_name=name, after=stored)


async def test_behind_the_slot_or_without_one_a_checkpoint_acts_as_a_position(source):
    async with source.stream() as stream:
        source.insert(1)
        source.insert(2)
        stored = (await take(stream, 2))[0].checkpoint
    source.insert(3)
    with pytest.raises(PositionLostError, match="moved on"):
        await source.prepare(after=stored, heartbeats=True)
    async with source.stream(after=stored) as stream:
        assert ids(await take(stream, 1)) == [3]
    source.sql("SELECT pg_drop_replication_slot(%s)", source.slot)
    async with source.stream(after=stored, snapshot=True) as stream:
        assert ids(await take_until(stream, is_load_end)) == [1, 2, 3]


@pytest.mark.parametrize("count", [1, 5])
async def test_a_checkpoint_from_inside_a_requested_load_starts_it_over(source, count):
    tables = ["items", *(f"t{number}" for number in range(1, count))]
    for table in [*tables[1:], "unasked"]:
        source.sql(f"CREATE TABLE {table} (LIKE items INCLUDING ALL)")
    source.insert(1, 10)
    replica, options = Replica(), {"tables": [*tables, "unasked"]}
    async with source.stream(**options) as stream:
        stream.request_snapshot(*tables)
        replica.apply(events := await take(stream, 4))
        assert stream.checkpoint == events[-1].checkpoint and len(stream.checkpoint) <= 200
    source.sql("DELETE FROM items WHERE id = 10")
    async with source.stream(after=events[-1].checkpoint, **options) as stream:
        replica.apply(events := await take_until(stream, is_load_end))
    replica.check(source)
    assert ("unasked" in replica.tables) == (count == 5)  # There is room to name four tables.
    source.insert(11)
    async with source.stream(after=events[-1].checkpoint, **options) as stream:
        assert (await anext(stream)).op is Op.INSERT


async def test_changes_withheld_for_a_broken_load_are_not_confirmed(source, proxy):
    source.insert(1, 6000, width=1900)
    async with source.stream(proxy.dsn) as stream:
        stream.request_snapshot("items")
        await until(lambda: stream.statistics().loaded_rows)
        source.insert(-1)
        proxy.cut()
        await take(stream, 1)
        await take_until(stream, lambda event: event.op is Op.SNAPSHOT)
    source.insert(-2)
    async with source.stream() as stream:
        assert ids(await take(stream, 1)) == [-1]
