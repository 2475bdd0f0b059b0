"""What is particular to SQLite."""

import pickle
import sqlite3
from contextlib import asynccontextmanager, closing
from pathlib import Path

import pytest
import trio

import gpool
from gpool._opening import registry

from ..pool.helpers import at_rest, cancel_once


def open_sqlite(name, **options):
    return gpool.open_pool(name, vendor="sqlite", **options)


async def test_results(sqlite):
    async with sqlite.open(max_conns=1) as pool:
        result = await pool.execute("INSERT INTO items VALUES (:id, '')", params={"id": 7})
        assert (result.lastrowid, result.status) == (1, "INSERT 1")
        assert pickle.loads(pickle.dumps(result)).lastrowid == 1
        upsert = "INSERT INTO items VALUES (7, '') ON CONFLICT DO UPDATE SET name = 'x'"
        assert (await pool.execute(upsert)).lastrowid is None
        write = "WITH n AS (VALUES (1), (2)) INSERT INTO items SELECT *, '' FROM n"
        assert (await pool.execute(write)).rowcount == 2
        async with pool.query("DELETE FROM items RETURNING id") as rows:
            await anext(rows)
        assert sqlite.stored() == []


@pytest.mark.parametrize("vendor", ["sqlite", "dbapi"])
async def test_lastrowid_is_never_an_earlier_statements(vendor):
    async def key(sql):
        return (await conn.execute(sql)).lastrowid

    connect = {"connect": lambda: sqlite3.connect(":memory:")}
    options = {"conninfo": ":memory:"} if vendor == "sqlite" else connect
    async with gpool.open_pool(vendor=vendor, **options) as pool, pool.acquire() as conn:
        for table in ["a (n)", '"b ""c" (n UNIQUE)', "[no id] (n PRIMARY KEY) WITHOUT ROWID"]:
            await conn.execute(f"CREATE TABLE {table}")
        assert await key("INSERT INTO a VALUES (1)") == 1
        assert await key("INSERT OR IGNORE /* INTO a */ INTO main . [no id](n) VALUES (1)") is None
        assert await key("""INSERT INTO"b ""c" VALUES ('DO UPDATE')""") == 1
        upsert = 'INSERT INTO "b ""c" VALUES (5) ON CONFLICT DO /**/ UPDATE SET n = 5'
        assert [await key(upsert), await key(upsert)] == [2, None]
        await conn.execute("DELETE FROM a")
        assert [await key("REPLACE INTO a (rowid) VALUES (9)") for _ in "ab"] == [9, 9]
        await conn.execute("DROP TABLE a")
        await conn.execute("CREATE TABLE a (rowid PRIMARY KEY) WITHOUT ROWID")
        assert await key("REPLACE INTO a (rowid) VALUES (9)") is None


async def test_executemany_counts_a_write_that_starts_with_with(sqlite):
    write = "WITH n AS (VALUES (?)) INSERT INTO items SELECT *, '' FROM n"
    async with sqlite.open() as pool:
        assert (await pool.executemany(write, [(1,), (2,)])).rowcount == 2


@pytest.mark.parametrize("before", ["", "SELECT 1; "])
async def test_a_rollback_of_sqlites_own_fails_a_transaction_that_sql_began(sqlite, before):
    conflict = f"{before}INSERT OR ROLLBACK INTO items VALUES (1, 'a;b')"
    async with sqlite.open() as pool, pool.acquire() as conn:
        await conn.execute(sqlite.insert, 1, "")
        await conn.execute("BEGIN")
        with pytest.raises(sqlite3.IntegrityError):
            await conn.execute(conflict)
        with pytest.raises(gpool.TransactionAbortedError):
            await conn.execute(sqlite.insert, 2, "")
        await conn.execute("ROLLBACK; -- Now it goes on.")
        with pytest.raises(sqlite3.IntegrityError):
            await conn.execute(f"BEGIN; {conflict}; COMMIT")
        await conn.execute(sqlite.insert, 3, "")
    assert sqlite.stored() == [1, 3]


async def test_a_literal_with_millions_of_semicolons(sqlite):
    """Read once for each semicolon, this would outlast the test's time limit many times over."""
    async with sqlite.open() as pool:
        result = await pool.execute(f"SELECT 1; SELECT length('{';' * 3_000_000}')")
    assert result.rows == [(3_000_000,)]


async def test_a_script_stays_inside_its_transaction(sqlite):
    async with sqlite.open() as pool, pool.transaction() as tx:
        await tx.execute(sqlite.insert, 1, "")
        result = await tx.execute("""
            CREATE TRIGGER shout AFTER INSERT ON items BEGIN UPDATE items SET name = ';'; END;
            INSERT INTO items VALUES (2, ''); SELECT name FROM items; -- The end.
        """)
        assert result.rows == [(";",), (";",)] and sqlite.stored() == []


