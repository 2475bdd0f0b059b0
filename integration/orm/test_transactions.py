import pytest
import sqlalchemy.ext.asyncio
import trio
import trio.testing
from sqlalchemy import event, exc, insert, select, text

import gpool
from gpool.sqlalchemy import async_sessionmaker, create_async_engine

from ..pool.helpers import at_rest, backends, cancel_once, sleeping
from ..pool.test_cancellation import CancelAtCheckpoint, CancelAtStep
from ..support.waiting import until
from .models import Item, stored

SLEEP = text("SELECT pg_sleep(60)")


def add(id):
    return insert(Item).values(id=id)


async def test_savepoints(sessions, admin):
    async with sessions.begin() as session:
        async with session.begin_nested():
            session.add(Item(id=1))
        with pytest.raises(exc.IntegrityError):
            async with session.begin_nested():
                await session.execute(add(2))
                async with session.begin_nested():
                    await session.execute(add(3))
                await session.execute(add(1))
        await session.begin_nested()  # The commit takes an open one with it.
        session.add(Item(id=4))
        assert stored(admin) == []
    assert stored(admin) == [1, 4]


async def test_ending_a_level_ends_those_inside_it(engine, admin):
    async with engine.connect() as conn:
        for id, end in [(1, conn.rollback), (2, conn.commit)]:
            await conn.begin_nested()
            await conn.begin_nested()
            await conn.execute(add(id))
            await end()
    assert stored(admin) == [2]


async def test_options_last_for_one_checkout(dsn):
    names = ["isolation", "read_only", "deferrable"]
    show = text("SELECT " + ", ".join(f"current_setting('transaction_{n}')" for n in names))
    async with gpool.open_pool(dsn, max_conns=1) as pool:
        engine = create_async_engine(pool, isolation_level="REPEATABLE READ")
        strict = engine.execution_options(
            isolation_level="SERIALIZABLE", postgresql_readonly=True, postgresql_deferrable=True
        )
        async with strict.connect() as conn:
            for _ in range(2):
                assert (await conn.execute(show)).one() == ("serializable", "on", "on")
                await conn.commit()
            await conn.invalidate()  # They hold on the connection that takes this one's place.
            assert (await conn.execute(show)).one() == ("serializable", "on", "on")
        async with engine.connect() as conn:
            assert (await conn.execute(show)).one() == ("repeatable read", "off", "off")
        assert await pool.fetchval("SHOW transaction_isolation") == "read committed"


async def test_the_first_statement_brings_its_begin_and_can_be_rolled_back(engine, admin):
    async with engine.connect() as conn:
        await conn.execute(add(1))
        assert stored(admin) == []
        await conn.rollback()
        raw = (await conn.get_raw_connection()).driver_connection
        async with raw.transaction():  # Inside the program's own, SQLAlchemy's is a savepoint.
            await conn.execute(add(2))
            await conn.commit()
            assert stored(admin) == []
    assert stored(admin) == [2]


async def test_read_write_can_be_asked_for_on_a_read_only_pool(dsn, items, admin):
    async with gpool.open_pool(dsn, settings={"default_transaction_read_only": "on"}) as pool:
        writer = create_async_engine(pool).execution_options(postgresql_readonly=False)
        async with writer.begin() as conn:
            await conn.execute(add(1))
    assert stored(admin) == [1]


async def test_autocommit(engine, admin):
    async with engine.execution_options(isolation_level="AUTOCOMMIT").connect() as conn:
        await conn.execute(add(1))
        assert stored(admin) == [1]
        await conn.execute(text("VACUUM items"))
        with pytest.raises(exc.InternalError, match="SAVEPOINT"):
            await conn.begin_nested()


@pytest.mark.parametrize(
    "option", [{"isolation_level": "AUTOCOMMIT"}, {"postgresql_readonly": True}]
)
async def test_an_option_that_comes_too_late_is_refused(engine, option):
    @event.listens_for(engine.sync_engine, "checkout")
    def begin_unseen(dbapi_connection, record, proxy):
        dbapi_connection.cursor().execute("SELECT 1")

    async with engine.connect() as conn:
        with pytest.raises(Exception, match="cannot change inside a transaction"):
            await conn.execution_options(**option)


async def test_a_commit_after_a_swallowed_error_is_not_a_success(engine, admin):
    with pytest.raises(exc.PendingRollbackError) as caught:
        async with engine.begin() as conn:
            await conn.execute(add(1))
            with pytest.raises(exc.IntegrityError):
                await conn.execute(add(1))
    assert isinstance(caught.value, gpool.TransactionAbortedError)
    assert stored(admin) == []


async def test_nothing_runs_after_a_commit_in_the_sql(engine, admin):
    async with engine.connect() as conn:
        await conn.execute(text("COMMIT"))
        with pytest.raises(exc.InvalidRequestError, match="COMMIT or ROLLBACK in the SQL"):
            await conn.execute(add(1))
    assert stored(admin) == []


async def test_a_cancellation_stops_the_statement_and_keeps_the_connection(pool, sessions, admin):
    async def work():
        async with sessions.begin() as session:
            await session.execute(add(1))
            await session.execute(SLEEP)

    before = backends(admin)
    await cancel_once(lambda: sleeping(admin), work)
    assert not pool.leases()
    await at_rest(pool)
    assert before and backends(admin, "state = 'idle'") >= before
    assert not sleeping(admin) and stored(admin) == []


async def test_a_caught_cancellation_fails_the_transaction(sessions, admin):
    async with sessions() as session:
        await session.execute(add(1))
        await cancel_once(lambda: sleeping(admin), session.execute, SLEEP)
        for call in [lambda: session.execute(add(2)), session.commit]:
            with pytest.raises(exc.PendingRollbackError):
                await call()
        await session.rollback()
        await session.execute(add(3))
        await session.commit()
    assert stored(admin) == [3]


