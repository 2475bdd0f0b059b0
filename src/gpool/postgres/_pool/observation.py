"""Telling instruments about a statement."""

from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from ..._instrument import StatementFinished, StatementStarted
from ..._pooling.core import Core
from ..._pooling.slot import Slot
from .session import Session

T = TypeVar("T")


def observe(
    core: Core[Session], slot: Slot[Session], sql: str
) -> Callable[[BaseException | None], None]:
    """Report a statement's start, and return the function that reports its end."""
    tell, started = core.instruments.tell, core.now()
    tell("statement_started", StatementStarted, slot, sql=sql)

    def finish(error: BaseException | None) -> None:
        took = core.now() - started
        tell("statement_finished", StatementFinished, slot, sql=sql, duration=took, error=error)

    return finish


async def observed(
    core: Core[Session],
    slot: Slot[Session],
    operation: Callable[..., Awaitable[T]],
    sql: str,
    args: tuple[Any, ...],
) -> T:
    finish = observe(core, slot, sql)
    try:
        result = await operation(slot.conn, sql, *args)
    except BaseException as error:
        finish(error)
        raise
    finish(None)
    return result
