"""`incremental=True`: the events of a load in chunks, and that it is exact."""

from itertools import pairwise, product

import psycopg
import pytest
import trio
from psycopg.conninfo import make_conninfo

import gpool
from gpool.cdc import Op, PublicationWarning, ServerConfigError
from gpool.postgres._catalog import publications, tables, unlocked
from gpool.postgres._loading import chunk_reader, chunked_load
from gpool.postgres._source.connection import ordinary_link
from gpool.postgres._source.options import read_options

from ..support.waiting import until
from .chunks import BUSY, FIRST, Copy, churning, is_read
from .helpers import Source, is_load_end, take, take_until


async def test_the_events_of_a_first_load(source):
    source.insert(1, 3)
    async with source.stream(chunk_size=2, **FIRST) as stream:
        assert source.slots() == [source.slot]
        events = await take_until(stream, is_load_end)
        source.insert(4)
        events += await take(stream, 1)
    assert [(e.op, e.table, e.key, e.load_key, e.ends_transaction) for e in events] == [
        (Op.SNAPSHOT, "items", None, ("id",), True),
        (Op.READ, "items", {"id": "1"}, ("id",), False),
        (Op.READ, "items", {"id": "2"}, ("id",), True),
        (Op.READ, "items", {"id": "3"}, ("id",), True),
        (Op.LOADED, "items", None, ("id",), True),
        (Op.SNAPSHOT_END, "", None, (), True),
        (Op.INSERT, "items", {"id": "4"}, (), True),
    ]
    assert all(a.position <= b.position for a, b in pairwise(events))
    assert events[1].columns == events[-1].columns
    assert source.confirmed() >= events[-1].lsn


@pytest.mark.parametrize(
    "ddl",
    [
        "",
        "ALTER TABLE busy REPLICA IDENTITY FULL",
        """ALTER TABLE busy RENAME TO flat;
        CREATE TABLE busy (LIKE flat INCLUDING ALL) PARTITION BY HASH (id);
        CREATE TABLE p0 PARTITION OF busy FOR VALUES WITH (MODULUS 2, REMAINDER 0);
        CREATE TABLE p1 PARTITION OF busy FOR VALUES WITH (MODULUS 2, REMAINDER 1);
        INSERT INTO busy SELECT * FROM flat""",
    ],
    ids=["plain", "full", "partitioned"],
)
async def test_a_load_is_exact_while_keys_move_and_large_values_stay(source, ddl):
    source.sql(f"{BUSY}; {ddl}")
    copy = Copy()
    async with source.stream(tables=["busy"], chunk_size=10, patience=90, **FIRST) as stream:
        with churning(source):
            await copy.follow(stream)
            stream.request_snapshot("busy")
            await copy.follow(stream)
        await copy.catch_up(stream)
    copy.check(source, "busy")
    assert copy.counts[Op.SNAPSHOT, "busy"] == 2 and copy.counts[Op.UPDATE, "busy"]


async def test_typed_values_are_the_same_in_rows_and_changes(source):
    source.sql(BUSY)
    copy = Copy()
    async with source.stream(tables=["busy"], chunk_size=20, typed=True, **FIRST) as stream:
        with churning(source):
            await copy.follow(stream)
        await copy.catch_up(stream)
    found = {tuple(row.values()) for row in copy.tables["busy"].values()}
    assert found == set(source.sql("SELECT * FROM busy"))


@pytest.mark.postgres(15)
async def test_a_row_that_enters_the_filter_without_its_large_value_is_read_again(source):
    source.sql(f"{BUSY}; CREATE PUBLICATION pub FOR TABLE busy WHERE (id < 200)")
    copy = Copy()
    async with source.stream(create_publication=False, chunk_size=5, buffer=1, **FIRST) as stream:
        await copy.follow(stream, is_read("busy", "5"))
        source.sql("UPDATE busy SET id = 0 WHERE id = 250; UPDATE busy SET id = 999 WHERE id = 90")
        await copy.follow(stream)
    copy.check(source, "busy", "id < 200")


