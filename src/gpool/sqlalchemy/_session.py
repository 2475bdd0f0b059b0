"""The ORM's sessions. SQLAlchemy's own work on gpool's engine too."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING, Any, TypeVar

from sqlalchemy.ext import asyncio as base

from ._engine import AsyncConnection, AsyncEngine


class AsyncSession(base.AsyncSession):
    """SQLAlchemy's `AsyncSession`, on trio. It holds a lease while it is in a transaction."""

    async def connection(self, *args: Any, **options: Any) -> AsyncConnection:
        """Return the connection of the session's transaction."""
        conn = await super().connection(*args, **options)
        if isinstance(conn, AsyncConnection):
            return conn
        engine = conn.engine
        if not isinstance(engine, AsyncEngine):
            engine = AsyncEngine(conn.sync_engine)
        return AsyncConnection(engine, conn.sync_connection)


if TYPE_CHECKING:
    from typing_extensions import TypeVar as TypeVarWithDefault

    S = TypeVarWithDefault("S", bound=base.AsyncSession, default=AsyncSession)
else:
    S = TypeVar("S", bound=base.AsyncSession)


class async_sessionmaker(base.async_sessionmaker[S]):
    """SQLAlchemy's `async_sessionmaker`, for sessions on trio."""

    def __init__(
        self,
        bind: base.AsyncEngine | base.AsyncConnection | None = None,
        *,
        class_: type[S] = AsyncSession,  # type: ignore[assignment]
        **options: Any,
    ) -> None:
        super().__init__(bind, class_=class_, **options)

    @asynccontextmanager
    async def begin(self) -> AsyncIterator[S]:  # type: ignore[override]
        """Make a session for a block, which commits if it ends normally and then closes it."""
        async with self() as session, session.begin():
            yield session
