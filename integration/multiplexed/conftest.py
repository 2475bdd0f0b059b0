import pytest

import gpool

from .helpers import ECHO, GATED, INSERT, PID, warm


@pytest.fixture
def items(admin):
    admin.execute("CREATE TABLE items (id int PRIMARY KEY DEFERRABLE INITIALLY DEFERRED)")


@pytest.fixture
async def single(proxy, admin, items):
    """A pool of one connection, which has prepared the usual statements."""
    async with gpool.open_pool(proxy.dsn, max_conns=1) as pool:
        await warm(pool, ECHO, PID, GATED, INSERT)
        admin.execute("DELETE FROM items")
        yield pool


@pytest.fixture
def gate(admin):
    """Call it to shut the gate. That returns the function that opens it."""

    def shut():
        admin.execute("SELECT pg_advisory_lock(1)")
        return lambda: admin.execute("SELECT pg_advisory_unlock(1)")

    return shut
