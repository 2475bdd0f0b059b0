"""The Kafka sink.

Each write is one transaction, whose last record goes to the topic `prefix.progress`:

    gpool1 WRITER COUNT PROGRESS

`1` is the version, `WRITER` is drawn at each start, and `COUNT` numbers that writer's transactions.

Every failure that may pass is met in one way: start a new producer, which settles the open
transaction, and read whether it committed. That includes being fenced, because the broker also
fences a producer whose transaction has merely timed out in an outage.

Invariants:

- The progress is acted on only if it was read after the present producer fenced all others.
- A writer's first transaction copies the progress before it. A writer that finds another's record
  after its own has been replaced, and writes no more.
"""

import secrets
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from typing import Any, NamedTuple

import trio
from trio.to_thread import run_sync

from .. import InvalidConfigError
from ._errors import BrokerError
from ._kafka_client import KafkaClient
from ._sink import Outage, Retry, Sink, SinkRecord, fenced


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
        self._client.forget_offsets()
        outage = Outage("Kafka")
        while True:
            try:
                await self._fence_others()
                await run_sync(self._client.partitions, self._topic, True)
                progress = (await self._read()).progress
                await self._commit([], progress)
                return progress or None
            except Retry as reason:
                await outage.wait(reason)  # noqa: ASYNC120 - a cancellation may replace it

    async def write(self, records: Sequence[tuple[SinkRecord, str]], progress: str) -> None:
        before, outage, in_doubt = self._count, Outage("Kafka"), False
        while self._count == before:
            try:
                if in_doubt:
                    await self._read_own()  # Or the next line would fence a rightful successor.
                    await self._fence_others()
                    self._count, in_doubt = (await self._read_own()).number, False
                else:
                    await self._commit([record for record, _ in records], progress)
            except Retry as reason:
                in_doubt = True
                await outage.wait(reason)  # noqa: ASYNC120 - a cancellation may replace it

    async def check_fence(self) -> None:
        with suppress(Retry):
            await self._read_own()

    async def _fence_others(self) -> None:
        await run_sync(self._client.fence, f"gpool-relay-{self._prefix}")

    async def _commit(self, records: list[SinkRecord], progress: str) -> None:
        state = f"gpool1 {self._writer} {self._count + 1} {progress}".encode()
        try:
            await run_sync(self._client.commit, records, self._topic, state)
        except Retry:
            raise
        except BaseException:
            with trio.CancelScope(shield=True):  # It has a short timeout of its own.
                await run_sync(self._client.abort)
            raise
        self._count += 1

    async def _read(self) -> _State:
        if (value := await run_sync(self._client.read_last, self._topic)) is None:
            return _State()
        match value.decode(errors="replace").split(" ", 3):
            case ["gpool1", writer, number, progress] if number.isdecimal():
                return _State(writer, int(number), progress)
        raise BrokerError(
            f"cannot read the last record of the Kafka topic {self._topic!r}: it is not a relay's, "
            "or was written by a later version of gpool"
        )

    async def _read_own(self) -> _State:
        if (state := await self._read()).writer != self._writer:
            raise fenced(f"the Kafka topics under {self._prefix!r}")
        return state


def open_sink(config: Mapping[str, Any]) -> AbstractAsyncContextManager[Sink, None]:
    if not isinstance(config, Mapping) or not config.get("bootstrap.servers"):
        raise InvalidConfigError(
            "config must be a dict, such as {'bootstrap.servers': 'host:9092'}"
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
        await run_sync(client.connect)
        yield KafkaSink(client)
    finally:
        with trio.CancelScope(shield=True):  # It has a short timeout of its own.
            await run_sync(client.close)
