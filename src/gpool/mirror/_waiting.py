"""Waiting out an outage of the source or the target."""

from collections.abc import Awaitable, Callable
from typing import TypeVar

import trio
from psycopg.errors import ReadOnlySqlTransaction

from .. import CommitUnknownError
from .._util.backoff import Backoff
from ..cdc import SlotInUseError
from ..postgres._source.connection import is_transient
from ._errors import Conflict

T = TypeVar("T")

# A run that was cut off can keep the slot for a while, and a failover leaves a read-only server.
_PASSING = (CommitUnknownError, Conflict, SlotInUseError, ReadOnlySqlTransaction)
_LONGEST_PAUSE = 5.0


def is_passing(error: Exception) -> bool:
    return is_transient(error) or isinstance(error, _PASSING)


async def waiting_out_outages(
    attempt: Callable[[], Awaitable[T]], on_outage: Callable[[Exception], None] | None = None
) -> T:
    """Return `attempt()`, trying again for as long as it fails in a way that time may mend."""
    backoff = Backoff(0.05, _LONGEST_PAUSE)
    while True:
        began = trio.current_time()
        try:
            return await attempt()
        except Exception as error:
            if not is_passing(error):
                raise
            if on_outage is not None:
                on_outage(error)
        if trio.current_time() - began > _LONGEST_PAUSE:  # It worked for a while.
            backoff.reset()
        await backoff.sleep()
