import gc
import subprocess
import sys

import psycopg
import pytest
import sqlalchemy as sa
import trio
import trio.testing
from sqlalchemy import event, exc, func, insert, select, text, update
from sqlalchemy.orm import selectinload

import gpool
import gpool.postgres
from gpool.sqlalchemy import async_sessionmaker, create_async_engine

from ..pool.helpers import at_rest, terminate_all
from ..support.waiting import until
from .models import Item, Part, lazy_parts, stored

PID = select(func.pg_backend_pid())


def series(count):
    return select(func.generate_series(1, count))


async def test_objects_and_relationships(sessions):
    async with sessions.begin() as session:
        session.add(Item(name="100%", parts=[Part(), Part()]))
    async with sessions() as session:
        item = await session.get(Item, 1)
        assert item.name == "100%"
        assert len(await lazy_parts(item)) == 2
    async with sessions() as session:
        eager = select(Item).options(selectinload(Item.parts)).where(Item.id % 2 == 1)
        assert [len(item.parts) for item in await session.scalars(eager)] == [2]
        assert await session.run_sync(lambda sync: sync.query(Part).count()) == 2


async def test_many_sessions_share_a_small_pool_from_the_first_connect(pool, sessions, admin):
    async def add(id):
        async with sessions.begin() as session:
            session.add(Item(id=id))

    async with trio.open_nursery() as nursery:
        for id in range(200):
            nursery.start_soon(add, id)
    assert stored(admin) == list(range(200))
    assert (await at_rest(pool)).total_connections <= 4


async def test_bulk_writes_return_rows_and_counts(engine):
    rows = [{"name": None if number % 7 == 0 else str(number)} for number in range(2500)]
    async with engine.begin() as conn:
        can_sort = hasattr(insert(Item), "_sort_by_parameter_order")  # From SQLAlchemy 2.0.10.
        options = {"sort_by_parameter_order": True} if can_sort else {}
        returning = insert(Item).returning(Item.id, Item.name, **options)
        result = await conn.execute(returning, rows)
        assert result.all() == [(id, row["name"]) for id, row in enumerate(rows, 1)]
        assert (await conn.execute(insert(Item), rows[:3])).rowcount == 3
        rename = update(Item).where(Item.id == sa.bindparam("key")).values(name="x")
        assert (await conn.execute(rename, [{"key": 1}, {"key": -1}, {"key": 2}])).rowcount == 2


async def test_a_result_without_rows_has_its_keys(engine):
    async with engine.connect() as conn:
        for query in [text("SELECT * FROM items"), select(Item).where(Item.id == 1)]:
            assert list((await conn.execute(query)).keys()) == ["id", "name"]
            async with conn.stream(query) as result:
                assert (list(result.keys()), await result.all()) == (["id", "name"], [])


@pytest.mark.parametrize("level", ["READ COMMITTED", "AUTOCOMMIT"])
async def test_a_stream_reads_only_what_is_asked_for(engine, level):
    failing = text("SELECT 1 / (50000 - n) FROM generate_series(1, 50000) n")
    async with engine.execution_options(isolation_level=level).connect() as conn:
        async with conn.stream_scalars(series(1200)) as numbers:
            assert [number async for number in numbers] == list(range(1, 1201))
        async with conn.stream(failing) as result:
            assert len(await result.fetchmany(10)) == 10
        with pytest.raises(KeyError):
            async with conn.stream(failing):
                raise KeyError
        assert await conn.scalar(select(1)) == 1


@pytest.mark.parametrize("level", ["READ COMMITTED", "AUTOCOMMIT"])
async def test_a_stream_left_open_keeps_no_lease_and_does_not_end_quietly(pool, engine, level):
    async with engine.execution_options(isolation_level=level).connect() as conn:
        pid = await conn.scalar(PID)
        result = await conn.stream(series(5000))
        assert await result.fetchone() == (1,)
    with pytest.raises(exc.InterfaceError, match="closed"):
        await result.all()
    await at_rest(pool)
    async with engine.connect() as conn:
        assert await conn.scalar(PID) == pid


