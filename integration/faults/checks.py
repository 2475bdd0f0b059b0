"""The verdict. It comes from psycopg and the servers, which share no code with gpool."""

import os
from contextlib import suppress
from pathlib import Path

import psycopg
import trio

from ..support.servers import run_sql
from .copies import judge_copies
from .nemesis import CAP
from .site import SLOTS, in_thread
from .workload import ACCOUNTS, OPENING_BALANCE

# An entry is named with its transfer, since ids are given out again after a lossy failover.
_FILES = {
    "outcomes": "transfer bigint, outcome text, story text",
    "acked": "id bigint, transfer bigint",
    "lost": "id bigint, transfer bigint",
}
_EVER_COMMITTED = "(SELECT id, transfer FROM entries UNION ALL TABLE lost) AS committed"
# Each finds the rows that should not be.
_SOURCE_CHECKS = {
    "money was made or lost": f"""
        SELECT sum(balance) FROM accounts HAVING sum(balance) <> {ACCOUNTS * OPENING_BALANCE}""",
    "transfers whose entries belie their outcome": f"""
        SELECT transfer, outcome, story, found FROM outcomes
        FULL JOIN (SELECT transfer, count(*) AS found FROM {_EVER_COMMITTED} GROUP BY 1) e
            USING (transfer)
        WHERE (outcome, coalesce(found, 0)) IN
            (('committed', 2), ('absent', 0), ('unknown', 0), ('unknown', 2)) IS NOT TRUE""",
    "entries that the acker missed": "SELECT id, transfer FROM entries EXCEPT TABLE acked",
    "entries that the acker made up": f"TABLE acked EXCEPT SELECT * FROM {_EVER_COMMITTED}",
}
_CHECKSUMS = {
    "accounts": "SELECT id, balance::bigint FROM accounts ORDER BY id",
    "entries": """
        SELECT count(*), sum(hashtextextended(concat_ws(' ', id, transfer, account, amount), 0))
        FROM entries""",
}
_PUBLISHED = "SELECT relid::regclass::text FROM pg_get_publication_tables('moving')"
_COPIED = """
SELECT oid::regclass::text FROM pg_class
WHERE relkind = 'r' AND relnamespace::regnamespace::text ~ '^(whole|listed|hidden)'"""
_COLUMNS = """
SELECT attname, format_type(atttypid, atttypmod), EXISTS (
    SELECT FROM pg_index WHERE indrelid = attrelid AND indisprimary AND attnum = ANY (indkey))
FROM pg_attribute WHERE attrelid = %s::regclass AND attnum > 0 AND NOT attisdropped ORDER BY attname
"""


def check_data(source, sink, folder, record):
    with psycopg.connect(source, application_name="admin") as conn:
        conn.execute("SET work_mem = '256MB'; SET temp_buffers = '256MB'")
        for table, columns in _FILES.items():
            conn.execute(f"CREATE TEMP TABLE {table} ({columns})")
            with conn.cursor().copy(f"COPY {table} FROM STDIN") as copy:
                copy.write((folder / table).read_bytes())
            conn.execute(f"ANALYZE {table}")
        for what, sql in _SOURCE_CHECKS.items():
            rows = conn.execute(sql).fetchall()
            record.expect(not rows, f"{what}: {len(rows)}, such as {rows[:3]}")
    for table, sql in _CHECKSUMS.items():
        record.expect(run_sql(source, sql) == run_sql(sink, sql), f"the mirror's {table} differ")
    record.expect(record.operations["returned"], "no operation succeeded")
    record.expect(record.migrations["tables compared"], "no migrated table was compared")


async def compare_mirror(site, sink, record):
    """Compare the entries made so far, while more are being made."""

    def read_source():
        with psycopg.connect(site.conninfo, application_name="admin") as conn:
            # With no writer under way, every later entry has a higher id. This waits in many
            # short tries, since a long wait would hold up every writer behind it.
            conn.execute("SET lock_timeout = '40ms'; LOCK entries IN SHARE MODE")
            return conn.execute("SELECT coalesce(max(id), 0) FROM entries").fetchone()[0]

    last = None
    while last is None:
        with suppress(psycopg.errors.LockNotAvailable):
            last = await in_thread(read_source)
    await wait_for_consumers(site, record, 60)
    sql = f"{_CHECKSUMS['entries']} WHERE id <= {last}"
    same = await site.sql(sql) == await in_thread(run_sql, sink, sql)
    record.expect(same, f"the mirror's entries differ, up to {last}")


