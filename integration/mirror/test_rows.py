"""Every target ends with the source's rows, and its readers see only whole things."""

import random

import pytest
import trio

from gpool import InvalidConfigError
from gpool.cdc import SubscriberClosedError
from gpool.mirror import Difference, DriftError

from ..cdc.helpers import writing
from ..support.waiting import until
from .helpers import assert_equal, catch_up, mirroring, refusal, states

LONG = "(SELECT string_agg(md5(g::text), '') FROM generate_series(1, 300) g)"
AWKWARD = rf"""
CREATE TABLE "Do""cs $1" (id int PRIMARY KEY, "n; {{x}}" int, body text, code text UNIQUE);
ALTER TABLE "Do""cs $1" ALTER body SET STORAGE EXTERNAL;
INSERT INTO "Do""cs $1" VALUES (1, 0, {LONG}, 'a'), (2, 0, E'\\N\t"é\n\\', 'b'), (3, 0, '', NULL);
CREATE TABLE twins (a int, b bpchar, j json); ALTER TABLE twins REPLICA IDENTITY FULL;
INSERT INTO twins VALUES (1, 'a'), (1, 'a  '), (2, NULL), (2, NULL), (2, NULL), (2, '');
CREATE TABLE heir () INHERITS (twins); ALTER TABLE heir REPLICA IDENTITY FULL;
INSERT INTO heir VALUES (1, 'a  ');
CREATE TABLE ranks (pos int PRIMARY KEY DEFERRABLE, n int); ALTER TABLE ranks REPLICA IDENTITY FULL;
INSERT INTO ranks SELECT g, g % 2 FROM generate_series(1, 12000) g;
CREATE TABLE whole (id int PRIMARY KEY, n int); ALTER TABLE whole REPLICA IDENTITY FULL;
INSERT INTO whole VALUES (1, 1), (2, 2);
CREATE TABLE pairs (a int, b text, PRIMARY KEY (a, b)); INSERT INTO pairs VALUES (1, 'a'), (1, 'b');
CREATE TABLE coded (code text NOT NULL UNIQUE, n int); INSERT INTO coded VALUES ('a', 1), ('b', 2);
ALTER TABLE coded REPLICA IDENTITY USING INDEX coded_code_key;
CREATE TABLE parts (id int PRIMARY KEY, n int) PARTITION BY RANGE (id);
CREATE TABLE low PARTITION OF parts FOR VALUES FROM (0) TO (9);
CREATE TABLE high PARTITION OF parts DEFAULT; INSERT INTO parts VALUES (1, 1), (2, 2);
"""
TABLES = ["items", ("public", 'Do"cs $1'), "twins", "ranks", "whole", "pairs", "coded", "parts"]
DOCS = '"Do""cs $1"'
CHANGES = [
    f'UPDATE {DOCS} SET "n; {{x}}" = 1; UPDATE {DOCS} SET id = id + 10 WHERE id = 1',
    f"UPDATE {DOCS} SET id = 0 WHERE id = 2; UPDATE {DOCS} SET id = 2 WHERE id = 11;"
    f"UPDATE {DOCS} SET id = 11 WHERE id = 0",
    f"DELETE FROM {DOCS} WHERE id = 3; INSERT INTO {DOCS} VALUES (3, 5, {LONG}), (4, 5, 'x');"
    f"UPDATE {DOCS} SET code = 'c' WHERE id = 3; DELETE FROM {DOCS} WHERE id = 4",
    "DELETE FROM ONLY twins WHERE octet_length(b) = 3",
    "DELETE FROM ONLY twins WHERE ctid IN ('(0,3)', '(0,4)'); UPDATE twins SET j = '{ }'",
    "UPDATE ranks SET pos = pos + 1",
    "UPDATE whole SET n = 5 WHERE id = 1; UPDATE whole SET id = 3 WHERE id = 2",
    "UPDATE pairs SET a = a; UPDATE pairs SET b = 'c' WHERE b = 'a';"
    "DELETE FROM pairs WHERE b = 'b'",
    "UPDATE coded SET n = 3; UPDATE coded SET code = 'c' WHERE code = 'a'",
    "ALTER TABLE coded REPLICA IDENTITY FULL; DELETE FROM coded WHERE code = 'b'",
    "UPDATE parts SET id = 10 WHERE id = 1; UPDATE parts SET n = NULL",
    "INSERT INTO items VALUES (1); TRUNCATE items, parts; INSERT INTO items VALUES (2)",
]


