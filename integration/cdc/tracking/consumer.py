"""A consumer in a process of its own, which keeps its events in a file.

Usage: python -m integration.cdc.tracking.consumer DSN SLOT FILE [LAST_OP]

It stores every event before it asks for the next, so it may be killed at any moment. It stops by
itself after the first event of the kind `LAST_OP`. It uses only what the first release has.
"""

import pickle
import sys
from pathlib import Path

import trio

import gpool


def stored_events(path):
    return pickle.loads(path.read_bytes()) if path.exists() else []


async def main(dsn, slot, file, last_op=None):
    path = Path(file)
    events = stored_events(path)
    after = events[-1].checkpoint if events else None
    options = {"slot_name": slot, "publication_name": "pub", "standby_interval": 0.02}
    async with (
        gpool.open_subscriber(dsn, schema_changes=True, **options) as subscriber,
        subscriber.subscribe(after=after, snapshot=True) as stream,
    ):
        print(gpool.__file__, flush=True)
        async for event in stream:
            events.append(event)
            path.with_suffix(".new").write_bytes(pickle.dumps(events))
            path.with_suffix(".new").replace(path)
            if event.op == last_op:
                stream.stop()


if __name__ == "__main__":
    trio.run(main, *sys.argv[1:])
