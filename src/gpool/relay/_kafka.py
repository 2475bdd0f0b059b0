"""The Kafka sink.

Each write is a transaction, or several if one has failed. Its last record goes to the topic
`prefix.progress`:

    gpool1 WRITER COUNT PROGRESS

`1` is the version, `WRITER` is drawn at each start, and `COUNT` numbers that writer's transactions.

Every failure that may pass is met in one way: start a new producer, which settles the open
transaction, and read whether it committed. That includes being fenced, because the broker also
fences a producer whose transaction has merely timed out in an outage.

Invariants:

- The progress is acted on only if it was read after the present producer fenced all others, and
  after every transaction before it had ended.
- A writer's first transaction copies the progress before it. A writer that finds another's record
  after its own has been replaced, and writes no more.
"""

import secrets
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from typing import Any, NamedTuple, TypeVar, TypeVarTuple

import trio
from trio.to_thread import run_sync

from .. import InvalidConfigError
from .._util.redaction import is_more_than_hosts
from ._errors import BrokerError
from ._kafka_client import BatchTooLarge, KafkaClient
from ._sink import Outage, Retry, Sink, SinkRecord, fenced

T = TypeVar("T")
Args = TypeVarTuple("Args")


class _State(NamedTuple):
    writer: str = ""
    number: int = 0
    progress: str = ""


class KafkaSink:
    def __init__(self, client: KafkaClient) -> None:
        self._client = client
        self._prefix = self._topic = self._writer = ""
        self._count = 0  # How many of this writer's transactions are known to have committed.

    async def start(self, topic_prefix: str) -> str | None:
        self._prefix, self._topic = topic_prefix, f"{topic_prefix}.progress"
        self._writer, self._count = secrets.token_hex(6), 0
        self._client.forget_earlier_runs()
        outage = Outage("Kafka")
        while True:
            try:
                progress = (await self._take_over()).progress
                await self._commit([], progress)
                return progress or None
            except Retry as reason:
                await outage.wait(self._client.topics.explain(reason))  # noqa: ASYNC120

    async def write(self, records: Sequence[tuple[SinkRecord, str]], progress: str) -> None:
        outage, length = Outage("Kafka"), len(records)
        while True:
            part, rest = records[:length], records[length:]
            try:
                await self._commit([each for each, _ in part], part[-1][1] if rest else progress)
            except Retry as reason:
                # On a slow link, all of them may take longer than a transaction can last.
                halve = length > 1 and not isinstance(reason, BatchTooLarge)
                if not await self._recover(outage, reason):  # noqa: ASYNC120
                    length = length // 2 if halve else length
                    continue
            if not (records := rest):
                return

    async def _recover(self, outage: Outage, reason: Retry) -> bool:
        """Start a new producer, and return whether the transaction in doubt has committed."""
        while True:
            await outage.wait(self._client.topics.explain(reason))
            try:
                await self._look_for_successor()  # Or the next line would fence it.
                before, self._count = self._count, self._own(await self._take_over()).number
                return self._count > before
            except Retry as another:
                reason = another

    async def check_fence(self) -> None:
        with suppress(Retry):
            await self._look_for_successor()

    async def _look_for_successor(self) -> None:
        if (value := await run_sync(self._client.peek, self._topic)) is not None:
            self._own(self._parse(value))

    async def _take_over(self) -> _State:
        default_id = f"gpool-relay-{self._prefix}"
        value = await self._transact(self._client.take_over, default_id, self._topic)
        return _State() if value is None else self._parse(value)

    async def _commit(self, records: list[SinkRecord], progress: str) -> None:
        state = f"gpool1 {self._writer} {self._count + 1} {progress}".encode()
        await self._transact(self._client.commit, records, self._topic, state)
        self._count += 1

    async def _transact(self, call: Callable[[*Args], T], *args: *Args) -> T:
        try:
            return await run_sync(call, *args)
        except Retry:
            raise
        except BaseException:
            with trio.CancelScope(shield=True):  # It has a short timeout of its own.
                await run_sync(self._client.abort)
            raise

    def _parse(self, value: bytes) -> _State:
        match value.decode(errors="replace").split(" ", 3):
            case ["gpool1", writer, number, progress] if number.isdecimal():
                return _State(writer, int(number), progress)
        raise BrokerError(
            f"cannot read the last record of the Kafka topic {self._topic!r}: it is not a relay's, "
            "or was written by a later version of gpool"
        )

    def _own(self, state: _State) -> _State:
        if state.writer != self._writer:
            raise fenced(f"the Kafka topics under {self._prefix!r}")
        return state


def open_sink(config: Mapping[str, Any]) -> AbstractAsyncContextManager[Sink, None]:
    if not isinstance(config, Mapping) or not config.get("bootstrap.servers"):
        raise InvalidConfigError(
            "config must be a dict, such as {'bootstrap.servers': 'host:9092'}"
        )
    for name in ("bootstrap.servers", "metadata.broker.list"):
        if is_more_than_hosts(str(config.get(name, ""))):  # librdkafka would print it.
            raise InvalidConfigError(
                f"{name} must be only host:port, or several with commas between them. "
                "A login goes in sasl.username and sasl.password"
            )
    if str(config.get("partitioner", "")).endswith("random"):
        raise InvalidConfigError(
            "a random partitioner would put the changes of a table without a key out of order: "
            "leave it out, or choose murmur2, consistent or fnv1a"
        )
    if "delivery.report.only.error" in config:
        raise InvalidConfigError(
            "leave out delivery.report.only.error: the relay needs each offset"
        )
    return _open(KafkaClient(config))  # type: ignore[return-value]


@asynccontextmanager
async def _open(client: KafkaClient) -> AsyncIterator[Sink]:
    try:
        await run_sync(client.topics.connect)
        yield KafkaSink(client)
    finally:
        with trio.CancelScope(shield=True):  # It has a short timeout of its own.
            await run_sync(client.close)
