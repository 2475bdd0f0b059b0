"""The source: a primary, and from PostgreSQL 17 a standby that can take over with its slots.

Clients find the primary as they would by a name that is moved: the proxy is pointed at it,
and the direct pool asks in `before_connect`.
"""

from contextlib import ExitStack

import trio
from psycopg.conninfo import conninfo_to_dict

from gpool.testing import temporary_server

from ..support.servers import run_sql

SETTINGS = {
    "fsync": "on",
    "synchronous_commit": "on",
    "wal_sender_timeout": "2s",
    "deadlock_timeout": "50ms",
    # A frozen link leaves its sender behind for a while, and a load's temporary slot too.
    "max_wal_senders": 30,
    "max_replication_slots": 30,
    "log_min_messages": "fatal",
}
COPY_SLOTS = ("copier", "duck_copier")
SLOTS = ("mirror", "acker", *COPY_SLOTS)
_STANDBY = {"primary_slot_name": "standby", "sync_replication_slots": "on"}
_RECENT = "SELECT id, transfer FROM entries WHERE id > %s"


async def in_thread(fn, *args):
    return await trio.to_thread.run_sync(fn, *args)


class Site:
    def __init__(self, lost_path):
        self._blocks = {}  # Not one stack, since a long run must free each old primary's files.
        self._lost_path = lost_path
        self.standby = None
        lost_path.touch()

    def __enter__(self):
        self.primary = self._enter(temporary_server(**SETTINGS))
        [(version,)] = run_sql(self.conninfo, "SHOW server_version_num")
        self.can_fail_over = int(version) >= 170000
        return self

    def __exit__(self, *_):
        for server in reversed(list(self._blocks)):
            self._remove(server)

    def _enter(self, block):
        stack = ExitStack()
        server = stack.enter_context(block)
        self._blocks[server] = stack
        return server

    def _remove(self, server):
        self._blocks.pop(server).close()

    @property
    def conninfo(self):
        return self.primary.conninfo

    async def sql(self, sql, *args):
        return await in_thread(run_sql, self.conninfo, sql, *args)

    async def find_primary(self, params):
        params["port"] = conninfo_to_dict(self.conninfo)["port"]

    async def add_standby(self):
        """Start a standby, and wait until the consumers' slots would survive its promotion."""
        self.standby = await in_thread(self._enter, self.primary.standby(**_STANDBY))
        await self._hold_streams_back_for("standby")
        synced = "SELECT FROM pg_replication_slots WHERE synced AND NOT temporary"
        while len(await in_thread(run_sql, self.standby.conninfo, synced)) < len(SLOTS):
            await self.sql("SELECT pg_log_standby_snapshot()")  # A slot moves on only at these.
            await trio.sleep(0.1)

    async def _hold_streams_back_for(self, slot):
        await self.sql(f"ALTER SYSTEM SET synchronized_standby_slots = '{slot}'")
        await self.sql("SELECT pg_reload_conf()")

    async def stop_cleanly(self):
        """Stop the primary, which first sends the standby all that it has."""
        streaming = """
            SELECT FROM pg_replication_slots JOIN pg_stat_replication ON pid = active_pid
            WHERE slot_name = 'standby' AND state = 'streaming'"""
        while not await self.sql(streaming):
            await trio.sleep(0.05)
        await in_thread(self.primary.stop, "fast")

    async def crash_ahead_of_standby(self, seconds, mirror_ahead):
        """Let the callers, and perhaps the mirror, run ahead of the standby. Then crash."""
        if mirror_ahead:
            await self._hold_streams_back_for("")
        await in_thread(self.standby.stop)
        await trio.sleep(seconds)
        if mirror_ahead:
            [(end,)] = await self.sql("SELECT pg_logical_emit_message(true, '', '')::text")
            passed = """SELECT FROM pg_replication_slots
                WHERE slot_name = 'mirror' AND confirmed_flush_lsn >= %s::pg_lsn"""
            while not await self.sql(passed, end):
                await trio.sleep(0.05)
        await in_thread(self.primary.stop, "immediate")
        await in_thread(self.standby.start)

    async def promote(self):
        """Promote the standby, and note its latest entries before any client adds to them."""
        await in_thread(self.standby.promote)
        new = self.standby.conninfo
        # The new log now runs past the old, so a position from the old one looks plausible.
        await in_thread(run_sql, new, "SELECT pg_switch_wal()")
        [(floor,)] = await in_thread(run_sql, new, "SELECT max(id) - 5000 FROM entries")
        kept = await in_thread(run_sql, new, _RECENT, floor)
        self._old = self.primary, floor, set(kept)
        self.primary, self.standby = self.standby, None

    async def write_off(self):
        """Once no client can reach the old primary, record what only it has, and remove it."""
        old, floor, kept = self._old
        await in_thread(old.start)
        lost = set(await in_thread(run_sql, old.conninfo, _RECENT, floor)) - kept
        await in_thread(self._remove, old)
        with self._lost_path.open("a") as file:
            file.writelines(f"{id}\t{transfer}\n" for id, transfer in lost)
        return len(lost)
