"""What is particular to a copy in PostgreSQL: its types, its constraints and its rights."""

import pytest
import trio
from psycopg.conninfo import make_conninfo

import gpool
from gpool.mirror import DriftError, MirrorWarning
from gpool.testing._programs import find_programs

from ..support.proxy import run_proxy
from ..support.waiting import until
from .copies import PostgresCopy
from .helpers import assert_equal, catch_up, mirroring, refusal, start_over

TYPES = """
SELECT attname::text, format_type(atttypid, atttypmod) FROM pg_attribute
WHERE attrelid = 'items'::regclass AND attnum > 2
"""
LABELS = "SELECT enum_range(NULL::mood)::text[]"


@pytest.fixture
def copy(pg_copy):
    return pg_copy


def set_for_database(copy, *settings):
    [(name,)] = copy.sql("SELECT current_database()")
    for setting in settings:
        copy.sql(f"ALTER DATABASE {name} SET {setting}")


async def dump_schema(source, copy):
    programs = find_programs()
    dump = [programs / "pg_dump", "--schema-only", "--no-publications", source.dsn]
    script = (await trio.run_process(dump, capture_stdout=True)).stdout
    restore = [programs / "psql", "-q", "-v", "ON_ERROR_STOP=1", copy.location]
    await trio.run_process(restore, stdin=script, capture_stdout=True)


async def test_rows_with_no_key_are_told_apart_whatever_the_targets_settings(source, copy):
    set_for_database(
        copy,
        *("extra_float_digits = -5", "DateStyle = 'SQL, DMY'", "IntervalStyle = sql_standard"),
        *("array_nulls = off", "xmloption = document", "standard_conforming_strings = off"),
    )
    source.sql(r"""
        CREATE TABLE bag (f float8, n numeric, i interval, a text[], c char(3), b bit(3), x xml,
          p point, o "char", y bytea, m money, t timestamptz, j jsonb);
        ALTER TABLE bag REPLICA IDENTITY FULL""")
    rest = r"'{NULL,a}', 'a', '101', 'a<b/>', '(1,2)', 'c', '\x00ff', 1.5, '2024-02-03', 'null'"
    firsts = ["0.1, 1.0, '1 day'", "0.1, 1.00, '1 day'", "0.1, 1.0, '24 hours'"]
    firsts += ["0.10000000000000002, 1.0, '1 day'", "0.1, 1.0, '-1 day +02:00'"]
    async with mirroring(source, copy, tables=["bag"]) as mirror:
        source.sql("INSERT INTO bag VALUES " + ", ".join(f"({each}, {rest})" for each in firsts))
        for _ in firsts:
            await mirror.caught_up()
            assert_equal(source, copy)
            source.sql("DELETE FROM bag WHERE ctid = (SELECT max(ctid) FROM bag)")


async def test_a_table_with_no_columns_and_a_name_of_a_view(source, copy):
    source.sql("""
        CREATE TABLE bare (); ALTER TABLE bare REPLICA IDENTITY FULL;
        INSERT INTO bare SELECT FROM generate_series(1, 3);
        CREATE VIEW seen AS SELECT 1; ALTER TABLE items ADD what regclass;
        INSERT INTO items VALUES (1, 'a', 'seen')""")
    with pytest.warns(MirrorWarning, match="'what' of public.items is text .* not regclass"):
        await catch_up(source, copy, tables=["items", "bare"])
    async with mirroring(source, copy) as mirror:
        for change in ("INSERT INTO bare SELECT", "DELETE FROM bare WHERE ctid < '(0,3)'"):
            source.sql(change)
            await mirror.caught_up()
            assert_equal(source, copy)
        assert await mirror.verify() == []


async def test_types_are_real_where_they_can_be_and_no_expression_is_copied(source, copy):
    source.sql("""
        CREATE EXTENSION citext; CREATE TYPE pair AS (a int, b int);
        CREATE TYPE mood AS ENUM ('sad', 'ok', 'glad');
        CREATE DOMAIN price AS numeric(5, 2) DEFAULT 1 CHECK (VALUE > 0);
        CREATE DOMAIN fee AS price;
        ALTER TABLE items ADD m mood, ADD ms mood[], ADD f fee, ADD fs fee[],
          ADD c citext, ADD p pair;
        INSERT INTO items VALUES (1, 'a', 'sad', '{ok}', 1.5, '{2}', 'A', '(1,2)'),
          (2, 'b', 'glad', NULL, 2, NULL, NULL, NULL)""")
    copy.sql("CREATE SCHEMA hidden; CREATE EXTENSION citext SCHEMA hidden")
    with pytest.warns(MirrorWarning, match="'p' of public.items is text .* not public.pair"):
        await catch_up(source, copy)
    assert_equal(source, copy)
    expected = {"m": "mood", "ms": "mood[]", "f": "numeric(5,2)", "fs": "numeric(5,2)[]"}
    assert dict(copy.sql(TYPES)) == expected | {"c": "hidden.citext", "p": "text"}
    assert copy.sql("SELECT max(m)::text, sum(f)::text FROM items") == [("glad", "3.50")]


