from contextlib import ExitStack, contextmanager

import psycopg
import pytest
from psycopg.conninfo import make_conninfo

from ..sink import Sink


@pytest.fixture
def sink():
    return Sink()


@pytest.fixture
def session(source):
    """Opens connections that last for the test, and commit each statement unless told to begin."""
    with ExitStack() as stack:
        yield lambda dsn=source.dsn: stack.enter_context(psycopg.connect(dsn, autocommit=True))


@pytest.fixture
def new_role(source):
    """Makes roles that last for the test. `new_role(options)` gives a name and a way to connect."""
    names = (f"{source.slot}_{number}" for number in range(99))

    @contextmanager
    def role(options):
        name = next(names)
        source.sql(f"CREATE ROLE {name} LOGIN PASSWORD 'secret' {options}")
        yield name, make_conninfo(source.dsn, user=name, password="secret")
        source.sql(f"REASSIGN OWNED BY {name} TO current_user; DROP OWNED BY {name}")
        source.sql(f"DROP ROLE {name}")

    with ExitStack() as stack:
        yield lambda options="": stack.enter_context(role(options))
