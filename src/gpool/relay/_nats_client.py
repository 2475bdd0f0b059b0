"""The calls that the JetStream sink makes of nats-py. They run on the asyncio thread.

Each waits a few seconds at most for an answer, and turns the client's errors into `Retry` or into
one of ours. None remembers how far the relay has come, so one that outlives its cancellation can
mislead nobody.
"""

import asyncio
import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import nats
import nats.errors
from nats.aio.client import Client
from nats.js import api
from nats.js.errors import APIError, NotFoundError

from .. import ConnectError, InvalidConfigError
from .._util import checks
from ._errors import BrokerError
from ._sink import Retry

TIMEOUT = 4.0
# These find a frozen server within about 6 s, where the client's own would take 6 minutes.
_DEFAULTS = {"ping_interval": 2, "reconnect_time_wait": 0.25, "name": "gpool relay"}

# JetStream's error codes.
_NOT_ENABLED = (10039, 10076)
_OUT_OF_TURN = (10070, 10071)
_TOO_LARGE = (10054, 10097)
_NO_MESSAGE, _NAME_IN_USE = 10037, 10058
# A server without JetStream looks just like a cluster whose JetStream servers are all away.
_SILENT = "no server answers for JetStream. Is it enabled, as by nats-server -js?"


class TooLarge(Exception):
    """The server refused the first message of a chain for its size."""


class Message(NamedTuple):
    subject: str
    payload: bytes
    headers: dict[str, str]


class NatsClient:
    def __init__(self, servers: list[str], stream: str, options: Mapping[str, Any]) -> None:
        checks.reject_unknown(options, inspect.signature(Client.connect).parameters, "option")
        self._servers = servers
        self._stream = stream
        self._options: dict[str, Any] = {**_DEFAULTS, **options}
        self._users_callback = self._options.pop("error_cb", None)
        self._client = Client()
        self._last_error: Exception | None = None
        self._refusal: Exception | None = None

    @property
    def max_payload(self) -> int:
        return self._client.max_payload

    async def connect(self) -> None:
        # With no limit on attempts, a wrong address or password would make this wait for ever.
        options: dict[str, Any] = {**self._options, "max_reconnect_attempts": 1}
        options["allow_reconnect"] = True
        # At this limit the client waits in a way that ignores cancellation. A chain has its own.
        options["pending_size"] = 0
        self._client = client = Client()
        try:
            await client.connect(self._servers, error_cb=self._note_error, **options)
        except (nats.errors.Error, OSError, TimeoutError) as error:
            cause = self._refusal or self._last_error or error
            raise ConnectError(f"cannot connect to NATS: {cause!r}") from cause
        client.options["max_reconnect_attempts"] = -1
        self._refusal = None

    async def _note_error(self, error: Exception) -> None:
        self._last_error = error
        if "violation" in str(error).lower():  # Of permissions or authorization. It has no code.
            self._refusal = error
        if self._users_callback is not None:
            await self._users_callback(error)

    async def close(self) -> None:
        with suppress(Exception):
            await asyncio.wait_for(self._client.close(), 0.5)
        self._drop_unsent()

    def _drop_unsent(self) -> None:
        """Finish closing a link that the client has given up.

        It tries no other server until the old one has read all that was written, which a dead
        host never does. It has no public way to its socket, so a test shows if this one moves.
        """
        with suppress(AttributeError):
            link = self._client._transport._io_writer.transport  # type: ignore[union-attr]
            if link.is_closing():
                link.abort()

    async def _jetstream(self) -> nats.js.JetStreamContext:
        # The client reconnects by itself, except after a server's error.
        if self._client.is_closed:
            with suppress(ConnectError):
                await self.connect()
        if not self._client.is_connected:
            self._drop_unsent()
            raise nats.errors.ConnectionReconnectingError
        return self._client.jetstream(timeout=TIMEOUT)

    @contextmanager
    def _translating_errors(self) -> Iterator[None]:
        try:
            yield
        except APIError as error:
            if error.err_code in _TOO_LARGE:
                raise TooLarge from error
            passing = error.code in (None, 503) and error.err_code not in _NOT_ENABLED
            if passing or error.err_code in _OUT_OF_TURN:
                raise Retry(error.description or _SILENT) from error
            raise BrokerError(f"JetStream refused, for stream {self._stream!r}: {error}") from error
        except (nats.errors.Error, OSError, TimeoutError) as error:
            refusal, self._refusal = self._refusal, None
            if refusal is not None:
                raise BrokerError(f"NATS refused the relay: {refusal}") from refusal
            cause = error if self._client.is_connected else self._last_error or error
            raise Retry(repr(cause)) from error

    async def describe(self) -> api.StreamInfo | None:
        with self._translating_errors(), suppress(NotFoundError):
            return await (await self._jetstream()).stream_info(self._stream)
        return None

    async def create(self, subjects: str, replicas: int) -> None:
        with self._translating_errors():
            try:
                jetstream = await self._jetstream()
                await jetstream.add_stream(
                    name=self._stream, subjects=[subjects], num_replicas=replicas
                )
            except APIError as error:
                if error.err_code != _NAME_IN_USE:  # Otherwise somebody else has just created it.
                    raise
            except ValueError as error:
                raise InvalidConfigError(f"stream: {error}") from None

    async def read(self, sequence: int) -> Message | None:
        """Return a stored message, or `None` if it has been removed."""
        with self._translating_errors():
            try:
                found = await (await self._jetstream()).get_msg(self._stream, sequence)
            except NotFoundError as error:
                if error.err_code == _NO_MESSAGE:
                    return None
                raise Retry("the stream is missing") from error
        return Message(found.subject or "", found.data or b"", found.headers or {})

    async def send(self, chain: Sequence[Message], pipelined: bool) -> None:
        """Return once every message is stored, each being accepted only after the one before.

        The first is answered before the rest go, which spares the server a chain that is bound
        to fail. In a pipeline the answer to the last speaks for all, so the others need none.
        """
        with self._translating_errors():
            jetstream = await self._jetstream()
            first, *rest = chain
            await jetstream.publish(
                first.subject, first.payload, stream=self._stream, headers=first.headers
            )
            if pipelined:
                for number, (subject, payload, headers) in enumerate(rest[:-1], 1):
                    await self._client.publish(subject, payload, headers=headers)
                    if number % 50 == 0:  # The server stores these while the next are made.
                        await asyncio.sleep(0)
            try:
                for subject, payload, headers in rest[-1:] if pipelined else rest:
                    await jetstream.publish(subject, payload, headers=headers)
            except APIError as error:  # If it recurs, it will be for a first message.
                raise Retry(error.description) from error
