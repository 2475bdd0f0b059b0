"""What `gpool.sqlalchemy._internals` takes from SQLAlchemy, and the hooks that it sets there."""

import asyncio
import inspect
from contextlib import suppress

import pytest
import sqlalchemy as sa
import trio
from psycopg.conninfo import conninfo_to_dict
from sqlalchemy import exc, select
from sqlalchemy.ext import asyncio as own
from sqlalchemy.orm import Session, sessionmaker

import gpool
from gpool.sqlalchemy import AsyncSession, create_async_engine

from .models import Item, stored


@pytest.mark.parametrize(
    ("owner", "name", "parameters"),
    [
        (sa.Connection, "_revalidate_connection", []),
        (sa.Connection, "_commit_impl", []),
        (sa.Connection, "_rollback_impl", []),
        (sa.Connection, "_release_savepoint_impl", ["name"]),
        (sa.Connection, "_rollback_to_savepoint_impl", ["name"]),
        (sa.NullPool, "_create_connection", []),
    ],
)
def test_the_methods_that_gpool_overrides_are_still_there(owner, name, parameters):
    assert list(inspect.signature(getattr(owner, name)).parameters) == ["self", *parameters]


@pytest.mark.parametrize(
    "make",
    [
        own.AsyncSession,
        lambda engine: own.async_sessionmaker(engine)(),
        lambda engine: sessionmaker(engine, class_=own.AsyncSession)(),
        lambda engine: gpool.sqlalchemy.async_sessionmaker(engine, class_=own.AsyncSession)(),
    ],
)
async def test_sqlalchemys_own_sessions(pool, engine, admin, make):
    async with make(engine) as session:
        session.add(Item(id=1))
        await session.commit()
        async with (await session.connection()).stream(select(Item.id)) as result:
            assert await result.all() == [(1,)]
    assert not pool.leases() and stored(admin) == [1]


async def test_a_session_for_each_task(engine, any_sessions):
    async def work():
        await scoped.execute(select(1))
        found.append(scoped())
        await scoped.remove()

    found, scoped = [], own.async_scoped_session(any_sessions, trio.lowlevel.current_task)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(work)
        nursery.start_soon(work)
    assert found[0] is not found[1]


async def test_sqlalchemys_own_engine_class(engine):
    async with own.AsyncEngine(engine.sync_engine).begin() as conn:
        assert await conn.scalar(select(1)) == 1


async def test_what_patches_sqlalchemys_classes_sees_gpools(engine, monkeypatch):
    async def execute(self, statement):
        seen.append(statement)
        return await original(self, statement)

    seen, original = [], own.AsyncSession.execute
    monkeypatch.setattr(own.AsyncSession, "execute", execute)
    async with AsyncSession(engine) as session:
        await session.execute(query := select(1))
    assert seen == [query]


def swallow_a_failed_flush(session):
    with session.begin(), suppress(exc.DBAPIError):
        session.add(Item(id=2**40))
        session.flush()


async def on_asyncio(dsn):
    """SQLAlchemy closes in a task of its own, and lets a failed block end normally."""

    class Watched(own.AsyncSession):
        async def close(self):
            closed_by.append(asyncio.current_task())
            await super().close()

    closed_by = []
    engine = own.create_async_engine("postgresql+psycopg://", connect_args=conninfo_to_dict(dsn))
    async with Watched(engine) as session:
        await session.run_sync(swallow_a_failed_flush)
    await engine.dispose()
    assert closed_by[0] not in (None, asyncio.current_task())


async def on_trio(dsn):
    async with gpool.open_pool(dsn) as pool:
        async with own.AsyncSession(create_async_engine(pool)) as session:
            with pytest.raises(exc.PendingRollbackError):
                await session.run_sync(swallow_a_failed_flush)
            await session.execute(select(1))
        assert not pool.leases()


def test_asyncio_does_not_notice_even_when_one_runs_inside_the_other(dsn, items):
    async def asyncio_inside():
        asyncio.run(on_asyncio(dsn))

    async def trio_inside():
        trio.run(on_trio, dsn)

    asyncio.run(on_asyncio(dsn))
    trio.run(asyncio_inside)
    asyncio.run(trio_inside())


async def test_nor_does_a_blocking_engine(dsn, items):
    engine = sa.create_engine("postgresql+psycopg://", connect_args=conninfo_to_dict(dsn))
    with Session(engine) as session:
        swallow_a_failed_flush(session)
        assert session.scalar(select(Item.id)) is None
    engine.dispose()
