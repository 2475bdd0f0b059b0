"""Who reads the input: the reader's task, or a loop that has caught up."""

from collections import deque

import pytest
import trio
from hypothesis import given, settings
from hypothesis import strategies as st
from trio.lowlevel import current_task
from trio.testing import MockClock, wait_all_tasks_blocked

from gpool.cdc import Op, SubscriberClosedError
from gpool.cdc._event import Subject, new_event
from gpool.cdc._loan import PATIENCE, Loan

from .test_loops import Stream, numbers


class Reader:
    """Follows an input that, like a socket, only one task may wait on."""

    def __init__(self, **options):
        self.stream = Stream(**options)
        self.feed = self.stream.feed
        self.input = deque()
        self.takers = []  # The task that took each item of input.
        self.error = None
        self._waiter, self._woken = None, {}

    def send(self, *items):
        """An item is a number of events, or an error that reading it raises."""
        self.input += items
        self._resume(woken=False)

    def _resume(self, woken=True):
        if (task := self._waiter) is not None:
            self._waiter = None
            self._woken[task] = woken
            trio.lowlevel.reschedule(task)

    async def _readable(self):
        assert self._waiter is None, "two tasks wait on the input"
        if self.input:
            return await trio.lowlevel.checkpoint()

        def abort(_):
            self._waiter = None
            return trio.lowlevel.Abort.SUCCEEDED

        self._waiter = current_task()
        await trio.lowlevel.wait_task_rescheduled(abort)
        if self._woken.pop(current_task()):
            raise trio.ClosedResourceError

    def _step(self):
        while self.input and not self.feed.full:
            self.takers.append(current_task())
            if isinstance(item := self.input.popleft(), BaseException):
                raise item
            if item:
                self.stream.put(item)
        return int(self.feed.full)

    async def run(self):
        self.task = current_task()
        try:
            while True:
                await self.feed.wait_for_room()
                starved = self.feed.starved
                if (status := self._step()) == 0 and starved:
                    status = await self.feed.lend(Loan(self._readable, self._resume, self._step))
                if status == 0:
                    await self._readable()
        except (ValueError, SystemExit) as error:
            self.error = error
            self.feed.fail(ValueError("the reader failed"))

    async def deliver(self, *items):
        await wait_all_tasks_blocked()
        self.send(*items)
        await wait_all_tasks_blocked()


@pytest.fixture
def start(nursery):
    """Start a reader and a loop, and return once the loop has been lent the input."""

    async def start(handle=trio.lowlevel.checkpoint, **options):
        reader = Reader(**options)
        reader.got, reader.scope, reader.ending = [], trio.CancelScope(), None

        async def consume():
            reader.consumer = current_task()
            try:
                with reader.scope:
                    async for event in reader.stream:
                        reader.got += numbers([event])
                        await handle()
                reader.ending = "ended"
            except (ValueError, SubscriberClosedError) as error:
                reader.ending = error

        nursery.start_soon(reader.run)
        await wait_all_tasks_blocked()
        nursery.start_soon(consume)
        await reader.deliver(0)
        await reader.deliver(0)
        assert reader.takers == [reader.task, reader.consumer]
        return reader

    return start


async def test_a_loop_that_keeps_up_reads_for_itself_however_long_it_waits(autojump_clock, start):
    reader = await start()
    for pause in (0, PATIENCE / 2, PATIENCE * 100, 0, PATIENCE * 1.5):
        await trio.sleep(pause)
        await reader.deliver(2)
    assert reader.got == list(range(1, 11)) and reader.stream.done == 10
    assert set(reader.takers[1:]) == {reader.consumer}


async def test_an_idle_loan_keeps_no_timer(autojump_clock, start):
    await start()
    await trio.sleep(PATIENCE * 2)
    assert trio.lowlevel.current_statistics().seconds_to_next_deadline == float("inf")


@pytest.mark.parametrize("idle", [0, PATIENCE * 100])
async def test_reading_ahead_resumes_behind_a_busy_loop(autojump_clock, start, idle):
    reader = await start(trio.sleep_forever)
    await trio.sleep(idle)
    await reader.deliver(1)
    reader.send(5)
    await trio.sleep(PATIENCE * 1.01)
    assert reader.feed.count == 5 and reader.takers[-1] is reader.task


async def test_a_step_that_fills_the_feed_gives_the_input_back_at_once(autojump_clock, start):
    reader = await start(capacity=2)
    await reader.deliver(1, 1, 1)
    assert reader.got == [1, 2, 3] and trio.current_time() == 0
    assert reader.takers[2:] == [reader.consumer, reader.consumer, reader.task]


