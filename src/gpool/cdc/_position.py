"""Places in a change stream."""

import re
from dataclasses import dataclass

from .._api.errors import InvalidConfigError

# A position as a plain (lsn, index), which is what the hot paths pass around.
At = tuple[int, int]
NOWHERE: At = (0, 0)

_HEX = "([0-9A-Fa-f]{1,8})"
_LSN = re.compile(f"{_HEX}/{_HEX}")
# Full width only: a position cut short by a narrow column must not read as an earlier one.
_POSITION = re.compile("([0-9A-Fa-f]{8}/[0-9A-Fa-f]{8}):([0-9A-Fa-f]{8})")


class LSN(int):
    """A place in the write-ahead log: an int that prints, and reads, as ``0/16B3748``."""

    __slots__ = ()

    def __new__(cls, value: int | str = 0) -> "LSN":
        if isinstance(value, str) and (found := _LSN.fullmatch(value.strip())):
            value = int(found[1], 16) << 32 | int(found[2], 16)
        if isinstance(value, bool) or not isinstance(value, int) or not 0 <= value < 2**64:
            raise InvalidConfigError(
                f"an LSN is an unsigned 64-bit int or text such as '0/16B3748', not {value!r:.80}"
            )
        return super().__new__(cls, value)

    def __str__(self) -> str:
        return f"{self >> 32:X}/{self & 0xFFFF_FFFF:X}"

    def __repr__(self) -> str:
        return f"LSN('{self}')"


@dataclass(frozen=True, order=True, slots=True, init=False)
class Position:
    """Resume at `lsn`, and drop the first `index` events of the transaction that commits there.

    Store it as `str(position)`, which sorts as positions do and whose format never changes.
    """

    lsn: LSN
    index: int

    def __init__(self, lsn: int | str, index: int = 0) -> None:
        if isinstance(index, bool) or not isinstance(index, int) or not 0 <= index < 2**32:
            raise InvalidConfigError(f"index must be an unsigned 32-bit int, not {index!r:.80}")
        object.__setattr__(self, "lsn", LSN(lsn))
        object.__setattr__(self, "index", index)

    @classmethod
    def parse(cls, text: str) -> "Position":
        """Read what `str(position)` wrote."""
        if not isinstance(text, str) or not (found := _POSITION.fullmatch(text.strip())):
            raise InvalidConfigError(
                f"cannot read {text!r:.80} as a position: `str(event.position)` looks like "
                "'00000000/016B3748:00000003'. For a bare LSN, write Position(lsn)"
            )
        return cls(found[1], int(found[2], 16))

    def __str__(self) -> str:
        return position_text(self.lsn, self.index)


def position_text(lsn: int, index: int) -> str:
    return f"{lsn >> 32:08X}/{lsn & 0xFFFF_FFFF:08X}:{index:08X}"
