"""With `schema_changes`, a sink that obeys the stream ends equal to the source."""

from contextlib import asynccontextmanager

import psycopg
import pytest
import trio

from gpool.cdc import Op, SchemaChange
from gpool.cdc._checkpoint import Checkpoint
from gpool.postgres._source.history import Origin

from ..support.waiting import until
from .helpers import is_load_end, take, take_until
from .sink import Sink, contents_of

pytestmark = pytest.mark.filterwarnings("ignore::gpool.cdc.PublicationWarning")

SETUP = """
CREATE TYPE mood AS ENUM ('sad', 'ok'); CREATE TYPE pair AS (a int, b int);
CREATE SCHEMA shop;
CREATE TABLE shop.t (
  id int PRIMARY KEY, a varchar(5), b int, moods mood[], p pair, at timestamp,
  twice int GENERATED ALWAYS AS (id * 2) STORED);
INSERT INTO shop.t SELECT g, 'a', g, '{sad}', '(1,2)', '2024-02-03' FROM generate_series(1, 3) g;
CREATE TABLE parts (id int PRIMARY KEY, n int) PARTITION BY RANGE (id);
CREATE TABLE low PARTITION OF parts FOR VALUES FROM (0) TO (10);
CREATE TABLE high PARTITION OF parts FOR VALUES FROM (10) TO (20);
INSERT INTO parts VALUES (1, 1), (11, 11);
CREATE TABLE parent (id int PRIMARY KEY); CREATE TABLE heir (PRIMARY KEY (id)) INHERITS (parent);
INSERT INTO heir VALUES (1);
"""
T = "ALTER TABLE shop.t"

