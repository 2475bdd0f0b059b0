"""What statements return, and how a row becomes the type that the caller asked for."""

import inspect
from collections.abc import Callable, KeysView, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from operator import itemgetter
from typing import Any, ClassVar, SupportsIndex, get_origin

from .fields import match_columns

RowMaker = Callable[[Sequence[Any]], Any]


class Row(tuple[Any, ...]):
    """A tuple that also answers `row["name"]`, `row.keys()` and `dict(row)`.

    Of columns that share a name, the name finds the last.
    """

    __slots__ = ()
    # Each set of columns has a subclass, so a row is no larger than a tuple.
    _names: ClassVar[tuple[str, ...]] = ()
    _positions: ClassVar[dict[str, int]] = {}

    def __getitem__(self, key: str | SupportsIndex | slice) -> Any:
        if isinstance(key, str):
            try:
                key = self._positions[key]
            except KeyError:
                raise KeyError(f"no column {key!r} among {', '.join(self._names)}") from None
        return tuple.__getitem__(self, key)

    @staticmethod
    def maker(names: Sequence[str]) -> Callable[[Sequence[Any]], "Row"]:
        """Return a function that makes rows with these columns, for vendors and test doubles."""
        return row_maker(Row, tuple(names))

    def keys(self) -> KeysView[str]:
        """Return the column names."""
        return self._positions.keys()

    def __repr__(self) -> str:
        pairs = (f"{name}={value!r}" for name, value in zip(self._names, self, strict=False))
        return f"Row({', '.join(pairs)})"

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore_row, (self._names, tuple(self))


def _restore_row(names: tuple[str, ...], values: tuple[Any, ...]) -> Any:
    """Stored pickles refer to this function, so its name and module must not change."""
    return row_maker(Row, names)(values)


@dataclass(frozen=True, slots=True)
class Result:
    """The outcome of a statement."""

    rowcount: int
    """Rows changed or returned; 0 for a statement that has no count."""
    status: str
    """The command tag, such as `"UPDATE 3"`."""
    rows: list[Row]
    """The rows that it returned, if any."""
    columns: tuple[str, ...] = field(default=(), compare=False)
    """The names of its columns, even if it returned no rows."""

    def __setstate__(self, state: Sequence[Any]) -> None:
        self.__init__(*state)  # type: ignore[misc]  # A stored pickle may have no `columns`.


def check_into(into: object) -> None:
    if not isinstance(get_origin(into) or into, type):
        raise TypeError(f"into must be Row, tuple, dict or a class, not {into!r}")


@lru_cache(maxsize=1024)
def row_maker(into: Any, names: tuple[str, ...]) -> RowMaker:
    """Return the function that turns a tuple of values with these names into an `into`."""
    into = get_origin(into) or into
    if into is Row:
        positions = {name: position for position, name in enumerate(names)}
        return type("Row", (Row,), {"__slots__": (), "_names": names, "_positions": positions})
    if into is tuple:
        return tuple
    if issubclass(into, dict):
        return lambda values: into(zip(names, values, strict=True))
    return _by_name(into, names)


def _by_name(cls: type, names: tuple[str, ...]) -> RowMaker:
    picks = match_columns(cls, names)
    parameters = inspect.signature(cls).parameters.values()
    leading = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD][: len(picks)]
    if len(picks) > 1 and set(leading) == set(picks):  # Passing by position is twice as fast.
        pick = itemgetter(*(picks[name] for name in leading))
        return lambda values: cls(*pick(values))
    return lambda values: cls(**{name: values[at] for name, at in picks.items()})
