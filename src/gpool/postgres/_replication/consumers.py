"""What gpool's own consumers may ask of a subscriber, beyond its public methods."""

from contextlib import AbstractAsyncContextManager
from dataclasses import replace
from typing import Any

from ...cdc import SlotLostError
from ...cdc._stream import BufferedStream
from .._catalog.publications import Published
from .._source.options import Config, read_request
from .._sql.oneshot import fetch
from .subscriber import Subscriber


def settings_of(subscriber: Subscriber) -> tuple[str, bool]:
    """Return the slot's name, and whether `schema_changes` is on."""
    config = subscriber._config
    return config.slot, config.schema_changes


def config_of(subscriber: Subscriber) -> Config:
    """For a consumer that makes connections of its own."""
    return subscriber._config


async def fetch_from_source(
    subscriber: Subscriber, sql: str, *args: object
) -> list[tuple[Any, ...]]:
    """Run a query on a new connection: to the primary, if the slot is on a standby."""
    return await subscriber._call(subscriber._config.control, fetch, sql, *args)


async def has_slot(subscriber: Subscriber) -> bool:
    try:
        await subscriber.slot_status()
    except SlotLostError:
        return False
    return True


async def published_tables(subscriber: Subscriber) -> Published:
    """Read the publication again, and return its tables."""
    publisher = subscriber._publisher
    await publisher.refresh()
    return publisher.published


def subscribe_raw(
    subscriber: Subscriber,
    *,
    after: str | None = None,
    snapshot: bool = False,
    manual_ack: bool = False,
    heartbeats: bool = False,
    buffer: int | None = None,
) -> AbstractAsyncContextManager[BufferedStream]:
    """Open an incremental stream of text values, whose loads come as `RawRows`."""
    config = subscriber._config
    flags = {"snapshot": snapshot, "manual_ack": manual_ack, "heartbeats": heartbeats}
    request = read_request(config, after, incremental=True, raw_rows=True, **flags)
    return subscriber._stream(replace(config, typed=False, buffer=buffer or config.buffer), request)
