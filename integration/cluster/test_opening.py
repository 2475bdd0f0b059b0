import socket
import subprocess
import sys

import psycopg
import pytest
import trio
from psycopg.conninfo import make_conninfo

import gpool

from ..support.servers import run_sql
from ..support.waiting import until
from .helpers import WHERE, caught_up, health, open_cluster, port, ports_read, roles


@pytest.fixture
def nobody():
    """A connection string that is refused: its port is bound, and nothing listens there."""
    with socket.socket() as sock:
        sock.bind(("127.0.0.1", 0))
        yield f"host=127.0.0.1 port={sock.getsockname()[1]} user=postgres"


@pytest.mark.parametrize("form", ["list", "url", "pairs", "environment", "aliases"])
async def test_roles_are_discovered_however_the_servers_are_named(servers, form, monkeypatch):
    primary, a, b = servers
    await caught_up(*servers)
    ports = [str(port(each)) for each in (a, primary, b)]
    hosts = ",".join(["127.0.0.1"] * 3)
    monkeypatch.setenv("PGHOST", hosts)
    monkeypatch.setenv("PGPORT", ",".join(ports))
    addresses = ",".join(f"127.0.0.1:{each}" for each in ports)
    conninfo = {
        "list": (each.conninfo for each in (a, primary, b, a)),
        "url": f"postgresql://postgres@{addresses}/postgres?target_session_attrs=read-write",
        "pairs": f"host={hosts} port={','.join(ports)} user=postgres",
        "environment": "user=postgres",
        "aliases": [
            f"user=postgres host={hosts}",
            make_conninfo(primary.conninfo, host="localhost"),
        ],
    }[form]
    async with gpool.open_cluster(conninfo) as cluster:
        assert roles(cluster) == ["replica", "primary", "replica", *[None] * (form == "aliases")]
        assert await cluster.primary.fetchval(WHERE) == port(primary)
        assert await ports_read(cluster.replica()) == {port(a), port(b)}


async def test_each_server_gets_a_pool_with_the_options_and_nothing_is_left(servers):
    names, tasks = set(), trio.lowlevel.current_statistics().tasks_living

    class Names(gpool.Instrument):
        def connection_opened(self, record):
            names.add(record.pool_name)

    async def after_connect(conn):
        await conn.execute("SET work_mem = '7MB'")

    options = {"max_conns": 3, "min_conns": 2, "settings": {"lock_timeout": "9s"}, "name": "shop"}
    hooks = {"after_connect": after_connect, "instruments": iter([Names()])}
    ours = "SELECT FROM pg_stat_activity WHERE usename = 'app'"
    async with open_cluster(*servers, user="app", **options, **hooks) as cluster:
        await until(lambda: all(m.statistics.idle_connections == 2 for m in cluster.members()))
        assert [m.statistics.max_connections for m in cluster.members()] == [3, 3, 3]
        assert [len(run_sql(each.conninfo, ours)) for each in servers] == [3, 3, 3]
        shown = "SELECT current_setting('work_mem'), current_setting('lock_timeout')"
        for route in (cluster.primary, cluster.replica(fallback=False)):
            assert await route.fetchrow(shown) == ("7MB", "9s")
    assert names == {f"shop 127.0.0.1:{port(each)}" for each in servers}
    assert trio.lowlevel.current_statistics().tasks_living == tasks
    await until(lambda: not any(run_sql(each.conninfo, ours) for each in servers))
    for route in (cluster.primary, cluster.replica(), cluster.replica("F/0")):
        with pytest.raises(gpool.PoolClosedError):
            await route.fetchval("SELECT 1")
    assert not any(health(cluster))


