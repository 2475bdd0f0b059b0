"""Loads in chunks, as consumers find them."""

import pytest
import trio

from gpool.cdc import PositionLostError
from gpool.relay import mask, run

from .helpers import ITEMS, Death, die_after, relay, steering

CHUNKS = {"incremental": True}
SMALL = {"chunk_size": 10}
TRACKING = {"schema_changes": True}


def rows_by_the_rules(records):
    """Do what the manual tells a consumer of a load in chunks to."""
    partitions = {}
    for record in records:
        rows = partitions.setdefault(record.partition, {})
        if record.op == "t":
            rows.clear()
        elif record.op == "d":
            rows.pop(record.key["id"], None)
        elif record.op in ("c", "r") or (record.op == "u" and record.key["id"] in rows):
            rows[record.key["id"]] = record.value["after"]["note"]
    return {id: note for rows in partitions.values() for id, note in rows.items()}


async def test_a_relay_that_dies_goes_on_with_its_load_while_the_table_is_written(source, broker):
    source.insert(1, 100)
    for death in range(1, 5):
        await die_after(source, broker, 24, run=CHUNKS, **SMALL)
        source.sql("UPDATE items SET note = %s WHERE id IN (1, 99)", f"death {death}")
        source.sql("UPDATE items SET id = -id WHERE id = %s", 90 + death)
        source.sql("DELETE FROM items WHERE id = %s", 80 + death)
    async with steering(source, broker, subscriber=SMALL, **CHUNKS):
        pass
    records = await broker.records(ITEMS)
    assert rows_by_the_rules(records) == dict(source.sql("SELECT * FROM items"))

    marks = [record.value["source"]["snapshot"] for record in records if record.op == "t"]
    loaded = [record.value["source"] for record in records if record.op == "r"]
    assert marks == ["true"] * broker.partitions
    assert len(loaded) <= 100 + 4 * 10 + 2 * 4  # A chunk for each death, and the keys that moved.
    assert {(each["snapshot"], each["lsn"]) for each in loaded} == {("true", None)}
    notes = [r.value["after"]["note"] for r in records if r.op == "u" and r.key == {"id": 99}]
    assert notes == [f"death {death}" for death in range(1, 5)]


async def test_a_relay_that_dies_before_its_first_record_loads_when_it_is_back(source, own_sink):
    class FirstWriteOnly:
        """Stores that a load has begun, and then not even a heartbeat."""

        def __init__(self, sink):
            self.start, self.check_fence = sink.start, sink.check_fence
            self._writes = [sink.write]

        async def write(self, records, progress):
            if not self._writes:
                raise Death
            await self._writes.pop()(records, progress)

    source.insert(1, 5)
    async with source.subscriber() as subscriber, own_sink.open() as sink:
        with pytest.raises(Death):
            await run(subscriber, FirstWriteOnly(sink), topic_prefix=own_sink.prefix, **CHUNKS)
    async with steering(source, own_sink, **CHUNKS):
        pass
    assert "".join(record.op for record in await own_sink.records()) == "trrrrr"


async def test_a_slot_with_no_checkpoint_is_still_an_error(source, own_sink):
    async with source.subscriber() as subscriber:
        await subscriber.create_slot(source.slot)
    with pytest.raises(PositionLostError, match="no checkpoint"), trio.fail_after(30):
        await relay(source, own_sink, **CHUNKS)


async def test_a_table_with_no_key_is_loaded_whole_and_its_end_gives_no_record(source, own_sink):
    source.sql("CREATE TABLE log (id int); ALTER TABLE log REPLICA IDENTITY FULL")
    source.sql("INSERT INTO log VALUES (1), (1)")
    async with steering(source, own_sink, **CHUNKS):
        pass
    assert "".join(record.op for record in await own_sink.records("public.log")) == "trr"


async def test_a_dropped_slot_gives_a_new_load_that_names_the_tables_that_went(source, own_sink):
    source.insert(1, 3)
    async with steering(source, own_sink, subscriber=TRACKING, **CHUNKS):
        pass
    source.sql("SELECT pg_drop_replication_slot(%s)", source.slot)
    source.sql("ALTER TABLE items RENAME TO goods")
    async with steering(source, own_sink, subscriber=TRACKING, **CHUNKS):
        pass
    assert (await own_sink.records(ITEMS))[-1].value["change"]["dropped"]
    assert rows_by_the_rules(await own_sink.records("public.goods")).keys() == {1, 2, 3}


@pytest.mark.parametrize("connect_schemas", [False, True])
async def test_a_constant_default_comes_as_fill_unless_it_is_masked(
    source, own_sink, connect_schemas
):
    source.sql("CREATE DOMAIN age AS int")
    source.insert(1, 2)
    options = {"transforms": [mask("items", "note")], "connect_schemas": connect_schemas}
    async with steering(source, own_sink, subscriber=TRACKING, **CHUNKS, **options):
        source.sql("ALTER TABLE items DROP note")
        source.sql("""
            ALTER TABLE items ADD note text DEFAULT 'SECRET', ADD years age DEFAULT 42,
                ADD born date DEFAULT '1970-01-08'
        """)
    values = [record.value for record in await own_sink.records()]
    payloads = [value["payload"] for value in values] if connect_schemas else values
    assert "".join(value["op"] for value in payloads) == "strrss"
    assert [value["change"]["fill"] for value in payloads if value["op"] == "s"] == [
        {},
        {},
        {"years": 42, "born": 7 if connect_schemas else "1970-01-08Z"},
    ]
    assert "note" not in repr(values) and "SECRET" not in repr(values)
