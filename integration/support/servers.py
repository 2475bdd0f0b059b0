"""Databases, and statements on connections of their own."""

import time
import uuid
from contextlib import contextmanager, suppress

import psycopg
from psycopg.conninfo import make_conninfo


def run_sql(conninfo, sql, *args):
    """Run one statement on a connection of its own, and return its rows, if it has any."""
    with psycopg.connect(conninfo, autocommit=True, application_name="admin") as conn:
        cursor = conn.execute(sql, args or None)
        return cursor.fetchall() if cursor.description is not None else None


@contextmanager
def temporary_database(cluster, options=""):
    name = f"gpool_{uuid.uuid4().hex[:12]}"
    run_sql(cluster, f"CREATE DATABASE {name} {options}")
    try:
        yield make_conninfo(cluster, dbname=name)
    finally:
        slots = "FROM pg_replication_slots WHERE database = %s"
        while run_sql(cluster, f"SELECT pg_terminate_backend(active_pid) {slots}", name):
            with suppress(psycopg.errors.ObjectInUse, psycopg.errors.UndefinedObject):
                run_sql(cluster, f"SELECT pg_drop_replication_slot(slot_name) {slots}", name)
            time.sleep(0.01)
        run_sql(cluster, f"DROP DATABASE {name} WITH (FORCE)")
