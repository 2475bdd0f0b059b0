"""Nothing is missed in silence: not awkward DDL, not races, and not DDL that fires no trigger."""

import warnings

import pytest
import trio

from gpool.cdc import Op, PublicationWarning

from ...support.waiting import until
from ..helpers import take
from ..test_migrations import apply_until, drain, following
from .helpers import converge, load, loaded, site_trigger, summary, unseen

PARTS = """
CREATE TABLE parts (id int PRIMARY KEY) PARTITION BY RANGE (id);
CREATE TABLE low PARTITION OF parts FOR VALUES FROM (0) TO (10); INSERT INTO parts VALUES (1)
"""
MOOD = "CREATE TYPE mood AS ENUM ('sad', 'ok')"
SHOUT = "ALTER TABLE items ALTER name TYPE text USING"
EVERYTHING = {"create_publication": False}

# Each has its preparation, its DDL, and what must come of that.
AWKWARD = {
    "nested DDL in a rewrite": (
        """CREATE FUNCTION f(v text) RETURNS text LANGUAGE plpgsql AS
        'BEGIN CREATE TEMP TABLE IF NOT EXISTS x (); RETURN upper(v); END'""",
        f"{SHOUT} f(name)",
        ["snapshot items"],
    ),
    "a site's trigger that grants": (
        site_trigger("GRANT SELECT ON items TO PUBLIC", "ALTER TABLE"),
        f"{SHOUT} upper(name)",
        ["snapshot items"],
    ),
    "a site's trigger that inserts first": (
        site_trigger("INSERT INTO fresh VALUES (1)", "CREATE TABLE"),
        "CREATE TABLE fresh (id int PRIMARY KEY)",
        ["schema fresh", "snapshot fresh"],
    ),
    "a site's trigger that alters first": (
        site_trigger("ALTER TABLE fresh REPLICA IDENTITY FULL", "CREATE TABLE"),
        "CREATE TABLE fresh (id int); INSERT INTO fresh VALUES (1)",
        ["schema fresh", "snapshot fresh"],
    ),
    "an extension's table": (
        """CREATE EXTENSION citext; CREATE SCHEMA there; ALTER EXTENSION citext ADD TABLE items""",
        "ALTER EXTENSION citext SET SCHEMA there",
        ["schema items"],
    ),
    "the identity's index": (
        "CREATE UNIQUE INDEX u ON items (id); ALTER TABLE items REPLICA IDENTITY USING INDEX u",
        "DROP INDEX u",
        ["schema items"],
    ),
    "a view's row type": (
        "CREATE VIEW v AS SELECT 1 a; ALTER TABLE items ADD r v DEFAULT '(1)'",
        "CREATE OR REPLACE VIEW v AS SELECT 1 a, 2 b",
        ["snapshot items"],
    ),
    "EXPLAIN ANALYZE": (
        "SELECT",
        "EXPLAIN ANALYZE CREATE TABLE fresh AS SELECT 1 AS id",
        ["schema fresh", "snapshot fresh"],
    ),
    "a concurrent detach": (
        PARTS,
        "ALTER TABLE parts DETACH PARTITION low CONCURRENTLY",
        ["schema low", "snapshot low", "snapshot parts"],
    ),
}


@pytest.mark.parametrize("case", AWKWARD)
async def test_awkward_ddl_is_followed_at_once(source, admin, sink, case):
    preparation, ddl, expected = AWKWARD[case]
    source.insert(1)
    source.sql("CREATE PUBLICATION pub FOR ALL TABLES WITH (publish_via_partition_root)")
    source.sql(preparation)
    await load(source, sink, **EVERYTHING)
    source.sql(ddl)
    with warnings.catch_warnings(action="ignore", category=PublicationWarning):  # No identity.
        async with following(source, sink, **EVERYTHING) as stream:
            assert sorted(summary(await drain(source, stream, sink))) == expected
            assert await converge(source, admin, stream, sink)


@pytest.mark.parametrize("order", ["rename last", "rename first", "old snapshot"])
async def test_a_label_that_is_renamed_as_a_table_takes_its_type(
    source, admin, sink, session, order
):
    source.sql(MOOD)
    source.insert(1)
    async with loaded(source, sink) as stream:
        renamer, adder = session(), session()
        rename = "ALTER TYPE mood RENAME VALUE 'sad' TO 'blue'"
        if order == "old snapshot":
            renamer.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
        else:
            renamer.execute(f"BEGIN; {rename}")
        adder.execute("BEGIN; ALTER TABLE items ADD m mood; UPDATE items SET m = 'sad'")
        if order == "rename first":
            renamer.execute("COMMIT")
        adder.execute("COMMIT")
        if order == "old snapshot":
            renamer.execute(rename)
        if order != "rename first":
            renamer.execute("COMMIT")
        events = await converge(source, admin, stream, sink)
    assert summary(events) == ["schema items", "snapshot items"]


