"""psycopg's adapters, with gpool's rules for ints and dicts."""

from typing import Any

import psycopg
from psycopg import abc
from psycopg.adapt import AdaptersMap, Dumper, PyFormat
from psycopg.types.json import Json
from psycopg.types.numeric import Int4, Int8, IntNumeric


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


def is_stock(adapter: type | None) -> bool:
    """Whether a dumper or loader is psycopg's or gpool's, and so does what we expect."""
    return adapter is not None and adapter.__module__.startswith(("psycopg.", "psycopg_", "gpool."))


class WatchedAdapters(AdaptersMap):
    """Counts registrations, so that whatever was built from it can tell when it is out of date."""

    version = 0

    def register_dumper(self, cls: type | str | None, dumper: type[abc.Dumper]) -> None:
        super().register_dumper(cls, dumper)
        self.version += 1

    def register_loader(self, oid: int | str, loader: type[abc.Loader]) -> None:
        super().register_loader(oid, loader)
        self.version += 1
