"""Users store positions, so their text must never change."""

import pickle

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpool import InvalidConfigError
from gpool.cdc import LSN, Column, Event, Op, Position

POSITIONS = st.builds(Position, st.integers(0, 2**64 - 1), st.integers(0, 2**32 - 1))


@pytest.mark.parametrize(
    ("lsn", "index", "stored", "printed"),
    [
        (0, 0, "00000000/00000000:00000000", "0/0"),
        (0x16B3748, 3, "00000000/016B3748:00000003", "0/16B3748"),
        (0xAB_0000_000C, 255, "000000AB/0000000C:000000FF", "AB/C"),
        (2**64 - 1, 2**32 - 1, "FFFFFFFF/FFFFFFFF:FFFFFFFF", "FFFFFFFF/FFFFFFFF"),
    ],
)
def test_the_stored_format(lsn, index, stored, printed):
    assert str(Position(lsn, index)) == stored
    assert Position.parse(stored) == Position.parse(f" {stored.lower()}\n") == Position(lsn, index)
    assert str(LSN(lsn)) == f"{LSN(lsn)}" == printed
    assert LSN(printed) == lsn


@settings(derandomize=True, deadline=None, database=None)
@given(POSITIONS, POSITIONS)
def test_positions_round_trip_and_sort_as_their_text(a, b):
    assert {Position.parse(str(a)), pickle.loads(pickle.dumps(a))} == {a}
    assert (a < b) == (str(a) < str(b)) == ((a.lsn, a.index) < (b.lsn, b.index))


@pytest.mark.parametrize(
    "text", ["", "0/16B3748", "0/16B3748:3", "00000000/016B3748:0000000", None, 7, b"0/0"]
)
def test_a_position_cut_short_or_of_another_form_is_refused(text):
    with pytest.raises(InvalidConfigError, match="looks like"):
        Position.parse(text)


@pytest.mark.parametrize("value", [-1, 2**64, True, 1.0, None, "", "12", "0/", "1/123456789"])
def test_what_is_no_lsn_is_refused(value):
    with pytest.raises(InvalidConfigError, match="LSN"):
        LSN(value)


@pytest.mark.parametrize("index", [-1, 2**32, True, "1"])
def test_what_is_no_index_is_refused(index):
    with pytest.raises(InvalidConfigError, match="index"):
        Position(1, index)


def test_an_event_made_for_a_test_pickles_and_keeps_its_key_through_edits():
    columns = [Column("id", 23, -1, True), Column("name", 25, -1, False)]
    row = {"id": "1", "name": "a"}
    event = Event(Op.UPDATE, table="t", columns=columns, after=row, position=Position(5, 2))
    event = pickle.loads(pickle.dumps(event))
    event.after["id"] = "edited"
    assert (event.key, event.before, event.after["id"]) == ({"id": "1"}, None, "edited")
    assert (type(event.lsn), event.lsn, event.position) == (LSN, 5, Position(5, 2))
