import itertools
from contextlib import asynccontextmanager, suppress

import pytest
import trio

import gpool
from gpool._opening import registry as _registry


class Member:
    def __init__(self, name, log, fails=False):
        self.name, self.log, self.fails = name, log, fails

    async def aclose(self):
        self.log.append(self.name)
        if self.fails:
            raise OSError(self.name)
        await trio.lowlevel.checkpoint()


@pytest.fixture
def log(monkeypatch):
    """Registers the vendor "fake", and lists its members as they close."""
    monkeypatch.setattr(
        _registry, "_factories", {k: dict(v) for k, v in _registry._factories.items()}
    )
    closed = []

    @asynccontextmanager
    async def factory(conninfo, fails=False, before=None):
        if before:
            await before()
        member = Member(conninfo, closed, fails)
        async with trio.open_nursery():  # So that leaving in the wrong task or order would show.
            yield member
        await member.aclose()

    gpool.register_pool("fake", factory)
    gpool.register_subscriber("fake", factory)
    return closed


@pytest.mark.parametrize("order", list(itertools.permutations("abc")))
async def test_members_can_be_removed_in_any_order(log, order):
    async with gpool.open_engine() as engine:
        for name in "abc":
            await engine.open_pool(name, name, vendor="fake")
        assert engine.pools() == ["a", "b", "c"]
        for name in order:
            await engine.remove_pool(name)
        assert log == list(order) and engine.pools() == []
        with pytest.raises(gpool.NotRegisteredError, match="no pool 'a'") as caught:
            await engine.remove_pool("a")
        assert isinstance(caught.value, KeyError)
    assert log == list(order)


async def test_replacing_closes_nothing_but_what_the_engine_opened_closes_with_it(log):
    default = Member("adopted", log)
    async with gpool.open_engine(default, Member("subscriber", log)) as engine:
        assert engine.pool() is default and engine.subscribers() == [gpool.DEFAULT]
        await engine.open_pool(gpool.DEFAULT, "opened", vendor="fake")
        engine.add_pool(gpool.DEFAULT, last := Member("last", log))
        engine.add_pool("again", last)
        assert engine.pool() is last and log == []
    assert log[0] == "subscriber" and sorted(log[1:]) == ["last", "opened"]


async def test_failing_closes_stop_no_other_and_are_raised_together_each_time(log):
    with pytest.raises(ExceptionGroup) as on_leaving:
        async with gpool.open_engine(Member("a", log, fails=True)) as engine:
            await engine.open_pool("b", "b", vendor="fake")
            await engine.open_subscriber("c", "c", vendor="fake", fails=True)
            with pytest.raises(ExceptionGroup) as first:
                await engine.aclose()
            with pytest.raises(gpool.PoolClosedError):
                await engine.open_pool("d", "d", vendor="fake")
    assert on_leaving.value is first.value
    assert [str(error) for error in first.value.exceptions] == ["c", "a"]
    assert sorted(log) == ["a", "b", "c"]


async def test_the_bodys_error_comes_out_as_itself(log):
    with pytest.raises(KeyError, match="Closing the engine failed too"):
        async with gpool.open_engine(Member("a", log, fails=True)):
            raise KeyError


async def test_a_failed_or_cancelled_open_leaves_nothing(log):
    async def refuse():
        raise gpool.ConnectError

    tasks = trio.lowlevel.current_statistics().tasks_living
    async with gpool.open_engine() as engine:
        with pytest.raises(gpool.ConnectError):
            await engine.open_pool("a", vendor="fake", before=refuse)
        with trio.move_on_after(0.01):
            await engine.open_pool("a", vendor="fake", before=trio.sleep_forever)
        assert engine.pools() == [] and trio.lowlevel.current_statistics().tasks_living == tasks
        with pytest.raises(gpool.InvalidConfigError, match="expected an open pool"):
            engine.add_pool("a", gpool.open_pool(vendor="fake"))


async def test_closing_interrupts_an_open_under_way(log):
    async def opener():
        with pytest.raises(gpool.PoolClosedError):
            await engine.open_pool("a", vendor="fake", before=trio.sleep_forever)

    async with trio.open_nursery() as nursery, gpool.open_engine() as engine:
        nursery.start_soon(opener)
        await trio.testing.wait_all_tasks_blocked()


def test_the_registry_explains_its_refusals(log):
    with pytest.raises(gpool.VendorNotRegisteredError, match="Known: fake, postgres"):
        gpool.open_subscriber(vendor="oracle")
    for vendor, factory in [("", print), ("x", None)]:
        with pytest.raises(gpool.InvalidConfigError):
            gpool.register_pool(vendor, factory)


async def test_a_failed_close_is_raised_from_a_cancelled_body_with_a_nursery(log):
    with pytest.RaisesGroup(OSError, flatten_subgroups=True), trio.CancelScope() as scope:
        async with gpool.open_engine(Member("a", log, fails=True)), trio.open_nursery() as nursery:
            nursery.start_soon(trio.sleep_forever)
            scope.cancel()
            await trio.sleep_forever()


async def test_a_vendors_block_may_swallow_an_error(log):
    @asynccontextmanager
    async def forgiving(conninfo):
        with suppress(KeyError):
            yield Member(conninfo, log)
        log.append("swallowed")

    gpool.register_pool("forgiving", forgiving)
    async with gpool.open_pool("a", vendor="forgiving"):
        raise KeyError
    assert log == ["swallowed"]