LETTERS = "chr(65 + g % 50) || g"
KEYS = {
    "mixed directions": (
        "a int NOT NULL, b text NOT NULL",
        "a DESC, b NULLS FIRST",
        r"g % 3, E'\t\\\'' || g",
    ),
    "pattern order": ("a varchar(9) NOT NULL", "a varchar_pattern_ops", LETTERS),
    "padded pattern": ("a char(9) NOT NULL", "a bpchar_pattern_ops DESC", LETTERS),
    "plain varchar": ("a varchar(9) NOT NULL", "a", LETTERS),
    "citext as text": ("a far.citext NOT NULL", "a text_ops", LETTERS),
    "names for numbers": ("a regclass NOT NULL", "a", "g + 1200"),
    "another collation": ("a text NOT NULL", 'a COLLATE "POSIX"', LETTERS),
    "off the search path": ("a far.citext NOT NULL", "a", LETTERS),
    "enum and array": ("a far.sure NOT NULL, b int[] NOT NULL", "a, b", "'a', ARRAY[g % 2, g]"),
    "padded and exact": ("a char(5) NOT NULL, b float8 NOT NULL", "a, b", "g % 2, g / 3.0"),
}


@pytest.mark.parametrize("kind", KEYS)
async def test_a_key_is_walked_in_its_own_order_and_by_its_index(source, kind):
    columns, index, values = KEYS[kind]
    source.sql(f"""
        CREATE SCHEMA far; CREATE EXTENSION citext SCHEMA far;
        CREATE TYPE far.mood AS ENUM ('z', 'a'); CREATE DOMAIN far.sure AS far.mood;
        CREATE TABLE t ({columns}); CREATE UNIQUE INDEX i ON t ({index});
        ALTER TABLE t REPLICA IDENTITY USING INDEX i;
        INSERT INTO t SELECT {values} FROM generate_series(1, 60) g""")
    copy = Copy()
    async with source.stream(tables=["t"], chunk_size=7, **FIRST) as stream:
        await copy.follow(stream)
    copy.check(source, "t")
    assert copy.counts[Op.READ, "t"] == 60 and copy.keys["t"]
    # A scan and a sort for each chunk would read each row several times.
    read = "SELECT idx_tup_read FROM pg_stat_user_indexes WHERE indexrelname = 'i'"
    await until(lambda: source.value(read) >= 60)
    assert source.value(read) < 100


async def test_a_truncate_restarts_nothing(source):
    source.sql(BUSY)
    source.insert(1, 30)
    copy = Copy()
    async with source.stream(tables=["busy", "items"], chunk_size=10, buffer=1, **FIRST) as stream:
        await copy.follow(stream, is_read("busy"))
        script = "TRUNCATE busy, items; INSERT INTO busy VALUES (1, 1), (900, 1)"
        await trio.to_thread.run_sync(source.sql, script)
        await copy.follow(stream)
        await copy.catch_up(stream)
    copy.check(source, "busy")
    copy.check(source, "items")
    assert copy.counts[Op.SNAPSHOT, "busy"] == copy.counts[Op.SNAPSHOT, "items"] == 1


async def test_a_mass_change_of_keys_starts_the_table_over(source, monkeypatch):
    monkeypatch.setattr(chunked_load, "_MOST_MISSING", 20)
    source.insert(1, 100)
    copy = Copy()
    async with source.stream(chunk_size=10, buffer=1, **FIRST) as stream:
        await copy.follow(stream, is_read("items"))
        source.sql("UPDATE items SET id = -id")
        await copy.follow(stream)
    copy.check(source, "items")
    assert copy.counts[Op.SNAPSHOT, "items"] == 2