@pytest.mark.parametrize("schema_changes", [True, False])
@pytest.mark.slow
async def test_awkward_changes_give_an_equal_copy(source, copy, schema_changes):
    source.sql(AWKWARD)
    async with mirroring(source, copy, tables=TABLES, schema_changes=schema_changes) as mirror:
        assert_equal(source, copy)
        for change in CHANGES:
            source.sql(change)
            await mirror.caught_up()
            assert_equal(source, copy, change)
        assert await mirror.verify() == []
        assert set(states(mirror).values()) == {"live"}
    assert copy.staging_tables() == []


async def test_a_backlog_of_random_changes_folds_to_the_same_rows(source, admin, copy):
    source.sql(f"""
        ALTER TABLE items ADD body text, ALTER body SET STORAGE EXTERNAL;
        INSERT INTO items SELECT g, 'a', g || {LONG} FROM generate_series(1, 10) g;
        CREATE TABLE bag (id int, name text); ALTER TABLE bag REPLICA IDENTITY FULL""")
    await catch_up(source, copy, tables=["items", "bag"])
    rng = random.Random(1)
    steps = [
        f"INSERT INTO items VALUES (%(a)s, 'new', %(b)s || {LONG}) ON CONFLICT DO NOTHING",
        "UPDATE items SET name = %(b)s WHERE id = %(a)s",
        "UPDATE items SET id = %(b)s WHERE id = %(a)s AND %(b)s NOT IN (SELECT id FROM items)",
        "UPDATE items SET id = %(b)s WHERE id = %(a)s AND %(b)s NOT IN (SELECT id FROM items)",
        "DELETE FROM items WHERE id = %(a)s AND id < %(b)s / 2",
        "INSERT INTO bag VALUES (%(a)s / 4), (%(b)s / 4)",
        "UPDATE bag SET id = %(b)s / 4 WHERE ctid = (SELECT min(ctid) FROM bag WHERE id = %(a)s)",
        "DELETE FROM bag WHERE ctid = (SELECT max(ctid) FROM bag WHERE id = %(a)s / 4)",
    ]
    admin.execute("SET synchronous_commit = off")
    for _ in range(3):
        for _ in range(300):
            admin.execute(rng.choice(steps), {"a": rng.randint(1, 16), "b": rng.randint(1, 16)})
        source.sql("SELECT pg_logical_emit_message(true, 'flush', '')")
        statistics = await catch_up(source, copy, tables=["items", "bag"])
        assert_equal(source, copy)
        assert 0 < statistics.commits < statistics.changes / 2 and statistics.loaded_rows == 0


async def test_a_large_transaction_is_atomic_even_if_the_run_ends_inside_it(source, copy):
    async with mirroring(source, copy) as mirror:
        source.insert(1)
        source.insert(2, 40_000)
        # By then a batch from inside it is done, and the slot must not have moved for that.
        await until(lambda: mirror._follower.statistics().delivered_events > 15_000)
        assert mirror.statistics().lag > 0
    seen = set()
    async with mirroring(source, copy, wait=False):
        while 40_000 not in seen:
            seen.add(copy.sql("SELECT count(*) FROM public.items")[0][0])
            await trio.sleep(0.01)
    assert seen <= {0, 1, 40_000}


async def test_a_load_changes_over_at_once_and_keeps_the_users_objects(source, copy):
    source.insert(1, 3000)
    count = "SELECT count(*) FROM public.items"
    async with mirroring(source, copy, chunk_size=50) as mirror:
        copy.sql("CREATE VIEW public.named AS SELECT * FROM public.items")
        copy.sql("CREATE INDEX by_name ON public.items (name)")
        copy.sql("DELETE FROM public.items WHERE id > 1000")
        mirror.reload("items")
        while not (now := mirror.statistics().tables[0]).loaded_rows:
            await trio.sleep(0.001)
        assert (now.schema, now.table, now.state) == ("public", "items", "loading")
        with copy.snapshot() as older:
            await mirror.caught_up()
            assert older(count) == [(1000,)]
        assert copy.sql("SELECT count(*) FROM public.named") == [(3000,)]
        copy.sql("DROP INDEX public.by_name")
        with copy.snapshot() as older:
            source.sql("TRUNCATE items")
            await mirror.caught_up()
            assert (older(count), copy.sql(count)) == ([(3000,)], [(0,)])


