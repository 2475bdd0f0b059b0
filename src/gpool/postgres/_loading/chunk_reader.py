"""Reading chunks from the server, and writing watermarks into its log.

A chunk is read in one short transaction, and all of it is taken into memory at once, so a slow
consumer never keeps that transaction open. A process that freezes in the middle of a read would.
A server that is blocked on writing to its client heeds none of its timeouts, so a second
connection runs a *guard* beside each read, which ends the reading session if it stays blocked.
"""

from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass

import trio
from psycopg import errors

from ...cdc import LSN, ServerConfigError
from .._catalog import unlocked
from .._catalog.queries import literal, query
from .._catalog.unlocked import Description
from .._pgoutput.decoder import PREFIX
from .._source.connection import NotPrimaryError, ReplicationConnection, ordinary_link
from .._source.history import History
from .._source.options import Config
from .._wire.link import IDLE, Link, check
from .rows import take_lines
from .snapshot import estimate_in, explaining_errors
from .watermark import Key

CHUNK_BYTES = 8 * 2**20
_PATIENCE = 1.0  # Seconds between the guard's looks, at first.

_SETTINGS = """
SET lock_timeout = '100ms'; SET default_transaction_isolation = 'read committed';
SET enable_seqscan = off; SET enable_bitmapscan = off; SET enable_sort = off; SET jit = off;
SET max_parallel_workers_per_gather = 0; SET plan_cache_mode = force_generic_plan;
"""

_GUARD = """
SET lock_timeout = {milliseconds:d};
DO $$ DECLARE stalled bool := false; stalls bool; BEGIN
  LOOP
    BEGIN
      PERFORM pg_advisory_xact_lock_shared(hashtext('gpool chunk'), {pid:d});
      RETURN;
    EXCEPTION WHEN lock_not_available THEN
      PERFORM pg_stat_clear_snapshot();
      SELECT wait_event_type = 'Client' INTO stalls FROM pg_stat_get_activity({pid:d});
      IF stalled AND stalls THEN PERFORM pg_terminate_backend({pid:d}); RETURN; END IF;
      stalled := stalls;
    END;
  END LOOP;
END $$
"""

_EMIT = """
BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL synchronous_commit = local;
SELECT pg_catalog.pg_logical_emit_message(true, {}, pg_catalog.decode({}, 'hex')); COMMIT
"""

_MAY_EMIT = """
SELECT pg_is_in_recovery(), current_user, oid::regprocedure::text,
  has_function_privilege(oid, 'EXECUTE'),
  (SELECT oid FROM pg_database WHERE datname = current_database())
FROM pg_proc WHERE proname = 'pg_logical_emit_message' AND proargtypes[2] = 'bytea'::regtype
  AND pronamespace = 'pg_catalog'::regnamespace
"""


class ReadBrokeOff(errors.OperationalError):
    """The reading session has ended, perhaps by its guard's doing."""


