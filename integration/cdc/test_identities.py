"""A key names one row, or the table is refused. Lesser faults get a warning."""

import pytest

import gpool
from gpool.cdc import PublicationWarning, ReplicaIdentityError

from .helpers import take

PARTITIONED = """
CREATE TABLE t (id int NOT NULL, code int NOT NULL {}) PARTITION BY LIST (id);
CREATE TABLE leaf PARTITION OF t DEFAULT;
"""
WRONG_KEYS = {
    "generated": """
        CREATE TABLE t (
          id int, code int, folded int GENERATED ALWAYS AS (abs(code)) STORED,
          PRIMARY KEY (id, folded))""",
    "another index": PARTITIONED.format(", PRIMARY KEY (id)")
    + "CREATE UNIQUE INDEX by_code ON leaf (code);"
    + "ALTER TABLE leaf REPLICA IDENTITY USING INDEX by_code",
    "none on the root": PARTITIONED.format("") + "ALTER TABLE leaf ADD PRIMARY KEY (id)",
}


@pytest.mark.filterwarnings("ignore::gpool.cdc.PublicationWarning")
@pytest.mark.parametrize("case", WRONG_KEYS)
async def test_a_table_whose_keys_would_not_name_one_row_is_refused(source, server_version, case):
    source.sql(WRONG_KEYS[case])
    with pytest.raises(ReplicaIdentityError):
        await source.prepare(tables=["t"])
    if case != "generated" or server_version < 18:  # 18 refuses the writes.
        source.sql("CREATE PUBLICATION pub FOR TABLE t WITH (publish_via_partition_root = true)")
        with pytest.raises(ReplicaIdentityError, match="key"):
            await source.prepare(create_publication=False)


async def test_full_partitions_need_no_identity_on_their_root(source):
    source.sql(PARTITIONED.format("") + "ALTER TABLE leaf REPLICA IDENTITY FULL")
    async with source.stream(tables=["t"]) as stream:
        source.sql("INSERT INTO t VALUES (1, 2); UPDATE t SET code = 3; DELETE FROM t")
        _, update, delete = await take(stream, 3)
    assert (update.key, delete.key) == ({"id": "1", "code": "2"}, {"id": "1", "code": "3"})


async def test_a_filled_in_default_is_in_a_partitions_old_row_or_warned_of(source, server_version):
    source.sql(f"""{PARTITIONED.format("")}
        ALTER TABLE t REPLICA IDENTITY FULL; ALTER TABLE leaf REPLICA IDENTITY FULL;
        INSERT INTO t VALUES (1, 2); ALTER TABLE t ADD n int NOT NULL DEFAULT 7""")
    if server_version == 14:
        with pytest.warns(PublicationWarning, match="VACUUM FULL leaf"):
            await source.prepare(tables=["t"])
        source.sql("VACUUM FULL leaf")
    async with source.stream(tables=["t"]) as stream:
        source.sql("DELETE FROM t")
        assert (await anext(stream)).before == {"id": "1", "code": "2", "n": "7"}


async def test_entering_warns_of_a_publication_that_someone_else_got_wrong(source):
    source.sql("CREATE TABLE keyless (n int); CREATE PUBLICATION pub FOR TABLE keyless")
    with pytest.warns(PublicationWarning) as caught:
        await source.prepare(create_publication=False, tables=["items", "keyless", "absent"])
    messages = [str(each.message) for each in caught]
    assert [message.split()[0] for message in messages] == ["keyless", "items", "absent"]
    assert "REPLICA IDENTITY FULL" in messages[0] and "add_tables" in messages[1]


@pytest.mark.parametrize("via_root", [True, False])
async def test_one_partition_of_a_published_table_cannot_be_removed(source, via_root):
    source.sql(PARTITIONED.format(", PRIMARY KEY (id)"))
    source.sql(f"CREATE PUBLICATION pub FOR TABLE t WITH (publish_via_partition_root = {via_root})")
    async with source.subscriber(create_publication=False, tables=["t", "leaf"]) as subscriber:
        with pytest.raises(gpool.InvalidConfigError, match="partitioned table"):
            await subscriber.remove_tables("leaf")
        await subscriber.remove_tables("t")
        assert subscriber.tables == []
