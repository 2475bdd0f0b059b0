"""Runs the Python blocks of the README and the manual, a page at a time, in order.

A page's blocks share one namespace, which starts with `gpool`, `trio`, `dsn` (a new database
with a `users` table) and `pool`. They may `await` at the top level, and run in an empty folder.

- A block that prints is followed by an `output` block, which it must print exactly. There,
  `...` stands for any text.
- On a page that subscribes, a writer keeps changing `users`. A block that subscribes is
  cancelled once it has streamed for a moment, unless it ends first.
- A block that calls `trio.run` is a whole program, and gets a process with DATABASE_URL set.
  If it subscribes, it is stopped in the same way.
- A page that uses `mysql_url` is given an empty MySQL database under that name.
- One that uses `nats_url` or `kafka_servers` is given a broker.
- To call a relay's or a mirror's `run` is to subscribe.
- One that uses `copy_dsn` or `new_dsn` is given another empty database. PostgreSQL's own programs
  are on the path.
- A block that needs pgvector comes last on its page. On a server without that extension the page
  stops there, as skipped, or as failed if GPOOL_NEED_PGVECTOR is set.
"""

import ast
import doctest
import inspect
import itertools
import os
import re
import subprocess
import sys
import textwrap
import types
from contextlib import redirect_stdout
from pathlib import Path

import pytest
import trio

import gpool
import gpool.postgres
from gpool._opening.registry import _factories
from gpool.testing._programs import find_programs

from .support.servers import temporary_database

ROOT = Path(__file__).parent.parent
FENCE = re.compile(
    r"^( *)```python\n(.*?)^\1```$(?:\s*^\1```output\n(.*?)^\1```$)?", re.MULTILINE | re.DOTALL
)
SUBSCRIBES = re.compile(r"\.subscribe\(|(relay|mirror)\.run\(")
MOMENT = 1.0

USERS = """
CREATE TABLE users (id int PRIMARY KEY, name text, active bool);
INSERT INTO users VALUES (1, 'Ada', true), (2, 'Grace', true), (3, 'Edsger', false);
"""
HAS_PGVECTOR = "SELECT EXISTS (SELECT FROM pg_available_extensions WHERE name = 'vector')"
STREAMING = """
SELECT EXISTS (
    SELECT FROM pg_stat_replication JOIN pg_stat_activity USING (pid)
    WHERE datname = current_database() AND pg_stat_replication.state IN ('catchup', 'streaming')
)
"""


def blocks_of(page):
    """Return each block with its output. Padding makes a traceback give the page's lines."""
    text = (ROOT / page).read_text()
    found = [
        (
            "\n" * text.count("\n", 0, match.start(2)) + textwrap.dedent(match[2]),
            textwrap.dedent(match[3] or ""),
        )
        for match in FENCE.finditer(text)
    ]
    assert len(found) == text.count("```py"), f"{page} has a Python block that would not be run"
    assert sum(bool(output) for _, output in found) == text.count("```output"), page
    return found


PAGES = [
    str(path.relative_to(ROOT))
    for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
    if "```py" in path.read_text()
]


@pytest.fixture
def copy_dsn(cluster):
    with temporary_database(cluster) as conninfo:
        yield conninfo


@pytest.fixture
def new_dsn(cluster):
    with temporary_database(cluster) as conninfo:
        yield conninfo


@pytest.mark.parametrize("page", PAGES)
async def test_page(page, dsn, tmp_path, monkeypatch, request):
    blocks = blocks_of(page)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DATABASE_URL", dsn)
    monkeypatch.setenv("PATH", str(find_programs()), prepend=os.pathsep)
    monkeypatch.setitem(_factories, "pool", _factories["pool"].copy())  # A page may add a vendor.
    # A real module, since dataclasses and pickle look classes up by its name.
    monkeypatch.setitem(sys.modules, "manual", module := types.ModuleType("manual"))
    async with gpool.open_pool(dsn) as own, gpool.open_pool(dsn, max_conns=4) as pool:
        await own.execute(USERS)
        has_pgvector = os.environ.get("GPOOL_NEED_PGVECTOR") or await own.fetchval(HAS_PGVECTOR)
        lacks_pgvector = "CREATE EXTENSION vector" in blocks[-1][0] and not has_pgvector
        vars(module).update(gpool=gpool, trio=trio, dsn=dsn, pool=pool)
        if any("mysql_url" in block for block, _ in blocks):
            module.mysql_url = request.getfixturevalue("mysql_url")
        for name in ("nats_url", "kafka_servers", "copy_dsn", "new_dsn"):
            if any(name in block for block, _ in blocks):
                setattr(module, name, request.getfixturevalue(name))
        async with trio.open_nursery() as nursery:
            if any(SUBSCRIBES.search(block) for block, _ in blocks):
                nursery.start_soon(change_users, own)
            for block, shown in blocks[:-1] if lacks_pgvector else blocks:
                await run_block(block, shown, ROOT / page, vars(module), own)
            nursery.cancel_scope.cancel()
    if lacks_pgvector:
        pytest.skip("all passed but the last block, which needs a server with pgvector")


async def run_block(block, shown, path, namespace, own):
    printed = Path("printed").absolute()

    def has_printed_it():
        return doctest.OutputChecker().check_output(shown, printed.read_text(), doctest.ELLIPSIS)

    with printed.open("w", buffering=1) as file, redirect_stdout(file):
        async with trio.open_nursery() as nursery:
            if SUBSCRIBES.search(block):
                nursery.start_soon(cancel_once_streaming, own, has_printed_it, nursery.cancel_scope)
            if "trio.run(" in block:
                await run_program(block, file)
            else:
                code = compile(block, path, "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
                if inspect.iscoroutine(pending := eval(code, namespace)):
                    await pending
            nursery.cancel_scope.cancel()
    assert has_printed_it(), f"the page shows:\n{shown}\nbut not:\n{printed.read_text()[:2000]}"


async def run_program(block, output):
    Path("program.py").write_text(block)
    command = [sys.executable, "-u", "-W", "error", "program.py"]
    await trio.run_process(command, stdin=subprocess.DEVNULL, stdout=output)


async def cancel_once_streaming(own, has_printed_it, scope):
    """The moment starts with the stream, so a slow machine cannot skip a block's set-up."""
    while not await own.fetchval(STREAMING):
        await trio.sleep(0.02)
    await trio.sleep(MOMENT)
    with trio.move_on_after(10):
        while not has_printed_it():
            await trio.sleep(0.02)
    scope.cancel()


async def change_users(own):
    """Insert, update and delete, on ids far from any that a page would choose."""
    for key in itertools.count(1_000_000):
        async with own.transaction() as tx:
            await tx.execute("INSERT INTO users (id, name, active) VALUES ($1, 'New', true)", key)
            await tx.execute("UPDATE users SET name = 'Renamed' WHERE id = $1", key)
        await own.execute("DELETE FROM users WHERE id = $1", key - 1)
        await trio.sleep(0.02)
