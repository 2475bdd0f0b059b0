"""What the server itself says about a pool."""

import trio

from ..support.waiting import until

OURS = """
datname = current_database() AND backend_type = 'client backend' AND application_name <> 'admin'
"""


def backends(admin, where="true"):
    query = f"SELECT pid FROM pg_stat_activity WHERE {OURS} AND {where}"
    return {pid for (pid,) in admin.execute(query)}


def sleeping(admin):
    return backends(admin, "wait_event = 'PgSleep'")


def count(admin, table):
    return admin.execute(f"SELECT count(*) FROM {table}").fetchone()[0]


async def terminate_all(admin):
    doomed = backends(admin)
    admin.execute("SELECT pg_terminate_backend(pid) FROM unnest(%s::int[]) pid", [list(doomed)])
    await until(lambda: not doomed & backends(admin))


async def at_rest(pool):
    """Wait until every connection is idle, and return the statistics."""

    def rested():
        stats = pool.statistics()
        return stats.total_connections == stats.idle_connections and stats

    stats = await until(rested)
    assert (stats.active_connections, stats.waiting_acquires) == (0, 0)
    return stats


async def cancel_once(condition, fn, *args):
    """Run `fn`, cancel it as soon as `condition()` holds, and check that it was cancelled."""
    scope = trio.CancelScope()

    async def watch():
        await until(condition)
        scope.cancel()

    async with trio.open_nursery() as nursery:
        nursery.start_soon(watch)
        with scope:
            await fn(*args)
        nursery.cancel_scope.cancel()
    assert scope.cancelled_caught


def task_count():
    return trio.lowlevel.current_statistics().tasks_living
