"""`cluster.replica()`, and the reading of its `after`."""

from __future__ import annotations

import inspect
import re
from contextlib import AbstractAsyncContextManager
from functools import lru_cache

from ..._api.errors import InvalidConfigError
from ...cdc import LSN, Position
from ...cdc._checkpoint import Checkpoint
from .._pool import Multiplexed, Transaction
from .._pool.pool import Lending
from .._session.begin import Isolation, Settings
from .router import Router
from .routes import ReadRoute

After = LSN | Position | int | str | None

_PLAIN_LSN = re.compile("([0-9A-F]{1,8})/([0-9A-F]{1,8})").fullmatch


class Replica(Lending):
    """A pool's calls, for reading. Each goes to a replica that is fresh enough, or falls back.

    A lease or a transaction stays on one server. Writes are refused wherever they land.
    """

    __slots__ = ("_multiplexed",)
    _runner: ReadRoute

    def __init__(self, route: ReadRoute) -> None:
        self._runner = route
        self._multiplexed: Multiplexed | None = None  # Most of these last for only one call.

    @property
    def multiplexed(self) -> Multiplexed:
        """The faster calls for short statements that stand alone, with the same freshness."""
        if self._multiplexed is None:
            route = self._runner
            self._multiplexed = Multiplexed(
                ReadRoute(route.router, route.target, route.streamed, route.fallback, True)
            )
        return self._multiplexed

    def after(self, after: After, /) -> Replica:
        """Return the same reads, but also as fresh as `after`, which is as in `Cluster.replica`."""
        if after is None:
            return self
        route = self._runner
        target, streamed = read_after(after, route.router)
        target, streamed = max(target, route.target), streamed or route.streamed
        return Replica(ReadRoute(route.router, target, streamed, route.fallback))

    def transaction(
        self,
        *,
        isolation: Isolation | None = None,
        read_only: bool | None = None,
        deferrable: bool | None = None,
        settings: Settings | None = None,
    ) -> AbstractAsyncContextManager[Transaction, None]:
        """Begin a read-only transaction, which stays on one server."""
        if read_only is False:
            raise InvalidConfigError("replica() only reads: use cluster.primary.transaction()")
        return super().transaction(
            isolation=isolation,
            read_only=True if read_only is None else read_only,
            deferrable=deferrable,
            settings=settings,
        )


def read_after(after: object, router: Router) -> tuple[int, bool]:
    """Return the position that a replica must have replayed, and whether a stream gave it."""
    if type(after) is LSN:
        return after, False
    if type(after) is str and len(after) < 18 and (target := _read_plain_lsn(after)):
        return target, False
    if isinstance(after, str) and after.lstrip().startswith("gpool"):
        checkpoint = Checkpoint.parse(after)
        _check_origin(checkpoint, router)
        after = Position(*checkpoint.at)
    try:
        if isinstance(after, str) and ":" in after:
            after = Position.parse(after)
        if isinstance(after, Position):
            # Inside a transaction the LSN is where its commit begins, so replay has to pass it.
            target = after.lsn + 1 if after.index else after.lsn
            return target, target > 0
        if isinstance(after, int | str):
            return LSN(after), False
    except InvalidConfigError:
        pass
    if inspect.iscoroutine(after):
        after.close()
        raise InvalidConfigError("after is a coroutine: write `await cluster.current_lsn()`")
    raise InvalidConfigError(
        "after must be what `await cluster.current_lsn()`, `event.checkpoint` or `event.position` "
        f"gives, or its text, such as '0/16B3748', not {after!r:.80}"
    )


def _check_origin(checkpoint: Checkpoint, router: Router) -> None:
    """A place in another cluster's log says nothing about what these replicas have."""
    identity = router.topology.identity
    if identity is None or not checkpoint.vendor:
        return
    system = checkpoint.history.partition(".")[0]  # The stored format has it first, in hex.
    # SQL shows the identifier as a signed number.
    if (checkpoint.vendor, system) != ("pg", f"{identity.system % 2**64:x}"):
        raise InvalidConfigError(
            f"after is a checkpoint from another cluster than {router.config.label}"
        )


@lru_cache(1024)
def _read_plain_lsn(text: str) -> int:
    """Return the LSN, or 0 if the text needs a closer look.

    Making an `LSN` of it would take as long as all the rest of the routing. The answer is kept
    because a cookie comes back with each of its user's requests.
    """
    found = _PLAIN_LSN(text)
    return int(found[1], 16) << 32 | int(found[2], 16) if found else 0
