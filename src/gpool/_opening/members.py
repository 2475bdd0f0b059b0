"""An engine's members of one kind: those that it opened, and those that it adopted."""

from contextlib import AbstractAsyncContextManager, suppress
from typing import Generic, Protocol, TypeVar

import trio

from .._api.errors import InvalidConfigError, NotRegisteredError, PoolClosedError
from .._util import checks
from .._util.nursery import Background


class _Closeable(Protocol):
    async def aclose(self) -> None: ...


M = TypeVar("M", bound=_Closeable)


class _Host(Generic[M]):
    """A task that stays inside a member's `async with` block until told to leave."""

    def __init__(self, manager: AbstractAsyncContextManager[M], background: Background) -> None:
        self.member: M | None = None
        self.error: Exception | None = None
        self.settled = trio.Event()  # Open, or failed to.
        self._leave = trio.Event()
        self._left = trio.Event()
        self._scope = background.start_soon(self._run, manager, name="gpool engine member")

    async def _run(self, manager: AbstractAsyncContextManager[M]) -> None:
        try:
            async with manager as self.member:
                self.settled.set()
                await self._leave.wait()
        except Exception as error:
            self.error = error
        finally:
            self.settled.set()
            self._left.set()

    async def aclose(self) -> None:
        self._leave.set()
        try:
            if self.member is not None:
                await self._left.wait()
        finally:
            self._scope.cancel()
            with trio.CancelScope(shield=True):  # A cancelled member bounds its own teardown.
                await self._left.wait()
        if self.error is not None:
            raise self.error


class Members(Generic[M]):
    def __init__(self, kind: str, background: Background) -> None:
        self.by_name: dict[str, M] = {}
        self.closed = False
        self._kind = kind
        self._background = background
        self._hosts: list[_Host[M]] = []

    def get(self, name: str) -> M:
        if name not in self.by_name:
            known = ", ".join(map(repr, self.by_name)) or "none"
            raise NotRegisteredError(f"the engine has no {self._kind} {name!r}; it has {known}")
        return self.by_name[name]

    def add(self, name: str, member: M) -> None:
        self._check(name)
        if not hasattr(member, "aclose"):
            raise InvalidConfigError(
                f"expected an open {self._kind}: pass what `async with` gives, "
                f"or call engine.open_{self._kind}(name, conninfo)"
            )
        self.by_name[name] = member

    async def open(self, name: str, manager: AbstractAsyncContextManager[M]) -> M:
        self._check(name)
        self._hosts.append(host := _Host(manager, self._background))
        try:
            await host.settled.wait()
            self._check(name)
            if host.member is None:
                raise host.error or PoolClosedError("the engine is closed")
        except BaseException:
            with suppress(Exception, trio.Cancelled):
                await self._close(host)  # noqa: ASYNC102 - shields itself
            raise
        self.by_name[name] = host.member
        return host.member

    async def remove(self, name: str) -> None:
        member = self.get(name)
        del self.by_name[name]
        host = next((host for host in self._hosts if host.member is member), None)
        await (member.aclose() if host is None else self._close(host))

    async def close_all(self) -> list[Exception]:
        """Close all side by side, and return the failures. A cancellation only hurries them."""
        failures: list[Exception] = []

        async def close(member: _Closeable) -> None:
            try:
                await member.aclose()
            except Exception as error:
                failures.append(error)

        hosted = {id(host.member) for host in self._hosts}
        adopted = {id(each): each for each in self.by_name.values() if id(each) not in hosted}
        members: list[_Closeable] = [*self._hosts, *adopted.values()]
        self.by_name.clear()
        try:
            async with trio.open_nursery() as nursery:
                for member in members:
                    nursery.start_soon(close, member)
        except* trio.Cancelled:  # noqa: ASYNC103 - it returns at the next checkpoint
            pass
        return failures

    async def _close(self, host: _Host[M]) -> None:
        try:
            await host.aclose()
        finally:
            with suppress(ValueError):
                self._hosts.remove(host)

    def _check(self, name: str) -> None:
        checks.text("name", name)
        if self.closed:
            raise PoolClosedError("the engine is closed")
