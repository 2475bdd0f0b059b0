"""What a retry cannot mend is raised by name, and nothing is created or skipped silently."""

import psycopg
import pytest
from psycopg.conninfo import make_conninfo

import gpool
from gpool.cdc import (
    Position,
    PositionLostError,
    PublicationMissingError,
    ServerConfigError,
    SlotLostError,
)

from ..support.waiting import until
from .helpers import Source, ids, take


@pytest.mark.parametrize(
    "options", [{"create_slot": False}, {"after": Position(1)}, {"start_lsn": "0/1"}]
)
async def test_a_missing_slot_is_not_created_unasked_or_for_a_known_position(source, options):
    with pytest.raises(SlotLostError, match="does not exist"):
        await source.prepare(**options)
    assert source.slots() == []


@pytest.mark.parametrize("snapshot", [False, True])
async def test_a_slot_dropped_during_an_outage_is_not_created_again(source, proxy, snapshot):
    await source.prepare()
    async with source.stream(proxy.dsn, snapshot=snapshot) as stream:
        proxy.refuse = True
        proxy.cut()
        await until(lambda: not source.slot_field("active"))
        source.sql("SELECT pg_drop_replication_slot(%s)", source.slot)
        proxy.refuse = False
        with pytest.raises(SlotLostError):
            await anext(stream)
    assert source.slots() == []


async def test_an_invalidated_slot_and_a_server_out_of_slots(new_server):
    source = Source(new_server(max_slot_wal_keep_size=0, max_replication_slots=1).conninfo)

    def invalidate():
        source.sql("CREATE TABLE t (); DROP TABLE t; SELECT pg_switch_wal()")
        source.sql("CHECKPOINT")
        return source.slot_field("wal_status") == "lost"

    async with source.stream() as stream:
        source.insert(1)
        await anext(stream)
        while not invalidate():
            pass
        with pytest.raises(SlotLostError):
            await anext(stream)
    with pytest.raises(SlotLostError, match="invalidated"):
        await source.prepare(snapshot=True)
    async with source.subscriber() as subscriber:
        assert (await subscriber.slot_status()).wal_status == "lost"
        with pytest.raises(SlotLostError):
            await subscriber.create_slot(source.slot)
        with pytest.raises(ServerConfigError, match="max_replication_slots"):
            await subscriber.create_slot("another")
        await subscriber.drop_slot(source.slot)
    await source.prepare()


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [("'pgoutput', false, true", "two-phase"), ("'test_decoding'", "test_decoding")],
)
async def test_a_slot_of_another_kind_is_refused(source, arguments, problem):
    source.sql(f"SELECT pg_create_logical_replication_slot(%s, {arguments})", source.slot)
    with pytest.raises(ServerConfigError, match=problem):
        await source.prepare()


async def test_another_databases_slot_is_neither_read_nor_dropped(source, cluster):
    await source.prepare()
    async with source.subscriber(cluster, create_publication=False) as subscriber:
        with pytest.raises(ServerConfigError, match="another database"):
            await subscriber.drop_slot(source.slot)
    assert source.slots() == [source.slot]


async def test_a_mistyped_publication_is_named_before_a_slot_is_made(source):
    source.sql("CREATE PUBLICATION pub FOR TABLE items")
    with pytest.raises(PublicationMissingError, match=r"'Pub' \(it has \['pub'\]\)"):
        await source.prepare(publication_name="Pub", create_publication=False)
    assert source.slots() == []


async def test_a_publication_younger_than_the_slot_skips_nothing(source):
    source.sql("SELECT pg_create_logical_replication_slot(%s, 'pgoutput')", source.slot)
    source.insert(1)
    for _ in range(2):  # The first try must not have moved the slot past the change.
        async with source.stream() as stream:
            with pytest.raises(PublicationMissingError, match="younger than the slot"):
                await anext(stream)


async def test_a_publication_dropped_mid_stream_is_raised_after_the_earlier_events(source):
    async with source.stream() as stream:
        source.insert(1)
        source.sql("DROP PUBLICATION pub")
        source.insert(2)
        [event] = await take(stream, 1)
        with pytest.raises(PublicationMissingError):
            await anext(stream)
    assert ids([event]) == [1]
    assert source.confirmed() >= event.lsn


async def test_a_position_beyond_the_log_is_refused_and_confirms_nothing(source):
    await source.prepare()
    source.insert(1)
    with pytest.raises(PositionLostError, match="beyond"):
        await source.prepare(start_lsn="FFFF/0")
    async with source.stream() as stream:
        assert ids(await take(stream, 1)) == [1]


@pytest.mark.parametrize(
    "settings", [{"wal_level": "replica"}, {"wal_level": "minimal", "max_wal_senders": 0}]
)
async def test_wal_level_must_be_logical(new_server, settings):
    with pytest.raises(ServerConfigError, match=f"wal_level={settings['wal_level']}"):
        await Source(new_server(**settings).conninfo).prepare()


async def test_failover_needs_17(source, server_version):
    if server_version >= 17:
        await source.prepare(failover=True)
        assert source.slot_field("failover") is True
    else:
        with pytest.raises(ServerConfigError, match="17"):
            await source.prepare(failover=True)
        assert source.slots() == []


async def test_a_role_that_may_not_replicate_is_told_at_once(source, role):
    source.sql("CREATE PUBLICATION pub FOR TABLE items")
    source.sql(f"ALTER ROLE {role} NOREPLICATION")
    dsn = make_conninfo(source.dsn, user=role, password="secret")
    with pytest.raises(gpool.ConnectError, match=r"(?i)replication"):
        await source.prepare(dsn=dsn, reconnect_timeout=None)


async def test_a_missing_table_names_its_near_match_and_creates_nothing(source):
    with pytest.raises(psycopg.errors.UndefinedTable, match=r"public\.items"):
        await source.prepare(tables=["items", "Items"])
    assert source.sql("SELECT pubname FROM pg_publication") == source.slots() == []
