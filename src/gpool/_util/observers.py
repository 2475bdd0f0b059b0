"""Calling the user's instruments and giving warnings, without letting either harm gpool."""

import warnings
from collections.abc import Iterable

from .._api.errors import InvalidConfigError
from .._api.instrument import Instrument
from .nursery import Background


def check_instruments(given: object) -> list[Instrument]:
    """Return the value of an `instruments` option as a list."""
    found = list(given) if isinstance(given, Iterable) else None
    if found is None or not all(isinstance(each, Instrument) for each in found):
        raise InvalidConfigError(
            f"instruments must be a list of gpool.Instrument instances, not {given!r}"
        )
    return found


class Observers:
    """The instruments of one pool or subscriber. No method here raises or waits."""

    def __init__(self, instruments: Iterable[Instrument], background: Background) -> None:
        self.installed = list(instruments)  # Fast paths test this before they build a record.
        self._background = background

    def tell(self, method: str, record: object) -> None:
        """Call `method` of each instrument, and disable any that raises."""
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
            # The program treats warnings as errors. Raising here would interrupt our
            # bookkeeping, so the error comes out of the owner's `async with` block instead.
            self._background.start_soon(_raise, error)


async def _raise(error: Exception) -> None:  # noqa: ASYNC124 - runs as a task
    raise error
