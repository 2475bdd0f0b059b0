"""A server with no database, for the vendor-neutral pool."""

import itertools
from contextlib import asynccontextmanager
from dataclasses import dataclass

import trio

import gpool
from gpool._pooling.config import Config
from gpool._pooling.lender import open_lender


@dataclass(eq=False)
class Conn:
    driver: "FakeDriver"
    backend_pid: int
    dead: bool = False
    silent: bool = False
    dirty: bool = False
    closed: bool = False
    worn_out: bool = False
    pings: int = 0

    @property
    def lost(self):
        return self.dead or self.closed

    def is_alive(self):
        return not self.dead

    def is_clean(self):
        return not self.dirty and not self.closed

    async def recover(self):
        await trio.sleep(float("inf") if self.silent else self.driver.latency)
        if self.lost:
            raise OSError("dead")

    async def clean(self):
        await self.recover()
        self.dirty = False

    async def reset(self):
        await trio.lowlevel.checkpoint()

    async def ping(self):
        self.pings += 1
        await self.recover()

    def hang_up(self):
        self.closed = True

    async def aclose(self):
        await self.recover()

    def close(self):
        self.closed = True
        self.driver.open.discard(self)


class FakeDriver:
    """Every step takes `latency` on the virtual clock."""

    def __init__(self):
        self.latency = 0.01
        self.error = None
        self.attempts = []
        self.open = set()
        self.connecting = 0
        self._ids = itertools.count(1)

    async def connect(self, instruments):
        self.attempts.append(trio.current_time())
        self.connecting += 1
        try:
            await trio.sleep(self.latency)
        finally:
            self.connecting -= 1
        if self.error:
            raise self.error
        self.open.add(conn := Conn(self, next(self._ids)))
        return conn

    def go_down(self):
        self.error = gpool.ConnectError("the server is down")
        for conn in self.open:
            conn.dead = True


@asynccontextmanager
async def fake_pool(**options):
    driver = FakeDriver()
    async with open_lender(driver.connect, Config(options)) as lender:
        yield lender, driver


async def borrow(lender):
    return lender.take() or await lender.wait()
