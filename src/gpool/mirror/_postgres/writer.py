"""The PostgreSQL target, and a run's session in it."""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from typing import Any

from psycopg import errors

from ... import open_pool
from ..._util import checks
from ..._util.backoff import Backoff
from ...cdc import SchemaChange
from ...postgres import Connection, Pool
from ...postgres._catalog.queries import quote_stored as quote
from .._changes import Changes
from .._errors import MirrorError
from .._source import Source
from .._table import OWN_SCHEMA, Table
from .._target import Drift, Found, Inheritance, Mismatch, Target, Writer
from .definitions import Definitions
from .enums import Enums
from .rows import Rows
from .sequences import copy_sequences
from .session import CREATE_RECORDS, READ_RECORDS, Session, explaining, quoted
from .shapes import Shape, read_shape
from .takeover import take_over

_OPTIONS = ("before_connect", "connect_timeout", "instruments", "lazy", "settings")
_DEFAULTS = {
    "statement_timeout": 0,
    "lock_timeout": 0,
    "jit": "off",
    # The server should free the lock of a run that has vanished within a minute.
    "tcp_keepalives_idle": 30,
    "tcp_keepalives_interval": 10,
    "tcp_keepalives_count": 3,
}
_PINNED = {
    # Values are read, and compared, in the forms in which the source prints them.
    "DateStyle": "ISO",
    "IntervalStyle": "postgres",
    "TimeZone": "UTC",
    "extra_float_digits": 3,
    "bytea_output": "hex",
    "array_nulls": "on",
    "xmloption": "content",
    "row_security": "off",  # A policy must give an error, and not hide rows.
    "idle_in_transaction_session_timeout": 0,
}
# The slot advances over what has been committed here, so a commit must survive a crash.
_SET_UP = """
SELECT set_config(name, CASE name WHEN 'synchronous_commit' THEN 'local' ELSE '0' END, false)
FROM pg_settings WHERE (name, setting) = ('synchronous_commit', 'off')
  OR name IN ('idle_session_timeout', 'transaction_timeout')
"""
_WHERE = "SELECT extract(epoch FROM pg_postmaster_start_time())::text, current_database()::text"
_MONEY = "SELECT (-1234.5)::numeric::money::text, current_setting('lc_monetary')"
# Foreign keys are triggers too. So is a deferrable unique constraint, which does no harm.
_FIRING = """
WITH tables(oid) AS (
  SELECT part FROM unnest($1::oid[]) root,
    unnest(root || ARRAY(SELECT relid::oid FROM pg_partition_tree(root))) part)
SELECT tgrelid::regclass::text, coalesce(conname, tgname)::text, quote_ident(current_user)
FROM pg_trigger LEFT JOIN pg_constraint c ON c.oid = tgconstraint
WHERE tgrelid IN (TABLE tables) AND tgenabled = 'O' AND coalesce(contype, 't') IN ('f', 't')
UNION ALL SELECT ev_class::regclass::text, rulename::text, quote_ident(current_user)
FROM pg_rewrite WHERE ev_class IN (TABLE tables) AND ev_enabled = 'O' LIMIT 1
"""


def open_target(conninfo: str, options: dict[str, Any]) -> Any:
    checks.reject_unknown(options, _OPTIONS)
    given = options.get("settings", {})
    if isinstance(given, Mapping):
        options = options | {"settings": {**_DEFAULTS, **given, **_PINNED}}
    # A statement that is kept would keep its plan as its table grows, and its types through DDL.
    opening: Any = open_pool(
        conninfo,
        **options,
        max_conns=100,
        statement_cache_capacity=0,
        description_cache_capacity=0,
    )

    @asynccontextmanager
    async def target() -> AsyncIterator[Target]:
        async with opening as pool:
            yield PostgresTarget(pool)

    return target()


