"""The triggers harm neither backups, nor other replication, nor the application's DDL."""

import random
import subprocess
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest
import trio

from gpool.postgres import schema_tracking_sql
from gpool.testing._programs import find_programs

from ...support.servers import run_sql, temporary_database
from ...support.waiting import until
from ..test_migrations import following
from .helpers import converge, load, loaded

OBJECTS = "SELECT count(*) FROM pg_event_trigger, pg_namespace WHERE nspname = 'gpool_tracking'"


def run(program, *args):
    done = subprocess.run([find_programs() / program, *args], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


@pytest.fixture
def other(cluster):
    with temporary_database(cluster) as conninfo:
        yield conninfo


async def test_a_native_subscription_to_all_tables_goes_on(source, sink, other):
    source.sql("CREATE PUBLICATION everything FOR ALL TABLES")
    source.sql("SELECT pg_create_logical_replication_slot(%s, 'pgoutput')", f"{source.slot}_n")
    run_sql(other, "CREATE TABLE items (id int PRIMARY KEY, name text, n int)")
    run_sql(
        other,
        f"CREATE SUBSCRIPTION native CONNECTION '{source.dsn}' PUBLICATION everything "
        f"WITH (create_slot = false, copy_data = false, slot_name = '{source.slot}_n')",
    )
    try:
        async with loaded(source, sink):
            source.sql("ALTER TABLE items ADD n int; INSERT INTO items VALUES (1, 'a', 7)")
            await until(lambda: run_sql(other, "SELECT n FROM items") == [(7,)])
        run_sql(other, "ALTER SUBSCRIPTION native REFRESH PUBLICATION")
    finally:
        run_sql(other, "ALTER SUBSCRIPTION native DISABLE")
        run_sql(other, "ALTER SUBSCRIPTION native SET (slot_name = NONE)")
        run_sql(other, "DROP SUBSCRIPTION native")


async def test_the_owner_can_dump_and_restore(source, sink, new_role, other, tmp_path):
    owner, as_owner = new_role()
    database, dump = source.value("SELECT current_database()"), tmp_path / "dump"
    source.sql(f"ALTER DATABASE {database} OWNER TO {owner}; ALTER TABLE items OWNER TO {owner}")
    source.insert(1, 3)
    await load(source, sink)
    source.sql(f"ALTER PUBLICATION pub OWNER TO {owner}")
    run("pg_dump", "-Fc", "-f", dump, as_owner)

    source.sql("DELETE FROM items")
    run("pg_restore", "--data-only", "-d", as_owner, dump)
    assert source.value("SELECT count(*) FROM items") == 3

    # This is the manual's way to leave gpool's objects out.
    entries = run("pg_restore", "-l", dump).splitlines()
    (tmp_path / "list").write_text("\n".join(e for e in entries if "gpool_tracking" not in e))
    [(name,)] = run_sql(other, "SELECT current_database()")
    source.sql(f"ALTER DATABASE {name} OWNER TO {owner}")
    as_owner = psycopg.conninfo.make_conninfo(as_owner, dbname=name)
    run("pg_restore", "-L", tmp_path / "list", "-d", as_owner, dump)
    assert run_sql(other, f"SELECT count(*), ({OBJECTS}) FROM items") == [(3, 0)]
    run_sql(other, f"REASSIGN OWNED BY {owner} TO current_user")


@pytest.mark.parametrize("options", [["-j2"], ["--schema-only"]])
async def test_a_superusers_restore_gives_a_database_that_works(
    source, sink, other, tmp_path, options
):
    await load(source, sink)
    run("pg_dump", "-Fc", "-f", tmp_path / "dump", source.dsn)
    run("pg_restore", *options, "-d", other, tmp_path / "dump")
    run("pg_restore", *options, "--clean", "-d", other, tmp_path / "dump")
    run_sql(other, "ALTER TABLE items ADD n float8 DEFAULT random()")
    run_sql(other, schema_tracking_sql())
    secret = "SELECT inner_key FROM gpool_tracking.secret()"
    assert run_sql(other, secret) not in ([], source.sql(secret))
    assert run_sql(other, "TABLE gpool_tracking.memories") == []


async def test_serializable_migrations_do_not_fail_each_other(source, admin, sink, session):
    source.sql("CREATE TABLE other (id int PRIMARY KEY)")
    async with loaded(source, sink, tables=["items", "other"]) as stream:
        first, second = session(), session()
        for conn, table in ((first, "items"), (second, "other")):
            conn.execute(f"BEGIN ISOLATION LEVEL SERIALIZABLE; ALTER TABLE {table} ADD n int")
        first.execute("ALTER TABLE items ADD m int; COMMIT")
        second.execute("ALTER TABLE other ADD m int; COMMIT")
        await converge(source, admin, stream, sink)


async def test_an_open_migration_holds_up_no_other(source, admin, sink, session):
    source.sql("CREATE TYPE mood AS ENUM ('sad'); ALTER TABLE items ADD m mood DEFAULT 'sad'")
    source.insert(1)
    async with loaded(source, sink) as stream:
        slow, quick = session(), session()
        slow.execute("BEGIN; ALTER TYPE mood RENAME VALUE 'sad' TO 'blue'")
        quick.execute("BEGIN; ALTER TABLE items ADD n int")
        held = """
            SELECT locktype, relation::regclass::text FROM pg_locks WHERE pid = %s AND (
              locktype = 'advisory' OR relation::regclass::text LIKE 'gpool%%')"""
        assert source.sql(held, slow.info.backend_pid) == []
        assert source.sql(held, quick.info.backend_pid) == []
        quick.execute("COMMIT")
        slow.execute("COMMIT")
        await converge(source, admin, stream, sink)


async def test_contending_migrations_at_any_isolation_all_succeed_and_are_followed(
    source, admin, sink
):
    tables = ["items", "other"]
    source.sql("CREATE TABLE other (LIKE items INCLUDING ALL); INSERT INTO other VALUES (1)")
    source.insert(1)
    await load(source, sink, tables=tables)

    def migrate(worker):
        rng = random.Random(worker)
        with psycopg.connect(source.dsn, autocommit=True) as conn:
            for number in range(12):
                table, column = tables[number // 3 % 2], f"c{worker}_{number // 3}"
                step = [
                    f"ADD {column} int DEFAULT {rng.choice(['NULL', 7])}",
                    f"RENAME {column} TO {column}x",
                    rng.choice([f"DROP {column}x", f"ALTER {column}x SET DEFAULT 1"]),
                ][number % 3]
                level = rng.choice(["READ COMMITTED", "REPEATABLE READ", "SERIALIZABLE"])
                conn.execute(f"BEGIN ISOLATION LEVEL {level}; SELECT pg_sleep({rng.random() / 99})")
                conn.execute(f"ALTER TABLE {table} {step}; COMMIT")
                conn.execute(f"UPDATE {table} SET name = '{worker} {number}'")

    def contend():
        with ThreadPoolExecutor(4) as threads:
            list(threads.map(migrate, range(4)))

    async with following(source, sink, tables=tables, patience=60) as stream:
        await trio.to_thread.run_sync(contend)
        await converge(source, admin, stream, sink)
