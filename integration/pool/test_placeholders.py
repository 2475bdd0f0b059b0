"""Named parameters, template strings, and the arguments of `copy_out`."""

import collections
import pickle
import sys
import uuid

import psycopg
import pytest
from psycopg import sql

import gpool

from .helpers import count

NASTY = "it's \\ $1 $id'; --"


async def test_every_call_takes_names(pool, items):
    select, params = "SELECT $b::text, $a + $a", {"a": 2, "b": NASTY, "extra": object()}
    wanted = (NASTY, 4)
    async with pool.acquire() as conn, pool.transaction() as tx:
        for x in (pool, conn, tx):
            assert await x.fetch(select, params=params) == [wanted]
            assert await x.fetchrow(select, params=params, prepare=False) == wanted
            assert await x.fetchval(select, params=params) == NASTY
            assert (await x.execute(select, params=params)).rows == [wanted]
            assert (await x.executemany(select, [params, params])).rows == [wanted] * 2
            batch = gpool.Batch().queue(select, params=params).queue("SELECT $1", 1)
            assert [each.rows for each in await x.send_batch(batch)] == [[wanted], [(1,)]]
            async with x.query(select, params=params) as rows:
                assert [row async for row in rows] == [wanted]
    assert await pool.multiplexed.fetchrow(select, params=params) == wanted


async def test_names_inside_quotes_and_comments_are_left_alone(pool):
    select = """SELECT '$a', E'\\'$a', $$ $a $$, $q$ $a $q$ AS "$a",
        /* $b /* $c */ */ $id AS x$y -- $d"""
    row = await pool.fetchrow(select, params={"id": 7})
    assert row == ("$a", "'$a", " $a ", " $a ", 7) and row["$a"] == " $a " and row["x$y"] == 7
    composed = sql.SQL("SELECT {}, $id").format("$id")
    assert await pool.fetchrow(composed, params={"id": 7}) == ("$id", 7)


@pytest.mark.parametrize(
    ("conforming", "literal", "value"),
    [
        ("off", r"'it\'s $id'", "it's $id"),
        ("off", r"N'it\'s $id $2'", "it's $id $2"),
        ("off", r"'\\'", "\\"),
        ("on", r"'\'", "\\"),
        ("on", "E'it'\n'\\'s $id'", "it's $id"),
        ("on", "E'it' -- ' $id\n -- more\r\n\t'\\'s $id'", "it's $id"),
        ("on", "'it'\n'\\'", "it\\"),
        ("on", "$€$ $id $€$", " $id "),
    ],
)
async def test_literals_end_where_the_server_ends_them(dsn, conforming, literal, value):
    select, params = f"SELECT $id::int, {literal}, $other::int", {"id": 1, "other": 2}
    async with gpool.open_pool(dsn, settings={"standard_conforming_strings": conforming}) as pool:
        for x in (pool, pool.multiplexed):
            assert await x.fetchrow(select, params=params) == (1, value, 2)
            assert await x.fetchrow(f"SELECT {literal}, $1::int", 1) == (value, 1)
        assert (await pool.executemany(select, [params])).rows == [(1, value, 2)]
        async with pool.copy_out(f"COPY ({select}) TO STDOUT CSV", params=params) as chunks:
            assert await anext(chunks) == f"1,{value},2\n".encode()


async def test_one_text_means_what_the_session_now_takes_it_to_mean(pool):
    async with pool.acquire() as conn:
        for conforming, value in [("on", r"\n"), ("off", "\n"), ("on", r"\n")]:
            await conn.execute(f"SET standard_conforming_strings = {conforming}")
            assert await conn.fetchval(r"SELECT '\n', $id", params={"id": 1}) == value


@pytest.mark.parametrize(
    ("text", "args", "params", "message"),
    [
        ("SELECT $id, $name", (), {"id": 1}, r"no value for \$name: params has 'id'"),
        ("SELECT $id", (), collections.defaultdict(int), r"no value for \$id"),
        ("SELECT $id, $1", (), {"id": 1}, r"has \$1, but its arguments are named"),
        ("SELECT $id", (1,), {"id": 1}, "not both"),
        ("SELECT $id", (1,), None, r"params=\{'id'"),
    ],
)
async def test_a_missing_name_or_a_mix_is_explained(pool, text, args, params, message):
    with pytest.raises(psycopg.ProgrammingError, match=message):
        await pool.fetch(text, *args, params=params)


