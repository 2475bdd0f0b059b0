"""Keep an exact copy of some tables in another PostgreSQL database.

    python mirror.py --source postgresql:///shop --sink postgresql:///copy users orders

The first run loads the existing rows; every run then follows changes and migrations until it is
stopped. It can be killed at any moment. With `--schema public` it copies a whole schema, future
tables too. The first run needs a superuser on the source, and the progress bar needs
`pip install rich`.

The slot keeps WAL on the source until you drop it:

    SELECT pg_drop_replication_slot('mirror'); DROP PUBLICATION mirror;

To remove the event triggers, run the SQL from `gpool.postgres.schema_tracking_sql(remove=True)`.
"""

import argparse
import os
import signal
import sys

import trio
from rich.progress import MofNCompleteColumn, Progress

import gpool
from gpool.mirror import Mirror


async def draw(mirror: Mirror) -> None:
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    with Progress(*columns, disable=not sys.stdout.isatty(), transient=True) as progress:
        bar = progress.add_task("starting", total=None)
        while True:
            now = mirror.statistics()
            label, done, total = f"following, {now.lag:.1f} s behind", now.changes, now.changes
            if not now.tables:
                label = "looking for tables"
            elif loading := [table for table in now.tables if table.state != "live"]:
                table = max(loading, key=lambda table: table.estimated_rows or 0)
                label, done = f"loading {table.schema}.{table.table}", table.loaded_rows
                total = max(done, table.estimated_rows or 0)
            label = f"waiting for {now.waiting_for:.50}" if now.waiting_for else label
            progress.update(bar, description=label, completed=done, total=total)
            await trio.sleep(0.1)


async def main(args: argparse.Namespace) -> None:
    """Run until a signal comes."""
    with trio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals:
        async with (
            gpool.open_subscriber(
                args.source,
                slot_name=args.name,
                publication_name=args.name,
                tables=args.tables,
                schemas=args.schema,
                create_publication=True,
                schema_changes=True,
            ) as subscriber,
            gpool.mirror.open_postgres(args.sink) as target,
            trio.open_nursery() as nursery,
        ):

            async def copy() -> None:
                if args.start_over:
                    await gpool.mirror.start_over(subscriber, target)
                await draw(await nursery.start(gpool.mirror.run, subscriber, target))

            nursery.start_soon(copy)
            await anext(signals)
            nursery.cancel_scope.cancel()  # The transaction in hand commits whole or not at all.


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Keep an exact copy of some tables.")
    parser.add_argument("--source", default=os.environ.get("DATABASE_URL", ""))
    parser.add_argument("--sink", required=True)
    parser.add_argument("--name", default="mirror", help="of the slot and the publication")
    parser.add_argument("--schema", action="append", default=[], help="copy all of its tables")
    parser.add_argument("--start-over", action="store_true", help="drop the slot and load again")
    parser.add_argument("tables", nargs="*")
    try:
        trio.run(main, parser.parse_args())
    except* gpool.Error as group:
        problem = f"mirror: {group.exceptions[0]}"
    else:
        problem = ""
    sys.exit(problem or None)
