"""Going from version 1 to version 2, with the first release as the witness of version 1."""

import os
import subprocess
import sys
import warnings
from pathlib import Path

import psycopg
import pytest
import trio

from gpool.cdc import PublicationWarning
from gpool.postgres import schema_tracking_sql

from ...support.waiting import until
from ..test_migrations import following
from ..test_tracking import TRACES
from .helpers import converge, load, loaded, stored, summary
from .test_moves import MOVE, PUBLICATION, TABLES

ROOT = Path(__file__).parents[3]
VERSION = """
SELECT right(obj_description(oid, 'pg_namespace'), 1)::int FROM pg_namespace
WHERE nspname = 'gpool_tracking'"""

pytestmark = pytest.mark.filterwarnings("ignore:this database has version 1")


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """The environment in which Python imports the first release."""
    folder = tmp_path_factory.mktemp("released")
    archive = subprocess.check_output(["git", "archive", "5db0c01", "src"], cwd=ROOT)
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    return os.environ | {"PYTHONPATH": str(folder / "src")}


@pytest.fixture(scope="module")
def version_1_sql(released):
    program = "import gpool.postgres; print(gpool.postgres.schema_tracking_sql())"
    return subprocess.check_output([sys.executable, "-c", program], env=released, text=True)


@pytest.fixture
def old_consumer(source, released, tmp_path):
    """Runs the first release until an event of some kind, and returns its errors."""

    async def run(last_op):
        arguments = [source.dsn, source.slot, tmp_path / "sink", last_op]
        done = await trio.run_process(
            [sys.executable, "-m", "integration.cdc.tracking.consumer", *arguments],
            cwd=ROOT,
            env=released,
            capture_stdout=True,
            capture_stderr=True,
            check=False,
        )
        assert done.returncode or done.stdout.decode().startswith(released["PYTHONPATH"])
        return done.stderr.decode()

    source.sql("CREATE PUBLICATION pub FOR ALL TABLES WITH (publish_via_partition_root)")
    return run


async def test_a_slot_with_old_messages_and_an_owed_load_ends_exact(
    source, admin, old_consumer, session, tmp_path
):
    source.sql("""
        CREATE TYPE mood AS ENUM ('sad'); CREATE TABLE slow (id int PRIMARY KEY, v text);
        CREATE TABLE quiet (id int PRIMARY KEY, m mood) PARTITION BY LIST (id);
        CREATE TABLE only_part PARTITION OF quiet DEFAULT; CREATE TABLE held (id int PRIMARY KEY);
        INSERT INTO quiet VALUES (1, 'sad'); INSERT INTO slow VALUES (1, 'a');
        INSERT INTO held VALUES (1); CREATE TABLE queued (id int PRIMARY KEY);
        CREATE FUNCTION gate(v text) RETURNS text LANGUAGE plpgsql
          AS 'BEGIN PERFORM pg_advisory_xact_lock(7); RETURN upper(v); END'""")
    source.insert(1, 3)
    assert await old_consumer("snapshot_end") == ""
    source.sql("ALTER TABLE items ADD n int DEFAULT 7")
    assert await old_consumer("schema") == ""  # Its checkpoint now says that a load is owed.
    source.sql("ALTER TABLE items RENAME TO things; UPDATE things SET n = 8 WHERE id = 1")

    gatekeeper, rewriter, holder, upgrader = (session() for _ in range(4))

    async def start(conn, sql):
        nursery.start_soon(trio.to_thread.run_sync, conn.execute, sql)
        await until(lambda: source.value("SELECT pg_blocking_pids(%s)", conn.info.backend_pid))

    async with trio.open_nursery() as nursery:
        # One migration is open as the upgrade begins. One runs while it is uncommitted. And one
        # begins to rewrite under version 1, and ends under version 2.
        gatekeeper.execute("SELECT pg_advisory_lock(7)")
        await start(rewriter, "ALTER TABLE slow ALTER v TYPE text USING gate(v)")
        holder.execute("BEGIN; ALTER TABLE held RENAME id TO key")
        await start(upgrader, f"BEGIN; {schema_tracking_sql()}")
        holder.execute("COMMIT")
        await until(lambda: upgrader.info.transaction_status.name == "INTRANS")
        source.sql("ALTER TABLE queued ADD q int; INSERT INTO queued VALUES (1, 1)")
        upgrader.execute("COMMIT")
        gatekeeper.execute("SELECT pg_advisory_unlock(7)")
    assert source.value(VERSION) == 2
    source.sql("ALTER TABLE held ADD later int; INSERT INTO held VALUES (2, 2)")

    assert "upgrade gpool" in await old_consumer("snapshot_end")
    sink = stored(tmp_path / "sink")
    async with following(source, sink, create_publication=False) as stream:
        events = summary(await converge(source, admin, stream, sink))
    assert {"snapshot things", "snapshot slow", "snapshot queued"} <= set(events)
    # A name that version 1 saw go is still no typo.
    async with following(source, sink, tables=["items"]) as stream:
        source.sql("ALTER TABLE quiet ADD last int")
        assert summary(await converge(source, admin, stream, sink)) == ["schema quiet"]


