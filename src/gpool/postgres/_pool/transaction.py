"""Transactions and savepoints."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager, suppress
from typing import TYPE_CHECKING, Any, TypeVar

import trio
from psycopg import pq
from trio.lowlevel import checkpoint_if_cancelled, enable_ki_protection

from ..._errors import TransactionAbortedError, TransactionClosedError
from ..._misuse import AsyncWithOnly
from . import begin
from .begin import Begin
from .executor import Executor
from .loading import Load
from .sqltext import Query
from .statements import run

if TYPE_CHECKING:
    from .connection import Connection

T = TypeVar("T")

_FAILED = int(pq.TransactionStatus.INERROR)


class Transaction(Executor):
    """A transaction or a savepoint, from `async with x.transaction() as tx`."""

    __slots__ = ("_conn", "_doomed", "_open", "_savepoint")

    def __init__(self, conn: Connection, savepoint: bytes | None) -> None:
        self._conn = conn
        self._savepoint = savepoint
        self._open = True
        self._doomed = False  # Whatever the server says: a cancel may have come too late.

    def _check_open(self) -> None:
        if not self._open:
            raise TransactionClosedError("the transaction has been committed or rolled back")

    def _check_usable(self) -> None:
        """Refuse a statement that would otherwise run in no transaction, or in a broken one."""
        if not self._open:
            self._check_open()
        if self._doomed:
            raise TransactionAbortedError(
                "a statement was cancelled or abandoned part-way, so this transaction can "
                "only be rolled back. To survive that, run it in a savepoint: tx.transaction()"
            )
        if not self._conn._session.in_transaction:
            raise TransactionClosedError(
                "a COMMIT or ROLLBACK in the SQL has ended this transaction: call tx.commit() or "
                "tx.rollback() instead, or run such a script outside a transaction block"
            )

    def _call(  # type: ignore[override]  # Returns the connection's coroutine, to save a frame.
        self, operation: Callable[..., Awaitable[T]], sql: Query, *args: Any
    ) -> Awaitable[T]:
        self._check_open()
        return self._conn._call(operation, sql, *args)

    def _run(
        self, sql: Query, args: Sequence[object], prepare: bool, load: Load, into: Any
    ) -> Awaitable[Any]:
        self._check_open()
        return self._conn._call(run, sql, args, prepare, load, into)

    async def _borrow(self) -> tuple[Connection, bool]:
        self._check_open()
        return self._conn, False

    def _transaction(self, begin: Begin) -> AbstractAsyncContextManager[Transaction, None]:
        return TransactionBlock(self, begin)

    @enable_ki_protection
    async def commit(self) -> None:
        """Commit now, instead of at the end of the block.

        If cancelled before COMMIT is sent, this rolls back. After that it waits for the answer,
        and returns normally on success. `CommitUnknownError` means that none came within
        `cleanup_timeout` of the cancellation, or that the connection was lost.
        """
        self._check_open()
        conn = self._conn
        try:
            await conn._enter(begin=False)
        except trio.BusyResourceError:
            raise
        except BaseException:
            await self._abandon()  # noqa: ASYNC102 - raises no Cancelled
            raise
        try:
            try:
                await checkpoint_if_cancelled()
                if conn._session.pgconn.transaction_status == _FAILED:
                    raise TransactionAbortedError(
                        "a statement in the transaction failed, so it was rolled back. To go on "
                        "after an error, run that statement in a savepoint: tx.transaction()"
                    )
                await begin.commit(conn._session, self._savepoint)
            except BaseException as error:
                self._owe_rollback()
                conn._explain(error)
                raise
            finally:
                conn._leave()
        except Exception:
            await self._wait_for_rollback()  # noqa: ASYNC120 - raises no Cancelled
            raise
        self._close()

    @enable_ki_protection
    async def rollback(self) -> None:
        """Roll back now. If cancelled, this returns at once and the pool finishes the job."""
        self._check_open()
        self._conn._check_free()
        self._owe_rollback()
        await trio.lowlevel.checkpoint()
        await self._conn._recovered()

    async def _abandon(self) -> None:
        """Roll back on behalf of an error that is on its way out."""
        self._owe_rollback()
        await self._wait_for_rollback()

    async def _wait_for_rollback(self) -> None:
        """Wait, so that locks are gone when the error arrives; but never replace that error."""
        with suppress(trio.Cancelled):
            await self._conn._recovered()

    def _owe_rollback(self) -> None:
        if self._open:
            self._close()
            if self._conn._is_lent():
                begin.owe_rollback(self._conn._session, self._savepoint)
                self._conn._recover_soon()

    def _close(self) -> None:
        levels = self._conn._transactions
        if self._open and self._conn._is_lent():
            self._conn._session.statements.leave_transaction(nested=bool(self._savepoint))
        while self._open:
            levels.pop()._open = False


class TransactionBlock(AsyncWithOnly):
    __slots__ = ("_begin", "_executor", "_must_release", "_tx")
    _usage = "x.transaction() as tx"

    def __init__(self, executor: Executor, begin: Begin) -> None:
        self._executor = executor
        self._begin = begin

    @enable_ki_protection
    async def __aenter__(self) -> Transaction:
        conn, self._must_release = await self._executor._borrow()
        try:
            self._tx = await self._start(conn)
        except BaseException:
            if self._must_release:
                conn.release()
            raise
        return self._tx

    async def _start(self, conn: Connection) -> Transaction:
        await conn._enter(cancel_dooms=False)  # A savepoint that never began fails nothing.
        tx = None
        try:
            await checkpoint_if_cancelled()
            savepoint = conn._session.new_name() if conn._session.in_transaction else None
            statement = self._begin.statement(savepoint)
            conn._transactions.append(tx := Transaction(conn, savepoint))
            conn._session.statements.enter_transaction(self._begin.settings, bool(savepoint))
            await self._begin.send(conn._session, statement)
            return tx
        except BaseException as error:
            if tx is not None:
                tx._owe_rollback()
            conn._explain(error)
            raise
        finally:
            conn._leave()

    @enable_ki_protection
    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        tx, answered = self._tx, False
        try:
            if tx._open:
                commits = error is None and not tx._conn._session.begin_owed
                await self._settle(error)  # noqa: ASYNC102 - if cancelled, the pool rolls back
                answered = commits
        finally:
            if self._must_release:
                tx._conn._end(just_used=answered)

    async def _settle(self, error: BaseException | None) -> None:
        tx, conn = self._tx, self._tx._conn
        if conn._transactions[-1] is not tx or conn._busy:
            await self._leave_out_of_turn(error)
        elif error is None:
            await tx.commit()
        elif isinstance(error, Exception):
            await tx._abandon()
        else:
            tx._owe_rollback()

    async def _leave_out_of_turn(self, error: BaseException | None) -> None:
        """Another task is still at work in here, and its work is about to be undone unseen."""
        for level in self._tx._conn._transactions:
            level._doomed = True
        await self._tx._abandon()
        if error is None:
            raise trio.BusyResourceError(
                "another task is still using this transaction, so it was rolled back: "
                "give each task a transaction of its own"
            )
