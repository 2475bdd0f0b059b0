"""Atomic batches: where they are used, the server's limits on them, and upgrading to them."""

import asyncio
import json
import os
from collections import Counter
from contextlib import ExitStack, suppress
from functools import partial

import nats
import pytest
import trio
from nats.aio.client import Client

from gpool.relay import FencedError, RecordTooLargeError, _nats_client

from ...support.nats import messages, run_nats, system_s_program
from ..brokers import JetStream, numbered
from ..first_release import first_release_relaying
from ..helpers import inserted, relaying
from ..test_jetstream import before_publishing

ADVICE = '"allow_atomic": true'


async def batch_lengths(broker):
    async def read(js):
        return [each.headers.get("Nats-Batch-Id") async for each in messages(js, broker.prefix)]

    return [*Counter(filter(None, await broker.do(read))).values()]


async def allow_batches(broker, allowed=True):
    async def update(js):
        await js.update_stream((await js.stream_info(broker.prefix)).config, allow_atomic=allowed)

    await broker.do(update)


@pytest.fixture(scope="module")
def shared_servers():
    with run_nats(3) as servers:
        yield servers


@pytest.fixture
def replicated(monkeypatch, request):
    """Makes a stream on three servers. With settings of JetStream's, they are the test's own."""

    async def start(settings="", allowed=True):
        own = run_nats(3, f"jetstream {{ store_dir: store, {settings} }}")
        servers = (
            stack.enter_context(own) if settings else request.getfixturevalue("shared_servers")
        )
        broker = JetStream(servers[0])
        broker.servers = servers
        async with broker.open(replicas=3) as sink:
            await sink.start(broker.prefix)
        if not allowed:
            await allow_batches(broker, False)
        return broker

    monkeypatch.setattr(_nats_client, "TIMEOUT", 1)  # A cluster that is forming is silent.
    with ExitStack() as stack:
        yield start


async def test_each_new_reader_gets_a_replicated_stream_whole(replicated):
    """The other tests rely on this. The cluster puts each reader's consumer on any server."""
    broker = await replicated()
    async with broker.open() as sink:
        await sink.start(broker.prefix)
        await sink.write(numbered(broker, [1, 2, 3]), "after 3")
    for _ in range(300):
        assert await batch_lengths(broker) == [3]


async def test_a_rival_that_starts_inside_a_batch_gets_none_of_it(replicated, monkeypatch, caplog):
    async def take_over(client):
        await client.flush()
        start = partial(trio.from_thread.run, rival.start, broker.prefix, trio_token=token)
        found.append(await asyncio.to_thread(start))

    broker, found, token = await replicated(), [], trio.lowlevel.current_trio_token()
    async with broker.open() as sink, broker.open() as rival:
        await sink.start(broker.prefix)
        await sink.write(numbered(broker, range(1, 2501)), "after 2500")
        before_publishing(monkeypatch, 2550, take_over)
        with pytest.raises(FencedError):
            await sink.write(numbered(broker, range(2501, 2600)), "after 2599")
    assert found == ["after 2500"] and inserted(await broker.records()) == list(range(1, 2501))
    assert sum(await batch_lengths(broker)) > 2400 and ADVICE not in caplog.text


async def test_the_setting_is_advised_once_and_can_change_under_a_running_relay(replicated, caplog):
    broker = await replicated(allowed=False)
    async with broker.open() as sink:
        await sink.start(broker.prefix)
        await sink.start(broker.prefix)
        for first, allowed in [(1, False), (11, True), (21, False)]:
            await allow_batches(broker, allowed)
            await sink.write(numbered(broker, range(first, first + 10)), f"after {first + 9}")
    assert inserted(await broker.records()) == list(range(1, 31))
    assert await batch_lengths(broker) == [10]
    assert caplog.text.count(ADVICE) == 1


async def test_a_server_s_lower_limit_on_batches_is_learnt(replicated):
    broker = await replicated("limits { batch { max_msgs: 100 } }")
    async with broker.open() as sink:
        await sink.start(broker.prefix)
        await sink.write(numbered(broker, range(1, 1001)), "after 1000")
    assert inserted(await broker.records()) == list(range(1, 1001))
    assert 50 <= max(await batch_lengths(broker)) <= 100


