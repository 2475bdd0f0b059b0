"""Waiting for the answer to something that can no longer be taken back."""

from collections.abc import Awaitable, Callable
from typing import TypeVar

import psycopg
import trio

from ..._errors import CommitUnknownError
from .._wire.cancel import cancel_until
from .session import Session

T = TypeVar("T")


async def await_outcome(
    session: Session, answer: Callable[[], Awaitable[T]], *, commits: bool, interrupt: bool
) -> T:
    """Return `answer()`, which must be safe to call again after a cancellation.

    Once cancelled, this waits `cleanup_timeout` longer, and with `interrupt` asks the
    server to stop. If the work `commits`, a missing answer is `CommitUnknownError`.
    The link may be closed on return, so `answer` must load any results itself.
    """
    try:
        try:
            return await answer()
        except trio.Cancelled:
            with trio.move_on_after(session.cleanup_timeout) as scope:
                scope.shield = True
                try:
                    rest = _interrupted(session, answer) if interrupt else answer()
                    return await rest  # noqa: ASYNC104 - the next checkpoint raises it again
                except psycopg.errors.QueryCanceled:
                    pass
            if commits and scope.cancelled_caught:
                raise _unknown("no answer came within cleanup_timeout") from None  # noqa: ASYNC104
            raise
    except psycopg.Error as error:
        if commits and _is_lost(error):
            raise _unknown("the connection was lost before the answer came") from error
        raise


def _is_lost(error: psycopg.Error) -> bool:
    """Whether the error is anything but the server's own verdict on the work."""
    return isinstance(error, psycopg.OperationalError) and (
        error.diag.severity_nonlocalized != "ERROR" or (error.sqlstate or "").startswith("08")
    )


def _unknown(why: str) -> CommitUnknownError:
    return CommitUnknownError(f"the commit may or may not have taken effect: {why}")


async def _interrupted(session: Session, answer: Callable[[], Awaitable[T]]) -> T:
    answers: list[T] = []
    errors: list[psycopg.Error] = []

    async def ended() -> None:
        try:
            answers.append(await answer())
        except psycopg.Error as error:
            errors.append(error)

    try:
        await cancel_until(session.pgconn.cancel_conn(), ended)
    except psycopg.OperationalError:
        # The request failed part-way and may yet arrive, so nothing else may run here.
        try:
            return await answer()
        finally:
            session.link.close()
    except BaseException:
        session.link.close()
        raise
    if errors:
        raise errors[0]
    return answers[0]
