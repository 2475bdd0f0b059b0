"""Writing rows: sets of changes, and loads.

An update is a delete and an insert. DuckDB keeps each UPDATE in memory until it commits, whereas
it writes a large transaction's new rows to the disk.

A load only appends, so a staging table may have several rows under one key. The last one counts,
and the others are removed before the table is used.
"""

import json
from collections import defaultdict
from collections.abc import Sequence

import duckdb

from .._changes import Changes, Key, Row, values_getter
from .._table import Field
from .._tables import warn
from .._target import SAMPLE_SIZE, Drift, Mismatch
from . import values
from .incoming import Incoming, from_copy, from_rows
from .session import Session, quote
from .shapes import PLACEHOLDER, Shape, without_enum
from .types import TEXT, labels_of

_KEPT = "temp.gpool_kept"
_KEYS_IN_A_SLICE = 500_000
_MOST_SLICES = 16  # Each reads all the keys once.

# Each row counts for the source or against it. What is left under a key is wrong in the copy.
# Sums over buckets of keys come first, so only the rows of a bucket that differs are held.
_BUCKETS = """
SELECT bucket FROM ({both}) GROUP BY bucket HAVING sum(side) <> 0 OR sum(side * digest) <> 0
"""
_COMPARE = f"""
WITH uneven AS (
  SELECT key, sum(side) AS n FROM ({{both}}) WHERE bucket IN (SELECT unnest($1::JSON::INTEGER[]))
  GROUP BY key, digest HAVING sum(side) <> 0),
keys AS (
  SELECT key, sum(greatest(n, 0)) AS lacking, sum(greatest(-n, 0)) AS surplus
  FROM uneven GROUP BY key),
found AS (
  SELECT key, unnest(['changed', 'missing', 'extra']) AS kind,
    unnest([least(lacking, surplus), lacking - surplus, surplus - lacking]) AS n FROM keys)
SELECT kind, sum(n), min(key, {SAMPLE_SIZE}) FROM found WHERE n > 0 GROUP BY kind
"""