async def test_an_enum_follows_its_labels(source, copy):
    source.sql("""
        CREATE TYPE mood AS ENUM ('sad', 'ok'); ALTER TABLE items ADD m mood, ADD ms mood[];
        INSERT INTO items VALUES (1, 'a', 'sad', '{ok}')""")
    async with mirroring(source, copy) as mirror:
        for script in [
            "ALTER TYPE mood ADD VALUE 'unused' BEFORE 'sad'",
            r"""ALTER TYPE mood ADD VALUE 'it''s "\' AFTER 'sad'""",
            "ALTER TYPE mood ADD VALUE 'NULL'",
            "INSERT INTO items VALUES (2, 'b', 'NULL', enum_range(NULL::mood))",
            "ALTER TYPE mood RENAME VALUE 'sad' TO 'blue'",
            "ALTER TYPE mood ADD VALUE 'spare'",
            "ALTER TYPE mood RENAME VALUE 'spare' TO 'idle'",
        ]:
            source.sql(script)
            await mirror.caught_up()
            assert copy.sql(LABELS) == source.sql(LABELS), script
            assert_equal(source, copy)
    for script in [
        "ALTER TYPE mood ADD VALUE 'new' BEFORE 'ok'; ALTER TYPE mood ADD VALUE '{a, b}'",
        """INSERT INTO items VALUES (3, 'c', 'new', '[2:3]={"{a, b}",NULL}')""",
        "INSERT INTO items VALUES (4, 'd', 'ok')",
        "ALTER TYPE mood RENAME VALUE 'ok' TO 'fine'",
    ]:
        source.sql(script)
    await catch_up(source, copy)
    assert copy.sql(LABELS) == source.sql(LABELS)
    assert_equal(source, copy)


SHOP = """
CREATE TABLE users (
  id int GENERATED ALWAYS AS IDENTITY PRIMARY KEY, email text NOT NULL UNIQUE, edits int DEFAULT 0,
  number int GENERATED ALWAYS AS IDENTITY, loud text GENERATED ALWAYS AS (upper(email)) STORED);
CREATE TABLE orders (id serial PRIMARY KEY, owner int REFERENCES users ON DELETE CASCADE)
  PARTITION BY HASH (id);
CREATE TABLE even PARTITION OF orders FOR VALUES WITH (MODULUS 2, REMAINDER 0);
CREATE TABLE odd PARTITION OF orders FOR VALUES WITH (MODULUS 2, REMAINDER 1);
CREATE TABLE seats (id int PRIMARY KEY, place int UNIQUE); INSERT INTO seats VALUES (1, 1), (2, 2);
CREATE TABLE gifts (PRIMARY KEY (id)) INHERITS (items); INSERT INTO gifts VALUES (1, 'gift');
CREATE FUNCTION count_edit() RETURNS trigger LANGUAGE plpgsql AS
  'BEGIN new.edits := new.edits + 1; RETURN new; END';
CREATE TRIGGER counting BEFORE INSERT OR UPDATE ON users FOR EACH ROW EXECUTE FUNCTION count_edit();
CREATE SEQUENCE tickets INCREMENT -1; SELECT nextval('tickets'), nextval('tickets');
INSERT INTO users (email) VALUES ('a'), ('b'), ('c');
INSERT INTO orders (owner) VALUES (1), (2), (3);
"""
SHOP_TABLES = ["items", "users", "orders", "seats"]


