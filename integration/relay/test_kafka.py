"""Errors that librdkafka's mock broker can be made to give.

The mock shows aborted records. So these tests count what a retry sends, and fail requests that
come before any record is stored wherever they can.
"""

import socket
from traceback import format_exception

import pytest
import trio
from confluent_kafka import KafkaError

import gpool
from gpool.cdc import PositionLostError
from gpool.relay import BrokerError, FencedError, RecordTooLargeError, _kafka_calls, _kafka_client
from gpool.relay._sink import SinkRecord

from ..support.kafka import ADD_PARTITIONS_TO_TXN, END_TXN, INIT_PRODUCER_ID, PRODUCE
from ..support.waiting import until
from .brokers import Kafka, numbered
from .helpers import inserted, relay, relaying


@pytest.fixture
def broker(mock):
    return Kafka(mock.servers)


@pytest.mark.parametrize(
    ("request_key", "code"),
    [
        (PRODUCE, KafkaError.NOT_ENOUGH_REPLICAS),
        (PRODUCE, KafkaError.INVALID_PRODUCER_EPOCH),
        (ADD_PARTITIONS_TO_TXN, KafkaError.PRODUCER_FENCED),  # As after a transaction's timeout.
        (END_TXN, KafkaError.COORDINATOR_NOT_AVAILABLE),
        (END_TXN, KafkaError.PRODUCER_FENCED),  # The mock then shows it as committed.
    ],
)
async def test_a_failure_with_no_rival_is_overcome(broker, mock, request_key, code):
    async with broker.open() as sink:
        await sink.start(broker.prefix)
        mock.fail_next(request_key, code)
        await sink.write(numbered(broker, [1]), "one")
        await sink.write(numbered(broker, [2]), "two")
        assert await sink.start(broker.prefix) == "two"
    assert sorted(inserted(await broker.records())) == [1, 2]


async def test_a_fenced_relay_stops_and_leaves_its_successor_alone(broker, mock):
    async with broker.open() as sink, broker.open() as successor:
        await sink.start(broker.prefix)
        await sink.write(numbered(broker, [1]), "one")
        assert await successor.start(broker.prefix) == "one"
        mock.fail_next(ADD_PARTITIONS_TO_TXN, KafkaError.PRODUCER_FENCED)
        # If it started a new producer, which would fence the successor, it would get this error.
        mock.fail_next(INIT_PRODUCER_ID, KafkaError.CLUSTER_AUTHORIZATION_FAILED)
        with pytest.raises(FencedError):
            await sink.write(numbered(broker, [2]), "two")
    assert inserted(await broker.records()) == [1]


@pytest.mark.parametrize(
    ("code", "error", "message"),
    [
        (KafkaError.MSG_SIZE_TOO_LARGE, RecordTooLargeError, 'items with key {"id":1}'),
        (KafkaError.TOPIC_AUTHORIZATION_FAILED, BrokerError, "authorization"),
    ],
)
async def test_a_refused_record_moves_no_progress(broker, mock, code, error, message):
    async with broker.open() as sink:
        await sink.start(broker.prefix)
        await sink.write([], "before")
        mock.fail_next(PRODUCE, code)
        with pytest.raises(error, match=message):
            await sink.write(numbered(broker, [1]), "after")
        assert await sink.start(broker.prefix) == "before"


async def test_marks_get_a_key_in_a_topic_that_takes_nothing_without_one(broker, mock):
    mark = SinkRecord(
        f"{broker.prefix}.public.items", None, b'{"op":"t"}', "items", everywhere=True
    )
    async with broker.open() as sink:
        await sink.start(broker.prefix)
        mock.fail_next(PRODUCE, KafkaError.INVALID_RECORD)
        await sink.write([(mark, "")], "one")
        keyed = [record.partition for record in await broker.records() if record.key]
        assert sorted(keyed) == list(range(broker.partitions))
        mock.fail_next(PRODUCE, KafkaError.INVALID_RECORD)
        with pytest.raises(BrokerError, match="validate record"):
            await sink.write([(mark, "")], "two")


async def test_it_waits_out_an_outage_longer_than_a_transaction_may_last(
    source, broker, mock, caplog, monkeypatch
):
    monkeypatch.setattr(_kafka_calls.Patience, "FIRST", 0.5)
    config = {"transaction.timeout.ms": 1000, "reconnect.backoff.max.ms": 100}
    async with relaying(source, broker, sink=config):
        mock.stop()
        source.insert(1, 100)
        end = source.wal_end()
        await until(lambda: "the relay is waiting for Kafka" in caplog.text, 40)
        assert not source.has_confirmed(end)
        mock.start()
    assert sorted(inserted(await broker.records())) == list(range(1, 101))


