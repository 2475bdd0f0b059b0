"""The targets that the shared tests run on, each read by its own driver and not by gpool."""

from contextlib import contextmanager

import psycopg

import gpool

from ..cdc.sink import contents_of
from ..support.servers import run_sql, temporary_database
from .duckdb_copy import duckdb_copy


class PostgresCopy:
    kind = "postgres"

    def __init__(self, location):
        self.location = location

    def open(self):
        return gpool.mirror.open_postgres(self.location)

    def sql(self, sql):
        """Run a statement, and return its rows if it has any."""
        return run_sql(self.location, sql)

    @contextmanager
    def snapshot(self):
        """Yield a function like `sql`, which sees the copy as it is now."""
        with psycopg.connect(self.location) as conn:
            conn.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; SELECT 1")
            yield lambda sql: conn.execute(sql).fetchall()

    def contents(self):
        """Return each of the copy's tables as `published_contents` does."""
        found = published_contents(self.location, None)
        return {name: rows for name, rows in found.items() if name[0] != "gpool_mirror"}

    def staging_tables(self):
        sql = "SELECT table_name FROM information_schema.tables WHERE table_schema = 'gpool_mirror'"
        return [name for (name,) in self.sql(sql) if name != "records"]


@contextmanager
def postgres_copy(cluster, _folder):
    with temporary_database(cluster) as conninfo:
        yield PostgresCopy(conninfo)


COPIES = {"postgres": postgres_copy, "duckdb": duckdb_copy}


def published_contents(conninfo, publication="pub"):
    """Return each table's sorted column names, and its sorted rows as PostgreSQL's text."""
    with psycopg.connect(conninfo, autocommit=True, application_name="admin") as conn:
        conn.execute("SET extra_float_digits = 3; SET DateStyle = ISO; SET bytea_output = hex")
        conn.execute("SET IntervalStyle = postgres")
        return {
            name: (sorted(column for column, *_ in columns), rows)
            for name, (columns, rows) in contents_of(conn, publication).items()
        }
