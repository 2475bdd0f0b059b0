"""The example program, run as its users would run it."""

import os
import pty
import random
import subprocess
import sys
from contextlib import suppress
from functools import partial

import psycopg
import pytest
import trio

from gpool.testing._programs import find_programs

from ..cdc.test_examples import EXAMPLES, running, terminate, while_alive
from ..support.servers import run_sql
from ..support.waiting import until
from .copies import published_contents
from .helpers import mirroring

PGBENCH_TABLES = [f"pgbench_{name}" for name in ("accounts", "branches", "history", "tellers")]


@pytest.fixture
def sink(pg_copy):
    return pg_copy.location


def mirror_command(source, sink, *tables, program=EXAMPLES / "mirror.py"):
    options = ["--source", source.dsn, "--sink", sink, "--name", source.slot]
    return [sys.executable, program, *options, *tables]


@pytest.fixture
def stored(sink):
    """Returns the mirror's records, which differ after each commit."""

    def read():
        with suppress(psycopg.errors.UndefinedTable):
            return conn.execute("TABLE gpool_mirror.records ORDER BY key").fetchall()

    with psycopg.connect(sink, autocommit=True) as conn:
        yield read


def checksums(conninfo, tables):
    each = "SELECT '{0}', count(*), sum(hashtextextended(t::text, 0)) FROM {0} t"
    return sorted(run_sql(conninfo, " UNION ALL ".join(map(each.format, tables))))


@pytest.mark.slow
async def test_the_mirror_of_pgbench_is_exact_however_it_is_killed(source, sink, stored):
    pgbench, rng = find_programs() / "pgbench", random.Random(6)
    await trio.run_process([pgbench, "-i", "-I", "dtGp", source.dsn], capture_stderr=True)
    source.sql("DELETE FROM pgbench_accounts WHERE aid % 5 > 1")  # For a shorter load.
    source.sql("ALTER TABLE pgbench_history REPLICA IDENTITY FULL")
    command = mirror_command(source, sink, "items", *PGBENCH_TABLES)

    def is_loaded():
        states = "SELECT value::json ->> 'state' FROM gpool_mirror.records WHERE key ~ '^table'"
        return run_sql(sink, states) == [("live",)] * 5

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
                    await while_alive(process, is_loaded)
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

    run_sql(sink, "DELETE FROM items")
    source.sql("DELETE FROM items")
    assert "drifted" in await refusal(command("parts"))
    run_sql(sink, "DROP SCHEMA gpool_mirror CASCADE")
    assert "another slot_name" in await refusal(command("parts"))
    assert "did not write" in await refusal(command("parts", "--start-over"))


async def test_a_copy_that_the_first_example_made_is_taken_over(source, pg_copy, sink, tmp_path):
    show = ["git", "show", "5db0c01:docs/examples/mirror.py"]
    first = tmp_path / "mirror.py"
    first.write_bytes((await trio.run_process(show, cwd=EXAMPLES, capture_stdout=True)).stdout)
    source.sql("""
        CREATE TYPE mood AS ENUM ('sad', 'ok'); ALTER TABLE items ADD m mood, ADD old int;
        INSERT INTO items VALUES (1, 'a', 'sad'), (2, 'b', 'ok');
        CREATE TABLE bag AS SELECT 1 AS n; ALTER TABLE bag REPLICA IDENTITY FULL;
        CREATE TABLE idle (id int PRIMARY KEY); INSERT INTO idle VALUES (1);
        CREATE TABLE brief (id int PRIMARY KEY)""")
    command = mirror_command(source, sink, "items", "bag", "idle", "brief", program=first)
    async with running(*command) as process:
        await while_alive(process, lambda: source.slot in source.slots())
        source.sql("INSERT INTO bag VALUES (1)")
        await while_alive(process, lambda: len(run_sql(sink, "TABLE bag")) == 2)
    source.sql("""
        ALTER TABLE items DROP old; UPDATE items SET m = 'ok'; INSERT INTO bag VALUES (1);
        ALTER TABLE items RENAME TO things; DROP TABLE brief""")
    names = {"publication_name": source.slot, "create_publication": False}
    async with mirroring(source, pg_copy, **names) as mirror:
        assert mirror.statistics().loaded_rows == 0
        assert pg_copy.contents() == published_contents(source.dsn, source.slot)
        run_sql(sink, "DELETE FROM idle")
        assert [(each.table, each.kind) for each in await mirror.verify()] == [("idle", "missing")]
