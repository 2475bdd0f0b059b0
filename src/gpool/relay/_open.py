"""Opening a sink, which is when its broker's client is imported."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractAsyncContextManager, contextmanager
from typing import Any

from ._sink import Sink


def open_jetstream(
    servers: str | Iterable[str], *, stream: str, replicas: int = 1, **options: Any
) -> AbstractAsyncContextManager[Sink, None]:
    """Connect to NATS, for the length of an `async with` block. Needs the `nats` extra.

    Args:
        servers: One URL, or several. The rest of a cluster is discovered.
        stream: The JetStream stream, which `run` creates if it is missing.
        replicas: How many servers keep a stream that is created.
        **options: For `nats.connect`, such as `tls`, `user`, `password` or `user_credentials`.
    """
    with _needs("nats", "nats", "nats-py"):
        from . import _jetstream

    return _jetstream.open_sink(servers, stream, replicas, options)


def open_kafka(config: Mapping[str, Any]) -> AbstractAsyncContextManager[Sink, None]:
    """Connect to Kafka, for the length of an `async with` block. Needs the `kafka` extra.

    Args:
        config: librdkafka's settings for a producer: `bootstrap.servers`, and any others.
    """
    with _needs("confluent_kafka", "kafka", "confluent-kafka"):
        from . import _kafka

    return _kafka.open_sink(config)


@contextmanager
def _needs(module: str, extra: str, package: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] != module:
            raise
        raise ModuleNotFoundError(
            f"this sink needs its broker's client: install gpool's \"{extra}\" extra, "
            f"or pip install {package}",
            name=module,
        ) from None
