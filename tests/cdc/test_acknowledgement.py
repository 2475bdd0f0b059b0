"""Whatever the order of frames, loops, acks and reconnects, nothing undone is confirmed.

A model server sends frames to the real sequencer, buffer and dispatcher. The oracle is what the
slot is for: a consumer that starts again at `stream.position` must get all that is not done.
"""

from collections import deque

import trio
from hypothesis import given, settings
from hypothesis import strategies as st
from trio.testing import MockClock

from gpool.cdc import Column, Position
from gpool.cdc._buffer import EventBuffer
from gpool.cdc._stream import BufferedStream
from gpool.postgres._pgoutput.sequencer import Sequencer

from . import encoding as wire

# For each transaction: its rows (True) and unasked-for messages, and the gap before its commit.
HISTORIES = st.lists(
    st.tuples(st.lists(st.sampled_from([True, True, False]), max_size=5), st.integers(0, 2)),
    min_size=2,
    max_size=6,
)
STEPS = st.lists(
    st.tuples(
        st.sampled_from(["send"] * 4 + ["step"] * 3 + ["ack", "ack", "leave", "reconnect"]),
        st.integers(0, 7),
    ),
    min_size=15,
    max_size=60,
)


def frames_from(history, start):
    """As the server does: whole transactions, but none whose commit begins before `start`."""
    yield wire.keepalive(1)
    yield wire.frame(wire.relation(1, "s", "t", [Column("id", 23, -1, True)]))
    end, number = 10, 0
    for changes, gap in history:
        commit, messages = end + gap, []  # With no gap, it begins where the last one ended.
        for is_row in changes:
            number += is_row
            messages.append(wire.insert(1, [str(number)]) if is_row else wire.message("p", b""))
        yield wire.keepalive(commit)
        end = commit + 3
        if commit >= start:
            yield from map(wire.frame, [wire.begin(commit), *messages])
            yield wire.keepalive(commit)
            yield wire.frame(wire.commit(commit, end))
    yield wire.keepalive(end + 1)


def numbers(events):
    return [int(event.after["id"]) for event in events]


def replay(history, position):
    sequencer = Sequencer((position.lsn, position.index))
    for frame in frames_from(history, position.lsn):
        sequencer.feed(frame)
    return sequencer.events


class Model:
    def __init__(self, history, capacity, manual, batches):
        self.history, self.manual, self.batches = history, manual, batches
        self.positions = {numbers([e])[0]: e.position for e in replay(history, Position(0))}
        assert len(self.positions) == sum(sum(changes) for changes, _ in history)
        self.buffer = EventBuffer(capacity)
        self.stream = BufferedStream(self.buffer, None, manual_ack=manual)
        self.read, self.held, self.done = [], [], set()
        self.confirmed, self.loop = Position(0), None
        self.reconnect()

    def reconnect(self):
        self.sequencer = Sequencer(self.buffer.acks.latest)
        self.frames = deque(frames_from(self.history, self.buffer.acks.latest[0]))

    def send(self, count):
        for _ in range(count):
            if self.frames and not self.buffer.full:
                self.sequencer.feed(self.frames.popleft())
                events = self.sequencer.take_events()
                self.read += numbers(events)
                self.buffer.put(events)
                self.buffer.acks.advance((self.sequencer.reached, 0))

    async def step(self):
        if not self.manual:
            if self.loop is not None:
                self.done.update(numbers(self.held))
            self.held = []
        if self.loop is None:
            self.loop = self.stream.batches(3, 0.5) if self.batches else aiter(self.stream)
        with trio.move_on_after(1) as waiting:
            got = await anext(self.loop)
            self.held += got if self.batches else [got]
        if waiting.cancelled_caught:
            self.loop = None
        assert all(e.position == self.positions[numbers([e])[0]] for e in self.held)
        if not self.manual and self.held:
            assert numbers(self.held)[0] == min(self.positions.keys() - self.done)

    def ack(self, pick):
        if self.held:
            self.stream.ack(event := self.held[pick % len(self.held)])
            self.done.update(numbers([event]))

    def check(self):
        assert self.read == list(self.positions)[: len(self.read)], "a gap or a repeat"
        position = self.stream.position
        assert self.confirmed <= position
        self.confirmed = position
        undone = [number for number in self.positions if number not in self.done]
        rest = [number for number in self.positions if undone and number >= undone[0]]
        assert numbers(replay(self.history, position)) == rest
        assert set(rest) <= set(numbers(replay(self.history, Position(position.lsn))))


async def run(history, steps, capacity, manual, batches):
    model = Model(history, capacity, manual, batches)
    for action, pick in steps:
        match action:
            case "send":
                model.send(pick + 1)
            case "step":
                await model.step()
            case "ack":
                model.ack(pick)
            case "leave":
                model.loop = None
            case "reconnect":
                model.reconnect()
        model.check()
    while model.frames or len(model.done) < len(model.positions):
        model.send(100)
        await model.step()
        for pick in range(len(model.held)):
            model.ack(pick)
    model.check()
    assert model.stream.position == Position(model.sequencer.received)


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(HISTORIES, STEPS, st.sampled_from([1, 3, 50]), st.booleans(), st.booleans())
def test_nothing_undone_is_ever_confirmed(history, steps, capacity, manual, batches):
    clock = MockClock(autojump_threshold=0)
    trio.run(run, history, steps, capacity, manual, batches, clock=clock)
