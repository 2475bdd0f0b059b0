"""A relay that makes the server seem far away. Usage: python -m benchmarks.distance PORT SECONDS

It holds whatever a client sends for that long, without limiting how much is on its way, and
passes answers straight back. It prints the port that it listens on.
"""

import asyncio
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import urlsplit

import uvloop


@contextmanager
def far_away(url: str, seconds: float) -> Iterator[str]:
    """Yield a URL for the same server, with about `seconds` added to each round trip."""
    port = urlsplit(url).port
    command = [sys.executable, "-m", __name__, str(port), str(seconds)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as relay:
        try:
            assert relay.stdout is not None
            yield url.replace(f":{port}/", f":{relay.stdout.readline().strip()}/")
        finally:
            relay.kill()


class _FromServer(asyncio.Protocol):
    def __init__(self, client: Any) -> None:
        self.data_received = client.write  # type: ignore[method-assign]
        self._client = client

    def connection_lost(self, error: Exception | None) -> None:
        self._client.close()


async def _serve(port: int, seconds: float) -> None:
    loop = asyncio.get_running_loop()

    async def relay(reader: asyncio.StreamReader, client: asyncio.StreamWriter) -> None:
        server, _ = await loop.create_connection(lambda: _FromServer(client), "127.0.0.1", port)
        held: list[bytes] = []  # Timers that are due together may fire in any order.
        while data := await reader.read(2**20):
            held.append(data)
            loop.call_later(seconds, lambda: server.is_closing() or server.write(held.pop(0)))
        loop.call_later(2 * seconds, server.close)

    listener = await asyncio.start_server(relay, "127.0.0.1", 0)
    print(listener.sockets[0].getsockname()[1], flush=True)
    await listener.serve_forever()


if __name__ == "__main__":
    uvloop.run(_serve(int(sys.argv[1]), float(sys.argv[2])))
