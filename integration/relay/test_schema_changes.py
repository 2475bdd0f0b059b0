"""Migrations, as a consumer finds them when the subscriber has `schema_changes`."""

import pytest

from .helpers import ITEMS, die_after, relaying, rows_of

TRACKING = {"schema_changes": True}


def changes(records, partition=0):
    return [r.value for r in records if r.op == "s" and r.partition == partition]


async def test_a_migration_comes_in_order_with_its_rows_in_every_partition(source, broker):
    source.sql("CREATE DOMAIN age AS int")
    source.insert(1, 20)
    async with relaying(source, broker, subscriber=TRACKING):
        source.sql("""
            UPDATE items SET note = 'old';
            ALTER TABLE items DROP note, ADD years age;
            UPDATE items SET years = 42
        """)
    records = await broker.records(ITEMS)
    for partition in range(broker.partitions):
        here = [record for record in records if record.partition == partition]
        rows = sum(record.op == "r" for record in here)
        assert "".join(r.op for r in here) == f"st{'r' * rows}{'u' * rows}s{'u' * rows}"
    assert rows_of(records) == {id: {"id": id, "years": 42} for id in range(1, 21)}

    first, second = changes(records)
    assert (first["change"]["previous"], first["source"]["snapshot"]) == (None, "true")
    assert (second["before"], second["after"], second["source"]["snapshot"]) == (
        None,
        None,
        "false",
    )
    assert second["change"] == {
        "previous": {"schema": "public", "table": "items"},
        "dropped": False,
        "dropped_columns": ["note"],
        "renamed_columns": {},
        "added_columns": ["years"],
        "retyped_columns": [],
    }
    assert second["columns"] == [
        {"name": "id", "type": "integer", "in_key": True},
        {"name": "years", "type": "public.age", "in_key": False},
    ]


async def test_a_rename_is_told_once_to_both_topics_though_the_relay_dies_between(source, broker):
    async with relaying(source, broker, subscriber=TRACKING):
        pass
    source.sql("ALTER TABLE items RENAME TO goods; INSERT INTO goods VALUES (1); DROP TABLE goods")
    await die_after(source, broker, 1, **TRACKING)
    async with relaying(source, broker, subscriber=TRACKING):
        pass

    def story(records):
        return [(v["source"]["table"], v["change"]["dropped"]) for v in changes(records)]

    assert story(await broker.records(ITEMS)) == [("items", False), ("goods", False)]
    goods = await broker.records("public.goods")
    assert story(goods) == [("goods", False), ("goods", True)]
    assert rows_of(goods).keys() == {1}


async def test_a_rewritten_table_is_loaded_again_though_the_relay_dies_in_that(source, jetstream):
    source.insert(1, 20)
    async with relaying(source, jetstream, subscriber=TRACKING):
        pass
    source.sql("ALTER TABLE items ADD n int DEFAULT 7; DELETE FROM items WHERE id > 10")
    for records in (1, 4):
        await die_after(source, jetstream, records, **TRACKING)
    source.sql("DELETE FROM items WHERE id = 1")
    async with relaying(source, jetstream, subscriber=TRACKING):
        pass
    records = await jetstream.records(ITEMS)
    assert rows_of(records) == {id: {"id": id, "note": None, "n": 7} for id in range(2, 11)}
    assert [value["change"]["added_columns"] for value in changes(records)] == [[], ["n"]]


@pytest.mark.parametrize("why", ["it was cut short", "the slot was dropped"])
async def test_a_load_that_starts_over_names_the_tables_that_have_gone(source, jetstream, why):
    source.insert(1, 20)
    if why == "it was cut short":
        await die_after(source, jetstream, 5, **TRACKING)
    else:
        async with relaying(source, jetstream, subscriber=TRACKING):
            pass
        source.sql("SELECT pg_drop_replication_slot(%s)", source.slot)
    source.sql("ALTER TABLE items RENAME TO goods")
    async with relaying(source, jetstream, subscriber=TRACKING):
        pass
    told = changes(await jetstream.records(ITEMS))
    assert [value["change"]["dropped"] for value in told] == [False, True]
    assert len(rows_of(await jetstream.records("public.goods"))) == 20
