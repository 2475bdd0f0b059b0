"""The methods that a relay's handle and a mirror's have in common."""

from ..cdc._interfaces import Table
from .follower import Follower


class Handle:
    def __init__(self, follower: Follower) -> None:
        self._follower = follower

    async def caught_up(self) -> None:
        """Wait until all that the source has committed by now is stored, with every due load.

        It waits through outages, and raises `SubscriberClosedError` if the run stops first.
        """
        await self._follower.caught_up()

    def reload(self, *tables: Table) -> None:
        """Load these tables again. `caught_up` then waits for their loads too."""
        self._follower.reload(tables)
