"""What the relay needs of a broker, and what the two sinks share."""

import logging
from collections.abc import Sequence
from typing import NamedTuple, Protocol, runtime_checkable

import trio

from .._util.backoff import Backoff
from ..cdc import PositionLostError
from ._errors import FencedError, RecordTooLargeError

Headers = tuple[tuple[str, bytes], ...]

_log = logging.getLogger("gpool.relay")


class SinkRecord(NamedTuple):
    """A record as a sink is to store it. Read its fields by name, since more may be added."""

    topic: str
    key: bytes | None
    """JSON. Records with the same topic and key must stay in order, also if it is `None`."""
    value: bytes | None
    """JSON, or `None` for a tombstone."""
    about: str
    """The table that it came from, for error messages."""
    headers: Headers = ()
    """Pairs of a name and a line of text in UTF-8."""
    everywhere: bool = False
    """Whether it concerns every row, and so must go to every partition of its topic."""


@runtime_checkable
class Sink(Protocol):
    """Stores records together with the relay's *progress*, a line of ASCII that it never reads.

    Each call should wait for as long as the broker is away, since any error stops the relay.
    After one has raised or been cancelled, only `start` and `check_fence` may follow.
    """

    async def start(self, topic_prefix: str) -> str | None:
        """Fence every earlier writer, and return the progress that they stored, if any.

        A writer that is fenced can store nothing more: its `write` raises `FencedError`.
        """

    async def write(self, records: Sequence[tuple[SinkRecord, str]], progress: str) -> None:
        """Store each record once, in order, and then `progress`. There may be no records.

        Each record comes with the progress that holds just after it. Whenever the process dies,
        what is stored must be some first records and the progress that goes with the last of
        them. A sink that stores all or nothing needs only the final `progress`.
        """

    async def check_fence(self) -> None:
        """Raise `FencedError` if another writer has started."""


class Retry(Exception):
    """The broker is away, or has not answered. What was sent may or may not be stored."""


class Outage:
    """Paces the attempts at one call, and logs a wait that is more than a moment."""

    def __init__(self, broker: str) -> None:
        self._broker = broker
        self._backoff = Backoff(0.005, 0.5)
        self._next_log: float | None = None

    async def wait(self, reason: Exception) -> None:
        now = trio.current_time()
        if self._next_log is None:
            self._next_log = now + 2
        elif now >= self._next_log:
            self._next_log = now + 60
            _log.warning("the relay is waiting for %s: %s", self._broker, reason)
        await self._backoff.sleep()


def fenced(where: str) -> FencedError:
    return FencedError(
        f"another relay has taken over {where}, and goes on from where this one was. "
        "Run one at a time, or give each its own slot and topic_prefix"
    )


def lost(what: str) -> PositionLostError:
    return PositionLostError(
        f"{what}, so consumers may lack changes that the slot no longer has. "
        "Drop the slot, and run the relay again to load every table anew"
    )


def too_large(record: SinkRecord, limit: str) -> RecordTooLargeError:
    key = "no key" if record.key is None else f"key {record.key[:200].decode(errors='replace')}"
    size = len(record.value or b"") + len(record.key or b"")
    return RecordTooLargeError(
        f"the record for {record.about} with {key} has {size:,} bytes, and is too large for the "
        f"broker. Nothing was skipped. Raise {limit} and run the relay again. Or shorten the row "
        "or leave its column out of the publication, and then drop the slot to load anew"
    )
