import os
import socket
from contextlib import contextmanager

import psycopg
import pytest
import trio
import trustme
from psycopg.conninfo import conninfo_to_dict, make_conninfo

import gpool
from gpool.testing import temporary_server
from gpool.testing._server import _free_port

from ..support.servers import run_sql
from ..support.waiting import until
from .helpers import backends

PASSWORD = "s3cr3t p@ss"


@pytest.fixture(scope="module")
def secure(tmp_path_factory):
    """A server that lets `app` in only with TLS and SCRAM, and the string that verifies it."""
    ca = trustme.CA()
    root = tmp_path_factory.mktemp("tls") / "ca.pem"
    ca.cert_pem.write_to_path(root)
    with temporary_server() as server:
        run_sql(server.conninfo, f"CREATE ROLE app LOGIN PASSWORD '{PASSWORD}'")
        server.stop()
        pem, owner = server._data / "server.pem", server._data.stat()
        ca.issue_cert("db.test").private_key_and_cert_chain_pem.write_to_path(pem)
        pem.chmod(0o600)
        os.chown(pem, owner.st_uid, owner.st_gid)
        with (server._data / "postgresql.conf").open("a") as file:
            file.write("ssl = on\nssl_cert_file = 'server.pem'\nssl_key_file = 'server.pem'\n")
        (server._data / "pg_hba.conf").write_text(
            "hostssl all app 127.0.0.1/32 scram-sha-256\nhost all postgres 127.0.0.1/32 trust\n"
        )
        server.start()
        options = {"host": "db.test", "user": "app", "sslmode": "verify-full", "sslrootcert": root}
        yield server, make_conninfo(server.conninfo, **options)


class Resolver(trio.abc.HostnameResolver):
    """Knows only the names that it is given, so no look-up leaves this process."""

    def __init__(self, names):
        self.names = names
        trio.socket.set_custom_hostname_resolver(self)

    async def getaddrinfo(self, host, port, *args):
        found = self.names.get(host.decode())
        if found == "slow":
            await trio.sleep_forever()
        if found is None:
            raise socket.gaierror(socket.EAI_NONAME, "no such name")
        return [(socket.AF_INET, socket.SOCK_STREAM, 6, "", (address, 0)) for address in found]

    async def getnameinfo(self, sockaddr, flags):
        raise socket.gaierror


@contextmanager
def silent_host(address="127.0.0.1", port=0):
    with socket.create_server((address, port)) as listener:
        yield listener.getsockname()[1]


async def test_tls_and_scram_with_a_cancel_and_a_large_value(secure):
    Resolver({"db.test": ["127.0.0.1"], "other.test": ["127.0.0.1"]})
    dsn = make_conninfo(secure[1], password=PASSWORD)
    async with gpool.open_pool(dsn, max_conns=1) as pool:
        with trio.move_on_after(0.05):
            await pool.execute("SELECT pg_sleep(600)")
        assert await pool.fetchval("SELECT ssl FROM pg_stat_ssl WHERE pid = pg_backend_pid()")
        assert await pool.fetchval("SELECT $1", "x" * 9_000_000) == "x" * 9_000_000
        assert pool.statistics().opened_connections == 1
        assert PASSWORD not in repr(pool)
    with pytest.raises(gpool.ConnectError, match="does not match host name"):
        async with gpool.open_pool(make_conninfo(dsn, host="other.test")):
            pass


async def test_a_wrong_password_is_the_error_and_is_not_in_it(secure):
    Resolver({"db.test": ["127.0.0.1"]})
    with pytest.raises(gpool.ConnectError, match="password authentication failed") as caught:
        async with gpool.open_pool(make_conninfo(secure[1], password="hunter2")):
            pass
    assert isinstance(caught.value, psycopg.OperationalError)
    assert "hunter2" not in repr(caught.value)


async def test_a_password_rotates_through_before_connect(secure):
    Resolver({"db.test": ["127.0.0.1"]})
    server, dsn = secure
    password = PASSWORD

    async def before_connect(params):
        assert params["host"] == "db.test" and "password" not in params
        params["password"] = password

    async with gpool.open_pool(dsn, before_connect=before_connect) as pool, pool.acquire():
        run_sql(server.conninfo, f"ALTER ROLE app PASSWORD '{(password := 'rotated')}'")
        try:
            assert await pool.fetchval("SELECT current_user") == "app"
        finally:
            run_sql(server.conninfo, f"ALTER ROLE app PASSWORD '{PASSWORD}'")


