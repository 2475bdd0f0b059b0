"""GPOOL_TEST_KAFKA puts a real Kafka broker in the mock's place, wherever a test can use one.

It is `host:port`, or `own` for a broker that the tests start, as `make test-kafka` has them do.
"""

import os
from contextlib import ExitStack

import pytest

from ..support.kafka import run_mock_kafka
from ..support.nats import run_nats
from .brokers import JetStream, Kafka
from .helpers import Source
from .own_sink import OwnSink
from .shared_kafka import run_shared_kafka

# These need Java or Go, which `make test` does not.
collect_ignore = []
if os.environ.get("GPOOL_TEST_KAFKA") != "own":
    collect_ignore.append("java")
if not os.environ.get("GPOOL_NATS_SERVER"):
    collect_ignore.append("atomic")


@pytest.fixture
def source(dsn):
    return Source(dsn)


@pytest.fixture
def new_jetstream():
    """Starts a server of the test's own: `new_jetstream(config)`."""
    with ExitStack() as stack:
        yield lambda config="": JetStream(*stack.enter_context(run_nats(config=config)))


@pytest.fixture
def jetstream(new_jetstream):
    return new_jetstream()


@pytest.fixture
def mock():
    with run_mock_kafka() as mock:
        yield mock


@pytest.fixture(scope="session")
def real_kafka(tmp_path_factory):
    with run_shared_kafka(tmp_path_factory.mktemp("kafka")) as shared:
        yield shared


@pytest.fixture
def kafka(request):
    servers = os.environ.get("GPOOL_TEST_KAFKA")
    if servers == "own":
        servers = request.getfixturevalue("real_kafka").cluster.servers
    return Kafka(servers or request.getfixturevalue("mock").servers)


@pytest.fixture
def own_sink(tmp_path):
    return OwnSink(tmp_path)


@pytest.fixture(params=["jetstream", "kafka", "own_sink"])
def broker(request):
    return request.getfixturevalue(request.param)