async def test_a_writer_waits_for_the_lock(sqlite):
    async def in_a_transaction():
        async with pool.transaction() as tx:
            await tx.fetch("SELECT * FROM items")
            await tx.execute(sqlite.insert, 2, "")

    async with sqlite.open() as pool, trio.open_nursery() as nursery:
        sqlite.ask("BEGIN IMMEDIATE")
        nursery.start_soon(pool.execute, sqlite.insert, 1, "")
        nursery.start_soon(in_a_transaction)
        async with pool.transaction(read_only=True) as tx:
            assert await tx.fetch("SELECT * FROM items") == []
        await trio.sleep(0.1)  # Several times as long as SQLite itself is told to wait.
        sqlite.ask("ROLLBACK")
    assert sqlite.stored() == [1, 2]


async def test_a_wait_for_the_lock_can_be_cancelled_or_time_out(sqlite):
    async def write_in_a_transaction():
        async with pool.transaction() as tx:
            await tx.execute(sqlite.insert, 1, "")

    sqlite.ask("BEGIN IMMEDIATE")
    async with sqlite.open(max_conns=1, busy_timeout=None) as pool:
        for write in [write_in_a_transaction, lambda: pool.execute(sqlite.insert, 1, "")]:
            with trio.move_on_after(0.05):
                await write()
            assert await pool.fetch("SELECT * FROM items") == []
        assert pool.statistics().opened_connections == 1
    async with sqlite.open(busy_timeout=0.05) as pool:
        with pytest.raises(sqlite3.OperationalError, match="busy_timeout"):
            await write_in_a_transaction()


async def test_a_commit_that_a_reader_holds_up_is_not_a_success(sqlite):
    async def write():
        async with pool.transaction() as tx:
            await tx.execute(sqlite.insert, 1, "")
            scope.relative_deadline = patience

    sqlite.ask("BEGIN")
    sqlite.stored()
    async with sqlite.open(busy_timeout=0.2, max_conns=1) as pool:
        with pytest.raises(sqlite3.OperationalError, match="locked"), trio.CancelScope() as scope:
            patience = 60
            await write()
    async with sqlite.open(busy_timeout=None) as pool:
        with trio.CancelScope() as scope:
            patience = 0.05
            await write()
        assert scope.cancelled_caught
        await at_rest(pool)
        sqlite.ask("ROLLBACK")
        assert sqlite.stored() == []


@pytest.mark.parametrize("start", ["", "WITH unused AS (SELECT 1)"])
@pytest.mark.parametrize("is_read", [True, False])
async def test_a_streamed_write_waits_for_a_reader_and_is_made_once(sqlite, start, is_read):
    async def write():
        sql = f"{start} INSERT INTO items (id) {sqlite.series(500)} RETURNING id"
        async with pool.query(sql) as rows:
            if is_read:
                assert sorted([id async for (id,) in rows]) == list(range(1, 501))

    sqlite.ask("BEGIN")
    sqlite.stored()
    async with sqlite.open() as pool, trio.open_nursery() as nursery:
        nursery.start_soon(write)
        await trio.sleep(0.1)  # Several times as long as SQLite itself is told to wait.
        sqlite.ask("ROLLBACK")
    assert len(sqlite.stored()) == 500


@pytest.mark.parametrize("cause", ["interrupt", "interrupted DDL", "conflict"])
async def test_a_rollback_of_sqlites_own_fails_the_whole_transaction(sqlite, cause):
    async def in_a_savepoint(sql):
        async with tx.transaction():
            await tx.execute(sql)

    async with sqlite.open() as pool:
        with pytest.raises(gpool.TransactionAbortedError, match="rolled all of it back"):
            async with pool.transaction() as tx:
                await tx.execute(sqlite.insert, 1, "")
                if cause == "interrupt":
                    slow = f"INSERT INTO items (id) {sqlite.slow}"
                    await cancel_once(sqlite.running, in_a_savepoint, slow)
                elif cause == "interrupted DDL":
                    slow = f"CREATE TABLE other AS {sqlite.slow}"
                    await cancel_once(sqlite.running, in_a_savepoint, slow)
                else:
                    with pytest.raises(sqlite3.IntegrityError):
                        await in_a_savepoint("INSERT OR ROLLBACK INTO items VALUES (1, '')")
                await tx.execute(sqlite.insert, 2, "")
    assert sqlite.stored() == []


