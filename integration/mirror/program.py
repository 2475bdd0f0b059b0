"""A mirror in a process of its own. After a commit, it prints its statistics as JSON."""

import json
import sys
import warnings
from dataclasses import asdict

import trio

import gpool


async def main(source, kind, location, options):
    options = json.loads(options)
    verifies = options.pop("verify", False)
    options = {"schema_changes": True, "standby_interval": 0.2} | options
    async with (
        gpool.open_subscriber(source, **options) as subscriber,
        getattr(gpool.mirror, f"open_{kind}")(location) as target,
        trio.open_nursery() as nursery,
    ):
        mirror, commits = await nursery.start(gpool.mirror.run, subscriber, target), 0
        if verifies:
            nursery.start_soon(mirror.verify)
        while True:
            if (now := mirror.statistics()).commits > commits:
                commits = now.commits
                print(json.dumps(asdict(now)), flush=True)
            await trio.sleep(0.002)


if __name__ == "__main__":
    warnings.simplefilter("ignore", gpool.cdc.PublicationWarning)
    trio.run(main, *sys.argv[1:])
