"""When an event is done, and which loop gets it."""

import pytest
import trio
from hypothesis import given, settings
from hypothesis import strategies as st
from trio.testing import MockClock, assert_checkpoints, wait_all_tasks_blocked

from gpool import InvalidConfigError
from gpool.cdc import DecodeError, Op, SubscriberClosedError
from gpool.cdc._buffer import MAX_BYTES, EventBuffer
from gpool.cdc._event import Subject, new_event, new_mark
from gpool.cdc._stream import BufferedStream


class Stream(BufferedStream):
    """Events are numbered from 1, and the position after each is its number."""

    def __init__(self, *sizes, manual_ack=False, capacity=100):
        self.buffer, self.made = EventBuffer(capacity), 0
        super().__init__(self.buffer, None, manual_ack=manual_ack)
        for size in sizes:
            self.put(size)

    def put(self, count, *, ends=True, size=1):
        numbers = range(self.made + 1, self.made + count + 1)
        events = [new_event(Op.INSERT, Subject(), None, {"n": n}, size, (n, 0)) for n in numbers]
        events[-1].ends_transaction = ends
        self.made += count
        self.buffer.put(events)

    @property
    def done(self):
        return self.position.lsn


def numbers(events):
    return [event.after["n"] for event in events]


async def drain(loop):
    """Return all that comes before the loop ends or waits."""
    items = []
    with trio.move_on_after(100):
        async for item in loop:
            items.append(item)
    return items


async def test_an_event_is_done_when_its_loop_comes_back(autojump_clock):
    stream = Stream(3)
    async for event in stream:
        assert stream.done == event.lsn - 1
        if event.lsn == 2:
            event.after["n"] = "edited"
            break
    assert stream.done == 1
    assert numbers(await drain(stream)) == [2, 3]
    assert stream.done == 3


async def test_an_acked_event_is_not_repeated_and_a_late_ack_raises(autojump_clock):
    stream = Stream(3)
    async for first in stream:
        stream.ack(first)
        stream.ack(first)
        break
    second, _ = await drain(stream)
    assert numbers([second]) == [2]
    with pytest.raises(RuntimeError, match="manual_ack=True"):
        stream.ack(second)


async def test_ack_takes_only_this_streams_events(autojump_clock):
    stream, other = Stream(1), Stream(1)
    for wrong in (await anext(other), [await anext(stream)], None):
        with pytest.raises(ValueError, match="this stream"):
            stream.ack(wrong)
    assert stream.done == 0


@pytest.mark.parametrize("first_is", ["working", "waiting"])
async def test_a_second_task_is_refused_and_the_first_unharmed(autojump_clock, first_is):
    stream, seen = Stream(2), []

    async def first():
        async for event in stream:
            await trio.sleep(first_is == "working")
            seen.append(event)

    async with trio.open_nursery() as nursery:
        nursery.start_soon(first)
        await wait_all_tasks_blocked()
        with pytest.raises(trio.BusyResourceError):
            await drain(stream)
        assert stream.done == len(seen)
        stream.put(1)
        await trio.sleep(10)
        stream.stop()
    assert numbers(seen) == [1, 2, 3]


async def test_a_loop_in_another_task_takes_over_the_undone_event(autojump_clock):
    stream = Stream(2)

    async def fail():
        with pytest.raises(KeyError):
            async for _ in stream:
                raise KeyError

    async with trio.open_nursery() as nursery:
        nursery.start_soon(fail)
    assert numbers(await drain(stream)) == [1, 2]


@pytest.mark.parametrize("kind", ["__aiter__", "batches", "transactions"])
async def test_every_step_is_a_checkpoint_and_a_cancelled_one_takes_nothing(autojump_clock, kind):
    stream = Stream(1)
    with trio.move_on_after(0):
        await anext(getattr(stream, kind)())
    with assert_checkpoints():
        await anext(getattr(stream, kind)())
    assert stream.done == 0
    assert numbers(await drain(stream)) == [1]


async def test_a_batch_is_done_only_when_the_same_loop_comes_back(autojump_clock):
    stream = Stream(2, 3)
    batches = stream.batches(max_size=3)
    async for batch in batches:
        stream.ack(batch[1])
        batch.clear()
        break
    assert stream.done == 0
    assert list(map(numbers, await drain(batches))) == [[1, 3, 4], [5]]
    assert stream.done == 5


