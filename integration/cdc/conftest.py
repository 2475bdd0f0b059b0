import pytest

from .helpers import Source


@pytest.fixture
def source(dsn):
    return Source(dsn)
