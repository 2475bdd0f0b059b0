"""No value reaches a copy in DuckDB rounded, cut or as NULL. These need no PostgreSQL."""

import duckdb
import pytest

from gpool.mirror import MirrorError, open_duckdb
from gpool.mirror._changes import Changes
from gpool.mirror._table import OWN_SCHEMA, Field, Table, ValueType

NUMERIC_5_2 = (5 << 16) + 2 + 4


def field(name, kind, modifier=-1):
    found = ValueType("pg_catalog", kind.removesuffix("[]"), 0, modifier, kind.endswith("[]"))
    return Field(name, found, (0, modifier), kind, name == "id", name == "id")


async def store(conn, kind, modifier, asked, value, how):
    table = Table("public", "t", (field("id", "int4"), field("v", kind, modifier)))
    staging = Table(OWN_SCHEMA, "load", table.fields)
    async with open_duckdb(conn, types=asked and {"t.v": asked}) as target:
        async with target.writer("test", None) as writer:
            await writer.create(table)
            if how == "change":
                await writer.write(table, Changes(("id",), inserted=[{"id": "7", "v": value}]))
            else:
                line = "7\t" + value.replace("\\", "\\\\") + "\n"
                await writer.begin_load(table, staging)
                await writer.load_rows(staging, ("id",), b"7\t\\N\n")  # The later row counts.
                await writer.load_rows(staging, ("id",), line.encode(errors="surrogateescape"))
                await writer.change_over(table, staging, ("id",))
            await writer.commit({})
    return conn.execute("SELECT v::text FROM public.t").fetchall()


@pytest.mark.parametrize("how", ["change", "load"])
@pytest.mark.parametrize(
    ("kind", "modifier", "asked", "value"),
    [
        ("numeric", NUMERIC_5_2, None, "NaN"),
        ("numeric", -1, "DOUBLE", "0.12345678901234567890"),
        ("numeric", -1, "BIGINT", "1.5"),
        ("int8", -1, "FLOAT", "16777217"),
        ("timestamp", -1, None, "294276-12-31 00:00:00"),
        ("timestamp", -1, "DATE", "2024-01-02 03:00:00"),
        ("timestamp", -1, "TIMESTAMP_MS", "2024-01-02 03:00:00.0001"),
        ("interval", -1, None, "infinity"),
        ("text", -1, "INTEGER", "007"),
        ("int4[]", -1, None, "{{1},{2}}"),
        ("text[]", -1, None, "[0:0]={a}"),
        ("numeric[]", NUMERIC_5_2, None, "{1.00,NaN}"),
        ("json", -1, None, r'"\ud800"'),
    ],
)
async def test_a_value_that_does_not_fit_names_a_type_that_does(kind, modifier, asked, value, how):
    with duckdb.connect() as conn:
        with pytest.raises(MirrorError) as caught:
            await store(conn, kind, modifier, asked, value, how)
        assert f"{value!r} of the row with id = '7'" in str(caught.value)
        assert "types={'public.t.v': 'VARCHAR'}" in str(caught.value)
        assert await store(conn, kind, modifier, "VARCHAR", value, how) == [(value,)]


@pytest.mark.parametrize(
    ("kind", "modifier", "asked", "value", "stored"),
    [
        ("numeric", -1, "DOUBLE", "0.10", "0.1"),
        ("numeric", -1, "HUGEINT", "100.00", "100"),
        ("numeric", (2 << 16) + (-3 & 0x7FF) + 4, None, "99000", "99000"),
        ("numeric", (2 << 16) + 5 + 4, None, "0.00099", ".00099"),
        ("timestamptz", -1, "TIMESTAMP", "2024-01-02 03:00:00+00", "2024-01-02 03:00:00"),
        ("text", -1, "DATE", "2024-01-02", "2024-01-02"),
    ],
)
async def test_a_value_that_loses_nothing_is_converted(kind, modifier, asked, value, stored):
    with duckdb.connect() as conn:
        assert await store(conn, kind, modifier, asked, value, "load") == [(stored,)]


@pytest.mark.parametrize("how", ["change", "load"])
async def test_text_that_is_not_utf8_is_refused(how):
    with duckdb.connect() as conn, pytest.raises(MirrorError, match=r"'v'.*UTF-8.*id = '7'"):
        await store(conn, "text", -1, None, "caf\udce9", how)
