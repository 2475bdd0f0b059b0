import signal
import subprocess
import sys
import textwrap

import pytest
import trio

import gpool

from ..support.waiting import until
from .helpers import backends, count, sleeping


@pytest.mark.parametrize("cancelled", [False, True])
async def test_closing_with_a_statement_a_forgotten_lease_and_waiters(dsn, admin, cancelled):
    order = []

    async def expect_closed(name, sql):
        with pytest.raises(gpool.PoolClosedError):
            await pool.execute(sql)
        order.append(name)

    async with trio.open_nursery() as nursery:
        with trio.CancelScope() as scope:
            grace = 600 if cancelled else 0.2
            async with gpool.open_pool(dsn, max_conns=2, close_timeout=grace) as pool:
                forgotten = await pool.acquire().__aenter__()
                nursery.start_soon(expect_closed, "statement", "SELECT pg_sleep(600)")
                await until(lambda: sleeping(admin))
                nursery.start_soon(expect_closed, "waiter", "SELECT 1")
                await until(lambda: pool.statistics().waiting_acquires)
                if cancelled:
                    scope.cancel()
        assert backends(admin) == set()
    assert order == ["waiter", "statement"] and scope.cancelled_caught == cancelled
    for call in (forgotten.execute, pool.execute):
        with pytest.raises(gpool.PoolClosedError):
            await call("SELECT 1")
    forgotten.release()
    await pool.aclose()


# It outlasts one cancel, as does any statement that a cancel overtakes on the way to the server.
STUBBORN = """
CREATE FUNCTION stubborn() RETURNS int LANGUAGE plpgsql AS $$
BEGIN
    RETURN count(pg_sleep(600));
EXCEPTION WHEN query_canceled THEN
    RETURN count(pg_sleep(600));
END $$;
CREATE TABLE at_commit (n int);
CREATE TABLE at_once (n int, m int DEFAULT stubborn());
CREATE FUNCTION stall() RETURNS trigger LANGUAGE plpgsql
    AS 'BEGIN PERFORM stubborn(); RETURN NEW; END';
CREATE CONSTRAINT TRIGGER stall AFTER INSERT ON at_commit
    INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION stall()
"""


async def read_all(block):
    async with block as items:
        async for _ in items:
            pass


async def in_a_transaction(conn, sql):
    async with conn.transaction() as tx:
        await tx.execute(sql)


CALLS = {
    "script": lambda x: x.execute("SELECT stubborn()"),
    "fetch": lambda x: x.fetch("SELECT stubborn() + $1", 1),
    "executemany": lambda x: x.executemany("INSERT INTO at_once VALUES ($1)", [(1,), (2,)]),
    "copy_from": lambda x: x.copy_from("at_once", ["n"], [(1,)]),
    "copy_out": lambda x: read_all(x.copy_out("COPY (SELECT stubborn()) TO STDOUT")),
    "query": lambda x: read_all(x.query("SELECT stubborn()")),
    "transaction": lambda x: in_a_transaction(x, "SELECT stubborn()"),
    "commit": lambda x: in_a_transaction(x, "INSERT INTO at_commit VALUES (1)"),
}


async def expect_failure(call, x):
    with pytest.raises(gpool.Error):
        await call(x)


@pytest.mark.parametrize(
    "call",
    [*CALLS.values(), lambda pool: pool.multiplexed.fetch("SELECT stubborn()")],
    ids=[*CALLS, "multiplexed"],
)
async def test_closing_goes_on_until_a_running_statement_has_stopped(dsn, admin, call):
    admin.execute(STUBBORN)
    async with trio.open_nursery() as nursery:
        async with gpool.open_pool(dsn, close_timeout=0, cleanup_timeout=20) as pool:
            nursery.start_soon(expect_failure, call, pool)
            await until(lambda: sleeping(admin))
        assert backends(admin) == set()


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
async def test_a_discarded_connection_keeps_its_place_until_its_statement_has_stopped(
    dsn, admin, call
):
    admin.execute(STUBBORN)
    async with gpool.open_pool(dsn, max_conns=1, cleanup_timeout=20) as pool:
        async with pool.acquire() as conn, trio.open_nursery() as nursery:
            nursery.start_soon(expect_failure, call, conn)
            await until(lambda: sleeping(admin))
            conn.discard()
        successor = await pool.fetchval("SELECT pg_backend_pid()")
        assert backends(admin) == {successor}


async def test_a_lease_may_finish_its_work_during_the_grace(dsn, admin, items):
    async def writer(task_status):
        async with pool.transaction() as tx:
            task_status.started()
            await until(lambda: "closed" in repr(pool))
            await tx.execute("INSERT INTO items VALUES (1)")

    async with trio.open_nursery() as nursery, gpool.open_pool(dsn, close_timeout=600) as pool:
        await nursery.start(writer)
    assert count(admin, "items") == 1


