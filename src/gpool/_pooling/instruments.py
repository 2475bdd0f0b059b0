"""Calling the user's instruments, without letting one harm the pool."""

import warnings
from collections.abc import Callable
from typing import Any

from .._nursery import Background
from .config import Config
from .slot import Slot


class Instruments:
    def __init__(self, config: Config, background: Background) -> None:
        self.installed = config.instruments  # Hot paths test this before building a record.
        self._pool_name = config.name
        self._background = background

    def tell(
        self, method: str, kind: Callable[..., object], slot: Slot[Any] | None, **fields: object
    ) -> None:
        if slot is not None:
            fields["backend_pid"] = slot.backend_pid
        record = kind(pool_name=self._pool_name, **fields)
        for instrument in tuple(self.installed):
            try:
                getattr(instrument, method)(record)
            except Exception as error:
                self.installed[:] = [each for each in self.installed if each is not instrument]
                name = type(instrument).__name__
                self.warn(RuntimeWarning(f"{name}.{method} raised {error!r}; it is now disabled"))

    def warn(self, warning: Warning) -> None:
        try:
            warnings.warn(warning, stacklevel=2)
        except Warning as error:
            # Warnings are errors here. Raise it from the pool's block, not mid-bookkeeping.
            self._background.start_soon(_raise, error)


async def _raise(error: Exception) -> None:  # noqa: ASYNC124 - runs as a task
    raise error
