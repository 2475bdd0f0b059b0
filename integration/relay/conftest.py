"""GPOOL_TEST_KAFKA names a real Kafka broker, to use in place of the mock where a test can."""

import os
from contextlib import ExitStack

import pytest

from ..support.kafka import run_mock_kafka
from ..support.nats import run_nats
from .brokers import JetStream, Kafka
from .helpers import Source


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


@pytest.fixture
def kafka(request):
    return Kafka(os.environ.get("GPOOL_TEST_KAFKA") or request.getfixturevalue("mock").servers)


@pytest.fixture(params=["jetstream", "kafka"])
def broker(request):
    return request.getfixturevalue(request.param)