async def test_a_session_streams_objects_and_runs_statements_between(sessions):
    async with sessions() as session:
        await session.execute(insert(Item), [{"name": "a"}] * 1100)
        query = select(Item).order_by(Item.id).execution_options(yield_per=500)
        sizes = []
        async for batch in (await session.stream_scalars(query)).partitions():
            sizes.append(len(batch))
            assert await lazy_parts(batch[0]) == []
        assert sizes == [500, 500, 100]
        async with (await session.connection()).stream(series(2)) as result:
            assert await result.all() == [(1,), (2,)]


async def test_reflection(engine):
    metadata = sa.MetaData()
    async with engine.connect() as conn:
        await conn.run_sync(metadata.reflect)
    assert [table.name for table in metadata.sorted_tables] == ["items", "parts"]
    assert metadata.tables["parts"].c.item_id.references(metadata.tables["items"].c.id)


async def test_prepared_statements_follow_a_change_of_schema(engine):
    query = text("SELECT name FROM items WHERE id = :id").bindparams(id=1)
    async with engine.connect() as conn, engine.connect() as other:
        await conn.execute(insert(Item).values(name="7"))
        await conn.commit()
        assert await other.scalar(query) == "7"
        await other.rollback()
        for end, expected in [(conn.rollback, "7"), (conn.commit, 7)]:
            assert await conn.scalar(query) == "7"
            await conn.execute(text("ALTER TABLE items ALTER name TYPE int USING name::int"))
            assert await conn.scalar(query) == 7
            await end()
            assert [await conn.scalar(query), await other.scalar(query)] == [expected] * 2
            await other.rollback()


@pytest.mark.parametrize(
    "choose",
    [
        "SET search_path = {}",
        "SET LOCAL search_path = {}",
        "SELECT set_config('search_path', :schema, true)",
    ],
)
async def test_a_schema_for_each_tenant(dsn, admin, choose):
    tasks = sa.table("tasks", sa.column("state", sa.Enum("new", "done", name="state")))
    for schema in "ab":
        admin.execute(f"""
            CREATE SCHEMA {schema};
            CREATE TYPE {schema}.state AS ENUM ('new', 'done');
            CREATE TABLE {schema}.tasks (state {schema}.state)
        """)
    async with gpool.open_pool(dsn, max_conns=1) as pool:
        engine = create_async_engine(pool)
        for schema, count in [("a", 1), ("b", 1), ("a", 2), ("b", 2)]:
            async with engine.begin() as conn:
                await conn.execute(text(choose.format(schema)), {"schema": schema})
                await conn.execute(insert(tasks).values(state="new"))
                found = await conn.scalars(select(tasks).where(tasks.c.state == "new"))
                assert found.all() == ["new"] * count


async def test_the_servers_errors_become_sqlalchemys(engine):
    async with engine.connect() as conn:
        with pytest.raises(exc.IntegrityError) as caught:
            await conn.execute(insert(Part).values(item_id=1))
        assert isinstance(caught.value.orig, psycopg.errors.ForeignKeyViolation)
        assert not caught.value.connection_invalidated
        await conn.rollback()
        with pytest.raises(exc.ProgrammingError, match=r"use text\(\)"):
            await conn.exec_driver_sql("SELECT $1", {"name": 1})


async def test_a_lost_connection_is_invalidated_and_replaced(engine, admin):
    async with engine.connect() as conn:
        pid = await conn.scalar(PID)
        await terminate_all(admin)
        with pytest.raises(exc.OperationalError) as caught:
            await conn.scalar(PID)
        assert caught.value.connection_invalidated
        with pytest.raises(exc.PendingRollbackError):
            await conn.scalar(PID)
        await conn.rollback()
        assert await conn.scalar(PID) != pid


async def test_the_pools_limits_apply_from_the_first_connect(dsn):
    async def time_out():
        with pytest.raises(exc.TimeoutError) as caught:
            await engine.connect()
        assert isinstance(caught.value, gpool.PoolTimeoutError)

    async with gpool.open_pool(dsn, max_conns=1, acquire_timeout=0.5) as pool:
        engine = create_async_engine(pool)
        async with pool.acquire(), trio.open_nursery() as nursery:
            for _ in range(3):
                nursery.start_soon(time_out)
            await trio.testing.wait_all_tasks_blocked()
            assert pool.statistics().waiting_acquires == 3


