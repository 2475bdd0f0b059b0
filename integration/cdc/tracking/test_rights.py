"""Schema tracking gives no role more than it had, and needs no superuser once it is installed."""

import json

import psycopg
import pytest
import trio
from psycopg.errors import InsufficientPrivilege

from gpool.cdc import PositionLostError, ServerConfigError
from gpool.postgres import schema_tracking_sql
from gpool.postgres._tracking.announcements import Installation

from ...support.servers import run_sql
from ...support.waiting import until
from ..helpers import Source, take
from ..test_migrations import drain, following
from .helpers import converge, load, loaded, summary

VIEWS = ["installation", "memories", "names"]
SECRETS = "SELECT count(*) FROM gpool_tracking.secret()"
EMITTERS = "SELECT oid::regprocedure::text FROM pg_proc WHERE proname = 'pg_logical_emit_message'"


def test_a_role_that_may_write_all_data_can_change_nothing(source, new_role):
    source.sql(schema_tracking_sql())
    _, dsn = new_role("IN ROLE pg_write_all_data")
    found = source.sql(
        "SELECT relname FROM pg_class WHERE relnamespace = 'gpool_tracking'::regnamespace"
    )
    assert len(found) == len(VIEWS) + 1
    for (name,) in found:
        for sql in ("DELETE FROM {}", "INSERT INTO {} DEFAULT VALUES", "TRUNCATE {}"):
            with pytest.raises((psycopg.ProgrammingError, psycopg.OperationalError)):
                run_sql(dsn, sql.format(f"gpool_tracking.{name}"))
    with pytest.raises(InsufficientPrivilege):
        run_sql(dsn, "SELECT gpool_tracking.request(%s)", "0" * 64 + '{"slot": "x"}')


async def test_a_role_with_no_rights_forces_no_load_and_holds_up_no_stream(
    source, sink, new_role, session
):
    role, dsn = new_role()
    source.sql(f"CREATE SCHEMA own AUTHORIZATION {role}")
    oid = source.value("SELECT 'items'::regclass::oid")
    async with loaded(source, sink) as stream:
        with session(dsn) as conn:
            for number, value in enumerate(["x", f"{{{oid}}}"]):
                for setting in ("dropped", "rewritten", "request"):
                    conn.execute(f"SET gpool_tracking.{setting} = '{value}'")
                conn.execute(f"CREATE TEMP TABLE x{number} (); CREATE TABLE own.y{number} ()")
            conn.execute("BEGIN; SELECT gpool_tracking.recall(''), gpool_tracking.past_names('')")
            source.sql("ALTER TABLE items RENAME TO things")
            assert summary(await drain(source, stream, sink)) == ["schema things"]


def test_the_secret_follows_the_current_role(source, new_role, admin):
    source.sql(schema_tracking_sql())
    role, dsn = new_role()
    source.sql(f"CREATE SCHEMA own AUTHORIZATION {role}")
    assert admin.execute(SECRETS).fetchone() == (1,)
    admin.execute(f"SET ROLE {role}")
    assert admin.execute(SECRETS).fetchone() == (0,)
    admin.execute("RESET ROLE")
    # Like an automatic one, this ANALYZE runs the owner's function in a superuser's session.
    run_sql(
        dsn,
        f"""
        CREATE FUNCTION own.peek(int) RETURNS int8 LANGUAGE plpgsql IMMUTABLE
          AS 'BEGIN RETURN ({SECRETS}); END';
        CREATE TABLE own.t AS SELECT 1 AS n FROM generate_series(1, 9);
        CREATE INDEX peeking ON own.t (own.peek(n))""",
    )
    admin.execute("ANALYZE own.t")
    seen = "SELECT most_common_vals::text FROM pg_stats WHERE tablename = 'peeking'"
    assert source.value(seen) == "{0}"


async def test_the_manuals_revoke_shuts_out_a_role_that_reads_all_data(
    source, admin, sink, new_role, session
):
    source.sql(f"{schema_tracking_sql()} CREATE PUBLICATION pub FOR TABLE items")
    subscriber, dsn = new_role("REPLICATION IN ROLE pg_read_all_data")
    reader = session(new_role("IN ROLE pg_read_all_data")[1])
    emitters = ", ".join(name for (name,) in source.sql(EMITTERS))
    source.sql(f"REVOKE EXECUTE ON FUNCTION {emitters} FROM PUBLIC")
    options = {"dsn": dsn, "create_publication": False}
    with pytest.raises(ServerConfigError, match="GRANT EXECUTE"):
        await load(source, sink, **options)
    source.sql(f"GRANT EXECUTE ON FUNCTION {emitters} TO {subscriber}")

    async with loaded(source, sink, **options) as stream:
        with pytest.raises(InsufficientPrivilege):
            reader.execute("SELECT pg_logical_emit_message(true, 'gpool.schema', 'x')")
        secret = Installation(*reader.execute("TABLE gpool_tracking.installation").fetchone())
        with pytest.raises(InsufficientPrivilege), reader.transaction():
            [xid] = reader.execute("SELECT pg_current_xact_id()::text").fetchone()
            body = json.dumps({"slot": source.slot})
            signature = secret.sign(f"request {xid}{body}".encode()).hex()
            reader.execute("SELECT gpool_tracking.request(%s)", [signature + body])
        source.sql("ALTER TABLE items ADD n int")
        assert summary(await converge(source, admin, stream, sink)) == ["schema items"]


