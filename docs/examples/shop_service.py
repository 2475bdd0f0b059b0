"""A whole service: FastAPI and the ORM on a cluster, with a cache that the change stream keeps.

DATABASE_URL=postgresql://db1,db2/shop hypercorn --worker-class trio shop_service:app

Each process needs a slot of its own for its cache: give each another CACHE_SLOT.
"""

import logging
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated

import psycopg
import trio
from fastapi import Cookie, Depends, FastAPI, HTTPException, Path, Request, Response
from fastapi.responses import JSONResponse
from psycopg.conninfo import make_conninfo
from pydantic import BaseModel, Field
from sqlalchemy import exc
from sqlalchemy.dialects.postgresql import insert
from sqlalchemy.ext.asyncio import AsyncSession, async_sessionmaker
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

import gpool
from gpool.cdc import LSN, Op, PositionLostError, SlotLostError
from gpool.sqlalchemy import create_async_engine

log = logging.getLogger("shop")


class Base(DeclarativeBase):
    pass


class Product(Base):
    __tablename__ = "products"
    id: Mapped[int] = mapped_column(primary_key=True, autoincrement=False)
    name: Mapped[str]
    cents: Mapped[int]


class Details(BaseModel):
    name: str = Field(max_length=200, pattern=r"^[^\x00]*$")
    cents: int = Field(ge=0, lt=2**31)


class PriceList:
    """Every product's price, in memory. It follows the table, a moment behind."""

    def __init__(self) -> None:
        self.cents: dict[int, int] | None = None  # There is none until the first load is whole.

    async def follow(self, dsn: str, slot: str) -> None:
        primary = make_conninfo(dsn, target_session_attrs="primary")
        while True:
            try:
                await self._load_and_follow(primary, slot)
            except (SlotLostError, PositionLostError, psycopg.OperationalError) as error:
                # After a failover the new primary lacks the slot. It may also lack changes that
                # we have seen, so the only safe way on is a new load.
                log.warning("loading the prices again: %s", error)
                await trio.sleep(0.5)

    async def _load_and_follow(self, dsn: str, slot: str) -> None:
        async with gpool.open_subscriber(
            dsn,
            slot_name=slot,
            publication_name="prices",
            tables=["products"],
            create_publication=True,
            typed=True,
        ) as subscriber:
            await subscriber.drop_slot(slot)  # A stream loads only if it has no slot.
            async with subscriber.subscribe(snapshot=True) as stream:
                cents: dict[int, int] = {}
                async for event in stream:
                    if event.op is Op.SNAPSHOT:
                        cents = {}  # Readers keep the old prices until this load is whole.
                    elif event.op is Op.SNAPSHOT_END:
                        self.cents = cents
                    elif event.op is Op.TRUNCATE:
                        cents.clear()
                    elif event.key is not None:
                        cents.pop(event.key["id"], None)
                        if event.after is not None:
                            cents[event.after["id"]] = event.after["cents"]


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    dsn, state = os.environ["DATABASE_URL"], app.state
    async with gpool.open_cluster(dsn, max_conns=10, acquire_timeout=10) as state.cluster:
        state.writer = create_async_engine(state.cluster.primary)
        state.reader = create_async_engine(state.cluster.replica())
        async with state.writer.begin() as conn:
            await conn.run_sync(Base.metadata.create_all)
        state.prices = PriceList()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(state.prices.follow, dsn, os.environ.get("CACHE_SLOT", "prices"))
            yield
            nursery.cancel_scope.cancel()


app = FastAPI(lifespan=lifespan)
sessions = async_sessionmaker(expire_on_commit=False)


async def last_write(after: Annotated[str | None, Cookie()] = None) -> LSN | None:
    """Where in the primary's log this user last wrote, if at all."""
    try:
        return None if after is None else LSN(after)
    except gpool.InvalidConfigError:
        raise HTTPException(400, "the cookie is damaged") from None


After = Annotated[LSN | None, Depends(last_write)]
Id = Annotated[int, Path(ge=0, lt=2**31)]


async def reading_session(after: After) -> AsyncIterator[AsyncSession]:
    async with sessions(bind=app.state.reader.after(after)) as session:
        yield session


@app.exception_handler(exc.OperationalError)
@app.exception_handler(psycopg.OperationalError)
@app.exception_handler(gpool.PoolTimeoutError)
@app.exception_handler(gpool.CommitUnknownError)
async def unavailable(request: Request, error: Exception) -> JSONResponse:
    # A write may have committed all the same. That is why the only write here is safe to repeat.
    return JSONResponse({"detail": "try again shortly"}, 503, headers={"Retry-After": "1"})


@app.put("/products/{id}", status_code=204)
async def put_product(id: Id, details: Details, response: Response) -> None:
    """A write, through the ORM, on whichever server is the primary."""
    values = {"id": id, **details.model_dump()}
    upsert = (
        insert(Product).values(values).on_conflict_do_update(index_elements=["id"], set_=values)
    )
    async with sessions(bind=app.state.writer) as session, session.begin():
        await session.execute(upsert)
    response.set_cookie("after", str(await app.state.cluster.current_lsn()))


@app.get("/products/{id}")
async def get_product(
    id: Id, session: Annotated[AsyncSession, Depends(reading_session)]
) -> Details:
    """A read, through the ORM, on a replica that has this user's writes."""
    if (product := await session.get(Product, id)) is None:
        raise HTTPException(404, "no such product")
    return Details(name=product.name, cents=product.cents)


@app.get("/products/{id}/price")
async def get_price(id: Id, after: After) -> int:
    """The hot path. It is as fresh as the ORM's read, and many requests share one connection."""
    replica = app.state.cluster.replica(after).multiplexed
    cents: int | None = await replica.fetchval("SELECT cents FROM products WHERE id = $1", id)
    if cents is None:
        raise HTTPException(404, "no such product")
    return cents


@app.get("/prices")
async def get_prices() -> dict[int, int]:
    """From the cache, which answers even while no server does."""
    if app.state.prices.cents is None:
        raise HTTPException(503, "the prices are still loading", {"Retry-After": "1"})
    return dict(app.state.prices.cents)
