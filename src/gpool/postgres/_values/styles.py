"""Reading text in the output styles that psycopg cannot, or that lose digits.

A result in binary is the same under any settings. One in text follows the session's
`DateStyle`, `IntervalStyle` and `extra_float_digits`. gpool never changes those, since the
user's SQL may rely on them. These loaders give the value that binary would, or raise an
error that names the setting.
"""

import re
import struct
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from decimal import Decimal
from functools import lru_cache
from zoneinfo import ZoneInfo

import psycopg
from psycopg import abc
from psycopg.adapt import AdaptersMap, Loader
from psycopg.pq import Format
from psycopg.types.datetime import TimestampLoader

from .adapters import is_stock

# As after SET TIME ZONE 3, or 'UTC-3'. POSIX counts hours to the west.
_FIXED_ZONE = re.compile(r"(?:<[^>]*>|[A-Za-z]*)([+-]?)(\d+)(?::(\d+))?(?::(\d+))?")

_N = r"(-?\d+(?:\.\d+)?)"
_ISO_8601 = re.compile(rf"P(?:{_N}Y)?(?:{_N}M)?(?:{_N}D)?(?:T(?:{_N}H)?(?:{_N}M)?(?:{_N}S)?)?")
_VERBOSE = re.compile(
    "@"
    + "".join(rf"(?: {_N} {unit}s?)?" for unit in ("year", "mon", "day", "hour", "min", "sec"))
    + "(?: 0)?( ago)?"
)
_SQL_STANDARD = re.compile(
    r"(?:([+-]?)(\d+)-(\d+) ?)?(?:([+-]?)(\d+)(?: |$))?(?:([+-]?)(\d+):(\d+):([\d.]+))?"
)
# As in psycopg, a year is 365 days and a month 30.
_SECONDS = (365 * 86400, 30 * 86400, 86400, 3600, 60, 1)

_FLOAT4 = struct.Struct("!f")


def adapt(
    adapters: AdaptersMap, date_style: bytes | None, interval_style: bytes | None, rounded: bool
) -> AdaptersMap:
    """Return `adapters`, or a copy with the loaders that these settings call for."""
    wanted: list[tuple[str, type[Loader]]] = []
    if date_style and not date_style.startswith(b"ISO"):
        wanted.append(("timestamptz", _TimestamptzLoader))
    if interval_style and interval_style != b"postgres":
        wanted.append(("interval", _IntervalLoader))
    if rounded:
        wanted += [("float4", _Rounded), ("float8", _Rounded), ("float4", _Float4BinaryLoader)]
    if not wanted:
        return adapters
    adapted = AdaptersMap(adapters)
    for name, loader in wanted:
        if is_stock(adapters.get_loader(psycopg.postgres.types[name].oid, loader.format)):
            adapted.register_loader(psycopg.postgres.types[name].oid, loader)
    return adapted


@lru_cache(maxsize=64)
def zone_of(setting: bytes | None) -> tzinfo:
    """Return the zone that a session's `TimeZone` names."""
    if (name := (setting or b"UTC").decode()) == "UTC":
        return UTC
    if found := _FIXED_ZONE.fullmatch(name):
        hours, minutes, seconds = (int(part or 0) for part in found.groups()[1:])
        offset = timedelta(hours=hours, minutes=minutes, seconds=seconds)
        return timezone(offset if found[1] == "-" else -offset)
    try:
        return ZoneInfo(name)
    except (KeyError, OSError, ValueError):
        raise psycopg.DataError(
            f"Python does not know the session's TimeZone, {name!r}: install tzdata, or name "
            "the zone as in 'Europe/Oslo'"
        ) from None


class _TimestamptzLoader(Loader):
    """Outside ISO, the text is a local time and a zone's abbreviation, with no offset."""

    def __init__(self, oid: int, context: abc.AdaptContext | None = None) -> None:
        super().__init__(oid, context)
        self._local = TimestampLoader(oid, context)
        self._zone = self.connection and self.connection.pgconn.parameter_status(b"TimeZone")

    def load(self, data: abc.Buffer) -> datetime:
        text, _, abbreviation = bytes(data).rpartition(b" ")
        local = self._local.load(text if text and abbreviation != b"BC" else data)
        zone = zone_of(self._zone)
        # When clocks go back, one local time is two moments.
        moments = {
            moment.utcoffset(): moment
            for moment in (local.replace(tzinfo=zone, fold=fold) for fold in (1, 0))
            if not isinstance(zone, ZoneInfo) or moment.tzname() == abbreviation.decode()
        }
        if len(moments) != 1:
            raise psycopg.DataError(
                f"cannot tell which moment {bytes(data).decode()!r} is: set DateStyle to ISO"
            )
        return moments.popitem()[1]


class _IntervalLoader(Loader):
    """Reads `iso_8601`, `postgres_verbose` and `sql_standard`, which differ in their first sign."""

    def load(self, data: abc.Buffer) -> timedelta:
        text = str(data, "ascii")
        if found := _ISO_8601.fullmatch(text):
            parts = [Decimal(part or 0) for part in found.groups()]
        elif found := _VERBOSE.fullmatch(text):
            parts = [Decimal(part or 0) * (-1 if found[7] else 1) for part in found.groups()[:6]]
        elif found := _SQL_STANDARD.fullmatch(text):
            # A lone leading minus covers every field. Mixed signs are all written out.
            lead = text[0] if text[0] == "-" else ""
            signs = [found[at] or lead for at in (1, 1, 4, 6, 6, 6)]
            digits = [found[at] or "0" for at in (2, 3, 5, 7, 8, 9)]
            parts = [Decimal(sign + number) for sign, number in zip(signs, digits, strict=True)]
        else:
            raise psycopg.DataError(f"can't parse interval {text!r}")
        seconds = sum(part * unit for part, unit in zip(parts, _SECONDS, strict=True))
        try:
            return timedelta(microseconds=int(seconds * 1_000_000))
        except OverflowError as error:
            raise psycopg.DataError(f"can't parse interval {text!r}: {error}") from None


class _Rounded(Loader):
    def load(self, data: abc.Buffer) -> float:
        raise psycopg.DataError(
            "the server rounded a float, because extra_float_digits is below 1 and this result "
            "could not be read in binary. Open the pool with settings={'extra_float_digits': 1}"
        )


class _Float4BinaryLoader(Loader):
    """Gives 0.1, as exact text does, where widening the same bits would give 0.10000000149."""

    format = Format.BINARY

    def load(self, data: abc.Buffer) -> float:
        value: float = _FLOAT4.unpack(data)[0]
        for digits in range(1, 10):
            short = float(f"{value:.{digits}g}")
            if abs(short) < 3.4028235677973366e38 and _FLOAT4.pack(short) == data:
                return short
        return value