async def test_a_rewrite_of_a_partition_that_its_snapshot_cannot_see(source, admin, sink, session):
    source.sql("CREATE TABLE parts (id int PRIMARY KEY, v text) PARTITION BY RANGE (id)")
    async with loaded(source, sink, tables=["parts"]) as stream:
        late = session()
        late.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
        source.sql("CREATE TABLE p PARTITION OF parts DEFAULT; INSERT INTO p VALUES (1, 'a')")
        late.execute("ALTER TABLE parts ALTER v TYPE text USING upper(v); COMMIT")
        assert summary(await converge(source, admin, stream, sink)) == ["snapshot parts"]


async def test_a_migration_that_waited_for_another_needs_no_load(source, admin, sink, session):
    async with loaded(source, sink) as stream:
        first, second = session(), session()
        first.execute("BEGIN; ALTER TABLE items ADD a int")
        async with trio.open_nursery() as nursery:
            ddl = "ALTER TABLE items RENAME a TO b"
            nursery.start_soon(trio.to_thread.run_sync, second.execute, ddl)
            await until(
                lambda: source.value("SELECT pg_blocking_pids(%s)", second.info.backend_pid)
            )
            first.execute("COMMIT")
        assert summary(await converge(source, admin, stream, sink)) == ["schema items"] * 2


async def test_an_unlogged_partition_gives_a_warning_and_is_loaded_once_logged(source, admin, sink):
    source.sql(PARTS)
    with warnings.catch_warnings(record=True, action="always") as given:
        async with loaded(source, sink, tables=["parts"]) as stream:
            source.sql("ALTER TABLE low SET UNLOGGED")
            await drain(source, stream, sink)
            await until(lambda: given)
            source.sql("INSERT INTO parts VALUES (2); ALTER TABLE low SET LOGGED")
            assert summary(await converge(source, admin, stream, sink)) == ["snapshot parts"]
    assert "partition low is unlogged" in str(given[0].message)


async def test_a_generated_column_that_is_not_sent_gives_one_warning(source, sink):
    generated = "int GENERATED ALWAYS AS (id * 2) STORED"
    source.sql(f"ALTER TABLE items ADD twice {generated}")
    with warnings.catch_warnings(record=True, action="always") as given:
        async with loaded(source, sink):
            source.sql(f"ALTER TABLE items ADD again {generated}")
            await until(lambda: len(given) == 2)
    assert [str(each.message).split(". ")[0].partition("of ")[2] for each in given] == [
        "items lack 'twice'",
        "items lack 'twice', 'again'",
    ]


async def test_earlier_events_keep_the_primary_key_of_their_time(source):
    source.sql("ALTER TABLE items REPLICA IDENTITY FULL")
    source.insert(1)
    await source.prepare(schema_changes=True)
    source.sql("UPDATE items SET name = 'a'")
    source.sql("ALTER TABLE items DROP CONSTRAINT items_pkey, ADD PRIMARY KEY (name)")
    source.sql("UPDATE items SET id = 2")
    async with source.stream(schema_changes=True) as stream:
        early, _, late = await take(stream, 3)
    assert (early.primary_key, late.primary_key) == ({"id": "1"}, {"name": "a"})


NET = f"""
{MOOD}; ALTER TABLE items ADD m mood DEFAULT 'sad'; {PARTS};
CREATE TABLE late (id int PRIMARY KEY); INSERT INTO late VALUES (1);
CREATE PUBLICATION pub FOR TABLE items, parts WITH (publish_via_partition_root)
"""
# Each has DDL that fires no trigger, and what the net must make of it.
UNSEEN = [
    ("ALTER TABLE items ADD n int DEFAULT 7", ["schema items", "snapshot items"]),
    (
        "ALTER TABLE items RENAME n TO k; UPDATE items SET k = 8",
        ["schema items", "snapshot items"],
    ),
    ("ALTER TYPE mood ADD VALUE 'glad'; ALTER TYPE mood RENAME TO feeling", []),
    ("ALTER TYPE feeling RENAME VALUE 'sad' TO 'blue'", ["snapshot items"]),
    ("DROP TABLE low", ["snapshot parts"]),
    ("ALTER PUBLICATION pub ADD TABLE late", ["schema late", "snapshot late"]),
    (
        """ALTER TABLE items RENAME TO x; ALTER TABLE late RENAME TO items;
        ALTER TABLE x RENAME TO late; INSERT INTO items VALUES (5)""",
        # Either table can be announced first, and the other then leaves and comes back.
        {"schema late", "schema items", "snapshot items", "snapshot late"},
    ),
    ("DROP TABLE parts", ["schema parts"]),
]