async def test_a_batch_waits_for_its_size_or_its_time_and_a_cancel_loses_none_of_it(autojump_clock):
    stream = Stream(1, 1)
    with trio.move_on_after(1):
        await anext(stream.batches(3, max_wait=None))
    start = trio.current_time()
    assert numbers(await anext(stream.batches(3, max_wait=5))) == [1, 2]
    stream.put(2)
    assert numbers(await anext(stream.batches(3, max_wait=5))) == [1, 2, 3]
    assert trio.current_time() - start == 5


async def test_a_growing_batch_waits_again_only_after_a_brisk_wait(autojump_clock):
    async def feed():
        await trio.sleep(0.5)
        for count in (3, 3, 2, 3):
            stream.put(count)
            await trio.sleep(1)

    stream = Stream(1)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(feed)
        assert numbers(await anext(stream.growing_batches(100, 1, 3))) == [*range(1, 10)]


async def test_the_end_of_a_load_ends_its_batch(autojump_clock):
    stream = Stream(1)
    stream.buffer.put([new_mark(Op.SNAPSHOT_END, 1)])
    stream.put(1)
    assert list(map(len, await drain(stream.batches(10, max_wait=1)))) == [2, 1]


@pytest.mark.parametrize("arguments", [(0,), (1.5,), (1, -1), (None, None)])
async def test_a_batch_that_could_not_be_is_refused(autojump_clock, arguments):
    with pytest.raises(InvalidConfigError, match="max_"):
        Stream().batches(*arguments)


async def test_a_transaction_is_done_read_or_not_when_the_outer_loop_comes_back(autojump_clock):
    stream, seen = Stream(2, 3, 1), []
    async for transaction in stream.transactions():
        seen.append((stream.done, transaction))
        if len(seen) == 1:
            assert numbers(await drain(transaction)) == [1, 2]
            assert stream.done == 0
        if len(seen) == 3:
            break
    assert [done for done, _ in seen] == [0, 2, 5]
    with pytest.raises(RuntimeError, match="moved on"):
        await anext(seen[1][1])
    assert numbers(await drain(stream)) == [6]


@pytest.mark.parametrize("manual_ack", [False, True])
async def test_a_new_loop_raises_after_a_transaction_was_left_half_read(autojump_clock, manual_ack):
    stream = Stream(3, manual_ack=manual_ack)
    async for transaction in stream.transactions():
        await anext(transaction)
        break
    with pytest.raises(RuntimeError, match="subscribe again"):
        await drain(stream)
    assert stream.done == 0


@pytest.mark.parametrize("comes_back", [False, True])
async def test_a_transaction_larger_than_the_buffer_is_not_kept_and_not_done_early(
    autojump_clock, comes_back
):
    stream = Stream(1, 50, capacity=4)
    async for transaction in stream.transactions():
        if len(await drain(transaction)) == 50:
            assert stream.done == 1 and len(stream.buffer.acks._undone) <= 5
            if not comes_back:
                break
            stream.stop()
    assert stream.done == (51 if comes_back else 1)


async def test_with_manual_ack_only_acks_count_in_any_order(autojump_clock):
    stream = Stream(4, manual_ack=True)
    events = [await anext(aiter(stream)), *await drain(stream)]
    assert numbers(events) == [1, 2, 3, 4]
    for index, done in [(3, 0), (1, 0), (0, 2), (0, 2), (2, 4)]:
        stream.ack(events[index])
        assert stream.done == done


async def test_with_manual_ack_a_transaction_cannot_be_passed_unread(autojump_clock):
    stream = Stream(2, 1, manual_ack=True)
    with pytest.raises(RuntimeError, match="to its end"):
        await drain(stream.transactions())
    assert stream.done == 0


async def test_with_manual_ack_tasks_share_whole_transactions(autojump_clock):
    stream, seen = Stream(2, 3, 1, 2, manual_ack=True), []

    async def work():
        async for transaction in stream.transactions():
            await trio.sleep(3)
            seen.append(numbers([event async for event in transaction]))

    with trio.move_on_after(100):
        async with trio.open_nursery() as nursery:
            for _ in range(3):
                nursery.start_soon(work)
    assert sorted(seen) == [[1, 2], [3, 4, 5], [6], [7, 8]]


async def test_with_manual_ack_a_cancelled_batch_goes_to_a_task_that_is_waiting(autojump_clock):
    stream = Stream(2, manual_ack=True)

    async def give_up():
        with trio.move_on_after(1):
            await anext(stream.batches(10, max_wait=None))

    async with trio.open_nursery() as nursery:
        nursery.start_soon(give_up)
        await wait_all_tasks_blocked()
        assert numbers(await drain(stream)) == [1, 2]


