"""psycopg's value conversion, set up for one link."""

from typing import Any

import psycopg
from psycopg import abc
from psycopg.adapt import AdaptersMap, Dumper, PyFormat, Transformer
from psycopg.pq.abc import PGconn
from psycopg.types.json import Json
from psycopg.types.numeric import Int4, Int8, IntNumeric

from .._wire.undocumented import adapter_connection


class _IntDumper(Dumper):
    """Types an int as its literal would be. psycopg's `smallint` makes calls ambiguous."""

    def __init__(self, cls: type, context: abc.AdaptContext | None = None) -> None:
        super().__init__(cls, context)
        self._adapters = context.adapters if context else psycopg.adapters

    def get_key(self, obj: int, format: PyFormat) -> type:
        if -0x8000_0000 <= obj <= 0x7FFF_FFFF:
            return Int4
        return Int8 if -(2**63) <= obj < 2**63 else IntNumeric

    def upgrade(self, obj: int, format: PyFormat) -> Any:
        wrapper = self.get_key(obj, format)
        return self._adapters.get_dumper(wrapper, format)(wrapper)

    def dump(self, obj: int) -> bytes:
        return b"%d" % obj


class _DictDumper(Dumper):
    """Untyped JSON, which fits both `json` and `jsonb`."""

    def __init__(self, cls: type, context: abc.AdaptContext | None = None) -> None:
        super().__init__(cls, context)
        adapters = context.adapters if context else psycopg.adapters
        self._json = adapters.get_dumper(Json, PyFormat.TEXT)(Json, context)

    def dump(self, obj: object) -> abc.Buffer | None:
        return self._json.dump(Json(obj))


def new_template() -> AdaptersMap:
    """Return psycopg's global adapters with gpool's rules on top, for links to share."""
    adapters = AdaptersMap(psycopg.adapters)
    adapters.register_dumper(int, _IntDumper)
    adapters.register_dumper(dict, _DictDumper)
    return adapters


class _WatchedAdapters(AdaptersMap):
    version = 0

    def register_dumper(self, cls: type | str | None, dumper: type[abc.Dumper]) -> None:
        super().register_dumper(cls, dumper)
        self.version += 1

    def register_loader(self, oid: int | str, loader: type[abc.Loader]) -> None:
        super().register_loader(oid, loader)
        self.version += 1


class Converter:
    """A psycopg adapter context with adapters of its own."""

    def __init__(self, pgconn: PGconn, template: AdaptersMap) -> None:
        self.adapters = _WatchedAdapters(template)
        self.connection = adapter_connection(pgconn)
        self._setting = pgconn.parameter_status
        self._transformer = Transformer(self)
        self._built_for: object = None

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
            self._transformer, self._built_for = Transformer(self), now
        return self._transformer
