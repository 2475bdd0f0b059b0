"""The handle of a running relay."""

from dataclasses import dataclass

import trio

from .._following import Follower, Handle
from ..cdc import StreamStatistics
from ._writer import Writer


@dataclass(frozen=True, slots=True, kw_only=True)
class RelayStatistics:
    """A relay at one moment. Its counts start with each run."""

    standing_by: bool
    """Whether it is waiting for another relay to let go of the slot."""
    stored_records: int
    dropped_records: int
    """How many records the transforms have dropped."""
    lag: float
    """Seconds since the oldest change that is read and not stored was committed, or 0."""
    broker_wait: float
    """Seconds for which the present write has been waiting for the broker, or 0."""
    stream: StreamStatistics | None
    """The change stream's own, which describe loads too. `None` while no stream is open."""


class Relay(Handle):
    """What `await nursery.start(...)` returns for `gpool.relay.run`."""

    def __init__(self, follower: Follower, writer: Writer, has_turn: trio.Event) -> None:
        super().__init__(follower)
        self._writer = writer
        self._has_turn = has_turn

    def statistics(self) -> RelayStatistics:
        """Return counters, without I/O."""
        stream = self._follower.statistics()
        return RelayStatistics(
            standing_by=not self._has_turn.is_set(),
            stored_records=self._writer.stored_records,
            dropped_records=self._writer.dropped_records,
            lag=stream.lag if stream else 0.0,
            broker_wait=self._writer.broker_wait,
            stream=stream,
        )
