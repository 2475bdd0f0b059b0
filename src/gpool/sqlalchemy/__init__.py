"""SQLAlchemy's async Core and ORM on trio, with a gpool pool underneath.

Make the engine with `create_async_engine`. Sessions may come from here or from SQLAlchemy itself.
"""

import re

try:
    import greenlet  # type: ignore[import-untyped,unused-ignore]  # noqa: F401
    import sqlalchemy
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f'gpool.sqlalchemy needs {error.name}: install gpool\'s "sqlalchemy" extra, '
        "or pip install 'SQLAlchemy[asyncio]'",
        name=error.name,
    ) from error

# Before this release, SQLAlchemy has the garbage collector roll back a forgotten connection.
if [int(part) for part in re.findall(r"\d+", sqlalchemy.__version__)] < [2, 0, 2]:
    raise ImportError(
        f"gpool.sqlalchemy needs SQLAlchemy 2.0.2 or later, and this is {sqlalchemy.__version__}: "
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