@pytest.mark.parametrize("running", [True, False])
async def test_the_net_finds_ddl_that_fired_no_trigger(source, admin, sink, running):
    source.sql(NET)
    source.insert(1)
    async with loaded(source, sink, patience=120, **EVERYTHING) as stream:
        for ddl, expected in UNSEEN if running else ():
            source.sql(unseen(ddl))
            found = summary(await converge(source, admin, stream, sink))
            assert (set(found) if isinstance(expected, set) else found) == expected, ddl
    for ddl, _ in () if running else UNSEEN:
        source.sql(unseen(ddl))
    async with following(source, sink, **EVERYTHING) as stream:
        await converge(source, admin, stream, sink)


@pytest.mark.parametrize("running", [True, False])
async def test_the_net_works_with_loads_in_chunks(source, admin, sink, running):
    source.sql(NET)
    source.insert(1, 9)
    options = EVERYTHING | {"incremental": True, "chunk_size": 4, "patience": 120}
    async with loaded(source, sink, **options) as stream:
        for ddl, _ in UNSEEN if running else ():
            source.sql(unseen(ddl))
            await converge(source, admin, stream, sink)
    for ddl, _ in () if running else UNSEEN:
        source.sql(unseen(ddl))
    async with following(source, sink, **options) as stream:
        await converge(source, admin, stream, sink)


async def test_the_next_migration_reveals_one_that_was_missed(source, admin, sink):
    source.insert(1)
    await load(source, sink)
    source.sql(unseen("ALTER TABLE items ALTER name TYPE varchar USING upper(name)"))
    source.sql("ALTER TABLE items ADD n int")
    async with following(source, sink) as stream:
        events = await converge(source, admin, stream, sink)
    assert summary(events) == ["schema items", "snapshot items"]
    assert (events[0].change.retyped_columns, events[0].change.added_columns) == (("name",), ("n",))


async def test_the_net_finds_nothing_in_a_stream_that_lags(source, admin, sink):
    async with loaded(source, sink, buffer=1) as stream:
        source.insert(1, 20)
        source.sql("ALTER TABLE items ADD a int")
        source.sql("ALTER TABLE items RENAME a TO b")
        # The stream is stuck behind the rows, so the net sees a table that it has not announced.
        written = source.wal_end()
        await until(lambda: source.wal_end() > written)
        assert summary(await converge(source, admin, stream, sink)) == ["schema items"] * 2


@pytest.mark.parametrize("maker", ["stream", "create_slot", "sql"])
async def test_a_slot_that_has_announced_nothing_gets_each_later_change_and_no_other(source, maker):
    if maker != "sql":  # An earlier slot of this name has left its memory behind.
        await source.prepare(schema_changes=True)
        source.sql("SELECT pg_drop_replication_slot(%s)", source.slot)
    async with source.subscriber(schema_changes=True, create_slot=False) as subscriber:
        source.sql("ALTER TABLE items ADD earlier int")
        if maker == "create_slot":
            await subscriber.create_slot(source.slot)
        elif maker == "sql":
            source.sql("SELECT pg_create_logical_replication_slot(%s, 'pgoutput')", source.slot)
        else:
            await source.prepare(schema_changes=True)
    source.sql("INSERT INTO items VALUES (1); ALTER TABLE items RENAME name TO title")
    source.sql("ALTER TABLE items RENAME TO things; INSERT INTO things VALUES (2)")
    async with source.stream(schema_changes=True) as stream:
        events = await take(stream, 4)
        source.sql("ALTER TABLE things ADD last int")
        events += await take(stream, 1)
    assert [(e.op, e.table) for e in events] == [
        (Op.INSERT, "items"),
        (Op.SCHEMA, "items"),
        (Op.SCHEMA, "things"),
        (Op.INSERT, "things"),
        (Op.SCHEMA, "things"),
    ]
    assert events[1].change.renamed_columns == {"name": "title"}
    assert events[4].change.added_columns == ("last",)


async def test_leaves_that_are_published_alone_follow_their_root(source, admin, sink):
    source.sql(f"{PARTS}; CREATE PUBLICATION pub FOR TABLE parts")
    source.sql("""
        CREATE TABLE mid (id int PRIMARY KEY) PARTITION BY RANGE (id);
        CREATE TABLE deep PARTITION OF mid DEFAULT; INSERT INTO mid VALUES (11)""")
    steps = {
        "ATTACH PARTITION mid FOR VALUES FROM (10) TO (20)": ["schema deep", "snapshot deep"],
        "ADD n int": ["schema low", "schema deep"],
        "DETACH PARTITION mid": ["schema deep"],
    }
    async with loaded(source, sink, **EVERYTHING) as stream:
        for step, expected in steps.items():
            source.sql(f"ALTER TABLE parts {step}; SELECT pg_logical_emit_message(true, 'in', '')")
            events = await apply_until(stream, sink, lambda event: event.prefix == "in")
            assert summary(events) == [each for each in expected if each.startswith("schema")]
            assert summary(events + await converge(source, admin, stream, sink)) == expected