async def test_rows_that_come_without_events_start_the_table_over(source):
    source.sql("""
        CREATE TABLE t (id int PRIMARY KEY) PARTITION BY RANGE (id);
        CREATE TABLE high PARTITION OF t FOR VALUES FROM (1) TO (99);
        CREATE TABLE low (id int PRIMARY KEY);
        INSERT INTO low VALUES (0); INSERT INTO t SELECT generate_series(1, 50)""")
    copy = Copy()
    async with source.stream(tables=["t"], chunk_size=5, buffer=1, **FIRST) as stream:
        await copy.follow(stream, is_read("t"))
        source.sql("ALTER TABLE t ATTACH PARTITION low FOR VALUES FROM (0) TO (1)")
        await copy.follow(stream)
    copy.check(source, "t")


async def test_a_table_that_is_unpublished_during_its_load_gets_a_warning(source):
    source.insert(1, 50)
    source.sql("CREATE PUBLICATION pub FOR TABLE items")
    async with source.stream(create_publication=False, chunk_size=5, buffer=1, **FIRST) as stream:
        await take_until(stream, is_read("items"))
        source.sql("ALTER PUBLICATION pub DROP TABLE items")
        with pytest.warns(PublicationWarning, match="only a part of its rows"):
            await take_until(stream, is_load_end)


async def test_a_chunk_is_bounded_in_bytes(source, monkeypatch):
    monkeypatch.setattr(chunk_reader, "CHUNK_BYTES", 50_000)
    source.insert(1, 200, width=5000)
    copy = Copy()
    async with source.stream(**FIRST) as stream:
        events = await copy.follow(stream)
    copy.check(source, "items")
    ends = [i for i, event in enumerate(events) if event.ends_transaction]
    assert max(b - a for a, b in pairwise(ends)) <= 11 and copy.counts[Op.READ, "items"] == 200


@pytest.mark.parametrize(
    ("ddl", "options"),
    [
        ("(id int, n int); ALTER TABLE t REPLICA IDENTITY FULL", {}),
        ("(id int PRIMARY KEY DEFERRABLE, n int); ALTER TABLE t REPLICA IDENTITY FULL", {}),
        ("(id int PRIMARY KEY, n int)", {"publish": "insert, update"}),
    ],
    ids=["no key", "deferrable", "no deletes"],
)
async def test_a_table_with_no_key_to_go_by_is_read_by_one_snapshot(source, ddl, options):
    source.sql(f"CREATE TABLE t {ddl}; INSERT INTO t VALUES (1, 1), (2, 2), (3, 3)")
    async with source.stream(tables=["t", "items"], chunk_size=2, **FIRST, **options) as stream:
        events = await take_until(stream, is_load_end)
    assert [(e.op, e.load_key, e.ends_transaction) for e in events if e.table == "t"] == [
        (Op.SNAPSHOT, (), False),
        *[(Op.READ, (), False)] * 3,
        (Op.LOADED, (), True),
    ]
    assert [event.table for event in events if event.op is Op.LOADED] == ["items", "t"]


async def test_no_stream_delivers_a_watermark(source):
    source.insert(1)
    await source.prepare(slot_name=f"{source.slot}_2")
    async with source.stream(messages=True, **FIRST) as stream:
        assert Op.MESSAGE not in {event.op for event in await take_until(stream, is_load_end)}
    source.insert(2)
    async with source.stream(slot_name=f"{source.slot}_2", messages=True) as stream:
        assert (await anext(stream)).key == {"id": "2"}


async def test_a_role_needs_only_its_columns_and_the_right_to_write_messages(source, role):
    source.insert(1, 2)
    source.sql(f"""
        CREATE PUBLICATION pub FOR TABLE items; GRANT SELECT (id, name) ON items TO {role};
        ALTER ROLE {role} SET default_transaction_read_only = on""")
    options = {"dsn": make_conninfo(source.dsn, user=role, password="secret")}
    options |= {"create_publication": False, **FIRST}
    functions = "SELECT string_agg(oid::regprocedure::text, ', ') FROM pg_proc WHERE proname = %s"
    emit = source.value(functions, "pg_logical_emit_message")
    source.sql(f"REVOKE EXECUTE ON FUNCTION {emit} FROM PUBLIC")
    with pytest.raises(ServerConfigError, match="GRANT EXECUTE ON FUNCTION pg_logical_emit"):
        await source.prepare(**options)
    assert source.slots() == []
    source.sql(f"GRANT EXECUTE ON FUNCTION {emit} TO {role}")
    async with source.stream(**options) as stream:
        assert len(await take_until(stream, is_load_end)) == 5


