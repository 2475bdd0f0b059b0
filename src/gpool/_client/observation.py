"""Telling instruments about a statement."""

from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import trio

from .._instrument import StatementFinished, StatementStarted
from .._pooling.instruments import Instruments

T = TypeVar("T")

Finish = Callable[[BaseException | None], None]


def observe(instruments: Instruments, backend_pid: int, sql: str) -> Finish:
    """Report a statement's start, and return the function that reports its end."""
    started = trio.current_time()
    instruments.report("statement_started", StatementStarted, backend_pid=backend_pid, sql=sql)

    def finish(error: BaseException | None) -> None:
        instruments.report(
            "statement_finished",
            StatementFinished,
            backend_pid=backend_pid,
            sql=sql,
            duration=trio.current_time() - started,
            error=error,
        )

    return finish


class Observation:
    """For a statement that finds its connection late, and may have to try a second one."""

    def __init__(self, instruments: Instruments) -> None:
        self._instruments = instruments
        self._finish: Finish | None = None

    def start(self, backend_pid: int, sql: str) -> None:
        self._finish = self._finish or observe(self._instruments, backend_pid, sql)

    def finish(self, error: BaseException | None) -> None:
        if self._finish is not None:
            self._finish(error)


async def observed(finish: Finish, fn: Callable[..., Awaitable[T]], *args: Any) -> T:
    try:
        result = await fn(*args)
    except BaseException as error:
        finish(error)
        raise
    finish(None)
    return result