async def test_a_running_old_subscriber_stops_at_the_upgrade_and_loses_nothing(
    source, admin, old_consumer, tmp_path
):
    # Version 1 described these in another way, and the upgrade must not find a difference.
    source.sql("""
        CREATE TYPE mood AS ENUM ('sad'); CREATE TYPE pair AS (a int, m mood);
        CREATE TABLE parts (id int PRIMARY KEY, p pair[]) PARTITION BY LIST (id);
        CREATE TABLE rest PARTITION OF parts DEFAULT""")

    async def upgrade():
        await until(lambda: source.slot_field("active"))
        await trio.to_thread.run_sync(source.sql, schema_tracking_sql())
        source.sql("ALTER TABLE items ADD n int; INSERT INTO items VALUES (1, 'a', 1)")

    async with trio.open_nursery() as nursery:
        nursery.start_soon(upgrade)
        errors = await old_consumer("insert")
    assert "later version" in errors or "removed or disabled" in errors
    sink = stored(tmp_path / "sink")
    async with following(source, sink, create_publication=False) as stream:
        events = await converge(source, admin, stream, sink)
        source.sql("ALTER TABLE parts ADD n int")
        events += await converge(source, admin, stream, sink)
    assert summary(events) == ["schema items", "schema parts"]


async def test_a_subscriber_goes_on_with_version_1_and_through_the_upgrade(
    source, admin, sink, version_1_sql
):
    source.sql(version_1_sql)
    source.insert(1, 3)
    with warnings.catch_warnings(record=True, action="always") as given:
        async with loaded(source, sink) as stream:
            source.sql("ALTER TABLE items ADD a int DEFAULT 1")
            events = await converge(source, admin, stream, sink)
            assert source.value(VERSION) == 1
            await trio.to_thread.run_sync(source.sql, schema_tracking_sql())
            source.sql("ALTER TABLE items ADD b int DEFAULT 2")
            events += await converge(source, admin, stream, sink)
            assert stream.statistics().reconnects == 0
    assert summary(events) == ["schema items", "snapshot items"] * 2
    assert [(each.category, "version 1" in str(each.message)) for each in given] == [
        (PublicationWarning, True)
    ]
    assert source.value("SELECT slot FROM gpool_tracking.memories") == source.slot


async def test_version_1_keeps_its_promises_about_stragglers_and_copied_tables(
    source, admin, sink, session, version_1_sql
):
    source.sql(f"{version_1_sql} CREATE PUBLICATION pub FOR ALL TABLES; CREATE SCHEMA shop")
    source.sql("CREATE TABLE shop.t (id int PRIMARY KEY)")
    await load(source, sink, create_publication=False)
    straggler = session()
    straggler.execute("BEGIN; INSERT INTO shop.t VALUES (1)")
    source.sql("ALTER SCHEMA shop RENAME TO mart")
    straggler.execute("COMMIT")
    source.sql("CREATE TABLE made AS SELECT 1 AS id; ALTER TABLE made ADD PRIMARY KEY (id)")
    async with following(source, sink, create_publication=False) as stream:
        events = await converge(source, admin, stream, sink)
    assert summary(events) == ["schema t", "schema made", "schema made", "snapshot made"]


async def test_a_load_under_version_1_gives_way_to_the_upgrade(source, admin, sink, version_1_sql):
    source.sql(version_1_sql)
    source.insert(1, 3000, width=1900)
    async with following(source, sink, buffer=10) as stream:
        sink.apply(await anext(stream))
        await trio.to_thread.run_sync(source.sql, schema_tracking_sql())
        source.sql("DELETE FROM items WHERE id > 3; ALTER TABLE items RENAME TO things")
        async for event in stream:
            sink.apply(event)
            if event.op == "snapshot_end":
                stream.ack(event)
                break
        await until(lambda: source.slot_field("active"))
        await converge(source, admin, stream, sink)


async def test_an_upgrade_keeps_a_grant_on_the_secret_and_needs_a_fresh_snapshot(
    source, new_role, session, version_1_sql
):
    role, dsn = new_role()
    source.sql(f"{version_1_sql} GRANT SELECT ON gpool_tracking.installation TO {role}")
    source.sql(f"ALTER DEFAULT PRIVILEGES GRANT SELECT ON TABLES TO {role}")
    secret = source.sql("SELECT * FROM gpool_tracking.secret()")
    with pytest.raises(psycopg.errors.InvalidTransactionState, match="READ COMMITTED"):
        source.sql(f"BEGIN ISOLATION LEVEL REPEATABLE READ; {schema_tracking_sql()} COMMIT")
    source.sql(schema_tracking_sql())
    assert session(dsn).execute("SELECT * FROM gpool_tracking.secret()").fetchall() == secret


async def test_either_version_can_be_removed(source, version_1_sql):
    for sql in (version_1_sql, schema_tracking_sql()):
        source.sql(sql)
        source.sql(schema_tracking_sql(remove=True))
        assert source.value(TRACES) == 0


@pytest.mark.postgres(15)
async def test_version_1_warns_of_a_partitioned_table_that_moves_in(
    source, version_1_sql, sink, recwarn
):
    source.sql(version_1_sql)
    source.sql(f"{TABLES}; {PUBLICATION})")
    async with loaded(source, sink, create_publication=False):
        source.sql(MOVE)
        await until(lambda: any("has come into a published" in str(w.message) for w in recwarn))
