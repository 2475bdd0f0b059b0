"""A greenlet that is used again carries nothing from one call into the next."""

import contextvars
import gc
import weakref

import greenlet
import pytest
import trio
from sqlalchemy import text

from gpool.sqlalchemy._greenlets import ACCEPTED

tenant = contextvars.ContextVar("tenant", default=None)


class Thing:
    pass


async def test_each_call_has_its_own_tasks_context(sessions):
    def work(session, number):
        used.add(greenlet.getcurrent())
        assert tenant.get() == number
        assert session.scalar(text("SELECT :n + 0"), {"n": number}) == number
        tenant.set(-number)

    async def task(number):
        for _ in range(5):
            tenant.set(number)
            async with sessions() as session:
                await session.run_sync(work, number)
            assert tenant.get() == -number

    used = set()
    async with trio.open_nursery() as nursery:
        for number in range(1, 5):
            nursery.start_soon(task, number)
    assert tenant.get() is None
    assert len(used) <= 4 if ACCEPTED else len(used) == 20


async def test_an_idle_greenlet_keeps_no_argument_result_or_context(engine):
    async def task():
        tenant.set(thing := Thing())
        references.append(weakref.ref(thing))
        assert await conn.run_sync(lambda _, given: given, thing) is thing

    references = []
    async with engine.connect() as conn:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(task)
        await trio.lowlevel.checkpoint()
        gc.collect()
        assert references[0]() is None


async def test_an_error_comes_out_once(engine):
    async with engine.connect() as conn:
        with pytest.raises(ZeroDivisionError):
            await conn.run_sync(lambda _: 1 / 0)
        assert await conn.run_sync(lambda _: ()) == ()