async def compare_copies(site, sink, folder, record):
    """Compare the migrated tables. This is done often, since any later load would heal one."""
    if await judge_copies(site, folder, record):
        wanted = await in_thread(_read_tables, site.conninfo, _PUBLISHED)
        found = await in_thread(_read_tables, sink, _COPIED)
        for name in sorted({*wanted, *found}):
            source, copy = wanted.get(name), found.get(name)
            record.expect(source == copy, f"{name} is {source}, and its copy is {copy}")
        record.migrations["tables compared"] += len(wanted)


def _read_tables(conninfo, which):
    """Return each table's columns, row count and checksum, whatever the columns' order."""
    with psycopg.connect(conninfo, application_name="admin") as conn:
        checksum = "SELECT count(*), sum(hashtextextended(to_jsonb(t)::text, 0)) FROM {} t"
        return {
            name: (
                conn.execute(_COLUMNS, [name]).fetchall(),
                conn.execute(checksum.format(name)).fetchone(),
            )
            for (name,) in conn.execute(which).fetchall()
        }


async def wait_for_consumers(site, record, patience):
    """Wait until the slots have passed all that was written, which means that it is done."""
    [(end,)] = await site.sql("SELECT pg_current_wal_flush_lsn()::text")
    passed = """
        SELECT 1 FROM pg_replication_slots
        WHERE slot_name = ANY (%s) AND confirmed_flush_lsn >= %s::pg_lsn"""
    with trio.move_on_after(patience):
        while len(await site.sql(passed, list(SLOTS), end)) < len(SLOTS):
            if record.consumer_crashed:
                return False
            await trio.sleep(0.1)
        return True
    record.violation(f"not all of {SLOTS} caught up")
    return False


async def watch_caps(site, engine, record):
    """The server counts the direct pool. A frozen link leaves backends that no pool can end."""
    sql, before = "SELECT pid FROM pg_stat_activity WHERE application_name = 'direct'", set()
    while True:
        with suppress(psycopg.OperationalError):
            now = set(await site.sql(sql))
            # The view is not read at one instant, but those in two readings did coexist.
            record.expect(len(now & before) <= CAP, f"the server has {len(now)} direct backends")
            before = now
        for name in engine.pools():
            total = engine.pool(name).statistics().total_connections
            record.expect(total <= CAP, f"the {name} pool has {total} connections")
        await trio.sleep(0.1)


def resources(source):
    backends = """
        SELECT count(*) FROM pg_stat_activity
        WHERE backend_type IN ('client backend', 'walsender') AND application_name <> 'admin'"""
    return {
        "tasks": trio.lowlevel.current_statistics().tasks_living,
        "descriptors": len(os.listdir("/dev/fd")),
        "backends": run_sql(source, backends)[0][0],
    }


async def expect_resources(source, at_start, record):
    with trio.move_on_after(3):
        while (now := resources(source)) != at_start:
            await trio.sleep(0.05)
    record.expect(now == at_start, f"the run began with {at_start} and ends with {now}")


def resident_mib():
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return pages * os.sysconf("SC_PAGE_SIZE") / 2**20


async def watch_memory(seconds, record):
    """Read memory at each tenth of the run. Only a long run has time to warm up and be judged."""
    readings = []
    for _ in range(10):
        await trio.sleep(seconds / 10)
        if record.consumer_crashed:
            return  # The run has failed already, and should not wait out its time.
        readings.append(resident_mib())
    print("resident MiB at each tenth:", *(f"{reading:.1f}" for reading in readings))
    record.expect(seconds < 600 or readings[-1] <= readings[2] * 1.1, "memory grew after warm-up")
