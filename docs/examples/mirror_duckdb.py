"""A live copy in DuckDB. It needs gpool[duckdb], and runs on a temporary server."""

import duckdb
import trio

import gpool
import gpool.mirror
from gpool.testing import temporary_server

STREAM = {"slot_name": "copy", "publication_name": "copy", "create_publication": True}


async def main(dsn: str, duck: duckdb.DuckDBPyConnection) -> None:
    async with gpool.open_pool(dsn) as pool:
        await pool.execute("CREATE TABLE orders (id serial PRIMARY KEY, total numeric(9,2))")
        await pool.execute("INSERT INTO orders (total) SELECT 2.5 FROM generate_series(1, 1000)")
        async with (
            gpool.open_subscriber(dsn, **STREAM, tables=["orders"], schema_changes=True) as source,
            gpool.mirror.open_duckdb(duck) as target,
            trio.open_nursery() as nursery,
        ):
            mirror = await nursery.start(gpool.mirror.run, source, target)
            await pool.execute("ALTER TABLE orders ADD paid bool DEFAULT false")
            await pool.execute("UPDATE orders SET paid = true WHERE id <= 10")
            await mirror.caught_up()

            query = "SELECT sum(total) FROM public.orders WHERE paid"
            [(paid,)] = await trio.to_thread.run_sync(lambda: duck.execute(query).fetchall())
            print(f"paid: {paid}, differences: {await mirror.verify()}")
            nursery.cancel_scope.cancel()


if __name__ == "__main__":
    with temporary_server() as server, duckdb.connect() as duck:
        trio.run(main, server.conninfo, duck)
