import logging

import pytest
import sqlalchemy.ext.asyncio

from gpool.sqlalchemy import async_sessionmaker, create_async_engine

from ..pool.conftest import slow_commits  # noqa: F401
from .models import SCHEMA


@pytest.fixture
def items(admin):
    admin.execute(SCHEMA)


@pytest.fixture
async def engine(pool, items):
    yield create_async_engine(pool)
    assert not pool.leases()


@pytest.fixture
def sessions(engine):
    return async_sessionmaker(engine)


@pytest.fixture(
    params=[async_sessionmaker, sqlalchemy.ext.asyncio.async_sessionmaker], ids=["ours", "own"]
)
def any_sessions(engine, request):
    """gpool's sessions, and then SQLAlchemy's own."""
    return request.param(engine)


@pytest.fixture(autouse=True)
def _nothing_is_logged(caplog):
    """SQLAlchemy logs a failed clean-up instead of raising it."""
    yield
    assert not [record for record in caplog.get_records("call") if record.levelno >= logging.ERROR]
