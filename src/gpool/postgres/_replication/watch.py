"""The task that looks at the publication now and then, while a stream is open.

The server sends nothing when a table leaves a publication, so the only way to notice is to ask.
"""

from contextlib import suppress

import trio

from ..._util.observers import Observers
from ...cdc import PublicationWarning
from .._source.options import Config
from .publisher import Publisher

# All in seconds.
_SHORTEST_PERIOD, _LONGEST_PERIOD, _TIMEOUT = 0.5, 10.0, 60.0
# With thousands of tables a look takes a while, so the watch rests this many times as long.
_REST = 10


class Watch:
    def __init__(self, config: Config, publisher: Publisher, observers: Observers) -> None:
        self._period = min(max(config.standby_interval, _SHORTEST_PERIOD), _LONGEST_PERIOD)
        self._publisher = publisher
        self._observers = observers
        self._woken = trio.Event()

    def wake(self) -> None:
        """Ask for a look soon, because a table has changed."""
        self._woken.set()

    async def run(self) -> None:
        """Return only if schema tracking has stopped working."""
        while True:
            with trio.move_on_after(self._period):
                await self._woken.wait()
            self._woken, started = trio.Event(), trio.current_time()
            if not self._publisher.needs_watching:
                continue
            # The server may be away, or the user's hook may fail. The next look will do.
            with trio.move_on_after(_TIMEOUT), suppress(Exception):
                messages, is_tracking = await self._publisher.check()
                if not is_tracking:
                    return
                for message in messages:
                    self._observers.warn(PublicationWarning(message))
            await trio.sleep(min((trio.current_time() - started) * _REST, _LONGEST_PERIOD))
