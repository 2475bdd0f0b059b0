"""Whole schemas, outboxes, and warnings of what changes behind a stream's back."""

import psycopg
import pytest
import trio
from psycopg.conninfo import make_conninfo

from gpool.cdc import Op, PublicationWarning, ReplicaIdentityError, ServerConfigError

from ..support.waiting import until
from .helpers import take

WHOLE = {"tables": [], "schemas": ["public"]}


def warned(caught):
    return " ".join(str(each.message) for each in caught if each.category is PublicationWarning)


@pytest.mark.postgres(15)
async def test_a_schema_has_its_future_tables_and_a_keyless_one_is_warned_of(source, recwarn):
    async with source.stream(**WHOLE) as stream:
        source.sql("CREATE TABLE late (id int PRIMARY KEY); INSERT INTO late VALUES (1)")
        assert (await take(stream, 1))[0].table == "late"
        assert not warned(recwarn)
        source.sql("CREATE TABLE keyless (n int)")
        await until(lambda: "ALTER TABLE keyless REPLICA IDENTITY FULL" in warned(recwarn))


@pytest.mark.postgres(15)
async def test_a_schema_with_a_keyless_table_is_refused(source):
    source.sql("CREATE TABLE keyless (n int)")
    with pytest.raises(ReplicaIdentityError, match="keyless"):
        await source.prepare(**WHOLE)
    assert not source.sql("SELECT FROM pg_publication")


async def test_a_schema_needs_15_and_a_superuser(source, role, server_version):
    source.sql(f"GRANT CREATE ON DATABASE {source.value('SELECT current_database()')} TO {role}")
    dsn = make_conninfo(source.dsn, user=role, password="secret")
    with pytest.raises(ServerConfigError, match="superuser" if server_version >= 15 else "15"):
        await source.prepare(dsn=dsn, **WHOLE)


@pytest.mark.parametrize(
    "ddl",
    [
        "ALTER PUBLICATION pub DROP TABLE items",
        "DROP TABLE items",
        "CREATE TABLE copy (LIKE items); DROP TABLE items; ALTER TABLE copy RENAME TO items",
    ],
)
async def test_a_listed_table_that_leaves_a_running_stream_is_warned_of(source, recwarn, ddl):
    async with source.subscriber() as subscriber, subscriber.subscribe():
        source.sql(ddl)
        await until(lambda: "items is in `tables` and is not in the" in warned(recwarn))
        assert not subscriber.is_tracking("items")


async def test_a_table_added_for_an_existing_slot_is_said_not_to_be_loaded(source):
    source.sql("CREATE TABLE late (id int PRIMARY KEY)")
    await source.prepare()
    with pytest.warns(PublicationWarning, match=r"public\.late has just been published"):
        await source.prepare(tables=["items", "late"], snapshot=True)


async def test_an_outbox_needs_no_table(source):
    async with source.stream(tables=[], messages=True) as stream:
        source.sql("INSERT INTO items VALUES (1); SELECT pg_logical_emit_message(true, 'a', 'b')")
        [event] = await take(stream, 1)
    assert (event.op, event.prefix, event.content) == (Op.MESSAGE, "a", b"b")


@pytest.mark.postgres(16)  # Earlier versions do not open the tables that they list.
@pytest.mark.parametrize("call", ["verify_table", "add_tables"])
async def test_a_table_dropped_while_the_publication_is_listed_fails_nothing(source, call):
    source.sql("CREATE TABLE doomed (id int PRIMARY KEY)")
    waiting = "SELECT FROM pg_locks WHERE NOT granted AND relation = 'doomed'::regclass"
    async with source.subscriber(tables=["items", "doomed"]) as subscriber:
        with psycopg.connect(source.dsn) as migration:
            migration.execute("DROP TABLE doomed")
            async with trio.open_nursery() as nursery:
                nursery.start_soon(getattr(subscriber, call), "items")
                await until(lambda: source.sql(waiting))
                migration.commit()
        assert subscriber.tables == ["public.items"]
