import datetime
import enum
import inspect
import ipaddress
import json
import uuid
from decimal import Decimal
from functools import partial

import pytest
import sqlalchemy as sa
from sqlalchemy.dialects import postgresql as pg

import gpool
from gpool.sqlalchemy import create_async_engine


class Mood(enum.Enum):
    sad = 1
    happy = 2


MultiRange = getattr(pg, "MultiRange", list)  # It came with SQLAlchemy 2.0.26.
HAS_INET_OPTION = "native_inet_types" in inspect.signature(pg.base.PGDialect).parameters
ADDRESS = ipaddress.ip_address("192.0.2.1")
DAY = datetime.date(2026, 1, 2)
VALUES = [
    (pg.JSONB, {"a": [1, None, "é"]}),
    (pg.JSONB, [1, 2]),
    (pg.JSONB, "text"),
    (sa.JSON, {"a": 1.5}),
    (pg.ARRAY(pg.JSONB), [{"a": 1}, {"b": 2}]),
    (pg.ARRAY(sa.Integer), [[1, 2], [3, None]]),
    (sa.ARRAY(sa.Text), ["a,b", 'c"', "NULL"]),
    (sa.ARRAY(sa.Text), []),
    (sa.ARRAY(sa.Numeric), [Decimal("1.10")]),
    (sa.Enum(Mood), Mood.happy),
    (pg.ARRAY(sa.Enum(Mood)), [Mood.sad, Mood.happy]),
    (pg.INT4RANGE, pg.Range(1, 5)),
    (pg.INT8RANGE, pg.Range(empty=True)),
    (pg.DATERANGE, pg.Range(DAY, None)),
    (pg.NUMMULTIRANGE, MultiRange([pg.Range(Decimal("1.5"), Decimal(2), bounds="(]")])),
    (sa.Uuid, uuid.UUID(int=7)),
    (sa.Uuid(as_uuid=False), str(uuid.UUID(int=7))),
    (sa.Numeric(30, 10), Decimal("12345678901234567890.0123456789")),
    (sa.Numeric(asdecimal=False), 1.5),
    (sa.Double(asdecimal=True, decimal_return_scale=2), Decimal("0.10")),
    (sa.Interval, datetime.timedelta(days=1, microseconds=2)),
    (sa.LargeBinary, b"\0\xff"),
    (pg.INET, ADDRESS),
    (pg.HSTORE, {"a": "1", 'b"': None}),
]


@pytest.mark.parametrize("registered", [False, True])
async def test_values_come_back_as_they_went(dsn, admin, registered):
    async def register(conn):
        await conn.register_type("hstore")

    admin.execute("CREATE EXTENSION hstore")
    columns = [sa.Column(f"c{at}", type_) for at, (type_, _) in enumerate(VALUES)]
    table = sa.Table("everything", sa.MetaData(), *columns)
    row = {column.name: value for column, (_, value) in zip(columns, VALUES, strict=True)}
    async with gpool.open_pool(dsn, after_connect=register if registered else None) as pool:
        async with create_async_engine(pool).begin() as conn:
            await conn.run_sync(table.metadata.create_all)
            await conn.execute(table.insert(), row)
            await conn.execute(table.insert(), [row, row])
            found = (await conn.execute(table.insert().returning(table), [row, row])).all()
            found += (await conn.execute(table.select())).all()
            async with conn.stream(
                table.select().where(table.c.c0["a"][0].astext == "1")
            ) as result:
                found += await result.all()
    assert len(found) == 12
    for each in found:
        assert each._asdict() == row
        assert list(map(type, each)) == list(map(type, row.values()))


async def test_an_engines_conversions_do_not_reach_other_users_of_the_pool(dsn):
    query = "SELECT '1.5'::jsonb, '192.0.2.1'::inet WHERE $1"
    async with gpool.open_pool(dsn, max_conns=1) as pool:
        engine = create_async_engine(
            pool,
            json_serializer=partial(json.dumps, default=str),
            json_deserializer=partial(json.loads, parse_float=Decimal),
            **({"native_inet_types": False} if HAS_INET_OPTION else {}),
        )
        for _ in range(2):
            async with engine.connect() as conn:
                row = (await conn.exec_driver_sql(query, (True,))).one()
                assert list(map(type, row)) == [Decimal, str if HAS_INET_OPTION else type(ADDRESS)]
                assert await conn.scalar(sa.select(sa.literal([DAY], pg.JSONB))) == ["2026-01-02"]
            row = await pool.fetchrow(query, True)
            assert list(map(type, row)) == [float, ipaddress.IPv4Address]
