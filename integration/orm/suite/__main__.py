"""Prints each driver's counts, and fails if any test ends differently on the two."""

import json
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

from gpool.testing import temporary_server

from ...support.servers import run_sql, temporary_database


def run(driver, cluster):
    with temporary_database(cluster) as conninfo, tempfile.TemporaryDirectory() as folder:
        run_sql(conninfo, "CREATE SCHEMA test_schema; CREATE SCHEMA test_schema_2")
        command = [sys.executable, "-m", f"{__package__}.side", driver, conninfo, folder]
        subprocess.run([*command, *sys.argv[1:]], check=True)
        return json.loads(Path(folder, f"{driver}.json").read_text())


def main():
    with temporary_server() as server:
        ours, theirs = run("gpool", server.conninfo), run("psycopg", server.conninfo)
    print("\n| Driver | Passed | Failed | Skipped |\n|---|---|---|---|")
    for driver, outcomes in [("gpool", ours), ("psycopg", theirs)]:
        counts = Counter(outcomes.values())
        print(f"| {driver} | {counts['passed']} | {counts['failed']} | {counts['skipped']} |")
    different = sorted(name for name in ours | theirs if ours.get(name) != theirs.get(name))
    for name in different:
        print(f"{name}: {ours.get(name)} on gpool, {theirs.get(name)} on psycopg")
    if different or "passed" not in ours.values():
        sys.exit("The drivers differ, or nothing passed.")


main()
