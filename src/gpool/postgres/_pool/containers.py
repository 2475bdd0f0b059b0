"""Lists and dicts as arguments. Their form depends on the type that the SQL expects."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import psycopg
from psycopg import abc, pq
from psycopg.abc import Transformer
from psycopg.adapt import PyFormat
from psycopg.types.json import Json

from .._sql import oneshot
from .session import Session

_BASE_TYPES = """
WITH RECURSIVE chain(asked, oid) AS (
    SELECT oid, oid FROM pg_catalog.unnest($1::oid[]) AS asked(oid)
    UNION ALL
    SELECT asked, typbasetype FROM chain JOIN pg_catalog.pg_type USING (oid) WHERE typtype = 'd'
)
SELECT asked, t.oid, t.typname, t.typcategory = 'A', t.typdelim
FROM chain JOIN pg_catalog.pg_type t USING (oid) WHERE t.typtype <> 'd'
"""


class Expectation(NamedTuple):
    """A type, seen through any domains."""

    oid: int
    name: str
    is_array: bool
    delimiter: str

    @property
    def is_json(self) -> bool:
        return not self.is_array and self.name in ("json", "jsonb")


async def learn(session: Session, oids: Iterable[int]) -> None:
    """Make sure that `session.expectations` has these types."""
    known, unknown = session.expectations, []
    for oid in set(oids).difference(known):
        info = psycopg.postgres.types.get(oid)
        # Types that users add to the registry may be domains, or another database's.
        if info is not None and oid < 10000:
            known[oid] = Expectation(oid, info.name, oid == info.array_oid, info.delimiter)
        else:
            unknown.append(oid)
    if unknown:
        for asked, *found in await oneshot.fetch(session.link, _BASE_TYPES, unknown):
            known[asked] = Expectation(*found)


def dump(
    transformer: Transformer, value: list[Any] | dict[Any, Any], expected: Expectation | None
) -> abc.Buffer | None:
    """Return `value` in the text form of the expected type."""
    if expected is None:  # Dropped since it was described, as the server is about to say.
        return None
    if isinstance(value, list) and not expected.is_json:
        return _dump_array(transformer, value, expected)
    if expected.name == "hstore":
        return transformer.adapters.get_dumper_by_oid(expected.oid, pq.Format.TEXT)(
            dict, transformer
        ).dump(value)
    wrapped = Json(value)
    return transformer.get_dumper(wrapped, PyFormat.TEXT).dump(wrapped)


def _dump_array(
    transformer: Transformer, value: list[Any], expected: Expectation
) -> abc.Buffer | None:
    if not expected.is_array:
        raise psycopg.ProgrammingError(
            f"a list was given where the SQL expects {expected.name}: write `= ANY($1)` rather "
            "than `IN ($1)`, or cast the parameter, as in `$1::int[]`"
        )
    # Not specialised to the first item's type, so that [1, 2.5] fits float8[].
    dumper: Any = transformer.adapters.get_dumper(list, PyFormat.TEXT)(list, transformer)
    dumper.delimiter = expected.delimiter.encode()
    dumped: abc.Buffer | None = dumper.dump(value)
    return dumped