@pytest.mark.parametrize("error", [ValueError(), SystemExit()], ids=repr)
async def test_an_error_in_a_loops_step_is_the_readers_and_nothing_more_is_read(
    autojump_clock, start, error
):
    reader = await start()
    await reader.deliver(2, error, 1)
    assert reader.got == [1, 2] and list(reader.input) == [1]
    assert reader.error is error and str(reader.ending) == "the reader failed"


@pytest.mark.parametrize("first", ["input", "cancel"])
async def test_a_cancel_and_input_in_one_tick_lose_nothing(autojump_clock, start, first):
    reader = await start()
    acts = [lambda: reader.send(2), reader.scope.cancel]
    for act in acts if first == "input" else reversed(acts):
        act()
    await wait_all_tasks_blocked()
    assert reader.stream.done == 0 and not reader.input
    assert numbers(await anext(reader.stream.batches())) == [1, 2]


async def test_an_event_from_elsewhere_wakes_the_loop_and_keeps_its_place(autojump_clock, start):
    reader = await start()
    reader.send(1)
    reader.stream.put(1)
    await wait_all_tasks_blocked()
    assert reader.got == [1, 2] and trio.current_time() == 0


async def test_an_event_that_another_task_puts_back_wakes_the_loop(autojump_clock, start):
    reader = await start(manual_ack=True)
    reader.feed.put_back([new_event(Op.INSERT, Subject(), None, {"n": 7})], True)
    await wait_all_tasks_blocked()
    assert reader.got == [7]


async def test_a_stop_and_a_close_wake_the_loop(autojump_clock, start):
    stopped, closed = await start(), await start()
    stopped.stream.stop()
    closed.feed.close()
    await wait_all_tasks_blocked()
    assert stopped.ending == "ended" and isinstance(closed.ending, SubscriberClosedError)


async def test_tasks_that_wait_together_are_not_lent_the_input(autojump_clock, start, nursery):
    reader = await start(trio.sleep_forever, manual_ack=True)

    async def second():
        async for event in reader.stream:
            reader.got += numbers([event])

    nursery.start_soon(second)
    for _ in range(3):
        await reader.deliver(1)
    assert reader.got == [1, 2, 3] and reader.takers[2:] == [reader.task] * 3


ACTS = st.sampled_from(["send", "keepalive", "put", "cancel", "tick", "tick", "settle", "pause"])


async def play(acts, capacity, tasks, batches, handling):
    reader, got, scopes = Reader(capacity=capacity, manual_ack=tasks > 1), [], {}

    async def consume(number):
        while True:
            with trio.CancelScope() as scopes[number]:
                async for item in reader.stream.batches(3, 0.1) if batches else reader.stream:
                    for event in item if batches else [item]:
                        got.extend(numbers([event]))
                        reader.stream.ack(event)
                    if handling:
                        await trio.sleep(handling)

    async with trio.open_nursery() as nursery:
        nursery.start_soon(reader.run)
        for number in range(tasks):
            nursery.start_soon(consume, number)
        await wait_all_tasks_blocked()
        for at, act in enumerate(acts):
            if act in ("send", "keepalive"):
                reader.send(int(act == "send"))
            elif act == "put" and not reader.feed.full:
                reader.stream.put(1)
            elif act == "cancel":
                scopes[at % tasks].cancel()
            elif act == "settle":
                await wait_all_tasks_blocked()
            else:
                await trio.sleep(PATIENCE if act == "pause" else 0)
        await trio.sleep(1000)
        nursery.cancel_scope.cancel()
    assert not reader.input and reader.stream.done == reader.stream.made
    # Batches that several tasks fill at once may end in any order.
    assert (sorted(got) if tasks > 1 else got) == list(range(1, reader.stream.made + 1))


@settings(max_examples=500, derandomize=True, deadline=None, database=None)
@given(
    st.lists(ACTS, min_size=10, max_size=60),
    st.sampled_from([1, 2, 50]),
    st.integers(1, 2),
    st.booleans(),
    st.sampled_from([0, PATIENCE / 2, PATIENCE, PATIENCE * 3]),
    st.random_module(),
)
def test_every_event_comes_once_whoever_reads_it(acts, capacity, tasks, batches, handling, _):
    trio.run(play, acts, capacity, tasks, batches, handling, clock=MockClock(autojump_threshold=0))
