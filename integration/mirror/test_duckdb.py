"""What is particular to a copy in DuckDB: its types, its names, its file and its indexes."""

import subprocess
import sys
from pathlib import Path

import duckdb
import pytest
import trio

import gpool
from gpool.mirror import DriftError, MirrorWarning

from ..support.waiting import until
from .duckdb_copy import duckdb_copy
from .helpers import (
    PATIENCE,
    assert_equal,
    catch_up,
    mirroring,
    process_of,
    refusal,
    running,
    subscriber_of,
)

lenient = pytest.mark.filterwarnings("ignore::gpool.mirror.MirrorWarning")


@pytest.fixture
def copy(tmp_path):
    with duckdb_copy(None, tmp_path) as copy:
        yield copy


TEXTS = ["", "NULL", r"\N", "a,b", ' "é" ', "{x}", "\\", r"\\n", "\t\n\r\b\f\v\x01", "\ufeff😀'"]
# Each of PostgreSQL's types, with DuckDB's and with values that a careless cast would change.
VALUES = {
    "bool": ("BOOLEAN", ["t", "f"]),
    "int2": ("SMALLINT", ["-32768"]),
    "int8": ("BIGINT", ["-9223372036854775808", "9223372036854775807"]),
    "oid": ("UINTEGER", ["4294967295"]),
    "float4": ("FLOAT", ["0.1", "1e-45", "3.4028235e38", "NaN"]),
    "float8": ("DOUBLE", ["0.30000000000000004", "5e-324", "-Infinity", "-0"]),
    "numeric(38,10)": ("DECIMAL(38,10)", ["0.0005", "-" + "9" * 28 + ".0000000001"]),
    "numeric(39,1)": ("VARCHAR", ["9" * 38]),
    "numeric": ("VARCHAR", ["0.00050", "NaN", "1e50"]),
    "text": ("VARCHAR", TEXTS),
    "char(3)": ("VARCHAR", ["a"]),
    "bytea": ("BLOB", [r"\xdeadbeef", r"\x", r"\x005c78"]),
    "uuid": ("UUID", ["ffffffff-0000-0000-0000-000000000001"]),
    "date": ("DATE", ["0044-03-15 BC", "0001-02-29 BC", "5874897-12-31", "-infinity"]),
    "time": ("TIME", ["24:00:00", "01:02:03.000004"]),
    "timetz": ("TIME WITH TIME ZONE", ["12:00:00-03:30"]),
    "timestamp": ("TIMESTAMP", ["0044-03-15 01:02:03.4 BC", "12345-01-01", "infinity"]),
    "timestamptz": ("TIMESTAMP WITH TIME ZONE", ["0044-03-15 12:00Z BC", "1582-10-10 12:00+09"]),
    "interval": ("INTERVAL", ["-1 days +02:00", "1 year 2 mons -3 days 4 us", "-1 mon 1 day", "0"]),
    "json": ("JSON", ['{"a":  1.10, "a": "\\u0000"}', "null"]),
    "jsonb": ("JSON", ['{"n": 1e40, "s": "\\\\ \\""}']),
    "bit(3)": ("BIT", ["010"]),
    "varbit": ("VARCHAR", ["", "0"]),
    "inet": ("VARCHAR", ["::1"]),
    "money2": ("DECIMAL(9,2)", ["1.5"]),
    "mood": ("ENUM('sad', 'it''s, ok', '')", ["it's, ok", ""]),
}


def insert_values(admin):
    for number, (name, (_, texts)) in enumerate(VALUES.items()):
        for text in [*texts, None]:
            sql = f"INSERT INTO t (c{number}, a{number}) SELECT v, ARRAY[v, NULL] FROM "
            admin.execute(sql + f"(SELECT %s::text::{name} AS v) given", [text])
        admin.execute(f"INSERT INTO t (a{number}) VALUES ('{{}}')")


@lenient
async def test_values_keep_their_types_and_lose_nothing(source, admin, copy):
    columns = ", ".join(f"c{n} {name}, a{n} {name}[]" for n, name in enumerate(VALUES))
    source.sql(f"""
        CREATE DOMAIN money2 AS numeric(9,2); CREATE TYPE mood AS ENUM ('sad', 'it''s, ok', '');
        CREATE TABLE t ({columns}); ALTER TABLE t REPLICA IDENTITY FULL""")
    insert_values(admin)
    async with mirroring(source, copy, tables=["t"]) as mirror:
        found = list(copy.types_of("public.t").values())
        assert found == [kind + end for kind, _ in VALUES.values() for end in ("", "[]")]
        assert_equal(source, copy)
        with admin.transaction():
            insert_values(admin)
        await mirror.caught_up()
        assert_equal(source, copy)
        source.sql("DELETE FROM t WHERE xmin = (SELECT xmin FROM t ORDER BY ctid DESC LIMIT 1)")
        await mirror.caught_up()
        assert_equal(source, copy)
        assert await mirror.verify() == []


