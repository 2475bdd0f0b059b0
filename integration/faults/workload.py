"""The bank: each task picks a way to move money or to read, under a random deadline.

A transfer is two entries with one number. A trigger applies each entry to its account
alone, so money is conserved only if gpool keeps every transfer whole.
"""

import traceback
from contextlib import suppress

import psycopg
import trio

import gpool

from .record import ABSENT, COMMITTED, UNKNOWN

ACCOUNTS, OPENING_BALANCE = 300, 1000

SCHEMA = f"""
CREATE TABLE accounts (id int PRIMARY KEY, balance bigint NOT NULL);
INSERT INTO accounts SELECT generate_series(1, {ACCOUNTS}), {OPENING_BALANCE};
-- Nothing here is unique but the id, so a transfer that ran twice would show.
CREATE TABLE entries (id bigserial PRIMARY KEY, transfer bigint, account int, amount int);
CREATE FUNCTION apply() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    UPDATE accounts SET balance = balance + NEW.amount WHERE id = NEW.account;
    RETURN NULL;
END $$;
CREATE TRIGGER apply AFTER INSERT ON entries FOR EACH ROW EXECUTE FUNCTION apply();
CREATE PUBLICATION bank FOR TABLE accounts, entries
"""

COLUMNS = ["transfer", "account", "amount"]
INSERT = "INSERT INTO entries (transfer, account, amount) VALUES ($1, $2, $3)"
NO_CONNECTION = gpool.ConnectError, gpool.PoolTimeoutError, gpool.TooManyWaitersError


def is_documented(error):
    """Whether the faults explain an error. A stray cancel, 57014, is what they must not cause."""
    if isinstance(error, (*NO_CONNECTION, gpool.CommitUnknownError)):
        return True
    if not isinstance(error, psycopg.Error):
        return False
    if error.sqlstate is None:
        return type(error) is psycopg.OperationalError  # The link was lost.
    return error.sqlstate in ("57P01", "57P02", "40001", "40P01", "0A000")


