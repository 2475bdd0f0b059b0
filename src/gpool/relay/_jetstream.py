"""The JetStream sink.

Each message carries the relay's progress in a header, and is accepted only directly after the
message that it expects. Messages that are sent together are kept in order in one of three ways:

- As a *chain*, on one server. Each expects both the sequence number and the id of the one before.
  The number alone would not do, for if a rival took one place, the message after the refused one
  would fit again.
- As an atomic *batch*, in a replicated stream that allows those. The first message expects a
  sequence number, and the server stores all or none. One server would be slower at that than at a
  chain, since it writes each batch to disk twice.
- *Singly*, in any other replicated stream. Each expects the number, and is acknowledged before the
  next is sent.

Chains are not safe in a replicated stream. Each replica judges the id by itself, and one that has
just caught up has the wrong last id. It then refuses every later message in silence, and they are
lost when it becomes the leader.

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
import logging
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
from ._nats_client import BatchTooLong, Message, NatsClient, NoBatches, TooFewServers, TooLarge, Way
from ._nats_headers import add_headers
from ._nats_servers import Servers
from ._sink import Outage, Retry, Sink, SinkRecord, fenced, lost, too_large

_log = logging.getLogger("gpool.relay")

_ID, _PROGRESS = "Nats-Msg-Id", "Gpool-Progress"
_OUR_ID = re.compile(r"gpool(\d+)\.(.*)")
_LIMITS = "the server's max_payload, and the stream's max_msg_size,"
_MOST_MESSAGES, _MOST_BYTES = 1000, 2**22  # Of those that are sent together.
# The most that this file's headers take, without the progress. The server closes a connection that
# exceeds its limit, so this errs on the high side.
_HEADER_BYTES = 260
# How many messages of other publishers are passed over in the search for the relay's latest.
_MOST_STRANGERS = 1000
# A new leader answers before it has applied all that the old one had acknowledged. So a stream
# must stay short for this many seconds before its messages count as lost.
_CATCH_UP = 5.0
# A cluster that has just started may not know all its servers for this many seconds.
_FORMING = 15.0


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
        self._config = api.StreamConfig()  # The stream's, when it was last looked at.
        self._leader_takes_batches = True
        self._has_advised = False
        self._longest = _MOST_MESSAGES  # What the server allows in a batch, as far as is known.
        # It halves with each failure, so that a message which spoils its batch is soon sent alone.
        self._length = _MOST_MESSAGES

    async def start(self, topic_prefix: str) -> str | None:
        self._prefix, self._writer, self._count = topic_prefix, secrets.token_hex(6), 0
        outage, short_since = Outage(self._label), None
        while True:
            try:
                return await self._take_over() or None
            except Retry as reason:
                if isinstance(reason, TooFewServers):
                    short_since = short_since or trio.current_time()
                    if trio.current_time() > short_since + _FORMING:
                        raise BrokerError(f"cannot create {self._label}: {reason}") from None
                await outage.wait(reason)  # noqa: ASYNC120 - a cancellation may replace it

    async def _take_over(self) -> str:
        if (info := await self._describe()) is None:
            await self._call(self._client.create, f"{self._prefix}.>", self._replicas)
            raise Retry("the stream has just been created")
        self._check_settings(info.config)
        self._advise()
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
        """Learn how much is stored of what was cut short, or raise if none may follow."""
        if (info := await self._describe()) is None:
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
        """Store the first of `records`, and as many more as can go with it."""
        way = await self._choose_way() if len(records) > 1 else Way.SINGLY
        messages = self._messages(records[: self._length])
        way = way if len(messages) > 1 else Way.SINGLY
        self._put_in_order(messages, way)
        try:
            await self._call(self._client.send, messages, way)
        except TooLarge as error:
            raise too_large(records[0][0], _LIMITS) from error.__cause__
        except Retry as reason:
            self._length = max(1, len(messages) // 2)
            if isinstance(reason, BatchTooLong):
                self._longest = self._length
            elif isinstance(reason, NoBatches):
                self._leader_takes_batches = False
            raise
        self._length = min(2 * self._length, self._longest)
        self._count += len(messages)
        self._sequence += len(messages)

    def _messages(self, records: Sequence[tuple[SinkRecord, str]]) -> list[Message]:
        """Make a message of the first record, and of as many more as there is room for."""
        messages: list[Message] = []
        attempt, room, limit = next(self._attempts), _MOST_BYTES, self._client.max_payload
        # Only the first message is told that it is too large, so one that may be goes first.
        doubtful = min(limit, size) if (size := self._config.max_msg_size or -1) > 0 else limit
        for number, (record, progress) in enumerate(records, self._count + 1):
            headers = {_ID: f"gpool1.{self._writer}.{number}.{attempt}", _PROGRESS: progress}
            payload = record.value or b""
            size = _HEADER_BYTES + len(progress) + add_headers(headers, record) + len(payload)
            if messages and (size > doubtful or size > room):
                break
            if size > limit:
                raise too_large(record, _LIMITS)
            room -= size
            messages.append(Message(record.topic, payload, headers))
        return messages

    def _put_in_order(self, messages: Sequence[Message], way: Way) -> None:
        """Add the headers that have the server take each message only in its place."""
        for step, message in enumerate(messages[:1] if way is Way.BATCH else messages):
            message.headers["Nats-Expected-Last-Sequence"] = str(self._sequence + step)
        if way is Way.BATCH:
            batch = messages[0].headers[_ID]
            for number, message in enumerate(messages, 1):
                message.headers["Nats-Batch-Id"] = batch
                message.headers["Nats-Batch-Sequence"] = str(number)
            messages[-1].headers["Nats-Batch-Commit"] = "1"
        elif way is Way.CHAIN:  # Not for the first: a server that restarts may forget the last id.
            for before, message in itertools.pairwise(messages):
                message.headers["Nats-Expected-Last-Msg-Id"] = before.headers[_ID]

    async def _choose_way(self) -> Way:
        # A batch is safe in any stream. Otherwise ask each time, since replicas can be added.
        if not self._takes_batches and await self._describe() is None:
            return Way.SINGLY
        if self._takes_batches:
            return Way.BATCH
        return Way.CHAIN if self._config.num_replicas == 1 else Way.SINGLY

    @property
    def _takes_batches(self) -> bool:
        allowed = bool(self._config.allow_atomic) and self._leader_takes_batches
        return allowed and self._config.num_replicas != 1

    async def _describe(self) -> api.StreamInfo | None:
        if (info := await self._call(self._client.describe)) is not None:
            self._config = info.config
        return info

    def _advise(self) -> None:
        if self._config.allow_atomic or self._has_advised or not self._client.has_atomic_batches:
            return
        self._has_advised = True
        _log.log(
            logging.INFO if self._config.num_replicas == 1 else logging.WARNING,
            "%s does not allow atomic batches, without which a replicated stream is many times "
            'slower. Update the stream with "allow_atomic": true. The relay need not be stopped',
            self._label,
        )

    def _heartbeat(self) -> SinkRecord:
        value = b'{"ts_ms":%d}' % (time.time_ns() // 1_000_000)
        return SinkRecord(f"{self._prefix}.heartbeat", None, value, "a heartbeat")


def _covers(pattern: str, prefix: str) -> bool:
    """Say whether a stream's subject takes in every subject under `prefix`."""
    *wanted, last = pattern.split(".")
    given = prefix.split(".")
    matches = all(each in ("*", token) for each, token in zip(wanted, given, strict=False))
    return last == ">" and len(wanted) <= len(given) and matches


def open_sink(
    servers: str | Iterable[str], stream: str, replicas: int, options: Mapping[str, Any]
) -> AbstractAsyncContextManager[Sink, None]:
    addresses = Servers(servers)
    if not (isinstance(stream, str) and re.fullmatch(r"[^\s.*>/\\]{1,255}", stream)):
        raise InvalidConfigError(
            f"stream must be a name without spaces or any of . * > / \\, not {stream!r:.80}"
        )
    if type(replicas) is not int or not 1 <= replicas <= 5:
        raise InvalidConfigError(f"replicas must be an int from 1 to 5, not {replicas!r:.80}")
    return _open(NatsClient(addresses, stream, options), stream, replicas)  # type: ignore[return-value]


@asynccontextmanager
async def _open(client: NatsClient, stream: str, replicas: int) -> AsyncIterator[Sink]:
    async with open_asyncio_thread() as thread:
        try:
            await thread.call(client.connect)
            yield JetStreamSink(thread, client, stream, replicas)
        finally:
            with trio.move_on_after(1, shield=True):
                await thread.call(client.close)
