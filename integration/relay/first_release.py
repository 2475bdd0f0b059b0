"""The first release's relay, in a process of its own. What it has stored must go on working."""

import os
import subprocess
import sys
from contextlib import asynccontextmanager
from pathlib import Path

from .brokers import JetStream

_PROGRAM = """
import sys, trio, gpool, gpool.relay

async def main(dsn, slot, prefix, address, folder):
    assert gpool.__file__.startswith(folder)
    if address.startswith("nats://"):
        sink = gpool.relay.open_jetstream(address, stream=prefix)
    else:
        sink = gpool.relay.open_kafka({"bootstrap.servers": address})
    options = dict(slot_name=slot, publication_name="pub", standby_interval=0.05)
    async with gpool.open_subscriber(dsn, **options) as subscriber, sink as sink:
        await gpool.relay.run(subscriber, sink, topic_prefix=prefix)

trio.run(main, *sys.argv[1:])
"""


def unpack_first_release(folder):
    """Return an environment in which Python imports that release."""
    command = ["git", "-C", Path(__file__).parents[2], "archive", "5db0c01", "src"]
    subprocess.run(["tar", "-x", "-C", folder], input=subprocess.check_output(command), check=True)
    return os.environ | {"PYTHONPATH": str(folder / "src")}


@asynccontextmanager
async def first_release_relaying(source, broker, folder):
    """Run it beside the block, from the moment that it has caught up. It is killed at the end."""
    is_nats = isinstance(broker, JetStream)
    address = broker.server.url if is_nats else broker.config["bootstrap.servers"]
    command = [sys.executable, "-c", _PROGRAM, source.dsn, source.slot, broker.prefix, address]
    environment = unpack_first_release(folder)
    with subprocess.Popen([*command, folder], env=environment) as process:
        try:
            await source.caught_up()
            yield
        finally:
            process.kill()
