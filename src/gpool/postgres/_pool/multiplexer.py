"""The runner behind `pool.multiplexed`: which connection each call goes to.

A caller *joins* a shared connection if one has room. Otherwise it borrows one from the pool as
any caller would, under the same limits, and shares that. Whenever room appears, callers who are
still in the pool's queue are *invited* out of it. The last caller to leave a shared connection
releases it, so at rest none is held, and the pool cancels a statement only once nobody is left.

A statement that a shared connection has yet to describe needs a round trip of its own. Its
caller borrows another connection, and runs it there in the ordinary way if that one must
describe it too. Callers try the newest shared connection first, so they soon gather on one that
knows all their statements.

Invariants:

- A shared connection's `callers` counts those who were invited to it, wait on it, or are making
  rows from its answer. It is lent for exactly as long as that is above zero.
- While an ordinary caller waits, no shared connection is joined, so each soon comes back. One
  that has just been borrowed still takes the multiplexed callers who wait, so they too get a turn.
"""

from collections import OrderedDict
from typing import Any

import psycopg
from trio.lowlevel import Task, checkpoint_if_cancelled, current_task, enable_ki_protection

from ..._client import Client
from ..._client.lease import handle_error
from ..._client.observation import Observation, observed
from ..._pooling.connection import PooledConnection
from .._session import loading
from .._session.failures import was_stale
from .._session.loading import ROWS_PER_SLICE
from .._session.session import PostgresSession
from .._session.shared import MOST_CALLS, SharedSession
from .._session.statements import Bound
from .._values.results import Load
from .._values.standalone import check_stands_alone


class _Borrowed:
    """A connection that is lent to multiplexed callers."""

    __slots__ = ("callers", "invited", "pooled", "shared")
    name = "pool.multiplexed"  # Stands in for a task's, in `pool.leases()`.

    def __init__(self, pooled: PooledConnection[PostgresSession]) -> None:
        self.pooled = pooled
        self.shared: SharedSession | None = None  # Until then, its one caller has it to itself.
        self.callers = 1
        self.invited = 0  # Callers who have yet to wake.

    def room(self, now: float) -> int:
        return self.shared.room(now) - self.invited if self.shared else 0


class _Invitation(Exception):
    """Raised in a caller who waits for a connection, to send it to a shared one instead."""

    def __init__(self, borrowed: _Borrowed) -> None:
        self.borrowed = borrowed


