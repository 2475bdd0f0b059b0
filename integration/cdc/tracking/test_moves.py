"""PostgreSQL can leave out the rows of a partitioned table that moves into a published schema."""

import pytest

from ...support.waiting import until
from ..helpers import ids, is_load_end, take
from ..test_migrations import apply_until, drain
from .helpers import loaded, site_trigger, unseen

pytestmark = pytest.mark.postgres(15)

TABLES = """
CREATE SCHEMA outside; CREATE SCHEMA inside;
CREATE TABLE outside.parts (id int PRIMARY KEY) PARTITION BY RANGE (id);
CREATE TABLE outside.rest PARTITION OF outside.parts DEFAULT
"""
MOVE = "ALTER TABLE outside.parts SET SCHEMA inside"
PUBLICATION = "CREATE PUBLICATION pub FOR TABLES IN SCHEMA inside WITH (publish_via_partition_root"


@pytest.mark.parametrize("via_root", [True, False])
@pytest.mark.parametrize("move", [MOVE, unseen(MOVE)], ids=["seen", "unseen"])
async def test_rows_come_after_the_move(source, sink, move, via_root):
    source.sql(f"{TABLES}; {PUBLICATION} = {via_root})")
    async with loaded(source, sink, create_publication=False) as stream:
        source.sql("INSERT INTO outside.parts VALUES (1)")  # The sender learns to leave it out.
        source.sql(move)
        await apply_until(stream, sink, is_load_end)
        source.sql("INSERT INTO inside.parts VALUES (2)")
        assert ids([e for e in await drain(source, stream, sink) if e.op == "insert"]) == [2]


async def test_the_way_round_it_leaves_nothing_behind(source):
    source.sql(f"{TABLES}; {PUBLICATION}); CREATE TABLE audit (tag text)")
    await source.prepare(schema_changes=True, create_publication=False)
    source.sql(site_trigger("INSERT INTO public.audit VALUES (tg_tag)", "CREATE SCHEMA"))
    listing = """SELECT nspname::text FROM pg_namespace UNION SELECT pubname FROM pg_publication
        UNION TABLE audit ORDER BY 1"""
    before = source.sql(listing)
    source.sql(MOVE)
    assert source.sql(listing) == before


async def test_without_tracking_a_warning_names_the_remedy(source, recwarn):
    source.sql(TABLES)
    async with source.stream(tables=[], schemas=["inside"]) as stream:
        source.sql("INSERT INTO outside.parts VALUES (1)")
        source.sql(MOVE)
        await until(lambda: any("has come into a published" in str(w.message) for w in recwarn))
        remedy = 'ALTER PUBLICATION "pub" ADD TABLE inside.parts'
        assert any(remedy in str(warning.message) for warning in recwarn)
        source.sql(remedy)
        source.sql("INSERT INTO inside.parts VALUES (2)")
        assert ids(await take(stream, 1)) == [2]


async def test_publishing_the_schema_is_no_move(source, recwarn):
    source.sql(TABLES)
    async with source.stream(tables=[], schemas=["inside"]):
        source.sql("""ALTER PUBLICATION pub ADD TABLES IN SCHEMA outside;
            CREATE TABLE inside.keyless (n int)""")
        await until(lambda: any("keyless" in str(w.message) for w in recwarn))  # It has looked.
    assert not any("has come into" in str(w.message) for w in recwarn)
