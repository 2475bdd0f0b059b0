"""Users store checkpoints, so their text must stay readable, and damage must be noticed."""

import pickle

import pytest

from gpool import InvalidConfigError
from gpool.cdc import Event, Op, Position, PositionLostError
from gpool.cdc._checkpoint import Checkpoint, Hold
from gpool.postgres._source.history import History, NotReadyError, Origin
from gpool.postgres._source.options import read_options, read_request

STORED = "gpool1:pg:00000000/00000150:00000003:7b.5.9.2.100.0.0.140.4001:e2106f74"


def history(timelines, end=0x900, started=1, is_standby=False):
    return History(123, 5, 9, timelines, end, started, is_standby)


def read(after):
    config = read_options("", {"slot_name": "s", "publication_name": "p"})
    return read_request(config, after, snapshot=False, manual_ack=False, heartbeats=False)


def test_the_stored_format():
    made = history({1: 0, 2: 0x100}).checkpoint((0x150, 3), Hold(0x140, (0x4001,)))
    assert str(made) == STORED
    request = read(f"{STORED}   \n")
    assert request.after == (0x150, 3)
    assert request.origin == Origin(123, 5, 9, 2, 0x100, 0, 0, Hold(0x140, (0x4001,)))


def test_the_longest_checkpoint_fits():
    long, short = 2**64 - 1, 2**32 - 1
    widest = History(long, short, long, {short: long - 1}, long, long, True, short)
    assert len(str(widest.checkpoint((long, short), Hold(long, (short,) * 4)))) <= 200


def test_any_cut_or_changed_character_is_refused():
    cut = [STORED[:end] for end in range(len(STORED))] + [STORED[i:] for i in range(1, len(STORED))]
    changed = [f"{STORED[:i]}{chr(ord(c) ^ 1)}{STORED[i + 1 :]}" for i, c in enumerate(STORED)]
    for text in [*cut, *changed, STORED + "0", "é" * 10**6]:
        with pytest.raises(InvalidConfigError):
            read(text)
    with pytest.raises(InvalidConfigError, match="later version"):
        read("gpool2:whatever")


def test_another_vendors_checkpoint_is_another_cluster():
    request = read(str(Checkpoint((1, 0), "mysql", "some-uuid")))
    with pytest.raises(PositionLostError, match="another cluster"):
        history({1: 0}).check_continues(request.after, request.origin)


def test_an_event_made_by_hand_has_the_checkpoint_that_it_was_given():
    event = pickle.loads(pickle.dumps(Event(Op.INSERT, checkpoint=STORED)))
    assert (event.checkpoint, event.position) == (STORED, Position(0x150, 3))
    assert Event(Op.INSERT, checkpoint="any text").checkpoint == "any text"
    with pytest.raises(InvalidConfigError, match="made by hand"):
        read(Event(Op.INSERT, position=Position(5)).checkpoint)


@pytest.mark.parametrize(
    ("was", "at", "now", "error"),
    [
        ({1: 0}, (0x100, 0), history({1: 0, 2: 0x100}), None),
        ({1: 0}, (0x100, 1), history({1: 0, 2: 0x100}), PositionLostError),
        ({1: 0}, (0x101, 0), history({1: 0, 2: 0x100, 3: 0x200}), PositionLostError),
        ({1: 0, 2: 0x100}, (0x100, 0), history({1: 0}), None),
        ({1: 0, 2: 0x100}, (0x150, 0), history({1: 0}), PositionLostError),
        ({1: 0, 2: 0x100}, (0x150, 0), history({1: 0, 2: 0x120}), PositionLostError),
        ({1: 0, 2: 0x100}, (0x150, 0), history({1: 0, 3: 0x100}), PositionLostError),
        ({1: 0, 2: 0x100}, (0x150, 0), history({1: 0}, is_standby=True), NotReadyError),
        ({1: 0}, (0x900, 1), history({1: 0}), PositionLostError),
        ({1: 0}, (0x901, 0), history({1: 0}, is_standby=True), NotReadyError),
    ],
)
def test_a_log_continues_a_position_only_if_it_has_all_before_it(was, at, now, error):
    origin = history(was).origin(at)
    if error is None:
        assert now.check_continues(at, origin) is None
    else:
        with pytest.raises(error):
            now.check_continues(at, origin)
