"""An argument reaches MySQL as the value that it is, or is refused."""

import enum
from collections import namedtuple
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from fractions import Fraction
from ipaddress import ip_address
from uuid import UUID

import numpy
import pandas
import pymysql
import pytest

TOKYO = timezone(timedelta(hours=9))
NOON = datetime(2024, 1, 2, 12, tzinfo=TOKYO)


class Colour(enum.Enum):
    RED = 1


class Level(int, enum.Enum):
    HIGH = 3


class Size(str, enum.Enum):  # noqa: UP042 - this kind has the misleading str()
    LARGE = "L"


async def test_values_arrive_as_themselves(mysql):
    async with mysql.open() as pool, pool.acquire() as conn:
        await conn.execute("SET time_zone = '+00:00'")
        for given, expected in [
            (memoryview(b"abc"), b"abc"),
            (Level.HIGH, 3),
            (Size.LARGE, "L"),
            (numpy.int64(7), 7),
            (numpy.float64(0.5), 0.5),
            (numpy.float32(0.1), 0.1),
            (Decimal("1.10"), Decimal("1.10")),
            (UUID(int=1), str(UUID(int=1))),
            (ip_address("::1"), "::1"),
            (date(2024, 1, 2), "2024-01-02"),
            (NOON, "2024-01-02 03:00:00"),
            (NOON.replace(tzinfo=None), "2024-01-02 12:00:00"),
            (pandas.Timestamp(NOON), "2024-01-02 03:00:00"),
            (pandas.Timedelta(days=1, hours=2), "26:00:00"),
            (NOON.timetz(), "03:00:00"),
        ]:
            assert await conn.fetchval("SELECT %s", given) == expected
            assert await conn.fetchval("SELECT %(v)s", params={"v": given}) == expected
            assert await conn.fetchval("SELECT %s IN %s", expected, [None, given]) == 1
        await conn.executemany(mysql.insert, [(Level.HIGH, NOON)])
    assert mysql.ask("SELECT * FROM items") == [(3, "2024-01-02 03:00:00")]


async def test_an_unknown_type_is_refused_until_the_driver_is_taught_it(mysql):
    async with mysql.open() as pool, pool.acquire() as conn:
        for value in [Colour.RED, object(), Fraction(1, 3), namedtuple("P", "x")(1), numpy.True_]:
            for wrapped in [value, [value]]:
                with pytest.raises(pymysql.ProgrammingError, match="cannot be an argument"):
                    await conn.execute(mysql.insert, 1, wrapped)
        encoder = {Colour: lambda colour, mapping: str(colour.value)}
        await conn.run_sync(lambda raw: raw.encoders.update(encoder))
        assert await conn.fetchval("SELECT %s", Colour.RED) == 1
    assert mysql.stored() == []


@pytest.fixture
def summer_time(mysql_server):
    """A zone that is at +01:00, but at +02:00 from 31 March to 27 October 2024."""
    if not mysql_server.run("SELECT 1 FROM mysql.time_zone_name WHERE name = 'Test/Summer'"):
        for table, values in [
            ("time_zone", "(9999, 'N')"),
            ("time_zone_name", "('Test/Summer', 9999)"),
            ("time_zone_transition_type", "(9999, 0, 3600, 0, 'W'), (9999, 1, 7200, 1, 'S')"),
            ("time_zone_transition", "(9999, 1711846800, 1), (9999, 1729990800, 0)"),
        ]:
            mysql_server.run(f"INSERT INTO mysql.{table} VALUES {values}")
    return "Test/Summer"


async def test_an_aware_datetime_is_the_same_moment_in_any_session_zone(mysql, summer_time):
    moments = [NOON, NOON.replace(month=7)]
    async with mysql.open() as pool, pool.acquire() as conn:
        for zone in ["SYSTEM", "-03:30", "+05:45", summer_time]:
            await conn.execute("SET time_zone = %s", zone)
            for moment in moments:
                async with conn.query("SELECT UNIX_TIMESTAMP(%s)", moment) as rows:
                    assert [row async for row in rows] == [(moment.timestamp(),)]
        second_time_round = datetime(2024, 10, 27, 1, 30, tzinfo=UTC)
        for value in [second_time_round, NOON.replace(year=1900), time(12, tzinfo=UTC)]:
            with pytest.raises(pymysql.DataError, match="time zone"):
                await conn.execute("SELECT %s", value)
