"""What a mirror needs from the database that has the copy.

The mirror decides what is to be done, and remembers it. A target only turns each decision into its
own SQL. A load goes into a *staging table* in `OWN_SCHEMA`, which readers do not look at, and its
rows replace those of the copy once they are whole.

Rules for a writer:

- Everything between two calls of `commit` is one transaction, which the writer begins by itself.
  Readers see all of it or none, and a reader with an older snapshot goes on seeing the old rows.
- After any error the mirror calls `rollback`, or leaves the writer's block, which does the same.
- It raises `MirrorError`, with the remedy, for what a person must mend, and `Drift` for rows that
  are not as the source's were.
- Names and values from the source are quoted or bound. `Field.type_name` is never put into SQL.
"""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Collection, Mapping
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Literal, NamedTuple

from ..cdc import SchemaChange
from ._changes import Changes
from ._source import Source
from ._table import Table

SAMPLE_SIZE = 10


class Drift(Exception):
    """A table is missing, or lacks a row that the source had, or has one that it did not."""

    def __init__(self, table: Table, what: str) -> None:
        super().__init__(what)
        self.table = table


class Found(NamedTuple):
    """A table that is in the target."""

    has_rows: bool
    is_marked: bool
    """Whether its comment is `MARK`."""
    computed: Collection[str] = ()
    """Its generated columns."""


Kind = Literal["changed", "missing", "extra"]


@dataclass(frozen=True, slots=True, kw_only=True)
class Difference:
    """Rows of one table that differ in one way between the copy and its source."""

    schema: str
    table: str
    """With `schema`, the table's name at the source."""
    kind: Kind
    """`"changed"`, `"missing"` from the copy, or `"extra"` in it."""
    count: int
    keys: tuple[dict[str, str | None], ...]
    """The keys of up to ten of the rows, as text. In a table with no key, the whole rows."""


class Mismatch(NamedTuple):
    """A `Difference` as a writer finds it."""

    kind: Kind
    rows: int
    keys: list[list[str | None]]
    """Up to `SAMPLE_SIZE` of them."""


class Inheritance(NamedTuple):
    """A copy that another program has made, and that the mirror goes on with."""

    checkpoint: str | None
    tables: list[Table]


class Writer(ABC):
    """One run's session in a target."""

    # The mirror's records: text under text keys, shared by all the mirrors of a target.

    @abstractmethod
    async def records(self, prefix: str) -> dict[str, str]:
        """Return the records whose keys start with `prefix`."""

    @abstractmethod
    async def commit(self, records: Mapping[str, str | None]) -> None:
        """Store these records, remove those that are `None`, and commit durably."""

    @abstractmethod
    async def rollback(self) -> None:
        """Undo all since the last commit, and forget whatever was learnt from it."""

    # Tables.

    @abstractmethod
    async def find(self, table: Table) -> Found | None:
        """Look for a table of this name."""

    @abstractmethod
    async def create(self, table: Table) -> None:
        """Create the table, empty and with the comment `MARK`, and its schema if need be."""

    @abstractmethod
    async def check(self, table: Table) -> None:
        """Raise `MirrorError` unless the table that is there holds every value of every field."""

    async def refit(self, table: Table) -> bool:  # noqa: ASYNC910
        """At the start of a run, alter a table to suit the target's options as they now are.

        Return whether it has changed, and so must be loaded again.
        """
        return False

    @abstractmethod
    async def drop(self, table: Table) -> None:
        """Drop the table if it is there, but nothing of the user's that depends on it."""

    @abstractmethod
    async def alter(self, old: Table, new: Table, change: SchemaChange) -> bool:
        """Follow a migration: the name, then the columns, `change.fill` and the primary key.

        `change.previous` is the source's name, so use `old`. If the rows do not fit a new type or
        key, they are stale: delete them all. Return `False` if a load must follow.
        """

    # Rows.

    @abstractmethod
    async def clear(self, table: Table) -> None:
        """Delete every row."""

    @abstractmethod
    async def write(self, table: Table, changes: Changes) -> None:
        """Apply changes. A key that finds no row is `Drift`, except in a staging table."""

    # Loads. `key` is the load's, and is `()` for a load that no live change ever touches.

    @abstractmethod
    async def begin_load(self, table: Table, staging: Table) -> None:
        """Create `staging`, empty, with the types that `table` has and no constraint."""

    @abstractmethod
    async def load_rows(self, staging: Table, key: tuple[str, ...], text: bytes) -> None:
        """Add whole lines of COPY's text format, in UTF-8. Each replaces any row with its key."""

    @abstractmethod
    async def change_over(self, table: Table, staging: Table, key: tuple[str, ...]) -> None:
        """Replace the table's rows with those of `staging`. Its views and indexes stay."""

    @abstractmethod
    async def compare(self, table: Table, staging: Table, key: tuple[str, ...]) -> list[Mismatch]:
        """Say how the table differs from `staging`, in flat memory, with one entry for each kind.

        Here `key` may be a deferrable key, or all columns. Rows are counted, so twins matter.
        """

    # These are called by the handle's tasks, beside the others, and use no part of the transaction.

    async def copy_sequences(self, tables: list[Table]) -> None:  # noqa: B027
        """Advance the sequences that belong with these tables, in a target that has any."""

    async def refresh_types(self, caught_up: Callable[[], Awaitable[None]]) -> None:  # noqa: B027
        """Follow changes to the source's types of which the stream says nothing."""

    async def inherit(self, name: str) -> Inheritance | None:  # noqa: ASYNC910
        """In a target with no record of this mirror, take over a copy that is there already."""
        return None


class Target(ABC):
    """What `open_postgres` and `open_duckdb` yield. It can serve several runs at once."""

    @abstractmethod
    def writer(self, name: str, source: Source) -> AbstractAsyncContextManager[Writer]:
        """Wait until no other writer has this name, in any process, and yield a session.

        The records that it then reads include the last commit of a writer that was killed.
        """
