"""A `Driver` and its thread, as the client layer and the pool see them.

Invariants:

- The session has at most one job, and is `busy` from its start until its outcome is taken. A
  caller who is cancelled leaves the job where it is, for `interrupt` to end.
- A job that was stopped gives no result. In MySQL it may look like a success, and be wrong.
- The session stays busy until every request to stop has been answered, since a late one would
  hit the next statement.
- BEGIN, COMMIT, ROLLBACK and savepoints are never interrupted. They can only be told to give up
  waiting for a lock.
- In a forked child, which has no such thread, the session is closed and leaves the driver alone.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, TypeVar

import trio
from trio.lowlevel import checkpoint_if_cancelled

from .._api.errors import CommitUnknownError, InvalidConfigError
from .._client import Request, Session
from .._client.state import RollBack
from .._pooling.instruments import Instruments
from .._util.fork import watch_for_fork
from ._cursors import Answer, Arguments
from ._driver import ConnectionLostError, Driver, Modes, Stopped
from ._reader import Reader, Values
from ._threads import Job, Worker

T = TypeVar("T")

# Most abandoned statements end this soon by themselves, which is cheaper than stopping them.
_GRACE = 0.01


class ThreadRequest(Request):
    """With `script`, the SQL may be several statements."""

    __slots__ = ("args", "script")

    def __init__(self, sql: str, args: Arguments | None, script: bool = False) -> None:
        self.sql, self.args, self.script = sql, args, script


class ThreadSession(Session):
    def __init__(
        self,
        driver: Driver,
        worker: Worker,
        instruments: Instruments,
        *,
        reset_query: str | None,
        cleanup_timeout: float,
    ) -> None:
        super().__init__()
        self.driver = driver
        self.run = self._run
        self._worker = worker
        self._instruments = instruments
        self._reset_query = reset_query
        self._cleanup_timeout = cleanup_timeout
        self._job: Job[Any] | None = None
        self._interruptible = False
        self._stopper: Job[None] | None = None
        self._exclusive: Reader | None = None  # A stream that keeps its turn between reads.
        self._closed = self._forked = False
        watch_for_fork(self)

    def note_fork(self) -> None:
        self._closed = self._forked = True
        self.driver.disown()

    # Jobs.

    def _submit(self, fn: Callable[..., T], *args: Any, interruptible: bool = True) -> Job[T]:
        if self._closed:
            raise self.driver.lost_error() if self.driver.lost else _closed_error()
        self._interruptible = interruptible
        self._job = job = self._worker.submit(fn, *args)
        return job

    async def _outcome(self, job: Job[T]) -> T:
        await job.done.wait()
        if self._closed and self._interruptible:
            raise _closed_error()
        self._job = None
        return job.result()

    async def call(self, fn: Callable[..., T], *args: Any, interruptible: bool = True) -> T:
        """Return `fn(*args)`, from the connection's thread."""
        return await self._outcome(self._submit(fn, *args, interruptible=interruptible))

    @property
    def busy(self) -> bool:
        return self._job is not None or self._exclusive is not None

    async def interrupt(self) -> None:
        stopped = self._job is not None and self._interruptible
        await self._end_job()
        if stopped or self._exclusive is not None:
            # Whatever stream is live now, it is the one that was abandoned.
            reader, self._exclusive = self._exclusive or self.driver.live, None
            if reader is not None:
                await self.close_stream(reader)

    async def _end_job(self) -> None:
        if (job := self._job) is None:
            return
        pause = _GRACE
        while True:
            self._check_process()
            if (stopper := self._stopper) is not None:
                await stopper.done.wait()
                if (error := stopper.error) is not None:
                    raise error  # The request may yet arrive, so the session stays busy for good.
                self._stopper = None
            with trio.move_on_after(pause):
                self.driver.stopping = self._interruptible or not self.driver.in_transaction
                await job.done.wait()
            if job.done.is_set():
                break
            # A request that comes before the statement has started does nothing, so it is repeated.
            pause = min(pause * 4, 1)
            if self._interruptible and not self._forked:
                self._stopper = Job(self.driver.stop)
                self._stopper.start_alone()
        self.driver.stopping = False
        self._job = None

    def _check_process(self) -> None:
        if self._forked:
            raise _closed_error()

    # Statements.

    def render(self, sql: object) -> str:
        if not isinstance(sql, str):
            raise TypeError(f"a statement must be a str, not {type(sql).__name__}")
        return str.__str__(sql)

    async def _run(self, request: ThreadRequest) -> Answer:
        job = self._submit(self.driver.run, request.sql, request.args, request.script)
        return await self._outcome(job)

    async def open_stream(
        self, reader: Reader, sql: str, args: Arguments | None, *, exclusive: bool
    ) -> Sequence[Values]:
        if exclusive:
            self._exclusive = reader
        return await self.call(self.driver.open_stream, reader, sql, args)

    async def read(self, reader: Reader) -> Sequence[Values]:
        """Return more rows, or none at the end. After a cancelled read, this takes it up again."""
        job: Job[Sequence[Values]] = self._job or self._submit(self.driver.read, reader)
        return await self._outcome(job)

    async def close_stream(self, reader: Reader) -> None:
        """MySQL's cursor closes by reading all that is left, so its statement is stopped."""
        self._exclusive = None
        self._submit(self.driver.close_stream, reader, interruptible=reader is self.driver.live)
        await self._end_job()

    def is_disconnection(self, error: BaseException) -> bool:
        return isinstance(error, ConnectionLostError)

    def shows_wrong_server(self, error: BaseException) -> bool:
        return self.driver.shows_wrong_server(error)

    # Transactions.

    @property
    def in_transaction(self) -> bool:
        return self.driver.in_transaction

    @property
    def transaction_failed(self) -> bool:
        return False  # The driver refuses the commit itself, and gives the reason.

    def check_savepoint_options(self, options: Modes) -> None:
        if options != Modes():
            raise InvalidConfigError(
                "isolation and read_only belong on the outermost transaction, "
                "and this one is a savepoint"
            )

    async def begin(self, savepoint: str | None, options: Modes) -> None:
        await self.call(self.driver.begin, savepoint, options, interruptible=False)

    async def commit(self, savepoint: str | None) -> None:
        if self.driver.live is not None:
            await self.close_stream(self.driver.live)
        await checkpoint_if_cancelled()
        job = self._submit(self.driver.commit, savepoint, interruptible=False)
        try:
            await job.done.wait()
        except trio.Cancelled:
            if await self._commits_after_all(job, savepoint):  # noqa: ASYNC102 - it shields itself
                return  # noqa: ASYNC104 - the next checkpoint raises it again
            raise
        self._take_commit(job, savepoint)

    async def _commits_after_all(self, job: Job[None], savepoint: str | None) -> bool:
        self.driver.stopping = savepoint is None
        with trio.move_on_after(self._cleanup_timeout, shield=True):
            await job.done.wait()
        if job.done.is_set():
            self.driver.stopping = False
            with suppress(Stopped):
                self._take_commit(job, savepoint)
                return True
        elif savepoint is None:
            raise _unknown("no answer came within cleanup_timeout") from None
        else:  # If the release does happen, it is too late to undo the savepoint's work alone.
            self.transactions.add_step(self.fail_transaction)
        return False

    def _take_commit(self, job: Job[None], savepoint: str | None) -> None:
        self._job = None
        try:
            job.result()
        except ConnectionLostError as error:
            if self._closed and savepoint is None:
                raise _unknown("the connection was closed before the answer came") from error
            raise

    async def roll_back(self, savepoint: str | None) -> None:
        await self.call(self.driver.roll_back, savepoint, interruptible=False)

    async def fail_transaction(self) -> None:
        reason = "a statement in it was cancelled, or failed part-way"
        await self.call(self.driver.fail, reason, interruptible=False)

    async def recover(self) -> None:
        if self.busy:
            await self.interrupt()
        # A rollback would close a live stream too, but could not stop its statement.
        live, steps = self.driver.live, self.transactions.pending
        if live is not None and any(isinstance(step, RollBack) for step in steps):
            await self.close_stream(live)
        await super().recover()
        self._pass_on_warning()
        if self.lost:
            raise _closed_error()

    def _pass_on_warning(self) -> None:
        if (warning := self.driver.warning) is not None:
            self._instruments.warn_once(warning, warning)

    # What the pool needs.

    @property
    def backend_pid(self) -> int:
        return self.driver.backend_pid

    @property
    def worn_out(self) -> bool:
        return False

    @property
    def lost(self) -> bool:
        return self.driver.lost or self._closed

    def is_alive(self) -> bool:
        return not self._closed and self.driver.is_alive()

    def is_clean(self) -> bool:
        if self.busy or self._closed or self.transactions.pending or self._reset_query:
            return False
        return self.driver.is_clean()

    async def clean(self) -> None:
        if not self.driver.is_clean():
            await self.call(self.driver.clean, interruptible=False)
            self._pass_on_warning()

    async def reset(self) -> None:
        if self._reset_query is not None:
            await self._run(ThreadRequest(self._reset_query, None, script=True))
            if self.in_transaction:
                raise InvalidConfigError("reset_query left a transaction open")

    async def ping(self) -> None:
        try:
            await self.call(self.driver.ping, interruptible=False)
        except Exception:
            self.hang_up()
            raise

    def hang_up(self) -> None:
        self._closed = True

    async def aclose(self) -> None:
        self.hang_up()
        await self._end_job()
        self._check_process()
        if self.driver.live is not None:
            self.driver.sever()  # The server stops sending when it finds nobody there.
        self._worker.finish(self.driver.close)
        await self._worker.exited.wait()

    def close(self) -> None:
        self.hang_up()
        if not self._forked:
            self.driver.stopping = True
            self.driver.sever()
            self._worker.finish(self.driver.close)
        if self._job is not None:
            self._job.give_up(_closed_error())


def _closed_error() -> ConnectionLostError:
    return ConnectionLostError("the connection is closed")


def _unknown(why: str) -> CommitUnknownError:
    return CommitUnknownError(f"the commit may or may not have taken effect: {why}")
