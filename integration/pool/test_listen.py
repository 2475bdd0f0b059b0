import pytest
import trio

import gpool

from ..support.waiting import until
from .helpers import at_rest, backends, terminate_all


def notify(admin, channel, payload=""):
    admin.execute("SELECT pg_notify(%s, %s)", [channel, payload])


async def test_a_connection_loses_no_notification_between_calls(pool, admin):
    channel = 'Select "a.b"; --'
    async with pool.acquire() as conn:
        await conn.listen(channel)
        with trio.move_on_after(0.01):
            await conn.wait_for_notification()
        notify(admin, channel, "é\n1")
        await conn.execute("SELECT 1")
        notify(admin, channel, "2")
        first = await conn.wait_for_notification()
        assert first == gpool.Notification(channel, "é\n1", admin.info.backend_pid)
        assert (await conn.wait_for_notification()).payload == "2"
        await conn.unlisten(channel)
        assert await conn.fetch("SELECT pg_listening_channels()") == []
        with pytest.raises(gpool.InvalidConfigError, match="64 bytes"):
            await conn.listen("c" * 64)


@pytest.mark.parametrize(
    "listen",
    [
        lambda conn: conn.listen("old"),
        lambda conn: conn.execute("SELECT 1; listen old; SELECT 2"),
        lambda conn: conn.fetch("LISTEN old"),
        lambda conn: conn.execute("DO $$BEGIN EXECUTE 'LISTEN old'; END$$"),
        lambda conn: conn.send_batch(gpool.Batch().queue("LISTEN old")),
        lambda conn: conn.execute("SELECT subscribe()"),
    ],
)
async def test_the_next_lease_gets_nothing_of_this_ones(dsn, admin, listen):
    admin.execute("CREATE FUNCTION subscribe() RETURNS void LANGUAGE sql AS 'LISTEN old'")
    async with gpool.open_pool(dsn, max_conns=1) as pool:
        async with pool.acquire() as conn:
            await listen(conn)
            notify(admin, "old")
        async with pool.acquire() as conn:
            await conn.listen("new")
            notify(admin, "old")
            notify(admin, "new")
            assert (await conn.wait_for_notification()).channel == "new"


@pytest.mark.parametrize("fault", ["terminated", "silent", "outage"])
async def test_notifications_survive_a_lost_link_and_report_one_gap(proxy, admin, fault):
    options = {"ping_after_idle": 0.1, "cleanup_timeout": 1, "leak_threshold": 0.5}
    async with gpool.open_pool(proxy.dsn, **options) as pool:
        async with pool.notifications("a", "b") as notifications:
            notify(admin, "a")
            assert (await anext(notifications)).channel == "a"
            if fault == "silent":
                proxy.freeze()
            else:
                proxy.refuse = fault == "outage"
                await terminate_all(admin)
                await until(lambda: pool.statistics().connect_errors >= 2 * proxy.refuse)
                proxy.refuse = False
            assert await anext(notifications) == gpool.NotificationGap()
            with trio.move_on_after(0.3):  # Long enough for pings, which must report nothing.
                pytest.fail(f"got {await anext(notifications)}")
            notify(admin, "b")
            assert (await anext(notifications)).channel == "b"
        await at_rest(pool)
        assert await pool.fetch("SELECT pg_listening_channels()") == []


async def test_the_backlog_is_bounded_and_ends_in_one_gap(pool, admin):
    async with pool.notifications("a") as notifications, pool.notifications("a") as witness:
        for start in range(0, 30_000, 5000):
            admin.execute(
                f"SELECT pg_notify('a', ({start} + n)::text) FROM generate_series(1, 5000) n"
            )
            for _ in range(5000):
                await anext(witness)
        await trio.testing.wait_all_tasks_blocked(0.2)
        seen = []
        while (item := await anext(notifications)) != gpool.NotificationGap():
            seen.append(int(item.payload))
        assert seen == list(range(1, 10_001))
        notify(admin, "a", "after")
        assert (await anext(notifications)).payload == "after"


async def test_notifications_hold_a_lease(dsn, admin):
    async with gpool.open_pool(dsn, max_conns=1, close_timeout=0) as pool:
        async with pool.notifications("a") as notifications:
            with pytest.raises(gpool.PoolDeadlockError, match="LISTEN"):
                await pool.execute("SELECT 1")
            await pool.aclose()
            with pytest.raises(gpool.PoolClosedError):
                await anext(notifications)
    assert not backends(admin)
