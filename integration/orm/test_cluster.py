"""Engines on a cluster's primary and on its replicas."""

import psycopg
import pytest
import trio
from sqlalchemy import exc, func, insert, select, text

import gpool
from gpool.sqlalchemy import AsyncSession, async_sessionmaker, create_async_engine
from gpool.testing import temporary_server

from ..cluster.helpers import QUIET, caught_up, open_cluster, pause, port, resume, roles, value
from ..support.servers import run_sql
from ..support.waiting import until
from .models import SCHEMA, Item

WHERE = select(func.inet_server_port())
WRITES = [
    insert(Item).values(id=-1),
    text("INSERT INTO items (id) VALUES (-1)"),
    text("WITH new AS (INSERT INTO items (id) VALUES (-1) RETURNING id) SELECT * FROM new"),
    text("NOTIFY changes"),
    text("CREATE TABLE more ()"),
]


@pytest.fixture(scope="module")
def _pair():
    with temporary_server(**QUIET) as primary:
        run_sql(primary.conninfo, SCHEMA)
        with primary.standby() as standby:
            yield primary, standby


@pytest.fixture
def pair(_pair):
    yield _pair
    resume(_pair[1])


@pytest.mark.parametrize("level", ["READ COMMITTED", "AUTOCOMMIT", None])
@pytest.mark.parametrize("falls_back", [False, True])
async def test_a_replicas_engine_reads_and_never_writes(pair, falls_back, level):
    await caught_up(*pair)
    servers = pair[:1] if falls_back else pair
    async with open_cluster(*servers, max_conns=1) as cluster:
        reader = create_async_engine(cluster.replica(), isolation_level=level)
        async with reader.connect() as conn:
            for write in WRITES:
                with pytest.raises(exc.InternalError) as caught:
                    await conn.execute(write)
                assert isinstance(caught.value.orig, psycopg.errors.ReadOnlySqlTransaction)
                await conn.rollback()
            with pytest.raises(exc.InternalError, match="read-only"):
                await conn.execute(insert(Item), [{"id": -1}, {"id": -2}])
            await conn.rollback()
            assert await conn.scalar(WHERE) == port(servers[-1])
            async with conn.stream_scalars(select(func.generate_series(1, 3))) as numbers:
                assert await numbers.all() == [1, 2, 3]
            await conn.commit()
        with pytest.raises(exc.InternalError, match="read-only"):
            async with async_sessionmaker(reader).begin() as session:
                session.add(Item(id=-1))
        # The connection that stood in for a replica serves a writer again.
        async with create_async_engine(cluster.primary).begin() as conn:
            await conn.execute(insert(Item))
        assert not any(each.statistics.active_connections for each in cluster.members())
    assert value(pair[0], "SELECT count(*) FROM items WHERE id < 0") == 0


@pytest.mark.parametrize("falls_back", [False, True])
async def test_nor_does_it_write_if_told_to_or_after_a_begin_in_the_sql(pair, falls_back):
    await caught_up(*pair)
    async with open_cluster(*(pair[:1] if falls_back else pair)) as cluster:
        reader = create_async_engine(cluster.replica())
        with pytest.raises(exc.DBAPIError, match="read-write"):
            async with reader.execution_options(postgresql_readonly=False).begin() as conn:
                await conn.execute(WRITES[0])
        async with reader.execution_options(isolation_level="AUTOCOMMIT").connect() as conn:
            await conn.execute(text("BEGIN"))
            assert await conn.scalar(select(1)) == 1
            await conn.commit()
            await conn.execute(text("BEGIN"))
            with pytest.raises(exc.InternalError, match="read-only"):
                await conn.execute(WRITES[0])
        async with reader.begin() as conn, conn.begin_nested():
            assert await conn.scalar(select(1)) == 1
    assert value(pair[0], "SELECT count(*) FROM items WHERE id < 0") == 0


async def test_each_request_reads_its_own_writes(pair):
    primary, standby = pair

    async def read(engine):
        async with sessions(bind=engine) as session:
            return await session.get(Item, item.id) is not None, await session.scalar(WHERE)

    async def check(engine, expected):
        assert await read(engine) == expected

    await caught_up(*pair)
    async with open_cluster(*pair, max_lag=None, max_wait=0.05, max_conns=2) as cluster:
        sessions = async_sessionmaker(create_async_engine(cluster.primary), expire_on_commit=False)
        reader = create_async_engine(cluster.replica())
        await pause(standby)
        async with sessions.begin() as session:
            session.add(item := Item())
        fresh = reader.after(cookie := str(await cluster.current_lsn()))
        async with trio.open_nursery() as nursery:
            for _ in range(5):
                nursery.start_soon(check, reader, (False, port(standby)))
                nursery.start_soon(check, reader.after(None), (False, port(standby)))
                nursery.start_soon(check, fresh, (True, port(primary)))
        autocommit = reader.execution_options(isolation_level="AUTOCOMMIT")
        await check(autocommit.after(cookie), (True, port(primary)))
        await check(fresh.execution_options(schema_translate_map={}), (True, port(primary)))
        await check(fresh.after("0/1"), (True, port(primary)))
        async with fresh.connect() as conn:  # It keeps its freshness when it connects again.
            await conn.invalidate()
            assert await conn.scalar(WHERE) == port(primary)
        with pytest.raises(exc.OperationalError, match="fallback is off"):
            strict = create_async_engine(cluster.replica(fallback=False))
            await read(strict.after(await cluster.current_lsn()))
        resume(standby)
        await caught_up(*pair)
        with trio.fail_after(20):
            while (found := await read(fresh)) != (True, port(standby)):
                assert found == (True, port(primary))
        with pytest.raises(gpool.InvalidConfigError, match="after must be"):
            reader.after("tampered")
        with pytest.raises(TypeError, match=r"cluster\.replica"):
            create_async_engine(cluster.primary).after("0/1")


async def test_no_write_reaches_a_deposed_primary(new_server, new_standby):
    old = new_server(**QUIET)
    run_sql(old.conninfo, SCHEMA)
    new = new_standby(old)
    async with open_cluster(old, new) as cluster:
        writer, reader = map(create_async_engine, [cluster.primary, cluster.replica()])
        autocommit = {"isolation_level": "AUTOCOMMIT"}
        async with (
            AsyncSession(writer) as flushed,
            AsyncSession(writer) as abandoned,
            writer.execution_options(**autocommit).connect() as held,
            reader.execution_options(**autocommit).connect() as reading,
        ):
            await flushed.execute(insert(Item).values(id=1))
            await abandoned.execute(insert(Item).values(id=2))
            assert await reading.scalar(WHERE) == port(new)
            await trio.to_thread.run_sync(new.promote)  # The old primary still runs.
            await until(lambda: roles(cluster) == ["deposed", "primary"])
            with pytest.raises(exc.OperationalError):
                await flushed.commit()
            with pytest.raises(exc.OperationalError):
                await held.execute(insert(Item).values(id=3))
            with pytest.raises(exc.InternalError, match="read-only"):
                await reading.execute(insert(Item).values(id=4))
            # Both go on after a rollback, on the new primary.
            await flushed.rollback()
            flushed.add(Item(id=5))
            await flushed.commit()
            await held.rollback()
            await held.execute(insert(Item).values(id=6))
        assert not any(each.statistics.active_connections for each in cluster.members())
    assert run_sql(old.conninfo, "SELECT id FROM items") == []
    assert run_sql(new.conninfo, "SELECT id FROM items ORDER BY id") == [(5,), (6,)]
