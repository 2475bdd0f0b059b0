"""The nursery behind every pool, subscriber and engine.

It differs from a plain one in three ways. Its tasks are shielded, so they still serve a
body that is cleaning up after a cancellation. They run in the owner's context, whoever
starts them. And an error from the body comes out as itself, not in a group.
"""

import contextvars
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import TypeVarTuple

import trio

Args = TypeVarTuple("Args")


def without_cancellations(error: BaseException) -> BaseException | None:
    """Return the rest of `error`, or `None`. A nursery raises its `Cancelled`s in a group."""
    if isinstance(error, BaseExceptionGroup):
        return error.split(trio.Cancelled)[1]
    return None if isinstance(error, trio.Cancelled) else error


class Background:
    """Starts tasks that run until they return, or until their owner's block has ended."""

    def __init__(self, nursery: trio.Nursery) -> None:
        self._nursery = nursery
        self._context = contextvars.copy_context()
        self._scopes: set[trio.CancelScope] = set()
        self._stopping = False

    def start_soon(
        self, fn: Callable[[*Args], Awaitable[object]], *args: *Args, name: str | None = None
    ) -> trio.CancelScope:
        """Start `fn(*args)`, and return the scope that cancels it alone."""
        scope = trio.CancelScope(shield=True)
        if self._stopping:
            scope.cancel()

        # Protected, so that Ctrl-C goes to the main task instead of crashing this one.
        @trio.lowlevel.enable_ki_protection
        async def run() -> None:
            with scope:
                try:
                    await fn(*args)
                finally:
                    self._scopes.remove(scope)

        self._context.run(lambda: self._nursery.start_soon(run, name=name or fn))
        self._scopes.add(scope)
        return scope

    def stop(self) -> None:
        self._stopping = True
        for scope in self._scopes:
            scope.cancel()


@asynccontextmanager
@trio.lowlevel.enable_ki_protection
async def open_background() -> AsyncIterator[Background]:
    """Yield a `Background`; on the way out, cancel its tasks and wait for them."""
    errors: list[BaseException] = []
    try:
        async with trio.open_nursery() as nursery:
            background = Background(nursery)
            try:
                yield background
            except BaseException as error:  # noqa: ASYNC103 - raised below
                errors.append(error)
            background.stop()
            # Keeps an outer cancellation from being added to the body's own outcome.
            nursery.cancel_scope.shield = True
    except BaseExceptionGroup as group:
        # A task crashed, or Ctrl-C came during the wait. That is what cancelled the body.
        errors = [e for e in map(without_cancellations, errors) if e is not None]
        errors += group.exceptions
    try:
        if len(errors) > 1:
            raise BaseExceptionGroup("errors in a gpool block and its tasks", errors)
        if errors:
            raise errors[0]
    finally:
        errors.clear()  # The traceback holds this frame, which would make a cycle.