async def test_service_and_password_files_and_the_environment(secure, tmp_path, monkeypatch):
    Resolver({"db.test": ["127.0.0.1"]})
    params = conninfo_to_dict(secure[1])
    (tmp_path / "pass").write_text(f"db.test:*:*:app:{PASSWORD}\n")
    (tmp_path / "pass").chmod(0o600)
    lines = ["[shop]", *(f"{key}={value}" for key, value in params.items()), "options=-c jit=off"]
    (tmp_path / "services").write_text("\r\n".join(lines))
    monkeypatch.setenv("PGPASSFILE", str(tmp_path / "pass"))
    monkeypatch.setenv("PGSERVICEFILE", str(tmp_path / "services"))
    async with gpool.open_pool("service=shop", settings={"work_mem": "7MB"}) as pool:
        query = "SELECT current_user, current_setting('jit'), current_setting('work_mem')"
        assert await pool.fetchrow(query) == ("app", "off", "7MB")
    for key, value in params.items():
        monkeypatch.setenv("PG" + key.upper().replace("DBNAME", "DATABASE"), value)
    async with gpool.open_pool() as pool:
        assert await pool.fetchval("SELECT current_user") == "app"


async def test_a_unix_socket(secure):
    server, _ = secure
    async with gpool.open_pool(
        make_conninfo(server.conninfo, host=server._folder), lazy=True
    ) as pool:
        with pytest.raises(gpool.ConnectError, match=r"no pg_hba\.conf entry for host \"\[local\]"):
            await pool.execute("SELECT 1")


async def test_hosts_and_addresses_are_tried_in_turn(proxy):
    Resolver({"slow.test": "slow", "two.test": ["127.0.0.2", "127.0.0.1"]})
    with silent_host() as silent, silent_host("127.0.0.2", proxy.port):
        hosts = "127.0.0.1,127.0.0.1,slow.test,unknown.test"
        ports = f"{silent},{_free_port()},1,1"
        with pytest.raises(gpool.ConnectError) as caught:
            async with gpool.open_pool(f"host={hosts} port={ports} connect_timeout=0.1"):
                pass
        reasons = str(caught.value).splitlines()[1:]
        expected = ["connect_timeout (0.1 s)", "refused", "connect_timeout", "cannot resolve"]
        assert all(text in reason for text, reason in zip(expected, reasons, strict=True))

        dsn = make_conninfo(proxy.dsn, host="slow.test,two.test", connect_timeout=600)
        async with gpool.open_pool(dsn, connect_timeout=1) as pool:
            assert await pool.fetchval("SELECT 1") == 1


async def test_connect_timeout_covers_the_hooks(dsn, admin):
    async def never(_):
        await trio.sleep_forever()

    for hook in ("before_connect", "after_connect"):
        with pytest.raises(gpool.ConnectError, match="connect_timeout"):
            async with gpool.open_pool(dsn, connect_timeout=0.2, **{hook: never}):
                pass
    await until(lambda: not backends(admin))


async def test_after_connect_prepares_each_connection(dsn):
    async def after_connect(conn):
        with pytest.raises(psycopg.DataError):
            async with conn.transaction() as tx:
                await tx.execute("SELECT 1 / 0")
        await conn.execute("SET app.ready = 'yes'")

    async with gpool.open_pool(dsn, after_connect=after_connect) as pool, pool.acquire():
        assert await pool.fetchval("SHOW app.ready") == "yes"


async def test_an_error_in_after_connect_reaches_the_caller(dsn, admin):
    errors = [None, KeyError("hook"), None]

    async def after_connect(conn):
        if error := errors.pop(0):
            raise error

    async with gpool.open_pool(dsn, after_connect=after_connect) as pool, pool.acquire():
        with pytest.raises(KeyError, match="hook"):
            await pool.execute("SELECT 1")
        assert await pool.fetchval("SELECT 1") == 1
        assert len(backends(admin)) == 2


async def test_a_hook_that_is_not_async_is_named(dsn):
    with pytest.raises(gpool.InvalidConfigError, match="before_connect must be an async"):
        async with gpool.open_pool(dsn, before_connect=lambda params: None):
            pass


@pytest.mark.parametrize(("extra", "idle"), [("", 30), ("keepalives_idle=77", 77)])
async def test_tcp_keepalives_are_on_unless_overridden(proxy, extra, idle):
    async with gpool.open_pool(f"{proxy.dsn} {extra}") as pool, pool.acquire() as conn:
        with socket.socket(fileno=os.dup(conn.connection.pgconn.socket)) as sock:
            assert sock.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
            assert sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE) == idle