class PostgresTarget(Target):
    def __init__(self, pool: Pool) -> None:
        self._pool = pool

    def __repr__(self) -> str:
        return "<gpool.mirror target in PostgreSQL>"

    @asynccontextmanager
    async def writer(self, name: str, source: Source) -> AsyncIterator[Writer]:
        async with self._pool.acquire() as conn:
            try:
                await conn.execute(_SET_UP)
                await _take_turn(conn, name)
                writer = PostgresWriter(Session(self._pool, conn), name, source)
                await writer.begin(await _silence_triggers(conn))
                yield writer
            finally:
                conn.discard()  # This rolls back, and gives up the lock.


async def _take_turn(conn: Connection, name: str) -> None:
    """Poll for the lock, since a statement that waited for it would hold vacuum back meanwhile.

    A killed run keeps the lock until its last COMMIT has ended, one way or the other.
    """
    backoff = Backoff(0.01, 0.5)
    lock = "SELECT pg_try_advisory_lock(hashtextextended('gpool.mirror ' || $1, 0))"
    while not await conn.fetchval(lock, name):
        await backoff.sleep()


async def _silence_triggers(conn: Connection) -> bool:
    """Do as a native subscription does, if the role may. The source has run its own already."""
    try:
        await conn.execute("SET session_replication_role = replica")
    except errors.InsufficientPrivilege:
        return await conn.fetchval("SHOW session_replication_role") == "replica"  # type: ignore[no-any-return]
    return True


