"""Messages for the slips that a first program makes."""

from contextlib import AbstractAsyncContextManager
from types import TracebackType
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import trio

T = TypeVar("T")


class AsyncWithOnly:
    """A base for what must be entered: any other use says so, instead of half working."""

    __slots__ = ()
    _usage: str

    # Hidden from type checkers, which should go on rejecting these uses.
    if not TYPE_CHECKING:

        def _refuse(self, *_):
            raise TypeError(f"this must be entered first: write `async with {self._usage}:`")

        __await__ = __aiter__ = __enter__ = __exit__ = _refuse

        def __getattr__(self, name):
            raise AttributeError(f"no {name!r} here: write `async with {self._usage}:` first")


def already_entered(usage: str) -> trio.BusyResourceError:
    return trio.BusyResourceError(
        f"this block is open already, perhaps in another task: write `async with {usage}:` in each"
    )


class Opening(AsyncWithOnly, Generic[T]):
    """Guards a context manager that owns tasks."""

    def __init__(self, manager: AbstractAsyncContextManager[T], usage: str) -> None:
        self._usage = usage
        self._manager = manager

    @trio.lowlevel.enable_ki_protection
    async def __aenter__(self) -> T:
        if not trio.lowlevel.in_trio_task():
            raise RuntimeError(
                "gpool runs on trio, not asyncio: start the program with trio.run(), "
                "or choose your framework's trio worker"
            )
        return await self._manager.__aenter__()

    @trio.lowlevel.enable_ki_protection
    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> Any:  # Only a third party's vendor can swallow an error, so ours are typed as not.
        return await self._manager.__aexit__(kind, error, traceback)  # noqa: ASYNC102
