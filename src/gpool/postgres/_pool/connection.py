"""A lease of a session, as the program sees it. It is dead once released; the session lives on."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from typing import Any, TypeVar

import psycopg
import trio
from psycopg.adapt import AdaptersMap
from psycopg.types import TypeInfo
from trio.lowlevel import checkpoint_if_cancelled, current_task, enable_ki_protection

from ..._notification import Notification
from ..._pooling.core import Core
from ..._pooling.slot import Slot
from .._sql.names import quote
from . import custom_types, diagnosis, sqltext
from .begin import Begin
from .executor import Executor
from .observation import observed
from .session import Session
from .sqltext import CONTINUED, Query
from .statements import run, run_script
from .transaction import Transaction, TransactionBlock

T = TypeVar("T")

_FAIL_TRANSACTION = b"DO $$BEGIN RAISE 'a statement of this transaction was abandoned'; END$$"


class Connection(Executor):
    """A connection on loan, from `async with pool.acquire() as conn`.

    One task may use it at a time. It is also a psycopg adapter context.
    """

    __slots__ = ("_busy", "_core", "_released", "_session", "_slot", "_transactions")

    def __init__(self, core: Core[Session], slot: Slot[Session]) -> None:
        self._core = core
        self._slot = slot
        self._session = slot.conn
        self._transactions: list[Transaction] = []
        self._busy = False
        self._released = False

    def __repr__(self) -> str:
        state = "" if self._is_lent() else ", released"
        return f"<gpool.postgres.Connection to backend {self.backend_pid}{state}>"

    @property
    def backend_pid(self) -> int:
        """The process that serves this connection. Behind a pooler, a number that it made up."""
        return self._slot.backend_pid

    @property
    def adapters(self) -> AdaptersMap:
        """This connection's own adapters. Changes outlast the lease: make them in a hook."""
        self._check_lent()
        return self._session.converter.adapters

    @property
    def connection(self) -> psycopg.Connection[Any]:
        """For psycopg's adapters, which expect it of a context. It runs no statements."""
        self._check_lent()
        return self._session.converter.connection

    @enable_ki_protection
    def release(self) -> None:
        """Give the connection back. If another task is in the middle of using it, discard it."""
        self._end()

    @enable_ki_protection
    def discard(self) -> None:
        """Close the connection instead of giving it back, cancelling any statement on it."""
        self._end(discard=True)

    async def register_type(self, name: str, python_type: type | None = None) -> TypeInfo:
        """Look up a type, and teach this connection an enum, composite, range or hstore.

        An enum loads as `python_type`, matched by value and then by name, or else as `str`.
        A composite loads as `python_type(*fields)`, or else as a named tuple.
        """
        return await self._call(custom_types.register, custom_types.LOOK_UP, name, python_type)

    async def listen(self, channel: str) -> None:
        """Listen on a channel until the lease ends. In a transaction, from when that commits."""
        sql = f"LISTEN {quote(channel, 'channel name')}"
        await self._call(_listen, sql, self._slot.last_statement is None)

    async def unlisten(self, channel: str) -> None:
        """Stop listening on a channel. What has already arrived is still delivered."""
        await self.execute(f"UNLISTEN {quote(channel, 'channel name')}")

    @enable_ki_protection
    async def wait_for_notification(self) -> Notification:
        """Return the next notification. None is lost between calls, or by cancelling one."""
        await self._enter()
        try:
            await trio.lowlevel.checkpoint()
            self._session.listened = True
            while (notification := self._session.next_notification()) is None:
                await self._session.link.read()
            return notification
        except BaseException as error:
            self._explain(error)
            raise
        finally:
            self._leave()

    @enable_ki_protection
    async def _call(self, operation: Callable[..., Awaitable[T]], sql: Query, *args: Any) -> T:
        session, slot = self._session, self._slot
        await self._enter(True, operation is not run)
        in_transaction = self._transactions or session.in_transaction
        try:
            await checkpoint_if_cancelled()
            if sql is CONTINUED:
                return await operation(session, *args)
            if type(sql) is not str:
                sql = sqltext.render(sql, session.converter)
            slot.last_statement = sql
            if self._core.instruments.installed:
                return await observed(self._core, slot, operation, sql, args)
            return await operation(session, sql, *args)
        except BaseException as error:
            if in_transaction and (session.link.busy or isinstance(error, trio.Cancelled)):
                self._doom()
            self._explain(error)
            raise
        finally:
            self._leave()

    async def _borrow(self) -> tuple[Connection, bool]:
        return self, False

    def _transaction(self, begin: Begin) -> AbstractAsyncContextManager[Transaction, None]:
        return TransactionBlock(self, begin)

    def _is_lent(self) -> bool:
        return not self._released and self._slot.fate is None

    def _check_lent(self) -> None:
        self._core.check_process()
        if self._released or self._slot.fate is not None:
            raise diagnosis.gone(self._core, self._slot)

    def _check_free(self) -> None:
        if self._released or self._slot.fate is not None or self._core.process.forked:
            self._check_lent()
        if self._busy:
            raise trio.BusyResourceError(
                "this connection is in use, by another task or by a query or copy_out block "
                "that is still open. Give each its own: pool.acquire(), or pool.fetch()"
            )

    async def _enter(self, cancel_dooms: bool = True, begin: bool = True) -> None:
        """Get the session to oneself, until `_leave`. A checkpoint only if it must wait.

        With `begin` off, the caller sees to a BEGIN that is owed.
        """
        self._check_free()
        self._core.leases.assign(self._slot, current_task())
        self._busy = True
        level = self._transactions[-1] if self._transactions else None
        try:
            if self._is_recovering():
                await self._recovered()
                self._check_lent()
            if level is not None:
                level._check_usable()
                if begin and self._session.begin_owed:
                    await self._session.begin_if_owed()
                    level._check_open()
        except BaseException as error:
            if level and level._open and cancel_dooms and isinstance(error, trio.Cancelled):
                self._doom()
            self._leave()
            self._explain(error)
            raise

    def _leave(self) -> None:
        self._busy = False
        if self._session.owed or self._session.link.busy:
            self._recover_soon()

    def _doom(self) -> None:
        """Fail the innermost transaction, whether or not the server has noticed anything."""
        if self._transactions:
            self._transactions[-1]._doomed = True
        elif self._is_lent():  # Begun by raw SQL, so only the server can hold the mark.
            self._session.owe(_FAIL_TRANSACTION)

    def _explain(self, error: BaseException) -> None:
        diagnosis.explain(self._core, self._slot, error)

    def _is_recovering(self) -> bool:
        return self._slot.chore is not None

    def _recover_soon(self) -> None:
        if not self._busy and self._is_lent():  # If it is busy, `_leave` comes back here.
            self._core.stock.recover(self._slot)

    async def _recovered(self) -> None:
        if not self._released and (chore := self._slot.chore) is not None:
            await chore.done.wait()

    def _end(self, discard: bool = False, just_used: bool = False) -> None:
        if not self._released:
            self._core.check_process()
            self._released = True
            self._give_back(discard or self._busy, just_used)

    def _give_back(self, discard: bool, just_used: bool) -> None:
        if discard:
            self._core.revoke(self._slot, "evicted")
        else:
            self._core.release(self._slot, just_used)


class NewConnection(Connection):
    """What `after_connect` gets. It is not in the pool yet, so it does its own recovering."""

    __slots__ = ()

    def _is_recovering(self) -> bool:
        return self._session.needs_recovery

    def _recover_soon(self) -> None:
        pass

    async def _recovered(self) -> None:
        if not self._released:
            await self._session.recover()

    def _give_back(self, discard: bool, just_used: bool) -> None:
        if discard:
            self._session.link.close()


async def _listen(session: Session, sql: str, first_of_lease: bool) -> None:
    if first_of_lease:
        await session.unlisten_all()  # An earlier lease may have listened unseen, in a function.
    await run_script(session, sql)