@lenient
async def test_a_constant_default_of_any_type_survives_a_kill(source, admin, copy):
    source.sql("""
        CREATE DOMAIN money2 AS numeric(9,2); CREATE TYPE mood AS ENUM ('sad', 'it''s, ok', '');
        CREATE PUBLICATION pub FOR TABLE items""")
    source.insert(1, 2)
    await catch_up(source, copy)
    adds = []
    for number, (name, (_, texts)) in enumerate(VALUES.items()):
        sql = f"SELECT quote_literal(%s::text::{name}), quote_literal(%s::text[]::{name}[])"
        one, many = admin.execute(sql, [texts[0], texts]).fetchone()
        adds += [f"ADD c{number} {name} DEFAULT {one}", f"ADD a{number} {name}[] DEFAULT {many}"]
    source.sql(f"""
        ALTER TABLE items {", ".join(adds)}; ALTER TABLE items RENAME name TO title;
        ALTER TABLE items ALTER c6 TYPE numeric; ALTER TABLE items RENAME TO things;
        DELETE FROM things WHERE id = 1""")
    async with process_of(source, copy) as report:
        while {t["table"]: t["state"] for t in (await report())["tables"]} != {"things": "live"}:
            pass
    assert Path(f"{copy.location}.wal").stat().st_size
    # This replays the log, which must work with no extension from the network.
    duckdb.connect(copy.location, config={"autoinstall_known_extensions": False}).close()
    assert copy.contents().keys() == {("public", "things")}
    await catch_up(source, copy, create_publication=False)
    assert_equal(source, copy)


@pytest.mark.parametrize("in_a_load", [True, False])
async def test_a_value_that_does_not_fit_names_the_type_that_holds_it(source, copy, in_a_load):
    source.sql("ALTER TABLE items ADD v numeric; INSERT INTO items VALUES (1, 'x', 1.5)")
    copy.types = {"numeric": "DECIMAL"}
    if not in_a_load:
        await catch_up(source, copy)
    source.sql("UPDATE items SET v = 0.0005")
    message = await refusal(source, copy)
    assert "column 'v' of public.items is DECIMAL(18,3)" in message and "id = '1'" in message
    assert "types={'public.items.v': 'DECIMAL(38,4)'}" in message
    copy.types = {"public.items.v": "DECIMAL(38,4)"}
    await catch_up(source, copy)
    assert_equal(source, copy)


async def test_types_by_column_and_by_type_and_a_change_of_mind(source, copy):
    source.sql("""
        ALTER TABLE items ADD a numeric, ADD b numeric[], ADD "c.d" numeric, ADD e numeric(4,1);
        INSERT INTO items VALUES (1, 'x', 0.1, '{1.50}', 1.5, 2)""")
    copy.types = {
        "decimal": "double",
        ("public", "items", "c.d"): "numeric(9, 2)",
        "items.z": "int",
    }
    with pytest.warns(MirrorWarning, match="names the column 'z'"):
        await catch_up(source, copy)
    found = list(copy.types_of("public.items").values())
    assert found[2:] == ["DOUBLE", "DOUBLE[]", "DECIMAL(9,2)", "DECIMAL(4,1)"]
    copy.types = {'items."c.d"': "INTEGER"}
    assert "cannot hold the value '1.50'" in await refusal(source, copy)
    copy.types = {"numeric": "VARCHAR", "numeric[]": "VARCHAR"}
    await catch_up(source, copy)
    assert_equal(source, copy)


async def test_a_type_that_duckdb_lacks_is_text_with_a_warning(source, copy):
    source.sql("ALTER TABLE items ADD r int4range; INSERT INTO items VALUES (1, '', '[1,3)')")
    with pytest.warns(MirrorWarning, match="'r' of public.items is text.*int4range"):
        await catch_up(source, copy)
    assert_equal(source, copy)


