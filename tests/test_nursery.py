import pytest
import trio

from gpool._util.nursery import open_background


async def test_the_bodys_error_keeps_its_cause_and_context():
    cause, context = OSError(), KeyError()
    with pytest.raises(ValueError) as caught:
        async with open_background() as background:
            background.start_soon(trio.sleep_forever)
            try:
                raise context
            except KeyError:
                raise ValueError from cause
    assert (caught.value.__cause__, caught.value.__context__) == (cause, context)


async def test_tasks_outlast_a_cancellation_until_the_body_has_left():
    steps = []

    async def task():
        try:
            await trio.sleep_forever()
        finally:
            steps.append("task")

    with trio.CancelScope() as scope:
        async with open_background() as background:
            background.start_soon(task)
            scope.cancel()
            with trio.CancelScope(shield=True):
                await trio.testing.wait_all_tasks_blocked()
            steps.append("body")
            await trio.lowlevel.checkpoint()
    assert steps == ["body", "task"] and scope.cancelled_caught


async def test_a_tasks_crash_stops_the_body_and_comes_out():
    async def crash():
        raise KeyError

    with pytest.raises(KeyError):
        async with open_background() as background:
            background.start_soon(crash)
            await trio.sleep_forever()
