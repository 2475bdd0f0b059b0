"""Waiting for the answer to something that can no longer be taken back."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TypeVar

import psycopg
import trio

from ..._api.errors import CommitUnknownError
from .._wire.cancel import cancel_until
from .._wire.link import Link

T = TypeVar("T")

_WARNING_HIDDEN = b"""
SELECT FROM pg_catalog.current_setting('synchronous_standby_names') AS names
WHERE names <> '' AND pg_catalog.current_setting('client_min_messages') = 'error'
"""


async def await_outcome(
    link: Link,
    answer: Callable[[], Awaitable[T]],
    *,
    patience: float,
    commits: bool,
    interrupt: bool,
) -> T:
    """Return `answer()`, which must be safe to call again after a cancellation.

    Once cancelled, this waits `patience` seconds longer, and with `interrupt` asks the server
    to stop. If the work `commits`, a missing answer is `CommitUnknownError`. The link may be
    closed on return, so `answer` must load any results itself.
    """
    try:
        try:
            return await answer()
        except trio.Cancelled:
            with trio.move_on_after(patience, shield=True) as scope:
                with suppress(psycopg.errors.QueryCanceled):
                    rest = _interrupted(link, answer, commits) if interrupt else answer()
                    return await rest  # noqa: ASYNC104 - the next checkpoint raises it again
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


async def _interrupted(link: Link, answer: Callable[[], Awaitable[T]], commits: bool) -> T:
    answers: list[T] = []
    errors: list[Exception] = []

    async def ended() -> None:
        try:
            answers.append(await answer())
        except Exception as error:
            errors.append(error)

    try:
        await cancel_until(link.pgconn.cancel_conn(), ended)
    except psycopg.OperationalError:
        # The request failed part-way and may yet arrive, so nothing else may run here.
        try:
            return await answer()
        finally:
            link.hang_up()
    except BaseException:
        link.hang_up()
        raise
    if errors:
        raise errors[0]
    # If our cancel ended a wait for a standby, the server's only word of it is a warning.
    if commits and (await link.execute(_WARNING_HIDDEN))[0].ntuples:
        raise _unknown("the cancel may have ended its wait for a synchronous standby")
    return answers[0]
