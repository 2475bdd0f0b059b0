"""The example programs, run as their users would run them."""

import json
import os
import pty
import random
import subprocess
import sys
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path

import psycopg
import pytest
import trio

from gpool.cdc import Event, Op, Position
from gpool.testing._programs import find_programs

from ..support.servers import run_sql, temporary_database
from ..support.waiting import until
from .sink import contents_of
from .test_migrations import BY_NAME, MIGRATIONS, SETUP

EXAMPLES = Path(__file__).parents[2] / "docs" / "examples"
PGBENCH_TABLES = [f"pgbench_{name}" for name in ("accounts", "branches", "history", "tellers")]


@asynccontextmanager
async def running(*command, **options):
    """Yield a process, and kill it if it outlasts the block."""
    process = await trio.lowlevel.open_process(command, **options)
    try:
        yield process
    finally:
        process.kill()
        with trio.CancelScope(shield=True):
            await process.wait()


async def while_alive(process, condition):
    await until(lambda: process.poll() is not None or condition(), timeout=60)
    assert process.poll() is None


async def terminate(process):
    process.terminate()
    with trio.fail_after(60):
        assert await process.wait() == 0


@pytest.fixture
def sink(cluster):
    with temporary_database(cluster) as conninfo:
        yield conninfo


def mirror_command(source, sink, *tables):
    options = ["--source", source.dsn, "--sink", sink, "--name", source.slot]
    return [sys.executable, EXAMPLES / "mirror.py", *options, *tables]


@pytest.fixture
def stored(sink):
    """Returns the mirror's position, and the transaction that stored it."""

    def read():
        with suppress(psycopg.errors.UndefinedTable):
            for text, xid in conn.execute("SELECT checkpoint, xmin FROM mirror_progress"):
                return text and (Event(Op.HEARTBEAT, checkpoint=text).position, xid)

    with psycopg.connect(sink, autocommit=True) as conn:
        yield read


def checksums(conninfo, tables):
    each = "SELECT '{0}', count(*), sum(hashtextextended(t::text, 0)) FROM {0} t"
    return sorted(run_sql(conninfo, " UNION ALL ".join(map(each.format, tables))))


async def test_the_mirror_of_pgbench_is_exact_however_it_is_killed(source, sink, stored):
    pgbench, rng = find_programs() / "pgbench", random.Random(6)
    await trio.run_process([pgbench, "-i", "-I", "dtGp", source.dsn], capture_stderr=True)
    source.sql("DELETE FROM pgbench_accounts WHERE aid % 5 > 1")  # For a shorter load.
    source.sql("ALTER TABLE pgbench_history REPLICA IDENTITY FULL")
    command = mirror_command(source, sink, "items", *PGBENCH_TABLES)

    async def commits(process, count):
        for _ in range(count):
            last = stored()
            await while_alive(process, lambda last=last: stored() != last)

    workload = [pgbench, "-n", "-c2", "-R200", "-T600", "--random-seed=6", source.dsn]
    async with running(*workload, stdout=subprocess.DEVNULL) as writers:
        for moment in ["load", "load", "end of load", "changes", "changes"]:
            async with running(*command) as process:
                await commits(process, 1 if moment == "end of load" else rng.randint(2, 5))
                if moment != "load":
                    await while_alive(process, lambda: stored()[0] > Position(0))
                if moment == "changes":
                    await commits(process, rng.randint(1, 8))
                await trio.sleep(rng.uniform(0, 0.01))  # Somewhere inside the next batch.
        assert writers.poll() is None
    clients = "SELECT pid FROM pg_stat_activity WHERE datname = current_database() AND "
    await until(lambda: not source.sql(clients + "application_name = 'pgbench'"))
    source.insert(1)
    async with running(*command) as process:
        await while_alive(process, lambda: run_sql(sink, "SELECT * FROM items"))
        await terminate(process)
    assert checksums(sink, PGBENCH_TABLES) == checksums(source.dsn, PGBENCH_TABLES)
    assert source.value("SELECT count(*) FROM pgbench_history") > 0
    assert source.slots() == [source.slot]


AWKWARD = """
CREATE TABLE "Docs" (id int PRIMARY KEY, n int, body text, tags text[], meta jsonb);
ALTER TABLE "Docs" ALTER body SET STORAGE EXTERNAL;
CREATE TABLE twins (a int, b json); ALTER TABLE twins REPLICA IDENTITY FULL;
CREATE TABLE heir () INHERITS (twins); ALTER TABLE heir REPLICA IDENTITY FULL;
CREATE TABLE parts (id int PRIMARY KEY, n int) PARTITION BY RANGE (id);
CREATE TABLE low PARTITION OF parts FOR VALUES FROM (0) TO (9);
CREATE TABLE high PARTITION OF parts DEFAULT;
"""


