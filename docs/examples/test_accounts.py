"""Testing your own code on a real server, with pytest-trio. Run this file with pytest.

In a project, the fixtures belong in conftest.py, and `transfer` in your package.
"""

import uuid
from collections.abc import AsyncIterator, Iterator

import psycopg
import pytest
import trio

import gpool
from gpool.postgres import Pool, Transaction
from gpool.testing import Server, temporary_server

pytestmark = pytest.mark.trio  # Or set `trio_mode = true` in pytest's configuration.

SCHEMA = """
CREATE TABLE accounts (name text PRIMARY KEY, balance int NOT NULL CHECK (balance >= 0));
INSERT INTO accounts VALUES ('ada', 100), ('grace', 100);
"""


async def transfer(tx: Transaction, payer: str, payee: str, amount: int) -> None:
    # Always in the same order, or two opposite transfers would deadlock.
    for name, change in sorted([(payer, -amount), (payee, amount)]):
        await tx.execute("UPDATE accounts SET balance = balance + $1 WHERE name = $2", change, name)


@pytest.fixture(scope="session")
def server() -> Iterator[Server]:
    """Sync, because an async fixture lasts for only one test."""
    with temporary_server() as server:
        yield server


@pytest.fixture
async def pool(server: Server) -> AsyncIterator[Pool]:
    """A pool on a new database, which goes when the server does."""
    name = f"test_{uuid.uuid4().hex}"
    async with gpool.open_pool(server.conninfo) as admin:
        await admin.execute(f"CREATE DATABASE {name}")
    async with gpool.open_pool(f"{server.conninfo} dbname={name}") as pool:
        await pool.execute(SCHEMA)
        yield pool
        assert pool.leases() == [], "the test left a connection out"


async def balances(pool: Pool) -> dict[str, int]:
    return dict(await pool.fetch("SELECT name, balance FROM accounts"))


async def test_an_overdraft_changes_nothing(pool: Pool) -> None:
    with pytest.raises(psycopg.errors.CheckViolation):
        await pool.run_transaction(transfer, "grace", "ada", 101)
    assert await balances(pool) == {"ada": 100, "grace": 100}


async def test_concurrent_transfers_all_count(pool: Pool) -> None:
    async with trio.open_nursery() as nursery:
        for _ in range(20):
            nursery.start_soon(pool.run_transaction, transfer, "ada", "grace", 3)
            nursery.start_soon(pool.run_transaction, transfer, "grace", "ada", 1)
    assert await balances(pool) == {"ada": 60, "grace": 140}


async def test_transfers_go_on_after_a_restart(server: Server, pool: Pool) -> None:
    await trio.to_thread.run_sync(server.stop)
    await trio.to_thread.run_sync(server.start)
    await pool.run_transaction(transfer, "ada", "grace", 5)
    assert await balances(pool) == {"ada": 95, "grace": 105}
