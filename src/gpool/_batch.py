"""Statements to be sent together."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Self

if TYPE_CHECKING:
    from ._interfaces import Query


class Batch:
    """A list of statements for `send_batch`. Sending leaves it as it is."""

    def __init__(self) -> None:
        self._statements: list[tuple[Query, tuple[object, ...]]] = []

    def queue(self, sql: "Query", *args: object) -> Self:
        """Add a statement, and return this batch."""
        self._statements.append((sql, args))
        return self

    def __len__(self) -> int:
        return len(self._statements)

    def __iter__(self) -> "Iterator[tuple[Query, tuple[object, ...]]]":
        """Yield each statement with its arguments."""
        return iter(self._statements)
