"""Finding a masked column in an event of any age, against a model of a table's history."""

from dataclasses import replace

from hypothesis import example, given
from hypothesis import strategies as st

from gpool.relay._source import CatalogTable
from gpool.relay._transforms.locating import locate

MASKED = 3
STEPS = st.lists(st.tuples(st.sampled_from(["add", "drop", "rename", "swap"]), st.integers(0, 9)))


def history(steps):
    """Return each state of a table: its columns' names under their numbers."""
    states, highest = [{1: "id", 2: "a", MASKED: "ssn", 4: "b"}], 4
    for count, (step, choice) in enumerate(steps):
        columns = dict(states[-1])
        number = [*columns, MASKED][choice % (len(columns) + 1)]
        if step == "add" or number not in columns:
            columns[highest := highest + 1] = f"new{count}"
        elif step == "drop":
            del columns[number]
        elif step == "rename" or columns[number] != "ssn":
            columns[number] = f"renamed{count}"
        else:
            columns |= {number: f"former{count}", (highest := highest + 1): "ssn"}
        states.append(columns)
    return states


def catalog(columns):
    return CatalogTable(1, None, columns, frozenset(columns))


@given(STEPS)
@example([("drop", 0), ("drop", 0), ("swap", 0)])
def test_the_column_is_found_in_an_event_of_any_age(steps):
    states = history(steps)
    for age, then in enumerate(states):
        for table in [None, *map(catalog, states[age:])] if MASKED in then else ():
            assert then[MASKED] in locate(MASKED, [*then.values()], table, {"ssn"})


@given(STEPS)
def test_no_other_column_is_named_while_the_catalog_is_as_it_was(steps):
    for columns in history(steps):
        found = locate(MASKED, [*columns.values()], catalog(columns), {"ssn"})
        assert set(found) - {"ssn"} == {columns.get(MASKED, "ssn")} - {"ssn"}


def test_an_event_from_before_the_column_loses_nothing():
    assert locate(4, ["id", "gone", "b"], catalog({1: "id", 3: "b", 4: "ssn"}), {"ssn"}) == []


def test_an_old_name_that_a_younger_column_has_taken_is_found():
    table = catalog({1: "id", 2: "email_raw", 3: "email"})
    assert locate(2, ["id", "email"], table, {"email_raw"}) == ["email"]


def test_a_column_that_has_taken_a_dropped_one_s_name_is_found_under_its_old_one():
    table = catalog({1: "id", 3: "ssn"})
    assert "ssn_new" in locate(3, ["id", "ssn", "ssn_new"], table, {"ssn"})
    assert "tax" in locate(3, ["id", "tax", "ssn"], table, {"ssn", "tax"})


def test_an_earlier_column_that_has_been_dropped_since_is_not_taken_for_it():
    assert locate(3, ["id", "old", "ssn"], catalog({1: "id", 3: "ssn"}), {"ssn"}) == ["ssn"]


def test_a_column_that_was_renamed_twice_and_took_a_later_one_s_name_is_found():
    table = replace(catalog({1: "id", 3: "b"}), highest=4)
    assert "between" in locate(3, ["id", "between", "b"], table, {"ssn", "b"})
