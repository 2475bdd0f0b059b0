"""A lease on the primary that behaves as one on a standby would: it commits nothing.

A standby refuses every write by itself. When a read falls back to the primary, we have to see
to that. A READ ONLY transaction refuses most writes, but it lets some through, such as NOTIFY
and, before PostgreSQL 16, large objects. So on this lease:

- Every transaction is READ ONLY, and a statement outside one is *wrapped* in one of its own.
- To commit is to roll back. If the transaction turns out to have written, that is an error.
- The exception is a transaction whose SQL changes its session, as SET does, for a holder who may
  rely on that. A rollback would undo the change in silence, so this one is really committed, once
  it is known to have written nothing.

No setting of the session is used for any of this, so it also holds behind a pooler, and the
connection needs no cleaning before it serves a writer again.
"""

from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar, cast

import psycopg
import trio
from psycopg.errors import ReadOnlySqlTransaction
from trio.lowlevel import enable_ki_protection

from ..._api.batch import Batch
from ..._client import Lease, Request
from ..._client.lease import PooledLease
from ..._pooling.connection import PooledConnection
from ..._pooling.lender import Lender
from ..._rows import Result
from .._session.begin import BeginOptions
from .._session.failures import was_stale
from .._session.session import PostgresSession
from .._values.placeholders import combine
from .intent import Intent, intent_of

T = TypeVar("T")

_HAS_WRITTEN = b"SELECT pg_catalog.pg_current_xact_id_if_assigned()"


@enable_ki_protection
async def borrow_to_read(
    lender: Lender[PostgresSession], *, keeps_settings: bool
) -> Lease[PostgresSession]:
    """`keeps_settings` is for a caller who may go on to rely on what it has SET."""
    lease = _ReadOnlyLease(lender, lender.take() or await lender.wait(), keeps_settings)
    try:
        await trio.lowlevel.checkpoint()
    except BaseException:
        lease.release()
        raise
    return lease


class _ReadOnlyLease(PooledLease[PostgresSession]):
    __slots__ = ("_guard",)

    def __init__(
        self,
        lender: Lender[PostgresSession],
        pooled: PooledConnection[PostgresSession],
        keeps_settings: bool,
    ) -> None:
        super().__init__(lender, pooled)
        self._guard = _Guard(pooled.conn, keeps_settings)
        self.session = cast(PostgresSession, self._guard)

    async def run(self, request: Request) -> Any:
        perform = partial(_Guard.perform, operation=request.run_as, repeatable=True)
        return await super().call(perform, request.sql)

    def call(self, operation: Callable[..., Awaitable[T]], sql: object, *args: Any) -> Awaitable[T]:
        return super().call(partial(_Guard.perform, operation=operation), sql, *args)

    def note_statement(self, sql: str) -> None:
        super().note_statement(sql)
        self._guard.expect(sql)

    def leave(self) -> None:
        self._guard.end_turn()
        super().leave()


class _Guard:
    """Stands for the session in the eyes of the lease, its transactions and its row streams.

    It lasts for one lease. The pool only ever sees the real session.
    """

    def __init__(self, session: PostgresSession, keeps_settings: bool) -> None:
        self._session = session
        self._keeps_settings = keeps_settings
        self._wrapped = False  # The open transaction is ours, and lasts for this turn only.
        self._intent = Intent.NOTHING  # The present statement's.
        self._changes_session = False  # Some statement of the open transaction does.

    def __getattr__(self, name: str) -> Any:
        return getattr(self._session, name)

    @property
    def in_transaction(self) -> bool:
        return self._session.in_transaction and not self._wrapped

    async def catch_up(self) -> None:
        """This comes before every statement, so it is where one is wrapped."""
        session = self._session
        if session.transactions.take_deferred_begin():
            await self.begin(None, None)
        elif not session.in_transaction:
            self._wrapped = True
            await self.begin(None, None)
        await session.catch_up()

    def end_turn(self) -> None:
        """Have the pool roll back the wrapping of a row stream, or of a statement that failed."""
        if self._wrapped:
            self._wrapped = False
            self._session.transactions.roll_back_everything()

    def expect(self, sql: str) -> None:
        """Take note of a statement that is about to be sent, or refuse it."""
        self._intent = intent = intent_of(sql, self._session.escapes)
        if Intent.WRITES in intent:
            raise _refusal("cannot use NOTIFY, LISTEN or READ WRITE")
        if Intent.ENDS in intent and Intent.ONLY_ENDS not in intent:
            raise _refusal("cannot run a script that ends the transaction")
        self._changes_session |= Intent.CHANGES_SESSION in intent

    async def perform(
        self,
        sql: str,
        *args: Any,
        operation: Callable[..., Awaitable[Any]],
        repeatable: bool = False,
    ) -> Any:
        session = self._session
        if args and isinstance(args[0], Batch):
            self._expect_batch(args[0])
        if Intent.COMMITS in self._intent and not session.transaction_failed:
            if operation is not PostgresSession.run_script:
                raise _refusal("only execute() can run COMMIT")
            await self.commit(None)
            return Result(0, "COMMIT", [])
        try:
            result = await operation(session, sql, *args)
        except psycopg.Error as error:
            if not (self._wrapped and repeatable and was_stale(error)):
                raise
            # A pool prepares a stale statement anew, unseen. Inside the wrapping it could not.
            await session.roll_back(None)  # noqa: ASYNC120 - the error is dealt with
            await self.begin(None, None)  # noqa: ASYNC120
            self.expect(sql)
            result = await operation(session, sql, *args)  # noqa: ASYNC120
        if self._wrapped and Intent.BEGINS not in self._intent:
            await self.commit(None)
        self._wrapped = False  # After the user's own BEGIN, the transaction is the user's.
        return result

    def _expect_batch(self, batch: Batch) -> None:
        for sql, _ in batch:
            self.expect(self._session.render(combine(sql, (), None)[0]))
            if Intent.ENDS in self._intent:
                raise _refusal("cannot end the transaction inside a batch")
        self._intent = Intent.NOTHING

    async def begin(self, savepoint: str | None, options: BeginOptions | None) -> None:
        if savepoint is None:
            options = options or BeginOptions()
            if b"READ WRITE" in options.modes:
                raise _refusal("cannot begin a read-write transaction")
            options = replace(options, modes=options.modes + b" READ ONLY")
            self._changes_session = False
        await self._session.begin(savepoint, options)

    async def commit(self, savepoint: str | None) -> None:
        session = self._session
        if savepoint is not None:
            return await session.commit(savepoint)
        keep = self._keeps_settings and self._changes_session
        [xid, *_] = await session.link.execute(_HAS_WRITTEN + (b"" if keep else b"; ROLLBACK"))
        has_written = xid.get_value(0, 0) is not None
        if keep and not has_written:
            return await session.commit(None)
        await session.roll_back(None)
        if has_written:
            raise _refusal("the transaction wrote something, and has been rolled back")


def _refusal(what: str) -> ReadOnlySqlTransaction:
    return ReadOnlySqlTransaction(
        f"{what}: replica() only reads, also when it falls back to the primary"
    )
