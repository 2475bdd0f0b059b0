"""A NATS server that fails, forgets or refuses, and other publishers to the same stream."""

import asyncio
import shutil
import signal
import ssl
from functools import partial

import pytest
import trio
import trustme
from nats.aio.client import Client

import gpool
import gpool.relay
from gpool.cdc import PositionLostError
from gpool.relay import BrokerError, FencedError, RecordTooLargeError, _jetstream, _nats_client

from ..support.nats import messages, run_nats
from ..support.proxy import run_proxy
from ..support.waiting import until
from .brokers import JetStream, numbered
from .helpers import inserted, relay, relaying


def before_publishing(monkeypatch, id, action):
    """Await `action(client)` once, just before the record with this id goes out."""
    publish, done = Client.publish, []

    async def interpose(self, subject, payload=b"", reply="", headers=None):
        if not done and (headers or {}).get("Gpool-Key") == f'{{"id":{id}}}':
            done.append(True)
            await action(self)
        await publish(self, subject, payload, reply, headers)

    monkeypatch.setattr(Client, "publish", interpose)
    return done


@pytest.mark.parametrize("place", [1, 2, 50, 100])
async def test_a_stranger_s_write_inside_a_batch_hides_no_gap(jetstream, monkeypatch, place):
    async def intrude(client):
        await client.publish(f"{jetstream.prefix}.heartbeat", b"{}")

    done = before_publishing(monkeypatch, place, intrude)
    async with jetstream.open() as sink:
        await sink.start(jetstream.prefix)
        await sink.write(numbered(jetstream, range(1, 101)), "after 100")
        await jetstream.do(lambda js: js.publish(f"{jetstream.prefix}.heartbeat", b"{}"))
        assert await sink.start(jetstream.prefix) == "after 100"
    assert done and inserted(await jetstream.records()) == list(range(1, 101))


async def test_a_replicated_stream_is_never_asked_for_its_last_id(monkeypatch):
    """Replicas can disagree on that. A stranger's write must leave no gap even so."""

    async def intrude(client):
        await client.jetstream().publish(f"{broker.prefix}.heartbeat", b"{}")

    async def headers(js):
        return {name async for each in messages(js, broker.prefix) for name in each.headers or ()}

    with run_nats(3) as servers:
        broker, done = JetStream(servers[0]), before_publishing(monkeypatch, 50, intrude)
        monkeypatch.setattr(_nats_client, "TIMEOUT", 1)  # A cluster that is forming is silent.
        async with broker.open(replicas=3) as sink:
            await sink.start(broker.prefix)
            await sink.write(numbered(broker, range(1, 101)), "after 100")
        assert done and inserted(await broker.records()) == list(range(1, 101))
        assert "Nats-Expected-Last-Msg-Id" not in await broker.do(headers)


async def test_a_rival_that_starts_inside_a_batch_goes_on_from_there(jetstream, monkeypatch):
    found, token = [], trio.lowlevel.current_trio_token()

    async def take_over(client):
        await client.flush()
        await jetstream_has(client, 50)
        start = lambda: trio.from_thread.run(rival.start, jetstream.prefix, trio_token=token)  # noqa: E731
        found.append(await asyncio.to_thread(start))

    async def jetstream_has(client, count):
        while (await client.jetstream().stream_info(jetstream.prefix)).state.messages < count:
            await asyncio.sleep(0.005)

    before_publishing(monkeypatch, 50, take_over)
    async with jetstream.open() as sink, jetstream.open() as rival:
        await sink.start(jetstream.prefix)
        with pytest.raises(FencedError):
            await sink.write(numbered(jetstream, range(1, 101)), "after 100")
        assert found == ["after 49"]
        await rival.write(numbered(jetstream, range(50, 101)), "after 100")
    assert inserted(await jetstream.records()) == list(range(1, 101))


async def test_while_the_server_is_away_nothing_piles_up_or_is_confirmed(source, jetstream, caplog):
    async with source.subscriber() as subscriber, jetstream.open() as sink:
        async with trio.open_nursery() as nursery:
            run = partial(gpool.relay.run, subscriber, sink, topic_prefix=jetstream.prefix)
            handle = await nursery.start(run)
            await source.caught_up()
            jetstream.server.kill()
            source.insert(1, 1)
            first = source.wal_end()
            source.insert(2, 8000)
            await until(lambda: "the relay is waiting for the JetStream stream" in caplog.text)
            statistics = handle.statistics().stream
            assert statistics.confirmed_lsn < gpool.cdc.LSN(first) and not source.has_confirmed(
                first
            )
            assert statistics.buffered_events < 600
            jetstream.server.start()
            await source.caught_up()
            nursery.cancel_scope.cancel()
    assert inserted(await jetstream.records()) == list(range(1, 8001))


