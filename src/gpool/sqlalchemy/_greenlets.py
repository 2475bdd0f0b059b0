"""SQLAlchemy's `greenlet_spawn`, with greenlets that are used again.

CPython maps memory for each new greenlet's frames, and unmaps it at the end. For a short statement
that is a tenth of the whole cost, or more.

Invariants:

- A greenlet is idle only between calls, and then refers to nothing of the last one.
- It stays in the thread that made it.
"""

import re
import threading
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from greenlet import getcurrent, greenlet  # type: ignore[import-untyped,unused-ignore]
from sqlalchemy import __version__
from sqlalchemy.exc import AwaitRequired

T = TypeVar("T")

# Earlier releases accept only greenlets of their own making.
ACCEPTED = [int(part) for part in re.findall(r"\d+", __version__)] >= [2, 0, 31]

_MOST_IDLE = 100
_RETURNED = object()


class _Greenlet(greenlet):  # type: ignore[misc,unused-ignore]
    __sqlalchemy_greenlet_provider__ = True  # SQLAlchemy's `await_` works only where it finds this.

    def __init__(self) -> None:
        super().__init__(_serve)
        self.box: list[Any] = []  # A call goes in and its result comes out, so no frame keeps them.


class _Idle(threading.local):
    def __init__(self) -> None:
        self.greenlets: list[_Greenlet] = []


_idle = _Idle()


def _serve(box: list[Any]) -> None:
    """An error ends the greenlet, and comes out of its parent's `switch`."""
    while True:
        box.append(box.pop()())
        getcurrent().parent.switch(_RETURNED)  # type: ignore[union-attr,unused-ignore]


async def greenlet_spawn(
    fn: Callable[..., T], *args: Any, _require_await: bool = False, **options: Any
) -> T:
    """Return what `fn` returns, and await on its behalf whatever it passes to `await_`."""
    idle = _idle.greenlets
    worker = idle.pop() if idle else _Greenlet()
    worker.parent = caller = getcurrent()
    worker.gr_context = caller.gr_context
    worker.box.append(partial(fn, *args, **options))
    request = worker.switch(worker.box)
    while request is not _RETURNED:
        _require_await = False
        try:
            answer = await request
        except BaseException as error:  # noqa: ASYNC103 - it is raised inside the greenlet
            request = worker.throw(type(error), error, error.__traceback__)
        else:
            request = worker.switch(answer)
    result: T = worker.box.pop()
    worker.gr_context = None
    if len(idle) < _MOST_IDLE:
        idle.append(worker)
    if _require_await:
        raise AwaitRequired("this call should have waited for the database, and did not")
    return result