async def test_the_mirror_follows_awkward_changes_and_draws_on_a_terminal(source, sink):
    source.sql(AWKWARD)
    source.insert(1, 5000)
    source.sql("""
        INSERT INTO "Docs" VALUES (1, 0, repeat('long', 5000), '{a,"b c"}', '[]');
        INSERT INTO twins VALUES (1, NULL), (1, NULL), (1, NULL); INSERT INTO heir VALUES (1);
        INSERT INTO parts VALUES (1, 1), (2, 2)""")
    command = partial(mirror_command, source, sink, "items", "Docs", "twins")
    screen, terminal = pty.openpty()
    os.set_blocking(screen, False)
    drawn = bytearray()

    def shows(text):
        with suppress(BlockingIOError):
            drawn.extend(os.read(screen, 65536))
        return text in drawn

    with open(screen), open(terminal):
        environment = os.environ | {"TERM": "xterm", "TTY_COMPATIBLE": "1", "TTY_INTERACTIVE": "1"}
        async with running(*command("parts"), stdout=terminal, env=environment) as process:
            await while_alive(process, lambda: shows(b"following"))
            source.sql("""
                UPDATE "Docs" SET n = 1; UPDATE "Docs" SET id = 2;
                INSERT INTO "Docs" SELECT 3, n, 'a\tb', tags, meta FROM "Docs";
                UPDATE ONLY twins SET b = '{}' WHERE ctid = '(0,1)';
                DELETE FROM ONLY twins WHERE ctid = '(0,2)'; UPDATE twins SET a = a;
                UPDATE parts SET id = 10 WHERE id = 1; UPDATE parts SET n = NULL;
                TRUNCATE items; INSERT INTO items VALUES (-1)""")
            last = "SELECT id FROM items WHERE id = -1"
            await while_alive(process, lambda: shows(b"") and run_sql(sink, last))
            await terminate(process)
    tables = ["items", '"Docs"', "ONLY twins", "heir", "parts"]
    assert checksums(sink, tables) == checksums(source.dsn, tables)

    async def refusal(command):
        run = await trio.run_process(command, capture_stderr=True, check=False)
        assert run.returncode == 1
        return run.stderr.decode()

    assert "another --name" in await refusal(command())
    run_sql(sink, "DELETE FROM items")
    source.sql("DELETE FROM items")
    assert "drifted" in await refusal(command("parts"))
    run_sql(sink, "DELETE FROM mirror_progress")
    assert "not this sink's" in await refusal(command("parts"))
    source.sql("SELECT pg_drop_replication_slot(%s)", source.slot)
    run_sql(sink, "COMMENT ON TABLE items IS 'precious'")
    assert "did not create" in await refusal(command("parts"))


AWKWARD_MIGRATIONS = """
CREATE TABLE k (a int, b int, n int, PRIMARY KEY (a, b)); ALTER PUBLICATION pub ADD TABLE k;
--
INSERT INTO k VALUES (1, 1, 1); UPDATE k SET n = 2;
--
ALTER TABLE k ALTER n TYPE text;
--
INSERT INTO k VALUES (2, 2, '007'); UPDATE k SET n = '008' WHERE a = 1;
--
ALTER TABLE k REPLICA IDENTITY FULL, DROP b;
ALTER TABLE k ALTER a DROP NOT NULL; INSERT INTO k VALUES (NULL, 'x');
--
ALTER TABLE k ALTER n TYPE int USING length(n), ADD id serial PRIMARY KEY
"""


async def test_the_mirror_follows_every_migration(source, admin, sink):
    source.sql(SETUP)
    tables = "items", "shop.t", "parts", "parent"
    scripts = [script for script, _, _ in MIGRATIONS + BY_NAME] + AWKWARD_MIGRATIONS.split("--")
    async with running(*mirror_command(source, sink, *tables)) as process:
        await while_alive(process, lambda: source.slot in source.slots())
        with psycopg.connect(sink, autocommit=True, prepare_threshold=None) as copy:

            def is_equal():
                with suppress(psycopg.errors.UndefinedTable, psycopg.errors.UndefinedColumn):
                    return rows_and_keys(copy, None) == wanted

            for script in scripts:
                with admin.transaction():
                    admin.execute(script.replace("PUBLICATION pub", f"PUBLICATION {source.slot}"))
                wanted = rows_and_keys(admin, source.slot)
                await while_alive(process, is_equal)


def rows_and_keys(conn, publication):
    """Return each table's rows, key, and built-in types. The mirror stores the others as text."""
    return {
        name: (rows, [[c, "25" if int(oid) >= 16384 else oid, *rest] for c, oid, *rest in columns])
        for name, (columns, rows) in contents_of(conn, publication).items()
        if name[1] != "mirror_progress"
    }


async def test_fan_out_keeps_each_rows_order_and_repeats_nothing_after_a_stop(source, tmp_path):
    await source.prepare(publication_name=source.slot)
    source.insert(1, 20)
    source.sql("TRUNCATE items")
    source.insert(1, 20)
    for version in range(5):
        source.sql("UPDATE items SET name = %s", str(version))
    source.sql("UPDATE items SET id = -id WHERE id < 4")
    source.sql("UPDATE items SET name = 'last'")
    source.sql("DELETE FROM items WHERE id > 15")
    total, log = 20 + 1 + 20 + 100 + 3 + 20 + 5, tmp_path / "log"
    command = [sys.executable, EXAMPLES / "fan_out.py", "--name", source.slot, "items"]
    environment = os.environ | {"DATABASE_URL": source.dsn}
    with log.open("a") as output:
        for enough in (total // 2, total + 1):
            async with running(*command, stdout=output, env=environment) as process:
                await while_alive(process, lambda n=enough: log.read_text().count("\n") >= n)
                await terminate(process)
            if enough < total:
                source.insert(100)
    rows, lines = {}, log.read_text().splitlines()
    for change in map(json.loads, lines):
        if change["op"] == "truncate":
            rows.clear()
        elif change["op"] != "insert":
            del rows[change["key"]["id"]]
        if change["after"]:
            rows[change["after"]["id"]] = change["after"]["name"]
    assert len(lines) == total + 1
    assert rows == dict(source.sql("SELECT id::text, name FROM items"))
