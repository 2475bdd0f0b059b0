"""A cache of what has been worked out from a text, bounded by the length of those texts."""

from typing import TypeVar

T = TypeVar("T")

_CAPACITY = 2**20  # In characters.
_OVERHEAD = 256  # About what an entry costs, however short its text is.


class Memo(dict[str, T]):
    """Read it as a dict, and add to it with `keep`.

    A full one starts again from nothing. That keeps a hit down to one look-up, and needs no lock
    if several threads share it.
    """

    __slots__ = ("_size",)

    def __init__(self) -> None:
        self._size = 0

    def keep(self, text: str, value: T) -> T:
        """Return `value`. It is not kept if `text` is so long that it would crowd others out."""
        if (size := len(text) + _OVERHEAD) <= _CAPACITY // 4:
            self._size += size
            if self._size > _CAPACITY:
                self.clear()
                self._size = size
            self[text] = value
        return value
