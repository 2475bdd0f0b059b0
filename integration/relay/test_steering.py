"""The handle that `nursery.start` gives."""

import pytest
import trio

from gpool import InvalidConfigError
from gpool.cdc import NoTablesError, SubscriberClosedError
from gpool.relay import Relay, skip

from ..support.waiting import until
from .helpers import ITEMS, Gated, inserted, rows_of, start, steering, ungrouped_nursery


async def test_caught_up_returns_once_the_broker_has_the_load_and_each_change(source, jetstream):
    source.insert(1, 2000)
    async with steering(source, jetstream) as relay:
        assert isinstance(relay, Relay)
        assert len(rows_of(await jetstream.records(ITEMS))) == 2000
        for id in (2001, 2002, 2003):
            source.insert(id, id)
            await relay.caught_up()
            assert id in inserted(await jetstream.records(ITEMS))


@pytest.mark.parametrize("incremental", [False, True])
async def test_reload_loads_only_the_tables_that_it_names(source, own_sink, incremental):
    source.sql("CREATE TABLE other (id int PRIMARY KEY); INSERT INTO other VALUES (1)")
    source.insert(1, 3)
    async with steering(source, own_sink, incremental=incremental) as relay:
        with pytest.raises(InvalidConfigError, match="cannot load itmes"):
            relay.reload("items", "itmes")
        with pytest.raises(NoTablesError):
            relay.reload()
        relay.reload("items")
    assert "".join(record.op for record in await own_sink.records(ITEMS)) == "trrrtrrr"
    assert "".join(record.op for record in await own_sink.records("public.other")) == "tr"


async def test_a_slow_broker_holds_up_caught_up_and_shows_in_the_statistics(source, own_sink):
    slow = Gated(own_sink, "write")
    async with ungrouped_nursery() as nursery:
        relay, _ = await start(nursery, source, slow, transforms=[skip("t")])
        await relay.caught_up()
        source.insert(1, 3)
        await until(lambda: slow.arrivals)
        with trio.move_on_after(0.3) as wait:
            await relay.caught_up()
        waiting = relay.statistics()
        assert wait.cancelled_caught and waiting.stored_records == 0
        assert waiting.lag >= 0.3 and waiting.broker_wait >= 0.3
        slow.gate.set()
        await relay.caught_up()
        done = relay.statistics()
        assert (done.stored_records, done.dropped_records, done.lag) == (3, 1, 0)
        assert done.stream.delivered_events > 3 and not done.standing_by


async def test_a_relay_that_stops_leaves_nobody_waiting(source, own_sink):
    slow = Gated(own_sink, "write")
    async with ungrouped_nursery() as nursery:
        relay, scope = await start(nursery, source, slow)
        scope.deadline = trio.current_time() + 0.3
        with pytest.raises(SubscriberClosedError, match="the relay has stopped"):
            await relay.caught_up()
        with pytest.raises(SubscriberClosedError):
            relay.reload("items")
        assert relay.statistics().stream is None
        with trio.CancelScope() as caller:  # One cancellation often ends a relay and its caller.
            caller.cancel()
            await relay.caught_up()
        assert caller.cancelled_caught


async def test_a_standby_keeps_what_it_is_asked_until_it_has_taken_over(source, own_sink):
    source.insert(1, 2)
    async with ungrouped_nursery() as nursery:
        first, scope = await start(nursery, source, own_sink)
        await first.caught_up()
        second, _ = await start(nursery, source, own_sink, standby=True)
        second.reload("items")
        scope.deadline = trio.current_time() + 0.1
        await second.caught_up()
    assert "".join(record.op for record in await own_sink.records(ITEMS)) == "trrtrr"


async def test_reload_takes_a_name_that_a_migration_has_just_given(source, own_sink):
    async with steering(source, own_sink, subscriber={"schema_changes": True}) as relay:
        source.sql("CREATE SCHEMA moved; ALTER TABLE items SET SCHEMA moved")
        await relay.caught_up()
        relay.reload("moved.items")
    assert (await own_sink.records("moved.items"))[-1].op == "t"
