from contextlib import asynccontextmanager

import trio

from ..helpers import is_load_end
from ..sink import Sink, contents_of
from ..test_migrations import apply_until, drain, following
from .consumer import stored_events

_TRIGGERS = [f"gpool_tracking_{name}" for name in ("rewrite", "drop", "end")]


def unseen(sql):
    """Return a transaction in which `sql` fires no trigger, as some services have it do."""
    off = "".join(f"ALTER EVENT TRIGGER {name} DISABLE;" for name in _TRIGGERS)
    on = "".join(f"ALTER EVENT TRIGGER {name} ENABLE ALWAYS;" for name in _TRIGGERS)
    return f"{off} {sql}; {on}"


def site_trigger(body, tag):
    """Return SQL for an event trigger of the site's own, which fires before gpool's."""
    return f"""
        CREATE FUNCTION site() RETURNS event_trigger LANGUAGE plpgsql AS $$ BEGIN {body}; END $$;
        CREATE EVENT TRIGGER a_site ON ddl_command_end WHEN TAG IN ('{tag}') EXECUTE FUNCTION site()
        """


@asynccontextmanager
async def loaded(source, sink, **options):
    """Yield a new stream whose first load is in the sink, and whose slot exists."""
    async with following(source, sink, **options) as stream:
        await apply_until(stream, sink, is_load_end)
        while not source.slot_field("active"):  # noqa: ASYNC110
            await trio.sleep(0.01)
        yield stream


async def load(source, sink, **options):
    async with loaded(source, sink, **options):
        pass


async def converge(source, admin, stream, sink):
    """Apply events until the sink equals the source, and return them."""
    events = await drain(source, stream, sink)
    while sink.contents() != contents_of(admin):
        await trio.sleep(0.1)
        events += await drain(source, stream, sink)
    return events


def stored(path):
    """Return a sink with what `consumer.py` has stored."""
    sink = Sink()
    for event in stored_events(path):
        sink.apply(event)
    return sink


def summary(events):
    """Say which tables had a `SCHEMA` or a load, in order."""
    return [f"{e.op} {e.table}" for e in events if e.op in ("schema", "snapshot")]