async def test_a_dumped_schema_with_its_constraints_and_triggers_gives_an_equal_copy(source, copy):
    source.sql(SHOP)
    await dump_schema(source, copy)

    def assert_equal():
        for table in ("users", "orders", "seats", "ONLY items", "gifts"):
            rows = f"SELECT t::text FROM {table} t ORDER BY 1"
            assert copy.sql(rows) == source.sql(rows)

    async with mirroring(source, copy, tables=SHOP_TABLES) as mirror:
        for script in [
            "UPDATE users SET email = 'x' WHERE id = 1; UPDATE users SET email = 'a' WHERE id = 2",
            "UPDATE seats SET place = 0 WHERE id = 1; UPDATE seats SET place = 1 WHERE id = 2;"
            "UPDATE seats SET place = 2 WHERE id = 1",
            "UPDATE users SET number = DEFAULT; DELETE FROM users WHERE id = 3",
            "UPDATE orders SET id = id + 101",
            "ALTER TABLE items ADD n int DEFAULT 4; ALTER TABLE items RENAME n TO m",
            "ALTER TABLE items ALTER m TYPE int8; ALTER TABLE items DROP name",
            "ALTER TABLE users ALTER loud DROP EXPRESSION",
        ]:
            source.sql(script)
            await mirror.caught_up()
            assert_equal()
        mirror.reload("users")
        assert await mirror.verify() == []
        await mirror.copy_sequences()
    for sql in [
        "INSERT INTO users (email) VALUES ('d') RETURNING id, number",
        "SELECT nextval('tickets')",
    ]:
        assert copy.sql(sql) == source.sql(sql)
    assert copy.sql("INSERT INTO orders DEFAULT VALUES RETURNING id") == [(104,)]


async def test_a_role_that_cannot_silence_triggers_is_told_what_to_grant(
    source, copy, role, server_version
):
    [(database,)] = copy.sql("SELECT current_database()")
    copy.sql(f"GRANT CREATE ON DATABASE {database} TO {role}; GRANT ALL ON SCHEMA public TO {role}")
    humble = PostgresCopy(make_conninfo(copy.location, user=role, password="secret"))
    source.insert(1)
    try:
        await catch_up(source, humble)
        copy.sql("CREATE TABLE notes (item int REFERENCES items ON DELETE CASCADE)")
        copy.sql("INSERT INTO notes VALUES (1)")
        source.sql("DELETE FROM items")
        grant = f"GRANT SET ON PARAMETER session_replication_role TO {role}"
        setting = f"ALTER ROLE {role} SET session_replication_role = replica"
        message = await refusal(source, humble)
        assert "notes_item_fkey" in message and grant in message and setting in message
        copy.sql(grant if server_version >= 15 else setting)
        await catch_up(source, humble)
        assert copy.sql("SELECT (SELECT count(*) FROM items), item FROM notes") == [(0, 1)]
    finally:
        copy.sql(f"DROP OWNED BY {role} CASCADE")


@pytest.mark.parametrize(
    ("blocker", "migration"),
    [
        ("VIEW mine AS SELECT name FROM items", "ALTER TABLE items DROP name"),
        ("VIEW mine AS SELECT name FROM items", "ALTER TABLE items ALTER name TYPE varchar(9)"),
        ("VIEW mine AS SELECT id FROM items", "DROP TABLE items"),
        ("INDEX mine ON items (lower(name))", "ALTER TABLE items ALTER name TYPE int USING 1"),
        ("UNIQUE INDEX mine ON items (name)", "INSERT INTO items VALUES (2, 'x')"),
    ],
)
async def test_an_object_in_the_way_is_named_and_the_next_run_goes_on(
    source, copy, blocker, migration
):
    source.insert(1)
    await catch_up(source, copy)
    copy.sql(f"CREATE {blocker}")
    source.sql(migration)
    message = await refusal(source, copy, create_publication=False)
    assert "mine" in message and "run the mirror again" in message
    copy.sql(f"DROP {'VIEW' if 'VIEW' in blocker else 'INDEX'} mine")
    await catch_up(source, copy, create_publication=False)
    assert_equal(source, copy)


async def test_the_users_columns_and_grants_survive_updates_and_reloads(source, copy):
    source.insert(1, 2)
    async with mirroring(source, copy) as mirror:
        copy.sql("ALTER TABLE items ADD note text DEFAULT 'none'; GRANT SELECT ON items TO PUBLIC")
        copy.sql("UPDATE items SET note = 'mine' WHERE id = 1; DELETE FROM items WHERE id = 2")
        source.sql("UPDATE items SET name = 'y' WHERE id = 1")
        mirror.reload("items")
        await mirror.caught_up()
    assert copy.sql("TABLE items ORDER BY id") == [(1, "y", "mine"), (2, "x", "none")]
    assert copy.sql("SELECT has_table_privilege('public', 'items', 'SELECT')") == [(True,)]
    source.sql("ALTER TABLE items ADD note text")
    assert "has one of that name" in await refusal(source, copy)