async def test_a_missing_name_in_one_row_leaves_none_written(pool, admin, items):
    with pytest.raises(psycopg.ProgrammingError, match=r"no value for \$id") as caught:
        await pool.executemany("INSERT INTO items VALUES ($id)", [{"id": 1}, {"di": 2}])
    assert "row 2" in caught.value.__notes__[0] and count(admin, "items") == 0


@pytest.mark.parametrize("conforming", ["on", "off"])
async def test_copy_out_quotes_its_arguments(dsn, conforming):
    async def copied(select, *args, **more):
        async with pool.copy_out(
            f"COPY ({select}) TO STDOUT (FORMAT csv)", *args, **more
        ) as chunks:
            return b"".join([chunk async for chunk in chunks]).decode()

    async with gpool.open_pool(dsn, settings={"standard_conforming_strings": conforming}) as pool:
        assert await copied("SELECT $1, 1-$2, $3, '$1'", NASTY, -1, None) == f"{NASTY},2,,$1\n"
        assert await copied("SELECT 2 = ANY($ids)", params={"ids": [1, 2]}) == "t\n"
        with pytest.raises(psycopg.ProgrammingError, match="takes 2 argument"):
            await copied("SELECT $1, $2", 1)


async def test_a_setting_may_be_a_uuid(pool):
    async with pool.transaction(settings={"app.tenant": (tenant := uuid.uuid4())}) as tx:
        assert await tx.fetchval("SELECT current_setting('app.tenant')::uuid") == tenant


async def test_a_result_names_its_columns_even_with_no_rows(pool):
    select = "SELECT 1 AS a, 2 AS b WHERE $1"
    results = [await pool.execute(select, False), await pool.execute(select.replace("$1", "false"))]
    results.append(await pool.executemany(select, [(False,)]))
    results += await pool.send_batch(gpool.Batch().queue(select, False))
    for result in results:
        assert pickle.loads(pickle.dumps(result)).columns == result.columns == ("a", "b")
        assert result == gpool.Result(0, "SELECT 0", [])


if sys.version_info >= (3, 14):

    def t(text, **names):
        """Older Pythons must be able to parse this file."""
        return eval(f't"""{text}"""', names)

    async def test_a_template_string_binds_its_values(pool, items):
        await pool.execute(
            t("INSERT INTO {table:i} VALUES ({n}, {v})", table="items", n=1, v=NASTY)
        )
        where = t("id = ANY({ids:b}) AND name = {v:l}", ids=[1], v=NASTY)
        select = t("SELECT {v:t}, current_query() FROM items WHERE {w:q}", v="secret", w=where)
        for runner in (pool, pool.multiplexed):
            value, sent = await runner.fetchrow(select)
            assert value == "secret" and "secret" not in sent and "$2" in sent
        async with pool.query(select) as rows:
            assert (await anext(rows))[0] == "secret"
        assert (await pool.send_batch(gpool.Batch().queue(select)))[0].rowcount == 1
        async with pool.copy_out(t("COPY (SELECT {n}) TO STDOUT", n=7)) as chunks:
            assert await anext(chunks) == b"7\n"

    async def test_a_template_is_read_as_its_session_reads_literals(dsn):
        async with gpool.open_pool(dsn, settings={"standard_conforming_strings": "off"}) as pool:
            assert await pool.fetchrow(t(r"SELECT 'it\\'s', {v}", v=1)) == ("it's", 1)
            with pytest.raises(psycopg.ProgrammingError, match="outside quotes"):
                await pool.fetchrow(t(r"SELECT 'a\\' {v} \\'', {v}", v=1))

    @pytest.mark.parametrize(
        "text", ["SELECT '{v}'", "SELECT {v}, $1", "SELECT {v:x}", "SELECT {v:q}"]
    )
    async def test_a_template_whose_value_would_not_be_bound_is_refused(pool, text):
        with pytest.raises(psycopg.ProgrammingError):
            await pool.fetch(t(text, v="1"))