async def test_a_failed_connect_is_an_operational_error(proxy):
    proxy.refuse = True
    async with gpool.open_pool(proxy.dsn, lazy=True) as pool:
        with pytest.raises(exc.OperationalError) as caught:
            await create_async_engine(pool).connect()
        assert isinstance(caught.value.orig, gpool.ConnectError)


async def test_invalidating_frees_the_place_at_once(dsn):
    async with gpool.open_pool(dsn, max_conns=1) as pool:
        async with create_async_engine(pool).connect() as conn:
            pid = await conn.scalar(PID)
            await conn.invalidate()
            await conn.rollback()
            assert await conn.scalar(PID) != pid


async def test_a_forgotten_connection_is_collected(pool, engine, admin, caplog):
    conn = await engine.connect()
    await conn.execute(insert(Item))
    with pytest.warns(exc.SAWarning, match="garbage collector"):
        del conn
        await trio.to_thread.run_sync(gc.collect)
    caplog.clear()
    await until(lambda: not pool.leases())
    assert stored(admin) == []


async def test_gpools_own_calls_join_the_transaction(sessions, admin):
    async with sessions() as session:
        await session.execute(insert(Item).values(id=1))
        conn = (await (await session.connection()).get_raw_connection()).driver_connection
        assert isinstance(conn, gpool.postgres.Connection)
        await conn.copy_from("items", ["id"], [(2,)])
        assert await session.scalar(select(func.count(Item.id))) == 2
    assert stored(admin) == []


async def test_a_listener_can_use_the_connection_as_it_would_psycopgs(engine):
    @event.listens_for(engine.sync_engine, "checkout")
    def look(dbapi_connection, record, proxy):
        with dbapi_connection.cursor() as cursor:
            assert cursor.execute("SELECT generate_series(1, 3)").fetchone() == (1,)
            seen.extend([next(cursor), *cursor])
        seen.extend([cursor.closed, dbapi_connection.execute("SELECT 4").fetchall()])

    seen = []
    async with engine.connect():
        assert seen == [(2,), (3,), True, [(4,)]]


async def test_instruments_see_the_statements(dsn):
    class Recorder(gpool.Instrument):
        def statement_finished(self, record):
            seen.append(record.sql)

    seen = []
    async with gpool.open_pool(dsn, instruments=[Recorder()]) as pool:
        async with create_async_engine(pool).connect() as conn:
            await conn.execute(text("SELECT :number"), {"number": 1})
    assert seen[-1] == "SELECT $1"


async def test_through_pgbouncer(pgbouncer, items, admin):
    async with gpool.open_pool(pgbouncer, statement_cache_capacity=0) as pool:
        sessions = async_sessionmaker(create_async_engine(pool))

        async def add(id):
            async with sessions.begin() as session, session.begin_nested():
                session.add(Item(id=id))

        async with trio.open_nursery() as nursery:
            for id in range(20):
                nursery.start_soon(add, id)
    assert stored(admin) == list(range(20))


async def test_first_mistakes_are_named(pool, engine):
    with pytest.raises(TypeError, match="open_pool"):
        create_async_engine("postgresql+asyncpg://localhost/scratch")
    with pytest.raises(gpool.InvalidConfigError, match=r"pool_size .* max_conns"):
        create_async_engine(pool, pool_size=5)
    async with engine.connect() as conn:
        with pytest.raises(exc.NotSupportedError, match="two-phase"):
            await conn.run_sync(sa.Connection.begin_twophase)


@pytest.mark.parametrize("missing", ["sqlalchemy", "greenlet"])
def test_without_the_extra_the_import_says_what_to_install(missing):
    program = f"import sys; sys.modules[{missing!r}] = None\n"
    program += "import gpool.postgres; print('imported'); import gpool.sqlalchemy"
    ran = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert ran.stdout == "imported\n"
    assert f'needs {missing}: install gpool\'s "sqlalchemy" extra' in ran.stderr.splitlines()[-1]