class PostgresWriter(Writer):
    def __init__(self, session: Session, name: str, source: Source) -> None:
        self._session = session
        self._source = source
        self._enums = Enums(session, source, name)
        self._definitions = Definitions(session, source, self._enums)
        self._rows = Rows(session, self._enums, self._definitions)
        self._shapes: dict[Table, Shape] = {}
        self._is_source_known: bool | None = None
        self._triggers_fire = False
        self._known_quiet: set[int] = set()  # Tables with no trigger, as of this transaction.

    async def begin(self, triggers_are_silent: bool) -> None:
        self._triggers_fire = not triggers_are_silent
        with explaining(f"keep the mirror's records in the schema {OWN_SCHEMA}"):
            await self._session.ensure_schema(OWN_SCHEMA)
            async with self._session.aside() as tx:
                await tx.execute(CREATE_RECORDS)
            await self._enums.load()

    async def records(self, prefix: str) -> dict[str, str]:
        return {row[0]: row[1] for row in await self._session.fetch(READ_RECORDS, prefix)}

    async def commit(self, records: Mapping[str, str | None]) -> None:
        self._known_quiet.clear()
        with explaining("commit to the copy"):
            await self._session.commit(records)

    async def rollback(self) -> None:
        self._shapes.clear()
        await self._session.rollback()

    async def _shape(self, table: Table) -> Shape:  # noqa: ASYNC910
        """Return a table that is about to be written or read, once it is known to be fit."""
        if (shape := self._shapes.get(table)) is None:
            if (shape := await read_shape(self._session, table)) is None:
                raise Drift(table, "its table is gone")
            shape.check()
            for field in table.fields:
                if field.type.is_enum and (found := shape.columns[field.name].type).is_enum:
                    await self._enums.track(field.type, found)
            if any(column.type.name == "money" for column in shape.columns.values()):
                await self._match_money()
            self._shapes[table] = shape
        if self._triggers_fire and not table.is_staging and shape.oid not in self._known_quiet:
            for where, name, role in await self._session.fetch(_FIRING, [shape.oid]):
                raise MirrorError(
                    f"{where} in the target has {name}, a trigger, foreign key or rule that must "
                    "not act on copied rows. Let the mirror turn it off for its own session, with "
                    f"GRANT SET ON PARAMETER session_replication_role TO {role}. Before "
                    f"PostgreSQL 15: ALTER ROLE {role} SET session_replication_role = replica"
                )
            self._known_quiet.add(shape.oid)
        return shape

    @contextmanager
    def _writing(self, table: Table) -> Iterator[None]:
        with explaining("store a load" if table.is_staging else f"write to {table}"):
            try:
                yield
            except errors.UndefinedTable as error:
                raise Drift(table, "its table is gone") from error

    async def find(self, table: Table) -> Found | None:
        if (shape := await read_shape(self._session, table)) is None:
            return None
        with explaining(f"read {table}"):
            has_rows = bool(await self._session.fetch(f"SELECT FROM {shape.own_rows} LIMIT 1"))
        computed = [name for name, column in shape.columns.items() if column.is_generated]
        return Found(has_rows, shape.is_marked, computed)

    async def create(self, table: Table) -> None:
        self._shapes.pop(table, None)
        with explaining(f"create {table}"):
            await self._definitions.create(table)

    async def check(self, table: Table) -> None:
        self._shapes.pop(table, None)
        with explaining(f"adopt {table}"):
            shape = await self._shape(table)
            if (
                await self._is_source()
                and shape.oid in (await self._source.published()).names.values()
            ):
                raise MirrorError(
                    f"the target is the source's own database, and {table} is published there. "
                    "Choose another database, or another schema with schema_map"
                )

    async def _is_source(self) -> bool:
        if self._is_source_known is None:
            [here], [there] = await self._session.fetch(_WHERE), await self._source.fetch(_WHERE)
            self._is_source_known = tuple(here) == there
        return self._is_source_known

    async def _match_money(self) -> None:
        """Money is printed and read by a setting, and in another form 1,50 could be read as 150."""
        [(sample, setting)] = await self._source.fetch(_MONEY)
        if (await self._session.fetch(_MONEY))[0][0] != sample:
            await self._session.execute("SELECT set_config('lc_monetary', $1, false)", setting)

    async def drop(self, table: Table) -> None:
        self._shapes.pop(table, None)
        with explaining(f"drop {table}, which has left the stream"):
            if not table.is_staging and (shape := await read_shape(self._session, table)):
                await self._definitions.finish_checks(shape)
            await self._session.execute(f"DROP TABLE IF EXISTS {quoted(table)}")

    async def alter(self, old: Table, new: Table, change: SchemaChange) -> bool:
        self._shapes.clear()  # A change to an adopted table reaches those that inherit from it.
        with explaining(f"follow a migration of {old}"):
            if (shape := await read_shape(self._session, old)) is None:
                return False  # Somebody has dropped a staging table.
            return await self._definitions.alter(shape, new, change)

    async def clear(self, table: Table) -> None:
        with self._writing(table):
            # TRUNCATE would refuse a referenced table, and empty it for older snapshots too.
            await self._session.execute(f"DELETE FROM {(await self._shape(table)).own_rows}")

    async def write(self, table: Table, changes: Changes) -> None:
        with self._writing(table):
            await self._rows.write(await self._shape(table), changes)

    async def begin_load(self, table: Table, staging: Table) -> None:
        self._shapes.pop(table, None)
        self._shapes.pop(staging, None)
        with self._writing(table):
            columns = (await self._shape(table)).columns
            parts = ", ".join(f"{quote(name)} {columns[name].spelling}" for name in staging.names)
            await self._session.execute(f"CREATE TABLE {quoted(staging)} ({parts})")

    async def load_rows(self, staging: Table, key: tuple[str, ...], text: bytes) -> None:
        with self._writing(staging):
            await self._rows.load(await self._shape(staging), key, text)

    async def change_over(self, table: Table, staging: Table, key: tuple[str, ...]) -> None:
        self._shapes.pop(table, None)
        with self._writing(table):
            await self._rows.change_over(await self._shape(table), await self._shape(staging), key)

    async def compare(self, table: Table, staging: Table, key: tuple[str, ...]) -> list[Mismatch]:
        with self._writing(table):
            return await self._rows.compare(
                await self._shape(table), await self._shape(staging), key
            )

    async def copy_sequences(self, tables: list[Table]) -> None:
        with explaining("set the sequences"):
            await copy_sequences(self._session.pool, self._source, tables)

    async def refresh_types(self, caught_up: Callable[[], Awaitable[None]]) -> None:
        with explaining("follow the labels of an enum"):
            await self._enums.refresh(caught_up)

    async def inherit(self, name: str) -> Inheritance | None:
        if name != self._source.slot:  # The old program had no schema_map.
            return None
        with explaining("take over the copy that mirror.py made"):
            return await take_over(self._session, self._source)
