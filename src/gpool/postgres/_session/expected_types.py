"""What a connection has learned about the types that its statements and tables expect."""

from collections.abc import Iterable

import psycopg

from .._sql import oneshot
from .._values.arguments import ExpectedType
from .._wire.link import Link

# From each type, steps through domains and arrays until it comes to neither.
_INNERMOST = """
WITH RECURSIVE chain(asked, oid, is_array) AS (
    SELECT oid, oid, false FROM pg_catalog.unnest($1::oid[]) AS asked(oid)
    UNION ALL
    SELECT asked, CASE typtype WHEN 'd' THEN typbasetype ELSE typelem END,
        is_array OR typtype <> 'd'
    FROM chain JOIN pg_catalog.pg_type USING (oid)
    WHERE typtype = 'd' OR (typcategory = 'A' AND typelem <> 0)
)
SELECT asked, t.oid, t.typname, is_array, t.typdelim
FROM chain JOIN pg_catalog.pg_type t USING (oid)
WHERE NOT (typtype = 'd' OR (typcategory = 'A' AND typelem <> 0))
"""


class ExpectedTypes(dict[int, ExpectedType]):
    async def learn(self, link: Link, oids: Iterable[int]) -> None:
        """Add these types, unless they have been dropped."""
        unknown = []
        for oid in set(oids).difference(self):
            info = psycopg.postgres.types.get(oid)
            # Types that users add to the registry may be domains, or another database's.
            if info is not None and oid < 10000:
                self[oid] = ExpectedType(info.oid, info.name, oid != info.oid, info.delimiter)
            else:
                unknown.append(oid)
        if unknown:
            for asked, *found in await oneshot.fetch(link, _INNERMOST, unknown):
                self[asked] = ExpectedType(*found)