async def test_a_batch_that_timed_out_and_then_arrived_is_not_repeated(jetstream, monkeypatch):
    monkeypatch.setattr(_nats_client, "TIMEOUT", 0.2)
    process, retries, wait = jetstream.server.process, [], _jetstream.Outage.wait

    async def freeze(client):
        jetstream.server.freeze()

    async def thaw(self, reason):
        retries.append(reason)
        process.send_signal(signal.SIGCONT)
        await wait(self, reason)

    async with jetstream.open() as sink:
        await sink.start(jetstream.prefix)
        before_publishing(monkeypatch, 50, freeze)
        monkeypatch.setattr(_jetstream.Outage, "wait", thaw)
        await sink.write(numbered(jetstream, range(1, 101)), "after 100")
    assert retries and inserted(await jetstream.records()) == list(range(1, 101))


async def test_cancelling_does_not_wait_for_a_frozen_server(source, jetstream, monkeypatch):
    monkeypatch.setattr(_nats_client, "TIMEOUT", 600)
    with trio.fail_after(40):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(relay, source, jetstream)
            await source.caught_up()

            async def freeze(client):
                jetstream.server.freeze()

            done = before_publishing(monkeypatch, 1, freeze)
            source.insert(1, 1)
            end = source.wal_end()
            await until(lambda: done)
            nursery.cancel_scope.cancel()
    assert not source.has_confirmed(end)


@pytest.mark.parametrize("loss", ["everything", "the end"])
async def test_lost_records_are_an_error_now_and_at_the_next_start(
    source, jetstream, monkeypatch, tmp_path, loss
):
    monkeypatch.setattr(_jetstream, "_CATCH_UP", 0.1)
    server = jetstream.server
    with pytest.raises(PositionLostError, match="Drop the slot"):
        async with relaying(source, jetstream):
            server.stop()
            shutil.copytree(server.store, tmp_path / "backup")
            server.start()
            source.insert(1, 10)
            await source.caught_up()
            server.stop()
            shutil.rmtree(server.store)
            if loss == "the end":
                shutil.copytree(tmp_path / "backup", server.store)
            server.start()
    with pytest.raises(PositionLostError, match=r"drop (it|the slot)"):
        await relay(source, jetstream)


async def test_retention_may_empty_the_stream_under_a_running_relay(source, jetstream):
    async with relaying(source, jetstream):
        await jetstream.do(lambda js: js.purge_stream(jetstream.prefix))
        source.insert(1, 3)
    assert inserted(await jetstream.records()) == [1, 2, 3]
    await jetstream.do(lambda js: js.purge_stream(jetstream.prefix))
    with pytest.raises(PositionLostError, match="lost or expired"):
        await relay(source, jetstream)


async def test_a_restart_after_the_duplicate_window_breaks_no_chain(jetstream):
    name = jetstream.prefix
    await jetstream.do(
        lambda js: js.add_stream(name=name, subjects=[f"{name}.>"], duplicate_window=0.1)
    )
    async with jetstream.open() as sink:
        await sink.start(name)
        jetstream.server.stop()
        await trio.sleep(0.1)  # The window is a matter of time alone.
        jetstream.server.start()
        await sink.write(numbered(jetstream, [1, 2, 3]), "after 3")
    assert inserted(await jetstream.records()) == [1, 2, 3]


async def test_a_stream_s_own_limit_on_size_names_the_record(jetstream):
    name = jetstream.prefix
    await jetstream.do(
        lambda js: js.add_stream(name=name, subjects=[f"{name}.>"], max_msg_size=900)
    )
    records = numbered(jetstream, range(1, 6))
    records[2] = records[2][0]._replace(value=b" " * 900), "after 3"
    async with jetstream.open() as sink:
        await sink.start(name)
        with pytest.raises(RecordTooLargeError, match='"id":3'):
            await sink.write(records, "after 5")
        assert await sink.start(name) == "after 2"


