"""Fixtures for tests on a real server. They are sync, because async ones last one test."""

import os
from contextlib import ExitStack

import psycopg
import pytest

import gpool
from gpool.testing import temporary_server

from .support.mysql import run_mysql
from .support.pgbouncer import run_pgbouncer
from .support.proxy import run_proxy
from .support.servers import keeping_connections, temporary_database

ROOMY = {"max_connections": 250, "max_replication_slots": 30, "max_wal_senders": 30}


@pytest.fixture(scope="session")
def cluster():
    """The connection string of the server that tests share. Never stop or reconfigure it."""
    with ExitStack() as stack:
        url = os.environ.get("DATABASE_URL")
        url = url or stack.enter_context(temporary_server(**ROOMY)).conninfo
        yield stack.enter_context(keeping_connections(url))


@pytest.fixture(scope="session")
def server_version(cluster):
    with psycopg.connect(cluster) as conn:
        return conn.info.server_version // 10000


@pytest.fixture(autouse=True)
def _skip_on_older_servers(request):
    marker = request.node.get_closest_marker("postgres")
    if marker and request.getfixturevalue("server_version") < marker.args[0]:
        pytest.skip(f"needs PostgreSQL {marker.args[0]}")


@pytest.fixture
def dsn(cluster):
    """An empty database, as key=value pairs. It and its slots are dropped afterwards."""
    with temporary_database(cluster) as conninfo:
        yield conninfo


@pytest.fixture
def admin(dsn):
    """A blocking psycopg connection to `dsn`: a witness that shares no code with gpool."""
    with psycopg.connect(dsn, autocommit=True, application_name="admin") as conn:
        yield conn


@pytest.fixture
def new_server():
    """Starts servers of the test's own, to stop or reconfigure: `new_server(**settings)`."""
    with ExitStack() as stack:
        yield lambda **settings: stack.enter_context(temporary_server(**settings))


@pytest.fixture
def new_standby(new_server):
    """Starts standbys that last for the test: `new_standby(server, **settings)`."""
    with ExitStack() as stack:
        yield lambda server, **settings: stack.enter_context(server.standby(**settings))


@pytest.fixture
def proxy(dsn):
    with run_proxy(dsn) as proxy:
        yield proxy


@pytest.fixture
def pgbouncer(dsn):
    """`dsn` through PgBouncer in transaction mode, with two backends."""
    with run_pgbouncer(dsn) as conninfo:
        yield conninfo


@pytest.fixture(scope="session")
def mysql_server():
    """The MariaDB or MySQL that tests share. GPOOL_MYSQLD chooses the program."""
    with run_mysql() as server:
        yield server


@pytest.fixture
def mysql_url(mysql_server):
    """An empty MySQL database, which is dropped afterwards."""
    with mysql_server.temporary_database() as url:
        yield url


@pytest.fixture
def nats_url():
    from .support.nats import run_nats  # Not every environment has the brokers' clients.

    with run_nats() as [server]:
        yield server.url


@pytest.fixture
def kafka_servers():
    """librdkafka's mock of a broker."""
    from .support.kafka import run_mock_kafka

    with run_mock_kafka() as mock:
        yield mock.servers


@pytest.fixture
async def pool(dsn):
    async with gpool.open_pool(dsn, max_conns=4) as pool:
        yield pool
