"""The fault run's judge must be able to fail."""

import json

import pytest

from .consumer import Copy


def change(op, lsn, before=None, after=None):
    source = {"table": "t", "snapshot": "false", "sequence": json.dumps([str(lsn), "0"])}
    return {"op": op, "source": source, "before": before, "after": after}


CREATE, DELETE = change("c", 1, after={"n": 1}), change("d", 4)
FIRST, SECOND = change("u", 2, {"n": 1}, {"n": 2}), change("u", 3, {"n": 2}, {"n": 3})


@pytest.mark.parametrize(
    ("values", "violation"),
    [
        ([CREATE, FIRST, SECOND, DELETE, None], None),
        ([CREATE, CREATE], "is repeated"),
        ([CREATE, SECOND], "follows a gap"),
        ([FIRST], "does not fit"),
        ([CREATE, DELETE, None, None], "tombstone"),
    ],
)
def test_a_repeat_or_a_gap_is_a_violation(values, violation):
    copy = Copy()
    for number, value in enumerate(values):
        copy.apply(number, "key", value)
    assert violation in copy.violations[0] if violation else not copy.violations
