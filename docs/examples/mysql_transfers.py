"""Concurrent transfers on MySQL or MariaDB. It needs gpool[mysql], and makes a table `accounts`.

MYSQL_URL=mysql://user:password@localhost/scratch python mysql_transfers.py
"""

import os

import trio

import gpool


async def transfer(pool: gpool.Pool, source: int, target: int, amount: int) -> None:
    async with pool.transaction() as tx:
        # Taking the rows' locks in one order keeps opposite transfers from deadlocking.
        for account, change in sorted([(source, -amount), (target, amount)]):
            await tx.execute(
                "UPDATE accounts SET balance = balance + %s WHERE id = %s", change, account
            )


async def main() -> None:
    async with gpool.open_pool(os.environ["MYSQL_URL"], vendor="mysql", max_conns=5) as pool:
        await pool.execute("CREATE TABLE accounts (id int PRIMARY KEY, balance int)")
        await pool.executemany("INSERT INTO accounts VALUES (%s, %s)", [(1, 500), (2, 500)])
        async with trio.open_nursery() as nursery:
            for _ in range(50):
                nursery.start_soon(transfer, pool, 1, 2, 3)
                nursery.start_soon(transfer, pool, 2, 1, 1)
        print(await pool.fetch("SELECT * FROM accounts"))


if __name__ == "__main__":
    trio.run(main)
