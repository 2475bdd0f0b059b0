"""A tour of gpool: many tasks write through a small pool while a subscriber follows them.

The consumer stops in the middle of a transaction, resumes from its checkpoint, and must end
with an exact copy of the table. Then a mirror copies the orders to another database, follows a
migration and verifies itself. This uses the server that DATABASE_URL names, which needs
wal_level=logical and a superuser, or else a temporary one. It leaves nothing behind on either.
"""

import os
import secrets
import sys
from contextlib import ExitStack
from dataclasses import astuple, dataclass, field

import trio
from psycopg.conninfo import make_conninfo

import gpool
import gpool.mirror
from gpool.cdc import Event, Op
from gpool.postgres import Pool, Subscriber
from gpool.testing import temporary_server

CUSTOMERS = 300
CHECKOUTS_EACH = 5
CHANGES_PER_CHECKOUT = 4
CHANGES = CUSTOMERS * CHECKOUTS_EACH * CHANGES_PER_CHECKOUT

# Names the schema, the publication and the slot. Random, so that nothing of yours is touched.
NAME = f"gpool_tour_{secrets.token_hex(4)}"
# The mirror has databases of its own, since following migrations takes event triggers.
SOURCE, TARGET = f"{NAME}_source", f"{NAME}_target"


@dataclass(frozen=True)
class Order:
    id: int
    customer: int
    status: str


@dataclass
class Copy:
    """The orders as the consumer knows them, and the checkpoint that they reflect."""

    orders: dict[int, Order] = field(default_factory=dict)
    changes: int = 0
    checkpoint: str | None = None

    def apply(self, event: Event) -> None:
        if event.op is Op.DELETE and event.key:
            del self.orders[event.key["id"]]
        elif event.after:
            self.orders[event.after["id"]] = Order(**event.after)
        self.changes += 1
        self.checkpoint = event.checkpoint


async def shop(pool: Pool, customer: int) -> None:
    add = "INSERT INTO orders (customer) VALUES ($1) RETURNING id"
    for _ in range(CHECKOUTS_EACH):
        async with pool.transaction() as tx:
            kept, dropped = await tx.fetchval(add, customer), await tx.fetchval(add, customer)
            await tx.execute("UPDATE orders SET status = $1 WHERE id = $2", "paid", kept)
            await tx.execute("DELETE FROM orders WHERE id = $1", dropped)


async def write(pool: Pool) -> None:
    before = pool.statistics()
    async with trio.open_nursery() as nursery:
        for customer in range(CUSTOMERS):
            nursery.start_soon(shop, pool, customer)
    after = pool.statistics()
    # Changes arrive in commit order, so this one tells the consumer that it has seen all.
    await pool.execute("INSERT INTO closings DEFAULT VALUES")

    rates = after.since(before)
    print(
        f"{CUSTOMERS} tasks committed {after.acquire_count - before.acquire_count:,} transactions "
        f"({rates.acquires_per_second:,.0f}/s) over {after.total_connections} connections.\n"
        f"  On average {rates.mean_busy_connections:.1f} were busy; {rates.waited_fraction:.0%} "
        f"of acquires waited, and the mean wait was {rates.mean_wait * 1000:.0f} ms."
    )


async def follow(subscriber: Subscriber, copy: Copy) -> None:
    started = trio.current_time()
    async with subscriber.subscribe() as stream:
        async for event in stream:
            copy.apply(event)
            if copy.changes >= CHANGES // 3 and not event.ends_transaction:
                break
    print(f"The consumer stopped inside a transaction, after {copy.changes:,} changes.")

    print("  It resumes from its checkpoint.")
    async with subscriber.subscribe(after=copy.checkpoint) as stream:
        async for event in stream:
            if event.table == "closings":
                break
            copy.apply(event)
    rate = copy.changes / (trio.current_time() - started)
    print(f"The consumer received {copy.changes:,} of {CHANGES:,} changes ({rate:,.0f}/s).")