async def test_an_enum_follows_its_labels_under_the_users_index(source, copy):
    source.sql("""
        CREATE TYPE size AS ENUM ('small', 'large'); ALTER TABLE items ADD s size, ADD l size[];
        INSERT INTO items VALUES (1, '', 'large', '{small}')""")
    async with mirroring(source, copy) as mirror:
        copy.sql("CREATE INDEX by_size ON public.items (s); CREATE VIEW v AS FROM public.items")
        for script in [
            "ALTER TYPE size ADD VALUE 'medium' AFTER 'small'; ALTER TYPE size ADD VALUE 'x l'",
            """INSERT INTO items VALUES (2, '', 'medium', '{"x l",NULL}')""",
            "ALTER TYPE size RENAME VALUE 'large' TO 'big'",
            "ALTER TYPE size RENAME VALUE 'big' TO '_'; ALTER TYPE size RENAME VALUE 'medium' "
            "TO 'big'; ALTER TYPE size RENAME VALUE '_' TO 'medium'",
            "ALTER TYPE size ADD VALUE 'large' BEFORE 'small'",
            "INSERT INTO items VALUES (3, '', 'large')",
        ]:
            source.sql(script)
            await mirror.caught_up()
            assert_equal(source, copy, script)
        assert await mirror.verify() == []
    assert copy.sql("SELECT s FROM v ORDER BY s") == [("large",), ("big",), ("medium",)]
    assert copy.sql("SELECT index_name FROM duckdb_indexes") == [("by_size",)]


async def test_the_users_columns_indexes_and_comments_last(source, copy):
    source.sql("ALTER TABLE items ADD n numeric(4,1), ADD old int; CREATE SCHEMA copy")
    source.insert(1, 2)
    async with mirroring(source, copy) as mirror:
        copy.sql("""
            ALTER TABLE public.items ADD note text DEFAULT 'new'; UPDATE public.items SET note = id;
            CREATE UNIQUE INDEX "by (id" ON public.items (id);
            CREATE INDEX i ON public.items (name);
            COMMENT ON COLUMN public.items.note IS 'mine'""")
        source.sql("""
            UPDATE items SET n = 1.5; ALTER TABLE items DROP old, ALTER n TYPE numeric(9,1);
            INSERT INTO items VALUES (3)""")
        mirror.reload("items")
        await mirror.caught_up()
        source.sql("ALTER TABLE items SET SCHEMA copy")
        await mirror.caught_up()
    notes = copy.sql("SELECT note, n::text FROM copy.copy.items ORDER BY id")
    assert notes == [("1", "1.5"), ("2", "1.5"), ("new", None)]
    assert copy.sql("SELECT comment FROM duckdb_columns WHERE column_name = 'note'") == [("mine",)]
    source.sql("ALTER TABLE copy.items RENAME name TO title")
    assert "the index 'i'" in await refusal(source, copy, create_publication=False)
    copy.sql("DROP INDEX copy.copy.i")
    await catch_up(source, copy, create_publication=False)
    assert copy.sql("SELECT index_name FROM duckdb_indexes") == [("by (id",)]


async def test_the_users_values_outlast_a_type_that_the_old_rows_do_not_fit(source, copy):
    source.insert(1, 2)
    async with mirroring(source, copy) as mirror:
        copy.sql("ALTER TABLE public.items ADD note text; UPDATE public.items SET note = id")
        with pytest.warns(MirrorWarning, match="'name' in public.items .* NULL until"):
            source.sql("ALTER TABLE items ALTER name TYPE int USING length(name)")
            await mirror.caught_up()
        with pytest.warns(MirrorWarning, match="whose key has changed loses its 'note'"):
            source.sql("ALTER TABLE items ALTER id TYPE int8 USING id * id")
            await mirror.caught_up()
    assert copy.sql("FROM public.items ORDER BY id") == [(1, 1, "1"), (4, 1, None)]


async def test_odd_tables(source, copy):
    source.sql("""
        CREATE TABLE nothing (); ALTER TABLE nothing REPLICA IDENTITY FULL;
        INSERT INTO nothing SELECT FROM generate_series(1, 3);
        CREATE TABLE one (rowid text); ALTER TABLE one REPLICA IDENTITY FULL;
        INSERT INTO one VALUES (''), (''), (NULL), ('A'), ('a')""")
    copy.sql("CREATE SCHEMA public; CREATE TABLE public.one (rowid text COLLATE nocase)")
    async with mirroring(source, copy, tables=["nothing", "one"]) as mirror:
        for script in [
            "DELETE FROM nothing WHERE ctid = '(0,1)';"
            "DELETE FROM one WHERE ctid IN ('(0,1)', '(0,5)')",
            'INSERT INTO nothing DEFAULT VALUES; ALTER TABLE one RENAME rowid TO "RowId"',
            'ALTER TABLE nothing ADD n int DEFAULT 1; ALTER TABLE one RENAME TO "One"',
            "ALTER TABLE nothing DROP n",
        ]:
            source.sql(script)
            await mirror.caught_up()
            assert_equal(source, copy, script)
        assert await mirror.verify() == []