async def test_a_server_that_drops_what_it_cannot_queue_loses_nothing(replicated, monkeypatch):
    broker = await replicated("max_buffered_msgs: 10")
    monkeypatch.setattr(_nats_client, "TIMEOUT", 0.3)  # Some of what it drops gets no answer.
    async with broker.open() as sink:
        await sink.start(broker.prefix)
        await sink.write(numbered(broker, range(1, 101)), "after 100")
    assert inserted(await broker.records()) == list(range(1, 101))
    assert any("Dropping messages" in server.log() for server in broker.servers)


async def test_a_record_that_is_too_large_for_the_stream_is_found_inside_a_batch(replicated):
    async def limit(js):
        await js.update_stream((await js.stream_info(broker.prefix)).config, max_msg_size=900)

    broker = await replicated()
    records = numbered(broker, range(1, 11))
    records[6] = records[6][0]._replace(value=b" " * 900), "after 7"
    async with broker.open() as sink:
        await sink.start(broker.prefix)
        await broker.do(limit)  # So the relay does not know of it beforehand.
        with pytest.raises(RecordTooLargeError, match='"id":7'):
            await sink.write(records, "after 10")
        assert await sink.start(broker.prefix) == "after 6"


async def test_a_batch_that_another_has_left_open_holds_nothing_up(replicated):
    async def leave_one_open(js):
        headers = {"Nats-Batch-Id": "other", "Nats-Batch-Sequence": "1"}
        await js._nc.request(f"{broker.prefix}.heartbeat", b"{}", 5, headers=headers)

    broker = await replicated("limits { batch { max_inflight_per_stream: 1 } }")
    async with broker.open() as sink:
        await sink.start(broker.prefix)
        await broker.do(leave_one_open)
        await sink.write(numbered(broker, [1, 2, 3]), "after 3")
    assert inserted(await broker.records()) == [1, 2, 3]


async def test_a_leader_that_takes_no_ids_in_batches_gets_none(replicated, monkeypatch):
    """That is 2.12.0. This server gives the same error for another header."""
    request = Client.request

    async def spoil(self, subject, payload=b"", *args, headers=None, **options):
        if "Nats-Batch-Commit" in (headers or {}):
            headers = headers | {"Nats-Expected-Last-Msg-Id": "any"}
            reply = await request(self, subject, payload, *args, headers=headers)
            refusals.append(json.loads(reply.data)["error"]["err_code"])
            return reply
        return await request(self, subject, payload, *args, headers=headers, **options)

    jetstream, refusals = await replicated(), []
    monkeypatch.setattr(Client, "request", spoil)
    async with jetstream.open() as sink:
        await sink.start(jetstream.prefix)
        await sink.write(numbered(jetstream, range(1, 101)), "after 100")
    assert refusals == [10177] and inserted(await jetstream.records()) == list(range(1, 101))


async def test_the_first_release_s_stream_goes_on_after_both_are_upgraded(source, tmp_path, caplog):
    with run_nats(3, program=system_s_program()) as servers:
        broker = JetStream(servers[0])
        while await cannot_create_a_stream(broker):  # The first release would not wait for that.
            await trio.sleep(0.1)
        async with first_release_relaying(source, broker, tmp_path):
            source.insert(1, 300)
            await broker.until(inserted)
        for server in servers:
            server.stop()
        for server in servers:
            server.program = os.environ["GPOOL_NATS_SERVER"]
            server.start()
        async with relaying(source, broker):
            assert ADVICE in caplog.text
            await allow_batches(broker)
            source.insert(301, 400)
        assert inserted(await broker.records()) == list(range(1, 401))
        assert await batch_lengths(broker)


async def cannot_create_a_stream(broker):
    config = {"name": broker.prefix, "subjects": [f"{broker.prefix}.>"], "num_replicas": 3}
    with suppress(nats.errors.Error):
        await broker.do(lambda js: js.add_stream(**config))
        return False
    return True
