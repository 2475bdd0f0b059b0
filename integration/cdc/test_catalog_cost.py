"""A stream looks at the catalog every few seconds, so that must stay cheap in a large database."""

import pytest

from gpool.postgres import schema_tracking_sql
from gpool.postgres._catalog import identity
from gpool.postgres._catalog.queries import query, query_tables
from gpool.postgres._source.connection import ordinary_link
from gpool.postgres._tracking import installation
from gpool.postgres._wire import conninfo
from gpool.postgres._wire.connect import Connector


@pytest.fixture
async def link(source):
    async with ordinary_link(Connector(conninfo.parse(source.dsn, "conninfo"))) as link:
        yield link


async def scans(link, relation, job, *args):
    """Count the scans of a catalog or an index that a job starts, once its caches are warm."""
    count = f"SELECT pg_stat_get_xact_numscans('{relation}'::regclass)"
    await query(link, "BEGIN")
    await job(link, *args)
    [(before,)] = await query(link, count)
    await job(link, *args)
    [(after,)] = await query(link, count)
    return after - before


async def test_only_the_published_tables_have_their_identities_read(source, link):
    source.sql("CREATE PUBLICATION pub FOR TABLE items")
    assert await scans(link, "pg_attribute_relid_attnum_index", identity.find_problems, "pub") == 1


async def test_the_owners_of_schema_tracking_are_not_listed_once_for_each_role(source, link):
    source.sql(schema_tracking_sql())
    assert await scans(link, "pg_proc", installation.intact_version) == 1


async def test_a_listing_is_not_compiled_and_leaves_its_session_as_it_was(link):
    await query(link, "SET jit = on")
    assert await query_tables(link, "SHOW jit") == [("off",)]
    assert await query(link, "SHOW jit") == [("on",)]
