"""A forked child shares its parent's sockets and files, and must leave them alone."""

import subprocess
import sys

import pytest

PROGRAM = """
import gc, os, select, sys, trio, gpool

conninfo, vendor, rows = sys.argv[1:]

async def fork():
    if child := os.fork():
        os.waitpid(child, 0)
        return False
    # With or without gpool, a child that ran trio's loop on the shared epoll would hang its parent.
    for entry in os.scandir("/proc/self/fd"):
        if "eventpoll" in os.readlink(entry):
            with select.epoll() as own:
                os.dup2(own.fileno(), int(entry.name))
            return True

{}

async def run():
    try:
        await main()
    except gpool.Error as error:
        print(error, flush=True)
    else:
        return
    gc.collect()
    os._exit(0)  # trio.run cannot end in a child.

trio.run(run)
"""

# The child unwinds every block, so that its copies of the driver's objects are let go.
IN_A_TRANSACTION = """
async def main():
    async with gpool.open_pool(conninfo, vendor=vendor) as pool, pool.transaction() as tx:
        await tx.execute("INSERT INTO items VALUES (1, '')")
        async with tx.query(rows) as stream:
            if await fork():
                await tx.execute("DELETE FROM items")
            print(len([row async for row in stream]))
"""

# In the child the pool's own tasks go on, and close the connection that nobody has used of late.
WHILE_IDLE = """
async def main():
    options = dict(max_conns=1, max_conn_idle_time=0.2, cleanup_timeout=0.05)
    async with gpool.open_pool(conninfo, vendor=vendor, **options) as pool:
        await pool.execute("SET @mine = 7")
        if await fork():
            await trio.sleep(0.4)
            os._exit(0)
        print(await pool.fetchval("SELECT @mine"))
"""

WHILE_STOPPING = """
async def main():
    options = dict(cleanup_timeout=0.2, close_timeout=0)
    async with gpool.open_pool(conninfo, vendor=vendor, **options) as pool:
        with trio.move_on_after(0.05):
            await pool.execute("SELECT SLEEP(600)")
        if await fork():
            await trio.sleep(0.1)
        os._exit(0)
"""


def run(db, main):
    arguments = [str(db.conninfo), db.vendor, db.series(20_000)]
    command = [sys.executable, "-W", "ignore", "-c", PROGRAM.format(main), *arguments]
    return subprocess.check_output(command, text=True, timeout=15).splitlines()


@pytest.mark.parametrize("db", ["sqlite", "mysql"], indirect=True)
def test_a_child_is_refused_and_leaves_the_parents_transaction_whole(db):
    refusal, count = sorted(run(db, IN_A_TRANSACTION), reverse=True)
    assert "open a pool in each process" in refusal
    assert (count, db.stored()) == ("20000", [1])


def test_a_child_does_not_cut_its_parents_link(mysql):
    assert run(mysql, WHILE_IDLE) == ["7"]


def test_a_child_kills_nothing_on_its_parents_connection(mysql):
    kills = mysql.ask("SHOW GLOBAL STATUS LIKE 'Com_kill'")
    run(mysql, WHILE_STOPPING)
    assert mysql.ask("SHOW GLOBAL STATUS LIKE 'Com_kill'") == kills
