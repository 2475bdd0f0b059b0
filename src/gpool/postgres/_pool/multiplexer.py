"""The runner behind `pool.multiplexed`: which connection each call goes to.

A caller *joins* a shared connection if one has room. Otherwise it borrows one from the pool as
any caller would, under the same limits, and shares that. Whenever room appears, callers who are
still in the pool's queue are *invited* out of it. The last caller to leave a shared connection
releases it, so at rest none is held, and the pool cancels a statement only once nobody is left.

A statement that a shared connection has yet to describe needs a round trip of its own. Its
caller borrows another connection, and runs it there in the ordinary way if that one must
describe it too. After a migration hundreds may be *sent back* like this at once, so the first
to share a connection invites the others with its SQL. Callers try the newest shared connection
first, so they soon gather on one that knows all their statements.

Invariants:

- A shared connection's `callers` counts those who were invited to it, wait on it, or are making
  rows from its answer. It is lent for exactly as long as that is above zero.
- While an ordinary caller waits, no shared connection is joined, so each soon comes back. One
  that has just been borrowed still takes the multiplexed callers who wait, so they too get a turn.
"""

from collections import OrderedDict
from typing import Any, cast

import psycopg
from trio.lowlevel import Task, checkpoint_if_cancelled, current_task, enable_ki_protection

from ..._client import Client
from ..._client.lease import handle_error
from ..._client.observation import Finish, observe
from ..._pooling.connection import PooledConnection
from ..._util.memo import Memo
from .._session import leftovers, loading
from .._session.failures import was_stale
from .._session.loading import ROWS_PER_SLICE
from .._session.request import PostgresRequest
from .._session.session import PostgresSession
from .._session.shared import MOST_CALLS, SharedSession
from .._values.standalone import check_stands_alone

_Pooled = PooledConnection[PostgresSession]
_Queue = OrderedDict[Task, None]

# After this many tries a caller waits for a connection of its own, so that it cannot starve.
_MOST_SHARED_ROUNDS = 3
_SECONDS_BETWEEN_LOOKS = 0.001


class _Borrowed:
    """A connection that is lent to multiplexed callers."""

    __slots__ = ("callers", "invited", "is_shared", "pooled", "shared")
    name = "pool.multiplexed"  # Stands in for a task's, in `pool.leases()`.

    def __init__(self, pooled: _Pooled, shared: SharedSession) -> None:
        self.pooled = pooled
        self.shared = shared
        self.is_shared = False  # Until then, its one caller has it to itself.
        self.callers = 1
        self.invited = 0  # Callers who have yet to wake.


