import trio
from psycopg.conninfo import conninfo_to_dict, make_conninfo

import gpool

from ..support.servers import run_sql
from ..support.waiting import until

QUIET = {"autovacuum": "off", "shared_buffers": "16MB"}
SCHEMA = """
CREATE TABLE items (id bigserial PRIMARY KEY, note text);
CREATE ROLE app LOGIN;
GRANT ALL ON items, items_id_seq TO app
"""
INSERT = "INSERT INTO items DEFAULT VALUES RETURNING id"
WHERE = "SELECT inet_server_port()"
SEES = "SELECT EXISTS (SELECT FROM items WHERE id = $1), inet_server_port()"


def port(server):
    return int(conninfo_to_dict(server.conninfo)["port"])


def open_cluster(*servers, user="postgres", **options):
    """Open a cluster of servers, or of proxies to them."""
    dsns = [getattr(each, "dsn", None) or each.conninfo for each in servers]
    return gpool.open_cluster([make_conninfo(dsn, user=user) for dsn in dsns], **options)


def value(server, sql, *args):
    return run_sql(server.conninfo, sql, *args)[0][0]


def health(cluster):
    return [member.healthy for member in cluster.members()]


def roles(cluster):
    return [member.role for member in cluster.members()]


async def caught_up(primary, *standbys):
    run_sql(
        primary.conninfo, "SELECT pg_logical_emit_message(true, '', '')"
    )  # Has the log flushed.
    end = value(primary, "SELECT pg_current_wal_flush_lsn()::text")
    reached = "SELECT pg_last_wal_replay_lsn() >= %s"
    await until(lambda: all(value(standby, reached, end) for standby in standbys))


async def pause(*standbys):
    for standby in standbys:
        run_sql(standby.conninfo, "SELECT pg_wal_replay_pause()")
    state = "SELECT pg_get_wal_replay_pause_state()"
    await until(lambda: all(value(standby, state) == "paused" for standby in standbys))


def resume(standby):
    run_sql(standby.conninfo, "SELECT pg_wal_replay_resume()")


def follow(standby, upstream):
    """Point a standby at another server, or at none."""
    conninfo = upstream.conninfo if upstream else ""
    run_sql(standby.conninfo, f"ALTER SYSTEM SET primary_conninfo = '{conninfo}'")
    run_sql(standby.conninfo, "ALTER SYSTEM SET primary_slot_name = ''")
    run_sql(standby.conninfo, "SELECT pg_reload_conf()")


async def in_thread(fn, *args):
    return await trio.to_thread.run_sync(fn, *args)


async def ports_read(replica, times=6):
    return {await replica.fetchval(WHERE) for _ in range(times)}
