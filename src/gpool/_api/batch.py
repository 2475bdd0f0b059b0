"""Statements to be sent together."""

from collections.abc import Iterator, Mapping
from typing import Any, Self


class Batch:
    """A list of statements for `send_batch`. Sending leaves it as it is."""

    def __init__(self) -> None:
        self._statements: list[tuple[Any, Any]] = []

    def queue(self, sql: object, *args: object, params: Mapping[str, object] | None = None) -> Self:
        """Add a statement, with arguments by position or by name, and return this batch."""
        if args and params is not None:
            raise TypeError("pass arguments by position or as params, not both")
        self._statements.append((sql, args if params is None else dict(params)))
        return self

    def __len__(self) -> int:
        return len(self._statements)

    def __iter__(self) -> Iterator[tuple[Any, Any]]:
        """Yield each statement with its arguments: a tuple, or a dict if it was given `params`."""
        return iter(self._statements)
