import pytest

from .helpers import Source


@pytest.fixture
def source(dsn):
    return Source(dsn)


@pytest.fixture
def role(source):
    """The name of a role that may replicate and nothing else. Its password is "secret"."""
    name = f"{source.slot}_role"
    source.sql(f"CREATE ROLE {name} LOGIN REPLICATION PASSWORD 'secret'")
    yield name
    source.sql(f"DROP OWNED BY {name}; DROP ROLE {name}")
