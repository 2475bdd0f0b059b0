"""Putting calls on one connection in a known order, and holding them there."""

from contextlib import asynccontextmanager

import trio

from ..pool.helpers import backends
from ..support.waiting import until

ECHO = "SELECT $1::int"
PID = "SELECT pg_backend_pid()"
INSERT = "INSERT INTO items VALUES ($1)"
# Waits for as long as the witness holds advisory lock 1.
GATED = "SELECT $1::int FROM pg_advisory_xact_lock_shared(1)"


async def warm(pool, *statements):
    """Have one connection prepare these, since it shares only those that it has."""
    for sql in statements:
        await pool.multiplexed.execute(sql, *[0] * ("$1" in sql))


def at_the_gate(admin):
    return backends(admin, "wait_event = 'advisory'")


class Caller:
    """One call in a task of its own. `outcome` is what it returned or raised."""

    def __init__(self, nursery, fn, *args):
        self.scope, self.done, self.outcome = trio.CancelScope(), False, None
        nursery.start_soon(self._run, fn, args)

    async def _run(self, fn, args):
        with self.scope:
            try:
                self.outcome = await fn(*args)
            except Exception as error:
                self.outcome = error
        self.done = True

    async def cancel(self):
        self.scope.cancel()
        await until(lambda: self.done)
        assert self.scope.cancelled_caught


async def hold_a_lease(pool, task_status):
    with trio.CancelScope() as scope:
        async with pool.acquire():
            task_status.started(scope)
            await trio.sleep_forever()


@asynccontextmanager
async def together(pool, first, *others):
    """Send these `fetchval`s on the only connection, with the others behind `first`."""
    async with trio.open_nursery() as nursery:
        lease = await nursery.start(hold_a_lease, pool)
        callers = [Caller(nursery, pool.multiplexed.fetchval, *first)]
        await until(lambda: pool.statistics().waiting_acquires == 1)
        callers += [Caller(nursery, pool.multiplexed.fetchval, *call) for call in others]
        await until(lambda: pool.statistics().waiting_acquires == len(callers))
        lease.cancel()
        await until(lambda: pool.statistics().waiting_acquires < len(callers))
        await trio.testing.wait_all_tasks_blocked()
        yield callers


async def outcomes(pool, *calls):
    async with together(pool, *calls) as callers:
        pass
    return [caller.outcome for caller in callers]
