"""The I/O of a transaction or savepoint: beginning it, committing it, rolling it back.

What may happen when is decided in `state`. The rule here is that a caller is told the truth:
`commit` returns only if the work is committed, and a rollback never replaces the error that
caused it.
"""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, Generic, TypeVar

import trio
from trio.lowlevel import cancel_shielded_checkpoint, checkpoint_if_cancelled, enable_ki_protection

from .._api.errors import CommitUnknownError, TransactionAbortedError
from .._api.instrument import TransactionFinished
from .lease import Lease
from .request import Request
from .session import S
from .state import Level

T = TypeVar("T")


class Transaction(Generic[S]):
    __slots__ = ("_began_at", "_lease", "_level", "_state")

    lends = False

    def __init__(self, lease: Lease[S], level: Level) -> None:
        self._lease = lease
        self._level = level
        self._state = lease.session.transactions
        reported = lease.instruments.installed and level.savepoint is None
        self._began_at = trio.current_time() if reported else None

    @staticmethod
    async def begin(lease: Lease[S], options: object) -> "Transaction[S]":
        """Begin a transaction or, inside one, a savepoint."""
        await lease.enter(cancel_dooms=False)  # A savepoint that never began fails nothing.
        session, transaction = lease.session, None
        try:
            await checkpoint_if_cancelled()
            if session.transactions.take_deferred_begin():
                await session.begin(None, None)
                session.transactions.check_usable(session.transactions.levels[-1], True)
            if session.in_transaction:
                session.check_savepoint_options(options)
            level = session.transactions.open(session.in_transaction)
            transaction = Transaction(lease, level)
            await session.begin(level.savepoint, options)
            return transaction
        except BaseException as error:
            if transaction is not None:
                transaction._roll_back_soon(error)
            lease.failed(error, in_transaction=False)
            raise
        finally:
            lease.leave()

    @staticmethod
    async def begin_deferred(lease: Lease[S]) -> "Transaction[S]":
        """Like a plain `begin`, but the BEGIN travels with the first statement if it can."""
        await lease.enter(cancel_dooms=False)
        lease.leave()
        session = lease.session
        if session.transactions.levels or session.in_transaction:
            return await Transaction.begin(lease, None)
        return Transaction(lease, session.transactions.open_deferred())

    def run(self, request: Request) -> Awaitable[Any]:
        if self._level.ended:
            self._level.check_open()
        return self._lease.run(request)

    def call(self, operation: Callable[..., Awaitable[T]], sql: object, *args: Any) -> Awaitable[T]:
        self._level.check_open()
        return self._lease.call(operation, sql, *args)

    async def borrow(self) -> Lease[S]:
        self._level.check_open()
        return self._lease

    @enable_ki_protection
    async def commit(self) -> None:
        self._level.check_open()
        lease, session = self._lease, self._lease.session
        try:
            await lease.enter()
        except trio.BusyResourceError:
            raise  # The other task's call goes on, and so does the transaction.
        except BaseException as error:
            await self._abandon(error)  # noqa: ASYNC102 - raises no Cancelled
            raise
        try:
            try:
                await checkpoint_if_cancelled()
                if session.transaction_failed:
                    raise TransactionAbortedError(
                        "a statement in the transaction failed, so it was rolled back. To go on "
                        "after an error, run that statement in a savepoint: tx.transaction()"
                    )
                if self._state.begin_deferred:  # The server has heard nothing of it.
                    await cancel_shielded_checkpoint()
                else:
                    await session.commit(self._level.savepoint)
                self._state.committed(self._level)
            except BaseException as error:
                self._roll_back_soon(error, unknown=isinstance(error, CommitUnknownError))
                lease.failed(error, in_transaction=False)
                raise
            finally:
                lease.leave()
        except Exception as error:
            await self._abandon(error)  # noqa: ASYNC120 - raises no Cancelled
            raise
        if self._began_at is not None:
            self._report("committed", None)

    @enable_ki_protection
    async def rollback(self) -> None:
        self._level.check_open()
        self._lease.check_free()
        self._state.roll_back(self._level)
        if self._began_at is not None:
            self._report("rolled back", None)
        sends = bool(self._state.pending) and self._lease.session.in_transaction
        await self._lease.clean_up_now()
        await checkpoint_if_cancelled()
        if not sends:  # Otherwise the wait for the answer has let other tasks run.
            await cancel_shielded_checkpoint()

    async def end_block(self, error: BaseException | None) -> bool:
        """Settle the transaction as its block ends. Say whether the server has just answered."""
        if self._level.ended:
            return False
        lease, levels = self._lease, self._state.levels
        if lease.is_held() and (lease.in_use or levels[-1] is not self._level):
            # Another task is still at work in here, and its work is about to be undone unseen.
            self._state.doom_all()
            refusal = trio.BusyResourceError(
                "another task is still using this transaction, so it was rolled back: "
                "give each task a transaction of its own"
            )
            await self._abandon(refusal if error is None else error)
            if error is None:
                raise refusal
        elif error is None:
            sends = not self._state.begin_deferred
            await self.commit()
            return sends
        elif isinstance(error, Exception):
            await self._abandon(error)
        else:
            self._roll_back_soon(error)
        return False

    async def _abandon(self, error: BaseException) -> None:
        """Roll back and wait, so that the locks are gone by the time that `error` is caught."""
        self._roll_back_soon(error)
        with suppress(trio.Cancelled):
            await self._lease.wait_for_cleanup()

    def _roll_back_soon(self, error: BaseException | None, unknown: bool = False) -> None:
        if not self._level.ended:
            self._state.roll_back(self._level)
            if self._state.pending:
                self._lease.clean_up_soon()
            if self._began_at is not None:
                self._report("unknown" if unknown else "rolled back", error)

    def _report(self, outcome: str, error: BaseException | None) -> None:
        self._lease.instruments.report(
            "transaction_finished",
            TransactionFinished,
            backend_pid=self._lease.session.backend_pid,
            outcome=outcome,
            duration=trio.current_time() - (self._began_at or 0),
            error=error,
        )
