"""Keep an exact copy of some tables in another PostgreSQL database.

    python mirror.py --source postgresql:///shop --sink postgresql:///copy users orders

The first run loads the existing rows; every run then follows changes until it is stopped.
Each batch and its checkpoint commit in one sink transaction, so the program can be killed at
any moment and still apply every change exactly once.

It creates the tables in the sink, with their columns and primary keys, and follows them through
migrations. Types that are not built in are stored as text. With `--schema public` it copies a
whole schema, future tables too. The first run needs a superuser on the source, and the progress
bar needs `pip install rich`.

The slot keeps WAL on the source until you drop it:

    SELECT pg_drop_replication_slot('mirror'); DROP PUBLICATION mirror;

To remove the event triggers, run the SQL from `gpool.postgres.schema_tracking_sql(remove=True)`.
"""

import argparse
import os
import signal
import sys
from itertools import groupby

import psycopg
import trio
from psycopg.sql import SQL, Identifier
from rich.progress import MofNCompleteColumn, Progress

import gpool
from gpool.cdc import Column, Event, EventStream, Op, SchemaChange, SlotLostError, Subscriber
from gpool.postgres import Connection, Transaction

BATCH_SIZE = 2000
FIRST_USER_OID = 16384
MARK = "copied by mirror.py"  # The comment on each table that the mirror may drop.

CREATE_PROGRESS = """
CREATE TABLE IF NOT EXISTS mirror_progress (
  name text PRIMARY KEY, tables text[] NOT NULL, checkpoint text)
"""
PRIMARY_KEY = """
SELECT oid, ARRAY(
  SELECT attname::text FROM pg_index JOIN pg_attribute ON attrelid = indrelid
  WHERE indrelid = c.oid AND indisprimary AND attnum = ANY (indkey))
FROM pg_class c WHERE oid = to_regclass($1)
"""


class MirrorError(Exception):
    """Going on would give a wrong copy."""


def quote(*names: str) -> str:
    return SQL(".").join(map(Identifier, names)).as_string()


def type_of(column: Column) -> str:
    return column.type_name if column.type_oid < FIRST_USER_OID else "text"


async def migrate(tx: Transaction, event: Event, change: SchemaChange) -> None:
    """Apply an `Op.SCHEMA`."""
    table = quote(event.schema, event.table)
    if change.previous is None or change.dropped:
        # A first load that starts over announces tables again, and may drop some it never had.
        found = await tx.fetchrow(
            "SELECT obj_description(oid, 'pg_class') FROM pg_class WHERE oid = to_regclass($1)",
            table,
        )
        if found and found[0] == MARK:
            await tx.execute(f"DROP TABLE {table}")
        elif found:
            raise MirrorError(f"the sink has a table {table} that the mirror did not create")
        if change.dropped:
            return
    await tx.execute(f"CREATE SCHEMA IF NOT EXISTS {quote(event.schema)}")
    if change.previous is None:
        columns = ", ".join(f"{quote(c.name)} {type_of(c)}" for c in event.columns)
        await tx.execute(f"CREATE TABLE {table} ({columns}); COMMENT ON TABLE {table} IS '{MARK}'")
    elif change.previous != (event.schema, event.table):
        # The table goes by a spare name while it moves, since the new schema may use its old one.
        await tx.execute(f"""
            ALTER TABLE {quote(*change.previous)} RENAME TO mirror_moving;
            ALTER TABLE {quote(change.previous[0])}.mirror_moving SET SCHEMA {quote(event.schema)};
            ALTER TABLE {quote(event.schema)}.mirror_moving RENAME TO {quote(event.table)}""")
    try:
        async with tx.transaction() as attempt:
            await alter_columns(attempt, table, event.columns, change)
    except (psycopg.DataError, psycopg.IntegrityError):
        # The source's rows fit the new types and key. So these are stale, and a load is coming.
        await tx.execute(f"TRUNCATE {table}")
        await alter_columns(tx, table, event.columns, change)


