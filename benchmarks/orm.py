"""The works that measure SQLAlchemy, on gpool and trio and on asyncpg and uvloop.

Each call is what a web request would do: it takes a connection, reads in a transaction that
SQLAlchemy begins, and gives the connection back. All options but the pool's size are the defaults.
"""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from datetime import datetime
from typing import Any

from . import data
from .measure import Figures, Job
from .pools import Gpool, OnTrio, OnUvloop
from .statements import CONNECTIONS, crowd

Call = Callable[[int], Awaitable[tuple[Any, ...]]]

ON_GPOOL, ON_ASYNCPG = "gpool", "SQLAlchemy on asyncpg"


class OnGpool(OnTrio):
    @asynccontextmanager
    async def open(self, dsn: str) -> AsyncIterator[tuple[Any, Any]]:
        from gpool.sqlalchemy import async_sessionmaker, create_async_engine

        async with Gpool().open(dsn, CONNECTIONS) as pool:
            engine = create_async_engine(pool)
            yield engine, async_sessionmaker(engine)


class OnAsyncpg(OnUvloop):
    @asynccontextmanager
    async def open(self, dsn: str) -> AsyncIterator[tuple[Any, Any]]:
        from sqlalchemy.ext.asyncio import async_sessionmaker, create_async_engine

        url = dsn.replace("postgresql:", "postgresql+asyncpg:")
        engine = create_async_engine(url, pool_size=CONNECTIONS, max_overflow=0)
        yield engine, async_sessionmaker(engine)
        await engine.dispose()


def _mapped_class() -> Any:
    """Made on demand, so that the processes of other works do not load SQLAlchemy."""
    from sqlalchemy import DateTime
    from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

    class Base(DeclarativeBase):
        pass

    class Item(Base):
        __tablename__ = "items"
        id: Mapped[int] = mapped_column(primary_key=True)
        name: Mapped[str]
        email: Mapped[str]
        score: Mapped[float]
        active: Mapped[bool]
        created: Mapped[datetime] = mapped_column(DateTime(timezone=True))

    return Item


def _measure(job: Job, tasks: int, make_call: Callable[[Any, Any], Call]) -> Figures:
    side = OnGpool() if job.side == ON_GPOOL else OnAsyncpg()

    async def main() -> Figures:
        async with side.open(job.dsn) as (engine, sessions):
            call = make_call(engine, sessions)
            figures = await crowd(side, tasks, job.seconds, call, data.ITEMS)
            assert tuple(await call(1234)) == data.row(1234)
            return figures

    return side.run(main)


def get_by_key(job: Job, tasks: int) -> Figures:
    def make_call(engine: Any, sessions: Any) -> Call:
        mapped = _mapped_class()

        async def call(id: int) -> tuple[Any, ...]:
            async with sessions() as session:
                item = await session.get(mapped, id)
            return item.id, item.name, item.email, item.score, item.active, item.created

        return call

    return _measure(job, tasks, make_call)


def core_select(job: Job, tasks: int) -> Figures:
    def make_call(engine: Any, sessions: Any) -> Call:
        items = _mapped_class().__table__

        async def call(id: int) -> Any:
            async with engine.connect() as conn:
                return (await conn.execute(items.select().where(items.c.id == id))).one()

        return call

    return _measure(job, tasks, make_call)