class Rows:
    def __init__(self, session: Session) -> None:
        self._session = session

    def _run(self, shape: Shape, sql: str, incoming: Incoming) -> int:
        try:
            return self._session.execute(sql, incoming.parameter)
        except duckdb.Error as error:
            if values.MISFIT not in str(error):
                raise
            self._session.rollback()  # The error has ended the transaction anyway.
            raise incoming.find_misfit(self._session, shape) or error from None

    # Changes.

    def write(self, shape: Shape, changes: Changes) -> None:
        table = shape.table
        if changes.by_whole_row and table.primary_key and not table.key_is_deferrable:
            changes = changes.paired(table.primary_key)
        key, written = changes.key, shape.written
        whole, partial = list(changes.inserted), defaultdict(list)
        # In a staging table, an update of a row that has yet to be loaded must do nothing.
        needs_old_row = table.is_staging or bool(shape.extra)
        for old, row in changes.updated:
            if needs_old_row or len(row) < len(table.fields):
                partial[tuple(name for name in written if name in row)].append((old, row))
            else:
                whole.append(row)
        if partial:
            self._keep_updated(shape, key, partial)
        if changes.by_whole_row:
            self._delete_twins(shape, key, changes.deleted)
        else:
            gone = [*changes.deleted, *(old for old, _ in changes.updated)]
            _expect(shape, len(gone), self._delete(shape, key, gone))
            new_keys = _tuples(key, changes.inserted)
            if not table.is_staging and self._delete(shape, key, new_keys):
                raise Drift(table, "it has a row with the key of a new one")
        if partial:
            self._put_back(shape)
        if whole:
            self._insert(shape, from_rows(shape, written, _tuples(written, whole)))

    def _insert(self, shape: Shape, incoming: Incoming) -> None:
        columns = ", ".join(map(shape.column, incoming.names)) or _any_column(shape)
        self._run(shape, f"INSERT INTO {shape.name} ({columns}) {incoming.typed(shape)}", incoming)

    def _delete(self, shape: Shape, key: Sequence[str], keys: Sequence[Key]) -> int:
        if not keys:
            return 0
        incoming = from_rows(shape, key, keys)
        using = f"USING ({incoming.typed(shape)}) s WHERE {_same_key(shape, key)}"
        return self._run(shape, f"DELETE FROM {shape.name} t {using}", incoming)

    def _keep_updated(
        self,
        shape: Shape,
        key: Sequence[str],
        updates: dict[tuple[str, ...], list[tuple[Key, Row]]],
    ) -> None:
        """Make the new rows of updates that leave some columns as they are, and set them aside."""
        stored = _stored_columns(shape)
        self._session.execute(
            f"CREATE TEMP TABLE {_KEPT} AS SELECT {', '.join(stored)} FROM {shape.name} LIMIT 0"
        )
        keys = ", ".join(f"t.{shape.column(name)}" for name in key)
        last = f"QUALIFY row_number() OVER (PARTITION BY {keys} ORDER BY t.rowid DESC) = 1"
        for names, group in updates.items():
            rows = [(*old, *(row[name] for name in names)) for old, row in group]
            incoming = from_rows(shape, [*key, *names], rows)
            sent = {shape.column(name): f"s.v{at}" for at, name in enumerate(names, len(key))}
            sql = (
                f"INSERT INTO {_KEPT} SELECT {', '.join(sent.get(c, f't.{c}') for c in stored)} "
                f"FROM {shape.name} t JOIN ({incoming.typed(shape)}) s ON {_same_key(shape, key)} "
                f"{last if shape.table.is_staging else ''}"
            )
            self._run(shape, sql, incoming)

    def _put_back(self, shape: Shape) -> None:
        self._session.execute(f"INSERT INTO {shape.name} BY NAME FROM {_KEPT}")
        self._session.execute(f"DROP TABLE {_KEPT}")

    def _delete_twins(self, shape: Shape, names: Sequence[str], rows: list[Key]) -> None:
        """Delete all rows that match, and put back those that were not asked for.

        Picking single rows would take `rowid`, which a column of that name hides.
        """
        if not rows:
            return
        incoming = from_rows(shape, names, rows)
        ours = [_identity(shape, name, f"t.{shape.column(name)}") for name in names] or ["0"]
        theirs = [_identity(shape, name, f"v{at}") for at, name in enumerate(names)] or ["0"]
        columns = ", ".join(f"{each} AS v{at}" for at, each in enumerate(theirs))
        counted = f"SELECT {columns}, count(*) AS n FROM ({incoming.typed(shape)}) GROUP BY ALL"
        same = " AND ".join(f"{each} IS NOT DISTINCT FROM s.v{at}" for at, each in enumerate(ours))
        stored = ", ".join(f"t.{column}" for column in _stored_columns(shape))
        sql = (
            f"CREATE TEMP TABLE {_KEPT} AS SELECT {stored} FROM {shape.name} t JOIN ({counted}) s "
            f"ON {same} QUALIFY row_number() OVER (PARTITION BY {', '.join(ours)}) > s.n"
        )
        kept = self._run(shape, sql, incoming)
        sql = f"DELETE FROM {shape.name} t USING ({counted}) s WHERE {same}"
        _expect(shape, len(rows), self._run(shape, sql, incoming) - kept)
        self._put_back(shape)

    # Loads.

    def load(self, staging: Shape, text: bytes) -> None:
        if text:
            self._insert(staging, from_copy(staging, text))

    def settle(self, staging: Shape, key: Sequence[str]) -> None:
        """Leave only the last row under each key. A slice of the keys at a time saves memory."""
        if not key:
            return
        keys = ", ".join(_identity(staging, name, staging.column(name)) for name in key)
        [(count,)] = self._session.fetch(f"SELECT count(*) FROM {staging.name}")
        slices = min(count // _KEYS_IN_A_SLICE + 1, _MOST_SLICES)
        for number in range(slices):
            self._session.execute(
                f"DELETE FROM {staging.name} WHERE rowid IN (SELECT rowid FROM {staging.name} "
                f"WHERE hash({keys}) IN (SELECT hash({keys}) AS h FROM {staging.name} "
                f"WHERE h % {slices} = {number} GROUP BY h HAVING count(*) > 1) "
                f"QUALIFY row_number() OVER (PARTITION BY {keys} ORDER BY rowid DESC) > 1)"
            )

    def labels_in_load(self, shape: Shape, staging: Shape) -> dict[Field, set[str]]:
        found = {}
        for field in shape.enums:
            column = staging.column(field.name)
            labels = f"unnest({column})" if field.type.is_array else column
            rows = self._session.fetch(f"SELECT DISTINCT {labels} FROM {staging.name}")
            found[field] = {label for (label,) in rows if label is not None}
        return found

    def replace(self, shape: Shape, staging: Shape, key: Sequence[str]) -> None:
        execute, names, extra = self._session.execute, shape.written, shape.extra
        columns = [shape.column(name) for name in names] or [_any_column(shape)]
        read = [f"s.{staging.column(name)}" for name in names] or ["NULL"]

        def insert(columns: list[str], read: list[str], rest: str = "") -> None:
            select = f"SELECT {', '.join(read)} FROM {staging.name} s {rest}"
            execute(f"INSERT INTO {shape.name} ({', '.join(columns)}) {select}")

        key = key or shape.table.identity or shape.table.primary_key
        if extra and not key and self._session.fetch(f"SELECT 1 FROM {shape.name} LIMIT 1"):
            warn(f"{shape.table} has no key, so its load cannot keep the values of {extra}")
        if not (key and extra):
            execute(f"DELETE FROM {shape.name}")
            return insert(columns, read)
        # The user's own columns keep their values, in each row whose key is still there.
        ours = [_identity(shape, name, f"t.{shape.column(name)}") for name in key]
        theirs = [_identity(staging, name, f"s.{staging.column(name)}") for name in key]
        same = " AND ".join(map(" = ".join, zip(ours, theirs, strict=True)))
        kept = ", ".join(map(quote, [*key, *extra]))
        execute(
            f"CREATE TEMP TABLE {_KEPT} AS SELECT DISTINCT ON ({', '.join(ours)}) {kept} "
            f"FROM {shape.name} t"
        )
        execute(f"DELETE FROM {shape.name}")
        own = [quote(name) for name in extra]
        insert(columns + own, read + [f"t.{each}" for each in own], f"JOIN {_KEPT} t ON {same}")
        insert(columns, read, f"ANTI JOIN {_KEPT} t ON {same}")
        execute(f"DROP TABLE {_KEPT}")

    def compare(self, shape: Shape, staging: Shape, key: Sequence[str]) -> list[Mismatch]:
        def side(of: Shape, sign: int) -> str:
            keys = (values.printed(of.column(n), without_enum(of.type_of(n))) for n in key)
            # Each value has its length in front, so that no two rows can give the same text.
            texts = (f"{of.column(n)}::{without_enum(of.type_of(n))}::VARCHAR" for n in names)
            row = ", ".join(f"strlen({text}), ':', {text}" for text in texts) or "''"
            listed = f"[{', '.join(f'encode({each})' for each in keys)}]::BLOB[]"
            return (
                f"SELECT {listed} AS key, hash({listed}) % 65536 AS bucket, {sign} AS side, "
                f"md5_number_lower(concat({row}))::HUGEINT AS digest FROM {of.name}"
            )

        names = shape.table.names
        both = f"{side(staging, 1)} UNION ALL {side(shape, -1)}"
        if not (buckets := [n for (n,) in self._session.fetch(_BUCKETS.format(both=both))]):
            return []
        found = self._session.fetch(_COMPARE.format(both=both), json.dumps(buckets))
        return [
            Mismatch(kind, count, [[None if v is None else v.decode() for v in k] for k in keys])
            for kind, count, keys in found
        ]


def labels_lacking(shape: Shape, changes: Changes) -> dict[Field, set[str]]:
    found = {}
    for field in shape.enums:
        rows = [*changes.inserted, *(row for _, row in changes.updated)]
        texts = {text for row in rows if (text := row.get(field.name)) is not None}
        is_array = field.type.is_array
        found[field] = (
            {item for t in texts for item in values.array_items(t)} if is_array else texts
        )
    return not_in_enums(shape, found)


def not_in_enums(shape: Shape, used: dict[Field, set[str]]) -> dict[Field, set[str]]:
    lacking = {f: labels - {*labels_of(shape.type_of(f.name))} for f, labels in used.items()}
    return {field: labels for field, labels in lacking.items() if labels}


def _expect(shape: Shape, wanted: int, found: int) -> None:
    if found != wanted and not shape.table.is_staging:
        raise Drift(shape.table, f"of {wanted} rows to update or delete, it has {found}")


def _tuples(names: Sequence[str], rows: list[Row]) -> list[Key]:
    return list(map(values_getter(tuple(names)), rows))


def _identity(shape: Shape, name: str, value: str) -> str:
    type_ = without_enum(shape.type_of(name))
    return values.identity(f"{value}::{type_}", type_)


def _same_key(shape: Shape, key: Sequence[str]) -> str:
    """Join the table, as t, to incoming rows that start with its key, as s."""
    terms = []
    for at, name in enumerate(key):
        ours, theirs = f"t.{shape.column(name)}", f"s.v{at}"
        terms.append(f"{_identity(shape, name, ours)} = {_identity(shape, name, theirs)}")
        if shape.type_of(name) == TEXT:  # This lets DuckDB pass over blocks that have no such key.
            terms.append(f"{ours} = {theirs}")
    return " AND ".join(terms)


def _stored_columns(shape: Shape) -> list[str]:
    return [quote(name) for name in shape.types if name not in shape.generated]


def _any_column(shape: Shape) -> str:
    """An INSERT needs a column, even if the source sends none."""
    return PLACEHOLDER if PLACEHOLDER in shape.types else _stored_columns(shape)[0]
