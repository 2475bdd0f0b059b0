"""The example of a whole service, whose primary is killed under load."""

import itertools
from collections import Counter

import httpx
import pytest
import trio

from ..cluster.helpers import QUIET, port, value
from ..support.programs import serving
from ..support.servers import run_sql
from ..support.waiting import until

USERS = 6
ROUNDS = 30  # That the users complete between them, before the crash and again after it.


class Load:
    """Users who write, and then read what they wrote. They try again after a 503."""

    def __init__(self, url):
        self.url = url
        self.acknowledged = {}
        self.counts = Counter()
        self.stopping = False
        self._ids = itertools.count(1)

    def client(self):
        return httpx.AsyncClient(base_url=self.url, timeout=60, trust_env=False, verify=False)

    async def ask(self, client, method, path, **options):
        while (answer := await client.request(method, path, **options)).status_code == 503:
            self.counts["refused"] += 1
            await trio.sleep(0.05)
        return answer

    async def user(self):
        async with self.client() as client:  # It keeps this user's cookie.
            for round in itertools.count():
                if self.stopping:
                    return
                # Each write is the last to its row but for one, so no loss can be covered up.
                if round % 4 != 3:
                    id = next(self._ids)
                path, details = f"/products/{id}", {"name": "tea", "cents": round}
                (await self.ask(client, "PUT", path, json=details)).raise_for_status()
                self.acknowledged[id] = round
                # The first read makes the second fresh anyway, so they take turns.
                reads = [(path, details), (f"{path}/price", round)]
                for where, expected in reads if id % 2 else reversed(reads):
                    assert (await self.ask(client, "GET", where)).json() == expected
                self.counts["rounds"] += 1

    async def go_on(self):
        goal = self.counts["rounds"] + ROUNDS
        await until(lambda: self.counts["rounds"] >= goal, timeout=90)

    async def cache_reaches(self, expected):
        async with self.client() as client:
            with trio.fail_after(60):
                while (await self.ask(client, "GET", "/prices")).json() != expected:
                    await trio.sleep(0.05)


@pytest.mark.slow
async def test_the_service_outlives_its_primary(new_server, new_standby):
    primary = new_server(**QUIET)
    # The standby has each commit at once but shows it late, so a read without `after` is stale.
    standby = new_standby(primary, recovery_min_apply_delay="50ms")
    run_sql(primary.conninfo, "ALTER SYSTEM SET synchronous_standby_names = '*'")
    run_sql(primary.conninfo, "SELECT pg_reload_conf()")
    await until(
        lambda: value(primary, "SELECT bool_or(sync_state = 'sync') FROM pg_stat_replication")
    )
    dsn = f"postgresql://postgres@127.0.0.1:{port(primary)},127.0.0.1:{port(standby)}/postgres"

    async with serving("shop_service", dsn) as url:
        load = Load(url)
        await load.cache_reaches({})
        async with trio.open_nursery() as nursery:
            for _ in range(USERS):
                nursery.start_soon(load.user)
            await load.go_on()
            await trio.to_thread.run_sync(primary.stop, "immediate")
            await until(lambda: load.counts["refused"] >= USERS)
            await trio.to_thread.run_sync(standby.promote)
            await load.go_on()
            load.stopping = True

        table = dict(run_sql(standby.conninfo, "SELECT id, cents FROM products"))
        assert table == load.acknowledged
        await load.cache_reaches({str(id): cents for id, cents in table.items()})
        run_sql(standby.conninfo, "DELETE FROM products WHERE id > 1")
        await load.cache_reaches({"1": table[1]})

        async with load.client() as client:
            damaged = await client.get("/products/1", headers={"Cookie": "after=tampered"})
            assert damaged.status_code == 400
