"""A loopback TCP proxy that can delay, throttle, freeze and cut links.

It has a trio run of its own in a thread, so it serves blocking clients and other
processes too, and adds no task to the test's run.
"""

import threading
from concurrent.futures import Future
from contextlib import contextmanager, suppress

import trio
from psycopg.conninfo import conninfo_to_dict, make_conninfo

CANCEL_REQUEST = (80877102).to_bytes(4, "big")


class Link:
    def __init__(self):
        self.frozen = False
        self.scope = trio.CancelScope()


class Proxy:
    def __init__(self, dsn):
        self._dsn = dsn
        self.point_at(dsn)
        self._links = set()
        self._freeze_new = False
        self.delay = 0  # Seconds before each piece of data is passed on.
        self.cancel_delay = 0  # The same, for cancel requests only.
        self.rate = None  # Bytes a second, for each link and direction.
        self.refuse = False  # Hang up on new links.
        self.freeze_on = None  # Bytes that silence the first link to carry them.
        self.accepted = 0  # Links of any kind.
        self.cancels = 0  # Cancel requests seen.

    def point_at(self, dsn):
        """Send new links to this server."""
        target = conninfo_to_dict(dsn)
        self._target = target.get("host", "127.0.0.1"), int(target.get("port", 5432))

    def freeze(self, new_links=False):
        """Make the present links silent: nothing passes, not even a close."""
        self._freeze_new = new_links
        self._on_each_link(lambda link: setattr(link, "frozen", True))

    def thaw(self):
        self._freeze_new = False
        self._on_each_link(lambda link: setattr(link, "frozen", False))

    def cut(self):
        """Close the present links, dropping whatever is on its way."""
        self._on_each_link(lambda link: link.scope.cancel())

    def _on_each_link(self, action):
        done = Future()
        self._token.run_sync_soon(lambda: done.set_result([action(x) for x in self._links]))
        done.result()

    async def _serve(self, started):
        [listener] = await trio.open_tcp_listeners(0, host="127.0.0.1")
        self.port = listener.socket.getsockname()[1]
        # In the clear, so that cancel requests can be told apart.
        self.dsn = make_conninfo(
            self._dsn, host="127.0.0.1", port=self.port, sslmode="disable", gssencmode="disable"
        )
        self._token = trio.lowlevel.current_trio_token()
        with trio.CancelScope() as self._scope:
            started.set_result(None)
            await trio.serve_listeners(self._relay, [listener])

    async def _relay(self, client):
        self.accepted += 1
        if self.refuse:
            # With input unread, a close is a reset. A cancel request takes a plain one as success.
            return await trio.lowlevel.wait_readable(client.socket)
        link = Link()
        link.frozen = self._freeze_new
        self._links.add(link)
        try:
            with link.scope, suppress(OSError):
                server = await trio.open_tcp_stream(*self._target)
                async with server, trio.open_nursery() as nursery:
                    nursery.start_soon(self._pump, link, client, server)
                    await self._pump(link, server, client)
                    nursery.cancel_scope.cancel()
        finally:
            self._links.remove(link)

    async def _pump(self, link, source, sink):
        first = True
        with suppress(trio.BrokenResourceError):
            async for data in source:
                if first and data[4:8] == CANCEL_REQUEST:
                    self.cancels += 1
                    await trio.sleep(self.cancel_delay)
                first = False
                if self.freeze_on and self.freeze_on in data:
                    link.frozen, self.freeze_on = True, None
                if pause := self.delay + (len(data) / self.rate if self.rate else 0):
                    await trio.sleep(pause)
                await self._while_frozen(link)
                await sink.send_all(data)
            await self._while_frozen(link)
            await sink.send_eof()
            return
        await self._while_frozen(link)
        link.scope.cancel()

    async def _while_frozen(self, link):
        while link.frozen:
            await trio.sleep(0.01)


@contextmanager
def run_proxy(dsn):
    """Yield a `Proxy`, whose `dsn` leads to the same database."""
    proxy, started = Proxy(dsn), Future()
    thread = threading.Thread(target=trio.run, args=(proxy._serve, started), daemon=True)
    thread.start()
    started.result(timeout=10)
    try:
        yield proxy
    finally:
        proxy._token.run_sync_soon(proxy._scope.cancel)
        thread.join()
