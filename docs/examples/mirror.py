"""Keep an exact copy of some tables in another PostgreSQL database.

    python mirror.py --source postgresql:///shop --sink postgresql:///copy users orders

The first run loads the existing rows; every run then follows changes until it is stopped.
Each batch and its checkpoint commit in one sink transaction, so the program can be killed at
any moment and still apply every change exactly once.

Create the tables in the sink first, with the same names and keys, and without foreign keys
or triggers. Their contents are replaced. The progress bar needs `pip install rich`.

The slot keeps WAL on the source until you drop it:

    SELECT pg_drop_replication_slot('mirror'); DROP PUBLICATION mirror;
"""

import argparse
import os
import signal
import sys
from itertools import groupby

import trio
from psycopg.sql import SQL, Identifier
from rich.progress import MofNCompleteColumn, Progress

import gpool
from gpool.cdc import Event, EventStream, Op, SlotLostError, Subscriber
from gpool.postgres import Connection, Transaction

BATCH_SIZE = 2000

CREATE_PROGRESS = """
CREATE TABLE IF NOT EXISTS mirror_progress (
  name text PRIMARY KEY, tables text[] NOT NULL, checkpoint text)
"""


class MirrorError(Exception):
    """Going on would give a wrong copy."""


def quote(*names: str) -> str:
    return SQL(".").join(map(Identifier, names)).as_string()


class Sink:
    """The copy, and the checkpoint that it has reached."""

    def __init__(self, conn: Connection, name: str) -> None:
        self.conn = conn
        self.name = name
        self.partitioned: set[tuple[str, str]] = set()

    async def claim(self, tables: list[str]) -> str | None:
        """Become the only writer, and return the stored checkpoint."""
        # A killed run's last COMMIT may still be under way; its lock outlasts that.
        await self.conn.execute("SELECT pg_advisory_lock(hashtext('mirror ' || $1))", self.name)
        await self.conn.execute(CREATE_PROGRESS)
        await self.conn.execute(
            "INSERT INTO mirror_progress VALUES ($1, $2) ON CONFLICT (name) "
            "DO UPDATE SET tables = excluded.tables WHERE mirror_progress.checkpoint IS NULL",
            self.name,
            tables,
        )
        [row] = await self.conn.fetch("SELECT * FROM mirror_progress WHERE name = $1", self.name)
        if row["tables"] != tables:
            raise MirrorError(f"{self.name!r} mirrors {row['tables']}; choose another --name")
        roots = await self.conn.fetch(
            "SELECT nspname, relname FROM pg_class JOIN pg_namespace n ON n.oid = relnamespace "
            "WHERE relkind = 'p'"
        )
        self.partitioned = {(schema, table) for schema, table in roots}
        checkpoint: str | None = row["checkpoint"]
        return checkpoint

    async def apply(self, batch: list[Event]) -> None:
        async with self.conn.transaction() as tx:
            # A table's SNAPSHOT comes before its rows, so a run of READs is of one table.
            for loading, events in groupby(batch, lambda event: event.op is Op.READ):
                write = self.copy if loading else self.change
                await write(tx, list(events))
            await tx.execute(
                "UPDATE mirror_progress SET checkpoint = $2 WHERE name = $1",
                self.name,
                batch[-1].checkpoint,
            )

    async def copy(self, tx: Transaction, events: list[Event]) -> None:
        first = events[0]
        rows = (tuple((event.after or {}).values()) for event in events)
        await tx.copy_from((first.schema, first.table), list(first.after or {}), rows)

    async def change(self, tx: Transaction, events: list[Event]) -> None:
        statements, queued = gpool.Batch(), []
        for event in events:
            values: list[object] = []
            if sql := self.statement(event, values):
                statements.queue(sql, *values)
                queued.append(event)
        if queued:
            for event, result in zip(queued, await tx.send_batch(statements), strict=True):
                if event.op in (Op.UPDATE, Op.DELETE) and result.rowcount != 1:
                    raise MirrorError(f"the copy has drifted: no one row matches {event!r}")

    def statement(self, event: Event, values: list[object]) -> str | None:
        """Return the SQL for an event, if it needs any, and add its arguments to `values`."""

        def bind(value: object) -> str:
            values.append(value)
            return f"${len(values)}"

        if not event.table:  # A heartbeat or the end of the load: only its checkpoint matters.
            return None
        table, key, row = quote(event.schema, event.table), event.key or {}, event.after or {}
        if event.op is Op.INSERT:
            names, places = ", ".join(map(quote, row)), ", ".join(map(bind, row.values()))
            return f"INSERT INTO {table} ({names}) OVERRIDING SYSTEM VALUE VALUES ({places})"
        if (event.schema, event.table) not in self.partitioned:
            table = f"ONLY {table}"  # A table that inherits from it has events of its own.
        if event.op in (Op.SNAPSHOT, Op.TRUNCATE):
            return f"TRUNCATE {table}"

        # `key` is the identity before the change, so this finds a row whose key is changing.
        where = " AND ".join(
            f"{quote(name)} IS NULL" if value is None else f"{quote(name)} = {bind(value)}"
            for name, value in key.items()
        )
        if len(key) == len(event.columns):  # Under REPLICA IDENTITY FULL, rows can have twins.
            where = f"(tableoid, ctid) = (SELECT tableoid, ctid FROM {table} WHERE {where} LIMIT 1)"
        if event.op is Op.DELETE:
            return f"DELETE FROM {table} WHERE {where}"

        # A large value that the update left alone is absent from `row`, and so is kept.
        changes = ", ".join(
            f"{quote(name)} = {bind(value)}"
            for name, value in row.items()
            if (name, value) not in key.items()
        )
        return f"UPDATE {table} SET {changes} WHERE {where}" if changes else None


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


async def mirror(source: str, sink_conninfo: str, name: str, tables: list[str]) -> None:
    async with gpool.open_pool(sink_conninfo, max_conns=1) as pool, pool.acquire() as conn:
        sink = Sink(conn, name)
        checkpoint = await sink.claim(sorted(tables))
        async with gpool.open_subscriber(
            source,
            slot_name=name,
            publication_name=name,
            tables=tables,
            create_publication=True,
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
                await mirror(args.source, args.sink, args.name, args.tables)
            except (MirrorError, gpool.Error) as error:
                nursery.cancel_scope.cancel()
                return f"mirror: {error}"
    return None


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Keep an exact copy of some tables.")
    parser.add_argument("--source", default=os.environ.get("DATABASE_URL", ""))
    parser.add_argument("--sink", required=True)
    parser.add_argument("--name", default="mirror", help="of the slot and the publication")
    parser.add_argument("tables", nargs="+")
    sys.exit(trio.run(main, parser.parse_args()))