@pytest.mark.slow
async def test_loads_and_verification_are_exact_while_the_source_is_written(source, copy):
    source.sql("CREATE TABLE bag (id int UNIQUE, name text); ALTER TABLE bag REPLICA IDENTITY FULL")
    source.sql("INSERT INTO bag SELECT generate_series(1, 1500)")
    source.insert(1, 1500)
    with writing(source, ["items", "bag"]) as stop:
        async with mirroring(source, copy, tables=["items", "bag"], chunk_size=100) as mirror:
            for _ in range(2):
                assert await mirror.verify() == []
                mirror.reload("items", "bag")
            await trio.to_thread.run_sync(stop)
            await mirror.caught_up()
            assert_equal(source, copy)


async def test_verify_finds_each_kind_of_difference_and_mends_nothing(source, copy):
    source.sql("CREATE TABLE bag (n int, b text); ALTER TABLE bag REPLICA IDENTITY FULL")
    source.sql("INSERT INTO bag VALUES (1, NULL), (1, NULL), (2, '')")
    source.insert(1, 40)
    async with mirroring(source, copy, tables=["items", "bag"]) as mirror:
        copy.sql("""
            UPDATE public.items SET name = NULL WHERE id = 1;
            DELETE FROM public.items WHERE id > 25;
            INSERT INTO public.items VALUES (77, 'x'); INSERT INTO public.bag VALUES (1, NULL)""")
        twin, changed, extra, missing = found = await mirror.verify()

        def difference(table, kind, key):
            return Difference(schema="public", table=table, kind=kind, count=1, keys=(key,))

        assert twin == difference("bag", "extra", {"n": "1", "b": None})
        assert changed == difference("items", "changed", {"id": "1"})
        assert extra == difference("items", "extra", {"id": "77"})
        assert (missing.kind, missing.count, len(missing.keys)) == ("missing", 15, 10)
        assert all(int(key["id"]) > 25 for key in missing.keys)
        assert await mirror.verify("public.items") == found[1:]
        mirror.reload("items")
        assert await mirror.verify() == [twin]
        with pytest.raises(InvalidConfigError, match="not published"):
            await mirror.verify("absent")
    with pytest.raises(SubscriberClosedError, match="mirror has stopped"):
        await mirror.verify()


@pytest.mark.parametrize("call", ["caught_up", "verify", "copy_sequences"])
async def test_a_caller_that_is_cancelled_with_its_mirror_gets_no_error(source, pg_copy, call):
    async with mirroring(source, pg_copy) as mirror:
        pass
    with trio.CancelScope() as scope:
        scope.cancel()
        await getattr(mirror, call)()
    assert scope.cancelled_caught


async def test_verify_gives_no_false_alarm_when_a_migration_comes_in_the_middle(source, copy):
    source.insert(1, 2000)
    async with mirroring(source, copy, chunk_size=20) as mirror, trio.open_nursery() as nursery:

        async def migrate():
            while states(mirror) != {"items": "verifying"}:
                await trio.sleep(0.001)
            rewrite = "ALTER TABLE items ALTER name TYPE text USING id; UPDATE items SET id = -id"
            await trio.to_thread.run_sync(source.sql, rewrite)

        nursery.start_soon(migrate)
        assert await mirror.verify() == []
        await mirror.caught_up()
        assert_equal(source, copy)


@pytest.mark.parametrize(
    ("damage", "change"),
    [
        ("DELETE FROM public.items WHERE id = 1", "UPDATE items SET name = 'b'"),
        ("DELETE FROM public.items WHERE id = 1", "DELETE FROM items WHERE id = 1"),
        ("DROP TABLE public.items", "INSERT INTO items VALUES (3)"),
    ],
)
@pytest.mark.filterwarnings("ignore:public.items has gone")
async def test_drift_stops_the_run_and_the_next_one_loads_the_table(source, copy, damage, change):
    source.insert(1, 2)
    await catch_up(source, copy)
    copy.sql(damage)
    source.sql(change)
    assert "public.items has drifted" in await refusal(source, copy, DriftError)
    await catch_up(source, copy)
    assert_equal(source, copy)


@pytest.mark.postgres(15)
async def test_a_row_that_enters_a_row_filter_keeps_its_large_value(source, copy):
    source.sql(f"""
        ALTER TABLE items ALTER name SET STORAGE EXTERNAL; INSERT INTO items VALUES (1, {LONG});
        CREATE PUBLICATION pub FOR TABLE items WHERE (id > 5)""")
    async with mirroring(source, copy, create_publication=False) as mirror:
        source.sql("UPDATE items SET id = 6")
        await mirror.caught_up()
        assert copy.sql("SELECT id, length(name) FROM public.items") == [(6, 9600)]
