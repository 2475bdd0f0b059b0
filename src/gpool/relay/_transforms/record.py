"""What a transform is given."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self


@dataclasses.dataclass(slots=True)
class Record:
    """A record on its way to the broker. A transform may change it in place, or make another."""

    topic: str
    key: Any
    """Data that JSON can hold, or `None` for no key."""
    value: Any
    """Data that JSON can hold, or `None` for a tombstone."""
    headers: dict[str, str] = dataclasses.field(default_factory=dict)
    _: dataclasses.KW_ONLY
    op: str = ""
    """The `op` that the record had before any transform. For a tombstone it is `"d"`."""
    schema: str = ""
    table: str = ""
    """With `schema`, the table that the record came from. Both are empty for a message."""

    def replace(self, **changes: Any) -> Self:
        """Return a record with these fields changed."""
        return dataclasses.replace(self, **changes)


Transform = Callable[[Record], Record | None]


class NeedsTheSource:
    """A transform that `run` must know by its class, since it has to look its table up."""

    def __call__(self, record: Record) -> Record | None:
        raise TypeError(
            f"put {self!r} in `transforms` itself. It cannot be called by another transform"
        )