async def test_closing_over_silent_links_is_bounded(proxy):
    options = {"min_conns": 2, "cleanup_timeout": 0.2, "close_timeout": 0}
    async with gpool.open_pool(proxy.dsn, **options) as pool:
        proxy.freeze(new_links=True)
        with trio.move_on_after(0.01):
            await pool.execute("SELECT 1")
    assert pool.statistics().total_connections == 0


async def test_an_error_is_not_replaced_by_a_cancellation_during_the_close(dsn):
    with pytest.raises(KeyError), trio.CancelScope() as scope:
        async with gpool.open_pool(dsn) as pool, pool.transaction():
            scope.cancel()
            raise KeyError


def program(dsn, source):
    source = "import gpool, os, sys, trio\n" + textwrap.dedent(source) + "\ntrio.run(main)"
    command = [sys.executable, "-c", source, dsn]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


async def test_ctrl_c_leaves_nothing_running_on_the_server(dsn, admin):
    source = """
        async def main():
            async with gpool.open_pool(sys.argv[1], max_conns=3, close_timeout=600) as pool:
                await pool.acquire().__aenter__()
                async with trio.open_nursery() as nursery:
                    for _ in range(5):
                        nursery.start_soon(pool.execute, "SELECT pg_sleep(600)")
        # A shell starts background jobs with Ctrl-C ignored.
        import signal; signal.signal(signal.SIGINT, signal.default_int_handler)
    """
    with program(dsn, source) as process:
        await until(lambda: len(sleeping(admin)) == 2)
        process.send_signal(signal.SIGINT)
        assert "KeyboardInterrupt" in process.communicate(timeout=30)[0]
    assert backends(admin) == set()


def test_a_forked_child_is_refused_and_the_parent_unharmed(dsn):
    source = """
        async def main():
            async with gpool.open_pool(sys.argv[1], min_conns=2) as pool, pool.acquire() as conn:
                if (child := os.fork()) == 0:
                    for call in (pool.fetch(""), conn.fetch(""), pool.aclose(),
                                 pool.acquire().__aenter__(), pool.transaction().__aenter__()):
                        try:
                            await call
                        except gpool.Error as error:
                            print(error, flush=True)
                    os._exit(0)
                os.waitpid(child, 0)
                print(await conn.fetchval("SELECT 1"), await pool.fetchval("SELECT 2"),
                      pool.statistics().opened_connections)
    """
    with program(dsn, source) as process:
        lines = process.communicate(timeout=30)[0].splitlines()
    assert sum("open a pool in each process" in line for line in lines) == 5
    assert lines[-1] == "1 2 2"


def test_a_child_that_unwinds_its_parents_blocks_undoes_nothing(dsn):
    source = """
        async def main():
            async with gpool.open_pool(sys.argv[1]) as pool, pool.transaction() as tx:
                await tx.execute("CREATE TABLE kept ()")
                try:
                    async with tx.transaction():
                        await tx.execute("INSERT INTO kept DEFAULT VALUES")
                        if (child := os.fork()) == 0:
                            raise ZeroDivisionError
                        os.waitpid(child, 0)
                finally:
                    if not child:
                        os._exit(0)
                print(await tx.fetchval("SELECT count(*) FROM kept"))
    """
    with program(dsn, source) as process:
        assert process.communicate(timeout=30)[0].splitlines()[-1] == "1"


def test_a_childs_copies_of_running_calls_take_none_of_their_answers(dsn):
    source = """
        async def main():
            answers = {}

            async def ask(n):
                try:
                    answers[n] = await pool.multiplexed.fetchval("SELECT $1::int", n)
                except Exception:
                    pass

            async with gpool.open_pool(sys.argv[1], max_conns=1) as pool:
                await ask(0), await ask(0)
                async with trio.open_nursery() as nursery:
                    for n in range(1, 20):
                        nursery.start_soon(ask, n)
                    while not pool.leases():
                        await trio.lowlevel.checkpoint()
                    if (child := os.fork()) == 0:
                        leave_the_parents_epoll()
                        await trio.testing.wait_all_tasks_blocked(0.1)
                        print("child", all(answers[n] == n for n in answers), flush=True)
                        os._exit(0)
                    os.waitpid(child, 0)
                print("parent", answers == {n: n for n in range(20)})

        def leave_the_parents_epoll():
            # Sharing it, the child's trio would take the wake-ups of the parent's.
            with select.epoll() as own:
                for fd in os.scandir("/proc/self/fd"):
                    if "eventpoll" in os.readlink(fd):
                        os.dup2(own.fileno(), int(fd.name))

        import select, trio.testing
    """
    with program(dsn, source) as process:
        try:
            assert process.communicate(timeout=30)[0].splitlines()[-2:] == [
                "child True",
                "parent True",
            ]
        finally:
            process.kill()
