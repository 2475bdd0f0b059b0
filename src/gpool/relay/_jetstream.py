"""The JetStream sink.

JetStream has no transactions. Instead each message carries the relay's progress in a header, and
is accepted only directly after the message that it expects. Messages that are sent together form
a *chain*: each expects both the sequence number and the id of the one before. The number alone
would not do, for if a rival took one place, the message after the refused one would fit again.

A replicated stream gets no such chains. Each replica judges the id by itself, and one that has just
caught up has the wrong last id. It then refuses every later message in silence, and they are lost
when it becomes the leader. So there each message expects the number alone, and is acknowledged
before the next is sent.

A message's id is `gpool1.WRITER.COUNT.ATTEMPT`. `1` is the version, `WRITER` is drawn at each
start, and `COUNT` numbers that writer's messages. `ATTEMPT` keeps the server from dropping a
message that is sent again as a duplicate, and a late message of an old chain from continuing a
new one.

Invariants:

- The stream holds a writer's messages in order, once each, with no gap. So after any doubt, the
  latest of them says where to go on.
- A writer's first message copies the progress before it. A writer that finds another's message
  after its own has been fenced, and writes no more.
"""

import itertools
import json
import re
import secrets
import time
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any, NamedTuple

import trio
from nats.js import api

from .. import InvalidConfigError
from ._asyncio_thread import AsyncioThread, open_asyncio_thread
from ._errors import BrokerError
from ._nats_client import Message, NatsClient, TooLarge
from ._sink import Outage, Retry, Sink, SinkRecord, fenced, lost, too_large

_ID, _PROGRESS, _KEY = "Nats-Msg-Id", "Gpool-Progress", "Gpool-Key"
_OUR_ID = re.compile(r"gpool(\d+)\.(.*)")
_LIMITS = "the server's max_payload, and the stream's max_msg_size,"
_CHAIN_BYTES = 2**21
# How many messages of other publishers are passed over in the search for the relay's latest.
_MOST_STRANGERS = 1000
# A new leader answers before it has applied all that the old one had acknowledged. So a stream
# must stay short for this many seconds before its messages count as lost.
_CATCH_UP = 5.0


class _Latest(NamedTuple):
    """The latest message of any relay."""

    writer: str
    number: int
    progress: str
    subject: str


class _Short(Retry):
    """The stream lacks messages that it has acknowledged."""


