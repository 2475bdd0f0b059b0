"""executemany, send_batch and COPY FROM."""

import datetime as dt
import itertools
import uuid
from contextlib import asynccontextmanager

import psycopg
import pytest
import trio

import gpool

from ..support.waiting import until
from .helpers import at_rest, backends, cancel_once, count, terminate_all

INSERT = "INSERT INTO items VALUES ($1, $2)"
AWKWARD = ["a\tb", "a\nb", "a\r\nb", "\\", "\\.", "\n\\.\n", "\\N", "", None, "é😀", "'\"; --"]


async def executemany(x, rows):
    return (await x.executemany(INSERT, rows)).rowcount


async def send_batch(x, rows):
    batch = gpool.Batch()
    for row in rows:
        batch.queue(INSERT, *row)
    return sum(result.rowcount for result in await x.send_batch(batch))


async def copy_from(x, rows):
    return await x.copy_from("items", ["id", "name"], rows)


async def copy_in(x, rows):
    return await x.copy_in(
        "COPY items FROM STDIN", (f"{id}\t{name}\n".encode() for id, name in rows)
    )


every_way = pytest.mark.parametrize("load", [executemany, send_batch, copy_from, copy_in])
from_a_source = pytest.mark.parametrize("load", [executemany, copy_from, copy_in])


@pytest.fixture(params=["pool", "connection", "transaction"])
def executor(request):
    @asynccontextmanager
    async def open_executor(pool):
        if request.param == "pool":
            yield pool
        else:
            async with pool.acquire() if request.param == "connection" else pool.transaction() as x:
                yield x

    return open_executor


@every_way
async def test_loading_counts_rows(pool, admin, items, executor, load):
    async with executor(pool) as x:
        assert await load(x, []) == 0
        assert await load(x, ((n, "x") for n in range(3000))) == 3000
    assert count(admin, "items") == 3000


@pytest.mark.parametrize("load", [executemany, send_batch, copy_from])
async def test_awkward_values_arrive_exactly(pool, items, load):
    await load(pool, enumerate(AWKWARD))
    assert await pool.fetch("SELECT * FROM items ORDER BY id") == list(enumerate(AWKWARD))


@from_a_source
async def test_a_source_that_raises_leaves_nothing(pool, admin, items, executor, load):
    def source():
        yield from ((n, "x") for n in range(20_000))
        raise error

    error = KeyError("source")
    try:
        async with executor(pool) as x:
            with pytest.raises(KeyError) as caught:
                await load(x, source())
            assert caught.value is error
            assert await x.fetchval("SELECT count(*) FROM items") == 0
    except gpool.TransactionAbortedError:
        assert isinstance(x, gpool.Transaction)
    assert (await at_rest(pool)).unhealthy_connections == 0 == count(admin, "items")


@from_a_source
async def test_a_cancel_part_way_leaves_nothing(pool, admin, items, load):
    def endless():
        for n in itertools.count():
            if n == 20_000:
                scope.cancel()
            yield n, "x"

    with trio.CancelScope() as scope:
        await load(pool, endless())
    assert (await at_rest(pool)).unhealthy_connections == 0 == count(admin, "items")


@pytest.mark.parametrize(
    ("load", "bad", "message"),
    [
        (executemany, ("two", "x"), r"(?s)parameter \$1.*in row 3 "),
        (executemany, (0, "x"), r"(?s)duplicate key.*in row 3 "),
        (executemany, (2, object()), r"(?s)cannot adapt.*in row 3 "),
        (executemany, (2,), r"(?s)takes 2 argument.*in row 3 "),
        (executemany, "ab", r"(?s)tuple or list.*in row 3 "),
        (send_batch, (0, "x"), r"(?s)duplicate key.*in statement 3 \(index 2\): INSERT"),
        (copy_from, ("two", "x"), r"(?s)column id.*in row 3;"),
        (copy_from, (2, "a\0b"), "line 3, column name"),
        (copy_from, (2, object()), "in row 3, column 'name'"),
        (copy_from, (2,), r"(?s)1 values for 2 columns.*in row 3"),
        (copy_from, {"id": 2, "name": "x"}, r"(?s)tuple or list.*in row 3"),
        (copy_in, ("two", "x"), "line 3, column id"),
    ],
)
async def test_a_bad_row_is_pointed_out_and_leaves_nothing(pool, admin, items, load, bad, message):
    rows = [(0, "x"), (1, "x"), bad, *((n, "x") for n in range(3, 5000))]
    async with pool.acquire() as conn:
        with pytest.raises((psycopg.Error, TypeError), match=message):
            await load(conn, rows)
        assert await conn.fetchval("SELECT count(*) FROM items") == 0
    assert count(admin, "items") == 0


