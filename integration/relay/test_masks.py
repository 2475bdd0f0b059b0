"""A masked column's values must reach no broker, whatever is done to its table."""

import copy

import pytest
import trio
from psycopg.conninfo import make_conninfo

from gpool import InvalidConfigError
from gpool.relay import RecordTooLargeError, mask

from ..support.waiting import until
from .helpers import Source, die_after, relay, relaying, steering

PEOPLE = """
CREATE TABLE people (id int PRIMARY KEY, old text, ssn text, name text);
ALTER TABLE people REPLICA IDENTITY FULL;
INSERT INTO people VALUES (1, 'o', 'SECRET', 'Ada')
"""
MASKED = {"transforms": [mask("people", "ssn")]}
TOUCH = "UPDATE people SET name = name"
SWAP = "ALTER TABLE people RENAME ssn TO tax; ALTER TABLE people ADD ssn text DEFAULT 'SECRET'"


@pytest.fixture(autouse=True)
def _people(source):
    source.sql(PEOPLE)


async def rows(broker, table="people"):
    """Return the new rows in a table's topic, having seen that no record holds a secret."""
    assert "SECRET" not in repr(await broker.records())
    records = await broker.records(f"public.{table}")
    return [record.value["after"] for record in records if record.op in ("r", "c", "u")]


async def started(source, broker, **options):
    async with relaying(source, broker, **MASKED | options):
        pass


async def test_the_column_is_nowhere_and_other_transforms_never_see_it(source, broker):
    seen = []

    def spy(record):
        seen.append(repr(record))
        return record

    async with relaying(source, broker, transforms=[spy, mask("people", "ssn", "old")]):
        source.sql("INSERT INTO people VALUES (2, 'SECRET', 'SECRET', 'Grace')")
        source.sql("UPDATE people SET id = 3 WHERE id = 2; DELETE FROM people WHERE id = 1")
        source.sql("CREATE TABLE other (ssn text); INSERT INTO other VALUES ('public')")
    assert sorted(await rows(broker), key=repr) == [
        {"id": id, "name": name} for id, name in [(1, "Ada"), (2, "Grace"), (3, "Grace")]
    ]
    assert await rows(broker, "other") == [{"ssn": "public"}]
    assert "Grace" in "".join(seen) and "SECRET" not in "".join(seen)


async def test_an_error_does_not_show_the_value(source, jetstream):
    source.sql("UPDATE people SET name = repeat('x', 1100000)")
    with pytest.raises(RecordTooLargeError) as caught:
        await relay(source, jetstream, **MASKED)
    assert "SECRET" not in str(caught.value)


async def test_a_mistaken_mask_is_refused_and_stops_no_running_relay(source, own_sink):
    source.sql("""
        CREATE TABLE indexed (id int, code text NOT NULL UNIQUE);
        ALTER TABLE indexed REPLICA IDENTITY USING INDEX indexed_code_key;
        CREATE TABLE parts (id int PRIMARY KEY, ssn text) PARTITION BY LIST (id);
        CREATE TABLE part PARTITION OF parts DEFAULT
    """)
    async with relaying(source, own_sink, **MASKED):
        for mistake, message in [
            (mask("peple", "ssn"), "has no table peple; it has .*public.people"),
            (mask("people", "name", "SSN"), "no column 'SSN'; its columns are id, old, ssn, name"),
            (mask("people", "id"), "part of the primary key"),
            (mask("indexed", "code"), "replica identity"),
            (mask("parts", "ssn"), r"has no table parts; it has .*public\.part,"),
        ]:
            with pytest.raises(InvalidConfigError, match=message):
                await relay(source, own_sink, transforms=[mistake])


@pytest.mark.parametrize("schema_changes", [False, True])
@pytest.mark.parametrize("lagging", [False, True])
async def test_it_follows_the_column_through_migrations(source, own_sink, schema_changes, lagging):
    options = {"subscriber": {"schema_changes": schema_changes}}
    steps = [
        "ALTER TABLE people RENAME ssn TO a",
        "ALTER TABLE people DROP old; ALTER TABLE people RENAME a TO tax",
        "ALTER TABLE people ADD ssn text; UPDATE people SET ssn = 'SECRET'",
        "ALTER TABLE people RENAME name TO nick; ALTER TABLE people RENAME nick TO name",
    ]
    async with relaying(source, own_sink, **MASKED, **options):
        for step in () if lagging else steps:
            source.sql(f"{step}; {TOUCH}")
            await source.caught_up()
    for step in steps if lagging else ():
        source.sql(f"{step}; {TOUCH}")
    source.sql(TOUCH)
    await started(source, own_sink, **options)
    found = await rows(own_sink)
    assert len(found) == 7 and found[2:] == [{"id": 1, "name": "Ada"}] * 5
    assert "tax" not in repr(await own_sink.records())


