"""The faults. They come in storms of up to three at once, and after each the pools must recover."""

import itertools
import signal
import subprocess
import sys
from contextlib import suppress

import psycopg
import trio

from .workload import NO_CONNECTION, POOLS

CAP = 8
_DDL = [
    "ALTER TABLE accounts ADD COLUMN IF NOT EXISTS note text DEFAULT 'new'",
    "ALTER TABLE accounts DROP COLUMN IF EXISTS note",
    "ALTER TABLE accounts ALTER COLUMN balance TYPE numeric",
    "ALTER TABLE accounts ALTER COLUMN balance TYPE bigint",
    "ALTER TABLE entries ADD COLUMN IF NOT EXISTS note int",
    "ALTER TABLE entries DROP COLUMN IF EXISTS note",
    "CLUSTER accounts USING accounts_pkey",
]


class Consumer:
    """Keeps a consumer's process running. It may end only by being killed."""

    def __init__(self, kind, *args):
        self.kind, self.args, self.process = kind, args, None

    async def run(self, rng, record, task_status):
        command = [sys.executable, "-m", "integration.faults.consumer", self.kind]
        for life in itertools.count():
            self.process = await trio.lowlevel.open_process(
                [*command, str(rng.random()), *self.args],
                stdin=subprocess.PIPE,
                start_new_session=True,
            )
            if life == 0:
                task_status.started()
            try:
                status = await self.process.wait()
            finally:
                self.process.kill()
                with trio.CancelScope(shield=True):
                    await self.process.wait()
                    await self.process.stdin.aclose()
            if status != -signal.SIGKILL:
                record.violation(f"the {self.kind} exited with status {status}")
                record.consumer_crashed = True
                return


class Nemesis:
    def __init__(self, site, proxy, engine, consumers, failovers, after_storm, rng, record):
        self.site, self.proxy, self.engine, self.consumers = site, proxy, engine, consumers
        self.failovers, self.rng, self.record = failovers, rng, record
        self.after_storm = after_storm
        self.server_lock = trio.Lock()

    async def run(self, deadline):
        deck = []  # Dealt without replacement, so that a short run has every kind.
        storms = itertools.count(1)
        while trio.current_time() < deadline - 2:
            if self.record.consumer_crashed:
                return
            if fails_over := self.site.can_fail_over and next(storms) % 3 == 2:
                await self.failovers.prepare()
            async with trio.open_nursery() as nursery:
                if fails_over:
                    nursery.start_soon(self.fail_over, self.rng.uniform(0.3, 2), self.rng.random())
                if not deck:
                    deck = self.rng.sample(FAULTS, len(FAULTS))
                for _ in range(min(self.rng.randint(1, 3), len(deck))):
                    delay, length = self.rng.uniform(0, 0.5), self.rng.uniform(0.1, 2)
                    nursery.start_soon(self.strike, deck.pop(), delay, length, self.rng.random())
            await self.expect_recovery()
            if fails_over:
                await self.failovers.settle()
            await self.after_storm()
            await trio.sleep(self.rng.uniform(0.2, 1))
        await trio.sleep_until(deadline)

    async def strike(self, fault, delay, length, chance):
        await trio.sleep(delay)
        self.record.faults[fault.__name__] += 1
        await fault(self, length, chance)

    async def expect_recovery(self):
        for name in POOLS:
            pool, error = self.engine.pool(name), None
            with trio.move_on_after(15) as scope:
                while error := await probe(pool):
                    await trio.sleep(0.05)
            if scope.cancelled_caught:
                state = f"{error!r}\n{pool.statistics()}\n{pool.leases()}"
                self.record.violation(f"the {name} pool did not recover: {state}")

    async def sql(self, sql):
        with suppress(psycopg.OperationalError):  # Another fault may have stopped the server.
            await self.site.sql(sql)

    async def terminate(self, which):
        await self.sql(f"SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE {which}")

    async def terminate_backends(self, length, chance):
        await self.terminate(f"application_name IN ('direct', 'proxied') AND random() < {chance}")

    async def terminate_senders(self, length, chance):
        # Not the standby's, or a failover that is meant to be clean could lose commits.
        await self.terminate("backend_type = 'walsender' AND datname IS NOT NULL")

    async def restart(self, length, chance, mode="fast"):
        async with self.server_lock:
            await trio.to_thread.run_sync(self.site.primary.stop, mode)
            await trio.sleep(length / 4)
            await trio.to_thread.run_sync(self.site.primary.start)

    async def fail_over(self, length, chance):
        async with self.server_lock:
            await self.failovers.strike(length, chance)

    async def crash(self, length, chance):
        await self.restart(length, chance, "immediate")

    async def freeze(self, length, chance):
        self.proxy.freeze(new_links=chance < 0.5)
        await trio.sleep(2.5 * length)
        if chance < 0.2 or chance > 0.8:
            self.proxy.cut()
        self.proxy.thaw()

    async def delay(self, length, chance):
        self.proxy.delay = chance / 20
        await trio.sleep(length)
        self.proxy.delay = 0

    async def delay_cancels(self, length, chance):
        self.proxy.cancel_delay = chance / 4
        await trio.sleep(length)
        self.proxy.cancel_delay = 0

    async def cut(self, length, chance):
        self.proxy.cut()

    async def kill_mirror(self, length, chance):
        self.consumers["mirror"].process.kill()

    async def kill_copier(self, length, chance):
        for _ in range(2):
            self.consumers["copier"].process.kill()
            await trio.sleep(0.5 + length)

    async def kill_acker(self, length, chance):
        self.consumers["acker"].process.kill()

    async def kill_acker_after_reply(self, length, chance):
        """Have the server ask for a reply, and kill the acker once it has given one.

        The server asks after half of wal_sender_timeout without a report, which a healthy
        consumer never lets pass. The request then comes behind events that are not yet done.
        """
        self.proxy.freeze()
        await trio.sleep(1.3)
        self.proxy.thaw()
        await trio.sleep(0.2 + chance / 4)
        self.consumers["acker"].process.kill()

    async def ddl(self, length, chance):
        await self.sql(f"SET lock_timeout = '500ms'; {_DDL[int(chance * len(_DDL))]}")

    async def resize(self, length, chance):
        pool = self.engine.pool("proxied")
        pool.resize(max_conns=2 + int(chance * 3), min_conns=0)
        await trio.sleep(length)
        pool.resize(max_conns=CAP, min_conns=2)

    async def evict(self, length, chance):
        self.engine.pool(POOLS[chance < 0.5]).evict()


FAULTS = [
    *[Nemesis.terminate_backends, Nemesis.terminate_senders, Nemesis.restart, Nemesis.crash],
    *[Nemesis.freeze, Nemesis.delay, Nemesis.delay_cancels, Nemesis.cut],
    *[Nemesis.kill_mirror, Nemesis.kill_acker, *[Nemesis.kill_acker_after_reply] * 2],
    *[Nemesis.kill_copier] * 3,
    *[Nemesis.ddl, Nemesis.ddl, Nemesis.resize, Nemesis.evict],
]


async def probe(pool):
    """Return the error that keeps the pool from answering, if there is one."""
    try:
        assert await pool.fetchval("SELECT 1") == 1
    except (*NO_CONNECTION, psycopg.OperationalError) as error:
        return error
