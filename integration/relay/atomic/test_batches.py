"""Atomic batches: where they are used, the server's limits on them, and upgrading to them."""

import json
from collections import Counter

import pytest
from nats.aio.client import Client

from gpool.relay import FencedError, _nats_client

from ...support.nats import messages, run_nats, system_s_program
from ..brokers import JetStream, numbered
from ..first_release import first_release_relaying
from ..helpers import inserted, relaying

ADVICE = '"allow_atomic": true'


async def batch_lengths(broker):
    async def read(js):
        return [each.headers.get("Nats-Batch-Id") async for each in messages(js, broker.prefix)]

    return [*Counter(filter(None, await broker.do(read))).values()]


async def allow_batches(broker, allowed=True):
    async def update(js):
        await js.update_stream((await js.stream_info(broker.prefix)).config, allow_atomic=allowed)

    await broker.do(update)


def with_settings(new_jetstream, settings):
    return new_jetstream(f"jetstream {{ store_dir: store, {settings} }}")


async def test_a_replicated_stream_gets_batches_and_a_successor_fences_them(monkeypatch, caplog):
    monkeypatch.setattr(_nats_client, "TIMEOUT", 2)  # A cluster that is forming is silent.
    with run_nats(3) as servers:
        broker = JetStream(servers[0])
        async with broker.open(replicas=3) as sink, broker.open() as successor:
            await sink.start(broker.prefix)
            await sink.write(numbered(broker, range(1, 2501)), "after 2500")
            assert await successor.start(broker.prefix) == "after 2500"
            with pytest.raises(FencedError):
                await sink.write(numbered(broker, range(2501, 2600)), "after 2599")
        assert inserted(await broker.records()) == list(range(1, 2501))
        assert sum(await batch_lengths(broker)) > 2400
    assert ADVICE not in caplog.text


async def test_the_setting_is_advised_once_and_can_change_under_a_running_relay(jetstream, caplog):
    name = jetstream.prefix
    await jetstream.do(lambda js: js.add_stream(name=name, subjects=[f"{name}.>"]))
    async with jetstream.open() as sink:
        await sink.start(name)
        await sink.start(name)
        for first, allowed in [(1, False), (11, True), (21, False)]:
            await allow_batches(jetstream, allowed)
            await sink.write(numbered(jetstream, range(first, first + 10)), f"after {first + 9}")
    assert inserted(await jetstream.records()) == list(range(1, 31))
    assert await batch_lengths(jetstream) == [10]
    assert caplog.text.count(ADVICE) == 1


async def test_a_server_s_lower_limit_on_batches_is_learnt(new_jetstream):
    broker = with_settings(new_jetstream, "limits { batch { max_msgs: 100 } }")
    async with broker.open() as sink:
        await sink.start(broker.prefix)
        await sink.write(numbered(broker, range(1, 1001)), "after 1000")
    assert inserted(await broker.records()) == list(range(1, 1001))
    assert 50 <= max(await batch_lengths(broker)) <= 100


async def test_a_server_that_drops_what_it_cannot_queue_loses_nothing(new_jetstream, monkeypatch):
    monkeypatch.setattr(_nats_client, "TIMEOUT", 0.3)
    broker = with_settings(new_jetstream, "max_buffered_msgs: 10")
    async with broker.open() as sink:
        await sink.start(broker.prefix)
        await sink.write(numbered(broker, range(1, 101)), "after 100")
    assert inserted(await broker.records()) == list(range(1, 101))
    assert "Dropping messages" in broker.server.log()


async def test_a_batch_that_another_has_left_open_holds_nothing_up(new_jetstream):
    async def leave_one_open(js):
        headers = {"Nats-Batch-Id": "other", "Nats-Batch-Sequence": "1"}
        await js._nc.request(f"{broker.prefix}.heartbeat", b"{}", 5, headers=headers)

    broker = with_settings(new_jetstream, "limits { batch { max_inflight_per_stream: 1 } }")
    async with broker.open() as sink:
        await sink.start(broker.prefix)
        await broker.do(leave_one_open)
        await sink.write(numbered(broker, [1, 2, 3]), "after 3")
    assert inserted(await broker.records()) == [1, 2, 3]


async def test_a_leader_that_takes_no_ids_in_batches_gets_none(jetstream, monkeypatch):
    """That is 2.12.0. This server gives the same error for another header."""
    request = Client.request

    async def spoil(self, subject, payload=b"", *args, headers=None, **options):
        if "Nats-Batch-Commit" in (headers or {}):
            headers = headers | {"Nats-Expected-Last-Msg-Id": "any"}
            reply = await request(self, subject, payload, *args, headers=headers)
            refusals.append(json.loads(reply.data)["error"]["err_code"])
            return reply
        return await request(self, subject, payload, *args, headers=headers, **options)

    refusals = []
    monkeypatch.setattr(Client, "request", spoil)
    async with jetstream.open() as sink:
        await sink.start(jetstream.prefix)
        await sink.write(numbered(jetstream, range(1, 101)), "after 100")
    assert refusals == [10177] and inserted(await jetstream.records()) == list(range(1, 101))


async def test_the_first_release_s_stream_goes_on_after_both_are_upgraded(
    source, jetstream, tmp_path, caplog
):
    server = jetstream.server
    server.stop()
    current, server.program = server.program, system_s_program()
    server.start()
    async with first_release_relaying(source, jetstream, tmp_path):
        source.insert(1, 5000)
        await jetstream.until(inserted)
    server.stop()
    server.program = current
    server.start()
    async with relaying(source, jetstream):
        assert ADVICE in caplog.text
        await allow_batches(jetstream)
        source.insert(5001, 5100)
    assert inserted(await jetstream.records()) == list(range(1, 5101))
    assert await batch_lengths(jetstream)
