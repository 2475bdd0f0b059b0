"""The key by which a table is read in chunks, and queries that walk its index.

The server must compare keys exactly as their index orders them. A bare `>` need not: it finds its
operator on the search path, and takes no notice of the index's operator class or collation. So
every comparison here names the index's own operator, type and collation.
"""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from .queries import quote_stored

# The key of the table `c`: its replica identity's index or, under FULL, its primary key. A
# deferrable one is none, since two rows may share it within a transaction. Strategies 1, 3 and 5
# of a B-tree are "less", "equal" and "greater". An index that takes any enum or array has a
# pseudo-type as its input, and the column's own base type is then used.
KEY = """(
SELECT json_agg(json_build_array(a.attnum, a.attname, k.flags & 1 = 1, k.flags & 2 = 2,
    (SELECT format('%s.%I', typnamespace::regnamespace, typname) FROM pg_type
      WHERE oid = CASE input.typtype WHEN 'p' THEN base.oid ELSE input.oid END),
    (SELECT format('%s.%I', collnamespace::regnamespace, collname)
      FROM pg_collation WHERE oid = k.coll),
    ARRAY(SELECT format('OPERATOR(%s.%s)', oprnamespace::regnamespace, oprname)
      FROM pg_amop JOIN pg_operator r ON r.oid = amopopr
      WHERE amopfamily = o.opcfamily AND amoplefttype = o.opcintype
        AND amoprighttype = o.opcintype AND amopstrategy IN (1, 3, 5) ORDER BY amopstrategy),
    input.typtype <> 'p' AND input.oid <> base.oid, o.opcdefault,
    (SELECT format('%s.%I', typnamespace::regnamespace, typname) FROM pg_type WHERE oid = base.oid)
  ) ORDER BY k.place)
FROM pg_index i
CROSS JOIN unnest(i.indkey::int2[], i.indclass::oid[], i.indcollation::oid[], i.indoption::int2[])
  WITH ORDINALITY AS k(number, opclass, coll, flags, place)
JOIN pg_attribute a ON a.attrelid = c.oid AND a.attnum = k.number
JOIN pg_opclass o ON o.oid = k.opclass JOIN pg_am m ON m.oid = o.opcmethod AND m.amname = 'btree'
JOIN pg_type input ON input.oid = o.opcintype
CROSS JOIN LATERAL (
  WITH RECURSIVE under(oid, depth) AS (
    SELECT a.atttypid, 0
    UNION ALL SELECT typbasetype, depth + 1 FROM pg_type JOIN under USING (oid) WHERE typtype = 'd')
  SELECT oid FROM under ORDER BY depth DESC LIMIT 1) base
WHERE i.indrelid = c.oid AND i.indimmediate AND i.indisvalid AND k.place <= i.indnkeyatts
  AND CASE c.relreplident WHEN 'i' THEN i.indisreplident WHEN 'n' THEN false
    ELSE i.indisprimary END)"""

Literal = Callable[[str], str]


class KeyColumn(NamedTuple):
    number: int
    name: str
    is_descending: bool
    has_nulls_first: bool
    type: str
    collation: str | None
    operators: Sequence[str]
    is_of_another_type: bool
    """Whether the index takes the column for another type than its own, as text for varchar."""
    has_default_order: bool
    own_type: str
    """The column's type, or the one under its domain. Only this can read the column's text."""

    @property
    def value(self) -> str:
        return f"({quote_stored(self.name)}::{self.type}{self._collate})"

    @property
    def _collate(self) -> str:
        return f" COLLATE {self.collation}" if self.collation else ""

    @property
    def order(self) -> str:
        """A needless cast here would keep the planner from seeing that the index has this order."""
        own = f"({quote_stored(self.name)}{self._collate})"
        direction = f"USING {self.operators[2 if self.is_descending else 0]}"
        if self.has_default_order and not self.is_of_another_type:
            direction = "DESC" if self.is_descending else "ASC"
        nulls = "FIRST" if self.has_nulls_first else "LAST"
        return f"{self.value if self.is_of_another_type else own} {direction} NULLS {nulls}"

    def _cast(self, value: str) -> str:
        return f"{value}::{self.own_type}::{self.type}"

    def equals(self, other: str) -> str:
        return f"{self.value} {self.operators[1]} {self._cast(other)}"

    def follows(self, other: str) -> str:
        return f"{self.value} {self.operators[0 if self.is_descending else 2]} {self._cast(other)}"


@dataclass(frozen=True)
class TableKey:
    columns: tuple[KeyColumn, ...]

    @classmethod
    def of(cls, described: Sequence[Sequence[Any]]) -> "TableKey":
        return cls(tuple(KeyColumn(*fields) for fields in described))

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(column.name for column in self.columns)

    def layout(self, row_filter: str) -> str:
        """Return a digest of all that decides which rows come after a key. Renames leave it."""
        parts = (
            [
                tuple(column._replace(name="", is_of_another_type=False, own_type=""))
                for column in self.columns
            ],
            row_filter,
        )
        return hashlib.sha256(repr(parts).encode()).hexdigest()[:12]

    def range_query(
        self, select: str, after: Sequence[str] | None, limit: int, literal: Literal
    ) -> str:
        """Return a query for the next rows in the key's order. `select` ends with its WHERE.

        After the key (a, b) come the rest of the rows with that a, and then those with a later
        one. Asking for each part by itself lets the index find it, whatever its columns' order.
        """
        tail = f"ORDER BY {', '.join(column.order for column in self.columns)} LIMIT {limit:d}"
        if after is None:
            return f"{select} {tail}"
        pairs, parts = list(zip(self.columns, map(literal, after), strict=True)), []
        while pairs:
            column, value = pairs.pop()
            tests = [*(earlier.equals(same) for earlier, same in pairs), column.follows(value)]
            parts.append(f"({select} AND {' AND '.join(tests)} {tail})")
        if len(parts) == 1:
            return parts[0]
        return f"SELECT * FROM ({' UNION ALL '.join(parts)}) parts LIMIT {limit:d}"

    def lookup_query(self, select: str, keys: Sequence[Sequence[str]], literal: Literal) -> str:
        """Return a query for the rows with these keys."""
        tests = [each.equals(f"gpool_keys.column{n}") for n, each in enumerate(self.columns, 1)]
        rows = ", ".join(f"({self._values(key, literal)})" for key in keys)
        return (
            f"SELECT found.* FROM (VALUES {rows}) gpool_keys, "
            f"LATERAL ({select} AND {' AND '.join(tests)} LIMIT 1) found"
        )

    def _values(self, key: Sequence[str], literal: Literal) -> str:
        pairs = zip(self.columns, key, strict=True)
        return ", ".join(f"{literal(value)}::{column.own_type}" for column, value in pairs)
