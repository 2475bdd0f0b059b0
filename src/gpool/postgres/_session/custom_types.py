"""`register_type`: psycopg's own look-ups need psycopg's connection, so these stand in."""

import dataclasses
import enum
from typing import Any

import psycopg
from psycopg import abc
from psycopg.adapt import Loader, PyFormat, Transformer
from psycopg.pq import Format
from psycopg.types import TypeInfo
from psycopg.types.composite import CompositeInfo, register_composite
from psycopg.types.enum import EnumInfo, register_enum
from psycopg.types.hstore import register_hstore
from psycopg.types.multirange import MultirangeInfo, register_multirange
from psycopg.types.range import RangeInfo, register_range

from ..._api.errors import InvalidConfigError
from .._sql import oneshot
from .._sql.names import TableName
from .._values.converter import Converter
from .session import PostgresSession

LOOK_UP = """
SELECT t.typname, t.oid, t.typarray, t.oid::regtype::text, t.typdelim, t.typtype,
    ARRAY(SELECT enumlabel FROM pg_catalog.pg_enum WHERE enumtypid = t.oid ORDER BY enumsortorder),
    a.names, a.types, r.rngtypid::oid, r.rngsubtype::oid
FROM pg_catalog.pg_type t
LEFT JOIN pg_catalog.pg_range r ON t.oid IN (r.rngtypid, r.rngmultitypid),
LATERAL (
    SELECT array_agg(attname ORDER BY attnum), array_agg(atttypid ORDER BY attnum)
    FROM pg_catalog.pg_attribute WHERE attrelid = t.typrelid AND attnum > 0 AND NOT attisdropped
) a(names, types)
WHERE t.oid = pg_catalog.to_regtype($1)
"""

# Each domain among these types or their bases, and each array of one, with what lies under it.
_DOMAINS = """
WITH RECURSIVE seen(oid) AS (
    SELECT pg_catalog.unnest($1::oid[])
    UNION
    SELECT CASE typtype WHEN 'd' THEN typbasetype ELSE typelem END
    FROM seen JOIN pg_catalog.pg_type USING (oid)
)
SELECT typname, oid, typarray, typdelim, typbasetype
FROM seen JOIN pg_catalog.pg_type USING (oid) WHERE typtype = 'd'
"""


async def register(
    session: PostgresSession, sql: str, name: str, python_type: type | None
) -> TypeInfo:
    quoted = TableName.parse(name).quoted  # Types are named as tables are.
    if not (found := await oneshot.fetch(session.link, sql, quoted)):
        raise psycopg.errors.UndefinedObject(
            f"type {quoted} does not exist. Names are taken exactly, as pg_type has them"
        )
    *identity, regtype, delimiter, kind, labels, names, types, range_oid, subtype = found[0]
    context = session.converter
    info: TypeInfo
    if kind == "e":
        info = EnumInfo(identity[0], identity[1], identity[2], labels)
        _register_enum(info, context, python_type)
    elif kind == "c":
        info = CompositeInfo(*identity, field_names=names or [], field_types=types or [])
        _register_composite(info, context, python_type)
    elif python_type is not None:
        raise InvalidConfigError(f"python_type is for enums and composites; {quoted} is neither")
    elif kind == "r":
        register_range(info := RangeInfo(*identity, subtype_oid=subtype), context)
    elif kind == "m":
        info = MultirangeInfo(*identity, range_oid=range_oid, subtype_oid=subtype)
        register_multirange(info, context)
    else:
        info = TypeInfo(*identity, delimiter=delimiter)
        _register_base(info, context)
    info.regtype = regtype
    parts = [info.oid, subtype or 0, *(types or ())]
    for *domain, delimiter, base in await oneshot.fetch(session.link, _DOMAINS, parts):
        if domain[1] != info.oid:
            TypeInfo(*domain, delimiter=delimiter).register(context)
        if context.adapters.get_loader(domain[1], Format.TEXT) is None:
            context.adapters.register_loader(domain[1], _domain_loader(base))
    return info


def _domain_loader(base_oid: int) -> type[Loader]:
    """A column of a domain is described as its base type, but an item or a field is not."""

    class DomainLoader(Loader):
        def __init__(self, oid: int, context: abc.AdaptContext | None = None) -> None:
            super().__init__(oid, context)
            self._base = Transformer.from_context(context).get_loader(base_oid, Format.TEXT)

        def load(self, data: abc.Buffer) -> Any:
            return self._base.load(data)

    return DomainLoader


def _register_enum(info: EnumInfo, context: Converter, members: type | None) -> None:
    if members is None:
        info.register(context)  # Labels stay text, but arrays of them become lists.
        return
    if not (isinstance(members, type) and issubclass(members, enum.Enum)):
        raise InvalidConfigError(f"python_type for the enum {info.name} must be an enum.Enum")
    by_label = dict(members.__members__)
    by_label |= {member.value: member for member in members if isinstance(member.value, str)}
    mapping = [(by_label[label], label) for label in info.labels if label in by_label]
    register_enum(info, context, members, mapping=mapping)


def _register_composite(info: CompositeInfo, context: Converter, cls: type | None) -> None:
    if cls is None or issubclass(cls, tuple):
        register_composite(info, context, cls)
        return
    # psycopg can send only sequences, so other classes go by way of a tuple.
    fields = [f.name for f in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else None
    as_tuple: Any = context.adapters.get_dumper(tuple, PyFormat.TEXT)

    class Dumper(as_tuple):  # type: ignore[misc]
        oid = info.oid

        def dump(self, obj: object) -> Any:
            return super().dump(tuple(getattr(obj, name) for name in fields or info.field_names))

    register_composite(info, context, lambda *values: cls(*values))
    context.adapters.register_dumper(cls, Dumper)


def _register_base(info: TypeInfo, context: Converter) -> None:
    if info.name != "hstore":
        info.register(context)
        return
    as_json = context.adapters.get_dumper(dict, PyFormat.TEXT)
    register_hstore(info, context)
    # A dict is an hstore only where the SQL expects one.
    context.adapters.register_dumper(dict, as_json)
