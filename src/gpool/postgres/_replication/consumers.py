"""What gpool's own consumers may ask of a subscriber, beyond its public methods."""

from contextlib import AbstractAsyncContextManager
from dataclasses import replace
from typing import Any

from ...cdc import SlotLostError
from ...cdc._stream import BufferedStream
from .._catalog.publications import Published
from .._source.options import Config, read_request
from .._sql.oneshot import fetch
from .subscriber import Inside, Subscriber


def _inside(subscriber: Subscriber) -> Inside:
    return subscriber._inside()


def settings_of(subscriber: Subscriber) -> tuple[str, bool]:
    """Return the slot's name, and whether `schema_changes` is on."""
    config = config_of(subscriber)
    return config.slot, config.schema_changes


def config_of(subscriber: Subscriber) -> Config:
    """For a consumer that makes connections of its own."""
    return _inside(subscriber).config


async def fetch_from_source(
    subscriber: Subscriber, sql: str, *args: object
) -> list[tuple[Any, ...]]:
    """Run a query on a new connection: to the primary, if the slot is on a standby."""
    inside = _inside(subscriber)
    rows: list[tuple[Any, ...]] = await inside.call(inside.config.control, fetch, sql, *args)
    return rows


async def has_slot(subscriber: Subscriber) -> bool:
    try:
        await subscriber.slot_status()
    except SlotLostError:
        return False
    return True


async def published_tables(subscriber: Subscriber) -> Published:
    """Read the publication again, and return its tables."""
    publisher = _inside(subscriber).publisher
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
    config = config_of(subscriber)
    flags = {"snapshot": snapshot, "manual_ack": manual_ack, "heartbeats": heartbeats}
    request = read_request(config, after, incremental=True, raw_rows=True, **flags)
    return _inside(subscriber).stream(
        replace(config, typed=False, buffer=buffer or config.buffer), request
    )
