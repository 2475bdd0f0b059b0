"""Every target follows migrations, and destroys nothing that the mirror did not write."""

import pytest
import trio

from gpool.mirror import MirrorWarning

from ..cdc import test_migrations as stream
from ..support.waiting import until
from .helpers import assert_equal, catch_up, mirroring, refusal, start_over

pytestmark = pytest.mark.filterwarnings("ignore::gpool.cdc.PublicationWarning")
lenient = pytest.mark.filterwarnings("ignore::gpool.mirror.MirrorWarning")

KEYS = [
    "CREATE TABLE k (a int, b int, n int, PRIMARY KEY (a, b)); ALTER PUBLICATION pub ADD TABLE k",
    "INSERT INTO k VALUES (1, 1, 1); UPDATE k SET n = 2",
    "ALTER TABLE k ALTER n TYPE text",
    "INSERT INTO k VALUES (2, 2, '007'); UPDATE k SET n = '008' WHERE a = 1",
    "ALTER TABLE k REPLICA IDENTITY FULL, DROP b; ALTER TABLE k ALTER a DROP NOT NULL;"
    "INSERT INTO k VALUES (NULL, 'x'); DELETE FROM k WHERE a = 1",
    "ALTER TABLE k ALTER n TYPE int USING length(n), ADD id serial PRIMARY KEY",
    r"ALTER TABLE k ADD note text DEFAULT E'it''s \\ $1', ADD flag bool DEFAULT false;"
    "INSERT INTO k (note) VALUES (NULL)",
]
BY_NAME = {"tables": ["items", "shop.t", "parts", "parent"]}


def scripts(*lists):
    return [script for each in lists for script, _, _ in each]


@lenient
@pytest.mark.slow
async def test_the_copy_is_equal_after_each_migration(source, copy):
    source.sql(stream.SETUP)
    async with mirroring(source, copy, **BY_NAME) as mirror:
        for script in scripts(stream.MIGRATIONS, stream.BY_NAME) + KEYS:
            source.sql(f"BEGIN; {script}; COMMIT")
            await mirror.caught_up()
            assert_equal(source, copy, script)
        assert await mirror.verify() == []
    assert copy.staging_tables() == []


@lenient
@pytest.mark.postgres(15)
async def test_a_mirror_that_was_away_follows_all_the_migrations_at_once(source, copy):
    source.sql(stream.SETUP)
    await catch_up(source, copy, tables=[], schemas=["public", "shop"])
    for script in scripts(stream.MIGRATIONS, stream.WHOLESALE):
        source.sql(f"BEGIN; {script}; COMMIT")
    await catch_up(source, copy, create_publication=False)
    assert_equal(source, copy)


async def test_a_table_can_be_reloaded_under_its_new_name(source, copy):
    source.insert(1)
    async with mirroring(source, copy) as mirror:
        source.sql("CREATE SCHEMA moved; ALTER TABLE items SET SCHEMA moved")
        await mirror.caught_up()
        mirror.reload("moved.items")
        await mirror.caught_up()
        assert mirror.statistics().loaded_rows == 2


async def test_a_constant_default_needs_no_load(source, copy):
    source.insert(1, 5)
    await catch_up(source, copy)
    source.sql("ALTER TABLE items ADD n int DEFAULT 7; INSERT INTO items VALUES (6, 'x', NULL)")
    assert (await catch_up(source, copy)).loaded_rows == 0
    assert_equal(source, copy)


async def test_a_table_is_migrated_in_the_middle_of_its_load(source, copy):
    source.insert(1, 3000)
    async with mirroring(source, copy, wait=False, chunk_size=20) as mirror:
        await until(lambda: mirror.statistics().loaded_rows)
        script = """
            ALTER TABLE items ADD n int DEFAULT 7; ALTER TABLE items RENAME id TO key;
            UPDATE items SET n = 8 WHERE key % 100 = 1; ALTER TABLE items RENAME TO things"""
        await trio.to_thread.run_sync(source.sql, script)
        await mirror.caught_up()
        assert_equal(source, copy)


async def test_a_fixed_schema_stops_at_a_migration_until_the_mirror_starts_over(source, copy):
    fixed = {"schema_changes": False}
    source.sql("CREATE TABLE late (id int PRIMARY KEY); INSERT INTO late VALUES (1)")
    source.insert(1)
    await catch_up(source, copy, **fixed)
    source.sql("ALTER PUBLICATION pub ADD TABLE late")
    await catch_up(source, copy, **fixed)
    assert_equal(source, copy)
    source.sql("ALTER TABLE items ADD n int DEFAULT 7; INSERT INTO items VALUES (2)")
    for _ in range(2):
        message = await refusal(source, copy, **fixed)
        assert "public.items has changed its columns" in message and "start_over" in message
    source.sql("ALTER PUBLICATION pub DROP TABLE late")
    await start_over(source, copy, **fixed)
    assert copy.sql("SELECT id FROM public.items") == [(1,)]
    await catch_up(source, copy, **fixed)
    assert_equal(source, copy)


async def test_only_an_empty_table_that_fits_is_adopted_and_it_is_never_dropped(source, copy):
    source.insert(1, 2)
    copy.sql("CREATE SCHEMA IF NOT EXISTS public; CREATE TABLE public.items (id int, name date)")
    copy.sql("INSERT INTO public.items VALUES (9, NULL)")
    assert "public.items has rows" in await refusal(source, copy)
    assert copy.sql("SELECT id FROM public.items") == [(9,)]
    copy.sql("DELETE FROM public.items")
    assert "'name'" in await refusal(source, copy)
    copy.sql("DROP TABLE public.items; CREATE TABLE public.items (name text, id int)")
    async with mirroring(source, copy) as mirror:
        assert_equal(source, copy)
        source.sql("DROP TABLE items")
        with pytest.warns(MirrorWarning, match="public.items, so that keeps its rows"):
            await mirror.caught_up()
    assert copy.sql("SELECT id FROM public.items ORDER BY id") == [(1,), (2,)]


async def test_a_rename_does_not_replace_the_users_table(source, copy):
    source.insert(1)
    await catch_up(source, copy)
    copy.sql("CREATE TABLE public.things (precious int)")
    source.sql("ALTER TABLE items RENAME TO things")
    assert "public.things is in the way" in await refusal(source, copy, create_publication=False)
    copy.sql("DROP TABLE public.things")
    await catch_up(source, copy, create_publication=False)
    assert_equal(source, copy)


async def test_a_generated_column_that_is_not_sent_gives_a_warning(source, copy):
    source.sql("ALTER TABLE items ADD twice int GENERATED ALWAYS AS (id * 2) STORED")
    with pytest.warns(MirrorWarning, match="generated column 'twice' of public.items"):
        await catch_up(source, copy)