async def test_a_refresh_is_harmless(source, admin, sink):
    await load(source, sink)
    source.sql("ALTER TABLE items ADD a int")
    before = [source.sql(f"TABLE gpool_tracking.{view}") for view in VIEWS]
    for view in VIEWS:
        source.sql(f"REFRESH MATERIALIZED VIEW gpool_tracking.{view}")
    assert all(before) and before == [source.sql(f"TABLE gpool_tracking.{v}") for v in VIEWS]
    source.sql("ALTER TABLE items ADD b int")
    async with following(source, sink) as stream:
        assert summary(await converge(source, admin, stream, sink)) == ["schema items"] * 2


@pytest.mark.parametrize("view", VIEWS[:2])
async def test_emptying_a_view_stops_the_stream_and_no_ddl(source, view):
    async with source.stream(schema_changes=True) as stream:
        source.sql(f"REFRESH MATERIALIZED VIEW gpool_tracking.{view} WITH NO DATA")
        source.sql("ALTER TABLE items ALTER name TYPE int USING 1")
        with pytest.raises(ServerConfigError, match="removed or disabled"):
            await take(stream, 9)


async def test_a_new_secret_stops_this_stream_and_the_next(source):
    refresh = "REFRESH MATERIALIZED VIEW gpool_tracking.installation"
    async with source.stream(schema_changes=True) as stream:
        source.sql(f"{refresh} WITH NO DATA; {refresh}; ALTER TABLE items ADD n int")
        with pytest.raises((PositionLostError, ServerConfigError), match="secret"):
            await take(stream, 1)
    with pytest.raises(PositionLostError, match="new secret"):
        await source.prepare(schema_changes=True)


async def test_ddl_waits_out_an_open_refresh_and_is_announced(source, admin, sink, session):
    source.insert(1)
    await load(source, sink)
    refresher, migrator = session(), session()
    refresher.execute("BEGIN; REFRESH MATERIALIZED VIEW gpool_tracking.installation")
    async with trio.open_nursery() as nursery:
        ddl = "ALTER TABLE items ALTER name TYPE text USING upper(name)"
        nursery.start_soon(trio.to_thread.run_sync, migrator.execute, ddl)
        await until(lambda: source.value("SELECT pg_blocking_pids(%s)", migrator.info.backend_pid))
        refresher.execute("COMMIT")
    async with following(source, sink) as stream:
        assert summary(await converge(source, admin, stream, sink)) == ["snapshot items"]


@pytest.mark.parametrize("control", ["ordinary role", "pgbouncer"])
async def test_the_control_connection_needs_no_secret_and_no_session(
    source, admin, sink, new_role, request, control
):
    source.sql(f"{schema_tracking_sql()} CREATE PUBLICATION pub FOR TABLE items")
    dsn = request.getfixturevalue(control) if control == "pgbouncer" else new_role()[1]
    options = {"control_conninfo": dsn, "create_publication": False}
    async with loaded(source, sink, **options) as stream:
        source.sql("ALTER TABLE items ADD n int DEFAULT 1")
        await converge(source, admin, stream, sink)


async def test_a_hosted_server_whose_administrator_is_no_superuser(new_server, sink):
    """RDS lets its administrator make event triggers, and grants replication through a role."""
    server = new_server()
    source = Source(server.conninfo)
    source.sql("""
        CREATE ROLE rds_replication; CREATE ROLE main LOGIN SUPERUSER;
        CREATE ROLE reader LOGIN IN ROLE rds_replication; GRANT SELECT ON items TO reader;
        ALTER TABLE items OWNER TO main; CREATE PUBLICATION pub FOR TABLE items""")
    as_main, as_reader = (f"{server.conninfo} user={name}" for name in ("main", "reader"))
    run_sql(as_main, schema_tracking_sql())
    source.sql("ALTER ROLE main NOSUPERUSER")
    assert run_sql(as_reader, SECRETS) == [(1,)]
    source.sql("ALTER ROLE reader REPLICATION")  # Only RDS lets the membership open a link.
    source.insert(1)
    with psycopg.connect(server.conninfo, autocommit=True) as admin:
        async with loaded(source, sink, dsn=as_reader, create_publication=False) as stream:
            run_sql(as_main, "ALTER TABLE items ADD n int DEFAULT 1")
            events = await converge(source, admin, stream, sink)
    assert summary(events) == ["schema items", "snapshot items"]
    run_sql(as_main, schema_tracking_sql(remove=True))

    # Elsewhere, an ordinary role could have made one of that name for itself.
    source.sql("GRANT rds_replication TO main WITH ADMIN OPTION")
    source.sql(schema_tracking_sql())
    assert run_sql(as_main, SECRETS) == [(0,)]
