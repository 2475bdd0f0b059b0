"""A lease, as the program sees it. It is dead once released, while its session lives on."""

from typing import Any

import psycopg
import trio
from psycopg.adapt import AdaptersMap
from psycopg.types import TypeInfo
from trio.lowlevel import enable_ki_protection

from ..._api.notification import Notification
from ..._client import Lease
from .._session import custom_types
from .._session.session import PostgresSession
from .._sql.names import quote
from .executor import Executor


class Connection(Executor):
    """A connection on loan, from `async with pool.acquire() as conn`.

    One task may use it at a time. It is also a psycopg adapter context.
    """

    __slots__ = ()
    _runner: Lease[PostgresSession]

    def __repr__(self) -> str:
        state = "" if self._runner.is_held() else ", released"
        return f"<gpool.postgres.Connection to backend {self.backend_pid}{state}>"

    @property
    def backend_pid(self) -> int:
        """The process that serves this connection. Behind a pooler, a number that it made up."""
        return self._runner.session.backend_pid

    @property
    def adapters(self) -> AdaptersMap:
        """This connection's own adapters. Changes outlast the lease: make them in a hook."""
        self._runner.check_held()
        return self._runner.session.converter.adapters

    @property
    def connection(self) -> psycopg.Connection[Any]:
        """For psycopg's adapters, which expect it of a context. It runs no statements."""
        self._runner.check_held()
        return self._runner.session.converter.connection

    @enable_ki_protection
    def release(self) -> None:
        """Give the connection back. If another task is in the middle of using it, discard it."""
        self._runner.release()

    @enable_ki_protection
    def discard(self) -> None:
        """Close the connection instead of giving it back, cancelling any statement on it."""
        self._runner.release(discard=True)

    async def register_type(self, name: str, python_type: type | None = None) -> TypeInfo:
        """Look up a type, and teach this connection an enum, composite, range, domain or hstore.

        An enum loads as `python_type`, matched by value and then by name, or else as `str`.
        A composite loads as `python_type(*fields)`, or else as a named tuple.
        """
        return await self._runner.call(
            custom_types.register, custom_types.LOOK_UP, name, python_type
        )

    async def listen(self, channel: str) -> None:
        """Listen on a channel until the lease ends. In a transaction, from when that commits."""
        sql = f"LISTEN {quote(channel, 'channel name')}"
        await self._runner.call(PostgresSession.listen, sql, self._runner.is_unused)

    async def unlisten(self, channel: str) -> None:
        """Stop listening on a channel. What has already arrived is still delivered."""
        await self.execute(f"UNLISTEN {quote(channel, 'channel name')}")

    async def wait_for_notification(self) -> Notification:
        """Return the next notification. None is lost between calls, or by cancelling one."""
        session = self._runner.session

        async def wait() -> Notification:
            await trio.lowlevel.checkpoint()
            while (notification := session.next_notification()) is None:
                await session.wait_for_input()
            return notification

        return await self._runner.step(wait, dooms=False)
