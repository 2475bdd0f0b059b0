"""Making arguments safe for PyMySQL, which sends any value that it does not know as its `str()`.

It also drops a time zone. MySQL reads a date and time in the session's zone, so an aware value
is moved to that zone here.
"""

import ipaddress
import numbers
from collections.abc import Callable, Mapping
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from pathlib import PurePath
from typing import Any
from uuid import UUID

from ._cursors import Answer, Arguments
from ._pymysql import pymysql

_SAFE = frozenset({type(None), bool, int, float, str, bytes, bytearray, Decimal, date, timedelta})
_COLLECTIONS = (tuple, list, set, frozenset)  # For `IN %s`.
# The `str()` of each of these is its whole value.
_AS_TEXT = (
    *(UUID, PurePath, ipaddress.IPv4Address, ipaddress.IPv6Address),
    *(ipaddress.IPv4Network, ipaddress.IPv6Network),
)
_MOST_OFFSETS = 1000


class Values:
    """One connection's conversions. `command` runs a statement on it."""

    def __init__(self, command: Callable[[str], Answer], encoders: Mapping[type, Any]) -> None:
        self._command = command
        self._encoders = encoders  # A program may add its own to these, through `run_sync`.
        self._zone: timezone | str | None = None  # A name, if its offset changes over the year.
        self._offsets: dict[int, timedelta] = {}  # For a named zone, by the minute since 1970.

    def forget_zone(self) -> None:
        self._zone = None
        self._offsets.clear()

    def arguments(self, args: Arguments) -> Arguments:
        if isinstance(args, Mapping):
            return {name: self._convert(value) for name, value in args.items()}
        return [value if type(value) in _SAFE else self._convert(value) for value in args]

    def _convert(self, value: Any) -> object:
        kind = type(value)
        if kind in _SAFE or isinstance(value, str | bytes | bytearray):
            return value
        if kind in _COLLECTIONS:
            return tuple(map(self._convert, value))
        if self._encoders.get(kind) is not pymysql.converters.encoders.get(kind):
            return value
        if isinstance(value, datetime):
            moment = datetime.combine(value.date(), value.timetz())
            return moment if moment.utcoffset() is None else self._in_session_zone(moment)
        if isinstance(value, time):
            return self._time(value)
        if kind in self._encoders:
            return value
        return _as_known_type(value)

    def _time(self, value: time) -> time:
        clock = time(value.hour, value.minute, value.second, value.microsecond)
        if value.tzinfo is None:
            return clock
        if value.utcoffset() is None or isinstance(zone := self._session_zone(), str):
            raise pymysql.DataError(
                f"without a date, {value!r} cannot be moved to the session's time zone: "
                "pass a datetime, or a time with no tzinfo"
            )
        return datetime.combine(date(2000, 1, 2), value).astimezone(zone).time()

    def _in_session_zone(self, moment: datetime) -> datetime:
        if not isinstance(zone := self._session_zone(), str):
            return moment.astimezone(zone).replace(tzinfo=None)
        minute = int(moment.timestamp() // 60)
        if minute not in self._offsets:
            if len(self._offsets) >= _MOST_OFFSETS:
                self._offsets.clear()
            self._offsets[minute] = self._ask_offset(minute * 60, moment, zone)
        return moment.astimezone(timezone(self._offsets[minute])).replace(tzinfo=None)

    def _ask_offset(self, seconds: int, moment: datetime, zone: str) -> timedelta:
        """Only the server knows its zone's rules. It must also read the result back as given."""
        local = f"CAST(FROM_UNIXTIME({seconds}) AS DATETIME)"
        [(there, back)] = self._command(f"SELECT {local}, UNIX_TIMESTAMP({local})").rows
        if there is None or back != seconds:
            raise pymysql.DataError(
                f"the session's time zone, {zone}, cannot express {moment}: its clocks show that "
                "hour twice, or the server has no rules for that year. "
                "Run SET time_zone = '+00:00' in after_connect"
            )
        offset: timedelta = there.replace(tzinfo=UTC) - datetime.fromtimestamp(seconds, UTC)
        return offset

    def _session_zone(self) -> timezone | str:
        if self._zone is None:
            sql = "SELECT IF(@@time_zone = 'SYSTEM', @@system_time_zone, @@time_zone), @@time_zone"
            [(name, setting)] = self._command(sql).rows
            if name.upper() in ("UTC", "ETC/UTC"):
                self._zone = UTC
            elif setting[0] in "+-":
                offset = timedelta(hours=int(setting[1:-3]), minutes=int(setting[-2:]))
                self._zone = timezone(-offset if setting[0] == "-" else offset)
            else:
                self._zone = name
        assert self._zone is not None
        return self._zone


def _as_known_type(value: Any) -> object:
    """Subclasses come here too, such as an IntEnum, and so do NumPy's numbers."""
    if isinstance(value, memoryview):
        return value.tobytes()
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, float):
        return float(value)
    if isinstance(value, Decimal):
        return Decimal(value)
    if isinstance(value, numbers.Real) and not isinstance(value, numbers.Rational):
        return float(str(value))  # A shorter float keeps the digits that it shows.
    if isinstance(value, date):
        return date(value.year, value.month, value.day)
    if isinstance(value, timedelta):
        return timedelta(value.days, value.seconds, value.microseconds)
    if isinstance(value, _AS_TEXT):
        return str(value)
    raise pymysql.ProgrammingError(
        f"a {type(value).__name__} cannot be an argument, since MySQL has no such type: "
        "pass what is to be stored, such as str(value), or an Enum's .name or .value"
    )