class Multiplexer:
    def __init__(self, client: Client[PostgresSession]) -> None:
        self._client = client
        self._lender = client.lender
        self._connections = client.lender.connections
        self._process = client.lender.process
        self._joinable: list[_Borrowed] = []  # The newest is first.
        self._waiting: _Queue = OrderedDict()  # Ours, in the pool's queue.
        self._sent_back: dict[str, _Queue] = {}  # Ours too, by the SQL that each needs described.
        self._next_look = 0.0
        self._checked: Memo[None] = Memo()  # Statements that may run here, on any session.
        self._found_clean: Memo[None] = Memo()  # Statements that left nothing in their session.

    @enable_ki_protection
    async def run(self, request: PostgresRequest) -> Any:
        """This is one function because each further coroutine costs a call about 3%."""
        lender, task, sql = self._lender, current_task(), request.sql
        checked = type(sql) is str and (sql in self._checked or self._check(sql))
        if lender.leases.encloses(task):
            # The callers ahead of it might be waiting for the locks of that very lease.
            return await self._client.call(self._run_enclosed, sql, request)
        await checkpoint_if_cancelled()
        now = since = lender.now()
        rounds, may_retry = 0, True
        finish: Finish | None = None
        try:
            while True:
                borrowed = None if rounds or self._waiting else self._with_room(now)
                if borrowed or (not rounds and (borrowed := self._look_for_room(now))):
                    borrowed.callers += 1
                else:
                    got = lender.take() or await self._wait(sql, rounds, since)
                    borrowed = await self._arrive(got)
                    now = lender.now()
                rounds += 1
                pooled, shared = borrowed.pooled, borrowed.shared
                try:
                    if not checked:
                        sql = request.sql = pooled.conn.render(sql)
                        check_stands_alone(sql, pooled.conn.escapes)
                    transformer, call = shared.transformer, shared.send(request, now)
                    if call is None and borrowed.is_shared:
                        continue
                    pooled.last_statement = sql
                    if lender.instruments.installed and finish is None:
                        finish = observe(lender.instruments, pooled.conn.backend_pid, sql)
                    if call is None:
                        value = await self._run_alone(pooled.conn, request)
                        break
                    if not borrowed.is_shared:
                        self._share(borrowed, sql)
                    result, names = await shared.wait_for(call, task), call.statement.column_names
                    if result.ntuples <= ROWS_PER_SLICE:
                        value = request.load(transformer, result, names, request.into)
                    else:
                        value = await loading.load(
                            request.load, transformer, result, names, request.into
                        )
                    break
                except psycopg.Error as error:
                    if not (may_retry and borrowed.is_shared and was_stale(error)):
                        handle_error(lender, pooled, error)
                        raise
                    may_retry, since = False, lender.now()
                finally:
                    self._leave(borrowed)
        except BaseException as error:
            if finish is not None:
                finish(error)
            raise
        if finish is not None:
            finish(None)
        return value

    def _check(self, sql: str) -> bool:
        """Refuse `sql` or return True, unless only a session can say what its backslashes mean."""
        if "\\" in sql:
            return False
        check_stands_alone(sql, escapes=False)
        self._checked.keep(sql, None)
        return True

    async def _run_enclosed(
        self, session: PostgresSession, sql: str, request: PostgresRequest
    ) -> Any:
        check_stands_alone(sql, session.escapes)
        return await request.run_as(session, sql)

    async def _run_alone(self, session: PostgresSession, request: PostgresRequest) -> Any:
        """Having the connection to itself is the one chance to see what a statement leaves."""
        if request.sql in self._found_clean or not session.may_share:
            return await session.run(request)
        value = await leftovers.run_watched(session, request)
        self._found_clean.keep(request.sql, None)
        return value

    def _with_room(self, now: float) -> _Borrowed | None:
        waiters = self._connections.waiters
        if len(waiters.others) > len(self._waiting) or waiters.holders or self._process.forked:
            self._joinable.clear()
        for borrowed in self._joinable:
            has_room = borrowed.shared.room(now) > borrowed.invited
            if has_room and not self._connections.wants_back(borrowed.pooled, now):
                return borrowed
        return None

    def _look_for_room(self, now: float) -> _Borrowed | None:
        """Take the answers that have come, and try again.

        With thousands of callers, one turn of trio's loop lasts so long that every connection
        would seem slow or full, only because its reader has not had a turn.
        """
        if now < self._next_look or not self._joinable:
            return None
        self._next_look = now + _SECONDS_BETWEEN_LOOKS
        for borrowed in list(self._joinable):
            borrowed.shared.look()
        return None if self._waiting else self._with_room(now)

    async def _arrive(self, got: _Pooled | _Borrowed) -> _Borrowed:
        """Make ready to send on a connection that the caller was lent, or was invited to."""
        lender = self._lender
        if isinstance(got, _Borrowed):
            try:
                await checkpoint_if_cancelled()  # It may have been cancelled since it was woken.
            except BaseException:
                self._leave(got)
                raise
            return got
        try:
            if got.conn.may_share is None:
                await got.conn.get_ready_to_share()
            await checkpoint_if_cancelled()
            return _Borrowed(got, SharedSession(got.conn, lender.background, self._invite_more))
        except BaseException as error:
            try:
                handle_error(lender, got, error)
            finally:
                lender.release(got)
            raise

    async def _wait(self, sql: Any, rounds: int, since: float) -> _Pooled | _Borrowed:
        if not rounds:
            queue = self._waiting
        elif rounds < _MOST_SHARED_ROUNDS:
            queue = self._sent_back.setdefault(sql, OrderedDict())
        else:
            queue = OrderedDict()  # Nobody invites from this one.
        queue[task := current_task()] = None
        try:
            got = await self._lender.wait(since=since, admitted=rounds > 0)
        finally:
            queue.pop(task, None)
            if rounds and not self._sent_back.get(sql, True):
                del self._sent_back[sql]
        if isinstance(got, _Borrowed):
            got.invited -= 1
        return cast("_Pooled | _Borrowed", got)

    def _share(self, borrowed: _Borrowed, sql: str) -> None:
        borrowed.is_shared = True
        self._lender.leases.share(borrowed.pooled, borrowed)
        self._joinable.insert(0, borrowed)
        if sent_back := self._sent_back.get(sql):
            self._invite(borrowed, sent_back, MOST_CALLS - 1)
        self._invite(borrowed, self._waiting, MOST_CALLS - 1)

    def _invite_more(self) -> None:
        if self._waiting and (borrowed := self._with_room(now := self._lender.now())):
            self._invite(borrowed, self._waiting, borrowed.shared.room(now))

    def _invite(self, borrowed: _Borrowed, queue: _Queue, room: int) -> None:
        while queue and borrowed.invited < room:
            task, _ = queue.popitem(last=False)
            if self._connections.waiters.invite(task, borrowed):
                borrowed.callers += 1
                borrowed.invited += 1

    def _leave(self, borrowed: _Borrowed) -> None:
        borrowed.callers -= 1
        if borrowed.callers:
            return
        if borrowed in self._joinable:
            self._joinable.remove(borrowed)
        if borrowed.is_shared:
            borrowed.shared.stop()
        self._lender.release(borrowed.pooled, just_used=True)