@pytest.mark.parametrize(
    ("script", "table", "names"),
    [
        ('CREATE TABLE "Items" (id int PRIMARY KEY)', "Items", "as tables in 'public'"),
        ('ALTER TABLE items ADD "Name" text', "items", "'name' and 'Name' as columns"),
        ('CREATE SCHEMA "Public" CREATE TABLE t (id int PRIMARY KEY)', "Public.t", "schema_map"),
    ],
)
async def test_names_that_differ_only_by_case_are_refused(source, copy, script, table, names):
    source.sql(script)
    message = await refusal(source, copy, tables=["items", table])
    assert "DuckDB ignores case" in message and names in message


async def test_a_row_that_is_in_the_way_of_an_insert_is_drift(source, copy):
    await catch_up(source, copy)
    copy.sql("INSERT INTO public.items VALUES (1, 'mine')")
    source.insert(1)
    assert "the key of a new one" in await refusal(source, copy, DriftError)


async def test_a_connection_stays_the_users_own(source):
    source.sql("ALTER TABLE items ADD at timestamptz; INSERT INTO items VALUES (1, '', 'epoch')")
    with duckdb.connect() as conn, trio.fail_after(PATIENCE):
        conn.execute("ATTACH ':memory:' AS other; USE other; SET GLOBAL TimeZone = 'Asia/Tokyo'")
        async with subscriber_of(source) as subscriber, gpool.mirror.open_duckdb(conn) as target:
            async with running(subscriber, target) as mirror:
                await mirror.caught_up()
                conn.execute("BEGIN; DELETE FROM public.items")
                source.sql("UPDATE items SET name = 'new'")
                await until(lambda: mirror.statistics().restarts)  # It waits for that transaction.
                conn.rollback()
                await mirror.caught_up()
        found = conn.execute('SELECT name, "at"::text FROM other.public.items').fetchall()
        assert found == [("new", "1970-01-01 09:00:00+09")]
        assert conn.execute("SHOW DATABASES").fetchall() == [("memory",), ("other",)]


async def test_a_run_waits_while_another_process_has_the_file(source, copy, caplog):
    holds = "import duckdb, sys; c = duckdb.connect(sys.argv[1]); print(flush=True); input()"
    source.insert(1)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", holds, copy.location], **pipes) as holder:  # noqa: ASYNC220
        holder.stdout.readline()
        async with mirroring(source, copy, wait=False) as mirror:
            await until(lambda: f"PID {holder.pid}" in caplog.text)
            holder.stdin.write(b"\n")
            holder.stdin.flush()
            await mirror.caught_up()
    assert_equal(source, copy)


async def test_first_mistakes_are_named(tmp_path):
    for database, types, cause in [
        (":memory:", None, "a connection from duckdb.connect"),
        ("duckdb:///shop.db", None, "plain path"),
        ("postgresql://app:SECRET@db/shop", None, "plain path"),
        (None, None, "not NoneType"),
        ("x", ["numeric"], "must be a mapping"),
        ("x", {"orders": {"total": "DOUBLE"}}, "must be a type's name"),
        ("x", {"a.b.c.d": "DOUBLE"}, "as a column or a type"),
        ("x", {"numeric": "int); DROP TABLE t; --"}, "no type of DuckDB's"),
    ]:
        with pytest.raises(gpool.InvalidConfigError, match=cause) as caught:
            gpool.mirror.open_duckdb(database, types=types)
        assert "SECRET" not in str(caught.value)
    with pytest.raises(gpool.ConnectError, match="No such file or directory"):
        async with gpool.mirror.open_duckdb(tmp_path / "missing" / "db"):
            pass
    duckdb.connect(tmp_path / "db").close()
    with duckdb.connect(tmp_path / "db", read_only=True) as conn:
        with pytest.raises(gpool.InvalidConfigError, match="read-only"):
            async with gpool.mirror.open_duckdb(conn):
                pass
