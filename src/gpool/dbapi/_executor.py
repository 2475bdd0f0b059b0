"""The calls that a pool, a connection and a transaction have in common."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar, TypeVarTuple, get_args, overload

from trio.lowlevel import enable_ki_protection

from .. import _client, _rows
from .._api.interfaces import Rows
from .._client import Lease, RowStream, Runner, TransactionBlock
from .._rows import Row, check_into
from .._util import checks
from ._cursors import Answer, Arguments
from ._driver import Modes
from ._operations import QuerySource, executemany, make_rows
from ._session import ThreadRequest, ThreadSession
from ._sqltext import QUERIES, WRITES

T = TypeVar("T")
Args = TypeVarTuple("Args")

Params = Mapping[str, object]
Isolation = Literal["read uncommitted", "read committed", "repeatable read", "serializable"]


@dataclass(frozen=True, slots=True)
class Result(_rows.Result):
    """A `gpool.Result` that also has the key of an inserted row."""

    lastrowid: int | None = field(default=None, compare=False)
    """The key that an INSERT generated, as the driver reports it."""


class Executor:
    """Placeholders are the driver's. Arguments go by position, or as `params` for named ones.

    A cancelled call returns at once, and the pool stops its statement. In a transaction that
    fails the innermost transaction or savepoint. Outside one, a write may still have committed.
    """

    __slots__ = ("_runner",)

    def __init__(self, runner: Runner[ThreadSession]) -> None:
        self._runner = runner

    async def execute(self, sql: str, /, *args: object, params: Params | None = None) -> Result:
        """Run a statement. Without arguments `sql` may be a script; its last result is returned."""
        given = _arguments(args, params)
        answer: Answer = await self._runner.run(ThreadRequest(sql, given, script=given is None))
        return _result(answer)

    async def executemany(self, sql: str, rows: Iterable[Sequence[object] | Params], /) -> Result:
        """Run a statement for each row of arguments: for all of them, or for none.

        The result collects the rows of any RETURNING. Inside a transaction, a failure fails the
        innermost transaction or savepoint.
        """
        return _result(await self._runner.call(executemany, sql, rows))

    @overload
    async def fetch(
        self, sql: str, /, *args: object, params: Params | None = None
    ) -> list[Row]: ...
    @overload
    async def fetch(
        self, sql: str, /, *args: object, params: Params | None = None, into: type[T]
    ) -> list[T]: ...
    async def fetch(
        self, sql: str, /, *args: object, params: Params | None = None, into: Any = Row
    ) -> Any:
        """Return all rows, as `Row`s or as `into`: `tuple`, `dict`, or a class built by name."""
        check_into(into)
        answer = _whole(await self._runner.run(ThreadRequest(sql, _arguments(args, params))))
        return make_rows(answer.rows, answer.columns, into)

    @overload
    async def fetchrow(
        self, sql: str, /, *args: object, params: Params | None = None
    ) -> Row | None: ...
    @overload
    async def fetchrow(
        self, sql: str, /, *args: object, params: Params | None = None, into: type[T]
    ) -> T | None: ...
    async def fetchrow(
        self, sql: str, /, *args: object, params: Params | None = None, into: Any = Row
    ) -> Any:
        """Return the first row, or `None`."""
        check_into(into)
        answer = _whole(await self._runner.run(ThreadRequest(sql, _arguments(args, params))))
        return make_rows(answer.rows[:1], answer.columns, into)[0] if answer.rows else None

    async def fetchval(self, sql: str, /, *args: object, params: Params | None = None) -> Any:
        """Return the first value of the first row, or `None`."""
        answer = _whole(await self._runner.run(ThreadRequest(sql, _arguments(args, params))))
        return answer.rows[0][0] if answer.rows else None

    @overload
    def query(
        self, sql: str, /, *args: object, params: Params | None = None
    ) -> AbstractAsyncContextManager[Rows[Row], None]: ...
    @overload
    def query(
        self, sql: str, /, *args: object, params: Params | None = None, into: type[T]
    ) -> AbstractAsyncContextManager[Rows[T], None]: ...
    def query(
        self, sql: str, /, *args: object, params: Params | None = None, into: Any = Row
    ) -> Any:
        """Stream rows in constant memory: `async with x.query(...) as rows`, then `async for`.

        Outside a transaction it occupies the connection. Inside one, other statements may run
        between rows, and the first to do so moves the remaining rows to a temporary file.
        """
        check_into(into)
        source = QuerySource(_arguments(args, params), into)
        return RowStream(self._runner, sql, source, "x.query(...) as rows")

    def transaction(
        self, *, isolation: Isolation | None = None, read_only: bool | None = None
    ) -> AbstractAsyncContextManager[Transaction, None]:
        """Begin a transaction or, inside one, a savepoint.

        The block commits if it ends normally, and rolls back on an error or a cancellation.
        """
        level = None if isolation is None else str(isolation).lower().replace("_", " ")
        if level is not None:
            checks.reject_unknown([level], get_args(Isolation), "isolation")
        if read_only is not None:
            checks.flag("read_only", read_only)
        return TransactionBlock(self._runner, Modes(level, read_only), Transaction)


class Transaction(Executor):
    """A transaction or a savepoint, from `async with x.transaction() as tx`."""

    __slots__ = ()
    _runner: _client.Transaction[ThreadSession]

    async def commit(self) -> None:
        """Commit now, instead of at the end of the block.

        If cancelled before COMMIT is sent, this rolls back. After that it waits for the answer,
        and returns normally on success. `CommitUnknownError` means that none came within
        `cleanup_timeout` of the cancellation, or that the connection was lost.
        """
        await self._runner.commit()

    async def rollback(self) -> None:
        """Roll back now. If cancelled, this returns at once and the pool finishes the job."""
        await self._runner.rollback()


class Connection(Executor):
    """A connection on loan, from `async with pool.acquire() as conn`, for one task at a time."""

    __slots__ = ()
    _runner: Lease[ThreadSession]

    def __repr__(self) -> str:
        state = "" if self._runner.is_held() else ", released"
        return f"<gpool.dbapi.Connection {self.backend_pid}{state}>"

    @property
    def backend_pid(self) -> int:
        """MySQL's connection id. For the other vendors, a number that gpool gives it."""
        return self._runner.session.backend_pid

    async def run_sync(self, fn: Callable[[Any, *Args], T], /, *args: *Args) -> T:
        """Return `fn(driver_connection, *args)`, called in this connection's thread.

        This is for the driver's own features. `fn` must not commit, roll back or keep it.
        """
        session = self._runner.session
        return await self._runner.step(
            lambda: session.call(session.driver.run_sync, fn, *args), dooms=True
        )

    @enable_ki_protection
    def release(self) -> None:
        """Give the connection back. If another task is in the middle of using it, discard it."""
        self._runner.release()

    @enable_ki_protection
    def discard(self) -> None:
        """Close the connection instead of giving it back, stopping any statement on it."""
        self._runner.release(discard=True)


def _arguments(args: tuple[object, ...], params: Params | None) -> Arguments | None:
    if params is None:
        return args or None
    if args or not isinstance(params, Mapping):
        raise TypeError("give arguments by position, or as a mapping in params, but not both")
    return dict(params)


def _whole(answer: Answer) -> Answer:
    if answer.refusal is not None:
        raise answer.refusal
    return answer


def _result(answer: Answer) -> Result:
    word, count = answer.word, answer.count_of_rows
    status = f"{word} {count}" if word in QUERIES or word in WRITES else word
    rows = make_rows(answer.rows, answer.columns, Row)
    return Result(count, status, rows, answer.columns, answer.lastrowid)
