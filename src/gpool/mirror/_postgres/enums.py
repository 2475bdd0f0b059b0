"""Creates the source's enums in the target, and keeps their labels in step.

The stream says nothing of labels, so they are read from the source's catalog. A label cannot be
used in the transaction that adds it, so each change here commits at once, on another connection.

Adding a label early does no harm. Renaming one early would, since changes with the old name may
still be on their way. So a label is renamed only once the stream is known to have passed its
renaming: when a row has the new name, or the mirror has caught up since seeing it.
"""

import json
import re
from collections.abc import Awaitable, Callable, Collection, Iterable

import trio

from ...postgres import Transaction
from ...postgres._catalog.queries import quote_stored as quote
from .._records import VERSION, parse
from .._source import Source
from .._table import ValueType
from .._tables import warn
from .session import READ_RECORDS, STORE, Session, literal

_SOURCE_LABELS = """
SELECT enumtypid::int8, oid::text, enumlabel::text FROM pg_catalog.pg_enum
WHERE enumtypid = ANY ($1::oid[]) ORDER BY enumsortorder
"""
_TARGET_LABELS = """
SELECT ARRAY(SELECT enumlabel::text FROM pg_enum WHERE enumtypid = y.oid ORDER BY enumsortorder)
FROM pg_type y WHERE y.oid = to_regtype($1) AND typtype = 'e'
"""
_ITEM = re.compile(r'"((?:[^"\\]|\\.)*)"|([^{},"]+)', re.DOTALL)
_BOUNDS = re.compile(r"^(\[-?\d+:-?\d+\])+=")

# The source's OID of an enum, and the quoted name of the target's.
Pair = tuple[int, str]
# The labels of one of the source's enums, in order, each under its OID.
Labels = dict[str, str]


class Enums:
    def __init__(self, session: Session, source: Source, mirror: str) -> None:
        self._session = session
        self._source = source
        self._prefix = f"labels {json.dumps(mirror)} "
        self._known: dict[Pair, Labels] = {}  # What each label is called in the target.
        self._lock = trio.Lock()

    async def load(self) -> None:
        for _, text in await self._session.pool.fetch(READ_RECORDS, self._prefix):
            record = parse(text)
            self._known[record["oid"], record["type"]] = record["labels"]

    async def create(self, source_type: ValueType) -> str | None:
        """Return the name of the target's enum for this one, or `None` if its name is taken."""
        schema = self._source.target_schema(source_type.schema)
        name = f"{quote(schema)}.{quote(source_type.name)}"
        await self._session.ensure_schema(schema)
        async with self._session.aside() as tx:
            if await tx.fetchval("SELECT to_regtype($1) IS NULL", name):
                await tx.execute(f"CREATE TYPE {name} AS ENUM ()")
                self._known.pop((source_type.oid, name), None)
            elif not await tx.fetch(_TARGET_LABELS, name):
                return None
        await self._sync([(source_type.oid, name)], (), always=True)
        await self._session.hear_of_ddl()
        return name

    async def track(self, source_type: ValueType, target_type: ValueType) -> None:
        """Follow the labels of an enum that an adopted table uses."""
        if (pair := _pair(source_type, target_type)) not in self._known:
            await self._sync([pair], (), always=True)

    async def add(
        self, source_type: ValueType, target_type: ValueType, values: Iterable[str | None]
    ) -> None:
        """Make sure that the target's type takes these values, which may be arrays."""
        texts = {value for value in values if value is not None}
        needed = {*_items(texts)} if target_type.is_array else texts
        await self._sync([_pair(source_type, target_type)], needed)
        await self._session.hear_of_ddl()

    async def refresh(self, caught_up: Callable[[], Awaitable[None]]) -> None:
        if renamed := await self._sync(list(self._known), ()):
            await caught_up()
            for pair, labels in renamed.items():
                await self._sync([pair], (), passed=labels)

    async def _sync(
        self,
        pairs: list[Pair],
        needed: Collection[str],
        passed: Collection[str] = (),
        always: bool = False,
    ) -> dict[Pair, list[str]]:
        """Add the labels that are missing, and return the new names of those yet to be renamed."""
        waiting: dict[Pair, list[str]] = {}
        async with self._lock:
            oids = [oid for oid, _ in pairs]
            rows = await self._source.fetch(_SOURCE_LABELS, oids) if oids else []
            for pair in pairs:
                labels = {oid: label for enum, oid, label in rows if enum == pair[0]}
                if needed or always or (labels and labels != self._known.get(pair)):
                    async with self._session.aside() as tx:
                        known = await self._alter(tx, pair, labels, needed, passed)
                    self._known[pair] = known
                    if names := [new for oid, new in labels.items() if known.get(oid, new) != new]:
                        waiting[pair] = names
        return waiting

    async def _alter(
        self,
        tx: Transaction,
        pair: Pair,
        labels: Labels,
        needed: Collection[str],
        passed: Collection[str],
    ) -> Labels:
        name, known = pair[1], dict(self._known.get(pair, {}))
        if (present := await tx.fetchrow(_TARGET_LABELS, name)) is None:
            return labels  # It has been dropped, so no table uses it.
        have: list[str] = present[0]
        shared = [label for label in labels.values() if label in have]
        if shared != [label for label in have if label in shared]:
            warn(f"the target's enum {name} has its labels in another order than the source's")
        place = f"BEFORE {literal(have[0])}" if have else ""
        for oid, label in labels.items():
            old = known.get(oid, label)
            if label in have:
                pass
            elif old not in have or old in labels.values():
                await tx.execute(f"ALTER TYPE {name} ADD VALUE {literal(label)} {place}")
                have.append(label)
            elif label in needed or label in passed:
                await tx.execute(
                    f"ALTER TYPE {name} RENAME VALUE {literal(old)} TO {literal(label)}"
                )
                have[have.index(old)] = label
            else:
                label = old
            known[oid], place = label, f"AFTER {literal(label)}"
        # The source has renamed or dropped these since. The rows that have them will go too.
        for label in sorted(set(needed).difference(have)):
            await tx.execute(f"ALTER TYPE {name} ADD VALUE {literal(label)}")
        record = {"version": VERSION, "oid": pair[0], "type": name, "labels": known}
        await tx.execute(STORE, [self._prefix + json.dumps(pair)], [json.dumps(record)])
        return known


def _pair(source_type: ValueType, target_type: ValueType) -> Pair:
    return source_type.oid, f"{quote(target_type.schema)}.{quote(target_type.name)}"


def _items(arrays: Iterable[str]) -> Iterable[str]:
    for array in arrays:
        for in_quotes, bare in _ITEM.findall(_BOUNDS.sub("", array)):
            if bare != "NULL":
                yield bare or re.sub(r"\\(.)", r"\1", in_quotes, flags=re.DOTALL)
