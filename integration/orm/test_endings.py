"""However a transaction ends, SQLAlchemy and the server agree on it, and the lease comes back."""

import gc
import logging
from contextlib import asynccontextmanager, suppress

import pytest
import trio
from sqlalchemy import event, exc, insert, text

import gpool
from gpool.sqlalchemy import create_async_engine

from ..pool.helpers import at_rest, backends, terminate_all
from ..support.waiting import until
from .models import Item, stored


def add(id):
    return insert(Item).values(id=id)


async def cancelled_flush(session):
    session.add(Item(id=2))
    with trio.move_on_after(0):
        await session.flush()


async def cancelled_autoflush(session):
    session.add(Item(id=2))
    with trio.move_on_after(0):
        await session.get(Item, 3)


async def failed_flush(session):
    session.add(Item(id=2**40))
    with pytest.raises(exc.DBAPIError):
        await session.flush()


async def cancelled_commit(session):
    with trio.move_on_after(0):
        await session.commit()


@pytest.mark.parametrize(
    "mishap", [cancelled_flush, cancelled_autoflush, failed_flush, cancelled_commit]
)
async def test_a_block_that_did_not_commit_does_not_end_normally(any_sessions, admin, mishap):
    with pytest.raises(exc.PendingRollbackError):
        async with any_sessions.begin() as session:
            session.add(Item(id=1))
            await session.flush()
            await mishap(session)
    assert stored(admin) == []


async def test_nor_does_one_whose_flush_never_got_a_connection(sessions):
    with pytest.raises(exc.PendingRollbackError):
        async with sessions.begin() as session:
            await cancelled_flush(session)


async def test_nor_does_a_savepoints_block_and_the_transaction_goes_on(sessions, admin):
    async with sessions.begin() as session:
        session.add(Item(id=1))
        with pytest.raises(exc.PendingRollbackError):
            async with session.begin_nested():
                await session.execute(add(3))
                await cancelled_flush(session)
    assert stored(admin) == [1]


async def test_nor_does_a_connections_block_or_one_inside_run_sync(engine, sessions, admin):
    def blocking(session):
        with session.begin(), suppress(exc.DBAPIError):
            session.execute(add(1))
            session.add(Item(id=1))
            session.flush()

    with pytest.raises(exc.PendingRollbackError):
        async with engine.begin() as conn:
            await conn.execute(add(1))
            await cancelled_commit(conn)
    async with sessions() as session:
        with pytest.raises(exc.PendingRollbackError):
            await session.run_sync(blocking)
    assert stored(admin) == []


async def test_nor_does_one_that_a_session_inside_it_has_rolled_back(engine, sessions, admin):
    with pytest.raises(exc.PendingRollbackError):
        async with engine.begin() as conn, sessions(bind=conn) as session:
            await conn.execute(add(1))
            await cancelled_flush(session)
    assert stored(admin) == []


async def test_a_block_may_end_its_own_transaction(engine, sessions, admin):
    async with sessions.begin() as session:
        await cancelled_flush(session)
        await session.rollback()
    async with engine.begin() as conn:
        async with conn.begin_nested() as savepoint:
            await conn.execute(add(1))
            await savepoint.rollback()
        await conn.execute(add(2))
        await conn.commit()
    async with engine.begin() as conn:
        with trio.move_on_after(0):
            try:
                await conn.execute(add(3))
            finally:
                await conn.rollback()
    assert stored(admin) == [2]


async def begin_in_sql(conn):
    await conn.execute(text("BEGIN"))


async def begin_in_the_driver(conn):
    await (await conn.get_raw_connection()).driver_connection.execute("BEGIN")


@pytest.mark.parametrize(
    ("level", "begin"),
    [
        ("AUTOCOMMIT", begin_in_sql),
        ("AUTOCOMMIT", begin_in_the_driver),
        (None, begin_in_the_driver),
    ],
)
async def test_a_begin_in_the_sql_is_ended_by_commit_and_rollback(engine, admin, level, begin):
    engine = engine.execution_options(isolation_level=level) if level else engine
    async with engine.connect() as conn:
        for id, end in [(1, conn.commit), (2, conn.rollback), (3, conn.commit)]:
            await begin(conn)
            await conn.execute(add(id))
            await conn.get_isolation_level()
            assert id not in stored(admin)
            await end()
            assert not backends(admin, "state = 'idle in transaction'")
    assert stored(admin) == [1, 3]


