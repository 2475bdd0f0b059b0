"""Changes of which no event tells the whole story, and things that are not the mirror's."""

import pytest

from gpool.cdc import PositionLostError
from gpool.mirror import DriftError, MirrorWarning

from .helpers import assert_equal, catch_up, mirroring, refusal, running, subscriber_of

pytestmark = pytest.mark.filterwarnings("ignore::gpool.cdc.PublicationWarning")


async def test_an_update_without_its_old_row_gives_a_load(source, copy):
    source.sql("""
        CREATE TABLE parts (id int PRIMARY KEY, n int) PARTITION BY RANGE (id);
        ALTER TABLE parts REPLICA IDENTITY FULL""")
    async with mirroring(source, copy, tables=["parts"]) as mirror:
        source.sql("CREATE TABLE rest PARTITION OF parts DEFAULT; INSERT INTO parts VALUES (2, 1)")
        source.sql("UPDATE parts SET n = 50")
        with pytest.warns(MirrorWarning, match="REPLICA IDENTITY FULL"):
            await mirror.caught_up()
        assert_equal(source, copy)


async def test_a_fixed_schema_follows_tables_that_come_and_go(source, copy):
    source.sql("CREATE TABLE late (id int PRIMARY KEY); INSERT INTO late VALUES (1)")
    async with subscriber_of(source, schema_changes=False) as subscriber, copy.open() as target:
        async with running(subscriber, target) as mirror:
            await mirror.caught_up()
            await subscriber.remove_tables("items")
            source.insert(1)
            await subscriber.add_tables("items", "late")
            await mirror.caught_up()
            assert_equal(source, copy)
            await subscriber.remove_tables("late")
            await mirror.caught_up()
            assert_equal(source, copy)
            assert mirror.statistics().loaded_rows == 2


@pytest.mark.parametrize("schema_changes", [True, False])
async def test_a_run_that_was_refused_has_no_claim_on_the_slot(source, pg_copy, schema_changes):
    pg_copy.sql("CREATE TABLE items AS SELECT 1 AS id")
    assert "has rows" in await refusal(source, pg_copy, schema_changes=schema_changes)
    assert source.slots() == []
    await source.prepare()
    assert "another slot_name" in await refusal(source, pg_copy, PositionLostError)


async def test_a_table_that_the_user_has_put_in_the_copys_place_keeps_its_rows(source, copy):
    source.insert(1)
    await catch_up(source, copy)
    copy.sql("DROP TABLE public.items; CREATE TABLE public.items AS SELECT 9 AS id, 'mine' AS name")
    source.sql("DELETE FROM items")
    await refusal(source, copy, DriftError)
    assert "somebody else's" in await refusal(source, copy)
    assert copy.sql("SELECT name FROM public.items") == [("mine",)]


async def test_the_users_column_outlasts_a_retype_and_a_computed_one_does_not(source, pg_copy):
    source.insert(1)
    async with mirroring(source, pg_copy) as mirror:
        pg_copy.sql("ALTER TABLE items ADD note text, ADD d int GENERATED ALWAYS AS (id) STORED")
        pg_copy.sql("UPDATE items SET note = 'mine'")
        source.sql("ALTER TABLE items ALTER name TYPE int USING length(name)")
        await mirror.caught_up()
        source.sql("ALTER TABLE items ADD d int")
        await mirror.caught_up()
    assert pg_copy.sql("TABLE items") == [(1, 1, "mine", None)]


async def test_a_cutover_has_every_label_and_hears_of_another_order(source, pg_copy):
    source.sql("CREATE TYPE mood AS ENUM ('a', 'b'); ALTER TABLE items ADD m mood")
    async with mirroring(source, pg_copy) as mirror:
        source.sql("ALTER TYPE mood ADD VALUE 'c'")
        await mirror.copy_sequences()
        assert pg_copy.sql("SELECT enum_range(NULL::mood)::text") == [("{a,b,c}",)]
        swap = [("a", "x"), ("b", "a"), ("x", "b")]
        source.sql("".join(f"ALTER TYPE mood RENAME VALUE '{a}' TO '{b}';" for a, b in swap))
        with pytest.warns(MirrorWarning, match="another order"):
            await mirror.caught_up()


async def test_a_reload_follows_its_table_through_a_rename_and_an_outage(source, pg_copy):
    source.insert(1)
    async with mirroring(source, pg_copy) as mirror:
        source.sql("ALTER TABLE items RENAME TO things")
        mirror.reload("items")
        await mirror.caught_up()
        pg_copy.sql("""
            SELECT pg_terminate_backend(pid) FROM pg_stat_activity
            WHERE datname = current_database() AND pid <> pg_backend_pid()""")
        source.sql("INSERT INTO things VALUES (2)")
        await mirror.caught_up()
        assert_equal(source, pg_copy)


async def test_new_schemas_can_be_used_in_the_transaction_that_needs_them(source, pg_copy):
    schemas = [f"s{number}" for number in range(6)]
    for schema in schemas:
        source.sql(f"CREATE SCHEMA {schema}; CREATE TABLE {schema}.t (id int PRIMARY KEY, n int)")
    await catch_up(source, pg_copy, tables=[(schema, "t") for schema in schemas])
    assert_equal(source, pg_copy)
