"""Exactly once: through kills, outages, second runs and losses."""

import random

import psycopg
import pytest
import trio

import gpool
from gpool.cdc import PositionLostError, SlotLostError
from gpool.mirror import MirrorError

from ..cdc.helpers import Source, writing
from ..support.servers import temporary_database
from ..support.waiting import until
from .helpers import (
    PATIENCE,
    assert_equal,
    catch_up,
    mirroring,
    process_of,
    refusal,
    running,
    start_over,
    subscriber_of,
)

BAG = "CREATE TABLE bag (id int UNIQUE, name text); ALTER TABLE bag REPLICA IDENTITY FULL"


@pytest.mark.slow
async def test_kills_in_loads_changes_and_verification_leave_an_exact_copy(source, copy):
    source.sql(f"{BAG}; INSERT INTO bag SELECT generate_series(1, 20000)")
    source.sql("CREATE PUBLICATION pub FOR TABLE items, bag")
    source.insert(1, 6000)
    rng = random.Random(2)

    def has(state):
        return lambda now: any(t["state"] == state and t["loaded_rows"] for t in now["tables"])

    moments = [lambda now: True, has("loading"), lambda now: now["changes"], has("verifying")]
    with writing(source, ["items", "bag"]):
        for has_come in moments:
            async with process_of(source, copy, chunk_size=100, verify=True) as report:
                while not has_come(await report()):
                    pass
                await trio.sleep(rng.uniform(0, 0.01))  # Somewhere inside the next batch.
    await catch_up(source, copy, create_publication=False)
    assert_equal(source, copy)
    assert copy.staging_tables() == []


async def test_a_load_goes_on_where_the_last_run_left_it(source, copy):
    source.insert(1, 10_000)
    async with mirroring(source, copy, wait=False, chunk_size=50) as mirror:
        await until(lambda: mirror.statistics().loaded_rows >= 1000)
    assert copy.sql("SELECT count(*) FROM public.items") == [(0,)]
    assert (await catch_up(source, copy)).loaded_rows <= 9000
    assert_equal(source, copy)


async def test_an_outage_of_the_source_is_waited_out(source, copy, proxy):
    async with mirroring(source, copy, dsn=proxy.dsn, reconnect_timeout=0) as mirror:
        proxy.refuse = True
        proxy.cut()
        source.insert(1, 3)
        await until(lambda: mirror.statistics().restarts > 1)
        assert "outage" in mirror.statistics().waiting_for
        proxy.refuse = False
        await mirror.caught_up()
        assert mirror.statistics().waiting_for is None
        assert_equal(source, copy)


async def test_a_second_run_waits_and_then_takes_over(source, copy):
    with trio.fail_after(PATIENCE):
        async with copy.open() as target, subscriber_of(source) as other:
            async with trio.open_nursery() as nursery:
                async with (
                    subscriber_of(source) as subscriber,
                    running(subscriber, target) as first,
                ):
                    await first.caught_up()
                    second = await nursery.start(gpool.mirror.run, other, target)
                    source.insert(1)
                    await first.caught_up()
                    assert "its turn" in second.statistics().waiting_for
                source.insert(2)
                await second.caught_up()
                assert second.statistics().changes == 1
                assert_equal(source, copy)
                nursery.cancel_scope.cancel()


async def test_a_lost_slot_or_an_older_copy_raises_until_the_mirror_starts_over(source, copy):
    source.insert(1)
    await catch_up(source, copy)
    [(older,)] = copy.sql("SELECT value FROM gpool_mirror.records WHERE key LIKE 'mirror %'")
    source.insert(2)
    await catch_up(source, copy)
    copy.sql(f"UPDATE gpool_mirror.records SET value = '{older}' WHERE key LIKE 'mirror %'")
    assert "start_over" in await refusal(source, copy, PositionLostError)
    await until(lambda: not source.slot_field("active"))
    source.sql("SELECT pg_drop_replication_slot(%s)", source.slot)
    source.sql("DELETE FROM items WHERE id = 1")
    for create_slot in (False, True):
        assert "start_over" in await refusal(source, copy, SlotLostError, create_slot=create_slot)
    await start_over(source, copy)
    await catch_up(source, copy)
    assert_equal(source, copy)


async def test_a_slot_that_is_not_the_targets_is_left_alone(source, copy):
    await source.prepare()
    assert "another slot_name" in await refusal(source, copy, PositionLostError)
    assert source.slots() == [source.slot]


async def test_records_of_a_later_version_are_refused(source, copy):
    await catch_up(source, copy)
    copy.sql("""UPDATE gpool_mirror.records SET value = '{"version": 2}'""")
    assert "later version" in await refusal(source, copy)


async def test_several_sources_share_a_target_but_never_a_table(source, copy, cluster):
    with temporary_database(cluster) as dsn, trio.fail_after(PATIENCE):
        other = Source(dsn)
        source.insert(1)
        async with copy.open() as target, subscriber_of(source) as a, subscriber_of(other) as b:
            async with running(b, target, {"public": "south"}) as south:
                await south.caught_up()
                with pytest.raises(MirrorError, match="copies another table there"):
                    async with running(a, target, {"public": "south"}) as intruder:
                        await intruder.caught_up()
                await gpool.mirror.start_over(a, target, schema_map={"public": "north"})
                async with running(a, target, {"public": "north"}) as north:
                    with psycopg.connect(dsn) as conn:
                        conn.execute("INSERT INTO items VALUES (2); ALTER TABLE items ADD n int")
                    assert await north.verify() == await south.verify() == []
        assert copy.sql("SELECT * FROM north.items") == [(1, "x")]
        assert copy.sql("SELECT * FROM south.items") == [(2, None, None)]