async def test_a_batch_put_back_as_its_waiting_rival_is_cancelled_leaves_the_buffer_whole(
    autojump_clock,
):
    stream = Stream(1, manual_ack=True, capacity=1)
    batch = await anext(stream.batches())
    async with trio.open_nursery() as nursery:
        nursery.start_soon(drain, stream)
        await wait_all_tasks_blocked()
        nursery.cancel_scope.cancel()
        stream.buffer.put_back(batch, True)
    assert numbers([await anext(stream)]) == [1]
    stream.put(1)
    assert numbers(await drain(stream)) == [2]


@pytest.mark.parametrize("batches", [False, True])
async def test_stop_ends_loops_at_the_next_boundary(autojump_clock, batches):
    stream, seen = Stream(3, 1), []
    async for item in stream.batches(2) if batches else stream:
        seen += item if batches else [item]
        stream.stop()
    assert (numbers(seen), stream.done) == ([1, 2, 3], 3)
    assert [event async for event in stream] == []


@pytest.mark.parametrize("kind", ["events", "batches", "transactions"])
async def test_a_failure_comes_after_the_events_read_and_never_looks_like_the_end(
    autojump_clock, kind
):
    stream, seen = Stream(1), []
    stream.put(2, ends=False)
    stream.buffer.fail(DecodeError("broken"))
    with pytest.raises(DecodeError):
        if kind == "transactions":
            async for transaction in stream.transactions():
                async for event in transaction:
                    seen.append(event)
        else:
            async for item in stream.batches(9, None) if kind == "batches" else stream:
                seen += item if kind == "batches" else [item]
    assert numbers(seen) == [1, 2, 3]
    assert stream.done == (1 if kind == "transactions" else 3)


async def test_closing_finishes_nothing_and_is_not_the_end_of_a_transaction(autojump_clock):
    stream = Stream(2)
    loop = stream.transactions()
    transaction = await anext(loop)
    event = await anext(transaction)
    stream.buffer.close()
    for step in (transaction, loop):
        with pytest.raises(SubscriberClosedError):
            await anext(step)
    with pytest.raises(SubscriberClosedError):
        stream.ack(event)
    assert stream.done == 0


@pytest.mark.parametrize(("count", "size"), [(4, 1), (1, MAX_BYTES)])
async def test_the_producer_waits_while_the_buffer_is_full_of_events_or_bytes(
    autojump_clock, count, size
):
    stream = Stream(capacity=4)
    stream.put(count, size=size)
    with trio.move_on_after(1) as waiting:
        await stream.buffer.wait_for_room()
    assert waiting.cancelled_caught
    await drain(stream)
    assert not stream.buffer.full


ACTS = st.sampled_from(["put", "put", "cancel", "tick", "tick", "settle", "pause"])


async def play(acts, capacity, tasks, batches, handling):
    stream, got, scopes = Stream(capacity=capacity, manual_ack=tasks > 1), [], {}

    async def consume(number):
        while True:
            with trio.CancelScope() as scopes[number]:
                async for item in stream.batches(3, 0.1) if batches else stream:
                    for event in item if batches else [item]:
                        got.extend(numbers([event]))
                        stream.ack(event)
                    if handling:
                        await trio.sleep(handling)

    async with trio.open_nursery() as nursery:
        for number in range(tasks):
            nursery.start_soon(consume, number)
        await wait_all_tasks_blocked()
        for at, act in enumerate(acts):
            if act == "put" and not stream.buffer.full:
                stream.put(1)
            elif act == "cancel":
                scopes[at % tasks].cancel()
            elif act == "settle":
                await wait_all_tasks_blocked()
            else:
                await trio.sleep(0.25 if act == "pause" else 0)
        await trio.sleep(1000)
        nursery.cancel_scope.cancel()
    assert stream.done == stream.made
    # Batches that several tasks fill at once may end in any order.
    assert (sorted(got) if tasks > 1 else got) == list(range(1, stream.made + 1))


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(
    st.lists(ACTS, min_size=10, max_size=60),
    st.sampled_from([1, 2, 50]),
    st.integers(1, 2),
    st.booleans(),
    st.sampled_from([0, 0.1, 0.25, 1]),
    st.random_module(),
)
def test_every_event_comes_once_however_loops_are_cancelled(
    acts, capacity, tasks, batches, handling, _
):
    trio.run(play, acts, capacity, tasks, batches, handling, clock=MockClock(autojump_threshold=0))
