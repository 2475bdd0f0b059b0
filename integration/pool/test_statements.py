import dataclasses
import pickle
from typing import NamedTuple

import attrs
import psycopg
import pydantic
import pytest
from psycopg import sql

import gpool

from .helpers import at_rest, count


async def test_each_call_returns_its_shape(pool, items):
    result = await pool.execute("INSERT INTO items VALUES ($1, $2), (2, 'b') RETURNING id", 1, "a")
    assert (result.rowcount, result.status, result.rows) == (2, "INSERT 0 2", [(1,), (2,)])
    assert await pool.fetch("SELECT * FROM items ORDER BY id") == [(1, "a"), (2, "b")]
    assert await pool.fetchrow("SELECT * FROM items ORDER BY id") == (1, "a")
    assert await pool.fetchval("SELECT name FROM items WHERE id = $1", 2) == "b"
    nothing = "SELECT * FROM items WHERE false"
    assert await pool.fetch(nothing) == []
    assert await pool.fetchrow(nothing) is None
    assert await pool.fetchval(nothing) is None
    assert await pool.fetchval("SELECT") is None
    assert await pool.fetch("") == []


async def test_execute_without_arguments_runs_a_script(pool):
    result = await pool.execute("CREATE TABLE t (n int); INSERT INTO t VALUES (7); SELECT n FROM t")
    assert (result.status, result.rows[0]["n"]) == ("SELECT 1", 7)
    assert await pool.execute("DROP TABLE t") == gpool.Result(0, "DROP TABLE", [])


async def test_a_row_is_a_tuple_with_names(pool):
    row = await pool.fetchrow("SELECT 1 AS id, 'a' AS \"the name\"")
    assert isinstance(row, gpool.Row) and row == (1, "a") and hash(row) == hash((1, "a"))
    assert (row["the name"], row[0], row[-1], row[:1]) == ("a", 1, "a", (1,))
    assert dict(row) == {"id": 1, "the name": "a"} and list(row.keys()) == ["id", "the name"]
    assert dict(pickle.loads(pickle.dumps(row))) == dict(row)
    with pytest.raises(KeyError, match="no column 'ID' among id, the name"):
        row["ID"]


@dataclasses.dataclass
class AsDataclass:
    id: int
    name: str
    active: bool = True


@dataclasses.dataclass(kw_only=True)
class AsKeywordOnly:
    id: int
    active: bool = True
    name: str


class AsNamedTuple(NamedTuple):
    id: int
    name: str
    active: bool = True


@attrs.define
class AsAttrs:
    id: int
    name: str
    active: bool = attrs.Factory(lambda: True)


class AsPydantic(pydantic.BaseModel):
    id: int
    name: str
    active: bool = pydantic.Field(default_factory=lambda: True)


@pytest.mark.parametrize("cls", [AsDataclass, AsKeywordOnly, AsNamedTuple, AsAttrs, AsPydantic])
async def test_into_builds_a_class_by_column_name(pool, cls):
    query = "SELECT 'x' AS extra, 'ann' AS name, 7 AS id"
    assert await pool.fetch(query, into=cls) == [cls(id=7, name="ann", active=True)]
    with pytest.raises(TypeError, match="no column for name among id"):
        await pool.fetchrow("SELECT 7 AS id", into=cls)


async def test_into_takes_tuple_and_dict(pool):
    assert type(await pool.fetchrow("SELECT 1 AS a", into=tuple)) is tuple
    assert await pool.fetch("SELECT 1 AS a", into=dict) == [{"a": 1}]
    assert await pool.fetch("SELECT 1 AS a", into=dict[str, int]) == [{"a": 1}]


async def test_a_bad_into_is_refused_before_anything_is_written(pool, admin, items):
    with pytest.raises(TypeError, match="into must be"):
        await pool.fetch("INSERT INTO items VALUES (1) RETURNING id", into="dict")
    assert count(admin, "items") == 0


async def test_composed_sql_keeps_names_and_literals_as_text(pool):
    name = 'a "b"; --'
    query = sql.SQL("SELECT {} AS {}, $1::int AS n").format("it's $2", sql.Identifier(name))
    assert dict(await pool.fetchrow(query, 3)) == {name: "it's $2", "n": 3}


async def test_server_errors_are_psycopgs(pool, items):
    await pool.execute("INSERT INTO items VALUES (1)")
    with pytest.raises(psycopg.errors.UniqueViolation) as caught:
        await pool.execute("INSERT INTO items VALUES ($1)", 1)
    assert (caught.value.sqlstate, caught.value.diag.constraint_name) == ("23505", "items_pkey")


BAD_INPUT = [
    (("SELECT $1, $2", 1), "takes 2 argument.*1 were given"),
    (("SELECT $1, $2", (1, 2)), "one by one"),
    (("SELECT $1", 1, 2), "takes 1 argument.*2 were given"),
    (("SELECT '$2', /* /* $3 */ $4 */ $1 -- $5", 1, 2), "takes 1 argument"),
    (("SELECT %s", 1), r"gpool uses \$1"),
    (("SELECT %(id)s", {"id": 1}), r"gpool uses \$1"),
    (("SELECT ?", 1), r"gpool uses \$1"),
    (("SELECT 1\0; DROP TABLE x",), "NUL"),
    (("SELECT $1\0", 1), "NUL"),
    (("SELECT $1", "a\0b"), "NUL"),
    (("SELECT $1::text[]", ["a\0b"]), "NUL"),
    ((sql.SQL("SELECT 1 AS {}").format(sql.Identifier("a\0b")),), "NUL"),
    ((sql.SQL("SELECT 1 AS {}").format(sql.Identifier("é" * 32)),), "64 bytes"),
    (("SELECT $1", *range(65536)), "at most 65535"),
    (("SELECT $1", object()), "cannot adapt type 'object'"),
    (("SELECT 1 WHERE 1 IN ($1)", [1]), r"= ANY\(\$1\)"),
    ((b"SELECT 1",), "sql must be a str"),
    (("COPY items FROM STDIN",), "use copy_from"),
    (("COPY (SELECT 1) TO STDOUT",), "use copy_from"),
]


@pytest.mark.parametrize("capacity", [0, 64])
async def test_bad_input_is_named_and_costs_no_connection(dsn, items, capacity):
    async with gpool.open_pool(dsn, max_conns=1, statement_cache_capacity=capacity) as pool:
        for args, message in BAD_INPUT:
            for call in (pool.execute, pool.fetch):
                with pytest.raises((psycopg.Error, gpool.Error, TypeError), match=message):
                    await call(*args)
                assert await pool.fetchval("SELECT 1") == 1
        assert (await at_rest(pool)).opened_connections == 1


async def test_dollars_that_are_not_placeholders_are_not_counted(pool):
    query = r"""SELECT $$ $9 $$, $x$ $$ $8 $x$, E'\' $7', 'a''$6' AS "$5", 1 AS a$4, $1::int"""
    assert await pool.fetchrow(query, 5) == (" $9 ", " $$ $8 ", "' $7", "a'$6", 1, 5)


async def test_the_most_parameters_that_postgres_takes(pool):
    query = f"SELECT cardinality(ARRAY[{','.join(f'${n + 1}' for n in range(65535))}])"
    assert await pool.fetchval(query, *range(65535)) == 65535


async def test_a_value_larger_than_the_socket_buffers(pool):
    big = "x" * 20_000_000
    assert await pool.fetchval("SELECT $1", big) == big
