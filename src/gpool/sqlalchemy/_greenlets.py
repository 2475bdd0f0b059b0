"""SQLAlchemy's `greenlet_spawn`, with greenlets that are used again.

CPython maps memory for each new greenlet's frames, and unmaps it at the end. For a short statement
that is a tenth of the whole cost, or more.

Invariants:

- A greenlet is idle only between calls, and then refers to nothing of the last one.
- It stays in the thread that made it.
"""

import threading
from collections.abc import Callable
from functools import partial, update_wrapper
from types import FunctionType
from typing import Any, TypeVar

from greenlet import getcurrent, greenlet  # type: ignore[import-untyped,unused-ignore]
from sqlalchemy.exc import AwaitRequired

T = TypeVar("T")
C = TypeVar("C", bound=type)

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


def reusing_greenlets(cls: C) -> C:
    """Give `cls` copies of its base's methods that call the `greenlet_spawn` above.

    A copy runs SQLAlchemy's own code, and differs only in what that one global name means.
    """
    for name, method in vars(cls.__mro__[1]).items():
        if name in vars(cls) or not isinstance(method, FunctionType):
            continue
        if "greenlet_spawn" in method.__code__.co_names:
            names = method.__globals__ | {"greenlet_spawn": greenlet_spawn}
            copy = FunctionType(
                method.__code__, names, name, method.__defaults__, method.__closure__
            )
            copy.__kwdefaults__ = method.__kwdefaults__
            setattr(cls, name, update_wrapper(copy, method))
    return cls
