"""The calls that the JetStream sink makes of nats-py. They run on the asyncio thread.

Each waits a few seconds at most for an answer, and turns the client's errors into `Retry` or into
one of ours. None remembers how far the relay has come, so one that outlives its cancellation can
mislead nobody.
"""

import asyncio
import enum
import inspect
import json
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
from ._asyncio_thread import Loop
from ._errors import BrokerError
from ._nats_servers import Servers
from ._sink import Retry

TIMEOUT = 4.0
# These find a frozen server within about 6 s, where the client's own would take 6 minutes.
_DEFAULTS = {"ping_interval": 2, "reconnect_time_wait": 0.25, "name": "gpool relay"}

# JetStream's error codes.
_NOT_ENABLED = (10039, 10076)
_OUT_OF_TURN = (10070, 10071, 10158, 10164)
_OFFLINE_OR_BUSY = (10118, 10167, 10210)
_BATCH_DROPPED = (10174, 10176)
_BATCH_TOO_LONG, _HEADER_NOT_FOR_BATCHES = 10199, 10177
_PASSING = (*_OUT_OF_TURN, *_OFFLINE_OR_BUSY, *_BATCH_DROPPED)
_TOO_LARGE = (10054, 10097)
_NO_PEERS, _NO_MESSAGE, _NAME_IN_USE = 10005, 10037, 10058
# A server without JetStream looks just like a cluster whose JetStream servers are all away.
_NO_RECEIPT = "the answer does not say that the message is stored"
_SILENT = "no server answers for JetStream. Is it enabled, as by nats-server -js?"


class TooLarge(Exception):
    """The server refused the first message of a chain for its size."""


class BatchTooLong(Retry):
    """The server is set to take fewer messages in an atomic batch."""


class NoBatches(Retry):
    """The stream allows atomic batches, but its leader is too old for the relay's."""


class TooFewServers(Retry):
    """The cluster cannot place as many replicas as a new stream is to have."""


class Way(enum.Enum):
    """How messages that are sent together are kept in order."""

    BATCH = enum.auto()
    CHAIN = enum.auto()
    SINGLY = enum.auto()


class Message(NamedTuple):
    subject: str
    payload: bytes
    headers: dict[str, str]


class NatsClient:
    def __init__(self, servers: Servers, stream: str, options: Mapping[str, Any]) -> None:
        checks.reject_unknown(options, inspect.signature(Client.connect).parameters, "option")
        self._servers = servers.urls
        self._stream = stream
        self._options: dict[str, Any] = {**_DEFAULTS, **servers.with_login(options)}
        self._users_callback = self._options.pop("error_cb", None)
        self._client = Client()
        self._last_error: Exception | None = None
        self._refusal: Exception | None = None

    @property
    def max_payload(self) -> int:
        return self._client.max_payload

    @property
    def has_atomic_batches(self) -> bool:
        """Those of 2.12.0 take no message that has an id."""
        version = self._client.connected_server_version
        return (version.major, version.minor, version.patch) >= (2, 12, 1)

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
        _end_closing_links()

    async def _jetstream(self) -> nats.js.JetStreamContext:
        # The client reconnects by itself, except after a server's error.
        if self._client.is_closed:
            with suppress(ConnectError):
                await self.connect()
        if not self._client.is_connected:
            _end_closing_links()  # The client tries no other server until the old link has closed.
            raise nats.errors.ConnectionReconnectingError
        return self._client.jetstream(timeout=TIMEOUT)

    @contextmanager
    def _translating_errors(self) -> Iterator[None]:
        try:
            yield
        except APIError as error:
            if error.err_code in _TOO_LARGE:
                raise TooLarge from error
            if error.err_code == _BATCH_TOO_LONG:
                raise BatchTooLong(error.description) from error
            if error.err_code == _HEADER_NOT_FOR_BATCHES:
                raise NoBatches(error.description) from error
            passing = error.code in (None, 503) and error.err_code not in _NOT_ENABLED
            if passing or error.err_code in _PASSING:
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
                    name=self._stream,
                    subjects=[subjects],
                    num_replicas=replicas,
                    allow_atomic=self.has_atomic_batches or None,
                )
            except APIError as error:
                if error.err_code == _NO_PEERS:
                    raise TooFewServers(error.description) from error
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

    async def send(self, messages: Sequence[Message], way: Way) -> None:
        """Return once every message is stored, each being accepted only after the one before.

        The first is answered before the rest go, which spares the server messages that are bound
        to fail. In a batch or a chain the answer to the last speaks for all.
        """
        first, *rest = messages
        with self._translating_errors():
            await self._jetstream()
            # A server that knows batches gives an empty answer, and stores nothing yet.
            if await self._request(first):
                if way is Way.BATCH:
                    raise NoBatches("the stream's leader does not know atomic batches")
            elif way is not Way.BATCH:
                raise Retry(_NO_RECEIPT)
            if way is not Way.SINGLY:
                publish = self._client.publish
                for number, (subject, payload, headers) in enumerate(rest[:-1], 1):
                    await publish(subject, payload, "", headers)
                    if number % 100 == 0:  # The server takes these while the next are made.
                        await asyncio.sleep(0)
                del rest[:-1]
            try:
                for message in rest:
                    if not await self._request(message):
                        raise Retry(_NO_RECEIPT)
            except APIError as error:
                if error.err_code in (_BATCH_TOO_LONG, _HEADER_NOT_FOR_BATCHES):
                    raise
                # If it recurs, it will in the end be for a message that is sent alone.
                raise Retry(error.description) from error

    async def _request(self, message: Message) -> bool:
        """Send a message, and return whether the stream has stored it."""
        subject, payload, headers = message
        reply = await self._client.request(subject, payload, TIMEOUT, headers=headers)
        if not reply.data:
            return False
        answer = json.loads(reply.data)
        if "error" in answer:
            APIError.from_error(answer["error"])
        # Asking the server to check this, by a header, would stop mirrors on older servers.
        if answer["stream"] != self._stream:
            raise BrokerError(f"{subject!r} belongs to the stream {answer['stream']!r} now")
        return True


def _end_closing_links() -> None:
    loop = asyncio.get_running_loop()
    assert isinstance(loop, Loop)
    loop.end_closing_links()