# Each has a migration, the tables that get an event, and those that are loaded. Without a load
# the sink has to get the rows right from events alone.
MIGRATIONS = [
    (f"{T} ADD c int; UPDATE shop.t SET c = 1 WHERE id = 1", "t", ""),
    (f"{T} ADD d int DEFAULT 7; UPDATE shop.t SET d = d + 1 WHERE id = 1", "t", "t"),
    (f"{T} ADD e float8 DEFAULT random()", "t", "t"),
    (f"{T} DROP e; DELETE FROM shop.t WHERE id = 3", "t", ""),
    (f"{T} DROP c, ADD c text", "t", ""),
    (f"{T} RENAME a TO x; {T} RENAME b TO a; {T} RENAME x TO b", "t t t", ""),
    (f"{T} ALTER b TYPE varchar(9); {T} ALTER b TYPE text", "t t", ""),
    (f"{T} ALTER a TYPE int8", "t", "t"),
    (f"{T} ALTER a TYPE int8 USING a + 1", "", "t"),
    (f"SET LOCAL TimeZone = UTC; {T} ALTER at TYPE timestamptz", "t", "t"),
    (f"{T} ALTER twice DROP EXPRESSION", "t", "t"),
    (f"{T} DROP CONSTRAINT t_pkey, ADD PRIMARY KEY (a); UPDATE shop.t SET id = -id", "t", ""),
    (f"{T} REPLICA IDENTITY FULL; UPDATE shop.t SET c = 'c'", "t", ""),
    (f"{T} ALTER c SET DEFAULT 'c'; CREATE INDEX i ON shop.t (c); CLUSTER shop.t USING i", "", ""),
    ("ALTER TYPE mood ADD VALUE 'glad'; ALTER TYPE mood RENAME TO feeling", "", ""),
    ("ALTER TYPE feeling RENAME VALUE 'sad' TO 'blue'", "", "t"),
    ("ALTER TYPE pair ADD ATTRIBUTE c int", "", "t"),
    ("ALTER TYPE pair DROP ATTRIBUTE a", "", "t"),
    ("DROP TYPE pair CASCADE", "t", ""),
    ("UPDATE shop.t SET c = 'd'; ALTER SCHEMA shop RENAME TO mart; DELETE FROM mart.t", "t", ""),
    ("ALTER TABLE mart.t SET SCHEMA public; ALTER TABLE t RENAME TO u", "t u", ""),
    ("SET LOCAL session_replication_role = replica; ALTER TABLE u ADD f int", "u", ""),
    ("SAVEPOINT s; ALTER TABLE u ADD g int DEFAULT 1; ROLLBACK TO s", "", ""),
    ("CREATE TEMP TABLE scratch AS SELECT 1 AS n; ALTER TABLE scratch ADD m serial", "", ""),
    ("ALTER TABLE parts ADD m int DEFAULT 3", "parts", "parts"),
    ("CREATE TABLE top PARTITION OF parts DEFAULT; INSERT INTO parts VALUES (99)", "", ""),
    ("DROP TABLE top", "", "parts"),
    ("ALTER TABLE parent ADD n int DEFAULT 5", "parent heir", "heir parent"),
    ("ALTER TABLE u ADD h int DEFAULT 1; INSERT INTO u (id, a) VALUES (5, 5); DROP TABLE u",
     "u u", ""),
]  # fmt: skip
BY_NAME = [
    ("ALTER TABLE parts DETACH PARTITION high", "", "parts"),
    ("ALTER PUBLICATION pub ADD TABLE high", "high", "high"),
    ("ALTER PUBLICATION pub DROP TABLE high", "high", ""),
    ("ALTER TABLE parts ATTACH PARTITION high DEFAULT", "", "parts"),
    (
        "ALTER PUBLICATION pub SET (publish_via_partition_root = false)",
        "parts low high",
        "high low",
    ),
    ("ALTER PUBLICATION pub SET TABLE parts", "items parent heir", ""),
    ("ALTER TABLE parts DETACH PARTITION low", "low", ""),
]
FILTERED = [
    ("ALTER PUBLICATION pub ADD TABLE low (id) WHERE (id > 1)", "low", "low"),
    ("ALTER PUBLICATION pub SET TABLE parts, low (id) WHERE (id > 0)", "", "low"),
    ("ALTER PUBLICATION pub SET TABLE parts, low (id, n) WHERE (id > 0)", "low", "low"),
    ("ALTER TABLE low DROP m; ALTER TABLE low ADD unlisted int DEFAULT 1", "", ""),
    ("ALTER PUBLICATION pub SET TABLE parts; ALTER PUBLICATION pub ADD TABLES IN SCHEMA public",
     "low items low parent heir", "heir items low parent"),
    ("ALTER PUBLICATION pub DROP TABLES IN SCHEMA public", "items low parent heir", ""),
]  # fmt: skip
WHOLESALE = [
    ("CREATE TABLE n (id int PRIMARY KEY); INSERT INTO n VALUES (1)", "n", ""),
    ("CREATE TABLE made AS SELECT * FROM n; ALTER TABLE made ADD PRIMARY KEY (id)",
     "made made", "made"),
    ("CREATE TABLE kept AS WITH d AS (DELETE FROM n RETURNING id) SELECT * FROM d", "kept", "kept"),
    ("SELECT 1 AS id INTO brief; DROP TABLE brief", "brief brief", ""),
    ("ALTER TABLE made SET UNLOGGED; INSERT INTO made VALUES (2)", "made", ""),
    ("ALTER TABLE made SET LOGGED", "made", "made"),
    ("DROP TABLE n; ALTER TABLE made RENAME TO n", "n n", ""),
    ("ALTER TABLE parts DETACH PARTITION high", "high", "high parts"),
    ("ALTER TABLE parts ATTACH PARTITION high DEFAULT", "high", "parts"),
]  # fmt: skip


@pytest.fixture(params=["tables", pytest.param("schemas", marks=pytest.mark.postgres(15)), "all"])
def publication(request, source, server_version):
    """Gives the subscriber's options, and the migrations that suit them."""
    source.sql(SETUP)
    if request.param == "tables":
        options = {"tables": ["items", "shop.t", "parts", "parent"]}
        return options, MIGRATIONS + BY_NAME + (FILTERED if server_version >= 15 else [])
    if request.param == "schemas":
        return {"tables": [], "schemas": ["public", "shop"]}, MIGRATIONS + WHOLESALE
    source.sql("CREATE PUBLICATION pub FOR ALL TABLES WITH (publish_via_partition_root = true)")
    return {"create_publication": False}, MIGRATIONS[:3] + WHOLESALE


