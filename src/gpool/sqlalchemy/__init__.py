"""SQLAlchemy's async Core and ORM on trio, with a gpool pool underneath.

These names stand in for those of `sqlalchemy.ext.asyncio`, whose own need asyncio.
"""

try:
    import greenlet  # type: ignore[import-untyped,unused-ignore]  # noqa: F401
    import sqlalchemy
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f'gpool.sqlalchemy needs {error.name}: install gpool\'s "sqlalchemy" extra, '
        "or pip install 'SQLAlchemy[asyncio]'",
        name=error.name,
    ) from error

if not sqlalchemy.__version__.startswith("2.1."):
    raise ImportError(
        f"gpool.sqlalchemy needs SQLAlchemy 2.1, and this is {sqlalchemy.__version__}: "
        'install gpool\'s "sqlalchemy" extra'
    )

from ._engine import AsyncConnection, AsyncEngine, create_async_engine
from ._session import AsyncSession, async_sessionmaker

__all__ = [
    "AsyncConnection",
    "AsyncEngine",
    "AsyncSession",
    "async_sessionmaker",
    "create_async_engine",
]
