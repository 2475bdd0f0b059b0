"""All that gpool takes from SQLAlchemy beyond its interface for dialects, in one place.

SQLAlchemy's version has an upper bound because of this file. `integration/orm/test_internals.py`
says which part has moved.

Importing it sets three hooks in SQLAlchemy. They act only in a trio task, and otherwise call
SQLAlchemy's own code, so asyncio and blocking programs in the same process see no change.
"""

import asyncio
import inspect
import sys
import traceback
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from functools import wraps
from types import FrameType, SimpleNamespace
from typing import Any
from weakref import WeakSet

import sqlalchemy
import trio
from greenlet import getcurrent  # type: ignore[import-untyped,unused-ignore]
from sqlalchemy import exc, util
from sqlalchemy.engine.base import OptionEngineMixin
from sqlalchemy.engine.util import TransactionalContext
from sqlalchemy.ext.asyncio import engine as async_engine
from sqlalchemy.ext.asyncio import session as async_session
from sqlalchemy.ext.asyncio.base import asyncstartablecontext
from sqlalchemy.orm import SessionTransaction
from sqlalchemy.pool import NullPool, PoolProxiedConnection
from sqlalchemy.pool.base import _ConnectionRecord

from . import _greenlets

__all__ = ["CarefulPool", "adopt_engine", "asyncstartablecontext", "await_", "checkout_options"]

# SQLAlchemy does not tell a pool which engine is asking. This holds that engine's options.
checkout_options: ContextVar[Mapping[str, Any]] = ContextVar("checkout_options")

await_ = util.await_ if hasattr(util, "await_") else util.await_only  # The name before 2.1.


def _on_trio(frame: FrameType | None = None) -> bool:
    """Whether the caller, or the code at `frame`, is run by trio, and not by asyncio."""
    if not trio.lowlevel.in_trio_task():
        return False
    try:
        other = asyncio.current_task()
    except RuntimeError:
        return True
    # One is running inside the other, as when a notebook calls `trio.run`. The nearer one counts.
    ours = getattr(trio.lowlevel.current_task().coro, "cr_frame", None)
    theirs = getattr(other and other.get_coro(), "cr_frame", None)
    callers = traceback.walk_stack(frame or inspect.currentframe())
    return next((each for each, _ in callers if each in (ours, theirs)), ours) is ours


# The first hook. When a block ends, SQLAlchemy closes things in an asyncio task, so that no
# cancellation can interrupt that. Closing a lease cannot be interrupted, so on trio the coroutine
# is simply awaited.


