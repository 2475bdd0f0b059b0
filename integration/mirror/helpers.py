"""Running a mirror in a test, in this process or in one that can be killed."""

import json
import subprocess
import sys
from contextlib import asynccontextmanager
from functools import partial

import pytest
import trio

import gpool

from .copies import published_contents

PATIENCE = 90


def subscriber_of(source, dsn=None, **options):
    defaults = {"create_slot": False, "schema_changes": True, "standby_interval": 1}
    return source.subscriber(dsn, **defaults | options)


@asynccontextmanager
async def mirroring(source, copy, schema_map=None, *, wait=True, **options):
    """Yield a mirror that has caught up. An error of its run comes out as itself."""
    with trio.fail_after(PATIENCE):
        async with subscriber_of(source, **options) as subscriber, copy.open() as target:
            async with running(subscriber, target, schema_map) as mirror:
                if wait:
                    await mirror.caught_up()
                yield mirror


@asynccontextmanager
async def running(subscriber, target, schema_map=None):
    try:
        async with trio.open_nursery() as nursery:
            run = partial(gpool.mirror.run, subscriber, target, schema_map=schema_map)
            yield await nursery.start(run)
            nursery.cancel_scope.cancel()
    except BaseExceptionGroup as group:
        # A run that fails cancels the callers of its handle, so they add no error of their own.
        assert not any("mirror has stopped" in str(error) for error in group.exceptions)
        raise group.exceptions[0]  # noqa: B904


async def catch_up(source, copy, **options):
    async with mirroring(source, copy, **options) as mirror:
        return mirror.statistics()


async def refusal(source, copy, error=gpool.mirror.MirrorError, **options):
    """Return the message with which a run stops."""
    with pytest.raises(error) as raised:
        await catch_up(source, copy, **options)
    return str(raised.value)


async def start_over(source, copy, **options):
    async with subscriber_of(source, **options) as subscriber, copy.open() as target:
        await gpool.mirror.start_over(subscriber, target)


def assert_equal(source, copy, note=None):
    assert copy.contents() == published_contents(source.dsn), note


def states(mirror):
    return {each.table: each.state for each in mirror.statistics().tables}


@asynccontextmanager
async def process_of(source, copy, **options):
    """Run `program.py`, and kill it at the block's end. Yields a function that reads a report."""
    options |= {"slot_name": source.slot, "publication_name": "pub"}
    arguments = [source.dsn, copy.kind, copy.location, json.dumps(options)]
    command = [sys.executable, "-m", "integration.mirror.program", *arguments]
    process = await trio.lowlevel.open_process(command, stdout=subprocess.PIPE)
    received = bytearray()

    async def report():
        while b"\n" not in received:
            more = await process.stdout.receive_some()
            assert more, "the mirror has stopped"
            received.extend(more)
        line = received[: received.index(b"\n") + 1]
        del received[: len(line)]
        return json.loads(line)

    try:
        with trio.fail_after(PATIENCE):
            yield report
    finally:
        process.kill()
        with trio.CancelScope(shield=True):
            await process.wait()
            await process.stdout.aclose()
