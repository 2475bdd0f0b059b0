"""A session's adapters, kept in step with the settings that change how values are written."""

from datetime import date, datetime, tzinfo
from decimal import Decimal
from typing import Any, NamedTuple
from uuid import UUID

import psycopg
from psycopg import abc
from psycopg.adapt import AdaptersMap, PyFormat, Transformer

from . import styles
from .adapters import WatchedAdapters, is_stock

SCALARS: frozenset[type] = frozenset(
    {int, str, float, bool, bytes, type(None), Decimal, UUID, datetime, date}
)


class _Context(NamedTuple):
    adapters: AdaptersMap
    connection: psycopg.Connection[Any]


class Converter:
    """A psycopg adapter context. `connection` is a stand-in, which only reports settings."""

    def __init__(self, connection: psycopg.Connection[Any], template: AdaptersMap) -> None:
        self.adapters = WatchedAdapters(template)
        self.connection = connection
        self.floats_are_rounded = False  # In text, that is: `extra_float_digits` is below 1.
        self.plain: frozenset[type] = frozenset()  # The scalars that no code of the user's dumps.
        self._setting = connection.pgconn.parameter_status
        self._transformer = Transformer(self)
        self._built_for: object = None
        self._stock: dict[type, bool] = {}

    def note_float_digits(self, digits: int) -> None:
        """The server reports the other settings by itself, but not this one."""
        if self.floats_are_rounded != (digits < 1):
            self.floats_are_rounded, self._built_for = digits < 1, None

    def transformer(self) -> abc.Transformer:
        """Return a transformer whose cached adapters suit the session as it is now."""
        setting = self._setting
        now = (
            self.adapters.version,
            setting(b"client_encoding"),
            setting(b"TimeZone"),
            setting(b"DateStyle"),
            setting(b"IntervalStyle"),
        )
        if now != self._built_for:
            adapters = styles.adapt(self.adapters, now[3], now[4], self.floats_are_rounded)
            self._transformer = Transformer(_Context(adapters, self.connection))
            self._built_for, self._stock = now, {}
            self.plain = frozenset(cls for cls in SCALARS if self.dumps_as_stock(cls))
        return self._transformer

    def dumps_as_stock(self, cls: type) -> bool:
        """Whether the program has left this class to psycopg's own dumper."""
        if (found := self._stock.get(cls)) is None:
            found = self._stock[cls] = is_stock(self.adapters.get_dumper(cls, PyFormat.TEXT))
        return found

    def zone(self) -> tzinfo:
        return styles.zone_of(self._setting(b"TimeZone"))
