"""The parts of one stream that outlive its links."""

from collections.abc import Callable
from dataclasses import dataclass

from ..._util.observers import Observers
from ...cdc._buffer import EventBuffer
from .._loading.loader import Loader
from .._source.options import Config, Request
from .._source.outage import Outage
from .._tracking.tracking import Tracking
from .lookups import Lookups


@dataclass(frozen=True)
class Parts:
    config: Config
    request: Request
    observers: Observers
    on_schema_change: Callable[[], None]
    buffer: EventBuffer
    outage: Outage
    lookups: Lookups
    loader: Loader
    tracking: Tracking
    """Used only under `schema_changes`."""

    @classmethod
    def assemble(
        cls,
        config: Config,
        request: Request,
        observers: Observers,
        on_schema_change: Callable[[], None],
    ) -> "Parts":
        buffer, outage = EventBuffer(config.buffer), Outage(config.reconnect_timeout)
        tracking = Tracking(config, observers.warn, lambda: buffer.acks.confirmable)
        lookups = Lookups(config, observers)
        loader = Loader(config, request, buffer, outage, observers, tracking)
        return cls(
            config, request, observers, on_schema_change, buffer, outage, lookups, loader, tracking
        )
