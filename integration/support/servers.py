"""Databases, and statements that run in a clean session."""

import os
import time
import uuid
from contextlib import contextmanager, suppress

import psycopg
from psycopg.conninfo import make_conninfo

# The connections that `run_sql` may use again, by process and connection string.
_idle = {}


def run_sql(conninfo, sql, *args):
    """Run one statement in a clean session, and return its rows, if it has any."""
    idle = _idle.get((os.getpid(), conninfo))
    conn = _take_live(idle) or psycopg.connect(
        conninfo, autocommit=True, prepare_threshold=None, application_name="admin"
    )
    try:
        cursor = conn.execute(sql, args or None)
        rows = cursor.fetchall() if cursor.description is not None else None
        # Only a new session gets the settings of its database and role.
        if idle is not None and "ALTER DATABASE" not in str(sql):
            with suppress(psycopg.OperationalError):  # The statement may have ended its session.
                conn.execute("DISCARD ALL")
                idle.append(conn)
                conn = None
        return rows
    finally:
        if conn is not None:
            conn.close()


def _take_live(idle):
    while idle:
        with suppress(IndexError, psycopg.OperationalError):  # Threads share the list.
            (conn := idle.pop()).execute("")
            return conn
    return None


@contextmanager
def keeping_connections(conninfo):
    """Let `run_sql` keep its connections, since starting a backend costs more than most tests."""
    key = os.getpid(), conninfo
    _idle[key] = []
    try:
        yield conninfo
    finally:
        for conn in _idle.pop(key):
            conn.close()


@contextmanager
def temporary_database(cluster, options=""):
    name = f"gpool_{uuid.uuid4().hex[:12]}"
    run_sql(cluster, f"CREATE DATABASE {name} {options}")
    try:
        with keeping_connections(make_conninfo(cluster, dbname=name)) as conninfo:
            yield conninfo
    finally:
        slots = "FROM pg_replication_slots WHERE database = %s"
        while run_sql(cluster, f"SELECT pg_terminate_backend(active_pid) {slots}", name):
            with suppress(psycopg.errors.ObjectInUse, psycopg.errors.UndefinedObject):
                run_sql(cluster, f"SELECT pg_drop_replication_slot(slot_name) {slots}", name)
            time.sleep(0.01)
        run_sql(cluster, f"DROP DATABASE {name} WITH (FORCE)")