async def test_a_cluster_sits_in_an_engine(servers):
    dsns, tasks = (
        [each.conninfo for each in servers],
        trio.lowlevel.current_statistics().tasks_living,
    )
    ours = "SELECT FROM pg_stat_activity WHERE usename = 'app'"
    async with open_cluster(*servers, user="app") as adopted:
        async with gpool.open_engine() as engine:
            shop = await engine.open_cluster("shop", dsns, max_lag=None)
            other = await engine.open_cluster("other", dsns[0])
            engine.add_cluster("adopted", adopted)
            assert engine.cluster("shop") is shop and "'shop 127.0.0.1:" in repr(shop.primary)
            assert await shop.replica().fetchval("SELECT pg_is_in_recovery()")
            await adopted.primary.execute("SELECT 1")
            await engine.remove_cluster("other")
            assert "closed" in repr(other) and engine.clusters() == ["shop", "adopted"]
            with pytest.raises(gpool.NotRegisteredError, match="no cluster 'other'"):
                engine.cluster("other")
            with pytest.raises(gpool.InvalidConfigError, match="max_lag"):
                await engine.open_cluster("wrong", dsns, max_lag="5s")
        for closed in (shop, adopted):
            with pytest.raises(gpool.PoolClosedError):
                await closed.replica().fetchval("SELECT 1")
        await until(lambda: not any(run_sql(each.conninfo, ours) for each in servers))
    assert trio.lowlevel.current_statistics().tasks_living == tasks


async def test_an_error_from_the_body_comes_out_as_itself(servers):
    with pytest.raises(LookupError):
        async with open_cluster(*servers):
            raise LookupError


async def test_one_answer_is_enough_and_none_is_an_error(servers, nobody):
    async with gpool.open_cluster([nobody, servers[1].conninfo]) as cluster:
        assert roles(cluster) == [None, "replica"]
        assert await cluster.replica().fetchval(WHERE) == port(servers[1])
        with pytest.raises(gpool.ConnectError, match=r"(?s)no primary.*refused.*a replica at"):
            await cluster.primary.execute("SELECT 1")
    with pytest.raises(psycopg.OperationalError, match=r"(?s)no server.*refused"):
        async with gpool.open_cluster([nobody]):
            pass
    async with gpool.open_cluster([nobody], lazy=True) as cluster:
        with pytest.raises(gpool.ConnectError, match="refused"):
            await cluster.replica().fetchval("SELECT 1")
    async with open_cluster(*servers, lazy=True) as cluster:
        assert await cluster.replica(fallback=False).fetchval("SELECT pg_is_in_recovery()")


async def test_a_hook_s_error_is_raised_as_itself(servers):
    async def no_token(params):
        raise LookupError

    with pytest.raises(LookupError):
        async with open_cluster(*servers, before_connect=no_token):
            pass


async def test_strangers_are_refused_at_the_start_and_later(servers, primary):
    other_database = make_conninfo(servers[1].conninfo, dbname="template1")
    for stranger in (primary.conninfo, other_database):
        with pytest.raises(gpool.InvalidConfigError, match="not a primary and its standbys"):
            async with gpool.open_cluster([servers[0].conninfo, stranger]):
                pass
    primary.stop()
    async with open_cluster(servers[1], primary) as cluster:
        primary.start()
        await until(lambda: "but the cluster has" in cluster.members()[1].problem)
        with pytest.raises(gpool.ConnectError, match="no primary"):
            await cluster.primary.execute("SELECT 1")


@pytest.mark.parametrize(
    ("conninfo", "options", "message"),
    [
        ([], {}, "at least one"),
        (None, {}, "must be a str"),
        ([b"host=a"], {}, "must be a str"),
        ("postgresql://a/shop,postgresql://b/shop", {}, "a list"),
        ("host=a,b port=1,2,3", {}, "as many"),
        ("host=a", {"max_lag": "5s"}, "max_lag"),
        ("host=a", {"maxlag": 5}, "did you mean 'max_lag'"),
        ("host=a", {"max_size": 5}, "did you mean 'max_conns'"),
        ("host=a", {"max_wait": None}, "finite"),
        ("host=a", {"fallback": "no"}, "True or False"),
        ("host=a", {"max_conns": 0, "max_waiting": 3}, "max_conns"),
    ],
)
def test_mistakes_are_named_before_any_io(conninfo, options, message):
    with pytest.raises(gpool.InvalidConfigError, match=message):
        gpool.open_cluster(conninfo, **options)


def test_importing_loads_no_driver():
    check = "import sys, gpool; gpool.open_cluster; assert 'psycopg' not in sys.modules"
    subprocess.run([sys.executable, "-c", check], check=True)
