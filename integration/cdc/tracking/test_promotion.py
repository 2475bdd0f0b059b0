"""Between a primary's end and a standby's promotion, a stream's own writes reach a standby."""

from contextlib import asynccontextmanager

import psycopg
import pytest

from gpool import ConnectError
from gpool.cdc import ServerConfigError
from gpool.postgres._source.connection import NotPrimaryError

from ...support.proxy import run_proxy
from ...support.waiting import until
from ..helpers import Source
from ..test_migrations import apply_until, following
from ..test_standbys import replayed
from .helpers import converge, loaded, summary, unseen

DDL = "ALTER TABLE items ADD a int"
# Each makes the stream write: to save its memory, to have a table announced, and for a watermark.
CAUSES = {
    "migration": (lambda source, _: source.sql(DDL), ["schema items"]),
    "net": (lambda source, _: source.sql(unseen(DDL)), ["schema items", "snapshot items"]),
    "load": (lambda _, stream: stream.request_snapshot("items"), ["snapshot items"]),
}


@pytest.fixture
def site(new_server, new_standby):
    """A source, its standby, and a proxy for `control_conninfo` that leads to the source."""
    primary = new_server()
    source = Source(primary.conninfo)
    source.insert(1)
    with run_proxy(primary.conninfo) as proxy:
        yield source, new_standby(primary), proxy


@asynccontextmanager
async def writing_to_the_standby(site, sink, cause, **options):
    (source, standby, proxy), (act, _) = site, CAUSES[cause]
    options |= {"control_conninfo": proxy.dsn, "incremental": True}
    async with loaded(source, sink, **options) as stream:
        await replayed(source, standby)
        proxy.point_at(standby.conninfo)
        proxy.cut()
        act(source, stream)
        yield stream


@pytest.mark.parametrize("cause", CAUSES)
async def test_a_stream_waits_for_a_server_that_takes_its_writes(site, sink, cause, monkeypatch):
    refusals = []
    monkeypatch.setattr(NotPrimaryError, "__init__", lambda _, text: refusals.append(text))
    (source, _, proxy), (_, expected) = site, CAUSES[cause]
    async with writing_to_the_standby(site, sink, cause, patience=60) as stream:
        await until(lambda: len(refusals) > 1)
        proxy.point_at(source.dsn)
        events = await apply_until(stream, sink, lambda event: summary([event]) == expected[-1:])
        with psycopg.connect(source.dsn, autocommit=True) as admin:
            assert summary(events + await converge(source, admin, stream, sink)) == expected


@pytest.mark.parametrize("cause", CAUSES)
async def test_a_stream_raises_if_no_such_server_comes(site, sink, cause):
    async with writing_to_the_standby(site, sink, cause, reconnect_timeout=0.3) as stream:
        kind = ConnectError if cause == "load" else ServerConfigError
        with pytest.raises(kind, match="point control_conninfo at it"):
            async for _ in stream:
                pass


async def test_a_stream_that_starts_with_a_standby_raises_at_once(site, sink):
    source, standby, _ = site
    await source.prepare(schema_changes=True, slot_name="installer")
    await replayed(source, standby)
    options = {"control_conninfo": standby.conninfo, "reconnect_timeout": None}
    with pytest.raises(ServerConfigError, match="point control_conninfo at it"):
        async with following(source, sink, **options) as stream:
            await anext(stream)