async def alter_columns(
    tx: Transaction, table: str, columns: tuple[Column, ...], change: SchemaChange
) -> None:
    async def alter(*actions: str) -> None:
        for action in actions:
            await tx.execute(f"ALTER TABLE {table} {action}")

    types = {column.name: type_of(column) for column in columns}
    await alter(*(f"DROP {quote(name)}" for name in change.dropped_columns))
    renames = list(enumerate(change.renamed_columns.items()))  # In two steps: names can swap.
    await alter(*(f"RENAME {quote(old)} TO mirror_moving_{n}" for n, (old, _) in renames))
    await alter(*(f"RENAME mirror_moving_{n} TO {quote(new)}" for n, (_, new) in renames))
    await alter(*(f"ADD {quote(name)} {types[name]}" for name in change.added_columns))

    [(oid, old_key)] = await tx.fetch(PRIMARY_KEY, table)
    key, constraint = [c.name for c in columns if c.in_primary_key], f"mirror_key_{oid}"
    if rekeyed := set(key) != set(old_key) or not set(key).isdisjoint(change.retyped_columns):
        await alter(f"DROP CONSTRAINT IF EXISTS {constraint}")
    # Dropping a key, or one of its columns, leaves its other columns NOT NULL.
    if others := [f"ALTER {quote(name)} DROP NOT NULL" for name in types if name not in key]:
        await alter(", ".join(others))
    for name in change.retyped_columns:
        await alter(
            f"ALTER {quote(name)} TYPE {types[name]} USING {quote(name)}::text::{types[name]}"
        )
    if rekeyed and key:
        await alter(f"ADD CONSTRAINT {constraint} PRIMARY KEY ({', '.join(map(quote, key))})")


async def copy(tx: Transaction, events: list[Event]) -> None:
    first = events[0]
    rows = (tuple((event.after or {}).values()) for event in events)
    await tx.copy_from((first.schema, first.table), list(first.after or {}), rows)


async def write(tx: Transaction, events: list[Event]) -> None:
    statements, queued = gpool.Batch(), []
    for event in events:
        values: list[object] = []
        if sql := statement(event, values):
            statements.queue(sql, *values)
            queued.append(event)
    if queued:
        for event, result in zip(queued, await tx.send_batch(statements), strict=True):
            if event.op in (Op.UPDATE, Op.DELETE) and result.rowcount != 1:
                raise MirrorError(f"the copy has drifted: no one row matches {event!r}")


def statement(event: Event, values: list[object]) -> str | None:
    """Return the SQL for an event, if it needs any, and add its arguments to `values`."""

    def bind(name: str, value: object) -> str:
        values.append(value)
        # Without the cast, a prepared statement would keep the type from before a migration.
        return f"${len(values)}::{types[name]}"

    if not event.table:  # A heartbeat or the end of a load: only its checkpoint matters.
        return None
    table, key, row = quote(event.schema, event.table), event.key or {}, event.after or {}
    types = {column.name: type_of(column) for column in event.columns}
    if event.op in (Op.SNAPSHOT, Op.TRUNCATE):
        return f"TRUNCATE {table}"
    if event.op is Op.INSERT:
        names, places = ", ".join(map(quote, row)), ", ".join(map(bind, row, row.values()))
        return f"INSERT INTO {table} ({names}) VALUES ({places})"

    # A key is from before the change, so this finds a row whose key is changing.
    is_full = len(key) == len(event.columns)  # REPLICA IDENTITY FULL makes the whole row the key.
    if exact := event.primary_key if is_full else key:
        where = " AND ".join(
            f"{quote(name)} = {bind(name, value)}" for name, value in exact.items()
        )
    else:  # Rows can have twins, and some types, such as json, can be compared only as text.
        where = " AND ".join(
            f"{quote(name)}::text IS NOT DISTINCT FROM {bind(name, value)}::text"
            for name, value in key.items()
        )
        where = f"ctid = (SELECT ctid FROM {table} WHERE {where} LIMIT 1)"
    if event.op is Op.DELETE:
        return f"DELETE FROM {table} WHERE {where}"

    # A large value that the update left alone is absent from `row`, and so is kept.
    changes = ", ".join(
        f"{quote(name)} = {bind(name, value)}"
        for name, value in row.items()
        if (name, value) not in key.items()
    )
    return f"UPDATE {table} SET {changes} WHERE {where}" if changes else None


