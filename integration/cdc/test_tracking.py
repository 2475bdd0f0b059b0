"""The event triggers behind `schema_changes`: who installs them, and whom they cannot harm."""

import json

import psycopg
import pytest
from psycopg.conninfo import make_conninfo

from gpool.cdc import Op, ServerConfigError
from gpool.postgres import schema_tracking_sql

from ..support.servers import run_sql
from .helpers import is_load_end, take
from .sink import Sink, contents_of
from .test_migrations import apply_until, drain, following, tables_with

TRACES = """
SELECT (SELECT count(*) FROM pg_event_trigger)
  + (SELECT count(*) FROM pg_namespace WHERE nspname = 'gpool_tracking')"""


@pytest.fixture
def as_role(source, role):
    return make_conninfo(source.dsn, user=role, password="secret")


@pytest.fixture
def as_ordinary(source, role, as_role):
    """The connection string of a role that may create schemas, and may not replicate."""
    database = source.value("SELECT current_database()")
    source.sql(f"ALTER ROLE {role} NOREPLICATION; GRANT CREATE ON DATABASE {database} TO {role}")
    return as_role


async def test_an_administrator_installs_them_for_a_role_that_may_not(source, as_role):
    await source.prepare()
    options = {"dsn": as_role, "create_publication": False, "schema_changes": True}
    with pytest.raises(ServerConfigError, match="schema_tracking_sql"):
        await source.prepare(**options)
    assert source.value(TRACES) == 0
    source.sql(schema_tracking_sql())
    source.sql("ALTER TABLE items ADD n int")
    source.sql(schema_tracking_sql())  # A new secret would make that change unreadable.
    async with source.stream(**options) as stream:
        [event] = await take(stream, 1)
    assert event.change.added_columns == ("n",)


@pytest.mark.parametrize(
    "undo",
    [schema_tracking_sql(remove=True), "ALTER EVENT TRIGGER gpool_tracking_end DISABLE"],
    ids=["removed", "disabled"],
)
async def test_a_stream_raises_once_they_stop_working(source, undo):
    async with source.stream(schema_changes=True) as stream:
        source.sql(undo)
        with pytest.raises(ServerConfigError, match="removed or disabled"):
            await take(stream, 1)
    source.sql(schema_tracking_sql(remove=True))
    assert source.value(TRACES) == 0


async def test_another_version_is_left_alone(source):
    source.sql(schema_tracking_sql())
    source.sql("COMMENT ON SCHEMA gpool_tracking IS 'gpool schema tracking, version 3'")
    with pytest.raises(ServerConfigError, match="version 3"):
        await source.prepare(schema_changes=True)
    assert source.value(TRACES) == 4


async def test_an_ordinary_roles_schema_or_function_is_not_adopted(source, role, as_ordinary):
    run_sql(as_ordinary, "CREATE SCHEMA gpool_tracking")
    with pytest.raises(ServerConfigError, match="ordinary role"):
        await source.prepare(schema_changes=True)
    source.sql("DROP SCHEMA gpool_tracking")
    source.sql(schema_tracking_sql())
    source.sql(f"ALTER FUNCTION gpool_tracking.emit OWNER TO {role}")
    await source.prepare(schema_changes=True)
    assert not source.sql("SELECT FROM pg_proc WHERE proowner = %s::regrole", role)


async def test_the_callers_search_path_plays_no_part(source):
    source.sql("""
        CREATE FUNCTION public.format_type(oid, int) RETURNS text LANGUAGE sql AS 'SELECT ''x''';
        CREATE TABLE public.pg_attribute ()""")
    async with source.stream(schema_changes=True) as stream:
        source.sql("SET search_path = public, pg_catalog; ALTER TABLE items ADD n date")
        [event] = await take(stream, 1)
    assert [column.type_name for column in event.columns] == ["integer", "text", "date"]


async def test_an_ordinary_role_can_neither_read_the_secret_nor_sign(source, role, as_ordinary):
    source.sql(f"ALTER DEFAULT PRIVILEGES GRANT ALL ON TABLES TO {role}")
    source.sql(schema_tracking_sql())
    assert run_sql(as_ordinary, "SELECT * FROM gpool_tracking.secret()") == []
    for sql in ("TABLE gpool_tracking.installation", "SELECT gpool_tracking.emit('{}')"):
        with pytest.raises(psycopg.errors.InsufficientPrivilege):
            run_sql(as_ordinary, sql)


async def test_a_look_alike_or_a_repeat_of_a_drop_is_not_delivered(source, admin):
    emit = "SELECT pg_logical_emit_message(%s, 'gpool.schema', %s::bytea)"
    await source.prepare(schema_changes=True)
    source.sql("SELECT pg_create_logical_replication_slot(%s, 'pgoutput')", f"{source.slot}_2")
    source.sql("ALTER PUBLICATION pub DROP TABLE items")
    [frame] = admin.execute(
        """SELECT data FROM pg_logical_slot_get_binary_changes(%s, NULL, NULL, 'proto_version', '1',
        'publication_names', 'pub', 'messages', 'true') WHERE get_byte(data, 0) = ascii('M')""",
        [f"{source.slot}_2"],
    ).fetchone()
    genuine = frame.partition(b"gpool.schema\0")[2][4:]
    async with source.stream(
        schema_changes=True, create_publication=False, messages=True
    ) as stream:
        assert (await take(stream, 1))[0].change.dropped
        with admin.transaction():
            [xid] = admin.execute("SELECT pg_current_xact_id()::text").fetchone()
            altered = genuine[:32] + json.dumps(json.loads(genuine[32:]) | {"xid": xid}).encode()
            for content in (genuine, altered, b"", b"\xff" * 99):
                admin.execute(emit, [True, content])
                admin.execute(emit, [False, content])
            admin.execute("SELECT pg_logical_emit_message(true, 'mark', '')")
        [event] = await take(stream, 1)
    assert event.prefix == "mark"


async def test_ddl_goes_through_when_they_cannot_describe_it_and_is_made_good(source, admin):
    source.insert(1, 3)
    sink = Sink()
    async with following(source, sink) as stream:
        await apply_until(stream, sink, is_load_end)
    source.sql("ALTER FUNCTION gpool_tracking.family_marks RENAME TO broken")
    source.sql(
        "ALTER TABLE items RENAME name TO title; UPDATE items SET title = 'new' WHERE id = 1"
    )
    source.sql("ALTER FUNCTION gpool_tracking.broken RENAME TO family_marks")
    async with following(source, sink) as stream:
        events = await drain(source, stream, sink)
    assert tables_with(Op.SNAPSHOT, events) == "items"
    assert sink.contents() == contents_of(admin)


@pytest.mark.parametrize("isolation", ["REPEATABLE READ", "SERIALIZABLE"])
async def test_a_migration_under_an_old_snapshot_is_followed(source, admin, isolation):
    source.insert(1, 3)
    sink = Sink()
    async with following(source, sink) as stream:
        await apply_until(stream, sink, is_load_end)
        with psycopg.connect(source.dsn, autocommit=True) as late:
            late.execute(f"BEGIN ISOLATION LEVEL {isolation}; SELECT 1")
            source.sql("ALTER TABLE items ADD a int")
            late.execute("ALTER TABLE items ADD b int; UPDATE items SET b = 1; COMMIT")
        await drain(source, stream, sink)
    assert sink.contents() == contents_of(admin)
