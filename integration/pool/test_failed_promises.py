"""Work that did not end as it seems to have is reported: commits, clean-ups and Ctrl-C."""

import signal
import subprocess
import sys
import textwrap
import warnings

import psycopg
import pytest
import trio

import gpool
from gpool.testing import temporary_server

from ..support.waiting import until
from .helpers import at_rest, backends, count

INSERT = "INSERT INTO items VALUES ($1)"


@pytest.fixture(scope="module")
def unreplicated():
    """A server whose synchronous standby never comes. The witness does not wait for it."""
    with temporary_server(synchronous_standby_names="absent", synchronous_commit="local") as server:
        with psycopg.connect(server.conninfo, autocommit=True, application_name="admin") as admin:
            admin.execute("CREATE TABLE items (id int)")
            yield server.conninfo, admin


async def in_a_transaction(pool):
    async with pool.transaction() as tx:
        await tx.execute(INSERT, 1)


WRITES = {
    "executemany": lambda pool: pool.executemany(INSERT, [(1,)]),
    "send_batch": lambda pool: pool.send_batch(gpool.Batch().queue(INSERT, 1)),
    "copy_from": lambda pool: pool.copy_from("items", ["id"], [(1,)]),
    "copy_in": lambda pool: pool.copy_in("COPY items FROM STDIN", [b"1\n"]),
    "execute": lambda pool: pool.execute(INSERT, 1),
    "transaction": in_a_transaction,
}


@pytest.mark.parametrize(
    ("write", "by"),
    [(write, by) for write in list(WRITES)[:4] for by in ("scope", "scope, warnings hidden")]
    + [(write, "administrator") for write in WRITES],
)
async def test_a_commit_that_no_standby_has_is_unknown(unreplicated, write, by):
    conninfo, admin = unreplicated
    level = "error" if "hidden" in by else "notice"

    async def cancel():
        [pid] = await until(lambda: backends(admin, "wait_event = 'SyncRep'"))
        admin.execute(
            f"SELECT pg_cancel_backend({pid})"
        ) if by == "administrator" else scope.cancel()

    settings = {"synchronous_commit": "on", "client_min_messages": level}
    async with gpool.open_pool(conninfo, settings=settings) as pool, trio.open_nursery() as nursery:
        nursery.start_soon(cancel)
        with pytest.raises(gpool.CommitUnknownError), trio.CancelScope() as scope:
            await WRITES[write](pool)
        assert await pool.fetchval("SELECT 1") == 1


PROGRAM = """
import signal, sys, time, trio, gpool, psycopg.adapt
signal.signal(signal.SIGINT, signal.default_int_handler)

def block():
    print("blocked", flush=True)
    while True:  # In steps, so that a signal just before a sleep is not missed.
        time.sleep(0.01)

def rows():
    yield from ((n,) for n in range(3000))
    block()

class Blocks:
    def __init__(self, *args, **kwargs):
        block()

class Dumper(psycopg.adapt.Dumper):
    def dump(self, value):
        block()

async def teach(conn):
    conn.adapters.register_dumper(complex, Dumper)

async def hook(_):
    block()

async def work(pool):
    {call}

async def main():
    async with gpool.open_pool(sys.argv[1], **{options}) as pool, trio.open_nursery() as nursery:
        nursery.start_soon(work, pool)

trio.run(main)
"""


@pytest.mark.parametrize(
    ("call", "options"),
    [
        (f"await pool.executemany({INSERT!r}, rows())", "{}"),
        ("await pool.copy_from('items', ['id'], rows())", "{}"),
        ("await pool.copy_in('COPY items (id) FROM STDIN', (b'%d\\n' % r for r in rows()))", "{}"),
        (f"await pool.execute({INSERT!r}, 1j)", "{'after_connect': teach}"),
        ("await pool.fetch('SELECT 1', into=Blocks)", "{}"),
        ("pass", "{'before_connect': hook}"),
        ("pass", "{'after_connect': hook}"),
    ],
    ids=["executemany", "copy_from", "copy_in", "dumper", "into", "before", "after"],
)
def test_ctrl_c_interrupts_the_users_code_and_commits_nothing(dsn, admin, items, call, options):
    program = textwrap.dedent(PROGRAM).format(call=call, options=options)
    pipes = dict.fromkeys(["stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", program, dsn], text=True, **pipes) as process:
        try:
            assert process.stdout.readline() == "blocked\n"
            process.send_signal(signal.SIGINT)
            process.wait(20)
        finally:
            process.kill()
        assert "KeyboardInterrupt" in process.stderr.read()
    assert count(admin, "items") == 0


