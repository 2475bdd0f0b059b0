"""Each vendor's database, behind the few things that a test must say differently for it."""

import sqlite3
import time
from contextlib import closing, contextmanager, suppress
from functools import partial

import psycopg
import pymysql
from psycopg.conninfo import make_conninfo

import gpool

from ..pool.helpers import backends, sleeping
from ..support.proxy import run_proxy

ITEMS = "CREATE TABLE items (id int PRIMARY KEY, name varchar(100))"


class Database:
    """It has an empty table `items`. `witness` is a connection that shares no code with gpool."""

    placeholder = "%s"
    endless = "WITH RECURSIVE n (i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT i FROM n"

    def __init__(self, witness, conninfo):
        self.witness, self.conninfo = witness, conninfo
        self.ask(ITEMS)
        self.insert = self.sql("INSERT INTO items VALUES (?, ?)")

    def sql(self, text):
        return text.replace("?", self.placeholder)

    def series(self, count):
        return self.endless.replace("FROM n)", f"FROM n WHERE i < {count})")

    def ask(self, sql):
        with closing(self.witness.cursor()) as cursor:
            cursor.execute(sql)
            return list(cursor.fetchall()) if cursor.description else None

    def stored(self):
        return [id for (id,) in self.ask("SELECT id FROM items ORDER BY id")]

    def arguments(self, **options):
        return {"conninfo": self.conninfo, "vendor": self.vendor, **options}

    def open(self, **options):
        return gpool.open_pool(**self.arguments(**options))


class Postgres(Database):
    vendor, errors = "postgres", psycopg
    slow = "SELECT pg_sleep(600)"

    def sql(self, text):
        for number in range(text.count("?")):
            text = text.replace("?", f"${number + 1}", 1)
        return text

    def running(self):
        return sleeping(self.witness)

    def connections(self):
        return backends(self.witness)

    def kill(self, id):
        self.ask(f"SELECT pg_terminate_backend({id})")

    @contextmanager
    def behind_a_proxy(self):
        with run_proxy(self.conninfo) as proxy:
            self.conninfo = proxy.dsn
            yield proxy


class Generic(Postgres):
    """PostgreSQL again, through psycopg's blocking connection."""

    vendor, sql = "dbapi", Database.sql

    def arguments(self, **options):
        connect = partial(psycopg.connect, self.conninfo)
        return {"vendor": "dbapi", "connect": connect, "interrupt": cancel, **options}

    def series(self, count):
        return f"SELECT generate_series(1, {count}) AS i"


def cancel(conn):
    conn.cancel_safe()


class Mysql(Database):
    vendor, errors = "mysql", pymysql
    slow = "SELECT SLEEP(600)"
    _digits = " UNION ALL ".join(f"SELECT {digit} AS d" for digit in range(10))
    _tables = ", ".join([f"({_digits}) {{}}"] * 12).format(*"abcdefghijkl")
    # Without the hint MySQL would join by hashing, and never get to the first row.
    endless = f"SELECT /*+ NO_BNL() */ a.d AS i, repeat('x', 500) FROM {_tables}"

    def series(self, count):
        tables = ", ".join(f"({self._digits}) {name}" for name in "abcde")
        number = "1 + a.d + b.d * 10 + c.d * 100 + d.d * 1000 + e.d * 10000"
        if count <= 10:
            tables, number = f"({self._digits}) a", "1 + a.d"
        return f"SELECT {number} AS i FROM {tables} HAVING i <= {count} ORDER BY i"

    def connections(self, where="true"):
        ours = "db = database() AND id <> connection_id()"
        sql = f"SELECT id FROM information_schema.processlist WHERE {ours} AND {where}"
        return {id for (id,) in self.ask(sql)}

    def running(self):
        return self.connections("state = 'User sleep'")

    def kill(self, id):
        with suppress(pymysql.OperationalError):
            self.ask(f"KILL {id}")

    @contextmanager
    def behind_a_proxy(self):
        port = self.conninfo.rpartition(":")[2].partition("/")[0]
        with run_proxy(make_conninfo(host="127.0.0.1", port=port)) as proxy:
            self.conninfo = self.conninfo.replace(f":{port}/", f":{proxy.port}/")
            self.conninfo += "?ssl-mode=disabled"  # So that the proxy can watch for a COMMIT.
            yield proxy


class Sqlite(Database):
    vendor, errors, placeholder = "sqlite", sqlite3, "?"
    slow = Database.endless.replace("SELECT i FROM n", "SELECT max(tick(i)) FROM n")
    ticks = 0

    def arguments(self, after_connect=None, **options):
        async def set_up(conn):
            await conn.run_sync(lambda raw: raw.create_function("tick", 1, self._tick))
            await conn.execute("PRAGMA synchronous = OFF")
            if after_connect is not None:
                await after_connect(conn)

        return super().arguments(after_connect=set_up, **options)

    def _tick(self, number):
        self.ticks += 1
        time.sleep(0.0005)

    def running(self):
        before = self.ticks
        time.sleep(0.02)
        return self.ticks != before