async def test_a_stream_that_fails_while_it_is_set_aside_still_says_so(sqlite):
    failing = f"SELECT abs(-9223372036854775807 - i / 900) FROM ({sqlite.series(1000)})"
    async with sqlite.open() as pool, pool.transaction() as tx, tx.query(failing) as rows:
        await tx.execute(sqlite.insert, 1, "")
        with pytest.raises(sqlite3.OperationalError, match="overflow"):
            async for _ in rows:
                pass


async def test_a_closed_connection_is_replaced(sqlite):
    async with sqlite.open(max_conns=1) as pool:
        with pytest.raises(sqlite3.ProgrammingError, match="closed"):
            async with pool.acquire() as conn:
                await conn.run_sync(sqlite3.Connection.close)
        assert await pool.fetchval("SELECT 1") == 1


@pytest.mark.parametrize(
    "name",
    [":memory:", "file::memory:", "file:a?mode=memory", "file:", "file:b?mode=memory&cache=shared"],
)
async def test_a_database_in_memory_is_one_and_lasts_as_long_as_its_pool(name):
    async with open_sqlite(name) as pool:
        async with pool.acquire() as first, pool.acquire() as second:
            await first.execute("CREATE TABLE t (n int)")
            await second.execute("INSERT INTO t VALUES (0)")
        pool.evict()
        async with trio.open_nursery() as nursery:
            for _ in range(20):
                nursery.start_soon(pool.execute, "UPDATE t SET n = n + 1")
        assert await pool.fetch("SELECT n FROM t") == [(20,)]
    async with open_sqlite(name) as pool:
        assert await pool.fetch("SELECT * FROM sqlite_master") == []


async def test_paths_as_people_type_them(tmp_path, monkeypatch):
    name = "é 100% #1?.db"
    with closing(sqlite3.connect(tmp_path / name)) as witness:
        witness.execute("CREATE TABLE t AS SELECT 7")
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.setenv("HOME", str(tmp_path))
    uri = (tmp_path / name).as_uri()
    relative_uri = f"FILE:{uri.rpartition('/')[2]}?mode=ro"
    for form in [name, Path(name), f" ./{name}\r\n", f"~/{name}", uri, relative_uri]:
        monkeypatch.chdir(tmp_path)
        async with open_sqlite(form, lazy=True) as pool:
            monkeypatch.chdir("elsewhere")
            assert await pool.fetchval("SELECT * FROM t") == 7
    assert [path.name for path in tmp_path.rglob("*.db*")] == [name]


async def test_a_database_whose_name_looks_like_a_slip_still_opens(tmp_path):
    path = tmp_path / "app.db?mode=ro"
    async with open_sqlite(path.as_uri()) as pool:
        await pool.execute("CREATE TABLE t AS SELECT 7")
    async with open_sqlite(path) as pool:
        assert await pool.fetchval("SELECT * FROM t") == 7


async def test_a_bad_path_names_its_cause(tmp_path):
    for name, cause in [
        ("", "needs a path"),
        ("sqlite:///app.db", "not a URL"),
        ("jdbc:sqlite:app.db", "not a URL that starts with jdbc:sqlite:"),
        ("sqlite+aiosqlite:///app.db", "not a URL"),
        ("app.db?mode=ro", "only a URI has parameters"),
        (":memory:?cache=shared", "only a URI has parameters"),
        ("Data Source=app.db", "not a connection string"),
        ('"app.db"', "quotes"),
        ("file://app.db", "is a host"),
    ]:
        with pytest.raises(gpool.InvalidConfigError, match=cause):
            open_sqlite(name)
    (tmp_path / "text").write_text("Not a database, though long enough for a header. " * 5)
    for name, cause in [("missing/db", "unable to open"), ("text", "not a database")]:
        with pytest.raises(gpool.ConnectError, match=f"{name}: .*{cause}"):
            async with open_sqlite(tmp_path / name):
                pass
    with pytest.raises(gpool.VendorNotRegisteredError, match="PostgreSQL-only"):
        gpool.open_subscriber("app.db", vendor="sqlite")


async def test_a_programs_own_vendor_of_the_same_name_wins(monkeypatch):
    @asynccontextmanager
    async def own(conninfo, *, timeout):
        async with gpool.open_pool(vendor="dbapi", connect=lambda: sqlite3.connect("")) as pool:
            opened.append((conninfo, timeout))
            yield pool

    opened = []
    monkeypatch.setitem(registry._factories, "pool", registry._factories["pool"].copy())
    async with open_sqlite(":memory:"), gpool.open_engine() as engine:
        gpool.register_pool("sqlite", own)
        await engine.open_pool("cache", "mine", vendor="sqlite", timeout=1)
    assert opened == [("mine", 1)]