def _skipped_on_trio(wrap: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda coro: coro if _on_trio() else wrap(coro)


class _Asyncio(SimpleNamespace):
    def __getattr__(self, name: str) -> Any:
        found = getattr(asyncio, name)
        return _skipped_on_trio(found) if name in ("create_task", "shield") else found


for _names in (vars(async_engine), vars(async_session)):
    if "_run_to_completion" in _names:
        _names["_run_to_completion"] = _skipped_on_trio(_names["_run_to_completion"])
    else:  # Earlier releases have that function's two calls written out.
        _names["asyncio"] = _Asyncio()


# The second hook. If a flush or a commit fails inside a `begin()` block, and the program catches
# the error there, SQLAlchemy lets the block end normally with its work rolled back. On trio any
# `move_on_after` does that unseen, so here such a block raises.

_exit_block = TransactionalContext.__exit__
# A session that is bound to a connection rolls back that connection's own transaction when a
# flush is cancelled. Afterwards that looks just like a rollback by the program.
_undone_by_cancellation: WeakSet[sqlalchemy.Transaction] = WeakSet()


@wraps(_exit_block)
def _exit_block_truthfully(self: Any, kind: Any, error: Any, trace: Any) -> None:
    # An async call does its work in a greenlet, whose parent is the task that awaits the call.
    caller = getcurrent().parent if trio.lowlevel.in_trio_task() else None
    if caller is None or not _on_trio(caller.gr_frame):
        return _exit_block(self, kind, error, trace)
    undone = kind is None and _has_failed(self)
    try:
        _exit_block(self, kind, error, trace)
    except BaseException:
        # After an `after_commit` listener has raised, a session would keep its connection.
        if _state(self) == "COMMITTED":
            self.close()
        raise
    if undone:
        raise exc.PendingRollbackError(
            "this block did not commit, because a flush or a commit failed or was cancelled inside "
            "it. To go on after that, catch it outside a savepoint's block: begin_nested()"
        ) from getattr(self, "_rollback_exception", None)


def _state(transaction: Any) -> str | None:
    return transaction._state.name if isinstance(transaction, SessionTransaction) else None


def _has_failed(transaction: Any) -> bool:
    """Whether it can no longer commit, though the program has not rolled it back."""
    if transaction.is_active:
        return False
    if state := _state(transaction):
        return state in ("DEACTIVE", "PREPARED")
    conn = transaction.connection
    pending = conn.get_transaction(), conn.get_nested_transaction()
    return transaction in pending or transaction in _undone_by_cancellation


TransactionalContext.__exit__ = _exit_block_truthfully  # type: ignore[method-assign]


# The third hook is only for speed: an async call takes a greenlet that has been used before.


def _greenlet_spawn(*args: Any, **options: Any) -> Any:
    spawn = _greenlets.greenlet_spawn if _on_trio() else util.greenlet_spawn
    return spawn(*args, **options)


if _greenlets.ACCEPTED:
    for _names in (vars(async_engine), vars(async_session)):
        _names["greenlet_spawn"] = _greenlet_spawn


# The rest is for gpool's own engines. SQLAlchemy calls listeners on its way to ending a
# transaction or returning a connection, and goes no further if one raises. These classes then
# finish the job. Where a listener's clean-up may be missing, they close the connection, which
# ends its transaction and gives its place back to the pool.


def _terminating_on_error(method: Callable[..., None]) -> Callable[..., None]:
    @wraps(method)
    def call(self: _ConnectionRecord, *args: Any, **options: Any) -> None:
        try:
            method(self, *args, **options)
        except BaseException:
            lease: Any = self.dbapi_connection
            if lease is not None:
                lease.terminate()
            raise

    return call


class _Record(_ConnectionRecord):
    __slots__ = ()
    __init__ = _terminating_on_error(_ConnectionRecord.__init__)
    checkin = _terminating_on_error(_ConnectionRecord.checkin)
    invalidate = _terminating_on_error(_ConnectionRecord.invalidate)


class CarefulPool(NullPool):
    def _create_connection(self) -> Any:
        return _Record(self)


class _Connection(sqlalchemy.Connection):
    _dbapi_connection = None

    def __init__(self, *args: Any, **options: Any) -> None:
        try:
            super().__init__(*args, **options)
        except BaseException:
            if self._dbapi_connection is not None:
                self.close()
            raise

    def _revalidate_connection(self) -> PoolProxiedConnection:
        # SQLAlchemy would go on without the isolation level that the lost connection had. A
        # program that had asked for AUTOCOMMIT would then never commit.
        checkout = super()._revalidate_connection()
        self.dialect.set_connection_execution_options(self, self.get_execution_options())
        return checkout

    def _commit_impl(self) -> None:
        self._commit(super()._commit_impl, None)

    def _release_savepoint_impl(self, name: str) -> None:
        self._commit(super()._release_savepoint_impl, name)

    def _rollback_impl(self) -> None:
        self._roll_back(self.get_transaction(), super()._rollback_impl)

    def _rollback_to_savepoint_impl(self, name: str) -> None:
        self._roll_back(self.get_nested_transaction(), super()._rollback_to_savepoint_impl, name)

    def _commit(self, commit: Callable[..., None], savepoint: str | None) -> None:
        try:
            commit() if savepoint is None else commit(savepoint)
        except BaseException:
            lease: Any = self._dbapi_connection and self._dbapi_connection.dbapi_connection
            if lease and (savepoint is None or lease.transactions.has_savepoint(savepoint)):
                lease.rollback(savepoint)
            raise

    def _roll_back(
        self, level: sqlalchemy.Transaction | None, roll_back: Callable[..., None], *savepoint: str
    ) -> None:
        if level is not None and isinstance(sys.exception(), trio.Cancelled):
            _undone_by_cancellation.add(level)
        try:
            roll_back(*savepoint)
        except BaseException:
            if not self.closed:
                self.invalidate()
            raise


class _Engine(sqlalchemy.Engine):
    _connection_cls = _Connection

    def raw_connection(self) -> PoolProxiedConnection:
        token = checkout_options.set(self.get_execution_options())
        try:
            return super().raw_connection()
        finally:
            checkout_options.reset(token)


class _OptionEngine(OptionEngineMixin, _Engine):  # type: ignore[misc,unused-ignore]
    update_execution_options = _Engine.update_execution_options


_Engine._option_cls = _OptionEngine  # type: ignore[assignment,unused-ignore]


def adopt_engine(engine: sqlalchemy.Engine) -> None:
    """Have an engine, and those made by its `execution_options`, use the classes above."""
    engine.__class__ = _Engine
