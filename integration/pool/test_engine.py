import pytest
import trio

import gpool

from ..support.waiting import until
from .helpers import backends, sleeping, task_count


async def test_saturating_or_stopping_one_database_does_not_delay_the_other(dsn, admin, new_server):
    other, tasks = new_server(), task_count()
    async with gpool.open_engine() as engine:
        busy = await engine.open_pool("busy", dsn, max_conns=2)
        await engine.open_pool("other", other.conninfo)
        async with trio.open_nursery() as nursery:
            for _ in range(50):
                nursery.start_soon(busy.execute, "SELECT pg_sleep(600)")
            await until(lambda: len(sleeping(admin)) == 2)
            assert await engine.pool("other").fetchval("SELECT 1") == 1
            nursery.cancel_scope.cancel()
        other.stop("immediate")
        with pytest.raises(gpool.ConnectError):
            await engine.pool("other").execute("SELECT 1")
        assert await busy.fetchval("SELECT 1") == 1
        assert "'busy'" in repr(busy)
    assert (task_count(), backends(admin)) == (tasks, set())


async def test_a_cancelled_engine_gives_leases_no_grace(dsn, admin):
    with trio.CancelScope() as scope:
        async with gpool.open_engine() as engine:
            pool = await engine.open_pool("main", dsn, close_timeout=600)
            await pool.acquire().__aenter__()
            scope.cancel()
    assert scope.cancelled_caught and not backends(admin)


async def test_a_subscriber_sits_in_an_engine(dsn, admin, items):
    name = admin.info.dbname
    options = {"slot_name": name, "publication_name": name, "tables": ["items"]}
    async with gpool.open_engine() as engine:
        pool = await engine.open_pool("main", dsn)
        await engine.open_subscriber(
            "feed", dsn, **options, create_slot=True, create_publication=True
        )
        async with engine.subscriber("feed").subscribe() as stream:
            await pool.execute("INSERT INTO items VALUES (1)")
            async for event in stream:
                assert event.after["id"] == "1"
                break
    assert not backends(admin)
