"""Finding out whether a server is shutting down.

Such a server refuses new connections with SQLSTATE 57P03. It may also refuse them because it is
full or a password has changed, and then the links that are open are fine. libpq reports all of
these as text alone, in the server's language. Its `PQping` can tell them apart, but blocks. So
after a refusal, this module sends a bare start-up packet and reads the code for itself.
"""

import struct
from contextlib import suppress

import trio

from .._source.connection import ordinary_link
from .._wire.connect import Connector

_TIMEOUT = 5.0
# The server checks whether it is shutting down before it looks at the user or asks for a password.
_PARAMETERS = b"user\0gpool_shutdown_probe\0\0"
_STARTUP = struct.pack("!IHH", 8 + len(_PARAMETERS), 3, 0) + _PARAMETERS


async def is_shutting_down(connector: Connector) -> bool:
    """`connector` must name one server, as `same_host` makes it do."""
    try:
        async with ordinary_link(connector):
            return False
    except Exception as error:  # It can be anything, since connecting runs the user's hook.
        refusal = str(error)
    # Behind a proxy that insists on TLS, the text is all that there is to go by.
    if "the database system is shutting down" in refusal:
        return True
    return b"\0C57P03\0" in await _first_answer(connector.params)


async def _first_answer(params: dict[str, str]) -> bytes:
    host, port = params["hostaddr"] or params["host"], int(params["port"] or 5432)
    with trio.move_on_after(_TIMEOUT), suppress(OSError, trio.BrokenResourceError):
        if host.startswith(("/", "@")):
            folder = "\0" + host[1:] if host.startswith("@") else host
            stream = await trio.open_unix_socket(f"{folder}/.s.PGSQL.{port}")
        else:
            stream = await trio.open_tcp_stream(host, port)
        async with stream:
            await stream.send_all(_STARTUP)
            return bytes(await stream.receive_some())
    return b""