@every_way
async def test_once_all_is_sent_a_cancel_goes_to_the_server(pool, admin, slow_commits, load):
    await cancel_once(lambda: backends(admin, "wait_event = 'advisory'"), load, pool, [(1, "x")])
    assert not backends(admin, "wait_event = 'advisory'")  # It waited for the outcome.
    assert (await at_rest(pool)).unhealthy_connections == 0 == count(admin, "items")


@every_way
@pytest.mark.parametrize("then", ["success", "cancel refused", "loss"])
async def test_once_all_is_sent_the_outcome_is_reported(proxy, admin, slow_commits, load, then):
    async def interfere():
        await until(lambda: backends(admin, "wait_event = 'advisory'"))
        if then == "loss":
            return await terminate_all(admin)
        proxy.cancel_delay, proxy.refuse, links = 0.3, then == "cancel refused", proxy.accepted
        scope.cancel()
        await until(lambda: proxy.accepted > links)
        admin.execute("SELECT pg_advisory_unlock(1)")

    async with gpool.open_pool(proxy.dsn) as pool, trio.open_nursery() as nursery:
        nursery.start_soon(interfere)
        with trio.CancelScope() as scope:
            try:
                outcome = await load(pool, [(1, "x")])
            except gpool.CommitUnknownError:
                outcome = "unknown"
    assert (outcome, count(admin, "items")) == (("unknown", 0) if then == "loss" else (1, 1))


async def test_executemany_follows_types_that_change_between_rows(pool):
    await pool.execute("CREATE TABLE t (n numeric, j jsonb)")
    rows = [(None, None), (1, []), (2**40, None), (0.5, {"a": 1}), (None, [1]), (2, "3")]
    result = await pool.executemany("INSERT INTO t VALUES ($1, $2) RETURNING *", iter(rows))
    assert (result.status, result.rows) == ("INSERT 0 6", [*rows[:-1], (2, 3)])


async def test_a_batch_returns_each_result_and_can_be_sent_twice(pool):
    batch = gpool.Batch().queue("CREATE TABLE IF NOT EXISTS t (j jsonb)")
    batch.queue("INSERT INTO t VALUES ($1)", []).queue("SELECT j FROM t")
    for n in (1, 2):
        results = await pool.send_batch(batch)
        assert [r.status for r in results] == ["CREATE TABLE", "INSERT 0 1", f"SELECT {n}"]
        assert [row["j"] for row in results[2].rows] == [[]] * n
    assert await pool.send_batch(gpool.Batch()) == []


@pytest.mark.parametrize(
    ("sql", "message"),
    [("SELEC 1", r"(?s)syntax error.*statement 2 "), ("COPY items FROM STDIN", "use copy_from")],
)
async def test_a_batch_with_a_bad_statement_leaves_nothing(pool, admin, items, sql, message):
    with pytest.raises(psycopg.ProgrammingError, match=message):
        await pool.send_batch(gpool.Batch().queue(INSERT, 1, "x").queue(sql).queue("SELECT 1"))
    assert await pool.fetchval("SELECT count(*) FROM items") == 0


async def test_a_large_batch_in_both_directions_does_not_deadlock(pool):
    batch, payload = gpool.Batch(), "x" * 65536
    for _ in range(2000):
        batch.queue("SELECT $1", payload)
    assert [result.rows[0][0] == payload for result in await pool.send_batch(batch)] == [
        True
    ] * 2000