async def test_a_stream_that_will_not_do_is_refused_untouched(jetstream):
    async def count(js):
        return len([message async for message in messages(js, "taken")])

    for name, settings, message in [
        ("narrow", {"subjects": ["narrow.*"]}, r"add 'narrow\.>'"),
        ("queue", {"subjects": ["queue.>"], "retention": "workqueue"}, "retention 'limits'"),
    ]:
        await jetstream.do(lambda js, n=name, s=settings: js.add_stream(name=n, **s))
        async with gpool.relay.open_jetstream(jetstream.server.url, stream=name) as sink:
            with pytest.raises(gpool.InvalidConfigError, match=message):
                await sink.start(name)
    await jetstream.do(lambda js: js.add_stream(name="taken", subjects=["a.>", "b.>"]))
    async with gpool.relay.open_jetstream(jetstream.server.url, stream="taken") as sink:
        await sink.start("a")
        with pytest.raises(gpool.InvalidConfigError, match="another topic_prefix"):
            await sink.start("b")
    assert await jetstream.do(count) == 1
    async with jetstream.open(replicas=3) as sink:
        with pytest.raises(BrokerError, match="replicas"):
            await sink.start(jetstream.prefix)
    with pytest.raises(trio.ClosedResourceError):
        await sink.start(jetstream.prefix)


def tls_for(folder):
    """Return a server's settings, and a client's context that trusts it."""
    authority, context = trustme.CA(), ssl.create_default_context()
    authority.configure_trust(context)
    pem = folder / "server.pem"
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    return f'tls {{ cert_file: "{pem}", key_file: "{pem}" }}', context


async def test_tls_and_logins_pass_through_and_refusals_are_errors(new_jetstream, tmp_path):
    settings, context = tls_for(tmp_path)
    broker = new_jetstream(f"""
        {settings}
        authorization {{ users: [
            {{ user: relay, password: secret }}
            {{ user: reader, password: secret, permissions: {{ publish: "$JS.>" }} }}
        ] }}
    """)
    async with broker.open(tls=context, user="relay", password="secret") as sink:
        assert await sink.start(broker.prefix) is None
    # The server hangs up as it refuses, and the client may notice that before it reads why.
    with pytest.raises(gpool.ConnectError, match=r"Authorization|BrokenPipe|ConnectionReset"):
        async with broker.open(tls=context, user="relay", password="wrong"):
            pass
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_nats_client, "TIMEOUT", 0.5)
        async with broker.open(tls=context, user="reader", password="secret") as sink:
            with pytest.raises(BrokerError, match="permissions violation"):
                await sink.start(broker.prefix)
    broker.server.kill()
    with pytest.raises(gpool.ConnectError, match="Refused"):
        async with broker.open():
            pass


async def test_the_wait_for_a_server_without_jetstream_names_the_cause(new_jetstream, caplog):
    broker = new_jetstream("jetstream: disabled")
    async with broker.open() as sink, trio.open_nursery() as nursery:
        nursery.start_soon(sink.start, broker.prefix)
        await until(lambda: "Is it enabled" in caplog.text)
        nursery.cancel_scope.cancel()


@pytest.mark.parametrize("encrypted", [False, True])
async def test_a_host_that_dies_with_much_unsent_is_left_for_another(
    new_jetstream, monkeypatch, tmp_path, encrypted
):
    monkeypatch.setattr(_nats_client, "TIMEOUT", 1)
    settings, context = tls_for(tmp_path) if encrypted else ("", None)
    broker = new_jetstream(f"max_payload: 16MB\n{settings}")
    [(record, progress)] = numbered(broker, [1])
    record = record._replace(value=record.value.ljust(12_000_000))  # More than the sockets hold.
    with run_proxy(f"port={broker.server.port}") as proxy, trio.fail_after(25):
        urls = [f"nats://127.0.0.1:{proxy.port}", broker.server.url]
        async with broker.open(urls, dont_randomize=True, ping_interval=0.5, tls=context) as sink:
            await sink.start(broker.prefix)
            proxy.refuse = True
            proxy.freeze()
            await sink.write([(record, progress)], progress)
    broker.server.stop()
    broker.server.config = "max_payload: 16MB"
    broker.server.start()
    assert inserted(await broker.records()) == [1]