class Teller:
    def __init__(self, engine, rng, record):
        self.engine, self.rng, self.record = engine, rng, record
        self.undecided = {}  # Transfers of this operation, and whether they should survive it.

    async def run(self, stopping):
        rng, record = self.rng, self.record
        while not stopping.is_set():
            await trio.sleep(rng.uniform(0, 1.5))
            operation, pool = rng.choice(OPERATIONS), self.engine.pool(rng.choice(POOLS))
            patience = rng.choice([5, 10 ** rng.uniform(-3.5, -1)])
            outcome, ending, cause = ABSENT, "cancelled", ""
            try:
                with trio.move_on_after(patience):
                    await operation(self, pool)
                    outcome, ending = COMMITTED, "returned"
            except gpool.CommitUnknownError:
                outcome = ending = UNKNOWN
            except Exception as error:
                ending, cause = "raised", f" {type(error).__name__}"
                if not is_documented(error):
                    record.violation(f"{operation.__name__} raised\n{traceback.format_exc()}")
            if outcome == ABSENT and operation is Teller.multiplexed_transfer:
                outcome = UNKNOWN  # It may run on, but only whole and only once.
            record.operations[ending] += 1
            story = f"{operation.__name__} {ending}{cause}"
            for number, survives in self.undecided.items():
                record.transfer(number, outcome if survives else ABSENT, story)
            self.undecided.clear()

    def new_transfer(self, survives=True):
        number, amount = self.record.new_number(), self.rng.randint(1, 100)
        self.undecided[number] = survives
        payer, payee = self.rng.sample(range(1, ACCOUNTS + 1), 2)
        return [(number, payer, -amount), (number, payee, amount)]

    async def write(self, executor, entries):
        for entry in entries:
            await executor.execute(INSERT, *entry)
            if self.rng.random() < 0.2:
                await executor.execute("SELECT pg_sleep($1)", self.rng.uniform(0, 0.01))

    async def transaction(self, pool):
        async with pool.transaction() as tx:
            await self.write(tx, self.new_transfer())

    async def rolled_back(self, pool):
        with suppress(LookupError):
            async with pool.transaction() as tx:
                await self.write(tx, self.new_transfer(survives=False))
                raise LookupError

    async def left_open(self, pool):
        async with pool.acquire() as conn:
            await conn.execute("BEGIN")
            await self.write(conn, self.new_transfer(survives=False))

    async def savepoint(self, pool):
        debit, credit = self.new_transfer()
        inner = self.new_transfer(survives=False)
        async with pool.transaction() as tx:
            await self.write(tx, [debit])
            # A cancellation before the savepoint begins is harmless; inside, it undoes only that.
            with trio.move_on_after(self.rng.uniform(0, 0.01)):
                async with tx.transaction() as nested:
                    await self.write(nested, inner)
                self.undecided[inner[0][0]] = True
            await self.write(tx, [credit])

    async def retried(self, pool):
        async def move(tx, entries):
            # To a snapshot taken before ALTER TABLE rewrites it, a table is empty.
            await tx.execute("LOCK accounts IN ACCESS SHARE MODE")
            account = await tx.fetchrow("SELECT * FROM accounts WHERE id = $1", entries[0][1])
            assert account["id"] == entries[0][1], "another's row"
            await self.write(tx, entries)

        await pool.run_transaction(move, self.new_transfer(), isolation="serializable")

    async def batch(self, pool):
        batch, (debit, credit) = gpool.Batch(), self.new_transfer()
        batch.queue(INSERT, *debit).queue("SELECT $1, pg_sleep(0.002)", debit[0])
        results = await pool.send_batch(batch.queue(INSERT, *credit))
        assert results[1].rows[0][0] == debit[0], "another's result"

    async def many(self, pool):
        await pool.executemany(INSERT, self.new_transfer() + self.new_transfer())

    async def copy(self, pool):
        async def slowly(entries):
            for entry in entries:
                yield entry
                await trio.sleep(self.rng.uniform(0, 0.002))

        await pool.copy_from("entries", COLUMNS, slowly(self.new_transfer()))

    async def abandoned_query(self, pool):
        token = self.record.new_number()
        async with pool.query("SELECT $1, generate_series(1, 100000)", token) as rows:
            for position in range(1, self.rng.randrange(150)):
                assert await anext(rows) == (token, position), "another's rows"

    async def abandoned_cursor(self, pool):
        debit, credit = self.new_transfer()
        async with pool.transaction() as tx:
            async with tx.query("SELECT $1, generate_series(1, 2000)", debit[0]) as rows:
                await self.write(tx, [debit])
                assert await anext(rows) == (debit[0], 1), "another's rows"
            await self.write(tx, [credit])

    async def echo(self, pool):
        token, pause = self.record.new_number(), self.rng.uniform(0, 0.02)
        sql = "SELECT $1, pg_current_xact_id_if_assigned(), pg_sleep($2)"
        echoed, xid, _ = await pool.fetchrow(sql, token, pause)
        assert echoed == token, "another's result"
        assert xid is None, "inside another's transaction"

    async def multiplexed_transfer(self, pool):
        debit, credit = self.new_transfer()
        sql = f"{INSERT}, ($4, $5, $6) RETURNING transfer"
        assert await pool.multiplexed.fetchval(sql, *debit, *credit) == debit[0], "another's result"

    async def multiplexed_echoes(self, pool):
        """Several at once, so that they share a connection, each under a deadline of its own."""
        errors = []

        async def echo(token, pause, patience):
            sql = "SELECT $1::bigint, pg_current_xact_id_if_assigned(), pg_sleep($2)"
            try:
                with trio.move_on_after(patience):
                    row = await pool.multiplexed.fetchrow(sql, token, pause)
                    assert row[:2] == (token, None), "another's result or transaction"
            except Exception as error:
                if not is_documented(error):
                    self.record.violation(f"a multiplexed echo raised\n{traceback.format_exc()}")
                errors.append(error)

        async with trio.open_nursery() as nursery:
            for _ in range(8):
                pause, patience = self.rng.choice([0.0, 0.0, 0.004]), self.rng.choice([5, 0.003])
                nursery.start_soon(echo, self.record.new_number(), pause, patience)
        if errors:
            raise errors[0]

    async def audit(self, pool):
        accounts = await pool.fetch("SELECT * FROM accounts")
        total = sum(account["balance"] for account in accounts)
        assert total == ACCOUNTS * OPENING_BALANCE, f"the accounts hold {total}"


POOLS = ["direct", "proxied"]
OPERATIONS = [
    *[Teller.transaction, Teller.rolled_back, Teller.left_open, Teller.savepoint, Teller.retried],
    *[Teller.batch, Teller.many, Teller.copy, Teller.abandoned_query, Teller.abandoned_cursor],
    *[Teller.echo, Teller.echo, Teller.audit],
    *[Teller.multiplexed_transfer, Teller.multiplexed_echoes],
]


async def count_aloud(pool, record, task_status):
    """Notify 1, 2, 3... and listen: a number may be skipped only across a reported gap."""

    async def speak():
        number = 1
        while True:
            with suppress(gpool.Error, psycopg.OperationalError):  # Then it is sent again.
                await pool.execute("SELECT pg_notify('count', $1)", str(number))
                number += 1
            await trio.sleep(0.05)

    async with pool.notifications("count") as notifications, trio.open_nursery() as nursery:
        nursery.start_soon(speak)
        task_status.started()
        highest, excused = 0, False
        async for notification in notifications:
            if isinstance(notification, gpool.NotificationGap):
                excused = True
            elif (number := int(notification.payload)) > highest:
                record.expect(excused or number == highest + 1, f"notification {number - 1} lost")
                record.operations["notified"] += 1
                highest, excused = number, False
