"""The task that looks at the publication now and then, while a stream is open.

The server sends nothing when a table leaves a publication, or when DDL fires no trigger. So the
only way to notice is to ask.
"""

from contextlib import nullcontext, suppress

import trio

from ..._util.observers import Observers
from ...cdc import PositionLostError, PublicationWarning, ServerConfigError
from .._source.connection import NotPrimaryError, ordinary_link
from .._source.options import Config
from .._source.outage import Outage
from .._tracking.generated import unsent_columns
from .._tracking.tracking import Tracking
from .._wire.link import Link
from .publisher import Publisher

# All in seconds.
_SHORTEST_PERIOD, _LONGEST_PERIOD, _TIMEOUT = 0.5, 10.0, 60.0
# With thousands of tables a look takes a while, so the watch rests this many times as long.
_REST = 10


class Watch:
    def __init__(
        self,
        config: Config,
        publisher: Publisher,
        observers: Observers,
        *,
        warn_of_generated: bool = True,
    ) -> None:
        self._period = min(max(config.standby_interval, _SHORTEST_PERIOD), _LONGEST_PERIOD)
        self._config = config
        self._publisher = publisher
        self._observers = observers
        self._warn_of_generated = warn_of_generated and config.schema_changes
        self._unsent: set[str] = set()
        self._woken = trio.Event()
        self._next_comparison = 0.0
        self._without_primary = Outage(config.reconnect_timeout)

    def wake(self) -> None:
        """Ask for a look soon, because a table has changed."""
        self._woken.set()

    async def run(self, tracking: Tracking) -> Exception:
        """Return only if schema tracking has stopped working, with the error that says so."""
        if self._config.schema_changes:
            self.wake()  # Tables may have changed unseen while no stream was open.
        while True:
            with trio.move_on_after(self._period):
                await self._woken.wait()
            was_woken = self._woken.is_set()
            self._woken, started = trio.Event(), trio.current_time()
            if not self._publisher.needs_watching:
                continue
            # The server may be away, or the user's hook may fail. The next look will do.
            with trio.move_on_after(_TIMEOUT), suppress(Exception):
                async with ordinary_link(self._config.control) as link:
                    if error := await self._check_tracking(link, tracking, was_woken=was_woken):
                        return error
                    for message in await self._publisher.check(link):
                        self._observers.warn(PublicationWarning(message))
                    if was_woken:
                        await self.look_for_generated_columns(link)
            await trio.sleep(min((trio.current_time() - started) * _REST, _LONGEST_PERIOD))

    async def _check_tracking(
        self, link: Link, tracking: Tracking, *, was_woken: bool
    ) -> Exception | None:
        if not self._config.schema_changes:
            return None
        started = trio.current_time()
        compare = was_woken or started >= self._next_comparison
        try:
            await tracking.check(link, compare=compare)
        except NotPrimaryError as error:
            return None if await self._without_primary.wait_to_retry() else error  # noqa: ASYNC120
        except (ServerConfigError, PositionLostError) as error:
            return error
        if compare:
            self._without_primary.end()
            # This describes every table, so it takes at most a small share of the time.
            now = trio.current_time()
            self._next_comparison = now + (now - started) * 2 * _REST
        return None

    async def look_for_generated_columns(self, link: Link | None = None) -> None:
        """Warn once of each table that has some which are not sent."""
        if not self._warn_of_generated:
            return
        # A migration's lock can hold this up, and then a later look gives the warning.
        with trio.move_on_after(1), suppress(Exception):
            async with nullcontext(link) if link else ordinary_link(self._config.control) as link:
                found = await unsent_columns(link, self._config.publication)
            for message in sorted(set(found) - self._unsent):
                self._observers.warn(PublicationWarning(message))
            self._unsent = set(found)
