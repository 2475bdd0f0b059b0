"""The relay's process. It retries nothing: once it has started, gpool must mend the rest."""

import sys

import trio

import gpool
import gpool.relay

FENCED = 3  # An exit status.


def open_sink(address):
    if address.startswith("nats://"):
        return gpool.relay.open_jetstream(address, stream="bank", replicas=3)
    return gpool.relay.open_kafka({"bootstrap.servers": address, "log_level": 2})


async def relay(dsn, address):
    options = {"slot_name": "bank", "publication_name": "bank", "standby_interval": 0.2}
    async with gpool.open_subscriber(dsn, messages=True, **options) as subscriber:
        async with open_sink(address) as sink:
            await gpool.relay.run(subscriber, sink, topic_prefix="bank")


async def main(dsn, address):
    async with trio.open_nursery() as nursery:
        nursery.start_soon(relay, dsn, address)
        await trio.lowlevel.wait_readable(sys.stdin)  # Closed if the run itself is killed.
        nursery.cancel_scope.cancel()


if __name__ == "__main__":
    status = 0
    try:
        trio.run(main, *sys.argv[1:])
    except* gpool.relay.FencedError:
        status = FENCED
    sys.exit(status)