async def tour(dsn: str) -> bool:
    async with gpool.open_pool(dsn, max_conns=10, settings={"search_path": NAME}) as pool:
        await pool.execute(f"""
            CREATE SCHEMA {NAME};
            CREATE TABLE orders (id serial PRIMARY KEY, customer int, status text DEFAULT 'new');
            CREATE TABLE closings (id serial PRIMARY KEY);
        """)
        copy = Copy()
        async with gpool.open_subscriber(
            dsn,
            slot_name=NAME,
            publication_name=NAME,
            tables=[(NAME, "orders"), (NAME, "closings")],
            create_publication=True,
            typed=True,
        ) as subscriber:
            await subscriber.create_slot(NAME)  # From here on the server keeps every change.
            async with trio.open_nursery() as nursery:
                nursery.start_soon(write, pool)
                nursery.start_soon(follow, subscriber, copy)
        orders = await pool.fetch("SELECT * FROM orders", into=Order)

    if copy.changes != CHANGES or copy.orders != {order.id: order for order in orders}:
        print("FAILED: the consumer's copy differs from the table.", file=sys.stderr)
        return False
    print(f"Its copy equals the table: {len(orders):,} orders, no change lost or repeated.")
    return await mirror_through_a_migration(dsn, orders)


async def mirror_through_a_migration(dsn: str, orders: list[Order]) -> bool:
    async with gpool.open_pool(dsn) as pool:
        for database in (SOURCE, TARGET):
            await pool.execute(f"CREATE DATABASE {database}")
    source_dsn, target_dsn = (make_conninfo(dsn, dbname=name) for name in (SOURCE, TARGET))
    async with gpool.open_pool(source_dsn) as source, gpool.open_pool(target_dsn) as reader:
        await source.execute("CREATE TABLE orders (id int PRIMARY KEY, customer int, status text)")
        await source.copy_from("orders", ["id", "customer", "status"], map(astuple, orders))
        async with (
            gpool.open_subscriber(
                source_dsn,
                slot_name=SOURCE,
                publication_name=SOURCE,
                tables=["orders"],
                create_publication=True,
                schema_changes=True,
            ) as subscriber,
            gpool.mirror.open_postgres(target_dsn) as target,
            trio.open_nursery() as nursery,
        ):
            mirror = await nursery.start(gpool.mirror.run, subscriber, target)
            await mirror.caught_up()
            print(
                f"A mirror loaded {mirror.statistics().loaded_rows:,} orders into another database."
            )
            await source.execute("""
                ALTER TABLE orders RENAME status TO stage;
                ALTER TABLE orders ADD total numeric DEFAULT 9.99;
                UPDATE orders SET stage = 'shipped' WHERE customer % 2 = 0
            """)
            await mirror.caught_up()
            total = await reader.fetchval("SELECT sum(total) FROM orders WHERE stage = 'shipped'")
            print(f"  It followed a migration: the copy has shipped orders worth {total:,}.")
            differences = await mirror.verify()
            nursery.cancel_scope.cancel()
    if differences:
        print(f"FAILED: the mirror differs from its source: {differences}", file=sys.stderr)
        return False
    print("  It verified itself against its source, and found no difference.")
    return True


async def clean_up(dsn: str) -> None:
    async with gpool.open_subscriber(dsn, slot_name=NAME, publication_name=NAME) as subscriber:
        await subscriber.drop_slot(NAME)  # A forgotten slot would fill the server's disk.
        await subscriber.drop_publication(NAME)
    async with gpool.open_pool(dsn) as pool:
        await pool.execute(f"DROP SCHEMA IF EXISTS {NAME} CASCADE")
        for database in (SOURCE, TARGET):  # A database takes its slots with it.
            await pool.execute(f"DROP DATABASE IF EXISTS {database} WITH (FORCE)")


def main() -> int:
    with ExitStack() as stack:
        dsn = os.environ.get("DATABASE_URL") or stack.enter_context(temporary_server()).conninfo
        try:
            return 0 if trio.run(tour, dsn) else 1
        finally:
            trio.run(clean_up, dsn)  # A run of its own, which the first one's Ctrl-C cannot cancel.


if __name__ == "__main__":
    try:
        sys.exit(main())
    except* KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
    sys.exit(130)
