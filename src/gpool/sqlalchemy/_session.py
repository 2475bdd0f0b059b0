"""The ORM's sessions. Like the connections, they differ from SQLAlchemy's in how they close."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING, Any, TypeVar

from sqlalchemy.ext import asyncio as base

from ._engine import AsyncConnection, AsyncEngine
from ._greenlets import reusing_greenlets


@reusing_greenlets
class AsyncSession(base.AsyncSession):
    """SQLAlchemy's `AsyncSession`, on trio. It holds a lease while it is in a transaction."""

    async def __aexit__(self, type_: object, value: object, traceback: object) -> None:
        await self.close()  # noqa: ASYNC102 - raises no Cancelled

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

    S = TypeVarWithDefault("S", bound=AsyncSession, default=AsyncSession)
else:
    S = TypeVar("S", bound=AsyncSession)


class async_sessionmaker(base.async_sessionmaker[S]):
    """SQLAlchemy's `async_sessionmaker`, for sessions on trio."""

    def __init__(
        self,
        bind: base.AsyncEngine | base.AsyncConnection | None = None,
        *,
        class_: type[S] = AsyncSession,  # type: ignore[assignment]
        **options: Any,
    ) -> None:
        if not issubclass(class_, AsyncSession):
            raise TypeError(
                f"class_ must be gpool.sqlalchemy.AsyncSession or a subclass: {class_.__module__}."
                f"{class_.__name__} would need asyncio to close"
            )
        super().__init__(bind, class_=class_, **options)

    @asynccontextmanager
    async def begin(self) -> AsyncIterator[S]:  # type: ignore[override]
        """Make a session for a block, which commits if it ends normally and then closes it."""
        async with self() as session, session.begin():
            yield session
