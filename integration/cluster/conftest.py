from contextlib import ExitStack

import pytest

from gpool.testing import temporary_server

from ..support.servers import run_sql
from .helpers import QUIET, SCHEMA


@pytest.fixture(scope="package")
def _shared_servers():
    with ExitStack() as stack:
        primary = stack.enter_context(temporary_server(**QUIET))
        run_sql(primary.conninfo, SCHEMA)
        yield (
            primary,
            stack.enter_context(primary.standby()),
            stack.enter_context(primary.standby()),
        )


@pytest.fixture
def servers(_shared_servers):
    """A primary and two standbys that tests share. Only replay may be paused."""
    yield _shared_servers
    for standby in _shared_servers[1:]:
        run_sql(standby.conninfo, "SELECT pg_wal_replay_resume()")


@pytest.fixture
def primary(new_server):
    """A primary of the test's own."""
    server = new_server(**QUIET)
    run_sql(server.conninfo, SCHEMA)
    return server
