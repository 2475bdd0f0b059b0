"""Options and connection strings are checked when `open_pool` is called, before any I/O."""

import traceback
from math import inf

import pytest

import gpool
from gpool.postgres._pool.options import PostgresConfig
from gpool.postgres._wire import connect, conninfo


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_con": 3}, "'max_con'; did you mean 'max_conns'"),
        ({"max_size": 3}, "did you mean 'max_conns'"),
        ({"host": "db"}, "belongs in the connection string"),
        ({"max_conns": 0}, "max_conns must be an int of 1 or more"),
        ({"max_conns": "10"}, "max_conns must be an int"),
        ({"max_conns": True}, "max_conns must be an int"),
        ({"min_conns": 5, "max_conns": 2}, "must not exceed"),
        ({"connect_timeout": 0}, "connect_timeout must be"),
        ({"cleanup_timeout": float("nan")}, "cleanup_timeout must be"),
        ({"acquire_timeout": "5s"}, "acquire_timeout must be a number of seconds"),
        ({"statement_cache_capacity": -1}, "statement_cache_capacity"),
        ({"reset_query": "RESET\0"}, "reset_query"),
        ({"lazy": "no"}, "lazy must be True or False"),
        ({"settings": "jit=off"}, "settings must be a dict"),
        ({"settings": {"jit -c x": "off"}}, "not a setting's name"),
        ({"settings": {"jit": None}}, r"settings\['jit'\]"),
        ({"settings": {"client_encoding": "LATIN1"}}, "UTF8"),
        ({"after_connect": "SET x = 1"}, "after_connect must be an async function"),
        ({"instruments": gpool.Instrument()}, "list of gpool.Instrument instances"),
        ({"instruments": [gpool.Instrument]}, "list of gpool.Instrument instances"),
    ],
)
def test_a_bad_option_is_named(options, message):
    with pytest.raises(gpool.InvalidConfigError, match=message) as caught:
        gpool.open_pool("", **options)
    assert isinstance(caught.value, ValueError)


def test_the_defaults_are_those_of_the_manual():
    config = PostgresConfig("", {})
    pinned = {
        "min_conns": 0,
        "acquire_timeout": inf,
        "max_waiting": inf,
        "leak_threshold": inf,
        "lazy": False,
        "max_conn_lifetime": 3600,
        "max_conn_idle_time": 1800,
        "health_check_period": 60,
        "ping_after_idle": 5,
        "reset_query_timeout": 5,
        "cleanup_timeout": 5,
        "close_timeout": 5,
        "name": None,
        "after_connect": None,
    }
    assert {name: getattr(config, name) for name in pinned} == pinned
    session = config.session
    assert (session.settings, session.reset_query) == ({}, None)
    assert (session.description_cache_capacity, connect.DEFAULT_TIMEOUT) == (64, 10)


def test_defaults_that_depend_on_other_options():
    assert 4 <= PostgresConfig("", {}).max_conns <= 20
    assert PostgresConfig("", {"min_conns": 30}).max_conns == 30
    assert PostgresConfig("", {}).session.statement_cache_capacity == 64
    assert PostgresConfig("", {"reset_query": "DISCARD ALL"}).session.statement_cache_capacity == 0


URL = "postgresql://app:p%40ss@db:5433/shop?sslmode=require"


@pytest.mark.parametrize(
    "pasted",
    [
        f"  {URL}\r\n",
        f"\ufeff{URL}",
        f'"{URL}"',
        f"DATABASE_URL={URL}",
        f"export DATABASE_URL='{URL}'",
        f'DB_URL = "{URL}"',
        f"psql '{URL}'",
        URL.replace("postgresql", "postgres"),
        URL.replace("postgresql", "postgresql+asyncpg"),
        "jdbc:postgresql://db:5433/shop?user=app&password=p%40ss&ssl=true",
        "host=db port=5433\nuser=app password='p@ss' dbname=shop sslmode=require",
        '"host=db port=5433 user=app password=p@ss dbname=shop sslmode=require"',
    ],
)
def test_a_connection_string_as_it_is_pasted(pasted):
    expected = {"user": "app", "password": "p@ss", "host": "db", "port": "5433", "dbname": "shop"}
    assert conninfo.parse(pasted) == expected | {"sslmode": "require"}


@pytest.mark.parametrize(
    ("malformed", "message"),
    [
        ("postgresql://app:hun@ter2@db/shop", "percent-encode"),
        ("postgresql://app:hun/ter2@db/shop", "percent-encode"),
        ("postgresql://app:hun%ter2@db/shop", "percent-encode"),
        ("postgresql://app:hun ter2@db/shop", "percent-encode"),
        ("postgresql://app:hunter2@[::1/shop", "IPv6"),
        ("postgresql://app:hunter2", "port is not a number"),
        ("postgresql://app:hunter2@db/shop?schema=public", "no parameter 'schema'.*search_path"),
        ("postgresql://app:hunter2@db/shop?sslmod=require", "did you mean 'sslmode'"),
        ("mysql://app:hunter2@db/shop", "Write postgresql://"),
        ("mysql://app:hunter2@db/shop?a=b", "Write postgresql://"),
        ("host=db password=hun ter2", 'missing "="'),
        ("host=db password=hun ter2=x", "malformed"),
        ("host=db password='hunter2", "unterminated"),
        ("password=hunter2\0", "NUL"),
        (None, "must be a str"),
    ],
)
def test_a_malformed_connection_string_is_explained_without_its_password(malformed, message):
    with pytest.raises(gpool.InvalidConfigError, match=message) as caught:
        gpool.open_pool(malformed)
    assert "ter2" not in "".join(traceback.format_exception(caught.value))


def test_hosts_must_match_their_ports():
    hosts = conninfo.each_host({"host": "a, b", "port": "1"})
    assert [(each["host"], each["port"]) for each in hosts] == [("a", "1"), ("b", "1")]
    with pytest.raises(gpool.InvalidConfigError, match="as many hosts as ports"):
        list(conninfo.each_host({"host": "a,b", "port": "1,2,3"}))
