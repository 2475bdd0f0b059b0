"""Events made by hand, and what becomes of them outside the process."""

import json
import pickle
from datetime import UTC, datetime
from decimal import Decimal

from gpool.cdc import Column, Event, Op, Position, SchemaChange

# Column("id", 23, -1, True), as it was pickled before it had a type name.
OLD_COLUMN = (
    b"\x80\x02cgpool.cdc._event\nColumn\nq\x00)\x81q\x01]q\x02(X\x02\x00"
    b"\x00\x00idq\x03K\x17J\xff\xff\xff\xff\x88eb."
)


def test_a_column_pickled_with_four_fields_still_opens():
    column = pickle.loads(OLD_COLUMN)
    assert vars(column) == vars(Column("id", 23, -1, True, "", False))


def test_the_type_name_and_the_primary_key_have_no_part_in_equality():
    named = pickle.loads(pickle.dumps(Column("id", 23, -1, True, "integer", True)))
    assert {named} == {Column("id", 23, -1, True)}
    assert (named.type_name, named.in_primary_key) == ("integer", True)


def test_to_dict_has_every_public_attribute():
    event = Event(
        Op.SCHEMA,
        columns=[Column("id", 1700, -1, True, "numeric", True)],
        after={"id": Decimal("1E+3"), "tags": [{"a": float("nan")}, None]},
        change=SchemaChange(previous=("s", "t"), renamed_columns={"a": "b"}),
        commit_time=datetime(2024, 2, 3, tzinfo=UTC),
        position=Position(2**64 - 1, 2),
        content=b"\0",
    )
    found = event.to_dict()
    assert found.keys() == {name for name in dir(event) if name[0] != "_"} - {"to_dict"}
    assert json.loads(json.dumps(found, allow_nan=False)) == found
    assert found["after"] == {"id": "1000", "tags": [{"a": "NaN"}, None]}
    assert (found["primary_key"], found["lsn"]) == ({"id": "1000"}, "FFFFFFFF/FFFFFFFF")
    assert (found["content"], found["commit_time"]) == (r"\x00", "2024-02-03T00:00:00+00:00")
    assert found["columns"][0]["type_name"] == "numeric"
    assert found["change"]["previous"] == ["s", "t"]
    assert pickle.loads(pickle.dumps(event)).change == event.change
