"""Migrations and loads in chunks: the copy ends equal, and a load starts over only if it must."""

import pytest
import trio

from gpool.cdc import Op

from .chunks import is_read
from .helpers import is_load_end
from .sink import Sink, contents_of
from .test_migrations import apply_until, following, publication, tables_with

__all__ = ["publication"]

pytestmark = pytest.mark.filterwarnings("ignore::gpool.cdc.PublicationWarning")


async def catch_up(stream, sink):
    events = []

    def note(event):
        events.append(event)

    async with trio.open_nursery() as nursery:
        nursery.start_soon(apply_until, stream, sink, note)
        await stream.caught_up()
        nursery.cancel_scope.cancel()
    return events


@pytest.mark.slow
async def test_migrations_during_loads_that_keep_being_left(source, admin, publication):
    (options, migrations), sink = publication, Sink()
    options |= {"incremental": True, "chunk_size": 1, "patience": 90}
    async with following(source, sink, **options) as stream:
        await apply_until(stream, sink, lambda event: event.op is Op.READ)
    options |= {"create_publication": False, "tables": [], "schemas": []}
    for number, (migration, _, _) in enumerate(migrations):
        with admin.transaction():
            admin.execute(migration)
        if number % 6 == 0:
            source.sql("SELECT pg_logical_emit_message(true, 'mark', '')")
            async with following(source, sink, **options) as stream:
                await apply_until(stream, sink, lambda event: event.prefix == "mark")
                with trio.move_on_after(0.2):  # It may leave anywhere, or when nothing is due.
                    await apply_until(stream, sink, lambda event: event.op is Op.READ)
    async with following(source, sink, **options) as stream:
        await catch_up(stream, sink)
    assert sink.contents() == contents_of(admin)


STARTS_OVER = {
    "ALTER TABLE items ADD n int DEFAULT 7": False,
    "ALTER TABLE items RENAME id TO number; ALTER TABLE items RENAME TO things": False,
    "ALTER TABLE items DROP name; ALTER TABLE items REPLICA IDENTITY FULL": False,
    "ALTER TABLE other ALTER id TYPE int8; TRUNCATE other": False,
    "ALTER TABLE items ADD n float8 DEFAULT random()": True,
    "ALTER TABLE items ALTER id TYPE text": True,
    "ALTER TABLE items DROP CONSTRAINT items_pkey, ADD PRIMARY KEY (name, id)": True,
}


@pytest.mark.parametrize("ddl", STARTS_OVER)
async def test_a_load_starts_over_only_if_it_must(source, admin, ddl):
    source.sql("CREATE TABLE other (id int PRIMARY KEY)")
    source.insert(1, 40)
    sink = Sink()
    options = {"tables": ["items", "other"], "incremental": True, "chunk_size": 4, "buffer": 1}
    async with following(source, sink, **options) as stream:
        await apply_until(stream, sink, is_read("items", "10"))
        script = f"UPDATE items SET id = 0 WHERE id = 39; {ddl}"
        await trio.to_thread.run_sync(source.sql, script)
        events = await apply_until(stream, sink, is_load_end)
    assert sink.contents() == contents_of(admin)
    restarted = set(tables_with(Op.SNAPSHOT, events).split()) - {"other"}
    assert bool(restarted) == STARTS_OVER[ddl]


async def test_a_table_that_is_dropped_during_its_load_lapses(source, admin):
    source.insert(1, 40)
    sink = Sink()
    async with following(source, sink, incremental=True, chunk_size=4, buffer=1) as stream:
        await apply_until(stream, sink, is_read("items", "10"))
        await trio.to_thread.run_sync(source.sql, "DROP TABLE items")
        events = await apply_until(stream, sink, is_load_end)
    assert sink.contents() == contents_of(admin) == {}
    assert not tables_with(Op.LOADED, events)
