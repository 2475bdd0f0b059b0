"""Records and progress that the first release wrote."""

import sys

import pytest
import trio

from gpool.relay import mask

from . import samples
from .first_release import unpack_first_release
from .helpers import ITEMS, die_after, relaying
from .own_sink import SINK

# It uses the manual's sink, and dies once it has stored so many records.
PROGRAM = """
import os
import sys
import trio
import gpool
import gpool.relay

async def main(dsn, slot, path, prefix, records):
    options = {"slot_name": slot, "publication_name": "pub"}
    async with gpool.open_subscriber(dsn, **options) as subscriber, open_table_sink(path) as sink:
        left, write = int(records), sink.write

        async def write_some(records, progress):
            nonlocal left
            if len(records) >= left:
                await write(records[:left], records[left - 1][1])
                os._exit(0)
            left -= len(records)
            await write(records, progress)

        sink.write = write_some
        await gpool.relay.run(subscriber, sink, topic_prefix=prefix)

assert not hasattr(gpool.relay, "mask")
trio.run(main, *sys.argv[1:])
"""


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    return unpack_first_release(tmp_path_factory.mktemp("released"))


async def run_released(released, source, broker, records):
    program = f"{SINK}\n{PROGRAM}"
    arguments = [source.dsn, source.slot, broker.path, broker.prefix, str(records)]
    return await trio.run_process(
        [sys.executable, "-c", program, *arguments],
        env=released,
        capture_stderr=True,
        check=False,
    )


async def test_each_release_goes_on_from_inside_an_event_of_the_other(released, source, own_sink):
    source.sql(f"{samples.TYPES}; {samples.TABLE}")
    async with relaying(source, own_sink):
        source.sql(samples.INSERT, 1, *samples.LITERALS)
        source.insert(1, 1)
    source.sql(f"DELETE FROM samples; {'UPDATE items SET id = id + 1;' * 2}")
    await die_after(source, own_sink, 1)
    source.sql(samples.INSERT, 1, *samples.LITERALS)
    source.sql("UPDATE items SET id = 4")
    # The delete's tombstone, three records for each of two updates, the insert, and two more.
    old = await run_released(released, source, own_sink, 10)
    assert old.returncode == 0, old.stderr.decode()
    async with relaying(source, own_sink):
        pass
    records = await own_sink.records(ITEMS)
    assert [(r.op, r.key["id"]) for r in records[1:]] == [
        *((op, id) for id in (1, 2, 3) for op in ("c", "d", "tombstone")),
        ("c", 4),
    ]
    new, old = (
        (key, value[: value.index(b'"source"')])
        for topic, key, value, _ in own_sink.rows()
        if topic.endswith(".samples") and b'"op":"c"' in (value or b"")
    )
    assert new == old


async def test_the_first_release_does_not_take_over_from_a_relay_with_masks(
    released, source, own_sink
):
    async with relaying(source, own_sink, transforms=[mask("items", "note")]):
        pass
    source.insert(1, 1)
    old = await run_released(released, source, own_sink, 1)
    assert b"written by a later version of gpool" in old.stderr