@dataclass(frozen=True)
class Read:
    lines: list[bytes]
    size: int
    is_complete: bool
    """False if the read was stopped at `CHUNK_BYTES`."""

    @property
    def rows_that_fit(self) -> int:
        """How many rows as wide as these make a chunk, with some room to spare."""
        return max(1, CHUNK_BYTES * 3 // 4 * len(self.lines) // self.size)


async def require_watermarks(control: Link, source: History) -> None:
    [(is_standby, role, function, may_emit, found)] = await query(control, _MAY_EMIT)
    is_elsewhere = found != source.database
    with suppress(errors.InsufficientPrivilege):
        [(system_id,)] = await query(control, "SELECT system_identifier FROM pg_control_system()")
        is_elsewhere |= system_id % 2**64 != source.system_id
    if is_standby or is_elsewhere:
        raise NotPrimaryError(
            "incremental=True writes messages into the log, and only this database's primary "
            "can: point control_conninfo at it"
        )
    if not may_emit:
        raise ServerConfigError(
            f"incremental=True writes messages into the log, which the role {role!r} may not: "
            f"run GRANT EXECUTE ON FUNCTION {function} TO it, in this database"
        )


async def write_watermark(primary: Link, content: bytes) -> int:
    """Return an LSN that is after the message, and not after its commit."""
    script = _EMIT.format(literal(primary, PREFIX), literal(primary, content.hex()))
    *_, emitted, _ = await primary.execute(script.encode())
    return int(LSN((emitted.get_value(0, 0) or b"").decode()))


class Patience:
    """How long a read may stall. It grows after failures, in case the network is merely slow."""

    def __init__(self) -> None:
        self.factor = 1

    @property
    def is_exhausted(self) -> bool:
        return self.factor == 64

    def read_failed(self) -> None:
        self.factor = min(self.factor * 2, 64)

    def read_took(self, seconds: float) -> None:
        if seconds < _PATIENCE * self.factor / 4:
            self.factor = max(self.factor // 2, 1)


@asynccontextmanager
async def open_reader(
    stream: ReplicationConnection, config: Config, patience: Patience
) -> AsyncIterator["ChunkReader"]:
    """Connect to the very server that `stream` reads, and to its primary."""
    async with AsyncExitStack() as stack:
        guard = await stack.enter_async_context(stream.pinned_link())
        link = primary = await stack.enter_async_context(stream.pinned_link())
        if stream.history.is_standby or config.control is not config.source:
            primary = await stack.enter_async_context(ordinary_link(config.control))
            with stream.expecting_answers():  # Only the primary knows a table's open writers.
                await require_watermarks(primary, stream.history)
        # Schema tracking knows better which of those changes call for a new load.
        describing = unlocked.describing(
            link, config.publication, with_membership=not config.schema_changes
        )
        with stream.expecting_answers():
            await query(link, f"{_SETTINGS} PREPARE description(oid) AS {describing}")
        yield ChunkReader(stream, link, guard, primary, patience)


@dataclass(frozen=True)
class ChunkReader:
    """Its reads raise `StartOver` if the table is no longer as it was described."""

    stream: ReplicationConnection
    link: Link
    guard: Link
    primary: Link
    patience: Patience

    async def describe(self, oid: int) -> Description | None:
        with self.stream.expecting_answers():
            return unlocked.description_in(await query(self.link, f"EXECUTE description({oid:d})"))

    async def estimate(self, table: Description) -> int:
        """Return about how many rows there are. This also shows that they may be read."""
        explain = f"EXPLAIN (FORMAT JSON) {self._select(table)}"
        with explaining_errors(), self.stream.expecting_answers():
            [plan] = await self.link.execute(explain.encode())
        return estimate_in(plan)

    async def read_range(self, table: Description, after: Key | None, limit: int) -> Read:
        assert table.key is not None
        select = table.key.range_query(self._select(table), after, limit, self._literal)
        return await self._read(table, select)

    async def read_keys(self, table: Description, keys: Sequence[Key]) -> Read:
        assert table.key is not None
        if not keys:
            await trio.lowlevel.checkpoint()
            return Read([], 0, True)
        select = table.key.lookup_query(self._select(table), keys, self._literal)
        return await self._read(table, select)

    async def roll_back(self) -> None:
        if self.link.pgconn.transaction_status != IDLE:
            with self.stream.expecting_answers():
                await query(self.link, "ROLLBACK")

    def _select(self, table: Description) -> str:
        return f"{table.table.select(table.quoted_name)} WHERE ({table.table.row_filter})"

    def _literal(self, text: str) -> str:
        if not self.stream.raw_encoding:
            return literal(self.link, text)
        # This text is the database's own bytes, which need not be UTF-8.
        escaped = "".join(f"\\x{byte:02x}" for byte in text.encode(errors="surrogateescape"))
        return f"E'{escaped}'"

    async def _read(self, table: Description, select: str) -> Read:
        """Lock the table, and only then take the snapshot for its rows.

        A snapshot from before the lock would see a table that was rewritten meanwhile as empty.
        Reading no rows takes the lock, and unlike `LOCK`, needs only the columns' privileges.
        """
        link, milliseconds = self.link, int(_PATIENCE * self.patience.factor * 1000)
        started, encoding = trio.current_time(), self.stream.raw_encoding or "UTF8"
        begin = f"""
            BEGIN READ ONLY; SET LOCAL idle_in_transaction_session_timeout = {2 * milliseconds};
            {table.table.select(table.quoted_name)} LIMIT 0;
            SELECT pg_advisory_xact_lock(hashtext('gpool chunk'), pg_backend_pid())"""
        guard = _GUARD.format(milliseconds=milliseconds, pid=link.backend_pid)
        try:
            with explaining_errors():
                with self.stream.expecting_answers():
                    if self.guard.busy:
                        check(await self.guard.collect())
                    await query(link, begin)
                self.guard.pgconn.send_query(guard.encode())
                read = await self._copy(f"COPY ({select}) TO STDOUT (ENCODING '{encoding}'); END")
        except errors.LockNotAvailable:
            raise
        except (errors.OperationalError, errors.IdleInTransactionSessionTimeout) as error:
            self.patience.read_failed()
            raise ReadBrokeOff(
                f"the read of a chunk broke off, as it does if the program blocks: {error}"
            ) from error
        self.patience.read_took(trio.current_time() - started)
        return read

    async def _copy(self, script: str) -> Read:
        link, size = self.link, 0
        lines: list[bytes] = []
        with self.stream.expecting_answers(self.patience.factor):
            await link.execute(script.encode())
        while size < CHUNK_BYTES:
            more, status = take_lines(link, CHUNK_BYTES, CHUNK_BYTES - size)
            lines += map(bytes, more)
            size += sum(map(len, more))
            with self.stream.expecting_answers(self.patience.factor):
                if status < 0:
                    check(await link.collect())
                    return Read(lines, size, True)
                if status == 0:
                    await link.read()
        with self.stream.expecting_answers():
            await link.interrupt()
        await self.roll_back()
        return Read(lines, size, False)
