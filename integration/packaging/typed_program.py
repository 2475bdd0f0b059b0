"""A user's program, for type checkers alone. They must flag the marked lines and no others."""

import sqlite3
from dataclasses import dataclass
from pathlib import Path
from typing import Any, assert_type

import trio

import gpool
from gpool import cdc, dbapi, postgres
from gpool.testing import temporary_server


@dataclass
class User:
    id: int
    name: str


async def rename(tx: postgres.Transaction, user_id: int, name: str) -> int:
    return (await tx.execute("UPDATE users SET name = $1 WHERE id = $2", name, user_id)).rowcount


async def set_up(conn: postgres.Connection) -> None:
    await conn.register_type("mood")


async def statements(dsn: str) -> None:
    async with gpool.open_pool(dsn, max_conns=5, after_connect=set_up) as pool:
        assert_type(pool, postgres.Pool)
        assert_type(await pool.fetch("", into=User), list[User])
        assert_type(await pool.fetch("", 1, "a"), list[gpool.Row])
        assert_type(await pool.fetchrow("", 1, into=User), User | None)
        assert_type(await pool.run_transaction(rename, 1, "Ada"), int)
        async with pool.acquire() as conn, conn.transaction(isolation="serializable") as tx:
            assert_type(tx, postgres.Transaction)
            async with tx.query("", into=User) as rows:
                async for user in rows:
                    assert_type(user, User)
        async with pool.notifications("jobs") as notifications:
            assert_type(await anext(notifications), gpool.Notification | gpool.NotificationGap)


async def returns_from_a_block(pool: postgres.Pool) -> list[User]:
    async with pool.transaction() as tx:  # A block that could swallow errors would be flagged.
        return await tx.fetch("", into=User)


async def changes(dsn: str) -> None:
    async with gpool.open_subscriber(dsn, slot_name="s", publication_name="p") as subscriber:
        assert_type(subscriber, postgres.Subscriber)
        async with subscriber.subscribe(manual_ack=True) as stream:
            async for event in stream:
                assert_type(event.after, dict[str, Any] | None)
                assert_type(event.position, cdc.Position)
            async for batch in stream.batches(100):
                assert_type(batch, list[cdc.Event])


async def other_vendors(dsn: str) -> None:
    async with gpool.open_pool(dsn, vendor="other", its_own_option=1) as pool:
        assert_type(pool, gpool.Pool)
        assert_type(await pool.fetch("", into=User), list[User])
    async with gpool.open_engine() as engine:
        assert_type(await engine.open_pool("shop", dsn, max_conns=2), postgres.Pool)
        assert_type(engine.pool("shop"), gpool.Pool)


async def other_databases(url: str, engine: gpool.Engine) -> None:
    async with gpool.open_pool(Path("app.db"), vendor="sqlite", busy_timeout=1) as pool:
        assert_type(pool, dbapi.Pool)
        assert_type(await pool.fetch("", into=User), list[User])
        assert_type((await pool.execute("")).lastrowid, int | None)
    async with gpool.open_pool(url, vendor="mysql", max_conns=2) as pool:
        assert_type(pool, dbapi.Pool)
    async with gpool.open_pool(vendor="dbapi", connect=lambda: sqlite3.connect("")) as pool:
        assert_type(pool, dbapi.Pool)
    assert_type(await engine.open_pool("a", "app.db", vendor="sqlite"), dbapi.Pool)
    assert_type(await engine.open_pool("b", url, vendor="mysql"), dbapi.Pool)
    await pool.copy_from("users", [], [])  # flagged


def blocking_drivers(
    pool: dbapi.Pool, conn: dbapi.Connection, tx: dbapi.Transaction
) -> tuple[gpool.Pool, gpool.Connection, gpool.Transaction]:
    return pool, conn, tx


def pools(x: postgres.Pool) -> tuple[gpool.Pool, gpool.Executor, gpool.BulkCopier, gpool.Batcher]:
    return x, x, x, x


async def clusters(engine: gpool.Engine, dsns: list[str]) -> tuple[gpool.Pool, postgres.Pool]:
    cluster = await engine.open_cluster("shop", dsns, max_lag=1, max_conns=2)
    assert_type(engine.cluster("shop"), postgres.Cluster)
    assert_type(await cluster.replica().multiplexed.fetch("", into=User), list[User])
    await engine.open_cluster("shop", dsns, maxlag=1)  # flagged
    return cluster.primary, cluster.primary


async def by_name(db: gpool.ParamsExecutor, plain: gpool.Executor) -> gpool.Executor:
    assert_type(await db.fetch("", params={"id": 1}, into=User), list[User])
    assert_type(await db.fetchrow("", params={"id": 1}), gpool.Row | None)
    await db.executemany("", [{"id": 1}])
    await plain.execute("", params={"id": 1})  # flagged
    return db


def takers_of_params(
    a: postgres.Pool | postgres.Connection | postgres.Transaction | postgres.Replica,
    b: dbapi.Pool | dbapi.Connection | dbapi.Transaction,
) -> list[gpool.ParamsExecutor]:
    return [a, b]


def connections(
    x: postgres.Connection,
) -> tuple[gpool.Connection, gpool.BulkCopier, gpool.Batcher, gpool.Notifier]:
    return x, x, x, x


def transactions(
    x: postgres.Transaction,
) -> tuple[gpool.Transaction, gpool.BulkCopier, gpool.Batcher]:
    return x, x, x


def statistics(x: gpool.PoolStatistics) -> tuple[gpool.Occupancy, gpool.Acquisition]:
    return x, x


def subscribers(
    x: postgres.Subscriber,
) -> tuple[cdc.Subscriber, cdc.Stream, cdc.TableManager, cdc.ReplicationManager]:
    return x, x, x, x


async def mistakes(dsn: str, pool: postgres.Pool, engine: gpool.Engine) -> gpool.Notifier:
    _ = gpool.open_pool(dsn, max_con=5)  # flagged
    _ = gpool.open_pool(dsn, max_conns="5")  # flagged
    _ = gpool.open_subscriber(dsn, slot="s", publication_name="p")  # flagged
    await engine.open_pool("shop", dsn, max_con=5)  # flagged
    pool.transaction(isolation="serialisable")  # flagged
    await pool.run_transaction(rename, "Ada", 1)  # flagged
    print((await pool.fetch("", into=User))[0].email)  # flagged
    print((await pool.fetchrow("", into=User)).name)  # flagged
    await pool.acquire()  # flagged
    return pool  # flagged


def main() -> None:
    with temporary_server(max_connections=20) as server:
        trio.run(statements, server.conninfo)
