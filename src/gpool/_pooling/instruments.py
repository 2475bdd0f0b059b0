"""A pool's instruments, whose records all carry the pool's name."""

from collections.abc import Callable, Hashable

from .._util.nursery import Background
from .._util.observers import Observers
from .config import Config


class Instruments(Observers):
    def __init__(self, config: Config, background: Background) -> None:
        super().__init__(config.instruments, background)
        self._pool_name = config.name
        self._warned_of: set[Hashable] = set()

    def report(self, method: str, record: Callable[..., object], **fields: object) -> None:
        """Build a record from `fields`, and pass it to `method` of each instrument."""
        if self.installed:
            self.tell(method, record(pool_name=self._pool_name, **fields))

    def warn_once(self, cause: Hashable, message: str) -> None:
        if cause not in self._warned_of:
            self._warned_of.add(cause)
            self.warn(RuntimeWarning(message))
