"""Folding a run of changes gives the table that applying them one by one would."""

from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from gpool.mirror._changes import KeyedFold, WholeRowFold

ids = st.sampled_from("abcd")
values = st.sampled_from(["x", "y", "", None])
steps = st.lists(
    st.tuples(st.sampled_from(["insert", "update", "move", "delete"]), ids, ids, values)
)


def apply_by_key(rows, changes):
    """Apply as a target must, and fail on any row that is missed or met twice."""
    rows = dict(rows)
    for key in changes.deleted:
        del rows[key[0]]
    moved = [rows.pop(key[0]) | row for key, row in changes.updated]
    for row in moved + changes.inserted:
        assert rows.setdefault(row["id"], row) is row
    return rows


def play(rows, steps):
    """Change `rows`, and yield each whole old and new row."""
    for number, (step, first, second, value) in enumerate(steps):
        old = rows.get(first)
        if step == "insert" and old is None:
            rows[first] = {"id": first, "value": value, "large": str(number)}
            yield None, rows[first]
        elif step == "delete" and old is not None:
            yield rows.pop(first), None
        elif step == "update" and old is not None:
            rows[first] = old | {"value": value}
            yield old, rows[first]
        elif step == "move" and old is not None and second not in rows:
            rows[second] = rows.pop(first) | {"id": second}
            yield old, rows[second]


def table(keys):
    return {key: {"id": key, "value": "x", "large": key * 2} for key in keys}


@given(st.sets(ids), steps, st.sampled_from([("id",), ("id", "id")]))
def test_by_key_with_large_values_left_out(keys, steps, key):
    rows, fold = table(keys), KeyedFold(key)
    for old, new in play(rows, steps):
        sent = {"id": new["id"], "value": new["value"]} if old and new else new
        has_moved = old and (new is None or new["id"] != old["id"])
        fold.add({"id": old["id"]} if has_moved else None, sent, old is None)
    assert apply_by_key(table(keys), fold.changes()) == rows


@given(st.sets(ids), steps)
def test_by_whole_row_and_then_paired(keys, steps):
    rows, fold = table(keys), WholeRowFold(("id", "value", "large"))
    for old, new in play(rows, steps):
        fold.add(old, new, old is None)
    changes = fold.changes()
    assert apply_by_key(table(keys), changes.paired(("id",))) == rows
    bag = Counter(tuple(row.values()) for row in [*table(keys).values(), *changes.inserted])
    bag.subtract(changes.deleted)
    assert bag == Counter(tuple(row.values()) for row in rows.values())
