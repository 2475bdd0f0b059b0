import psycopg
import pytest
import trio
from psycopg.conninfo import make_conninfo

import gpool

from ..support.servers import run_sql
from ..support.waiting import until
from .helpers import at_rest, backends, cancel_once, sleeping, terminate_all


async def test_backends_terminated_while_idle_cost_no_error(dsn, admin):
    options = {"min_conns": 8, "max_conns": 8, "ping_after_idle": None}
    async with gpool.open_pool(dsn, **options) as pool:
        await terminate_all(admin)
        async with pool.acquire() as conn:
            # All eight went in that one acquire, rather than one for each pause.
            assert pool.statistics().unhealthy_connections == 8
            assert await conn.fetchval("SELECT 1") == 1


async def test_a_backend_terminated_while_lent_is_not_passed_on(dsn, admin):
    async with gpool.open_pool(dsn, max_conns=1) as pool, trio.open_nursery() as nursery:
        async with pool.acquire():
            nursery.start_soon(pool.execute, "SELECT 1")
            await terminate_all(admin)
    assert pool.statistics().unhealthy_connections == 1


async def test_a_backend_terminated_in_a_statement_says_why(pool, admin):
    async def sleeper():
        with pytest.raises(psycopg.errors.AdminShutdown):
            await pool.execute("SELECT pg_sleep($1)", 600)

    async with trio.open_nursery() as nursery:
        nursery.start_soon(sleeper)
        await until(lambda: sleeping(admin))
        await terminate_all(admin)
    assert await pool.fetchval("SELECT 1") == 1


@pytest.mark.parametrize("mode", ["fast", "immediate"])
async def test_a_restart_while_idle_costs_no_error(new_server, mode):
    server = new_server()
    async with gpool.open_pool(server.conninfo, min_conns=4) as pool:
        server.stop(mode)
        server.start()
        for _ in range(8):
            assert await pool.fetchval("SELECT 1") == 1


async def test_5000_waiters_on_a_dead_server_cost_a_handful_of_attempts(new_server):
    server, failures = new_server(), []

    async def call():
        try:
            await pool.execute("SELECT 1")
        except gpool.ConnectError as error:
            failures.append(error)

    async with gpool.open_pool(server.conninfo, min_conns=2, max_conns=20) as pool:
        server.stop()
        async with trio.open_nursery() as nursery:
            for _ in range(5000):
                nursery.start_soon(call)
        assert len(failures) == 5000 and "refused" in str(failures[-1])
        assert pool.statistics().connect_errors < 10
        server.start()
        await until(lambda: pool.statistics().idle_connections == 2)  # With no caller to ask.
        assert await pool.fetchval("SELECT 1") == 1


async def test_when_the_server_refuses_more_connections_those_at_hand_serve(new_server):
    server = new_server(max_connections=3, superuser_reserved_connections=0)
    async with gpool.open_pool(server.conninfo, max_conns=10) as pool:
        async with trio.open_nursery() as nursery:
            for _ in range(60):
                nursery.start_soon(pool.execute, "SELECT pg_sleep(0.02)")
        stats = pool.statistics()
    assert stats.acquire_count == 60 and stats.opened_connections <= 3
    assert stats.connect_errors > 0


@pytest.mark.filterwarnings("ignore:the pool closed a connection")
async def test_a_silent_link_in_a_statement_holds_up_nobody(proxy):
    async with gpool.open_pool(proxy.dsn, max_conns=2, cleanup_timeout=2) as pool:
        proxy.freeze()
        with trio.move_on_after(0.1) as scope:
            await pool.execute("SELECT 1")
        assert scope.cancelled_caught
        assert await pool.fetchval("SELECT 2") == 2
        assert pool.statistics().unhealthy_connections == 0  # Both came before the clean-up ended.
        await until(lambda: pool.statistics().unhealthy_connections == 1)
        async with pool.acquire() as first, pool.acquire() as second:
            assert await first.fetchval("SELECT 1") == await second.fetchval("SELECT 1")


