"""Logins in URLs, headers, mirrors of the relay's stream, and errors that pass."""

import json
from traceback import format_exception
from types import SimpleNamespace

import pytest
import trio
from nats.aio.client import Client
from nats.js.api import StreamSource

import gpool
from gpool.relay import BrokerError, _jetstream, _nats_client

from ..support.nats import run_nats
from .brokers import JetStream, numbered
from .helpers import inserted


@pytest.mark.parametrize(
    ("authorization", "login"),
    [
        ('user: app, password: "p@ss"', "app:p%40ss"),
        ('user: app, password: "p@ss"', "app:p@ss"),
        ('user: "a:b", password: "é/,100%"', "a%3Ab:%C3%A9%2F%2C100%"),
        ('token: "t/k"', "t%2Fk"),
    ],
)
async def test_a_login_in_a_url_is_percent_decoded(new_jetstream, authorization, login):
    broker = new_jetstream(f"authorization {{ {authorization} }}")
    address = f"{login}@127.0.0.1:{broker.server.port}"
    async with broker.open(f"nats://{address}, {address}") as sink:
        assert await sink.start(broker.prefix) is None


async def test_a_login_among_the_options_wins_and_urls_may_differ(new_jetstream):
    broker = new_jetstream("authorization { user: app, password: right }")
    host = f"127.0.0.1:{broker.server.port}"
    async with broker.open(f"app:wrong@{host}", user="app", password="right"):
        pass
    async with broker.open([f"app:right@{host}", f"b:other@{host}"], dont_randomize=True):
        pass
    with pytest.raises(gpool.InvalidConfigError, match="the same in every URL"):
        broker.open([f"app:r%69ght@{host}", f"b:other@{host}"])


async def test_a_password_is_never_shown(new_jetstream, capfd, caplog):
    broker = new_jetstream("authorization { user: app, password: right }")
    for form in [
        "nats://app:SECRET@{}",
        "nats://app:SECRET/x@{}",
        "nats://app:x#SECRET@{}",
        "nats://app:[SECRET]@{}",
        "nats://app:SECRET,x@{}",
        "nats://app:SECRET@{}x",
        "nats://{};password=SECRET",
        "http://app:SECRET@{}",
        "app:SECRET?x@{}",
    ]:
        url = form.format(f"127.0.0.1:{broker.server.port}")
        with pytest.raises((gpool.InvalidConfigError, gpool.ConnectError)) as caught:
            async with broker.open(url):
                pass
        error = caught.value
        while error is not None:
            assert "SECRET" not in "".join(format_exception(error)) + repr(error), form
            error = error.__cause__ or error.__context__
    assert "SECRET" not in capfd.readouterr().err + caplog.text


async def test_headers_come_through_as_they_are_or_are_refused(jetstream):
    [(record, progress)] = numbered(jetstream, [1])
    record = record._replace(key=None, headers=(("id", "é: 7".encode()),))
    async with jetstream.open() as sink:
        await sink.start(jetstream.prefix)
        await sink.write([(record, progress)], progress)
        for header in [("nats-rollup", b"all"), ("Gpool-Key", b"1"), ("a", b"Nats-Rollup: all")]:
            with pytest.raises(BrokerError, match="cannot carry"):
                await sink.write([(record._replace(headers=(header,)), "")], "")
            assert await sink.start(jetstream.prefix) == progress
    assert [seen.headers for seen in await jetstream.records()] == [{"id": "é: 7"}]


async def test_the_stream_can_be_mirrored(jetstream):
    async def count(js):
        states = [(await js.stream_info(name)).state for name in (jetstream.prefix, "copy")]
        return [state.messages for state in states]

    mirror = StreamSource(name=jetstream.prefix)
    async with jetstream.open() as sink:
        await sink.start(jetstream.prefix)
        await sink.write(numbered(jetstream, range(1, 101)), "after 100")
        await jetstream.do(lambda js: js.add_stream(name="copy", mirror=mirror))
        await sink.start(jetstream.prefix)
        await sink.write(numbered(jetstream, range(101, 201)), "after 200")
    with trio.fail_after(20):
        while await jetstream.do(count) != [202, 202]:
            await trio.sleep(0.02)


@pytest.mark.parametrize(("code", "err_code"), [(500, 10118), (429, 10167), (400, 10164)])
async def test_an_error_that_passes_is_waited_out(jetstream, monkeypatch, code, err_code):
    """Each request, of whatever kind, gets the error once."""
    request, refused = Client.request, set()

    async def refuse(self, subject, *args, **options):
        if subject in refused:
            return await request(self, subject, *args, **options)
        refused.add(subject)
        error = {"code": code, "err_code": err_code, "description": "not now"}
        return SimpleNamespace(data=json.dumps({"error": error}).encode())

    with monkeypatch.context() as patch:
        patch.setattr(Client, "request", refuse)
        async with jetstream.open() as sink:
            await sink.start(jetstream.prefix)
            await sink.write(numbered(jetstream, [1, 2]), "after 2")
    assert len(refused) >= 4 and inserted(await jetstream.records()) == [1, 2]


async def test_a_stream_whose_one_server_is_down_is_waited_for(monkeypatch):
    async def note(self, reason):
        if (
            getattr(reason.__cause__, "err_code", None) == 10118
            and holder.process.poll() is not None
        ):
            holder.start()
        await wait(self, reason)

    wait = _jetstream.Outage.wait
    monkeypatch.setattr(_jetstream.Outage, "wait", note)
    monkeypatch.setattr(_nats_client, "TIMEOUT", 1)
    with run_nats(3) as servers, trio.fail_after(120):
        broker = JetStream(servers[0])
        async with broker.open() as sink:
            await sink.start(broker.prefix)
            name = (await broker.do(lambda js: js.stream_info(broker.prefix))).cluster.leader
            [holder] = [server for server in servers if server.name == name]
            holder.stop()
            await sink.write(numbered(broker, [1, 2]), "after 2")
        assert inserted(await broker.records()) == [1, 2]
