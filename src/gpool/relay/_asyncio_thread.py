"""An asyncio loop in a thread of its own, for a client that cannot run on trio."""

import asyncio
import socket
import threading
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager, suppress
from typing import Any, TypeVar, TypeVarTuple

import trio

T = TypeVar("T")
Args = TypeVarTuple("Args")


class Loop(asyncio.SelectorEventLoop):
    """A loop that knows its links, and so can end one that its client has left half closed."""

    def __init__(self) -> None:
        super().__init__()
        self._sockets: dict[asyncio.BaseTransport, Any] = {}

    async def create_connection(self, *args: Any, **options: Any) -> Any:
        self.end_closing_links()
        link, protocol = await super().create_connection(*args, **options)
        self._sockets[link] = link.get_extra_info("socket")
        return link, protocol

    async def start_tls(self, *args: Any, **options: Any) -> Any:
        if (link := await super().start_tls(*args, **options)) is not None:
            self._sockets[link] = link.get_extra_info("socket")
        return link

    def end_closing_links(self) -> None:
        """A link stays open until its peer has read all that was sent, as a dead one never does."""
        for link in [link for link in self._sockets if link.is_closing()]:
            with suppress(OSError):  # Most have closed by themselves.
                self._sockets.pop(link).shutdown(socket.SHUT_RDWR)


class AsyncioThread:
    def __init__(self, loop: Loop) -> None:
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
    loop, stop = Loop(), asyncio.Event()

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