async def test_after_a_rename_it_stops_until_it_is_given_the_new_name(source, own_sink):
    await started(source, own_sink)
    source.sql(f"{TOUCH}; ALTER TABLE people RENAME ssn TO tax; {TOUCH}")
    with pytest.raises(InvalidConfigError, match="give its new name"):
        await relay(source, own_sink, **MASKED)
    await started(source, own_sink, transforms=[mask("people", "tax")])
    assert await rows(own_sink) == [{"id": 1, "old": "o", "name": "Ada"}] * 3


async def test_a_column_whose_name_was_taken_stays_masked_in_a_new_load_too(source, broker, caplog):
    await started(source, broker)
    source.sql(f"{SWAP}; {TOUCH}; {TOUCH}")
    await die_after(source, broker, 1, run=MASKED)
    await started(source, broker)
    source.sql("SELECT pg_drop_replication_slot(%s)", source.slot)
    await started(source, broker)
    assert await rows(broker) == [{"id": 1, "old": "o", "name": "Ada"}] * 4
    assert "'tax' of public.people was renamed, and stays masked" in caplog.text


async def test_a_mask_is_lifted_only_under_the_column_s_present_name(source, own_sink):
    await started(source, own_sink)
    source.sql("ALTER TABLE people RENAME ssn TO tax")
    for transforms in ([], [], [mask("people", "tax")]):
        source.sql(TOUCH)
        await started(source, own_sink, transforms=transforms)
    assert len(await rows(own_sink)) == 4
    source.sql(TOUCH)
    await started(source, own_sink, transforms=[])
    assert (await own_sink.records())[-1].value["after"]["tax"] == "SECRET"
    assert (await progress(own_sink)).startswith("1 ")


async def progress(broker):
    async with broker.open() as sink:
        return await sink.start(broker.prefix)


@pytest.mark.parametrize("drop", ["ALTER TABLE people DROP tax", "DROP TABLE people"])
async def test_changes_from_before_a_drop_are_masked_once_the_mask_is_removed(
    source, own_sink, drop
):
    await started(source, own_sink)
    source.sql(f"{TOUCH}; ALTER TABLE people RENAME ssn TO tax; {TOUCH}; {drop}")
    async with relaying(source, own_sink):
        await source.caught_up()
    assert [row["name"] for row in await rows(own_sink)] == ["Ada"] * 3
    assert (await progress(own_sink)).startswith("1 ")


@pytest.mark.parametrize("lagging", [False, True])
async def test_a_table_and_the_one_that_takes_its_name_are_both_masked(source, own_sink, lagging):
    swap = """
        ALTER TABLE people RENAME TO former;
        CREATE TABLE people (ssn text, id int PRIMARY KEY);
        INSERT INTO people VALUES ('SECRET', 2);
        UPDATE former SET name = name
    """
    async with relaying(source, own_sink, **MASKED):
        if not lagging:
            source.sql(swap)
    if lagging:
        source.sql(swap)
    await started(source, own_sink)
    assert (await rows(own_sink))[1:] == [{"id": 2}]
    assert await rows(own_sink, "former") == [{"id": 1, "old": "o", "name": "Ada"}]


async def test_tables_that_inherit_the_column_are_masked(source, own_sink):
    async with relaying(source, own_sink, **MASKED):
        source.sql("""
            CREATE TABLE staff (desk int) INHERITS (people);
            CREATE TABLE chiefs () INHERITS (staff);
            INSERT INTO chiefs VALUES (2, 'o', 'SECRET', 'Grace', 7)
        """)
    assert await rows(own_sink, "chiefs") == [{"id": 2, "old": "o", "name": "Grace", "desk": 7}]


