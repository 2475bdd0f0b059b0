"""A relay that waits for its turn."""

import pytest
import trio

from gpool.relay import FencedError, _run, _source

from ..support.waiting import until
from .helpers import ITEMS, Gated, Source, inserted, relay, rows_of, start, ungrouped_nursery

ADVISORY_LOCKS = """
SELECT FROM pg_locks JOIN pg_database d ON d.oid = database
WHERE locktype = 'advisory' AND datname = current_database()
"""


@pytest.fixture(autouse=True)
def _notice_fencing_soon(monkeypatch):
    monkeypatch.setattr(_run, "_IDLE_PERIOD", 0.2)


@pytest.fixture
def long_enough(monkeypatch):
    """Returns a function that waits until a standby would have taken over, if it were going to."""
    looks, is_taken = [], _source.Source._is_taken

    async def look(self, link):
        looks.append(trio.current_time())
        return await is_taken(self, link)

    async def wait():
        deadline = trio.current_time() + _source._FREE_FOR
        await until(lambda: sum(time > deadline for time in looks) > 4)

    monkeypatch.setattr(_source.Source, "_is_taken", look)
    return wait


async def test_it_fences_nobody_and_takes_over_when_the_slot_is_free(source, broker, long_enough):
    async with ungrouped_nursery() as nursery:
        first, scope = await start(nursery, source, broker)
        await source.caught_up()
        second, _ = await start(nursery, source, broker, standby=True)
        await long_enough()
        source.insert(1, 10)
        await source.caught_up()
        waiting = second.statistics()
        assert (waiting.standing_by, waiting.stream, waiting.stored_records) == (True, None, 0)
        assert not first.statistics().standing_by
        scope.cancel()
        source.insert(11, 20)
        await source.caught_up()
        assert not second.statistics().standing_by
    assert sorted(inserted(await broker.records())) == list(range(1, 21))


@pytest.mark.parametrize("incremental", [False, True])
async def test_it_waits_through_a_first_load(source, own_sink, long_enough, incremental):
    source.insert(1, 10)
    slow = Gated(own_sink, "write")
    async with ungrouped_nursery() as nursery:
        await start(nursery, source, slow, incremental=incremental)
        await until(lambda: slow.arrivals)
        second, _ = await start(nursery, source, own_sink, standby=True)
        await long_enough()
        slow.gate.set()
        await source.caught_up()
        await long_enough()
        assert second.statistics().standing_by
    assert [record.op for record in await own_sink.records(ITEMS)] == ["t", *"r" * 10]


async def test_of_two_standbys_only_one_takes_over(source, own_sink, long_enough):
    slow = Gated(own_sink, "start")
    async with ungrouped_nursery() as nursery:
        both = [(await start(nursery, source, slow, standby=True))[0] for _ in range(2)]
        await until(lambda: slow.arrivals)
        await long_enough()
        slow.gate.set()
        await source.caught_up()
        assert sorted(each.statistics().standing_by for each in both) == [False, True]
        assert slow.arrivals == 1
        await until(lambda: not source.sql(ADVISORY_LOCKS))


async def test_it_outlasts_a_restart_of_the_server(new_server, own_sink):
    server = new_server()
    source = Source(server.conninfo)
    source.insert(1, 10)
    async with ungrouped_nursery() as nursery:
        _, scope = await start(nursery, source, own_sink)
        await source.caught_up()
        await start(nursery, source, own_sink, standby=True)
        await trio.to_thread.run_sync(server.stop)
        scope.cancel()
        await trio.to_thread.run_sync(server.start)
        source.insert(11, 20)
        await source.caught_up()
    assert rows_of(await own_sink.records(ITEMS)).keys() == set(range(1, 21))


async def test_one_that_has_taken_over_can_be_replaced_like_any_other(source, own_sink):
    with pytest.raises(FencedError):
        async with ungrouped_nursery() as nursery:
            await start(nursery, source, own_sink, standby=True)
            await source.caught_up()
            await relay(source, own_sink)