class Multiplexer:
    def __init__(self, client: Client[PostgresSession]) -> None:
        self._client = client
        self._lender = client.lender
        self._connections = client.lender.connections
        self._process = client.lender.process
        self._joinable: list[_Borrowed] = []  # The newest is first.
        self._waiting: OrderedDict[Task, None] = OrderedDict()  # Ours, in the pool's queue.

    @enable_ki_protection
    async def run(self, sql: Any, args: Any, prepare: bool, how: Load, into: Any) -> Any:
        lender = self._lender
        if type(sql) is str:
            check_stands_alone(sql)
        if lender.leases.encloses(current_task()):
            # The callers ahead of it might be waiting for the locks of that very lease.
            return await self._client.call(_run_by_itself, sql, args, prepare, how, into)
        await checkpoint_if_cancelled()
        if not lender.instruments.installed:
            return await self._run(sql, args, prepare, how, into, None)
        observation = Observation(lender.instruments)
        return await observed(
            observation.finish, self._run, sql, args, prepare, how, into, observation
        )

    async def _run(
        self,
        sql: Any,
        args: Any,
        prepare: bool,
        how: Load,
        into: Any,
        observation: Observation | None,
    ) -> Any:
        now = since = self._lender.now()
        may_join = may_retry = True
        while True:
            if may_join and not self._waiting and (borrowed := self._with_room(now)):
                borrowed.callers += 1
            else:
                borrowed = await self._borrow(may_join, since)
                now = self._lender.now()
            pooled, session, shared = borrowed.pooled, borrowed.pooled.conn, borrowed.shared
            may_join = False  # If this round fails, the next is on a connection of our own.
            try:
                if type(sql) is not str:
                    check_stands_alone(sql := session.render(sql))
                bound = None if shared and shared.is_full else _bind(session, sql, args, prepare)
                if shared and not bound:
                    continue
                pooled.last_statement = sql
                if observation is not None:
                    observation.start(session.backend_pid, sql)
                if not bound:
                    return await session.run(sql, args, prepare, how, into)
                transformer: Any = bound[0].ready_for
                result = await (shared or self._share(borrowed)).run(bound, now)
                if result.ntuples <= ROWS_PER_SLICE:
                    return how(transformer, result, bound[0].column_names, into)
                return await loading.load(how, transformer, result, bound[0].column_names, into)
            except psycopg.Error as error:
                if not (may_retry and borrowed.shared and was_stale(error)):
                    handle_error(self._lender, pooled, error)
                    raise
                may_retry, since = False, self._lender.now()
            finally:
                self._leave(borrowed)

    def _with_room(self, now: float) -> _Borrowed | None:
        connections = self._connections
        waiters = connections.waiters
        if len(waiters.others) > len(self._waiting) or waiters.holders or self._process.forked:
            self._joinable.clear()
        for borrowed in self._joinable:
            if borrowed.room(now) > 0 and not connections.wants_back(borrowed.pooled, now):
                return borrowed
        return None

    async def _borrow(self, may_join: bool, since: float) -> _Borrowed:
        pooled = self._lender.take()
        borrowed = _Borrowed(pooled) if pooled else await self._wait(may_join, since)
        try:
            await checkpoint_if_cancelled()  # It may have been cancelled since it was woken.
            if borrowed.pooled.conn.may_share is None:
                await borrowed.pooled.conn.get_ready_to_share()
        except BaseException as error:
            try:
                handle_error(self._lender, borrowed.pooled, error)
            finally:
                self._leave(borrowed)
            raise
        return borrowed

    async def _wait(self, may_join: bool, since: float) -> _Borrowed:
        task = current_task()
        if may_join:
            self._waiting[task] = None
        try:
            return _Borrowed(await self._lender.wait(since=since))
        except _Invitation as invitation:
            invitation.borrowed.invited -= 1
            return invitation.borrowed
        finally:
            self._waiting.pop(task, None)

    def _share(self, borrowed: _Borrowed) -> SharedSession:
        lender, pooled = self._lender, borrowed.pooled
        borrowed.shared = shared = SharedSession(pooled.conn, lender.background, self._invite_more)
        lender.leases.give(pooled, borrowed)
        lender.leases.exempt(pooled)
        self._joinable.insert(0, borrowed)
        self._invite(borrowed, MOST_CALLS - 1)
        return shared

    def _invite_more(self) -> None:
        if self._waiting and (borrowed := self._with_room(now := self._lender.now())):
            self._invite(borrowed, borrowed.room(now))

    def _invite(self, borrowed: _Borrowed, room: int) -> None:
        while room and self._waiting:
            task, _ = self._waiting.popitem(last=False)
            if self._connections.waiters.fail_one(task, _Invitation(borrowed)):
                borrowed.callers += 1
                borrowed.invited += 1
                room -= 1

    def _leave(self, borrowed: _Borrowed) -> None:
        borrowed.callers -= 1
        if borrowed.callers:
            return
        if borrowed in self._joinable:
            self._joinable.remove(borrowed)
        if borrowed.shared is not None:
            borrowed.shared.stop()
        self._lender.release(borrowed.pooled, just_used=True)


def _bind(session: PostgresSession, sql: str, args: Any, prepare: bool) -> Bound | None:
    """Return `None` if the statement must run in the ordinary way."""
    if not session.may_share:
        return None
    try:
        return session.statements.bind_now(sql, args, prepare)
    except Exception:  # Nothing was sent. The ordinary way will meet the same error, and raise it.
        return None


async def _run_by_itself(session: PostgresSession, sql: str, *args: Any) -> Any:
    check_stands_alone(sql)
    return await session.run(sql, *args)