async def test_a_table_that_becomes_a_partition_is_masked_under_its_parent_s_name(source, own_sink):
    source.sql("ALTER PUBLICATION pub SET (publish_via_partition_root)")
    with pytest.raises(InvalidConfigError, match="publish_via_partition_root"):
        async with relaying(source, own_sink, **MASKED):
            source.sql("""
                CREATE TABLE everyone (name text, ssn text, old text, id int)
                    PARTITION BY LIST (id);
                ALTER TABLE everyone ATTACH PARTITION people DEFAULT;
                INSERT INTO everyone VALUES ('Grace', 'SECRET', 'o', 2)
            """)
            await source.caught_up()
            source.sql("""
                ALTER PUBLICATION pub SET (publish_via_partition_root = false);
                CREATE TABLE third PARTITION OF everyone FOR VALUES IN (3);
                INSERT INTO everyone VALUES ('Edsger', 'SECRET', 'o', 3)
            """)
    assert await rows(own_sink, "everyone") == [{"name": "Grace", "old": "o", "id": 2}]


async def test_it_stops_if_the_column_becomes_the_key(source, own_sink):
    with pytest.raises(InvalidConfigError, match=r"'ssn' of public\.people: it is part of"):
        async with relaying(source, own_sink, **MASKED):
            source.sql(f"""
                ALTER TABLE people DROP CONSTRAINT people_pkey, ADD PRIMARY KEY (ssn),
                    REPLICA IDENTITY DEFAULT;
                {TOUCH}
            """)
    assert len(await rows(own_sink)) == 1


@pytest.mark.postgres(15)
async def test_a_column_that_the_publication_leaves_out_costs_no_other(source, own_sink):
    source.sql("ALTER TABLE people REPLICA IDENTITY DEFAULT; DROP PUBLICATION pub")
    source.sql("CREATE PUBLICATION pub FOR TABLE people (id, old, name)")
    async with relaying(source, own_sink, **MASKED):
        source.sql(TOUCH)
    assert await rows(own_sink) == [{"id": 1, "old": "o", "name": "Ada"}] * 2


async def test_with_schemas_the_column_is_in_no_schema(source, own_sink):
    async with relaying(source, own_sink, connect_schemas=True, **MASKED):
        source.sql(TOUCH)
    stored = repr(own_sink.rows())
    assert "Ada" in stored and "ssn" not in stored and "SECRET" not in stored


async def test_a_role_that_may_only_replicate_and_read_can_mask_and_stand_by(source, own_sink):
    role = source.slot
    source.sql(f"CREATE ROLE {role} LOGIN REPLICATION; GRANT SELECT ON people, items TO {role}")
    limited = copy.copy(source)
    limited.dsn = make_conninfo(source.dsn, user=role)
    try:
        async with steering(limited, own_sink, standby=True, **MASKED):
            source.sql(TOUCH)
    finally:
        source.sql(f"DROP OWNED BY {role}; DROP ROLE {role}")
    assert len(await rows(own_sink)) == 2


async def test_a_column_that_has_taken_another_s_name_is_masked_under_its_old_one(source, own_sink):
    source.sql("ALTER TABLE people DROP old")
    await started(source, own_sink)
    source.sql(f"{TOUCH}; ALTER TABLE people DROP name; ALTER TABLE people RENAME ssn TO name")
    await started(source, own_sink, transforms=[mask("people", "name")])
    assert (await rows(own_sink))[1:] == [{"id": 1}]


async def test_a_migration_that_is_streamed_before_it_is_visible_unmasks_nothing(
    new_server, own_sink
):
    source = Source(new_server(synchronous_commit="local", synchronous_standby_names="x").conninfo)
    source.sql(f"{PEOPLE}; ALTER TABLE people DROP old")
    async with relaying(source, own_sink, **MASKED), trio.open_nursery() as nursery:
        migration = """
            SET synchronous_commit = on;
            ALTER TABLE people DROP name; ALTER TABLE people RENAME ssn TO tax;
            ALTER TABLE people ADD ssn text; UPDATE people SET ssn = 'SECRET'
        """
        nursery.start_soon(trio.to_thread.run_sync, source.sql, migration)
        activity = "FROM pg_stat_activity WHERE pid <> pg_backend_pid() AND"
        relay_waits = f"SELECT 1 {activity} query ~ 'WHERE transactionid = ANY'"
        try:
            await until(lambda: source.sql(relay_waits))
        finally:
            source.sql(f"SELECT pg_cancel_backend(pid) {activity} wait_event = 'SyncRep'")
    assert (await rows(own_sink))[1:] == [{"id": 1}]
