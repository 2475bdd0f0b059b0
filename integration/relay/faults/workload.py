"""pgbench's tables and its transaction, with more kinds of change mixed in."""

import json
import subprocess
from hashlib import sha256

from gpool.testing._programs import find_programs

from ...support.servers import run_sql

ACCOUNTS = 1000
TABLES = ("pgbench_accounts", "pgbench_branches", "pgbench_history", "pgbench_tellers", "movers")

# The history has no key, so a repeated insert stays in it. Tellers come with their old rows, so a
# missing update shows even if a later one covers it.
_SETUP = f"""
ALTER TABLE pgbench_history DROP mtime, REPLICA IDENTITY FULL;
ALTER TABLE pgbench_tellers REPLICA IDENTITY FULL;
INSERT INTO pgbench_branches VALUES (1, 0);
INSERT INTO pgbench_tellers SELECT n, 1, 0 FROM generate_series(1, 10) n;
INSERT INTO pgbench_accounts SELECT n, 1, 0 FROM generate_series(1, {ACCOUNTS}) n;
CREATE TABLE movers (id bigserial PRIMARY KEY);
CREATE PUBLICATION bank FOR ALL TABLES
"""
_SCRIPTS = {
    "transfer@90": f"""
        \\set aid random(1, {ACCOUNTS})
        \\set tid random(1, 10)
        \\set delta random(-5000, 5000)
        BEGIN;
        UPDATE pgbench_accounts SET abalance = abalance + :delta WHERE aid = :aid;
        UPDATE pgbench_tellers SET tbalance = tbalance + :delta WHERE tid = :tid;
        UPDATE pgbench_branches SET bbalance = bbalance + :delta WHERE bid = 1;
        INSERT INTO pgbench_history VALUES (:tid, 1, :aid, :delta);
        END;
    """,
    # Deletes and key changes are several records each, so many kills fall inside one.
    "move@9": """
        BEGIN;
        LOCK movers;
        INSERT INTO movers SELECT FROM generate_series(1, 4);
        UPDATE movers SET id = -id WHERE id > 0;
        DELETE FROM movers WHERE id IN (SELECT id FROM movers ORDER BY id DESC LIMIT 3);
        END;
    """,
    "truncate@1": "TRUNCATE movers;",
}
BURST = """
LOCK movers;
INSERT INTO movers SELECT FROM generate_series(1, 150);
UPDATE movers SET id = -id WHERE id > 0;
DELETE FROM movers
"""


def create_tables(dsn):
    command = [find_programs() / "pgbench", "--initialize", "--init-steps=dtp", dsn]
    subprocess.run(command, check=True, capture_output=True)
    run_sql(dsn, _SETUP)


def start_pgbench(dsn, folder, seed, seconds):
    command = [find_programs() / "pgbench", "--no-vacuum", "--client=3", "--rate=15"]
    for name, script in _SCRIPTS.items():
        (folder / name.partition("@")[0]).write_text(script)
        command.append(f"--file={name}")
    command += [f"--random-seed={seed}", f"--time={seconds}", dsn]
    with (folder / "pgbench.log").open("a") as log:
        return subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)


def checksum(rows):
    lines = sorted(json.dumps(row, sort_keys=True) for row in rows)
    return f"{len(lines)} rows, {sha256(''.join(lines).encode()).hexdigest()[:16]}"


def checksums(dsn):
    return {
        table: checksum(row for (row,) in run_sql(dsn, f"SELECT to_jsonb(t) FROM {table} t"))
        for table in TABLES
    }