async def test_a_cancellation_in_a_savepoint_fails_only_that(sessions, admin):
    async def attempt():
        async with session.begin_nested():
            await session.execute(add(2))
            await session.execute(SLEEP)

    async with sessions.begin() as session:
        await session.execute(add(1))
        await cancel_once(lambda: sleeping(admin), attempt)
        await session.execute(add(3))
    assert stored(admin) == [1, 3]


async def test_a_cancelled_read_never_leaves_a_gap_in_a_stream(engine):
    async with engine.connect() as conn:
        result = await conn.stream(text("SELECT generate_series(1, 300)"))
        with trio.CancelScope() as scope:
            trio.lowlevel.add_instrument(instrument := CancelAtCheckpoint(scope, 50))
            await result.fetchmany(200)
        trio.lowlevel.remove_instrument(instrument)
        assert scope.cancelled_caught
        with pytest.raises(exc.InterfaceError, match="a read failed part-way"):
            await result.all()


async def test_a_cancellation_does_not_replace_an_error(engine):
    with pytest.raises(KeyError), trio.CancelScope() as scope:
        async with engine.begin() as conn, conn.begin_nested():
            scope.cancel()
            raise KeyError


async def by_session(engine, id):
    async with async_sessionmaker(engine).begin() as session:
        session.add(Item(id=id))
        async with session.begin_nested():
            await session.execute(insert(Item), [{"id": -id}, {"id": -id - 10_000}])
        await anext(await session.stream_scalars(select(Item.id).limit(2)))


async def by_connection(engine, id):
    async with engine.execution_options(isolation_level="SERIALIZABLE").begin() as conn:
        await conn.execute(insert(Item), [{"id": id}, {"id": -id}])
        savepoint = await conn.begin_nested()
        await conn.execute(add(0))
        await savepoint.rollback()
        async with conn.stream(select(Item.id).limit(2)) as result:
            await anext(result)
        await conn.execute(add(-id - 10_000))


async def by_explicit_commit(engine, id):
    async with async_sessionmaker(engine)() as session:
        session.add_all([Item(id=id), Item(id=-id), Item(id=-id - 10_000)])
        await session.commit()


async def by_sqlalchemys_own_session(engine, id):
    async with sqlalchemy.ext.asyncio.async_sessionmaker(engine).begin() as session:
        session.add_all([Item(id=id), Item(id=-id), Item(id=-id - 10_000)])
        async with (await session.connection()).stream(select(Item.id).limit(2)) as result:
            await result.all()


async def on_first_connect(engine, id):
    await by_explicit_commit(create_async_engine(engine.get_execution_options()["pool"]), id)


@pytest.mark.parametrize("canceller", [CancelAtCheckpoint, CancelAtStep])
@pytest.mark.parametrize(
    "work",
    [by_session, by_connection, by_explicit_commit, by_sqlalchemys_own_session, on_first_connect],
)
async def test_a_cancellation_at_every_checkpoint(dsn, items, admin, work, canceller):
    """Work that returns has committed, work that is cancelled has not, and nothing leaks."""
    async with gpool.open_pool(dsn, max_conns=1) as pool:
        engine = create_async_engine(pool, execution_options={"pool": pool})
        await work(engine, 5000)
        cancelled = 0
        for step in range(1, 1000):
            admin.execute("DELETE FROM items")
            with trio.CancelScope() as scope:
                trio.lowlevel.add_instrument(instrument := canceller(scope, step))
                try:
                    await work(engine, step)
                finally:
                    trio.lowlevel.remove_instrument(instrument)
            assert not pool.leases()
            await at_rest(pool)
            assert not backends(admin, "state <> 'idle'") or work is on_first_connect
            assert stored(admin) == (
                [] if scope.cancelled_caught else [-step - 10_000, -step, step]
            )
            cancelled += scope.cancelled_caught
            if instrument.left > 0:
                break
        assert instrument.left > 0 and cancelled >= 2


def committing(admin):
    return backends(admin, "wait_event = 'advisory'")


async def test_a_commit_that_was_sent_outlasts_a_cancellation(sessions, admin, slow_commits):
    async def cancel_and_let_it_finish():
        await until(lambda: committing(admin))
        scope.cancel()
        await trio.testing.wait_all_tasks_blocked()
        admin.execute("SELECT pg_advisory_unlock(1)")

    async with trio.open_nursery() as nursery:
        nursery.start_soon(cancel_and_let_it_finish)
        with trio.CancelScope() as scope:
            async with sessions.begin() as session:
                session.add(Item(id=1))
    assert scope.cancel_called and not scope.cancelled_caught
    assert stored(admin) == [1]


@pytest.mark.parametrize("work", [by_session, by_connection, by_explicit_commit])
@pytest.mark.parametrize("fault", ["cut", "silence"])
async def test_a_commit_with_no_answer_is_unknown(proxy, admin, slow_commits, fault, work):
    async def interfere():
        await until(lambda: committing(admin))
        proxy.freeze()
        admin.execute("SELECT pg_advisory_unlock(1)")
        await until(lambda: stored(admin))
        proxy.cut() if fault == "cut" else scope.cancel()

    async with gpool.open_pool(proxy.dsn, max_conns=1, cleanup_timeout=0.2) as pool:
        engine = create_async_engine(pool)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(interfere)
            with pytest.raises(gpool.CommitUnknownError) as caught, trio.CancelScope() as scope:
                await work(engine, 1)
        assert not isinstance(caught.value, exc.SQLAlchemyError)
        assert not pool.leases()
        async with engine.connect() as conn:
            assert await conn.scalar(text("SELECT count(*) FROM items")) == 3
