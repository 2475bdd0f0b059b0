"""An asyncio loop in a thread of its own, for a client that cannot run on trio."""

import asyncio
import threading
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager, suppress
from typing import Any, TypeVar, TypeVarTuple

import trio

T = TypeVar("T")
Args = TypeVarTuple("Args")


class AsyncioThread:
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop

    async def call(self, fn: Callable[[*Args], Coroutine[Any, Any, T]], *args: *Args) -> T:
        """Return `await fn(*args)` from the loop. A cancellation is passed on, and not awaited."""
        if self._loop.is_closed():
            raise trio.ClosedResourceError("the sink is closed: its block has ended")
        token, done = trio.lowlevel.current_trio_token(), trio.Event()

        def wake(_: object) -> None:
            with suppress(trio.RunFinishedError):
                token.run_sync_soon(done.set)

        future = asyncio.run_coroutine_threadsafe(fn(*args), self._loop)
        future.add_done_callback(wake)
        try:
            await done.wait()
        finally:
            future.cancel()
        return future.result()


@asynccontextmanager
async def open_asyncio_thread() -> AsyncIterator[AsyncioThread]:
    loop, stop = asyncio.new_event_loop(), asyncio.Event()

    def serve() -> None:
        with asyncio.Runner(loop_factory=lambda: loop) as runner:  # It cancels what is left.
            runner.run(stop.wait())

    # A daemon, so that a task which ignores its cancellation cannot keep the process alive.
    thread = threading.Thread(target=serve, name="gpool relay", daemon=True)
    thread.start()
    try:
        yield AsyncioThread(loop)
    finally:
        loop.call_soon_threadsafe(stop.set)
        with trio.CancelScope(shield=True):
            await trio.to_thread.run_sync(thread.join, 1)