async def test_an_insert_that_meets_its_key_is_drift(source, copy):
    await catch_up(source, copy)
    copy.sql("INSERT INTO items VALUES (1, 'not the same')")
    source.insert(1)
    assert "a row with the key of a new one" in await refusal(source, copy, DriftError)


@pytest.mark.parametrize("identity", ["USING INDEX wide_code_key", "FULL"])
async def test_an_index_finds_rows_that_have_no_primary_key(source, copy, identity):
    source.sql(f"""
        CREATE TABLE wide (code text NOT NULL UNIQUE, n int, j json);
        ALTER TABLE wide REPLICA IDENTITY {identity};
        INSERT INTO wide SELECT g, NULL, '1' FROM generate_series(1, 100000) g""")
    async with mirroring(source, copy, tables=["wide"]) as mirror:
        for code in range(1, 21):
            source.sql("UPDATE wide SET n = 1 WHERE code = %s", str(code))
            await mirror.caught_up()
    scans = "SELECT idx_scan, seq_tup_read FROM pg_stat_user_tables WHERE relname = 'wide'"
    await until(lambda: (copy.sql(scans)[0][0] or 0) >= 20)
    assert copy.sql(scans)[0][1] < 300_000  # Building the index reads the table once.
    assert copy.sql("SELECT sum(n) FROM wide") == [(20,)]


async def test_a_crash_of_the_target_loses_and_repeats_nothing(source, new_server):
    server = new_server(synchronous_commit="off", wal_writer_delay="10s")
    copy = PostgresCopy(server.conninfo)
    source.sql("ALTER TABLE items DROP CONSTRAINT items_pkey, REPLICA IDENTITY FULL")
    async with mirroring(source, copy, standby_interval=0.05) as mirror:
        source.insert(1, 5)
        await mirror.caught_up()
        await trio.to_thread.run_sync(server.stop, "immediate")
        source.insert(6, 9)
        await until(lambda: mirror.statistics().restarts)
        await trio.to_thread.run_sync(server.start)
        await mirror.caught_up()
        assert_equal(source, copy)


async def test_a_commit_whose_answer_is_lost_is_not_repeated(source, copy):
    source.sql("ALTER TABLE items DROP CONSTRAINT items_pkey, REPLICA IDENTITY FULL")
    with run_proxy(copy.location) as proxy:
        async with mirroring(source, PostgresCopy(proxy.dsn)) as mirror:
            proxy.delay = 0.1
            source.insert(1)
            await until(lambda: copy.sql("TABLE items"))
            proxy.cut()
            proxy.delay = 0
            await mirror.caught_up()
            assert mirror.statistics().restarts
    assert_equal(source, copy)


@pytest.mark.slow
async def test_a_first_load_of_many_tables_does_not_lock_them_all_at_once(source, copy):
    names = [f"t{number}" for number in range(120)]
    source.sql("".join(f"CREATE TABLE {name} (id int PRIMARY KEY);" for name in names))
    made = "SELECT FROM pg_tables WHERE schemaname = 'public'"
    async with mirroring(source, copy, wait=False, tables=names) as mirror:
        await until(lambda: mirror.statistics().commits and len(copy.sql(made)) == len(names), 60)
    together = "SELECT count(*) FROM pg_class WHERE relname ~ '^t[0-9]+$' GROUP BY xmin::text"
    assert max(copy.sql(together)) <= (50,)


async def test_the_source_is_never_adopted_but_can_have_a_copy_in_another_schema(source):
    itself = PostgresCopy(source.dsn)
    assert "source's own database" in await refusal(source, itself)
    await start_over(source, itself)
    source.sql("ALTER TABLE items DROP CONSTRAINT items_pkey, REPLICA IDENTITY FULL")
    source.insert(1, 3)
    async with mirroring(source, itself, {"public": "copied"}) as mirror:
        source.insert(4)
        assert await mirror.verify() == []
    assert source.value("SELECT sum(id) FROM copied.items") == 10


def test_first_mistakes_are_refused_before_any_work():
    with pytest.raises(gpool.InvalidConfigError, match="max_conns"):
        gpool.mirror.open_postgres("", max_conns=3)
    with pytest.raises(TypeError, match="async with"):
        trio.run(gpool.mirror.run, object(), gpool.mirror.open_postgres(""))