async def test_cancelling_does_not_wait_for_a_silent_broker(source, broker, mock, monkeypatch):
    monkeypatch.setattr(_kafka_calls.Patience, "FIRST", 600)
    commits, commit = [], _kafka_client.KafkaClient.commit
    with trio.fail_after(40):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(relay, source, broker, {"transaction.timeout.ms": 600_000})
            await source.caught_up()
            mock.slow_down(600_000)
            monkeypatch.setattr(
                _kafka_client.KafkaClient, "commit", lambda *a: commits.append(1) or commit(*a)
            )
            source.insert(1, 1)
            end = source.wal_end()
            with trio.move_on_after(1):  # A heartbeat's transaction may be the one that is stuck.
                await until(lambda: commits)
            nursery.cancel_scope.cancel()
    assert not source.has_confirmed(end)


async def test_a_partition_that_has_shrunk_is_an_error(broker):
    """The mock cannot lose records, so the relay is made to remember more than were stored."""
    for topic in ("public.items", "progress"):
        async with broker.open() as sink:
            await sink.start(broker.prefix)
            for partition in range(4):
                sink._client._committed[f"{broker.prefix}.{topic}", partition] = 1000
            with pytest.raises(PositionLostError, match=topic):
                await sink.write(numbered(broker, [1]), "one")


async def test_the_progress_is_found_behind_many_other_offsets(broker):
    async with broker.open() as sink:
        assert await sink.start(broker.prefix) is None
        for number in range(40):
            await sink.write([], f"number {number}")
        assert await sink.start(broker.prefix) == "number 39"


async def test_keys_go_where_java_puts_them(broker):
    # Java's murmur2 of each, from the tests of Kafka's own Utils class.
    hashes = {b"21": -973932308, b"foobar": -790332482, b"abc": 479470107}
    async with broker.open() as sink:
        await sink.start(broker.prefix)
        for key, value in hashes.items():
            topic = f"{broker.prefix}.{key.decode()}"
            await sink.write([(SinkRecord(topic, key, None, ""), "")], "")
            written = [place for place in sink._client._committed if place[0] == topic]
            assert written == [(topic, (value & 0x7FFFFFFF) % 4)]


async def test_a_mark_s_key_has_a_schema_if_its_value_has(broker, mock):
    value = b'{"schema":{},"payload":{"op":"t"}}'
    mark = SinkRecord(f"{broker.prefix}.public.items", None, value, "items", everywhere=True)
    async with broker.open() as sink:
        await sink.start(broker.prefix)
        mock.fail_next(PRODUCE, KafkaError.INVALID_RECORD)
        await sink.write([(mark, "")], "one")
    keys = [record.key for record in await broker.records() if record.key]
    assert keys and all(key["schema"]["type"] == "string" and key["payload"] for key in keys)


async def test_one_broker_that_is_down_does_not_keep_it_from_a_slow_one(mock):
    mock.slow_down(400)
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        broker = Kafka(f"127.0.0.1:{unused.getsockname()[1]},{mock.servers}")
        async with broker.open() as sink:
            mock.slow_down(0)
            assert await sink.start(broker.prefix) is None


@pytest.mark.parametrize("name", ["bootstrap.servers", "metadata.broker.list"])
@pytest.mark.parametrize("login", ["app:SECRET@{}", "SASL_SSL://app:SECRET@{}", "{};pwd=SECRET"])
async def test_a_password_among_the_servers_is_never_shown(broker, mock, name, login, capfd):
    with pytest.raises(gpool.InvalidConfigError, match=r"sasl\.password") as caught:
        async with broker.open(**{name: login.format(mock.servers)}):
            pass
    assert "SECRET" not in "".join(format_exception(caught.value)) + capfd.readouterr().err


async def test_a_broker_that_cannot_be_reached_is_an_error_on_opening():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        broker = Kafka(f"127.0.0.1:{unused.getsockname()[1]}")
        with pytest.raises(gpool.ConnectError, match="refused"):
            async with broker.open():
                pass
        with pytest.raises(gpool.InvalidConfigError, match=r"sasl\.passwrd"):
            async with broker.open(**{"sasl.passwrd": "secret"}):
                pass
