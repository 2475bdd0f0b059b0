"""Checkpoints: positions that also say which log they are a place in.

A position alone can be mistaken for a place in another server's log, or in a log that went
another way after a failover. A checkpoint adds the position's *history*: whatever its vendor
needs to notice that. Users store it as text, so this format must stay readable for ever:

    gpool1:VENDOR:POSITION:HISTORY:CHECKSUM

`1` is the version, and the checksum is the CRC-32 of all that comes before its colon.
"""

import re
import zlib
from typing import NamedTuple, Protocol

from .._api.errors import InvalidConfigError
from ._position import At, Position, position_text

_VERSION = re.compile(r"gpool([0-9]{1,4}):")
_FORMAT = re.compile(r"(gpool1:([a-z0-9]*):(.{26}):([\w.-]*)):([0-9a-f]{8})", re.ASCII)


class Checkpoint(NamedTuple):
    at: At
    vendor: str = ""
    """Empty for an event that no stream delivered, which has no history."""
    history: str = ""

    def __str__(self) -> str:
        body = f"gpool1:{self.vendor}:{position_text(*self.at)}:{self.history}"
        return f"{body}:{zlib.crc32(body.encode()):08x}"

    @classmethod
    def parse(cls, text: str) -> "Checkpoint":
        text = text.strip()  # A `char(200)` column pads it, and a file may end with a newline.
        found = _FORMAT.fullmatch(text) if text.isascii() else None
        if found and zlib.crc32(found[1].encode()) == int(found[5], 16):
            position = Position.parse(found[3])
            return cls((int(position.lsn), position.index), found[2], found[4])
        if (version := _VERSION.match(text)) and version[1] != "1":
            problem = "it is damaged, or was written by a later version of gpool"
        else:
            problem = "it is damaged or cut short. Store all of it: up to 200 ASCII characters"
        raise InvalidConfigError(f"cannot read {text!r:.220} as a checkpoint: {problem}")


class Hold(NamedTuple):
    """Says that the stream owes its consumer a load, so the slot must not pass `lsn`."""

    lsn: int = 0
    tables: tuple[int, ...] = ()
    """The vendor's numbers for the tables that were asked for, and are partly loaded."""


NO_HOLD = Hold()


class History(Protocol):
    """What a vendor knows about the log that a stream is reading."""

    def checkpoint(self, at: At, hold: Hold, /) -> Checkpoint:
        """Describe `at`, and what the consumer is owed there."""


class Stamp(NamedTuple):
    """What a stream puts on its events. Many share one, so a checkpoint is free until read."""

    stream: object
    history: History | None = None
    hold: Hold = NO_HOLD

    def checkpoint(self, at: At) -> str:
        return str(self.history.checkpoint(at, self.hold) if self.history else Checkpoint(at))
