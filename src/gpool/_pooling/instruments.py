"""A pool's instruments, whose records all carry its name."""

from collections.abc import Callable
from typing import Any

from .._nursery import Background
from .._observers import Observers
from .config import Config
from .slot import Slot


class Instruments:
    def __init__(self, config: Config, background: Background) -> None:
        self._observers = Observers(config.instruments, background)
        self._pool_name = config.name
        self.installed = self._observers.installed
        self.warn = self._observers.warn

    def tell(
        self, method: str, kind: Callable[..., object], slot: Slot[Any] | None, **fields: object
    ) -> None:
        if slot is not None:
            fields["backend_pid"] = slot.backend_pid
        self._observers.tell(method, kind(pool_name=self._pool_name, **fields))
