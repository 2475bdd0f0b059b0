"""A reader's input, lent to a loop that has caught up.

Waking the reader, only for it to wake the loop, is a third of a change's delay. So a loop
with nothing to do waits for input itself, and runs the reader's sync step. The reader takes
the input back once the loop falls behind or anything unusual happens.

Invariants:

- The reader does nothing while the loan lasts, and the loop does nothing with it afterwards.
- A cancelled `draw` has read nothing.
- An error in a step is raised in the reader's task, as if it had taken that step itself.
"""

from collections.abc import Awaitable, Callable

import trio
from trio.lowlevel import enable_ki_protection

PATIENCE = 0.25  # How long a busy loop may leave the input unread.


class Loan:
    """`wake` makes `wait` raise `ClosedResourceError`. `step` returns 0 unless it is unusual."""

    def __init__(
        self, wait: Callable[[], Awaitable[None]], wake: Callable[[], None], step: Callable[[], int]
    ) -> None:
        self.open = True
        self.waiting = False
        self.stepping = False
        self._wait, self._wake, self._step = wait, wake, step
        self._status = 0
        self._error: BaseException | None = None
        self._scope = trio.CancelScope()
        self._drawn: trio.Event | None = None

    async def wait_until_returned(self) -> int:
        """For the reader. Returns or raises what the last step did."""
        try:
            with self._scope:
                await trio.sleep(PATIENCE)
                while self.waiting:  # An idle stream needs no timer.
                    self._drawn = trio.Event()
                    await self._drawn.wait()
                    await trio.sleep(PATIENCE)
        finally:
            self.end()
        if self._error is not None:
            raise self._error
        return self._status

    @enable_ki_protection  # Ctrl-C inside a step would lose what it had taken from the input.
    async def draw(self) -> None:
        """For the loop. Takes one step once there is input, unless the loan ends first."""
        self.waiting = True
        try:
            await self._wait()
        except trio.ClosedResourceError:
            self.end()
        except BaseException:
            self.end()
            raise
        self.waiting = False
        if not self.open:
            return
        self.stepping = True
        try:
            self._status = self._step()
        except BaseException as error:  # noqa: ASYNC103 - the reader must not go on after any
            self._error = error
        self.stepping = False
        if self._status or self._error is not None:
            self.end()
        elif self._drawn is not None:
            self._drawn.set()
            self._drawn = None

    def end(self) -> None:
        if self.open:
            self.open = False
            self._scope.cancel()
            if self.waiting:
                self._wake()