class Sink:
    """The copy, and the checkpoint that it has reached."""

    def __init__(self, conn: Connection, name: str) -> None:
        self.conn = conn
        self.name = name

    async def claim(self, tables: list[str]) -> str | None:
        """Become the only writer, and return the stored checkpoint."""
        # A killed run's last COMMIT may still be under way; its lock outlasts that.
        await self.conn.execute("SELECT pg_advisory_lock(hashtext('mirror ' || $1))", self.name)
        await self.conn.execute(CREATE_PROGRESS)
        await self.conn.execute(
            "INSERT INTO mirror_progress VALUES ($1, $2) ON CONFLICT (name) "
            "DO UPDATE SET tables = excluded.tables WHERE mirror_progress.checkpoint IS NULL "
            "OR mirror_progress.tables <@ excluded.tables",  # A newly listed table is loaded.
            self.name,
            tables,
        )
        [row] = await self.conn.fetch("SELECT * FROM mirror_progress WHERE name = $1", self.name)
        if row["tables"] != tables:
            raise MirrorError(f"{self.name!r} mirrors {row['tables']}; choose another --name")
        checkpoint: str | None = row["checkpoint"]
        return checkpoint

    async def apply(self, batch: list[Event]) -> None:
        async with self.conn.transaction() as tx:
            # A table's SNAPSHOT comes before its rows, so a run of READs is of one table.
            for (change, loading), run in groupby(batch, lambda e: (e.change, e.op is Op.READ)):
                if change is None:
                    await (copy if loading else write)(tx, list(run))
                else:
                    for event in run:
                        await migrate(tx, event, change)
            await tx.execute(
                "UPDATE mirror_progress SET checkpoint = $2 WHERE name = $1",
                self.name,
                batch[-1].checkpoint,
            )


async def follow(stream: EventStream, sink: Sink) -> None:
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    with Progress(*columns, disable=not sys.stdout.isatty(), transient=True) as progress:
        bar = progress.add_task("starting", total=None)
        async for batch in stream.batches(max_size=BATCH_SIZE):
            await sink.apply(batch)
            now = stream.statistics()
            if now.loading_table:
                label, done = f"loading {now.loading_table}", now.loaded_rows
                total = max(done, now.estimated_rows or 0)
            else:
                label, done = f"following, {now.lag:.1f} s behind", now.delivered_events
                total = done + now.buffered_events
            progress.update(bar, description=label, completed=done, total=total)


async def has_slot(subscriber: Subscriber) -> bool:
    try:
        await subscriber.slot_status()
    except SlotLostError:
        return False
    return True


async def mirror(
    source: str, sink_conninfo: str, name: str, tables: list[str], schemas: list[str]
) -> None:
    async with gpool.open_pool(sink_conninfo, max_conns=1) as pool, pool.acquire() as conn:
        sink = Sink(conn, name)
        checkpoint = await sink.claim(sorted(tables + [f"{each}.*" for each in schemas]))
        async with gpool.open_subscriber(
            source,
            slot_name=name,
            publication_name=name,
            tables=tables,
            schemas=schemas,
            create_publication=True,
            schema_changes=True,
            buffer=BATCH_SIZE,
        ) as subscriber:
            if checkpoint is None and await has_slot(subscriber):
                raise MirrorError(f"the slot {name!r} is not this sink's; choose another --name")
            # With heartbeats the slot never passes the stored checkpoint, so a gap would raise.
            async with subscriber.subscribe(
                after=checkpoint, snapshot=True, heartbeats=True
            ) as stream:
                await follow(stream, sink)


async def main(args: argparse.Namespace) -> str | None:
    """Run until a signal comes. Return what went wrong, if anything did."""
    with trio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals:
        async with trio.open_nursery() as nursery:

            async def stop_on_signal() -> None:
                await anext(signals)
                nursery.cancel_scope.cancel()  # The batch in hand commits whole or not at all.

            nursery.start_soon(stop_on_signal)
            try:
                await mirror(args.source, args.sink, args.name, args.tables, args.schema)
            except (MirrorError, gpool.Error) as error:
                nursery.cancel_scope.cancel()
                return f"mirror: {error}"
    return None


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Keep an exact copy of some tables.")
    parser.add_argument("--source", default=os.environ.get("DATABASE_URL", ""))
    parser.add_argument("--sink", required=True)
    parser.add_argument("--name", default="mirror", help="of the slot and the publication")
    parser.add_argument("--schema", action="append", default=[], help="copy all of its tables")
    parser.add_argument("tables", nargs="*")
    sys.exit(trio.run(main, parser.parse_args()))
