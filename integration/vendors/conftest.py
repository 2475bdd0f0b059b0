import sqlite3
from contextlib import closing

import pytest

from .databases import Generic, Mysql, Postgres, Sqlite


@pytest.fixture
def postgres(admin, dsn):
    return Postgres(admin, dsn)


@pytest.fixture
def dbapi(admin, dsn):
    return Generic(admin, dsn)


@pytest.fixture
def mysql(mysql_server, mysql_url):
    with mysql_server.connect(mysql_url.rpartition("/")[2]) as witness:
        yield Mysql(witness, mysql_url)


@pytest.fixture
def sqlite(tmp_path):
    with closing(sqlite3.connect(tmp_path / "db", isolation_level=None)) as witness:
        witness.execute("PRAGMA synchronous = OFF")
        yield Sqlite(witness, tmp_path / "db")


@pytest.fixture(params=["postgres", "sqlite", "mysql", "dbapi"])
def db(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(params=["postgres", "mysql", "dbapi"])
def server(request):
    """A database that is on the other side of a link."""
    return request.getfixturevalue(request.param)
