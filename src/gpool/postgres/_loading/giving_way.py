"""Keeping a load from stalling the application.

A load holds a weak lock on its tables for as long as its consumer takes. That lets reads and
writes through, but not an `ALTER TABLE`, and once one of those is waiting every other query waits
behind it. So a second connection looks out for a waiting session, and the load starts over.
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import trio

from ..._util.nursery import open_background
from .._catalog.queries import query
from .._source.connection import ReplicationConnection, ordinary_link
from .._source.options import Config
from .._wire.link import Link
from .snapshot import StartOver

_PERIOD = 0.1
_IS_IN_THE_WAY = """
SELECT 1 FROM pg_locks
WHERE NOT granted AND locktype = 'relation' AND {}::int = ANY (pg_blocking_pids(pid))
"""


@asynccontextmanager
async def giving_way(loader: ReplicationConnection, config: Config) -> AsyncIterator[None]:
    """With `schema_changes`, raise `StartOver` from the block if a session waits for `loader`."""
    if not config.schema_changes:
        yield
        return
    reason: Exception = StartOver()

    async def look_out(link: Link) -> None:
        nonlocal reason
        try:
            while True:
                await trio.sleep(_PERIOD)
                with loader.expecting_answers():
                    if await query(link, _IS_IN_THE_WAY, str(loader.link.backend_pid)):
                        break
        except Exception as error:  # A load that nobody watches must not go on either.
            reason = error
        load.cancel()

    async with ordinary_link(loader.connector) as link, open_background() as background:
        with trio.CancelScope() as load:  # noqa: ASYNC100 - the block has the checkpoints
            background.start_soon(look_out, link)
            yield
            return
    raise reason
