"""The clock behind `reconnect_timeout`.

An *outage* begins when a link is lost. A new link does not end it, because some failures come
back on every link: a row that is too large for memory, or a load that cannot get a connection.
It ends when the stream gets further than it has been before, or catches up with the server.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import trio

from ..._util.backoff import Backoff
from ...cdc._position import NOWHERE, At


class Outage:
    def __init__(self, timeout: float) -> None:
        self.ongoing = False
        self._timeout = timeout
        self._began = 0.0
        self._backoff = Backoff(0.05, 2)
        self._furthest = NOWHERE
        self._furthest_in_load = (0, 0)

    def end(self) -> None:
        self.ongoing = False

    def stream_reached(self, at: At) -> None:
        if at > self._furthest:
            self._furthest = at
            self.end()

    def load_broke(self, tables: int, rows: int) -> None:
        """Note how many tables a try had begun, and how many rows of the last it had read."""
        if (tables, rows) > self._furthest_in_load:
            self._furthest_in_load = tables, rows
            self.end()

    def load_completed(self) -> None:
        self._furthest_in_load = (0, 0)
        self.end()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Stop the clock while a working link waits for the consumer."""
        started = trio.current_time()
        yield
        self._began += trio.current_time() - started

    async def wait_to_retry(self) -> bool:
        """Note a failure and back off. Return False at once if the time is up."""
        if not self.ongoing:
            self.ongoing, self._began = True, trio.current_time()
            self._backoff.reset()
        lasted = trio.current_time() - self._began
        if lasted >= self._timeout:
            return False
        await trio.sleep(min(self._backoff.next_pause(), self._timeout - lasted))
        return True