class JetStreamSink:
    def __init__(
        self, thread: AsyncioThread, client: NatsClient, stream: str, replicas: int
    ) -> None:
        self._call = thread.call
        self._client = client
        self._stream = stream
        self._replicas = replicas
        self._label = f"the JetStream stream {stream!r}"
        self._attempts = itertools.count()
        self._prefix = self._writer = ""
        self._count = 0  # How many of this writer's messages are known to be stored.
        self._sequence = 0  # The stream's last, as far as is known.

    async def start(self, topic_prefix: str) -> str | None:
        self._prefix, self._writer, self._count = topic_prefix, secrets.token_hex(6), 0
        outage = Outage(self._label)
        while True:
            try:
                return await self._take_over() or None
            except Retry as reason:
                await outage.wait(reason)  # noqa: ASYNC120 - a cancellation may replace it

    async def _take_over(self) -> str:
        if (info := await self._call(self._client.describe)) is None:
            await self._call(self._client.create, f"{self._prefix}.>", self._replicas)
            raise Retry("the stream has just been created")
        self._check_settings(info.config)
        self._sequence = info.state.last_seq
        latest, _ = await self._find_latest(self._sequence, floor=1)
        if latest is not None and not latest.subject.startswith(f"{self._prefix}."):
            raise InvalidConfigError(
                f"{self._label} belongs to a relay with another topic_prefix, which wrote "
                f"{latest.subject!r}. Give each relay a stream of its own"
            )
        progress = latest.progress if latest else ""
        await self._send([(self._heartbeat(), progress)])
        return progress

    def _check_settings(self, config: api.StreamConfig) -> None:
        if not any(_covers(pattern, self._prefix) for pattern in config.subjects or ()):
            raise InvalidConfigError(
                f"{self._label} has the subjects {config.subjects}: add '{self._prefix}.>'"
            )
        if config.retention != api.RetentionPolicy.LIMITS or config.no_ack:
            raise InvalidConfigError(
                f"{self._label} must acknowledge messages and have the retention 'limits', "
                "since its last message holds the relay's checkpoint"
            )

    async def write(self, records: Sequence[tuple[SinkRecord, str]], progress: str) -> None:
        if not records or records[-1][1] != progress:
            records = [*records, (self._heartbeat(), progress)]
        first, outage, in_doubt, short_since = self._count, Outage(self._label), False, None
        while self._count < first + len(records):
            try:
                if in_doubt:
                    await self._find_place()
                    in_doubt, short_since = False, None
                else:
                    await self._send(records[self._count - first :])
            except Retry as reason:
                now, in_doubt = trio.current_time(), True
                short_since = (short_since or now) if isinstance(reason, _Short) else None
                if short_since is not None and now > short_since + _CATCH_UP:
                    raise lost(f"{self._label} {reason}") from None
                await outage.wait(reason)  # noqa: ASYNC120 - a cancellation may replace it

    async def check_fence(self) -> None:
        try:
            await self._find_place()
        except Retry:
            return

    async def _find_place(self) -> None:
        """Learn how much of a chain that was cut short is stored, or raise if none may follow."""
        if (info := await self._call(self._client.describe)) is None:
            raise _Short("has been deleted")
        end = info.state.last_seq
        if end < self._sequence:
            raise _Short(f"ends at message {end}, though it had acknowledged {self._sequence}")
        latest, unseen = await self._find_latest(end, floor=self._sequence + 1)
        if latest is not None and latest.writer != self._writer:
            raise fenced(self._label)
        if latest is not None:
            self._count = latest.number
        elif unseen > self._sequence:
            raise _Short("no longer shows which of the relay's last messages it took")
        self._sequence = end

    async def _find_latest(self, end: int, floor: int) -> tuple[_Latest | None, int]:
        """Search back from `end` to `floor`. Also return the sequence at which the search ended."""
        sequence = end
        while sequence >= floor and end - sequence <= _MOST_STRANGERS:
            if (message := await self._call(self._client.read, sequence)) is None:
                break  # It may have been the latest, so no earlier one can be believed.
            if found := _OUR_ID.fullmatch(str(message.headers.get(_ID, ""))):
                if found[1] != "1":
                    raise BrokerError(f"{self._label} was written by a later version of gpool")
                writer, number, _ = found[2].split(".")
                progress = message.headers.get(_PROGRESS, "")
                return _Latest(writer, int(number), progress, message.subject), sequence
            sequence -= 1
        return None, sequence

    async def _send(self, records: Sequence[tuple[SinkRecord, str]]) -> None:
        """Store the first of `records`, and as many more as suit one chain."""
        chain: list[Message] = []
        pipelined = len(records) > 1 and not await self._is_replicated()
        attempt, room, limit = next(self._attempts), _CHAIN_BYTES, self._client.max_payload
        for step, (record, progress) in enumerate(records):
            headers = {
                _ID: f"gpool1.{self._writer}.{self._count + step + 1}.{attempt}",
                "Nats-Expected-Last-Sequence": str(self._sequence + step),
                _PROGRESS: progress,
            }
            if chain and pipelined:  # Not the first: a server that restarts may forget the last id.
                headers["Nats-Expected-Last-Msg-Id"] = chain[-1].headers[_ID]
            if record.key is not None:
                headers[_KEY] = _header_text(record.key)
                for name, value in record.headers:
                    headers[name] = _header_text(value)
            payload = record.value or b""
            size = len(payload) + _most_header_bytes(headers, self._stream)
            if size > limit and not chain:
                raise too_large(record, _LIMITS)
            if chain and size > min(limit, room):
                break
            room -= size
            chain.append(Message(record.topic, payload, headers))
        try:
            await self._call(self._client.send, chain, pipelined)
        except TooLarge as error:
            raise too_large(records[0][0], _LIMITS) from error.__cause__
        self._count += len(chain)
        self._sequence += len(chain)

    async def _is_replicated(self) -> bool:
        """Ask each time, since replicas can be added to a stream that is in use."""
        info = await self._call(self._client.describe)
        return info is None or info.config.num_replicas != 1

    def _heartbeat(self) -> SinkRecord:
        value = b'{"ts_ms":%d}' % (time.time_ns() // 1_000_000)
        return SinkRecord(f"{self._prefix}.heartbeat", None, value, "a heartbeat")


def _header_text(key: bytes) -> str:
    """Return the same JSON in ASCII, with nothing in it that looks like a header's name."""
    text = key.decode()
    if not text.isascii():
        text = re.sub(r"[^\0-\x7f]+", lambda found: json.dumps(found[0])[1:-1], text)
    # Older servers find their own headers by searching the whole block, values included.
    return text.replace("Nats-", "Nats\\u002d")


def _most_header_bytes(headers: Mapping[str, str], stream: str) -> int:
    """The server closes a connection that exceeds its limit, so this errs on the high side."""
    return sum(map(len, headers.values())) + len(stream) + 200


def _covers(pattern: str, prefix: str) -> bool:
    """Say whether a stream's subject takes in every subject under `prefix`."""
    *wanted, last = pattern.split(".")
    given = prefix.split(".")
    matches = all(each in ("*", token) for each, token in zip(wanted, given, strict=False))
    return last == ">" and len(wanted) <= len(given) and matches


def open_sink(
    servers: str | Iterable[str], stream: str, replicas: int, options: Mapping[str, Any]
) -> AbstractAsyncContextManager[Sink, None]:
    given = servers.split(",") if isinstance(servers, str) else servers or ()
    urls = [each.strip() if isinstance(each, str) else "" for each in given]
    if not (urls and all(urls)):
        raise InvalidConfigError("servers must be one URL or several, such as nats://host:4222")
    if not (isinstance(stream, str) and re.fullmatch(r"[^\s.*>/\\]{1,255}", stream)):
        raise InvalidConfigError(
            f"stream must be a name without spaces or any of . * > / \\, not {stream!r:.80}"
        )
    if type(replicas) is not int or not 1 <= replicas <= 5:
        raise InvalidConfigError(f"replicas must be an int from 1 to 5, not {replicas!r:.80}")
    return _open(NatsClient(urls, stream, options), stream, replicas)  # type: ignore[return-value]


@asynccontextmanager
async def _open(client: NatsClient, stream: str, replicas: int) -> AsyncIterator[Sink]:
    async with open_asyncio_thread() as thread:
        try:
            await thread.call(client.connect)
            yield JetStreamSink(thread, client, stream, replicas)
        finally:
            with trio.move_on_after(1, shield=True):
                await thread.call(client.close)