@asynccontextmanager
async def following(source, sink, **options):
    options = {"snapshot": True, "schema_changes": True, "messages": True} | options
    async with source.stream(**{"after": sink.checkpoint} | options) as stream:
        yield stream


async def apply_until(stream, sink, is_last):
    return await take_until(stream, lambda event: sink.apply(event) or is_last(event))


async def drain(source, stream, sink):
    """Apply all that has been committed, and every load that it calls for."""
    events = []
    while True:
        source.sql("SELECT pg_logical_emit_message(true, 'mark', '')")
        events += await apply_until(stream, sink, lambda event: event.prefix == "mark")
        if not Origin.of(Checkpoint.parse(events[-1].checkpoint)).hold.lsn:
            return events


def tables_with(op, events):
    return " ".join(event.table for event in events if event.op is op)


async def test_each_migration_brings_its_events_and_no_needless_load(source, admin, publication):
    (options, migrations), sink = publication, Sink()
    async with following(source, sink, **options) as stream:
        await apply_until(stream, sink, is_load_end)
        for migration, changed, loaded in migrations:
            with admin.transaction():
                admin.execute(migration)
            events = await drain(source, stream, sink)
            found = sorted(tables_with(Op.SCHEMA, events).split()), tables_with(Op.SNAPSHOT, events)
            assert found == (sorted(changed.split()), loaded), migration
            assert {event.prefix for event in events} <= {None, "mark"}
            assert sink.contents() == contents_of(admin), migration


@pytest.mark.parametrize(
    ("publication", "resume"),
    [
        ("tables", "checkpoint"),
        pytest.param("schemas", "checkpoint", marks=pytest.mark.postgres(15)),
        ("all", "position"),
    ],
    indirect=["publication"],
)
async def test_a_consumer_that_was_away_and_keeps_leaving_ends_equal(
    source, admin, publication, resume
):
    (options, migrations), sink = publication, Sink()
    async with following(source, sink, **options) as stream:
        [*_, last] = await apply_until(stream, sink, is_load_end)
    for migration, _, _ in migrations:
        with admin.transaction():
            admin.execute(migration)
    options |= {"create_publication": False, "tables": [], "schemas": []}
    for _ in range(3):
        async with following(source, sink, after=getattr(last, resume), **options) as stream:
            for last in await take(stream, 4):
                sink.apply(last)
    async with following(source, sink, after=getattr(last, resume), **options) as stream:
        await drain(source, stream, sink)
    assert sink.contents() == contents_of(admin)


async def test_a_change_comes_inside_its_transaction_and_says_what_changed(source):
    source.sql("ALTER TABLE items ADD old int, ADD size varchar(3)")
    async with source.stream(schema_changes=True) as stream:
        source.sql("""
            INSERT INTO items VALUES (1);
            ALTER TABLE items DROP old, ADD new date, ALTER size TYPE text;
            ALTER TABLE items RENAME name TO title; ALTER TABLE items RENAME TO things;
            INSERT INTO things VALUES (2); DROP TABLE things""")
        events = await take_until(stream, lambda event: event.ends_transaction)
    items = ("public", "items")
    assert [(event.table, event.change) for event in events] == [
        ("items", None),
        (
            "items",
            SchemaChange(
                previous=items,
                added_columns=("new",),
                dropped_columns=("old",),
                retyped_columns=("size",),
            ),
        ),
        ("items", SchemaChange(previous=items, renamed_columns={"name": "title"})),
        ("things", SchemaChange(previous=items)),
        ("things", None),
        ("things", SchemaChange(previous=("public", "things"), dropped=True)),
    ]
    assert len({event.xid for event in events}) == 1
    assert [vars(c) for c in events[3].columns] == [vars(c) for c in events[4].columns]


