"""Watching a load by one snapshot from a second connection.

While the snapshot is being taken, the lookout notes what it is waiting for.

With `schema_changes` it also keeps the load from stalling the application. A load holds a weak
lock on its tables for as long as its consumer takes. That lets reads and writes through, but not
an `ALTER TABLE`, and once one of those is waiting every other query waits behind it. So if a
session is waiting for the load, the load starts over.

A process that is frozen cannot look out. So the lookout's session holds an advisory lock, and has
a timeout for being idle. A third session waits for that lock, and when it gets it, ends the load's.
"""

from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress

import trio

from ..._util.nursery import open_background
from .._catalog.queries import literal, query
from .._source.connection import ReplicationConnection
from .._wire.link import Link
from .progress import Progress, Wait
from .snapshot import StartOver

_PERIOD = 0.1
_LOOK = """
SELECT EXISTS (SELECT FROM pg_locks
    WHERE NOT granted AND locktype = 'relation' AND {0}::int = ANY (pg_blocking_pids(pid))),
  (SELECT locktype FROM pg_locks WHERE pid = {0}::int AND NOT granted LIMIT 1),
  nullif((pg_blocking_pids({0}::int))[1], 0)
"""
_STAND_WATCH = """
SET idle_session_timeout = {milliseconds:d};
SELECT pg_advisory_lock(hashtext('gpool load'), {pid:d})
"""
_GUARD = """
SELECT pg_advisory_xact_lock_shared(hashtext('gpool load'), {pid:d});
SELECT pg_terminate_backend(active_pid) FROM pg_replication_slots
WHERE slot_name = {slot} AND active_pid = {pid:d}
  AND EXISTS (SELECT FROM pg_locks WHERE pid = {pid:d} AND locktype = 'virtualxid')
"""


@asynccontextmanager
async def looking_out(
    loader: ReplicationConnection, slot: str, progress: Progress, *, gives_way: bool
) -> AsyncIterator[Callable[[], None]]:
    """Yield a function to call once the snapshot is taken. `slot` is the snapshot's own.

    With `gives_way`, raise `StartOver` from the block if a session waits for `loader`.
    """
    reason: Exception = StartOver()

    async def look(link: Link) -> bool:
        with loader.expecting_answers():
            [(is_in_the_way, lock, pid)] = await query(link, _LOOK, str(loader.link.backend_pid))
        what = "a lock on a table" if lock == "relation" else "an open write transaction"
        progress.wait = lock and Wait(what, pid)
        return bool(is_in_the_way)

    async def give_way(link: Link) -> None:
        nonlocal reason
        try:
            while True:
                await trio.sleep(_PERIOD)
                if await look(link):
                    break
        except Exception as error:  # A load that nobody watches must not go on either.
            reason = error
        load.cancel()

    async def only_look() -> None:
        await trio.sleep(2 * _PERIOD)  # Most snapshots are taken by then.
        with suppress(Exception):  # The server may be full, or the user's hook may fail.
            async with loader.pinned_link() as link:
                while True:
                    await look(link)
                    await trio.sleep(_PERIOD)

    try:
        async with AsyncExitStack() as stack:
            link = await _stand_watch(loader, slot, stack) if gives_way else None
            async with open_background() as background:
                with trio.CancelScope() as load:  # noqa: ASYNC100 - the block has the checkpoints
                    if link is None:
                        looking = background.start_soon(only_look)
                    else:
                        background.start_soon(give_way, link)

                    def snapshot_taken() -> None:
                        progress.wait = None
                        if link is None:
                            looking.cancel()

                    yield snapshot_taken
                    return
    finally:
        progress.wait = None
    raise reason


async def _stand_watch(loader: ReplicationConnection, slot: str, stack: AsyncExitStack) -> Link:
    """Return the lookout's link. The guard's is closed before it, and so does nothing."""
    pid, milliseconds = loader.link.backend_pid, int(loader.sender_timeout * 1500)
    link = await stack.enter_async_context(loader.pinned_link())
    guard = await stack.enter_async_context(loader.pinned_link())
    with loader.expecting_answers():
        await query(link, _STAND_WATCH.format(milliseconds=milliseconds, pid=pid))
    guard.pgconn.send_query(_GUARD.format(pid=pid, slot=literal(guard, slot)).encode())
    return link