def test_a_source_that_ends_because_of_ctrl_c_commits_nothing(dsn, admin, items):
    @trio.lowlevel.enable_ki_protection  # As if the signal had come while gpool's code ran.
    def rows():
        yield (1,)
        signal.raise_signal(signal.SIGINT)

    async def main(load):
        async with gpool.open_pool(dsn) as pool, trio.open_nursery() as nursery:
            nursery.start_soon(load, pool)

    loads = [
        lambda pool: pool.executemany(INSERT, rows()),
        lambda pool: pool.copy_from("items", ["id"], rows()),
    ]
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        for load in loads * 5:
            with pytest.RaisesGroup(KeyboardInterrupt, allow_unwrapped=True):
                trio.run(main, load)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert count(admin, "items") == 0


async def test_a_failing_clean_up_warns_once_and_tells_instruments_each_time(dsn):
    errors = []

    class Closes(gpool.Instrument):
        def connection_closed(self, record):
            errors.append(record.error)

    with pytest.warns(RuntimeWarning, match="reset_query failed.*DISCRAD") as caught:
        async with gpool.open_pool(dsn, reset_query="DISCRAD ALL", instruments=[Closes()]) as pool:
            for _ in range(5):
                await pool.execute("SELECT 1")
                await at_rest(pool)
    assert len(caught) == 1
    assert [type(error) for error in errors] == [psycopg.errors.SyntaxError] * 5


def test_a_warning_made_an_error_comes_out_of_a_body_with_a_nursery(dsn):
    async def main():
        async with gpool.open_pool(dsn, leak_threshold=0.01) as pool:
            async with trio.open_nursery() as nursery, pool.acquire():
                nursery.start_soon(trio.sleep_forever)
                await trio.sleep_forever()

    with warnings.catch_warnings(action="error"), pytest.raises(gpool.LeaseWarning):
        trio.run(main)


async def test_run_transaction_outlives_a_migration(pool, admin, items):
    async def read(tx):
        await tx.execute(INSERT, count(admin, "items"))
        return await tx.fetchrow("SELECT * FROM items WHERE id = $1", 0)

    assert await pool.run_transaction(read) == (0, None)
    admin.execute("ALTER TABLE items ADD n int DEFAULT 7")
    assert await pool.run_transaction(read) == (0, None, 7)
    assert count(admin, "items") == 2


async def test_instruments_hear_how_each_transaction_ended(dsn, proxy, admin):
    admin.execute("CREATE TABLE items (id int UNIQUE DEFERRABLE INITIALLY DEFERRED)")
    seen = []

    class Ends(gpool.Instrument):
        def transaction_finished(self, record):
            seen.append((record.outcome, type(record.error)))

    options = {"instruments": [Ends()], "cleanup_timeout": 0.1}
    async with gpool.open_pool(proxy.dsn, **options) as pool:
        async with pool.transaction() as tx, tx.transaction() as savepoint:
            await savepoint.execute(INSERT, 1)
        with pytest.raises(psycopg.errors.UniqueViolation):
            await in_a_transaction(pool)
        with pytest.raises(KeyError):
            async with pool.transaction():
                raise KeyError
        async with pool.transaction() as tx:
            await tx.rollback()
        with pytest.raises(gpool.CommitUnknownError):
            async with pool.transaction() as tx:
                await tx.execute(INSERT, 2)
                proxy.cut()
    assert seen == [
        ("committed", type(None)),
        ("rolled back", psycopg.errors.UniqueViolation),
        ("rolled back", KeyError),
        ("rolled back", type(None)),
        ("unknown", gpool.CommitUnknownError),
    ]