@pytest.mark.parametrize("mishap", ["error", "cancellation", "lost link", "discarded"])
async def test_a_begin_in_the_sql_cannot_fail_in_silence(engine, admin, mishap):
    async with engine.execution_options(isolation_level="AUTOCOMMIT").connect() as conn:
        await begin_in_sql(conn)
        await conn.execute(add(1))
        if mishap == "error":
            with pytest.raises(exc.IntegrityError):
                await conn.execute(add(1))
        elif mishap == "cancellation":
            with trio.move_on_after(0):
                await conn.execute(add(2))
        elif mishap == "lost link":
            await terminate_all(admin)
        else:
            (await conn.get_raw_connection()).driver_connection.discard()
        with pytest.raises((exc.PendingRollbackError, exc.OperationalError, gpool.Error)):
            await conn.commit()
    assert stored(admin) == []


async def test_with_autocommit_a_commit_leaves_an_open_stream_alone(engine):
    async with engine.execution_options(isolation_level="AUTOCOMMIT").connect() as conn:
        result = await conn.stream(text("SELECT generate_series(1, 5000)"))
        await conn.commit()
        assert len(await result.all()) == 5000


@asynccontextmanager
async def in_use(conn, admin):
    """Another task is in the middle of a statement for the length of this block."""

    async def use():
        with suppress(gpool.ConnectionReleasedError, exc.DBAPIError):
            await conn.execute(text("SELECT pg_advisory_xact_lock(1)"))

    admin.execute("SELECT pg_advisory_lock(1)")
    async with trio.open_nursery() as nursery:
        nursery.start_soon(use)
        await until(lambda: backends(admin, "wait_event = 'advisory'"))
        yield
        admin.execute("SELECT pg_advisory_unlock(1)")


@pytest.mark.parametrize("begun_in_sql", [False, True])
@pytest.mark.parametrize("end", ["commit", "rollback"])
async def test_ending_a_transaction_that_another_task_uses(engine, admin, end, begun_in_sql):
    async with engine.connect() as conn:
        if begun_in_sql:
            await begin_in_sql(await conn.execution_options(isolation_level="AUTOCOMMIT"))
        await conn.execute(add(1))
        async with in_use(conn, admin):
            if end == "commit":
                with pytest.raises(trio.BusyResourceError):
                    await conn.commit()
            else:
                await conn.rollback()
        await conn.rollback()
        await conn.execute(add(9))
        await conn.commit()
    assert stored(admin) == [9]


@pytest.mark.parametrize("end", ["commit", "rollback"])
async def test_ending_a_savepoint_that_another_task_uses_fails_the_transaction(engine, admin, end):
    async with engine.connect() as conn:
        savepoint = await conn.begin_nested()
        await conn.execute(add(1))
        async with in_use(conn, admin):
            if end == "commit":
                with pytest.raises(trio.BusyResourceError):
                    await savepoint.commit()
            await savepoint.rollback()
        with pytest.raises(exc.PendingRollbackError):
            await conn.commit()
        await conn.rollback()
        await conn.execute(add(9))
        await conn.commit()
    assert stored(admin) == [9]


async def test_closing_a_session_that_another_task_uses_returns_the_lease(pool, sessions, admin):
    session = sessions()
    await session.execute(add(1))
    async with in_use(await session.connection(), admin):
        await session.close()
        assert not pool.leases()
    assert stored(admin) == []