async def test_copy_from_takes_names_exactly(pool):
    await pool.execute('''
        CREATE SCHEMA "My ""Schema""";
        CREATE TABLE "My ""Schema"""."a.B" ("select" int, "x""; --" int);
        CREATE TABLE "Order Items" (id int)
    ''')
    for table in [('My "Schema"', "a.B"), '"My ""Schema"""."a.B"']:
        assert await pool.copy_from(table, ["select", 'x"; --'], [(1, 2)]) == 1
    assert await pool.copy_from(" public.Order Items ", ["id"], [(1,)]) == 1
    async with pool.transaction() as tx:
        with pytest.raises(psycopg.errors.UndefinedTable, match=r"mean 'public\.Order Items'"):
            await tx.copy_from("order items", ["id"], [])
        with pytest.raises(psycopg.errors.UndefinedColumn, match="mean 'id'"):
            await tx.copy_from("Order Items", ["ID"], [])
        with pytest.raises(gpool.InvalidConfigError, match="columns must be a list"):
            await tx.copy_from("Order Items", "id", [])


async def test_copy_from_converts_values_as_arguments_are(pool):
    await pool.execute("""
        CREATE DOMAIN doc AS jsonb;
        CREATE TABLE t (j doc, a float8[], u uuid, b bytea, t timestamptz, f bool)
    """)
    first = ([], [1, 2.5], uuid.uuid4(), b"\0\\\n", dt.datetime.now(dt.UTC), True)
    second = ({"a": "\t\\"}, [], str(first[2]), None, first[4].isoformat(), "yes")

    async def source():
        for row in (first, list(second)):
            await trio.lowlevel.checkpoint()
            yield row

    assert await pool.copy_from("t", list("jaubtf"), source()) == 2
    assert await pool.fetch("TABLE t") == [first, (*second[:2], first[2], None, first[4], True)]


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("size", [1, 3, 1000])
async def test_copy_in_passes_bytes_untouched(pool, items, line_end, size):
    data = line_end.join(["id;name", '1;"é;\r\n"""', "2;😀"]).encode()
    chunks = [data[at : at + size] for at in range(0, len(data), size)]
    assert (
        await pool.copy_in("COPY items FROM STDIN (FORMAT csv, HEADER, DELIMITER ';')", chunks) == 2
    )
    assert await pool.fetch("TABLE items") == [(1, 'é;\r\n"'), (2, "😀")]


async def test_copy_in_names_its_misuse(pool, items):
    with pytest.raises(TypeError, match="binary mode"):
        await pool.copy_in("COPY items FROM STDIN", ["1\ta\n"])
    with pytest.raises(psycopg.ProgrammingError, match="FROM STDIN"):
        await pool.copy_in("COPY items TO STDOUT", [])
    assert await pool.copy_in("COPY items FROM STDIN", b"1\ta\n") == 1


async def test_copy_in_refuses_a_second_copy(pool, admin, items):
    with pytest.raises(psycopg.ProgrammingError, match="one COPY"):
        await pool.copy_in("COPY items FROM STDIN; COPY items FROM STDIN", [b"1\ta\n"])
    await at_rest(pool)
    assert count(admin, "items") == 0


async def test_a_null_does_not_take_the_type_of_the_row_before(pool):
    result = await pool.executemany("SELECT coalesce($1, $2)", [(1, "0"), (None, "007")])
    assert result.rows == [(1,), ("007",)]


async def test_a_result_that_cannot_be_loaded_says_that_the_work_was_done(pool, admin):
    admin.execute("CREATE TABLE t (day date)")
    sql = "INSERT INTO t VALUES ($1) RETURNING day"
    for call, argument in [(pool.executemany, [("infinity",)] * 3000), (pool.fetchval, "infinity")]:
        with pytest.raises(psycopg.DataError, match="statement ran"):
            await call(sql, argument)
    assert count(admin, "t") == 3001
