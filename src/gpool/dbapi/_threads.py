"""Running blocking calls in threads that nothing has to wait for.

`trio.to_thread` does not fit: some drivers must stay in the thread that connected, and a call
that its caller has abandoned must still be waited for by whoever cleans up.

Invariants:

- A thread touches trio's objects only through `run_sync_soon`.
- Every thread is a daemon, so one that never returns cannot keep the process from ending.
"""

import contextvars
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import Any, Generic, TypeVar

import outcome
import trio

T = TypeVar("T")


class Job(Generic[T]):
    """One call. Any number of tasks may wait for it, and a cancelled wait loses nothing."""

    __slots__ = ("_call", "_outcome", "_token", "done")

    def __init__(self, fn: Callable[..., T], *args: Any) -> None:
        self._call = partial(contextvars.copy_context().run, fn, *args)
        self._token = trio.lowlevel.current_trio_token()
        self._outcome: outcome.Outcome[T] | None = None
        self.done = trio.Event()

    def run(self) -> None:
        """Make the call. This is the only method for the other thread."""
        result = outcome.capture(self._call)
        with suppress(trio.RunFinishedError):
            self._token.run_sync_soon(self._finish, result)

    def start_alone(self) -> None:
        """Make the call in a spare thread."""
        trio.lowlevel.start_thread_soon(self.run, lambda _: None, "gpool interrupt")

    def give_up(self, error: Exception) -> None:
        """End the waiting with `error`, though the call goes on."""
        self._finish(outcome.Error(error))

    def _finish(self, result: outcome.Outcome[T]) -> None:
        if not self.done.is_set():
            self._outcome = result
            self.done.set()

    @property
    def error(self) -> BaseException | None:
        return self._outcome.error if isinstance(self._outcome, outcome.Error) else None

    def result(self) -> T:
        """Return what the call returned, or raise what it raised. This works once."""
        result, self._outcome = self._outcome, None
        assert result is not None
        return result.unwrap()


class Worker:
    """A thread that runs jobs in order."""

    def __init__(self, name: str, on_exit: Callable[[], None]) -> None:
        self.exited = trio.Event()
        self._jobs: SimpleQueue[Job[Any] | None] = SimpleQueue()
        self._token = trio.lowlevel.current_trio_token()
        self._on_exit = on_exit
        self._finishing = False
        threading.Thread(target=self._serve, name=name, daemon=True).start()

    def submit(self, fn: Callable[..., T], *args: Any) -> Job[T]:
        self._jobs.put(job := Job(fn, *args))
        return job

    def finish(self, last: Callable[[], object]) -> None:
        """Have the thread end, after its present job and then `last`. May be called again."""
        if not self._finishing:
            self._finishing = True
            self.submit(last)
            self._jobs.put(None)

    def _serve(self) -> None:
        while (job := self._jobs.get()) is not None:
            job.run()
            del job  # An idle thread should not keep the last arguments and rows alive.
        with suppress(trio.RunFinishedError):
            self._token.run_sync_soon(self._note_exit)

    def _note_exit(self) -> None:
        self._on_exit()
        self.exited.set()


class Workers:
    """Keeps a pool's threads under its cap.

    The pool stops counting a connection that it could not close in time. If that one's thread
    is stuck in the driver, the server still counts it, so no other may take its place.
    """

    def __init__(self, cap: Callable[[], int]) -> None:
        self._cap = cap
        self._count = 0
        self._waiting = trio.lowlevel.ParkingLot()

    async def start(self, name: str) -> Worker:
        while self._count >= self._cap():
            await self._waiting.park()
        worker = Worker(name, self._note_exit)
        self._count += 1
        return worker

    def _note_exit(self) -> None:
        self._count -= 1
        self._waiting.unpark_all()
