"""A driver with no database, for the vendor-neutral pool."""

import itertools
from contextlib import asynccontextmanager
from dataclasses import dataclass

import trio

import gpool
from gpool._pooling.config import Config
from gpool._pooling.core import open_core


@dataclass(eq=False)
class Conn:
    id: int
    dead: bool = False
    silent: bool = False
    dirty: bool = False
    closed: bool = False
    pings: int = 0


class FakeDriver:
    """Every step takes `latency` on the virtual clock."""

    def __init__(self):
        self.latency = 0.01
        self.error = None
        self.attempts = []
        self.open = set()
        self.connecting = 0
        self.on_connect = lambda: None
        self._ids = itertools.count(1)

    async def connect(self):
        self.attempts.append(trio.current_time())
        self.connecting += 1
        try:
            await trio.sleep(self.latency)
        finally:
            self.connecting -= 1
        if self.error:
            raise self.error
        self.open.add(conn := Conn(next(self._ids)))
        return conn

    def go_down(self):
        self.error = gpool.ConnectError("the server is down")
        for conn in self.open:
            conn.dead = True

    def backend_pid(self, conn):
        return conn.id

    def is_alive(self, conn):
        return not conn.dead

    def is_clean(self, conn):
        return not conn.dirty and not conn.closed

    async def recover(self, conn):
        await trio.sleep(float("inf") if conn.silent else self.latency)
        if conn.dead or conn.closed:
            raise OSError("dead")

    async def clean(self, conn):
        await self.recover(conn)
        conn.dirty = False

    async def reset(self, conn):
        await trio.lowlevel.checkpoint()

    async def ping(self, conn):
        conn.pings += 1
        await self.recover(conn)

    async def aclose(self, conn):
        if not conn.closed:
            await self.recover(conn)

    def close(self, conn):
        conn.closed = True
        self.open.discard(conn)


@asynccontextmanager
async def fake_pool(**options):
    driver = FakeDriver()
    async with open_core(driver, Config(options)) as core:
        yield core, driver


async def borrow(core):
    return core.take() or await core.wait()