async def test_positions_are_the_same_without_the_option(source):
    await source.prepare(schema_changes=True)
    await source.prepare(slot_name=f"{source.slot}_2")
    source.sql("INSERT INTO items VALUES (1); ALTER TABLE items ADD n int; TRUNCATE items")
    source.sql("ALTER TABLE items DROP n; INSERT INTO items VALUES (2), (3)")
    async with source.stream(schema_changes=True) as stream:
        tracked = [event for event in await take(stream, 6) if event.op is not Op.SCHEMA]
    async with source.stream(slot_name=f"{source.slot}_2", messages=True) as stream:
        plain = await take(stream, 4)
    assert [(e.op, e.position) for e in tracked] == [(e.op, e.position) for e in plain]


async def test_an_owed_load_holds_the_slot_and_follows_its_table(source, admin):
    sink = Sink()
    source.insert(1, 5)
    async with following(source, sink) as stream:
        await apply_until(stream, sink, is_load_end)
    source.sql("ALTER TABLE items ADD n int DEFAULT 7")
    migrated = source.wal_end()
    source.sql("UPDATE items SET n = 8 WHERE id = 1; ALTER TABLE items RENAME TO things")
    for last in ("things", Op.READ):
        async with following(source, sink) as stream:
            await apply_until(
                stream, sink, lambda event, last=last: last in (event.table, event.op)
            )
        assert source.confirmed() < migrated
    async with following(source, sink) as stream:
        events = await apply_until(stream, sink, is_load_end)
        await until(lambda: source.confirmed() > migrated)
    assert [event.op for event in events] == [Op.SNAPSHOT, *[Op.READ] * 5, Op.SNAPSHOT_END]
    assert sink.contents() == contents_of(admin)


async def test_a_link_lost_while_a_load_is_owed_repeats_nothing(source, admin, proxy):
    source.sql("CREATE TABLE other (id int PRIMARY KEY)")
    source.insert(1, 6000, width=1900)
    sink = Sink()
    async with following(source, sink, dsn=proxy.dsn, tables=["items", "other"]) as stream:
        await apply_until(stream, sink, is_load_end)
        source.sql("""
            ALTER TABLE items ADD n int DEFAULT 7; INSERT INTO other VALUES (1);
            SELECT pg_logical_emit_message(false, 'lone', '')""")
        events = await apply_until(stream, sink, lambda event: event.op is Op.READ)
        source.sql("DELETE FROM items WHERE id > 3; INSERT INTO other VALUES (2)")
        proxy.cut()
        events += await drain(source, stream, sink)
    assert [event.prefix for event in events].count("lone") == 1
    assert sink.contents() == contents_of(admin)


@pytest.mark.parametrize("first", [False, True])
@pytest.mark.parametrize("ddl", ["ALTER TABLE items RENAME TO things", "DROP TABLE items"])
async def test_a_stalled_load_gives_way_to_the_next_migration(source, admin, first, ddl):
    source.insert(1, 6000, width=1900)
    sink = Sink()
    async with following(source, sink) as stream:
        if not first:
            await apply_until(stream, sink, is_load_end)
            source.sql("ALTER TABLE items ADD n int DEFAULT 7")
        await apply_until(stream, sink, lambda event: event.op is Op.READ)
        script = f"SET lock_timeout = '10s'; DELETE FROM items WHERE id > 3; {ddl}"
        await trio.to_thread.run_sync(source.sql, script)
        await apply_until(stream, sink, is_load_end)
        assert stream.statistics().reconnects == 0
    assert sink.contents() == contents_of(admin)


