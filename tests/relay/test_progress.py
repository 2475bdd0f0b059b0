import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpool.cdc import Event, Op, Position, PositionLostError
from gpool.relay import BrokerError
from gpool.relay._progress import Progress
from gpool.relay._run import _starting_point


def change(number):
    return Event(Op.DELETE, xid=1, position=Position(100, number), checkpoint=f"c{number}")


def test_the_stored_format_never_changes():
    steps = Progress.parse("1 slot").advance(change(2), ["delete", "tombstone", "create"])
    assert steps == [
        ("delete", "1 slot 00000000/00000064:00000002 1"),
        ("tombstone", "1 slot 00000000/00000064:00000002 2"),
        ("create", "1 c2"),
    ]
    for text, checkpoint, is_loading in [
        ("1 slot", None, False),
        ("1 loading", None, True),
        ("1 loading@c1", "c1", True),
        ("1 c1 00000000/00000064:00000002 1", "c1", False),
        ("2 loading-chunks", None, True),
        ("2 loading-chunks@c1", "c1", True),
        ("2 c1 masks=6f:16384.2.0a1b2c3d", "c1", False),
        ("2 c1 00000000/00000064:00000002 1 masks=6f:1.2.0a1b2c3d,1.3.0a1b2c3e", "c1", False),
    ]:
        found = Progress.parse(text)
        assert (str(found), found.checkpoint, found.is_loading) == (text, checkpoint, is_loading)


@pytest.mark.parametrize(
    "text", ["", "2 c1", "3 c1", "1", "1 c1 extra", "1 c1 nowhere 1", "2 c1 masks=6f:1.2"]
)
def test_progress_that_cannot_be_read_is_refused(text):
    with pytest.raises(BrokerError, match="later version"):
        Progress.parse(text)


@given(
    st.lists(st.integers(0, 3), max_size=8), st.lists(st.tuples(st.integers(1, 4), st.booleans()))
)
def test_each_record_is_stored_once_wherever_the_relay_dies(sizes, lives):
    records = [[(number, part) for part in range(size)] for number, size in enumerate(sizes, 1)]
    stored, text = [], "1 c0"
    for life, loads_first in [*lives, (100, False)]:
        progress, steps = Progress.parse(text), []
        done = int(progress.checkpoint[1:])
        if loads_first:  # A row of a load has the position of the event before it.
            row = Event(Op.READ, position=Position(100, done), checkpoint=f"c{done}")
            steps += progress.advance(row, [None])
        for number in range(done + 1, len(sizes) + 1):
            steps += progress.advance(change(number), records[number - 1])
        for step in steps[:life]:
            stored.append(step[0])
            text = step[1]
    assert [record for record in stored if record] == [r for each in records for r in each]


def test_a_first_load_is_no_place_to_go_on_from_until_it_ends():
    progress = Progress.loading(None)
    assert progress.advance(Event(Op.READ, checkpoint="c0"), ["row"]) == [("row", "1 loading@c0")]
    progress.advance(Event(Op.SNAPSHOT_END, position=Position(100), checkpoint="c1"), [])
    assert str(progress) == "1 c1"


@pytest.mark.parametrize(
    ("stored", "has_slot", "snapshot", "from_slot", "start"),
    [
        ("c1", True, True, False, "c1"),
        ("c1", True, True, True, "c1"),
        ("c1", False, True, False, "loading@c1"),
        ("c1", False, False, False, "c1"),  # The stream then says that the slot is lost.
        ("slot", True, False, False, "slot"),
        ("loading", False, False, False, "slot"),
        ("loading@c1", False, True, True, "loading@c1"),
        ("loading@c1", True, True, True, "slot"),
    ],
)
def test_where_a_run_starts(stored, has_slot, snapshot, from_slot, start):
    assert _starting_point(Progress(stored), has_slot, snapshot, from_slot).place == start


@pytest.mark.parametrize("stored", ["loading", "loading@c1"])
def test_a_slot_with_no_finished_load_is_refused(stored):
    with pytest.raises(PositionLostError):
        _starting_point(Progress(stored), has_slot=True, snapshot=True, from_slot=False)