async def test_a_load_that_cannot_be_whole_is_raised_in_the_loop(source, role):
    source.sql(f"""
        CREATE PUBLICATION pub FOR TABLE items; GRANT SELECT ON items TO {role};
        ALTER TABLE items ENABLE ROW LEVEL SECURITY""")
    dsn = make_conninfo(source.dsn, user=role, password="secret")
    async with source.stream(dsn, incremental=True) as stream:
        stream.request_snapshot("items")
        with pytest.raises(psycopg.errors.InsufficientPrivilege, match="BYPASSRLS"):
            await anext(stream)
    async with source.stream(incremental=True) as stream:
        stream.request_snapshot("itmes")
        with pytest.raises(gpool.InvalidConfigError, match="not published"):
            await anext(stream)
    with pytest.raises(gpool.InvalidConfigError, match="chunk_size"):
        source.subscriber(chunk_size=0)


@pytest.mark.parametrize("encoding", ["WIN1252", "LATIN1", "SQL_ASCII"])
async def test_keys_in_another_encoding(source, cluster, encoding):
    name = f"{source.slot}_db"
    source.sql(f"CREATE DATABASE {name} ENCODING '{encoding}' LOCALE 'C' TEMPLATE template0")
    other = Source(make_conninfo(cluster, dbname=name, client_encoding="UTF8"))
    try:
        other.sql("CREATE TABLE t (id text PRIMARY KEY); INSERT INTO t VALUES ('é'), ('ü'), ('ÿ')")
        async with other.stream(tables=["t"], chunk_size=1, **FIRST) as stream:
            events = await take_until(stream, is_load_end)
        assert [event.after["id"] for event in events if event.after] == ["é", "ü", "ÿ"]
    finally:
        source.sql(f"DROP DATABASE {name} WITH (FORCE)")


TREE = """
CREATE SCHEMA s;
CREATE TABLE top (id int PRIMARY KEY, n int, g int GENERATED ALWAYS AS (id) STORED)
  PARTITION BY RANGE (id);
CREATE TABLE s.middle PARTITION OF top FOR VALUES FROM (0) TO (9) PARTITION BY RANGE (id);
CREATE TABLE leaf PARTITION OF s.middle DEFAULT; CREATE TABLE other PARTITION OF top DEFAULT;
CREATE TABLE heir () INHERITS (items); CREATE UNLOGGED TABLE s.brief (); CREATE VIEW s.v AS SELECT
"""
PUBLICATIONS = {
    14: ["ALL TABLES", "TABLE top", "TABLE s.middle, items", "TABLE leaf, ONLY items"],
    15: ["TABLES IN SCHEMA s", "TABLE leaf (id) WHERE (id > 1), other (id, n)"],
    18: ["TABLE leaf (id, g)"],
}


async def test_gpools_account_of_a_publication_is_the_servers(source, server_version):
    source.sql(TREE)
    config = read_options(source.dsn, {"slot_name": "s", "publication_name": "p"})
    terms = ["publish_via_partition_root = false", "publish_via_partition_root"]
    terms += ["publish_generated_columns = stored"] if server_version >= 18 else []
    members = [each for v, some in PUBLICATIONS.items() if v <= server_version for each in some]
    async with ordinary_link(config.source) as link:
        for what, how in product(members, terms):
            source.sql("DROP PUBLICATION IF EXISTS p")
            source.sql(f"CREATE PUBLICATION p FOR {what} WITH ({how})")
            assert await unlocked.published(link, "p") == await publications.published(link, "p")
            ours, theirs = [
                [(t.subject, t.row_filter) for t in await each.describe(link, "p", None)]
                for each in (unlocked, tables)
            ]
            assert ours == theirs != [], (what, how)
