"""A pool over a driver that gpool has never heard of: DuckDB's, from `pip install duckdb`."""

import duckdb
import trio

import gpool


async def main() -> None:
    with duckdb.connect() as database:
        async with gpool.open_pool(
            vendor="dbapi",
            connect=database.cursor,  # DuckDB's way to make another connection to one database.
            interrupt=lambda connection: connection.interrupt(),
        ) as pool:
            await pool.execute("CREATE TABLE words (word text)")
            await pool.executemany("INSERT INTO words VALUES (?)", [("trio",), ("pool",)])
            with trio.move_on_after(0.1) as scope:
                await pool.execute("SELECT sum(hash(range)) FROM range(1000000000000)")
            print("cancelled:", scope.cancelled_caught)
            print(await pool.fetch("SELECT word FROM words"))


if __name__ == "__main__":
    trio.run(main)
