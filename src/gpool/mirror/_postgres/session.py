"""The connections of one run: one for its transaction, and others for what must commit at once."""

import uuid
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager

import psycopg

from ... import Result, Row
from ...postgres import Connection, Pool, Transaction
from ...postgres._catalog.queries import quote_stored as quote
from .._errors import MirrorError
from .._table import OWN_SCHEMA, Table
from .._waiting import is_passing

RECORDS = f"{OWN_SCHEMA}.records"
CREATE_RECORDS = f"""
CREATE TABLE IF NOT EXISTS {RECORDS} (key text COLLATE "C" PRIMARY KEY, value text NOT NULL)
"""
# Keys are ASCII, so those with a prefix are a range of the index.
READ_RECORDS = f"SELECT key, value FROM {RECORDS} WHERE key >= $1 AND key < $1 || chr(127)"
STORE = f"""
WITH given AS (SELECT * FROM unnest($1::text[], $2::text[]) given(key, value)),
gone AS (DELETE FROM {RECORDS} WHERE key IN (SELECT key FROM given WHERE value IS NULL))
INSERT INTO {RECORDS} SELECT * FROM given WHERE value IS NOT NULL
ON CONFLICT (key) DO UPDATE SET value = excluded.value WHERE records.value <> excluded.value
"""
# A changed row is looked up in an index. Left to itself, the planner would often scan the table for
# each set: it cannot count the rows that it is given, and a new table has no statistics.
_JOINS = "SET LOCAL enable_hashjoin = {0}; SET LOCAL enable_mergejoin = {0}"
_BEGIN = (
    f"BEGIN ISOLATION LEVEL READ COMMITTED; SET CONSTRAINTS ALL DEFERRED; {_JOINS.format('off')}"
)
_TAKE_TURNS = "SELECT pg_advisory_xact_lock(hashtext('gpool.mirror'), 0)"


class Session:
    def __init__(self, pool: Pool, conn: Connection) -> None:
        self.pool = pool
        self._conn = conn
        self._is_open = False

    async def _begin(self) -> Connection:  # noqa: ASYNC910
        if not self._is_open:
            await self._conn.execute(_BEGIN)
            self._is_open = True
        return self._conn

    async def execute(self, sql: str, *args: object) -> Result:
        return await (await self._begin()).execute(sql, *args)

    async def fetch(self, sql: str, *args: object) -> list[Row]:
        return await (await self._begin()).fetch(sql, *args)

    async def copy_in(self, sql: str, text: bytes) -> None:
        await (await self._begin()).copy_in(sql, [text])

    @asynccontextmanager
    async def savepoint(self) -> AsyncIterator[None]:
        """Undo the block if the server refuses one of its statements."""
        await self.execute("SAVEPOINT attempt")
        try:
            yield
        except psycopg.Error as error:
            if not is_passing(error):
                await self.execute("ROLLBACK TO attempt; RELEASE attempt")  # noqa: ASYNC120
            raise
        await self.execute("RELEASE attempt")

    @asynccontextmanager
    async def scanning(self) -> AsyncIterator[None]:
        """Allow every kind of join, for statements that no index serves."""
        await self.execute(_JOINS.format("on"))
        yield
        await self.execute(_JOINS.format("off"))

    async def commit(self, records: Mapping[str, str | None]) -> None:
        await self.execute(STORE, list(records), list(records.values()))
        self._is_open = False
        await self._conn.execute("COMMIT")

    async def rollback(self) -> None:
        if self._is_open:
            self._is_open = False
            await self._conn.execute("ROLLBACK")

    @asynccontextmanager
    async def aside(self) -> AsyncIterator[Transaction]:
        """Yield a transaction of its own, for objects that the mirrors of a target share."""
        async with self.pool.transaction(isolation="read committed") as tx:
            await tx.execute(_TAKE_TURNS)
            yield tx

    async def ensure_schema(self, name: str) -> None:
        # `IF NOT EXISTS` alone would need the right to create one even when it is there.
        if not await self.pool.fetch("SELECT FROM pg_namespace WHERE nspname = $1", name):
            async with self.aside() as tx:
                await tx.execute(f"CREATE SCHEMA IF NOT EXISTS {quote(name)}")
        await self.hear_of_ddl()

    async def hear_of_ddl(self) -> None:  # noqa: ASYNC910
        """Let the transaction see what has been created aside, which it may remember as missing.

        It hears of others' DDL only when it takes a new lock, so this locks an unused catalog.
        """
        if self._is_open:
            await self._conn.execute("SELECT pg_relation_size('pg_catalog.pg_ts_parser')")


def quoted(table: Table) -> str:
    return f"{quote(table.schema)}.{quote(table.name)}"


def listed(names: tuple[str, ...] | list[str], prefix: str = "") -> str:
    return ", ".join(prefix + quote(name) for name in names)


def literal(text: str) -> str:
    """Quote a value for DDL, which takes no parameters."""
    return "E'" + text.replace("\\", "\\\\").replace("'", "''") + "'"


def own_name(what: str) -> str:
    """Name an object so that it clashes with none, in whichever schema its table ends up."""
    return f"gpool_{what}_{uuid.uuid4().hex[:16]}"


@contextmanager
def explaining(what: str) -> Iterator[None]:
    """Turn the target's refusal of `what` into an error with a remedy."""
    try:
        yield
    except psycopg.Error as error:
        if is_passing(error):
            raise
        told = [error.diag.message_primary or str(error), error.diag.message_detail]
        told += getattr(error, "__notes__", [])
        remedy = "Change or drop the object in the target that is in the way"
        if isinstance(error, psycopg.errors.InsufficientPrivilege):
            remedy = (
                "Let the mirror's role own its tables (ALTER TABLE ... OWNER TO), and GRANT it "
                "CREATE on their schemas and on the database"
            )
        cause = ": ".join(each.rstrip(".") for each in told if each)
        raise MirrorError(f"cannot {what}: {cause}. {remedy}, and run the mirror again") from error
    except UnicodeEncodeError as error:
        raise MirrorError(
            f"cannot {what}: a value has bytes that are no text in the source's encoding. Correct "
            "that row at the source, and then use gpool.mirror.start_over"
        ) from error