async def test_a_migration_between_two_tries_at_a_first_load_leaves_no_stale_table(source, admin):
    source.insert(1, 5)
    sink = Sink()
    async with following(source, sink) as stream:
        await apply_until(stream, sink, lambda event: event.op is Op.READ)
    source.sql("ALTER TABLE items RENAME TO things; ALTER TABLE things DROP name")
    async with following(source, sink) as stream:
        await apply_until(stream, sink, is_load_end)
    assert sink.contents() == contents_of(admin) and list(sink.tables) == [("public", "things")]


SWAP = """
CREATE TABLE copy (LIKE items INCLUDING ALL); INSERT INTO copy VALUES (7, 'copied');
{}; ALTER TABLE copy RENAME TO items
"""


@pytest.mark.parametrize("running", [False, True])
@pytest.mark.parametrize("old", ["DROP TABLE items", "ALTER TABLE items RENAME TO old"])
async def test_a_table_that_takes_over_a_listed_name_is_published_and_loaded(
    source, admin, running, old
):
    sink = Sink()
    async with following(source, sink) as stream:
        await apply_until(stream, sink, is_load_end)
        source.sql(SWAP.format(old))
        if running:
            await apply_until(stream, sink, is_load_end)
    source.insert(8)
    async with following(source, sink) as stream:
        await drain(source, stream, sink)
    assert len(sink.tables["public", "items"].rows) == 2
    assert sink.contents() == contents_of(admin)


STRAGGLED = {
    "ALTER SCHEMA shop RENAME TO mart": "",
    "ALTER PUBLICATION pub DROP TABLE shop.t": "",
    "ALTER TYPE mood RENAME VALUE 'sad' TO 'blue'": "t",
    "ALTER PUBLICATION pub SET TABLE items, shop.t (id, moods)": "t",
}


@pytest.mark.parametrize("ddl", STRAGGLED)
async def test_rows_written_before_a_migration_and_committed_after_it_fit(
    source, admin, ddl, server_version
):
    if "(id" in ddl and server_version < 15:
        pytest.skip("needs PostgreSQL 15")
    source.sql(SETUP)
    sink, options = Sink(), {"tables": ["items", "shop.t"]}
    with psycopg.connect(source.dsn) as straggler:
        async with following(source, sink, **options) as stream:
            await apply_until(stream, sink, is_load_end)
            straggler.execute("INSERT INTO shop.t (id, moods) VALUES (9, '{sad}')")
            source.sql(f"{ddl}; SELECT pg_logical_emit_message(true, 'done', '')")
            await apply_until(stream, sink, lambda event: event.prefix == "done")
    async with following(source, sink, create_publication=False) as stream:
        events = await drain(source, stream, sink)
    assert tables_with(Op.SNAPSHOT, events) == STRAGGLED[ddl]
    assert sink.contents() == contents_of(admin)


@pytest.mark.postgres(15)
async def test_a_table_created_while_its_schema_is_renamed_comes_under_the_new_name(source, admin):
    source.sql("CREATE SCHEMA shop")
    sink = Sink()
    async with following(source, sink, schemas=["shop"]) as stream:
        await apply_until(stream, sink, is_load_end)
        with psycopg.connect(source.dsn) as creator:
            creator.execute("CREATE TABLE shop.t (id int PRIMARY KEY)")
            source.sql("ALTER SCHEMA shop RENAME TO mart")
        source.sql("INSERT INTO mart.t VALUES (1)")
        events = await drain(source, stream, sink)
    assert {event.schema for event in events if event.after} == {"mart"}
    assert sink.contents() == contents_of(admin)


async def test_a_newly_listed_table_is_loaded_and_a_mistyped_one_is_refused(source, admin):
    source.sql("CREATE TABLE late (id int PRIMARY KEY); INSERT INTO late VALUES (1)")
    sink = Sink()
    for tables in (["items"], ["items", "late"]):
        async with following(source, sink, tables=tables) as stream:
            await apply_until(stream, sink, is_load_end)
    assert sink.contents() == contents_of(admin) and len(sink.tables) == 2
    with pytest.raises(psycopg.errors.UndefinedTable):
        await source.prepare(schema_changes=True, tables=["itmes"])
