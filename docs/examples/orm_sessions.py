"""200 ORM sessions on a pool of 5. It needs gpool[sqlalchemy], and runs on a temporary server."""

import trio
from sqlalchemy import func, select
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

import gpool
from gpool.sqlalchemy import async_sessionmaker, create_async_engine
from gpool.testing import temporary_server


class Base(DeclarativeBase):
    pass


class User(Base):
    __tablename__ = "users"
    id: Mapped[int] = mapped_column(primary_key=True)
    name: Mapped[str]


async def main(dsn: str) -> None:
    async with gpool.open_pool(dsn, max_conns=5) as pool:
        engine = create_async_engine(pool)
        sessions = async_sessionmaker(engine)
        async with engine.begin() as conn:
            await conn.run_sync(Base.metadata.create_all)

        async def sign_up(name: str) -> None:
            async with sessions.begin() as session:
                session.add(User(name=name))

        async with trio.open_nursery() as nursery:
            for number in range(200):
                nursery.start_soon(sign_up, f"user {number}")
        async with sessions() as session:
            print(await session.scalar(select(func.count(User.id))), "users")


if __name__ == "__main__":
    with temporary_server() as server:
        trio.run(main, server.conninfo)
