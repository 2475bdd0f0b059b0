"""Telling instruments about a statement."""

from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import trio

from .._api.instrument import StatementFinished, StatementStarted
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


async def observed(finish: Finish, fn: Callable[..., Awaitable[T]], *args: Any) -> T:
    try:
        result = await fn(*args)
    except BaseException as error:
        finish(error)
        raise
    finish(None)
    return result