async def test_silent_links_in_a_ping_are_passed_over_and_replaced(proxy):
    options = {"min_conns": 2, "max_conns": 3, "ping_after_idle": 0, "cleanup_timeout": 3}
    async with gpool.open_pool(proxy.dsn, **options) as pool:
        proxy.freeze()
        with trio.move_on_after(0.05) as scope:
            await pool.execute("SELECT 1")
        assert scope.cancelled_caught
        assert await pool.fetchval("SELECT 2") == 2
        assert pool.statistics().unhealthy_connections == 0
        await until(lambda: pool.statistics().unhealthy_connections == 2)
        await until(lambda: pool.statistics().idle_connections == 2)


async def test_the_maintainer_replaces_silent_connections_unasked(proxy):
    options = {"min_conns": 1, "health_check_period": 0.05, "cleanup_timeout": 0.5}
    async with gpool.open_pool(proxy.dsn, **options) as pool:
        proxy.freeze()
        await until(lambda: pool.statistics().opened_connections >= 2)
        assert pool.statistics().unhealthy_connections >= 1


async def test_a_cancel_that_cannot_be_delivered_costs_the_connection(proxy, admin):
    async with gpool.open_pool(proxy.dsn, max_conns=1) as pool:
        proxy.refuse = True
        with pytest.warns(RuntimeWarning, match="cannot cancel"):
            await cancel_once(lambda: sleeping(admin), pool.execute, "SELECT pg_sleep(600)")
            await until(lambda: pool.statistics().unhealthy_connections == 1)
        proxy.refuse = False
        assert await pool.fetchval("SELECT 1") == 1
        assert not sleeping(admin)  # The request was sent again, and its place was kept till then.


@pytest.mark.parametrize("old_primary", ["gone", "read-only"])
async def test_writes_resume_on_a_promoted_standby(new_server, new_standby, old_primary):
    primary = new_server()
    run_sql(primary.conninfo, "CREATE TABLE t (n int)")
    standby = new_standby(primary)
    hosts = {"host": "127.0.0.1,127.0.0.1", "port": f"{primary._port},{standby._port}"}
    write = "INSERT INTO t VALUES (1) RETURNING inet_server_port()"

    prefer = make_conninfo(primary.conninfo, **hosts, target_session_attrs="prefer-standby")
    async with gpool.open_pool(prefer) as pool:
        assert await pool.fetchval("SELECT pg_is_in_recovery()")

    dsn = make_conninfo(primary.conninfo, **hosts, target_session_attrs="read-write")
    async with gpool.open_pool(dsn, min_conns=4) as pool:
        with pytest.raises(psycopg.errors.ReadOnlySqlTransaction):
            async with pool.transaction(read_only=True) as tx:
                await tx.execute(write)
        assert await pool.fetchval(write) == primary._port
        assert (await at_rest(pool)).evicted_connections == 0

        standby.promote()
        if old_primary == "gone":
            primary.stop("immediate")
        else:
            run_sql(primary.conninfo, "ALTER SYSTEM SET default_transaction_read_only = on")
            run_sql(primary.conninfo, "SELECT pg_reload_conf()")
            while await pool.fetchval("SHOW default_transaction_read_only") != "on":
                await trio.sleep(0.01)
            with pytest.raises(psycopg.errors.ReadOnlySqlTransaction):
                await pool.execute(write)
        assert [await pool.fetchval(write) for _ in range(5)] == [standby._port] * 5

    async with gpool.open_pool(prefer) as pool:  # The second pass, with no standby left.
        assert not await pool.fetchval("SELECT pg_is_in_recovery()")


async def test_acquire_timeout_says_which_way_the_pool_is_stuck(proxy, admin):
    async def waiter(message):
        with pytest.raises(gpool.PoolTimeoutError, match=message):
            await pool.execute("SELECT 1")

    async with gpool.open_pool(proxy.dsn, max_conns=1, acquire_timeout=0.5, name="main") as pool:
        async with pool.acquire() as conn:
            await conn.execute("SELECT 'hog'")
            async with trio.open_nursery() as nursery:
                nursery.start_soon(waiter, r"(?s)pool 'main'.*it is full.*SELECT 'hog'")
            proxy.refuse = True
            pool.resize(max_conns=2)
            await waiter(r"(?s)could not connect.*server closed the connection")
        assert len(backends(admin)) == 1