@pytest.mark.parametrize("level", [None, "SERIALIZABLE"])
async def test_a_rollback_at_any_point_of_another_tasks_bulk_insert(engine, admin, level):
    """The insert takes several statements, and none of them may outlive the rollback."""
    options = {"isolation_level": level} if level else {}
    engine = engine.execution_options(insertmanyvalues_page_size=1, **options)

    async def bulk_insert():
        with pytest.raises(exc.PendingRollbackError):
            await conn.execute(insert(Item).returning(Item.id), [{"id": -n} for n in range(500)])

    for steps in range(12):
        async with engine.connect() as conn:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(bulk_insert)
                while not conn.in_transaction():
                    await trio.lowlevel.checkpoint()
                for _ in range(steps):
                    await trio.lowlevel.checkpoint()
                await conn.rollback()
            await conn.execute(add(9))
            await conn.commit()
        assert stored(admin) == [9]
        admin.execute("DELETE FROM items")


class Broken(Exception):
    pass


def fail(*args):
    raise Broken


POOL_EVENTS = ["connect", "checkout", "reset", "checkin", "close"]
ENGINE_EVENTS = ["engine_connect", "begin", "commit", "savepoint", "release_savepoint"]
SESSION_EVENTS = ["after_begin", "before_commit", "after_commit", "after_transaction_end"]


@pytest.mark.parametrize("name", [*POOL_EVENTS, *ENGINE_EVENTS, *SESSION_EVENTS])
async def test_a_listener_that_raises_keeps_no_lease(pool, engine, any_sessions, caplog, name):
    async with engine.connect():
        pass
    if name not in SESSION_EVENTS:
        event.listen(engine.sync_engine, name, fail)
    raised = None
    try:
        async with any_sessions.begin() as session:
            if name in SESSION_EVENTS:
                event.listen(session.sync_session, name, fail)
            async with session.begin_nested():
                await session.execute(add(1))
    except Broken as error:
        raised = error  # It refers to the frames, so the garbage collector cannot be of help.
    assert not pool.leases()
    assert raised or "Broken" in caplog.text
    caplog.clear()


@pytest.mark.parametrize("name", ["rollback", "rollback_savepoint", "invalidate", "close"])
async def test_nor_does_one_that_raises_while_a_session_gives_up(pool, engine, sessions, name):
    session = sessions()
    await session.begin_nested()
    await (conn := await session.connection()).execute(add(1))
    event.listen(engine.sync_engine, name, fail)
    with pytest.raises(Broken) as caught:
        await (session.close() if name.startswith("rollback") else session.invalidate())
    assert caught and not pool.leases()
    event.remove(engine.sync_engine, name, fail)
    await conn.close()


@pytest.mark.parametrize("name", ["commit", "rollback", "release_savepoint", "rollback_savepoint"])
async def test_work_that_a_listener_kept_from_ending_is_not_committed_later(engine, admin, name):
    async with engine.connect() as conn:
        level = await (conn.begin_nested() if "savepoint" in name else conn.begin())
        await conn.execute(add(1))
        event.listen(conn.sync_connection, name, fail, once=True)
        with pytest.raises(Broken):
            await (level.rollback() if "rollback" in name else level.commit())
        await (level if name == "release_savepoint" else conn).rollback()
        await conn.execute(add(9))
        await conn.commit()
    assert stored(admin) == [9]


async def test_a_detached_connection_comes_back_though_its_listener_raises(pool, engine, caplog):
    def detach_and_close(engine):
        raw = engine.raw_connection()
        raw.detach()
        raw.close()

    event.listen(engine.sync_engine, "close_detached", fail)
    # A kept log record would keep the connection from being collected.
    with caplog.at_level(logging.CRITICAL, engine.pool.logger.name):
        async with engine.connect() as conn:
            await conn.run_sync(lambda conn: detach_and_close(conn.engine))
    await until(lambda: gc.collect() >= 0 and not pool.leases())
    await at_rest(pool)


async def test_a_hooks_connect_error_is_an_operational_error(dsn):
    async def refuse(params):
        raise gpool.ConnectError("the vault is sealed")

    async with gpool.open_pool(dsn, lazy=True, before_connect=refuse) as pool:
        with pytest.raises(exc.OperationalError, match="the vault is sealed") as caught:
            await create_async_engine(pool).connect()
        assert isinstance(caught.value.orig, gpool.ConnectError)
