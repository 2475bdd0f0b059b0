"""Deciding whether a stream that has lost its link tries again, and reporting when it is back."""

import trio

from ..._api.instrument import StreamReconnected
from ...cdc import SlotInUseError
from .._source.connection import NotPrimaryError, is_transient
from .._wire.connect import ConnectError
from .parts import Parts


class Reconnector:
    def __init__(self, parts: Parts) -> None:
        self.started = trio.Event()
        """Set once the consumer may begin to loop, or the stream has ended before that."""
        self.reconnects = 0
        self._parts = parts
        self._has_connected = False
        self._lost_link: tuple[Exception, float] | None = None  # Why and when, until replaced.

    def server_answered(self) -> None:
        self._has_connected = True

    def link_works(self) -> None:
        """Note that a link is delivering events."""
        if not self.started.is_set():
            self._parts.outage.end()  # The wait for a slot that was in use is over.
        self.started.set()
        if self._lost_link is not None:
            (error, when), self._lost_link = self._lost_link, None
            self.reconnects += 1
            record = StreamReconnected(
                slot_name=self._parts.config.slot, error=error, duration=trio.current_time() - when
            )
            self._parts.observers.tell("stream_reconnected", record)

    async def link_failed(self, error: Exception) -> None:
        """Return when it is time for the next attempt, or raise if there is to be none."""
        if not self._may_pass(error):
            raise error
        if self.started.is_set() and self._lost_link is None:
            self._lost_link = error, trio.current_time()
        if await self._parts.outage.wait_to_retry():
            return
        if isinstance(error, SlotInUseError | NotPrimaryError):
            raise error
        raise ConnectError(
            "the stream could not go on within reconnect_timeout "
            f"({self._parts.config.reconnect_timeout:g} s): {error}"
        ) from error

    def _may_pass(self, error: Exception) -> bool:
        if isinstance(error, NotPrimaryError):
            return self.started.is_set()
        # A first connection that fails is more likely a mistake than an outage.
        return self._has_connected and (is_transient(error) or isinstance(error, SlotInUseError))
