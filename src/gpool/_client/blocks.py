"""The `async with` blocks of a lease and of a transaction.

Each takes a function that wraps the runner in the vendor's public class. A block can be
entered again once it has ended, but not while it is open: it has room for one lease.
"""

from collections.abc import Callable
from typing import Generic, TypeVar

from trio.lowlevel import enable_ki_protection

from .._util.misuse import AsyncWithOnly, already_entered
from .lease import Lease
from .runner import Runner
from .session import S
from .transaction import Transaction

T = TypeVar("T")


class LeaseBlock(AsyncWithOnly, Generic[S, T]):
    __slots__ = ("_entered", "_lease", "_runner", "_wrap")
    _usage = "pool.acquire() as conn"

    def __init__(self, runner: Runner[S], wrap: Callable[[Lease[S]], T]) -> None:
        self._runner = runner
        self._wrap = wrap
        self._entered = False

    @enable_ki_protection
    async def __aenter__(self) -> T:
        if self._entered:
            raise already_entered(self._usage)
        self._entered = True
        try:
            self._lease = lease = await self._runner.borrow()
        except BaseException:
            self._entered = False
            raise
        return self._wrap(lease)

    @enable_ki_protection
    async def __aexit__(self, kind: object, error: object, traceback: object) -> None:
        self._entered = False
        self._lease.release()


class TransactionBlock(AsyncWithOnly, Generic[S, T]):
    """`options` are the vendor's own, and `None` stands for a plain BEGIN."""

    __slots__ = ("_entered", "_lease", "_options", "_runner", "_transaction", "_wrap")
    _usage = "x.transaction() as tx"

    def __init__(
        self, runner: Runner[S], options: object, wrap: Callable[[Transaction[S]], T]
    ) -> None:
        self._runner = runner
        self._options = options
        self._wrap = wrap
        self._entered = False

    @enable_ki_protection
    async def __aenter__(self) -> T:
        if self._entered:
            raise already_entered(self._usage)
        self._entered, lease = True, None
        try:
            self._lease = lease = await self._runner.borrow()
            if self._options is None and self._runner.lends:
                # A plain BEGIN cannot be refused, so it can travel with the first statement.
                self._transaction = Transaction(lease, lease.session.transactions.open_deferred())
            else:
                self._transaction = await Transaction.begin(lease, self._options)
        except BaseException:
            self._entered = False
            if lease is not None and self._runner.lends:
                lease.release()
            raise
        return self._wrap(self._transaction)

    @enable_ki_protection
    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        answered = False
        try:
            # If this is cancelled, the pool rolls back.
            answered = await self._transaction.end_block(error)  # noqa: ASYNC102
        finally:
            self._entered = False
            if self._runner.lends:
                self._lease.release(just_used=answered)
